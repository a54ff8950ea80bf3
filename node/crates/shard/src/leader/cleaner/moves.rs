//! Commits the moves of a pass, and keeps the pass from running ahead of the purge.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use raftlog_core::LogIndex;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_state::Applied;
use raftlog_store::cleaner::{Pass, Step, usual_move_bytes};
use raftlog_store::unreadable::Unreadable;
use tokio::time::sleep;

use crate::Shard;
use crate::leader::delays::append_again;
use crate::leader::make_way_for_appends;
use crate::propose::Class;
use crate::rewrite_lock::RewriteGuard;

/// A pass waits while more cleaned segments than this are still on the disk.
const MAX_UNPURGED_SEGMENTS: u64 = 2;
/// The longest wait for each further segment.
const MAX_PURGE_WAIT: Duration = Duration::from_secs(1);
const PURGE_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A move that has no room waits this long for the purge to make some.
const MAX_ROOM_WAIT: Duration = Duration::from_secs(5);
const ROOM_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Commits the moves of a pass, one at a time.
///
/// `term` and `boundary`, which was the last boundary, are from the time of the survey. The pass ends
/// early in another term, or if a later boundary becomes a goal, since either calls for a new survey.
/// It is returned only if it has reached its end.
pub(super) async fn run_pass(
    shard: &Arc<Shard>,
    mut pass: Pass,
    term: u64,
    boundary: u64,
) -> Result<Option<Pass>, Unreadable> {
    let mut overdue_bytes = 0;
    while pass.next < pass.end {
        if !pass.is_archived && !wait_for_room(shard).await {
            return Ok(None);
        }
        let Some(guard) = shard.rewrite_guard().await.filter(|guard| guard.term == term) else {
            return Ok(None);
        };
        if shard.state().cleaning.goal > boundary {
            return Ok(None);
        }
        let store = shard.store.clone();
        let began = Instant::now();
        let build_move = move || (pass.step(&store), pass);
        let (step, advanced) = shard.env().blocking(build_move).await;
        pass = advanced;
        let Step { delayed, body, is_empty } = step?;
        let copied_bytes = if is_empty { 0 } else { body.len() as u64 };
        let has_relocated =
            delayed.is_empty() || append_again(shard, &guard, delayed, Class::Relocation).await?;
        let class = if is_empty { Class::Control } else { Class::Relocation };
        if !has_relocated || !commit_move(shard, &guard, class, body).await {
            return Ok(None);
        }
        drop(guard);
        shard.storage.metrics.counters.copied_bytes.inc_by(copied_bytes);
        if !is_empty {
            make_way_for_appends(shard, began.elapsed()).await;
        }
        if !pass.is_archived || pass.next == pass.end {
            overdue_bytes = wait_for_the_purge(shard, overdue_bytes).await;
        }
    }
    Ok(Some(pass))
}

pub(super) fn check_room_for_a_move(shard: &Shard) -> Result<(), Error> {
    shard.check_space(Class::Relocation, usual_move_bytes(&shard.store), &shard.log_progress())
}

/// Returns whether there is room for another move. The last moves may be about to free a segment.
async fn wait_for_room(shard: &Shard) -> bool {
    let began = Instant::now();
    while check_room_for_a_move(shard).is_err() {
        if began.elapsed() >= MAX_ROOM_WAIT {
            return false;
        }
        sleep(ROOM_POLL_INTERVAL).await;
    }
    true
}

/// Waits until few cleaned segments are left on the disk.
///
/// The wait has a limit, because a purge may be waiting for the cleaner itself, or for a replay that
/// cannot be made. `overdue_bytes` is how much the pass has already given up waiting
/// for, and the result is its new value. The pass waits again only after one more segment.
async fn wait_for_the_purge(shard: &Shard, overdue_bytes: u64) -> u64 {
    let log = &shard.storage.log;
    let began = Instant::now();
    loop {
        let bytes = unpurged_bytes(shard);
        if bytes <= MAX_UNPURGED_SEGMENTS * log.segment_bytes() {
            return 0;
        } else if bytes <= overdue_bytes + log.segment_bytes() {
            return overdue_bytes;
        } else if began.elapsed() >= MAX_PURGE_WAIT {
            return bytes;
        }
        sleep(PURGE_POLL_INTERVAL).await;
    }
}

/// How much of the log is cleaned, but still on this node's disk.
fn unpurged_bytes(shard: &Shard) -> u64 {
    let log = shard.storage.log.view();
    let start = shard.state().live_start();
    log.bytes_from(LogIndex(0)) - log.bytes_from(start)
}

/// Returns whether the move is known to have taken effect.
pub(super) async fn commit_move(
    shard: &Arc<Shard>,
    guard: &RewriteGuard,
    class: Class,
    body: Bytes,
) -> bool {
    let committed = async { guard.propose(shard, class, body)?.committed().await };
    committed.await.is_ok_and(|committed| committed.applied == Some(Applied::Moved))
}
