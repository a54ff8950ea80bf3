//! One subscription: how far it has come, and what is not settled behind that.
//!
//! A subscription has a *cursor* in each partition. A record below the cursor is in one of three states:
//!
//! - *Unsettled:* the record has been leased, and is in a map with its attempts and the time when it is due.
//! - *Blocked:* an earlier record of its key was not settled when the cursor passed the record. All such
//!   records of a key share one range of offsets, so their number costs no memory.
//! - *Settled:* anything else. Such a record takes no room, so there are no holes to store.
//!
//! The subscription also has a cursor in each topic that holds some of its dead letters. That cursor stands
//! still until a *redrive* lets it go on.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use raftlog_core::{Offset, PartitionId};

use crate::stored::unsettled::Phase;
use crate::stored::{self, SubscriptionCounts, SubscriptionSettings};
use crate::subscriptions::records::{Blocked, OrderKey, RecordId, Unsettled};

#[derive(Clone, Copy, Debug, Default)]
pub struct PartitionCursor {
    /// The first offset that the subscription has not come to.
    pub next: Offset,
    /// Only in a dead-letter topic: where the last redrive ends.
    pub redrive_end: Option<Offset>,
}

impl PartitionCursor {
    /// In a dead-letter topic, where nothing from `next` on has been redriven.
    pub(super) fn awaiting_redrive(next: Offset) -> Self {
        Self { next, redrive_end: Some(next) }
    }

    pub(super) fn is_for_redrives(&self) -> bool {
        self.redrive_end.is_some()
    }

    pub(super) fn is_redriving(&self) -> bool {
        self.redrive_end > Some(self.next)
    }
}

/// What counts toward the limits.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    /// Unsettled records and blocked keys.
    pub items: usize,
    pub reason_bytes: usize,
}

#[derive(Clone)]
pub struct Subscription {
    /// Never given out again, and never zero.
    pub id: u32,
    pub topic: Arc<str>,
    pub name: Arc<str>,
    /// The name of the token that made the subscription.
    pub owner: Option<Arc<str>>,
    pub settings: Arc<SubscriptionSettings>,
    /// Random, and new with each reset. A lease of another epoch counts for nothing.
    pub epoch: u64,
    /// The last entry that changed the subscription, other than by settling. A choice is made for one
    /// revision.
    pub revision: u64,
    pub counts: SubscriptionCounts,
    pub cursors: OrdMap<PartitionId, PartitionCursor>,
    unsettled: OrdMap<RecordId, Unsettled>,
    blocked: OrdMap<(OrderKey, PartitionId), Blocked>,

    // The rest follows from the fields above.
    /// The unsettled records that go out again when they are due, by that time.
    redeliveries: OrdSet<(u64, RecordId)>,
    /// The unsettled records that become dead letters when they are due, by that time.
    exhaustions: OrdSet<(u64, RecordId)>,
    /// Each key's one unsettled record.
    heads: OrdMap<OrderKey, RecordId>,
    /// The blocked keys that have no unsettled record, by where their records begin.
    ready: OrdSet<(Offset, PartitionId, OrderKey)>,
    by_request: OrdSet<(NonZeroU64, RecordId)>,
    reason_bytes: usize,
}

impl Subscription {
    /// Partitions that were added after the subscription begin at their start.
    pub fn cursor_in(&self, partition: PartitionId) -> PartitionCursor {
        self.cursors.get(&partition).copied().unwrap_or_default()
    }

    pub(super) fn is_redriving(&self) -> bool {
        self.cursors.values().any(PartitionCursor::is_redriving)
    }

    pub fn unsettled(&self) -> &OrdMap<RecordId, Unsettled> {
        &self.unsettled
    }

    pub fn blocked(&self) -> &OrdMap<(OrderKey, PartitionId), Blocked> {
        &self.blocked
    }

    pub fn head_of(&self, key: OrderKey) -> Option<RecordId> {
        self.heads.get(&key).copied()
    }

    /// Whether a record at the cursor must wait for an earlier record of its key.
    pub(super) fn is_taken(&self, key: OrderKey, partition: PartitionId) -> bool {
        self.heads.contains_key(&key) || self.blocked.contains_key(&(key, partition))
    }

    /// The keys whose next record may go out, oldest first.
    pub fn ready(&self) -> impl Iterator<Item = (OrderKey, PartitionId)> {
        self.ready.iter().map(|&(_, partition, key)| (key, partition))
    }

    /// The last leases of the unsettled records that went to a request. The leases may have ended.
    pub fn leases_for(&self, request_id: NonZeroU64) -> Vec<stored::Lease> {
        let all =
            (request_id, RecordId::new(0, 0))..=(request_id, RecordId::new(u32::MAX, u64::MAX));
        let lease =
            |(_, id): &(_, RecordId)| id.lease(self.id, self.epoch, self.unsettled[id].leases);
        self.by_request.range(all).map(lease).collect()
    }

