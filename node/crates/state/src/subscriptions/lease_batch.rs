//! Applies a *lease batch*: some workers' settlements, and the leader's *choice* of what to lease next.
//!
//! The leader chooses, because that takes the records' tags and keys, which only the log has. The state
//! checks each *grant* of the choice again, since settlements may have come between the choice and its entry.
//! For example, the leader grants a record whose lease has run out, and the worker's late acknowledgement is
//! applied first. The grant then finds no unsettled record, and leases nothing.

use std::num::NonZeroU64;

use raftlog_core::{LogIndex, Offset, PartitionId};

use crate::ShardState;
use crate::limits::{MAX_REASONS_BYTES, SHORT_REASON_BYTES};
use crate::outcome::{Applied, LeaseBatchOutcome, Refusal};
use crate::stored::grant::Source;
use crate::stored::unsettled::Phase;
use crate::stored::{Action, Choice, Grant, Lease, LeaseBatch, Settlement};
use crate::subscriptions::records::{Blocked, OrderKey, RecordId, Unsettled};
use crate::subscriptions::subscription::Subscription;
use crate::version::Version;

/// In place of a lease's number, for a grant that has leased nothing.
const NOT_LEASED: u32 = 0;
const FIRST_LEASE: u32 = 1;
/// The due time of a record that waits for nothing.
const DUE_AT_ONCE: u64 = 0;

/// What acknowledging a lease would come to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LeaseStatus {
    /// The lease may have run out, but no other worker has the record now.
    Valid,
    SettledAlready,
    Lost,
}

impl ShardState {
    pub(crate) fn apply_lease_batch(&mut self, entry: LogIndex, batch: &LeaseBatch) -> Applied {
        let clock_ms = self.retention.advance(batch.clock_ms);
        let latest_batch = self.subscriptions.latest_batch;
        let mut reason_room =
            MAX_REASONS_BYTES.saturating_sub(self.subscriptions.load.reason_bytes);
        let version = self.version;
        let outcome = self.subscriptions.change(batch.subscription, |subscription| {
            let settle =
                |settlement| subscription.settle(settlement, clock_ms, version, &mut reason_room);
            let settled = batch.settlements.iter().map(settle).collect();
            let choice = batch.choice.as_ref().filter(|choice| {
                choice.revision == subscription.revision
                    && choice.after.is_none_or(|guessed| Some(guessed) == latest_batch)
            });
            let attempts = choice.map(|choice| subscription.apply_choice(entry, choice, clock_ms));
            LeaseBatchOutcome { settled, attempts }
        });
        match outcome {
            Some(outcome) => Applied::LeaseBatch(outcome.into()),
            None => Applied::Refused(Refusal::NoSuchSubscription),
        }
    }
}

/// Settling.
impl Subscription {
    pub(crate) fn status_of(&self, lease: &Lease, clock_ms: u64) -> LeaseStatus {
        let is_out = |record: &Unsettled| record.is_with_worker() && record.due_ms > clock_ms;
        match self.unsettled().get(&RecordId::of_lease(lease)) {
            _ if lease.epoch != self.epoch => LeaseStatus::Lost,
            None => LeaseStatus::SettledAlready,
            Some(record) if record.leases != lease.attempt && is_out(record) => LeaseStatus::Lost,
            Some(_) => LeaseStatus::Valid,
        }
    }

    pub(crate) fn acknowledge(&mut self, lease: &Lease) {
        self.counts.acknowledged += u64::from(self.remove(RecordId::of_lease(lease)));
    }

    /// Whether the leader may make a dead letter of the record whose last lease this was.
    pub(crate) fn is_exhausted(&self, lease: &Lease, clock_ms: u64) -> bool {
        let record = self.unsettled().get(&RecordId::of_lease(lease));
        lease.epoch == self.epoch
            && record.is_some_and(|record| {
                self.is_exhausted_when_due(record) && record.due_ms <= clock_ms
            })
    }

