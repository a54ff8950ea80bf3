//! Applies a *round*: some workers' settlements, and the leader's choice of what to lease next.
//!
//! The leader chooses, because that takes the records' tags and keys, which only the log has. The
//! state checks each step again, since settlements may have come between the choice and its entry.

use std::num::NonZeroU64;

use raftlog_core::{LogIndex, Offset, PartitionId};

use crate::ShardState;
use crate::limits::{MAX_REASONS_BYTES, SHORT_REASON_BYTES};
use crate::outcome::{Applied, LeaseBatchOutcome, Refusal};
use crate::stored::grant::Source;
use crate::stored::unsettled::Phase;
use crate::stored::{Action, Choice, Grant, Lease, LeaseBatch, Settlement};
use crate::subscriptions::{Blocked, RecordId, Subscription, Unsettled};
use crate::version::Version;

/// What acknowledging a lease would come to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LeaseStatus {
    Valid,
    SettledAlready,
    Lost,
}

impl ShardState {
    pub(crate) fn apply_lease_batch(
        &mut self,
        entry: LogIndex,
        lease_batch: &LeaseBatch,
    ) -> Applied {
        let clock_ms = self.retention.advance(lease_batch.clock_ms);
        let latest_batch = self.subscriptions.latest_batch;
        let mut room = MAX_REASONS_BYTES.saturating_sub(self.subscriptions.load.reason_bytes);
        let version = self.version;
        let outcome = self.subscriptions.change(lease_batch.subscription, |subscription| {
            let settle = |it| subscription.settle(it, clock_ms, version, &mut room);
            let settled = lease_batch.settlements.iter().map(settle).collect();
            let choice = lease_batch.choice.as_ref().filter(|choice| {
                choice.revision == subscription.revision
                    && choice.after.is_none_or(|batch| Some(batch) == latest_batch)
            });
            let attempts = choice.map(|choice| subscription.apply_choice(entry, choice, clock_ms));
            LeaseBatchOutcome { settled, attempts }
        });
        outcome.map_or(Applied::Refused(Refusal::NoSuchSubscription), |it| {
            Applied::LeaseBatch(it.into())
        })
    }
}

impl Subscription {
    pub(crate) fn status_of(&self, lease: &Lease, clock_ms: u64) -> LeaseStatus {
        let is_out = |record: &Unsettled| record.is_with_worker() && record.due_ms > clock_ms;
        match self.unsettled().get(&RecordId::new(lease.partition, lease.offset)) {
            _ if lease.epoch != self.epoch => LeaseStatus::Lost,
            None => LeaseStatus::SettledAlready,
            Some(record) if record.leases != lease.attempt && is_out(record) => LeaseStatus::Lost,
            Some(_) => LeaseStatus::Valid,
        }
    }

    pub(crate) fn acknowledge(&mut self, lease: &Lease) {
        self.counts.acknowledged +=
            u64::from(self.remove(RecordId::new(lease.partition, lease.offset)));
    }

    /// Whether the leader may make a dead letter of the record, which this lease was the last of.
    pub(crate) fn is_exhausted(&self, lease: &Lease, clock_ms: u64) -> bool {
        let record = self.unsettled().get(&RecordId::new(lease.partition, lease.offset));
        lease.epoch == self.epoch
            && record.is_some_and(|it| self.is_exhausted_when_due(it) && it.due_ms <= clock_ms)
    }

