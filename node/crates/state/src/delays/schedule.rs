//! The table of pending batches, by time, by entry, by id and by partition.
//!
//! Deleting a partition takes its batches out of every answer at once, however many there are. Their memory is
//! freed later, by [`Schedule::sweep`]. No answer depends on how far that has got, so each node sweeps by itself.

use std::ops::Bound;

use imbl::{OrdMap, OrdSet};
use itertools::Itertools;
use raftlog_core::{LogIndex, PartitionId};

use crate::delays::by_partition::ByPartition;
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

/// What a deleted partition has left to free.
#[derive(Clone)]
struct Deleted {
    dues: OrdSet<Due>,
    entries: OrdSet<(LogIndex, Due)>,
}

#[derive(Clone, Default)]
pub struct Schedule {
    /// These two also have the batches of `deleted`.
    pending: OrdMap<Due, EntryRef>,
    times_by_id: OrdMap<u64, i64>,
    dues: ByPartition<Due>,
    entries: ByPartition<(LogIndex, Due)>,
    held_counts: OrdMap<Option<PartitionId>, usize>,
    deleted: OrdMap<PartitionId, Deleted>,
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
        self.dues.of(Some(partition)).map_or(0, OrdSet::len)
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
        self.dues.iter().map(|due| (due, self.pending[&due]))
    }

    /// Unlike [`Self::pending`], it goes through the batches that have yet to be swept.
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
        let tables = partitions.map(Some).chain([None]).filter_map(|id| self.dues.of(id));
        let dues = tables.map(move |dues| dues.range(after(last))).kmerge();
        dues.map(|due| (*due, self.pending[due]))
    }

    /// The pending batches, in the order of the entries that hold them.
    pub fn by_entry(&self) -> impl Iterator<Item = (Due, EntryRef)> {
        self.entries.iter().map(|(_, due)| (due, self.pending[&due]))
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
        self.times_by_id.insert(due.id, due.at_ms);
        self.dues.insert(batch.partition, due);
        self.entries.insert(batch.partition, (batch.entry, due));
        self.count += 1;
        if is_held(due.at_ms) {
            *self.held_counts.entry(batch.partition).or_default() += 1;
            self.held_count += 1;
        }
    }

    /// Returns the batch, if it was pending.
    pub(super) fn remove(&mut self, due: Due) -> Option<EntryRef> {
        let batch = self.get(due)?;
        self.free(due);
        self.dues.remove(batch.partition, due);
        self.entries.remove(batch.partition, (batch.entry, due));
        self.count -= 1;
        if is_held(due.at_ms) {
            self.held_count -= 1;
            if let Some(count @ 2..) = self.held_counts.remove(&batch.partition) {
                self.held_counts.insert(batch.partition, count - 1);
            }
        }
        Some(batch)
    }

    fn free(&mut self, due: Due) {
        self.pending.remove(&due);
        self.times_by_id.remove(&due.id);
    }

    /// Drops the batches in the entries before `end`.
    pub(crate) fn lose_before(&mut self, end: LogIndex) {
        for (due, _) in Vec::from_iter(self.by_entry().take_while(|(_, batch)| batch.entry < end)) {
            self.remove(due);
        }
    }

    pub(crate) fn delete_partition(&mut self, id: PartitionId) {
        let deleted =
            Deleted { dues: self.dues.take(Some(id)), entries: self.entries.take(Some(id)) };
        self.count -= deleted.dues.len();
        self.held_count -= self.held_counts.remove(&Some(id)).unwrap_or(0);
        if !deleted.dues.is_empty() {
            self.deleted.insert(id, deleted);
        }
    }

    /// Frees some more of what deleted partitions have left. Returns whether anything is left.
    pub fn sweep(&mut self) -> bool {
        for _ in 0..SWEPT_AT_ONCE {
            let Some(&(id, _)) = self.deleted.get_min() else { return false };
            let Deleted { dues, entries } = &mut self.deleted[&id];
            entries.remove_min();
            match dues.remove_min() {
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
        for (due, EntryRef { entry, extent, partition }) in self.pending_after(None) {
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

#[cfg(test)]
mod tests {
    use super::*;

    const KEPT: PartitionId = PartitionId(1);
    const DELETED: PartitionId = PartitionId(2);

    /// Only the last of 1,000 batches is not in the partition that has been deleted.
    fn after_a_deletion() -> Schedule {
        let mut schedule = Schedule::default();
        for id in 0..1000 {
            let partition = Some(if id == 999 { KEPT } else { DELETED });
            let batch = EntryRef { entry: LogIndex(id), extent: Extent::default(), partition };
            schedule.insert(Due { at_ms: 5, id }, batch);
        }
        schedule.delete_partition(DELETED);
        schedule
    }

    #[test]
    fn no_answer_depends_on_how_far_the_sweep_has_got() {
        let mut schedule = after_a_deletion();
        loop {
            assert_eq!((schedule.len(), schedule.count_in(DELETED)), (1, 0));
            assert_eq!(
                (schedule.oldest_entry(), schedule.with_id(998)),
                (Some(LogIndex(999)), None)
            );
            assert_eq!(schedule.to_stored().ids, [999]);
            if !schedule.sweep() {
                break;
            }
        }
    }

    #[test]
    fn the_sweep_frees_all_that_a_deletion_has_left_in_small_steps() {
        let mut schedule = after_a_deletion();
        assert!(schedule.sweep());
        assert_eq!(schedule.pending.len(), 1000 - SWEPT_AT_ONCE);
        while schedule.sweep() {}
        let Schedule { pending, times_by_id, deleted, .. } = &schedule;
        assert_eq!([pending.len(), times_by_id.len(), deleted.len()], [1, 1, 0]);
    }
}