    /// Settles the records whose last leases these were. Those that have left no dead letter are missed.
    pub(crate) fn give_up(&mut self, last_leases: &[Lease], dead_letters: u64) {
        for lease in last_leases {
            self.remove(RecordId::of_lease(lease));
        }
        self.counts.dead_letters += dead_letters;
        self.counts.missed += (last_leases.len() as u64).saturating_sub(dead_letters);
    }

    /// A record that a worker still has keeps its key taken, so that the key's records do not overlap.
    pub(super) fn drop_removed(&mut self, id: RecordId, clock_ms: u64) {
        match self.unsettled().get(&id) {
            Some(record) if record.is_suspect() && record.due_ms > clock_ms => {
                self.update(id, Unsettled { reason: None, is_removed: true, ..record.clone() });
            }
            _ => self.counts.missed += u64::from(self.remove(id)),
        }
    }

    /// Returns whether the settlement counted. `reason_room` is the bytes that are left for reasons.
    fn settle(
        &mut self,
        settlement: &Settlement,
        clock_ms: u64,
        version: Version,
        reason_room: &mut usize,
    ) -> bool {
        let lease = settlement.lease.unwrap_or_default();
        let action = settlement.action();
        let status = self.status_of(&lease, clock_ms);
        if action == Action::Ack {
            if status == LeaseStatus::Valid {
                self.acknowledge(&lease);
            }
            return status != LeaseStatus::Lost;
        }
        let id = RecordId::of_lease(&lease);
        let is_latest_lease =
            |record: &&Unsettled| status == LeaseStatus::Valid && record.leases == lease.attempt;
        let Some(mut record) = self.unsettled().get(&id).filter(is_latest_lease).cloned() else {
            return false;
        };
        if !record.is_with_worker() {
            // The worker repeats a settlement whose answer it has not got.
            return action == Action::Retry
                || (action == Action::Reject && record.phase == Phase::GivenUp);
        }
        if record.is_removed && action != Action::Extend {
            self.counts.missed += u64::from(self.remove(id));
            return true;
        }
        (record.phase, record.due_ms) = self.next_phase(&record, settlement, clock_ms);
        record.released += u32::from(action == Action::Release && version >= Version::THIRD);
        let reason = &settlement.reason;
        if !reason.is_empty() && !record.is_removed {
            let max_bytes = SHORT_REASON_BYTES.max(*reason_room);
            let kept = &reason[..reason.floor_char_boundary(max_bytes)];
            *reason_room = reason_room.saturating_sub(kept.len());
            record.reason = Some(kept.into());
        }
        self.update(id, record);
        true
    }

    /// The phase into which a settlement puts a record that stays unsettled, and when that phase ends.
    fn next_phase(
        &self,
        record: &Unsettled,
        settlement: &Settlement,
        clock_ms: u64,
    ) -> (Phase, u64) {
        let settings = &self.settings;
        let after = |default_ms| end_of(clock_ms, settlement.duration_ms.unwrap_or(default_ms));
        match settlement.action() {
            Action::Extend => (record.phase, after(settings.lease_ms)),
            Action::Postpone => (Phase::Postponed, after(settings.lease_ms)),
            Action::Release => (Phase::Released, DUE_AT_ONCE),
            Action::Retry if record.attempts() < settings.max_attempts => {
                let pauses_ms = &settings.backoff_ms;
                let pause_ms = pauses_ms.get(record.attempts() as usize - 1).or(pauses_ms.last());
                (Phase::BackingOff, after(pause_ms.copied().unwrap_or(0)))
            }
            Action::Retry | Action::Reject | Action::Ack => (Phase::GivenUp, DUE_AT_ONCE),
        }
    }
}

