//! One subscription: how far it has come, and what is not settled behind that.
//!
//! Each partition is a *lane* with a cursor. A record below the cursor is in one of three states:
//!
//! - *Unsettled:* it has been leased, and is in a map with its attempts and the time when it is due.
//! - *Blocked:* an earlier record of its key was not settled when the cursor passed it. All such
//!   records of a key share one range of offsets, so their number costs no memory.
//! - *Settled:* anything else. It takes no room, so there are no holes to store.
//!
//! Each topic that has some of its dead letters is one more lane, which only a redrive opens.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use raftlog_core::{Offset, PartitionId};

use crate::stored::unsettled::Phase;
use crate::stored::{self, SubscriptionCounts, SubscriptionSettings};

/// The hash of what orders a record. Keys that collide share their order, which costs only speed.
pub type OrderKey = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordId {
    pub partition: PartitionId,
    pub offset: Offset,
}

impl RecordId {
    pub fn new(topic: u32, offset: u64) -> Self {
        Self { partition: PartitionId(topic), offset: Offset(offset) }
    }

    pub fn lease(self, subscription: u32, epoch: u64, attempt: u32) -> stored::Lease {
        stored::Lease {
            subscription,
            epoch,
            partition: self.partition.0,
            offset: self.offset.0,
            attempt,
        }
    }
}

