//! The delayed batches that are pending.
//!
//! An append with a `deliver_at_ms` gets no offsets. Its records stay in its entry, and the [`Schedule`]
//! points there. The batch then leaves the schedule in one of two ways: the leader *delivers* it when it is
//! due, by appending it again, or a client cancels it. Meanwhile the cleaner may *relocate* the batch to the
//! end of the log, so that a long delay does not keep all later entries on the disk.
//!
//! A leader may send any of these entries twice, and they may race. Each has an effect only if it finds the
//! batch pending, so a batch gets offsets at most once.
//!
//! A *held* batch has no time yet: it is delivered when its producer commits it. Its place in the schedule
//! is after all real times.

use std::ops::Bound;

use imbl::{OrdMap, OrdSet};
use raftlog_core::{LogIndex, PartitionId};
use raftlog_proto::Failure;

use crate::entry::append::AppendCommand;
use crate::entry::batch::AppendView;
use crate::entry::{ENTRY_OVERHEAD_BYTES, Place};
use crate::outcome::{Applied, Refusal};
use crate::stored::{self, Ending};
use crate::topics::Partition;
use crate::{ShardState, v1};

const SLOT_SHIFT: u32 = 48;
const HELD_FROM_MS: i64 = 1 << 62;

/// The `deliver_at_ms` of a held batch, whose producers are to be asked about it from `unix_ms` on.
pub fn held_until_asked(unix_ms: i64) -> i64 {
    HELD_FROM_MS.saturating_add(unix_ms.max(0))
}

pub fn is_held(deliver_at_ms: i64) -> bool {
    deliver_at_ms >= HELD_FROM_MS
}

/// Names a pending batch. Batches are delivered in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Due {
    pub at_ms: i64,
    /// Where the batch was first stored: the entry, and in the top bits the slot.
    pub id: u64,
}

impl Due {
    pub(crate) fn of_new_batch(at_ms: i64, Place { entry, slot }: Place) -> Self {
        Self { at_ms, id: entry.0 | u64::from(slot) << SLOT_SHIFT }
    }

    /// A delivery or a relocation has the batch's id in place of a fingerprint.
    fn of_batch_appended_again(batch: &AppendCommand<'_>) -> Self {
        Self { at_ms: batch.request.deliver_at_ms.unwrap_or_default(), id: batch.fingerprint }
    }

    /// For a held batch, the time from which its producers are asked.
    pub fn asked_from_ms(self) -> i64 {
        self.at_ms - HELD_FROM_MS
    }

    pub fn first_place(self) -> Place {
        let entry = LogIndex(self.id & ((1 << SLOT_SHIFT) - 1));
        Place { entry, slot: (self.id >> SLOT_SHIFT) as u32 }
    }
}

/// Where a pending batch is now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryRef {
    pub entry: LogIndex,
    /// The size of the batch's request.
    pub bytes: u32,
    /// `None` if version 1 stored the batch.
    pub partition: Option<PartitionId>,
}

impl EntryRef {
    /// About what the batch takes in the log.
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

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn held_count(&self) -> usize {
        self.held_count
    }

    /// The held batches. Those that have waited longest come first.
    pub fn held(&self) -> impl Iterator<Item = (Due, EntryRef)> {
        self.pending_after(Some(Due { at_ms: HELD_FROM_MS - 1, id: u64::MAX }))
    }

    pub fn get(&self, due: Due) -> Option<EntryRef> {
        self.pending.get(&due).copied()
    }

    pub(crate) fn partition_of(&self, due: Due) -> Option<PartitionId> {
        self.get(due)?.partition
    }

    /// Soonest first.
    pub fn pending(&self) -> impl Iterator<Item = (Due, EntryRef)> {
        self.pending_after(None)
    }

    pub fn pending_after(&self, last: Option<Due>) -> impl Iterator<Item = (Due, EntryRef)> {
        let start = last.map_or(Bound::Unbounded, Bound::Excluded);
        self.pending.range((start, Bound::Unbounded)).map(|(due, batch)| (*due, *batch))
    }

    /// The pending batches, in the order of the entries that hold them.
    pub fn by_entry(&self) -> impl Iterator<Item = (Due, EntryRef)> {
        self.entries.iter().map(|(_, due)| (*due, self.pending[due]))
    }

    /// The first entry that holds a pending batch.
    pub(crate) fn oldest_entry(&self) -> Option<LogIndex> {
        self.entries.get_min().map(|(entry, _)| *entry)
    }

