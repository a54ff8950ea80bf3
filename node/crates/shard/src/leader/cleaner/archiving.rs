//! A pass that takes what lives to the archive.
//!
//! A record is on the disks twice from when its file is stored until its segment is deleted. So the pass goes through
//! the log in *windows*, and frees each before it begins the next. A window is as large as gives each partition a full
//! file, if there is room for that.

use std::collections::VecDeque;
use std::sync::Arc;

use raftlog_core::{Batch, LogIndex, PartitionId};
use raftlog_store::archive::{Task, Work, max_file_bytes};
use raftlog_store::cleaner::{Pass, Survey, last_live_batches};
use raftlog_store::unreadable::Unreadable;

use crate::Shard;
use crate::leader::archive::{Archiver, Setback, upload_cutoff_ms};
use crate::leader::cleaner::moves;
use crate::leader::make_way_for_appends;

/// A window may take this share of the room that appends could use, and takes at least so many segments of that.
const ROOM_SHARE: u64 = 4;
const MIN_WINDOW_SEGMENTS: u64 = 4;

/// Frees the log before `end`. `term` and `boundary` are as for [`moves::run_pass`]. Returns what has kept a file
/// from being made, if anything has.
pub(super) async fn run_pass(
    shard: &Arc<Shard>,
    archiver: &Archiver,
    survey: Survey,
    end: LogIndex,
    room_bytes: u64,
    term: u64,
    boundary: u64,
) -> Result<Option<Setback>, Unreadable> {
    let room_bytes = room_bytes.saturating_sub(shard.storage.health.min_free_bytes());
    let min_bytes = MIN_WINDOW_SEGMENTS * shard.storage.log.segment_bytes();
    let file_bytes = max_file_bytes(&shard.store) as u64;
    let windows = survey.windows(end, |partitions| {
        (partitions as u64 * file_bytes).max(min_bytes).min(room_bytes / ROOM_SHARE)
    });
    let mut pass = Pass::new(survey, end);
    pass.is_archived = true;
    for window_end in windows {
        let store = shard.store.clone();
        let entries = pass.next..window_end;
        let last_batches = shard.env().blocking(move || last_live_batches(&store, entries)).await?;
        let finish =
            |tasks| archiver.finish(shard, tasks, |took| make_way_for_appends(shard, took));
        let mut tasks = tasks_for(shard, last_batches.into_iter());
        let mut setbacks = finish(tasks.clone()).await;
        // The log must not wait for an upload that fails.
        tasks.retain(|task| {
            matches!(task.work, Work::Upload) && setbacks.remove(&task.partition).is_some()
        });
        tasks.iter_mut().for_each(|task| task.work = Work::Archive);
        setbacks.append(&mut finish(tasks).await);
        if let Some(setback) =
            setbacks.into_values().max_by_key(|setback| *setback == Setback::NoRoom)
        {
            return Ok(Some(setback));
        }
        pass.end = window_end;
        let Some(passed) = moves::run_pass(shard, pass, term, boundary).await? else { break };
        pass = passed;
    }
    Ok(None)
}

/// Records go straight to the bucket if they would soon go there anyway, or if a disk is short.
fn tasks_for(
    shard: &Shard,
    last_batches: impl Iterator<Item = (PartitionId, Batch)>,
) -> VecDeque<Task> {
    let topics = shard.state().topics.clone();
    let has_bucket = shard.usable_bucket().is_some_and(|bucket| bucket.trouble().is_none());
    let is_evicting = shard.usable_bucket().is_some() && shard.is_any_disk_short();
    let task = |(id, last): (PartitionId, Batch)| {
        let is_old = has_bucket && last.timestamp_ms < upload_cutoff_ms(shard, topics.get(id)?);
        Some(Task::below(
            id,
            last.end(),
            if is_old || is_evicting { Work::Upload } else { Work::Archive },
        ))
    };
    last_batches.filter_map(task).collect()
}
