//! The table of pending batches, by time, by entry, by id and by partition.
//!
//! Deleting a partition takes its batches out of every answer at once, however many there are. Their memory is
//! freed later, by [`Schedule::sweep`]. No answer depends on how far that has got, so each node sweeps by itself.

use std::ops::Bound;

use imbl::{OrdMap, OrdSet};
use itertools::Itertools;
use raftlog_core::{LogIndex, PartitionId};

use crate::delays::due::{Due, is_held};
use crate::entry::ENTRY_OVERHEAD_BYTES;
use crate::entry::batch::Extent;
use crate::stored;

/// So many batches are freed in well under a millisecond.
const SWEPT_AT_ONCE: usize = 256;

/// Where a pending batch is now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryRef {
    pub entry: LogIndex,
    /// Of a batch with no header, only the size is known, and the position is zero.
    pub extent: Extent,
    /// `None` if version 1 stored the batch.
    pub partition: Option<PartitionId>,
}

impl EntryRef {
    /// About what the batch takes in the log.
    pub fn weight(&self) -> u64 {
        u64::from(self.extent.bytes) + ENTRY_OVERHEAD_BYTES
    }

    pub fn has_header(&self) -> bool {
        self.extent.position > 0
    }
}

#[derive(Clone, Default)]
struct OfPartition {
    dues: OrdSet<Due>,
    held_count: usize,
}

#[derive(Clone, Default)]
pub struct Schedule {
    /// These three also have the batches of `deleted`.
    pending: OrdMap<Due, EntryRef>,
    entries: OrdSet<(LogIndex, Due)>,
    times_by_id: OrdMap<u64, i64>,
    by_partition: OrdMap<Option<PartitionId>, OfPartition>,
    /// The batches that deleted partitions have left.
    deleted: OrdMap<PartitionId, OrdSet<Due>>,
    count: usize,
    held_count: usize,
}

fn after(last: Option<Due>) -> (Bound<Due>, Bound<Due>) {
    (last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)
}

/// Looking up.
impl Schedule {
    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn held_count(&self) -> usize {
        self.held_count
    }

    pub fn count_in(&self, partition: PartitionId) -> usize {
        self.by_partition.get(&Some(partition)).map_or(0, |batches| batches.dues.len())
    }

    /// The held batches. Those that have waited longest come first.
    pub fn held(&self) -> impl Iterator<Item = (Due, EntryRef)> {
        self.pending_after(Some(Due::BEFORE_HELD))
    }

    pub fn get(&self, due: Due) -> Option<EntryRef> {
        self.pending.get(&due).copied().filter(|batch| self.lives(batch))
    }

    pub fn with_id(&self, id: u64) -> Option<Due> {
        let due = Due { at_ms: *self.times_by_id.get(&id)?, id };
        self.get(due).map(|_| due)
    }

    pub(crate) fn partition_of(&self, due: Due) -> Option<PartitionId> {
        self.get(due)?.partition
    }

    /// Soonest first.
    pub fn pending(&self) -> impl Iterator<Item = (Due, EntryRef)> {
        self.pending_after(None)
    }

    pub fn pending_after(&self, last: Option<Due>) -> impl Iterator<Item = (Due, EntryRef)> {
        let later = self.pending.range(after(last)).map(|(due, batch)| (*due, *batch));
        later.filter(|(_, batch)| self.lives(batch))
    }

    /// As [`Self::pending_after`], for the batches that may be of these partitions.
    pub fn pending_in(
        &self,
        partitions: impl Iterator<Item = PartitionId>,
        last: Option<Due>,
    ) -> impl Iterator<Item = (Due, EntryRef)> {
        let tables = partitions.map(Some).chain([None]).filter_map(|id| self.by_partition.get(&id));
        let dues = tables.map(move |batches| batches.dues.range(after(last))).kmerge();
        dues.map(|due| (*due, self.pending[due]))
    }

    /// The pending batches, in the order of the entries that hold them.
    pub fn by_entry(&self) -> impl Iterator<Item = (Due, EntryRef)> {
        self.entries.iter().filter_map(|&(_, due)| Some((due, self.get(due)?)))
    }

