//! The delayed batches that are pending. Their records stay in the log, where this points.
//!
//! A *held* batch is one with no time yet: it is delivered when its producer commits it. Its place in
//! the schedule is after all real times.

use std::ops::Bound;

use imbl::{OrdMap, OrdSet};
use raftlog_core::{LogIndex, PartitionId};
use raftlog_proto::Failure;

use crate::entry::Place;
use crate::entry::append::AppendCommand;
use crate::entry::batch::AppendView;
use crate::outcome::{Applied, Refusal};
use crate::stored::Ending;
use crate::topics::Partition;
use crate::{ShardState, stored, v1};

/// About what an entry takes in the log, beyond the request in it.
pub(crate) const ENTRY_OVERHEAD_BYTES: u64 = 72;

/// A pending batch. They are delivered in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Due {
    pub at_ms: i64,
    /// Where it was first stored: the entry, and in the top bits the slot.
    pub id: u64,
}

const SLOT_SHIFT: u32 = 48;
const HELD_FROM_MS: i64 = 1 << 62;

/// The `deliver_at_ms` of a held batch, whose producers are to be asked about it from `unix_ms` on.
pub fn held_until_asked(unix_ms: i64) -> i64 {
    HELD_FROM_MS.saturating_add(unix_ms.max(0))
}

pub fn is_held(deliver_at_ms: i64) -> bool {
    deliver_at_ms >= HELD_FROM_MS
}

impl Due {
    /// For a held batch, the time from which its producers are asked.
    pub fn asked_from_ms(self) -> i64 {
        self.at_ms - HELD_FROM_MS
    }

    pub(crate) fn id_of(Place { entry, slot }: Place) -> u64 {
        entry.0 | u64::from(slot) << SLOT_SHIFT
    }

