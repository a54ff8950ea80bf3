//! Deletes the start of the log once nothing lives in it. It runs on every node.
//!
//! openraft purges the log up to the snapshot, so this task moves the snapshot forward and then
//! tells openraft. On a leader, openraft holds a purge back for the followers that still need its
//! entries. They get one interval to take them. After that their streams are failed, and they start
//! again from the snapshot.

use std::sync::Arc;
use std::time::Duration;

use raftlog_core::{Error, LogIndex};
use raftlog_store::Store;
use tokio::sync::watch;

use crate::raft::{Replica, replay};

const PURGE_INTERVAL: Duration = Duration::from_millis(250);

pub(super) async fn run(replica: Arc<Replica>, overdue_purge: watch::Sender<LogIndex>) {
    let store = &replica.store;
    let mut applied = store.applied.subscribe();
    // The last entry of the snapshot that this task adopted last.
    let mut adopted = None;
    let mut unreplayable_from = None;
    // `leader::run` reports it if Raft has stopped.
    let purge_up_to_the_snapshot = async || replica.raft.trigger().snapshot().await.ok();
    loop {
        tokio::time::sleep(PURGE_INTERVAL).await;
        let purged = store.log().purged().map(|id| id.index);
        let overdue = adopted.filter(|&last| Some(last) > purged);
        if let Some(last) = overdue {
            overdue_purge.send_replace(last);
            // openraft ignores a trigger that comes while it still reads an earlier snapshot.
            purge_up_to_the_snapshot().await;
        }

        let candidates = snapshot_candidates(store);
        if candidates.is_empty() {
            if overdue.is_none() {
                applied.changed().await.ok();
            }
            continue;
        }
        match advance_snapshot(store, candidates, &mut unreplayable_from).await {
            Ok(Some(last)) => {
                adopted = Some(last);
                purge_up_to_the_snapshot().await;
            }
            Ok(None) => {}
            Err(error) if error.downcast_ref().is_some_and(Error::is_disk_full) => {
                tracing::warn!(%error, "cannot delete old segments yet");
            }
            Err(error) => return store.storage.exit.fail(error),
        }
    }
}

/// Moves the snapshot up to one of the candidates, and returns which.
///
/// `unreplayable_from` is where the log began when a replay last failed. From there, the snapshot
/// waits for a checkpoint that is on the disk.
async fn advance_snapshot(
    store: &Arc<Store>,
    candidates: Vec<LogIndex>,
    unreplayable_from: &mut Option<LogIndex>,
) -> anyhow::Result<Option<LogIndex>> {
    let storage = &store.storage;
    let Some(&target) = candidates.last() else { return Ok(None) };
    let advancing = store.clone();
    if let Some(last) = storage.write(move |_| advancing.advance_snapshot(&candidates)).await? {
        return Ok(Some(last));
    }

    let start = store.log().purged().map_or(LogIndex(0), |purged| purged.index.next());
    let frees_a_segment = store.log().segment_start(target.next()) > Some(start);
    // A checkpoint that is not settled has yet to be written, and the log may not be flushed up to it.
    let is_left_out = storage.checkpoints.is_settled(target);
    if !frees_a_segment || *unreplayable_from == Some(start) || !is_left_out {
        return Ok(None);
    }
    match storage.blocking(move |storage| replay::checkpoint_at(storage, target)).await {
        Ok(checkpoint) => {
            let adopting = store.clone();
            storage.write(move |_| adopting.adopt_as_snapshot(checkpoint)).await?;
            Ok(Some(target))
        }
        Err(error) => {
            tracing::warn!(
                "keeping expired segments until the next checkpoint expires too: {error:#}"
            );
            *unreplayable_from = Some(start);
            Ok(None)
        }
    }
}

/// The entries that a new snapshot could end with, in log order.
///
/// Checkpoints lie at the ends of the index's runs, and a run usually ends with a segment. But a
/// follower that applies entries before it has written them can have one run for many segments. So
/// the end of the last dead segment is a candidate too, or a full disk would keep all of those.
fn snapshot_candidates(store: &Store) -> Vec<LogIndex> {
    let live_start = store.state().live_start();
    let first_kept = store.log().segment_start(live_start);
    let dead_segments_end = first_kept.and_then(|first| first.0.checked_sub(1)).map(LogIndex);
    let mut candidates = store.index.run_ends();
    candidates.extend(dead_segments_end.filter(|&last| store.storage.checkpoints.is_settled(last)));
    let after_the_snapshot = store.log_start();
    candidates.retain(|last| (after_the_snapshot..live_start).contains(last));
    candidates.sort();
    candidates.dedup();
    candidates
}
