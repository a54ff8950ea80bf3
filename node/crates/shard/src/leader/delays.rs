//! The leader's side of delayed batches.
//!
//! A delayed batch is stored when it arrives, but gets no offsets. When it is due, the leader
//! *delivers* it by appending it again. Only the leader's clock counts. The state gives a batch
//! offsets just once, so after a failover the next leader goes on with what is still pending.
//!
//! The log is never purged past a pending batch, so the cleaner *relocates* it to the end of the log.

use std::sync::Arc;
use std::time::Duration;

use raftlog_proto::Failure;
use raftlog_state::delays::{Due, EntryRef};
use raftlog_state::size::Size;
use raftlog_store::delayed::Again;
use raftlog_store::unreadable::Unreadable;
use tokio::time::{sleep, timeout};

use crate::Shard;
use crate::leader::{LeaderJob, repair};
use crate::propose::Class;
use crate::rewrite_lock::RewriteGuard;

/// How much is delivered at once.
const WINDOW_BYTES: u64 = 4 << 20;
const WINDOW_BATCHES: Size = Size::new("delivery window", 2048, 2);
/// A sleep is short, because the wall clock may be set forward meanwhile.
const MAX_SLEEP_MS: i64 = 1000;
const RETRY_BACKOFF: Duration = Duration::from_millis(20);

pub(super) struct DeliverDueBatches;

impl LeaderJob for DeliverDueBatches {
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
        if !deliver(shard, batches).await {
            sleep(RETRY_BACKOFF).await;
        }
    }
}

/// Gives up on the held batches that are older than `transactions.max_age`.
#[derive(Default)]
pub(super) struct AbandonOldTransactions {
    has_failed: bool,
}

impl LeaderJob for AbandonOldTransactions {
    async fn step(&mut self, shard: &Arc<Shard>) {
        if let Some(due) = first_too_old(shard) {
            let abandoned = shard.commit_rewrite(move |store| store.abandonment(due), None).await;
            let had_failed = std::mem::replace(&mut self.has_failed, abandoned.is_err());
            match abandoned.map_err(Failure::from) {
                Ok(()) => return tracing::warn!(id = due.id, "gave up on an open transaction"),
                Err(error) if !had_failed => {
                    tracing::warn!(%error, "cannot give up on an open transaction yet")
                }
                Err(_) => {}
            }
        }
        sleep(Duration::from_millis(MAX_SLEEP_MS as u64)).await;
    }
}

/// The first held batch that is older than `transactions.max_age`.
///
/// The wall clock tells for how long the batch's producers have been asked. The retention clock must
/// agree that the batch is so old, or a wall clock that jumps ahead would end every open transaction.
fn first_too_old(shard: &Shard) -> Option<Due> {
    shard.state().schedule.held().next()?;
    let max_age_ms = shard.agreed_settings().transaction_max_age_ms;
    let asked_by_ms = shard.env().unix_ms().saturating_sub_unsigned(max_age_ms);
    let stored_by_ms = shard.store.clock_ms().checked_sub(max_age_ms)?;
    let state = shard.state();
    let last_old_entry = state.retention.last_entry_at(stored_by_ms)?;
    let held = state.schedule.held().map(|(due, _)| due);
    held.take_while(|due| due.asked_from_ms() <= asked_by_ms)
        .find(|due| due.first_place().entry <= last_old_entry)
}

fn next_window(batches: &mut impl Iterator<Item = (Due, EntryRef)>) -> Vec<Due> {
    let mut window = Vec::new();
    let mut bytes = 0;
    while bytes < WINDOW_BYTES
        && window.len() < WINDOW_BATCHES.get()
        && let Some((due, held)) = batches.next()
    {
        bytes += held.weight();
        window.push(due);
    }
    window
}

/// Returns whether all the batches are known to have been applied.
async fn deliver(shard: &Arc<Shard>, batches: Vec<Due>) -> bool {
    let Some(guard) = shard.rewrite_guard().await else { return false };
    match append_again(shard, &guard, batches, Class::Delivery).await {
        Ok(is_done) => is_done,
        Err(unreadable) => {
            drop(guard);
            repair(shard, unreadable).await;
            false
        }
    }
}

/// Delivers or relocates the batches, as `class` says. Returns whether all of them are known to have
/// been applied.
pub(super) async fn append_again(
    shard: &Arc<Shard>,
    guard: &RewriteGuard,
    batches: Vec<Due>,
    class: Class,
) -> Result<bool, Unreadable> {
    // Otherwise a full disk would have the whole window read again for each refusal.
    if shard.check_any_space(class).is_err() {
        return Ok(false);
    }
    if class == Class::Relocation {
        tracing::debug!(batches = batches.len(), "relocating delayed batches");
    }
    let store = shard.store.clone();
    let again = if class == Class::Delivery { Again::ToDeliver } else { Again::ToRelocate };
    let stamp_ms = stamp_of(again, &batches, shard.env().unix_ms());
    let bodies =
        shard.env().blocking(move || store.append_again(&batches, again, stamp_ms)).await?;
    let mut last = None;
    let mut was_refused = false;
    for body in bodies {
        match guard.propose(shard, class, body) {
            Ok(pending) => last = Some(pending),
            Err(_) => {
                was_refused = true;
                break;
            }
        }
    }
    // Entries are applied in order, so it is enough to wait for the last entry.
    let Some(last) = last else { return Ok(!was_refused) };
    Ok(last.committed().await.is_ok() && !was_refused)
}

/// The wall clock may have been set back since the batches were found due.
fn stamp_of(again: Again, batches: &[Due], now_ms: i64) -> i64 {
    let latest = batches.iter().filter(|_| again == Again::ToDeliver).map(|due| due.at_ms);
    latest.fold(now_ms, i64::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delivery_is_never_stamped_before_its_time() {
        let batches = [400, 500].map(|at_ms| Due { at_ms, id: 1 });
        assert_eq!(stamp_of(Again::ToDeliver, &batches, 499), 500);
        assert_eq!(stamp_of(Again::ToDeliver, &batches, 501), 501);
        assert_eq!(stamp_of(Again::ToRelocate, &batches, 499), 499);
    }
}