    pub fn redeliveries_due(&self, clock_ms: u64) -> impl Iterator<Item = RecordId> {
        due(&self.redeliveries, clock_ms)
    }

    /// The records that are to become dead letters by now.
    pub fn exhausted(&self, clock_ms: u64) -> impl Iterator<Item = RecordId> {
        due(&self.exhaustions, clock_ms)
    }

    pub fn next_redelivery_ms(&self) -> Option<u64> {
        self.redeliveries.get_min().map(|(due_ms, _)| *due_ms)
    }

    pub fn next_exhaustion_ms(&self) -> Option<u64> {
        self.exhaustions.get_min().map(|(due_ms, _)| *due_ms)
    }

    pub(super) fn load(&self) -> Load {
        Load { items: self.unsettled.len() + self.blocked.len(), reason_bytes: self.reason_bytes }
    }

    /// For each partition with a cursor, the offset below which all is settled.
    pub fn positions(&self) -> BTreeMap<PartitionId, Offset> {
        let mut positions = BTreeMap::new();
        for (&partition, cursor) in &self.cursors {
            let start = RecordId { partition, offset: Offset(0) };
            let oldest =
                self.unsettled.get_next(&start).filter(|(id, _)| id.partition == partition);
            positions.insert(partition, oldest.map_or(cursor.next, |(id, _)| id.offset));
        }
        for ((_, partition), blocked) in &self.blocked {
            positions
                .entry(*partition)
                .and_modify(|position| *position = blocked.from.min(*position));
        }
        positions
    }

    /// Which attempt at its record a live lease is, from 1.
    pub fn attempt_of(&self, lease: &stored::Lease) -> u32 {
        let record = self.unsettled.get(&RecordId::of_lease(lease));
        lease.attempt.saturating_sub(record.map_or(0, |record| record.released))
    }

    /// Whether the record has had its last attempt. A lease that runs out on a whole batch shows nothing
    /// about any one record. So even after its last attempt, each record of a batch goes out once more,
    /// alone.
    pub(super) fn is_exhausted_when_due(&self, record: &Unsettled) -> bool {
        match record.phase {
            Phase::GivenUp => true,
            Phase::LeasedInBatch | Phase::Released => false,
            _ => record.attempts() >= self.settings.max_attempts,
        }
    }

    fn due_times_of(&mut self, record: &Unsettled) -> &mut OrdSet<(u64, RecordId)> {
        if self.is_exhausted_when_due(record) {
            &mut self.exhaustions
        } else {
            &mut self.redeliveries
        }
    }

    /// Enters an unsettled record in the fields that follow from it.
    fn index(&mut self, id: RecordId, record: &Unsettled) {
        self.due_times_of(record).insert((record.due_ms, id));
        self.by_request.extend(record.request_id.map(|request_id| (request_id, id)));
        self.reason_bytes += record.reason_bytes();
    }

    fn unindex(&mut self, id: RecordId, record: &Unsettled) {
        self.due_times_of(record).remove(&(record.due_ms, id));
        if let Some(request_id) = record.request_id {
            self.by_request.remove(&(request_id, id));
        }
        self.reason_bytes -= record.reason_bytes();
    }

    /// The record's key must have no other unsettled record.
    pub(super) fn insert(&mut self, id: RecordId, record: Unsettled) {
        if let Some(key) = record.key {
            self.heads.insert(key, id);
            for (&(_, partition), blocked) in self.blocked.range(in_any_partition(key)) {
                self.ready.remove(&(blocked.from, partition, key));
            }
        }
        self.index(id, &record);
        self.unsettled.insert(id, record);
    }

    /// Replaces an unsettled record by a later state of itself.
    pub(super) fn update(&mut self, id: RecordId, record: Unsettled) {
        if let Some(before) = self.unsettled.insert(id, record.clone()) {
            self.unindex(id, &before);
        }
        self.index(id, &record);
    }

    /// Returns whether the record was unsettled.
    pub(super) fn remove(&mut self, id: RecordId) -> bool {
        let Some(record) = self.unsettled.remove(&id) else { return false };
        self.unindex(id, &record);
        if let Some(key) = record.key {
            self.heads.remove(&key);
            for (&(_, partition), blocked) in self.blocked.range(in_any_partition(key)) {
                self.ready.insert((blocked.from, partition, key));
            }
        }
        true
    }

    /// Adds records to the blocked records of a key.
    pub(super) fn block(&mut self, key: OrderKey, partition: PartitionId, more: Blocked) {
        let blocked = self.unblock(key, partition).map_or(more, |before| Blocked {
            from: before.from.min(more.from),
            last: before.last.max(more.last),
            count: before.count + more.count,
        });
        if !self.heads.contains_key(&key) {
            self.ready.insert((blocked.from, partition, key));
        }
        self.blocked.insert((key, partition), blocked);
    }

    pub(super) fn unblock(&mut self, key: OrderKey, partition: PartitionId) -> Option<Blocked> {
        let blocked = self.blocked.remove(&(key, partition))?;
        self.ready.remove(&(blocked.from, partition, key));
        Some(blocked)
    }