    /// The first entry that holds a pending batch.
    pub(crate) fn oldest_entry(&self) -> Option<LogIndex> {
        self.by_entry().next().map(|(_, batch)| batch.entry)
    }

    fn lives(&self, batch: &EntryRef) -> bool {
        batch.partition.is_none_or(|id| !self.deleted.contains_key(&id))
    }
}

/// Changing.
impl Schedule {
    /// The batch must not be pending.
    pub(super) fn insert(&mut self, due: Due, batch: EntryRef) {
        self.pending.insert(due, batch);
        self.entries.insert((batch.entry, due));
        self.times_by_id.insert(due.id, due.at_ms);
        let of_partition = self.by_partition.entry(batch.partition).or_default();
        of_partition.dues.insert(due);
        of_partition.held_count += usize::from(is_held(due.at_ms));
        self.held_count += usize::from(is_held(due.at_ms));
        self.count += 1;
    }

    /// Returns the batch, if it was pending.
    pub(super) fn remove(&mut self, due: Due) -> Option<EntryRef> {
        let batch = self.get(due)?;
        self.free(due);
        let of_partition = self.by_partition.get_mut(&batch.partition)?;
        of_partition.dues.remove(&due);
        of_partition.held_count -= usize::from(is_held(due.at_ms));
        if of_partition.dues.is_empty() {
            self.by_partition.remove(&batch.partition);
        }
        self.held_count -= usize::from(is_held(due.at_ms));
        self.count -= 1;
        Some(batch)
    }

    fn free(&mut self, due: Due) {
        if let Some(batch) = self.pending.remove(&due) {
            self.entries.remove(&(batch.entry, due));
            self.times_by_id.remove(&due.id);
        }
    }

    /// Drops the batches in the entries before `end`.
    pub(crate) fn lose_before(&mut self, end: LogIndex) {
        for (due, _) in Vec::from_iter(self.by_entry().take_while(|(_, batch)| batch.entry < end)) {
            self.remove(due);
        }
    }

    pub(crate) fn delete_partition(&mut self, id: PartitionId) {
        if let Some(OfPartition { dues, held_count }) = self.by_partition.remove(&Some(id)) {
            self.count -= dues.len();
            self.held_count -= held_count;
            self.deleted.insert(id, dues);
        }
    }

    /// Frees some more of what deleted partitions have left. Returns whether anything is left.
    pub fn sweep(&mut self) -> bool {
        for _ in 0..SWEPT_AT_ONCE {
            let Some(&(id, _)) = self.deleted.get_min() else { return false };
            match self.deleted[&id].remove_min() {
                Some(due) => self.free(due),
                None => _ = self.deleted.remove(&id),
            }
        }
        true
    }
}

/// Storing.
impl Schedule {
    pub(crate) fn to_stored(&self) -> stored::Schedule {
        let mut stored = stored::Schedule::default();
        for (due, EntryRef { entry, extent, partition }) in self.pending() {
            stored.deliver_at_ms.push(due.at_ms);
            stored.ids.push(due.id);
            stored.entries.push(entry.0);
            stored.bytes.push(extent.bytes);
            stored.partitions.push(partition.map_or(0, |id| id.0 + 1));
            stored.positions.push(extent.position);
            stored.checksums.push(extent.checksum);
        }
        if stored.partitions.iter().all(|&number| number == 0) {
            stored.partitions.clear();
        }
        if stored.positions.iter().all(|&position| position == 0) {
            stored.positions.clear();
            stored.checksums.clear();
        }
        stored
    }

    pub(crate) fn from_stored(stored: stored::Schedule) -> Self {
        let dues =
            stored.deliver_at_ms.iter().zip(&stored.ids).map(|(&at_ms, &id)| Due { at_ms, id });
        let mut schedule = Self::default();
        for (slot, (due, &entry)) in dues.zip(&stored.entries).enumerate() {
            let item_of = |list: &[u32]| list.get(slot).copied().unwrap_or_default();
            let extent = Extent {
                position: item_of(&stored.positions),
                bytes: item_of(&stored.bytes),
                checksum: item_of(&stored.checksums),
            };
            let partition = item_of(&stored.partitions).checked_sub(1).map(PartitionId);
            schedule.insert(due, EntryRef { entry: LogIndex(entry), extent, partition });
        }
        schedule
    }
}