    /// Of the records that these leases were the last of, so many have been copied.
    pub(crate) fn give_up(&mut self, leases: &[Lease], dead_letters: u64) {
        for lease in leases {
            self.remove(RecordId::new(lease.partition, lease.offset));
        }
        self.counts.dead_letters += dead_letters;
        self.counts.missed += (leases.len() as u64).saturating_sub(dead_letters);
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

    /// `room` is what is left for reasons.
    fn settle(
        &mut self,
        settlement: &Settlement,
        clock_ms: u64,
        version: Version,
        room: &mut usize,
    ) -> bool {
        let (lease, action) = (settlement.lease.unwrap_or_default(), settlement.action());
        let status = self.status_of(&lease, clock_ms);
        if action == Action::Ack {
            if status == LeaseStatus::Valid {
                self.acknowledge(&lease);
            }
            return status != LeaseStatus::Lost;
        }
        let id = RecordId::new(lease.partition, lease.offset);
        let record = self.unsettled().get(&id).filter(|it| it.leases == lease.attempt);
        let Some(mut record) = record.filter(|_| status == LeaseStatus::Valid).cloned() else {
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
        let settings = &self.settings;
        let after = |default_ms| end_of(clock_ms, settlement.duration_ms.unwrap_or(default_ms));
        (record.phase, record.due_ms) = match action {
            Action::Extend => (record.phase, after(settings.lease_ms)),
            Action::Postpone => (Phase::Postponed, after(settings.lease_ms)),
            Action::Release => (Phase::Released, 0),
            Action::Retry if record.attempts() < settings.max_attempts => {
                let pause = settings.backoff_ms.get(record.attempts() as usize - 1);
                (Phase::BackingOff, after(pause.or(settings.backoff_ms.last()).map_or(0, |it| *it)))
            }
            Action::Retry | Action::Reject | Action::Ack => (Phase::GivenUp, 0),
        };
        record.released += u32::from(action == Action::Release && version >= Version::THIRD);
        let reason = &settlement.reason;
        if !reason.is_empty() && !record.is_removed {
            let kept = &reason[..reason.floor_char_boundary(SHORT_REASON_BYTES.max(*room))];
            *room = room.saturating_sub(kept.len());
            record.reason = Some(kept.into());
        }
        self.update(id, record);
        true
    }

    /// Returns the number of each grant's lease.
    fn apply_choice(&mut self, entry: LogIndex, choice: &Choice, clock_ms: u64) -> Vec<u32> {
        self.revision = entry.0;
        let mut missed = choice.missed;
        for it in &choice.gone {
            missed += u64::from(self.remove(RecordId::new(it.partition, it.offset)));
        }
        for it in &choice.exhausted {
            missed +=
                self.unblock(it.key, PartitionId(it.partition)).map_or(0, |blocked| blocked.count);
        }
        self.counts.missed += missed;
        let attempts = choice.grants.iter().map(|it| self.grant(it, clock_ms)).collect();
        for it in &choice.passed {
            self.note_reached(PartitionId(it.partition), it.count);
            self.block(it.key, PartitionId(it.partition), it.into());
        }
        for it in &choice.cursors {
            let lane = self.cursors.entry(PartitionId(it.partition)).or_default();
            lane.next = lane.next.max(Offset(it.offset));
        }
        if self.counts.redriven > 0
            && self.cursors.values().all(|it| it.redrive_end <= Some(it.next))
        {
            self.counts.missed += std::mem::take(&mut self.counts.redriven);
        }
        attempts
    }

    /// A cursor has come to so many records.
    fn note_reached(&mut self, lane: PartitionId, records: u64) {
        if self.counts.redriven > 0 && self.cursor_in(lane).redrive_end.is_some() {
            self.counts.redriven = self.counts.redriven.saturating_sub(records);
        }
    }

    fn grant(&mut self, grant: &Grant, clock_ms: u64) -> u32 {
        let id = RecordId::new(grant.partition, grant.offset);
        let phase = if grant.is_in_batch { Phase::LeasedInBatch } else { Phase::LeasedAlone };
        let (due_ms, request_id) =
            (end_of(clock_ms, grant.lease_ms), NonZeroU64::new(grant.request_id));
        let is_free = match (grant.source(), grant.key) {
            (Source::Unsettled, _) => {
                let is_due =
                    |it: &&Unsettled| it.due_ms <= clock_ms && !self.is_exhausted_when_due(it);
                let Some(record) = self.unsettled().get(&id).filter(is_due) else { return 0 };
                let leases = record.leases.saturating_add(1);
                self.update(id, Unsettled { leases, phase, due_ms, request_id, ..record.clone() });
                return leases;
            }
            (Source::Cursor, key) => self.take_from_cursor(id, key),
            (Source::BlockedKey, key) => key.is_some_and(|key| self.take_from_blocked(id, key)),
        };
        if is_free {
            self.insert(
                id,
                Unsettled {
                    key: grant.key,
                    leases: 1,
                    released: 0,
                    phase,
                    due_ms,
                    request_id,
                    reason: None,
                    is_removed: false,
                },
            );
        }
        is_free.into()
    }

    fn take_from_cursor(&mut self, id: RecordId, key: Option<u64>) -> bool {
        if id.offset < self.cursor_in(id.partition).next {
            return false;
        }
        self.note_reached(id.partition, 1);
        let taken = key.filter(|&key| self.is_taken(key, id.partition));
        if let Some(key) = taken {
            // The cursor is about to pass it, so it must not be forgotten.
            self.block(key, id.partition, Blocked::only(id.offset));
        }
        taken.is_none()
    }

    fn take_from_blocked(&mut self, id: RecordId, key: u64) -> bool {
        let blocked = self.blocked().get(&(key, id.partition)).copied();
        let holds_it = |it: &Blocked| (it.from..=it.last).contains(&id.offset);
        let Some(Blocked { last, count, .. }) = blocked.filter(holds_it) else { return false };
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

/// The clock is cut to whole milliseconds, so a lease gets one more and is never short.
fn end_of(clock_ms: u64, duration_ms: u32) -> u64 {
    clock_ms + u64::from(duration_ms) + u64::from(duration_ms > 0)
}