    pub fn first_place(self) -> Place {
        let entry = LogIndex(self.id & ((1 << SLOT_SHIFT) - 1));
        Place { entry, slot: (self.id >> SLOT_SHIFT) as u32 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryRef {
    pub entry: LogIndex,
    pub bytes: u32,
    /// Version 1 did not note it.
    pub partition: Option<PartitionId>,
}

impl EntryRef {
    /// About what it takes in the log.
    pub fn weight(&self) -> u64 {
        u64::from(self.bytes) + ENTRY_OVERHEAD_BYTES
    }
}

#[derive(Clone, Default)]
pub struct Schedule {
    pending: OrdMap<Due, EntryRef>,
    entries: OrdSet<(LogIndex, Due)>,
    held_count: usize,
}

impl Schedule {
    pub fn len(&self) -> usize {
        self.pending.len()
    }

    pub fn held_count(&self) -> usize {
        self.held_count
    }

    /// Those that have waited longest come first.
    pub fn held(&self) -> impl Iterator<Item = (Due, EntryRef)> {
        self.pending_after(Some(Due { at_ms: HELD_FROM_MS - 1, id: u64::MAX }))
    }

    pub fn get(&self, due: Due) -> Option<EntryRef> {
        self.pending.get(&due).copied()
    }

    /// Soonest first.
    pub fn pending(&self) -> impl Iterator<Item = (Due, EntryRef)> {
        self.pending_after(None)
    }

    pub fn pending_after(&self, last: Option<Due>) -> impl Iterator<Item = (Due, EntryRef)> {
        let later = (last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        self.pending.range(later).map(|(due, place)| (*due, *place))
    }

    /// In the order of the entries that hold them.
    pub fn by_entry(&self) -> impl Iterator<Item = (Due, EntryRef)> {
        self.entries.iter().map(|(_, due)| (*due, self.pending[due]))
    }

    /// The first entry that holds a pending batch.
    pub(crate) fn oldest_entry(&self) -> Option<LogIndex> {
        self.entries.get_min().map(|(entry, _)| *entry)
    }

    pub(crate) fn retain(&mut self, is_kept: impl Fn(&EntryRef) -> bool) {
        for (due, _) in Vec::from_iter(self.pending().filter(|(_, held)| !is_kept(held))) {
            self.remove(due);
        }
    }

    /// Drops all of them or none, and returns which.
    pub(crate) fn cancel(&mut self, cancel: &stored::Cancel) -> bool {
        let are_pending = cancel.dues().all(|due| self.pending.contains_key(&due));
        for due in cancel.dues().filter(|_| are_pending) {
            self.remove(due);
        }
        are_pending
    }

    pub(crate) fn insert(&mut self, due: Due, place: EntryRef) {
        let is_new = self.pending.insert(due, place).is_none();
        self.held_count += usize::from(is_new && is_held(due.at_ms));
        self.entries.insert((place.entry, due));
    }

    /// Returns whether it was pending.
    pub(crate) fn remove(&mut self, due: Due) -> bool {
        let Some(place) = self.pending.remove(&due) else { return false };
        self.entries.remove(&(place.entry, due));
        self.held_count -= usize::from(is_held(due.at_ms));
        true
    }

    pub(crate) fn to_stored(&self) -> stored::Schedule {
        let topics = || self.pending.values().map(|place| place.partition.map_or(0, |id| id.0 + 1));
        stored::Schedule {
            partitions: if topics().any(|it| it > 0) { topics().collect() } else { Vec::new() },
            deliver_at_ms: self.pending.keys().map(|due| due.at_ms).collect(),
            ids: self.pending.keys().map(|due| due.id).collect(),
            entries: self.pending.values().map(|place| place.entry.0).collect(),
            bytes: self.pending.values().map(|place| place.bytes).collect(),
        }
    }

    pub(crate) fn from_stored(stored: stored::Schedule) -> Self {
        let stored::Schedule { deliver_at_ms, ids, entries, bytes, partitions: topics } = stored;
        let dues = deliver_at_ms.into_iter().zip(ids).map(|(at_ms, id)| Due { at_ms, id });
        let mut topics = topics.into_iter().map(|number| number.checked_sub(1).map(PartitionId));
        let mut schedule = Self::default();
        for (due, (entry, bytes)) in dues.zip(entries.into_iter().zip(bytes)) {
            schedule.insert(
                due,
                EntryRef { entry: LogIndex(entry), bytes, partition: topics.next().flatten() },
            );
        }
        schedule
    }
}

impl stored::Cancel {
    pub(crate) fn dues(&self) -> impl Iterator<Item = Due> {
        self.deliver_at_ms.iter().zip(&self.ids).map(|(&at_ms, &id)| Due { at_ms, id })
    }
}

impl FromIterator<Due> for stored::Cancel {
    fn from_iter<I: IntoIterator<Item = Due>>(dues: I) -> Self {
        let (deliver_at_ms, ids) = dues.into_iter().map(|due| (due.at_ms, due.id)).unzip();
        Self { deliver_at_ms, ids }
    }
}

impl ShardState {
    /// The topic of a delayed batch, unless that has been deleted since the batch was first stored.
    pub fn partition_of_delayed(&self, name: &str, due: Due) -> Option<&Partition> {
        self.partition(name).filter(|topic| topic.created <= due.first_place().entry)
    }

    /// A leader may send a delivery again. Only the one that finds the batch pending counts.
    pub(crate) fn deliver(
        &mut self,
        entry: LogIndex,
        batch: &AppendCommand<'_>,
    ) -> Result<Applied, Failure> {
        let due = due(batch, batch.fingerprint);
        let topic = self.schedule.get(due).and_then(|it| it.partition);
        if !self.schedule.remove(due)
            || self.partition_of_delayed(batch.request.partition, due).is_none()
        {
            return Ok(Applied::Done);
        }
        if is_held(due.at_ms) {
            self.messages.end(due, topic, Ending::Committed);
        }
        self.retention.add(entry);
        self.count_batch_bytes(entry, &batch.request);
        self.extend(entry, batch)
    }

    pub(crate) fn relocate(&mut self, entry: LogIndex, batch: &AppendCommand<'_>) -> Applied {
        let due = due(batch, batch.fingerprint);
        if self.schedule.remove(due) {
            self.hold(due, entry, &batch.request);
        }
        Applied::Done
    }

    pub(crate) fn hold(&mut self, due: Due, entry: LogIndex, request: &AppendView<'_>) {
        if let Some(topic) = self.partition_of_delayed(request.partition, due) {
            let topic = v1::notes_partition_of_pending_batch(self.version).then_some(topic.id);
            let bytes = request.encoded().len() as u32;
            self.schedule.insert(due, EntryRef { entry, bytes, partition: topic });
        }
    }

    pub(crate) fn cancel(
        &mut self,
        entry: LogIndex,
        cancel: &stored::Cancel,
        ending: Ending,
    ) -> Result<(), Refusal> {
        let topic_of = |due| (due, self.schedule.get(due).and_then(|it| it.partition));
        let batches = Vec::from_iter(cancel.dues().map(topic_of));
        if !self.schedule.cancel(cancel) {
            return Err(Refusal::NotPending);
        }
        batches.into_iter().for_each(|(due, topic)| self.messages.end(due, topic, ending));
        self.note_hidden(entry);
        Ok(())
    }
}

pub(crate) fn due(command: &AppendCommand<'_>, id: u64) -> Due {
    Due { at_ms: command.request.deliver_at_ms.unwrap_or_default(), id }
}
