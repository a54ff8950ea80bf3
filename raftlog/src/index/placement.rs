//! Where a batch is: in the entry that gave it its offsets, or in a move.

use bytes::{Buf, BufMut};

use super::Batch;
use crate::LogIndex;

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
    /// Whether the batch has left the entry of its origin.
    pub fn is_moved(&self) -> bool {
        self.origin != self.batch.entry
    }

    /// Writes what a moved batch's item has after the fields of an ordinary item.
    pub(super) fn put_rest(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.origin.0);
        out.put_u32_le(self.records_left);
        out.put_u32_le(self.position);
        out.put_u32_le(self.bytes);
    }

    pub(super) fn with_rest(batch: Batch, mut rest: &[u8]) -> Self {
        let origin = LogIndex(rest.get_u64_le());
        let records_left = rest.get_u32_le();
        let position = rest.get_u32_le();
        let bytes = rest.get_u32_le();
        Self { batch, records_left, origin, position, bytes }
    }
}
