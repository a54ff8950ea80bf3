//! The leader's side of delayed batches: it appends each again when it is due.
//!
//! Only the leader's clock counts. The state gives a batch offsets just once, so after a failover
//! the next leader simply goes on with what is still pending.
//!
//! The log is never purged past a pending batch. Once that holds back enough expired entries, the
//! batch is *carried* to the end of the log.

use std::sync::Arc;
use std::time::Duration;

use raftlog_core::{Flush, LogIndex};
use tokio::time::sleep;

use crate::blocking::blocking;
use crate::raft::{Leader, Replica};
use crate::server::Node;
use crate::state::command::{now_ms, repeat};
use crate::state::delays::{Due, EntryRef};
use crate::store::Store;

/// What is on its way at once.
const WINDOW_BYTES: u64 = 4 << 20;
/// About what an entry takes beyond its request, in the log and on its way there.
const OVERHEAD_BYTES: u64 = 72;
const WINDOW_BATCHES: usize = 2048;
/// The wall clock may be set forward during a sleep.
const MAX_SLEEP_MS: i64 = 1000;
const RETRY_BACKOFF: Duration = Duration::from_millis(20);
const CARRY_INTERVAL: Duration = Duration::from_secs(2);
const MAX_CARRIED_AT_ONCE: usize = 65_536;

pub async fn deliver(node: Arc<Node>, replica: Arc<Replica>) {
    let (mut view, topics) = (replica.view(), &replica.topics);
    while view.wait_for(|view| view.route == Leader::Local).await.is_ok() {
        let (now_ms, next) = (now_ms(), topics.state().schedule.pending().next());
        let wait_ms = next.map_or(i64::MAX, |(due, _)| due.at_ms.saturating_sub(now_ms));
        if wait_ms > 0 {
            let pause = Duration::from_millis(wait_ms.min(MAX_SLEEP_MS) as u64);
            tokio::time::timeout(pause, topics.scheduled.notified()).await.ok();
            continue;
        }
        let is_due = |(due, _): &(Due, EntryRef)| due.at_ms <= now_ms;
        let batches = window(&mut topics.state().schedule.pending().take_while(is_due));
        if !append_again(&node, &replica, batches, true).await {
            sleep(RETRY_BACKOFF).await;
        }
    }
}

pub async fn carry(node: Arc<Node>, replica: Arc<Replica>) {
    let mut view = replica.view();
    while view.wait_for(|view| view.route == Leader::Local).await.is_ok() {
        let mut stranded = worth_carrying(&replica.topics).into_iter();
        let mut goes_on = stranded.len() > 0;
        while goes_on && stranded.len() > 0 {
            goes_on = append_again(&node, &replica, window(&mut stranded), false).await;
        }
        if !goes_on {
            sleep(CARRY_INTERVAL).await;
        }
    }
}

fn weight(place: EntryRef) -> u64 {
    u64::from(place.bytes) + OVERHEAD_BYTES
}

fn window(batches: &mut impl Iterator<Item = (Due, EntryRef)>) -> Vec<(Due, EntryRef)> {
    let (mut window, mut bytes) = (Vec::new(), 0);
    while bytes < WINDOW_BYTES
        && window.len() < WINDOW_BATCHES
        && let Some(batch) = batches.next()
    {
        bytes += weight(batch.1);
        window.push(batch);
    }
    window
}

/// The oldest batches that hold expired segments back, if moving them all frees twice what it
/// writes. Otherwise more pending batches than `retention.max_size` would be moved for ever.
fn worth_carrying(topics: &Store) -> Vec<(Due, EntryRef)> {
    let (log, state) = (topics.log.excerpt(), topics.state());
    let (schedule, trimmed) = (&state.schedule, state.retention.trimmed().unwrap_or(LogIndex(0)));
    let stranded = || schedule.entries().take_while(|&entry| entry <= trimmed);
    let Some((first, last)) = stranded().next().zip(stranded().take(MAX_CARRIED_AT_ONCE).last())
    else {
        return Vec::new();
    };
    let up_to = |last| schedule.pending().filter(move |(_, place)| place.entry <= last);
    let freed = log.bytes_from(first) - log.bytes_from(trimmed.next());
    if freed < 2 * up_to(trimmed).map(|(_, place)| weight(place)).sum::<u64>() {
        return Vec::new();
    }
    let mut batches: Vec<_> = up_to(last).collect();
    batches.sort_unstable_by_key(|(_, place)| place.entry);
    batches
}

/// Returns whether they are known to have been applied.
async fn append_again(
    node: &Node,
    replica: &Replica,
    batches: Vec<(Due, EntryRef)>,
    delivers: bool,
) -> bool {
    let log = replica.topics.log.clone();
    // Carrying frees space, so it may use the reserve.
    let is_full = if delivers {
        node.telemetry.disk.is_full(&log.progress()) || replica.is_majority_full()
    } else {
        log.progress().disk_full
    };
    if is_full || *replica.transfer_in_progress.borrow() {
        return false;
    }
    let read = blocking(move || {
        let body = |(due, EntryRef { entry, .. }): (Due, EntryRef)| {
            let held = log.read(entry..entry.next(), 0).map_err(|_| entry)?.pop();
            // It is gone only if it has been delivered or carried meanwhile.
            Ok(held.map(|held| repeat(&held.body, due.id, delivers)))
        };
        batches
            .into_iter()
            .map_while(|batch| body(batch).transpose())
            .collect::<Result<Vec<_>, LogIndex>>()
    });
    match read.await {
        Ok(bodies) => {
            let flush = if delivers { replica.flush_mode.current().flush } else { Flush::Now };
            replica.commit(bodies, flush).await.is_some()
        }
        Err(unreadable) => {
            if let Err(error) = replica.repairer.read(unreadable..unreadable.next(), 0).await {
                node.telemetry.alarm.raise(error);
            }
            false
        }
    }
}