    /// Forgets the unsettled and blocked records of some partitions, and returns how many there were.
    pub(super) fn forget(&mut self, is_gone: impl Fn(PartitionId) -> bool) -> u64 {
        let records =
            Vec::from_iter(self.unsettled.keys().copied().filter(|id| is_gone(id.partition)));
        let keys = self.blocked.keys().copied().filter(|(_, partition)| is_gone(*partition));
        let keys = Vec::from_iter(keys);
        let blocked = keys.into_iter().filter_map(|(key, partition)| self.unblock(key, partition));
        let count = records.len() as u64 + blocked.map(|blocked| blocked.count).sum::<u64>();
        for id in records {
            self.remove(id);
        }
        count
    }

    pub(super) fn forget_all(&mut self) {
        self.forget(|_| true);
    }

    /// A new limit on attempts changes which records are exhausted when they are due.
    pub(super) fn configure(&mut self, settings: SubscriptionSettings) {
        let is_limit_new = settings.max_attempts != self.settings.max_attempts;
        self.settings = Arc::new(settings);
        if is_limit_new {
            self.redeliveries = OrdSet::new();
            self.exhaustions = OrdSet::new();
            self.reason_bytes = 0;
            for (id, record) in &self.unsettled.clone() {
                self.index(*id, record);
            }
        }
    }

    pub(super) fn to_stored(&self) -> stored::Subscription {
        let cursors = self.cursors.iter().map(|(partition, cursor)| stored::PartitionCursor {
            partition: partition.0,
            next: cursor.next.0,
            redrive_end: cursor.redrive_end.map(|end| end.0),
        });
        let unsettled = self.unsettled.iter().map(|(id, record)| stored::Unsettled {
            partition: id.partition.0,
            offset: id.offset.0,
            key: record.key,
            leases: record.leases,
            released: record.released,
            phase: record.phase.into(),
            due_ms: record.due_ms,
            reason: record.reason.as_deref().unwrap_or_default().to_owned(),
            request_id: record.request_id.map_or(0, NonZeroU64::get),
            is_removed: record.is_removed,
        });
        let blocked = self.blocked.iter();
        let blocked = blocked.map(|(&(key, partition), blocked)| blocked.to_stored(key, partition));
        stored::Subscription {
            id: self.id,
            topic: self.topic.to_string(),
            name: self.name.to_string(),
            owner: self.owner.as_deref().unwrap_or_default().to_owned(),
            settings: Some((*self.settings).clone()),
            epoch: self.epoch,
            revision: self.revision,
            cursors: cursors.collect(),
            unsettled: unsettled.collect(),
            blocked: blocked.collect(),
            counts: Some(self.counts),
        }
    }

    pub(super) fn from_stored(stored: stored::Subscription) -> Self {
        let cursors = stored.cursors.iter().map(|cursor| {
            let next = Offset(cursor.next);
            let redrive_end = cursor.redrive_end.map(Offset);
            (PartitionId(cursor.partition), PartitionCursor { next, redrive_end })
        });
        let mut subscription = Self {
            id: stored.id,
            topic: stored.topic.into(),
            name: stored.name.into(),
            owner: (!stored.owner.is_empty()).then(|| stored.owner.into()),
            settings: Arc::new(stored.settings.unwrap_or_default()),
            epoch: stored.epoch,
            revision: stored.revision,
            counts: stored.counts.unwrap_or_default(),
            cursors: cursors.collect(),
            unsettled: OrdMap::new(),
            blocked: OrdMap::new(),
            redeliveries: OrdSet::new(),
            exhaustions: OrdSet::new(),
            heads: OrdMap::new(),
            ready: OrdSet::new(),
            by_request: OrdSet::new(),
            reason_bytes: 0,
        };
        for unsettled in stored.unsettled {
            let record = Unsettled {
                key: unsettled.key,
                leases: unsettled.leases,
                released: unsettled.released,
                phase: unsettled.phase(),
                due_ms: unsettled.due_ms,
                request_id: NonZeroU64::new(unsettled.request_id),
                is_removed: unsettled.is_removed,
                reason: (!unsettled.reason.is_empty()).then(|| unsettled.reason.into()),
            };
            subscription.insert(RecordId::new(unsettled.partition, unsettled.offset), record);
        }
        for blocked in &stored.blocked {
            subscription.block(blocked.key, PartitionId(blocked.partition), blocked.into());
        }
        subscription
    }
}

fn in_any_partition(key: OrderKey) -> RangeInclusive<(OrderKey, PartitionId)> {
    (key, PartitionId(0))..=(key, PartitionId(u32::MAX))
}

fn due(due_times: &OrdSet<(u64, RecordId)>, clock_ms: u64) -> impl Iterator<Item = RecordId> {
    due_times.iter().take_while(move |(due_ms, _)| *due_ms <= clock_ms).map(|(_, id)| *id)
}