    pub(crate) fn retain(&mut self, is_kept: impl Fn(&EntryRef) -> bool) {
        for (due, _) in Vec::from_iter(self.pending().filter(|(_, batch)| !is_kept(batch))) {
            self.remove(due);
        }
    }

    fn insert(&mut self, due: Due, batch: EntryRef) {
        let is_new = self.pending.insert(due, batch).is_none();
        self.held_count += usize::from(is_new && is_held(due.at_ms));
        self.entries.insert((batch.entry, due));
    }

    /// Returns the batch, if it was pending.
    fn remove(&mut self, due: Due) -> Option<EntryRef> {
        let batch = self.pending.remove(&due)?;
        self.entries.remove(&(batch.entry, due));
        self.held_count -= usize::from(is_held(due.at_ms));
        Some(batch)
    }

    pub(crate) fn to_stored(&self) -> stored::Schedule {
        let batches = || self.pending.values();
        let partitions = batches().map(|batch| batch.partition.map_or(0, |id| id.0 + 1));
        let knows_any_partition = batches().any(|batch| batch.partition.is_some());
        stored::Schedule {
            partitions: if knows_any_partition { partitions.collect() } else { Vec::new() },
            deliver_at_ms: self.pending.keys().map(|due| due.at_ms).collect(),
            ids: self.pending.keys().map(|due| due.id).collect(),
            entries: batches().map(|batch| batch.entry.0).collect(),
            bytes: batches().map(|batch| batch.bytes).collect(),
        }
    }

    pub(crate) fn from_stored(stored: stored::Schedule) -> Self {
        let stored::Schedule { deliver_at_ms, ids, entries, bytes, partitions } = stored;
        let dues = deliver_at_ms.into_iter().zip(ids).map(|(at_ms, id)| Due { at_ms, id });
        let mut partitions =
            partitions.into_iter().map(|number| number.checked_sub(1).map(PartitionId));
        let mut schedule = Self::default();
        for (due, (entry, bytes)) in dues.zip(entries.into_iter().zip(bytes)) {
            let partition = partitions.next().flatten();
            schedule.insert(due, EntryRef { entry: LogIndex(entry), bytes, partition });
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
    /// The partition of a delayed batch, unless it has been deleted since the batch was first stored.
    pub fn partition_of_delayed(&self, name: &str, due: Due) -> Option<&Partition> {
        self.partition(name).filter(|partition| partition.created <= due.first_place().entry)
    }

    pub(crate) fn schedule_batch(&mut self, due: Due, entry: LogIndex, request: &AppendView<'_>) {
        let Some(partition) = self.partition_of_delayed(request.partition, due) else { return };
        let partition = v1::notes_partition_of_pending_batch(self.version).then_some(partition.id);
        let bytes = request.encoded().len() as u32;
        self.schedule.insert(due, EntryRef { entry, bytes, partition });
    }

    pub(crate) fn deliver(
        &mut self,
        entry: LogIndex,
        batch: &AppendCommand<'_>,
    ) -> Result<Applied, Failure> {
        let due = Due::of_batch_appended_again(batch);
        let Some(pending) = self.schedule.remove(due) else { return Ok(Applied::Done) };
        if self.partition_of_delayed(batch.request.partition, due).is_none() {
            return Ok(Applied::Done);
        }
        if is_held(due.at_ms) {
            self.messages.note_ending(due, pending.partition, Ending::Committed);
        }
        self.retention.add(entry);
        self.count_batch_bytes(entry, &batch.request);
        self.give_offsets(entry, batch)
    }

    pub(crate) fn relocate(&mut self, entry: LogIndex, batch: &AppendCommand<'_>) -> Applied {
        let due = Due::of_batch_appended_again(batch);
        if self.schedule.remove(due).is_some() {
            self.schedule_batch(due, entry, &batch.request);
        }
        Applied::Done
    }

    /// Drops all of the batches, or none if one of them is not pending.
    pub(crate) fn cancel(
        &mut self,
        entry: LogIndex,
        cancel: &stored::Cancel,
        ending: Ending,
    ) -> Result<(), Refusal> {
        if cancel.dues().any(|due| self.schedule.get(due).is_none()) {
            return Err(Refusal::NotPending);
        }
        let batches =
            Vec::from_iter(cancel.dues().map(|due| (due, self.schedule.partition_of(due))));
        for (due, partition) in batches {
            self.schedule.remove(due);
            self.messages.note_ending(due, partition, ending);
        }
        self.note_hidden(entry);
        Ok(())
    }
}
