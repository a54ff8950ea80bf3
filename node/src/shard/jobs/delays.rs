//! The leader's side of delayed batches.
//!
//! A delayed batch is stored when it arrives, but gets no offsets. When it is due, the leader
//! *delivers* it by appending it again. Only the leader's clock counts. The state gives a batch
//! offsets just once, so after a failover the next leader goes on with what is still pending.
//!
//! The log is never purged past a pending batch. Once that holds back enough expired entries, the
//! leader *relocates* the batch to the end of the log.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use raftlog_core::LogIndex;
use tokio::time::{sleep, timeout};

use super::LeaderJob;
use crate::shard::{Class, Proposal, Shard};
use crate::state::command::{delivery_body, relocation_body};
use crate::state::delays::{Due, EntryRef};
use crate::store::{Storage, Store};
use crate::types::size::Size;

/// What is on its way at once.
const WINDOW_BYTES: u64 = 4 << 20;
const WINDOW_BATCHES: Size = Size::new("delivery window", 2048, 2);
/// About what an entry takes beyond its request, in the log and on its way there.
const OVERHEAD_BYTES: u64 = 72;
/// The wall clock may be set forward during a sleep.
const MAX_SLEEP_MS: i64 = 1000;
const RETRY_BACKOFF: Duration = Duration::from_millis(20);
const RELOCATION_INTERVAL: Duration = Duration::from_secs(2);
const MAX_RELOCATED_AT_ONCE: Size = Size::new("relocations", 65_536, 2);

type Batches = Vec<(Due, EntryRef)>;
/// Makes the new entry from the old one, the batch's id and the time.
type BodyOf = fn(&Bytes, u64, i64) -> Bytes;

pub struct Delivery;

impl LeaderJob for Delivery {
    async fn step(&mut self, shard: &Arc<Shard>) {
        let now_ms = shard.env().unix_ms();
        let next = shard.state().schedule.pending().next();
        let wait_ms = next.map_or(i64::MAX, |(due, _)| due.at_ms.saturating_sub(now_ms));
        if wait_ms > 0 {
            let wait = Duration::from_millis(wait_ms.min(MAX_SLEEP_MS) as u64);
            timeout(wait, shard.store.scheduled.notified()).await.ok();
            return;
        }
        let is_due = |(due, _): &(Due, EntryRef)| due.at_ms <= now_ms;
        let batches = next_window(&mut shard.state().schedule.pending().take_while(is_due));
        if !append_again(shard, batches, Class::Delivery, delivery_body).await {
            sleep(RETRY_BACKOFF).await;
        }
    }
}

pub struct Relocation;

impl LeaderJob for Relocation {
    async fn step(&mut self, shard: &Arc<Shard>) {
        let store = shard.store.clone();
        let mut batches = shard.env().blocking(move || worth_relocating(&store)).await.into_iter();
        while batches.len() > 0
            && append_again(shard, next_window(&mut batches), Class::Relocation, relocation_body)
                .await
        {
            if batches.len() == 0 {
                // More may be worth it now.
                return;
            }
        }
        sleep(RELOCATION_INTERVAL).await;
    }
}

fn weight(held: EntryRef) -> u64 {
    u64::from(held.bytes) + OVERHEAD_BYTES
}

fn next_window(batches: &mut impl Iterator<Item = (Due, EntryRef)>) -> Batches {
    let mut window = Vec::new();
    let mut bytes = 0;
    while bytes < WINDOW_BYTES
        && window.len() < WINDOW_BATCHES.get()
        && let Some((due, held)) = batches.next()
    {
        bytes += weight(held);
        window.push((due, held));
    }
    window
}

/// The oldest batches that hold expired segments back, if moving them all frees twice what it
/// writes. Otherwise more pending batches than `retention.max_size` would be moved for ever.
fn worth_relocating(store: &Store) -> Batches {
    let log = store.log().excerpt();
    let state = store.state().clone();
    let trimmed = state.retention.trimmed().unwrap_or(LogIndex(0));
    let stranded = || state.schedule.entries().take_while(|&entry| entry <= trimmed);
    let Some((first, last)) =
        stranded().next().zip(stranded().take(MAX_RELOCATED_AT_ONCE.get()).last())
    else {
        return Vec::new();
    };
    let up_to = |last| state.schedule.pending().filter(move |(_, held)| held.entry <= last);
    let freed_bytes = log.bytes_from(first) - log.bytes_from(trimmed.next());
    let written_bytes: u64 = up_to(trimmed).map(|(_, held)| weight(held)).sum();
    if freed_bytes < 2 * written_bytes {
        return Vec::new();
    }
    let mut batches: Batches = up_to(last).collect();
    tracing::debug!(batches = batches.len(), "relocating delayed batches");
    batches.sort_unstable_by_key(|(_, held)| held.entry);
    batches
}

/// Returns whether all the batches are known to have been applied.
async fn append_again(shard: &Arc<Shard>, batches: Batches, class: Class, body_of: BodyOf) -> bool {
    // Otherwise a full disk would have the whole window read again for each refusal.
    if shard.check_space(class, &shard.log_progress()).is_err() {
        return false;
    }
    let bodies =
        match shard.storage.blocking(move |storage| read_bodies(storage, batches, body_of)).await {
            Ok(bodies) => bodies,
            Err(unreadable) => {
                if let Err(error) = shard.repairer.entry(unreadable).await {
                    shard.storage.exit.fail(error);
                }
                return false;
            }
        };
    let leadership = shard.watch_leader();
    let mut last = None;
    let mut was_refused = false;
    for body in bodies {
        match shard.propose(Proposal::of_job(class, body), leadership.clone()).await {
            Ok(pending) => last = Some(pending),
            Err(_) => {
                was_refused = true;
                break;
            }
        }
    }
    // Entries are applied in order, so the last one speaks for all.
    let Some(last) = last else { return false };
    last.committed().await.is_ok() && !was_refused
}

/// Fails with the entry that cannot be read. Blocks.
fn read_bodies(
    storage: &Storage,
    batches: Batches,
    body_of: BodyOf,
) -> Result<Vec<Bytes>, LogIndex> {
    let mut bodies = Vec::new();
    for (due, EntryRef { entry, .. }) in batches {
        // The entry is gone only if the batch has been delivered or relocated meanwhile.
        let Some(held) = storage.entry(entry).map_err(|_| entry)? else { break };
        bodies.push(body_of(&held.body, due.id, storage.env.unix_ms()));
    }
    Ok(bodies)
}