/// Leasing.
impl Subscription {
    /// Returns the number of each grant's lease.
    fn apply_choice(&mut self, entry: LogIndex, choice: &Choice, clock_ms: u64) -> Vec<u32> {
        self.revision = entry.0;
        let mut missed = choice.missed;
        for gone in &choice.gone {
            missed += u64::from(self.remove(RecordId::new(gone.partition, gone.offset)));
        }
        for exhausted in &choice.exhausted {
            let blocked = self.unblock(exhausted.key, PartitionId(exhausted.partition));
            missed += blocked.map_or(0, |blocked| blocked.count);
        }
        self.counts.missed += missed;
        let attempts = choice.grants.iter().map(|grant| self.grant(grant, clock_ms)).collect();
        for passed in &choice.passed {
            let partition = PartitionId(passed.partition);
            self.note_reached(partition, passed.count);
            self.block(passed.key, partition, passed.into());
        }
        for next in &choice.cursors {
            let cursor = self.cursors.entry(PartitionId(next.partition)).or_default();
            cursor.next = cursor.next.max(Offset(next.offset));
        }
        // The redrive has ended without coming to these dead letters, so they were no longer in the log.
        if self.counts.redriven > 0 && !self.is_redriving() {
            self.counts.missed += std::mem::take(&mut self.counts.redriven);
        }
        attempts
    }

    /// The cursor in this partition has come to so many records.
    fn note_reached(&mut self, partition: PartitionId, records: u64) {
        if self.counts.redriven > 0 && self.cursor_in(partition).is_for_redrives() {
            self.counts.redriven = self.counts.redriven.saturating_sub(records);
        }
    }

    /// Returns the number of the new lease, or [`NOT_LEASED`].
    fn grant(&mut self, grant: &Grant, clock_ms: u64) -> u32 {
        let id = RecordId::new(grant.partition, grant.offset);
        let phase = if grant.is_in_batch { Phase::LeasedInBatch } else { Phase::LeasedAlone };
        let due_ms = end_of(clock_ms, grant.lease_ms);
        let request_id = NonZeroU64::new(grant.request_id);
        let is_free = match grant.source() {
            Source::Unsettled => {
                let goes_out_again = |record: &&Unsettled| {
                    record.due_ms <= clock_ms && !self.is_exhausted_when_due(record)
                };
                let Some(record) = self.unsettled().get(&id).filter(goes_out_again) else {
                    return NOT_LEASED;
                };
                let leases = record.leases.saturating_add(1);
                self.update(id, Unsettled { leases, phase, due_ms, request_id, ..record.clone() });
                return leases;
            }
            Source::Cursor => self.take_from_cursor(id, grant.key),
            Source::BlockedKey => grant.key.is_some_and(|key| self.take_from_blocked(id, key)),
        };
        if !is_free {
            return NOT_LEASED;
        }
        let record = Unsettled {
            key: grant.key,
            leases: FIRST_LEASE,
            released: 0,
            phase,
            due_ms,
            request_id,
            reason: None,
            is_removed: false,
        };
        self.insert(id, record);
        FIRST_LEASE
    }

    /// Returns whether the record may be leased.
    fn take_from_cursor(&mut self, id: RecordId, key: Option<OrderKey>) -> bool {
        if id.offset < self.cursor_in(id.partition).next {
            return false;
        }
        let records = 1;
        self.note_reached(id.partition, records);
        let taken = key.filter(|&key| self.is_taken(key, id.partition));
        if let Some(key) = taken {
            // The cursor is about to pass the record, which must not be forgotten.
            self.block(key, id.partition, Blocked::only(id.offset));
        }
        taken.is_none()
    }

    /// Returns whether the record may be leased.
    fn take_from_blocked(&mut self, id: RecordId, key: OrderKey) -> bool {
        let blocked = self.blocked().get(&(key, id.partition)).copied();
        let has_record = |blocked: &Blocked| (blocked.from..=blocked.last).contains(&id.offset);
        let Some(Blocked { last, count, .. }) = blocked.filter(has_record) else { return false };
        if self.head_of(key).is_some() {
            return false;
        }
        self.unblock(key, id.partition);
        let count = count.saturating_sub(1);
        if id.offset < last {
            self.block(key, id.partition, Blocked { from: id.offset.plus(1), last, count });
        } else {
            self.counts.missed += count;
        }
        true
    }
}

/// The clock is cut to whole milliseconds, so a lease gets one millisecond more and is never short.
fn end_of(clock_ms: u64, duration_ms: u32) -> u64 {
    clock_ms + u64::from(duration_ms) + u64::from(duration_ms > 0)
}