impl From<RecordId> for stored::RecordId {
    fn from(RecordId { partition: topic, offset }: RecordId) -> Self {
        Self { partition: topic.0, offset: offset.0 }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct PartitionCursor {
    pub next: Offset,
    /// Only in a dead-letter topic: where the last redrive ends.
    pub redrive_end: Option<Offset>,
}

#[derive(Clone, Debug)]
pub struct Unsettled {
    pub key: Option<OrderKey>,
    /// How often it has been leased, which is also the number of its latest lease.
    pub leases: u32,
    /// How many of those leases a worker gave back without having begun on the record.
    pub released: u32,
    pub phase: Phase,
    /// The retention clock at which the phase ends.
    pub due_ms: u64,
    /// The last one that a worker gave.
    pub reason: Option<Arc<str>>,
    /// The id of the demand that it was last leased for.
    pub request_id: Option<NonZeroU64>,
    /// It has been removed from its topic, and stays here only until its worker is done with it.
    pub is_removed: bool,
}

impl Unsettled {
    /// The leases that count toward `max_attempts`.
    pub fn attempts(&self) -> u32 {
        self.leases - self.released
    }

    /// Whether its worker has not given it back. The lease may have run out.
    pub fn is_with_worker(&self) -> bool {
        matches!(self.phase, Phase::LeasedAlone | Phase::LeasedInBatch | Phase::Postponed)
    }

    /// Whether it may have killed its worker, given that it is due.
    pub fn is_suspect(&self) -> bool {
        matches!(self.phase, Phase::LeasedAlone | Phase::LeasedInBatch)
    }

    fn reason_bytes(&self) -> usize {
        self.reason.as_deref().map_or(0, str::len)
    }
}

/// The records of one key that wait in one lane.
#[derive(Clone, Copy, Debug)]
pub struct Blocked {
    /// None of them is below this.
    pub from: Offset,
    pub last: Offset,
    pub count: u64,
}

/// What counts toward the limits.
#[derive(Clone, Copy, Default)]
pub struct Load {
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
    /// The name of the token that made it.
    pub owner: Option<Arc<str>>,
    pub settings: Arc<SubscriptionSettings>,
    /// Random, and new with each reset. A lease of another epoch counts for nothing.
    pub epoch: u64,
    /// The last entry that changed it, other than by settling. A choice is made for one revision.
    pub revision: u64,
    pub counts: SubscriptionCounts,
    pub cursors: OrdMap<PartitionId, PartitionCursor>,
    unsettled: OrdMap<RecordId, Unsettled>,
    blocked: OrdMap<(OrderKey, PartitionId), Blocked>,

    // The rest follows from those.
    /// The unsettled records that go out again when they are due,
    redeliveries: OrdSet<(u64, RecordId)>,
    /// and those that become dead letters then.
    exhaustions: OrdSet<(u64, RecordId)>,
    /// Each key's one unsettled record.
    heads: OrdMap<OrderKey, RecordId>,
    /// The blocked keys that have no unsettled record, by where their records begin.
    ready: OrdSet<(Offset, PartitionId, OrderKey)>,
    by_request: OrdSet<(NonZeroU64, RecordId)>,
    reason_bytes: usize,
}

impl Subscription {
    /// Partitions that were added after it begin at their start.
    pub fn cursor_in(&self, topic: PartitionId) -> PartitionCursor {
        self.cursors.get(&topic).copied().unwrap_or_default()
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

    /// Whether a record at the cursor must wait for an earlier one.
    pub fn is_taken(&self, key: OrderKey, lane: PartitionId) -> bool {
        self.heads.contains_key(&key) || self.blocked.contains_key(&(key, lane))
    }

    /// The keys whose next record may go out, oldest first.
    pub fn ready(&self) -> impl Iterator<Item = (OrderKey, PartitionId)> {
        self.ready.iter().map(|&(_, lane, key)| (key, lane))
    }

    /// The last leases of the unsettled records that went to a demand. They may have ended.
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

    pub fn exhausted(&self, clock_ms: u64) -> impl Iterator<Item = RecordId> {
        due(&self.exhaustions, clock_ms)
    }

    pub fn next_redelivery_ms(&self) -> Option<u64> {
        self.redeliveries.get_min().map(|(due_ms, _)| *due_ms)
    }

    pub fn next_exhaustion_ms(&self) -> Option<u64> {
        self.exhaustions.get_min().map(|(due_ms, _)| *due_ms)
    }

    pub fn load(&self) -> Load {
        Load { items: self.unsettled.len() + self.blocked.len(), reason_bytes: self.reason_bytes }
    }

    /// For each lane, the offset below which all is settled.
    pub fn positions(&self) -> BTreeMap<PartitionId, Offset> {
        let mut positions = BTreeMap::new();
        for (&topic, lane) in &self.cursors {
            let start = RecordId { partition: topic, offset: Offset(0) };
            let oldest = self.unsettled.get_next(&start).filter(|(id, _)| id.partition == topic);
            positions.insert(topic, oldest.map_or(lane.next, |(id, _)| id.offset));
        }
        for ((_, topic), blocked) in &self.blocked {
            positions.entry(*topic).and_modify(|it| *it = blocked.from.min(*it));
        }
        positions
    }

    /// Which attempt at its record a live lease is, from 1.
    pub fn attempt_of(&self, lease: &stored::Lease) -> u32 {
        let record = self.unsettled.get(&RecordId::new(lease.partition, lease.offset));
        lease.attempt.saturating_sub(record.map_or(0, |record| record.released))
    }

    /// A lease that runs out on a whole batch shows nothing about any one record. So even after its
    /// last attempt, each of them goes out once more, alone.
    pub fn is_exhausted_when_due(&self, record: &Unsettled) -> bool {
        match record.phase {
            Phase::GivenUp => true,
            Phase::LeasedInBatch | Phase::Released => false,
            _ => record.attempts() >= self.settings.max_attempts,
        }
    }

    fn timetable_of(&mut self, record: &Unsettled) -> &mut OrdSet<(u64, RecordId)> {
        if self.is_exhausted_when_due(record) {
            &mut self.exhaustions
        } else {
            &mut self.redeliveries
        }
    }

    fn index(&mut self, id: RecordId, record: &Unsettled) {
        self.timetable_of(record).insert((record.due_ms, id));
        self.by_request.extend(record.request_id.map(|request_id| (request_id, id)));
        self.reason_bytes += record.reason_bytes();
    }

    fn unindex(&mut self, id: RecordId, record: &Unsettled) {
        self.timetable_of(record).remove(&(record.due_ms, id));
        if let Some(request_id) = record.request_id {
            self.by_request.remove(&(request_id, id));
        }
        self.reason_bytes -= record.reason_bytes();
    }

    /// Its key must have no other unsettled record.
    pub(super) fn insert(&mut self, id: RecordId, record: Unsettled) {
        if let Some(key) = record.key {
            self.heads.insert(key, id);
            for (&(_, lane), blocked) in self.blocked.range(cursors_of(key)) {
                self.ready.remove(&(blocked.from, lane, key));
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

    /// Returns whether it was unsettled.
    pub(super) fn remove(&mut self, id: RecordId) -> bool {
        let Some(record) = self.unsettled.remove(&id) else { return false };
        self.unindex(id, &record);
        if let Some(key) = record.key {
            self.heads.remove(&key);
            for (&(_, lane), blocked) in self.blocked.range(cursors_of(key)) {
                self.ready.insert((blocked.from, lane, key));
            }
        }
        true
    }

    /// Adds records to those of a key that wait.
    pub(super) fn block(&mut self, key: OrderKey, lane: PartitionId, more: Blocked) {
        let blocked = self.unblock(key, lane).map_or(more, |before| Blocked {
            from: before.from.min(more.from),
            last: before.last.max(more.last),
            count: before.count + more.count,
        });
        if !self.heads.contains_key(&key) {
            self.ready.insert((blocked.from, lane, key));
        }
        self.blocked.insert((key, lane), blocked);
    }

    pub(super) fn unblock(&mut self, key: OrderKey, lane: PartitionId) -> Option<Blocked> {
        let blocked = self.blocked.remove(&(key, lane))?;
        self.ready.remove(&(blocked.from, lane, key));
        Some(blocked)
    }

    /// Forgets the unsettled and blocked records of some lanes, and returns how many there were.
    pub(super) fn forget(&mut self, is_gone: impl Fn(PartitionId) -> bool) -> u64 {
        let records =
            Vec::from_iter(self.unsettled.keys().copied().filter(|id| is_gone(id.partition)));
        let keys = Vec::from_iter(self.blocked.keys().copied().filter(|(_, lane)| is_gone(*lane)));
        let blocked = keys.into_iter().filter_map(|(key, lane)| self.unblock(key, lane));
        let count = records.len() as u64 + blocked.map(|it| it.count).sum::<u64>();
        for id in records {
            self.remove(id);
        }
        count
    }

    pub(super) fn configure(&mut self, settings: SubscriptionSettings) {
        let is_limit_new = settings.max_attempts != self.settings.max_attempts;
        self.settings = Arc::new(settings);
        if is_limit_new {
            (self.redeliveries, self.exhaustions, self.reason_bytes) = Default::default();
            for (id, record) in &self.unsettled.clone() {
                self.index(*id, record);
            }
        }
    }

    pub(super) fn to_stored(&self) -> stored::Subscription {
        let cursors = self.cursors.iter().map(|(topic, lane)| stored::PartitionCursor {
            partition: topic.0,
            next: lane.next.0,
            redrive_end: lane.redrive_end.map(|end| end.0),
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
        let blocked = self.blocked.iter().map(|(&(key, lane), it)| it.to_stored(key, lane));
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
        let lane = |it: &stored::PartitionCursor| {
            (
                PartitionId(it.partition),
                PartitionCursor { next: Offset(it.next), redrive_end: it.redrive_end.map(Offset) },
            )
        };
        let mut subscription = Self {
            id: stored.id,
            topic: stored.topic.into(),
            name: stored.name.into(),
            owner: (!stored.owner.is_empty()).then(|| stored.owner.into()),
            settings: Arc::new(stored.settings.unwrap_or_default()),
            epoch: stored.epoch,
            revision: stored.revision,
            counts: stored.counts.unwrap_or_default(),
            cursors: stored.cursors.iter().map(lane).collect(),
            unsettled: OrdMap::new(),
            blocked: OrdMap::new(),
            redeliveries: OrdSet::new(),
            exhaustions: OrdSet::new(),
            heads: OrdMap::new(),
            ready: OrdSet::new(),
            by_request: OrdSet::new(),
            reason_bytes: 0,
        };
        for it in stored.unsettled {
            let record = Unsettled {
                key: it.key,
                leases: it.leases,
                released: it.released,
                phase: it.phase(),
                due_ms: it.due_ms,
                request_id: NonZeroU64::new(it.request_id),
                is_removed: it.is_removed,
                reason: (!it.reason.is_empty()).then(|| it.reason.into()),
            };
            subscription.insert(RecordId::new(it.partition, it.offset), record);
        }
        for it in &stored.blocked {
            subscription.block(it.key, PartitionId(it.partition), it.into());
        }
        subscription
    }
}

impl Blocked {
    pub fn only(offset: Offset) -> Self {
        Self { from: offset, last: offset, count: 1 }
    }

    pub fn to_stored(self, key: OrderKey, lane: PartitionId) -> stored::BlockedKey {
        let Self { from, last, count } = self;
        stored::BlockedKey { partition: lane.0, key, first: from.0, last: last.0, count }
    }
}

impl From<&stored::BlockedKey> for Blocked {
    fn from(it: &stored::BlockedKey) -> Self {
        Self { from: Offset(it.first), last: Offset(it.last), count: it.count }
    }
}

fn cursors_of(key: OrderKey) -> std::ops::RangeInclusive<(OrderKey, PartitionId)> {
    (key, PartitionId(0))..=(key, PartitionId(u32::MAX))
}

fn due(timetable: &OrdSet<(u64, RecordId)>, clock_ms: u64) -> impl Iterator<Item = RecordId> {
    timetable.iter().take_while(move |(due_ms, _)| *due_ms <= clock_ms).map(|(_, id)| *id)
}
