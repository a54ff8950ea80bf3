//! The index of batches that the cleaner has appended again.
//!
//! They keep their offsets, so unlike the others they are in no order across the runs. Each run
//! has its own sorted, and a look-up asks every run that has any.

use std::ops::Range;

use bytes::{Buf, BufMut};

use super::run::Run;
use super::{Batch, Offset, PartitionId};
use crate::{LogIndex, Result};

pub(super) const MOVED_BYTES: usize = 56;

/// Where a batch is now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The batch, with the offsets that it had at first, whichever records are left.
    pub batch: Batch,
    /// How many of the batch's records the cleaner has kept.
    pub records_left: u32,
    /// The entry that gave the batch its offsets.
    pub origin: LogIndex,
    /// Where the batch begins in the entry's body. Zero unless the batch has been moved.
    pub position: u32,
    /// How much of the entry's body the batch takes. Zero unless the batch has been moved.
    pub bytes: u32,
}

impl From<Batch> for Placement {
    fn from(batch: Batch) -> Self {
        Self { batch, records_left: batch.records, origin: batch.entry, position: 0, bytes: 0 }
    }
}

impl Placement {
    /// Whether it has left the entry of its origin.
    pub fn is_moved(&self) -> bool {
        self.origin != self.batch.entry
    }

    /// What follows the fields of an ordinary item.
    pub(super) fn put_rest(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.origin.0);
        [self.records_left, self.position, self.bytes]
            .into_iter()
            .for_each(|it| out.put_u32_le(it));
    }

    pub(super) fn with_rest(batch: Batch, mut rest: &[u8]) -> Self {
        let origin = LogIndex(rest.get_u64_le());
        let [records_left, position, bytes] = [(); 3].map(|()| rest.get_u32_le());
        Self { batch, records_left, origin, position, bytes }
    }
}

/// Keeps the first `limit` of the batches that it is shown, by offset.
pub(super) struct Nearest {
    entries: Range<LogIndex>,
    limit: usize,
    pub(super) found: Vec<Placement>,
}

impl Nearest {
    /// Only batches in `entries` count.
    pub(super) fn new(entries: Range<LogIndex>, limit: usize) -> Self {
        Self { entries, limit, found: Vec::new() }
    }

    /// Takes batches in the order of their offsets, and stops at the first that is too far.
    pub(super) fn offer(&mut self, sorted: impl Iterator<Item = Result<Placement>>) -> Result<()> {
        for placement in sorted {
            let placement = placement?;
            let slot = self.found.partition_point(|it| it.batch.first < placement.batch.first);
            if slot == self.limit {
                break;
            } else if self.entries.contains(&placement.batch.entry) {
                self.found.insert(slot, placement);
                self.found.truncate(self.limit);
            }
        }
        Ok(())
    }

    pub(super) fn search(
        &mut self,
        runs: &[Run],
        topic: PartitionId,
        offset: Offset,
    ) -> Result<()> {
        let Range { start, end } = self.entries;
        let mut overlapping =
            runs.iter().filter(|run| run.span.last >= start && run.span.first < end);
        overlapping.try_for_each(|run| self.offer(run.moved_from(topic, offset)?))
    }
}
