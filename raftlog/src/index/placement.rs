//! Where a batch is: in the entry that gave it its offsets, in a move, or in a file.

use std::num::NonZeroU64;

use super::Batch;
use crate::LogIndex;

/// Where a batch is now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The batch, with the offsets that it had at first, whichever records are left.
    pub batch: Batch,
    /// How many of the batch's records the cleaner has kept.
    pub records_left: u32,
    /// The entry that gave the batch its offsets.
    pub origin: LogIndex,
    /// Where the batch begins in the entry's body. Zero unless it has a checksum or has been moved.
    pub position: u32,
    /// How much of the entry's body the batch takes. Zero where `position` is.
    pub bytes: u32,
    /// The CRC32C of those bytes, by which the batch is read without the rest of its entry.
    pub checksum: Option<u32>,
    /// What the batch counts toward its partition's size limit. It is zero unless there is a checksum.
    pub counted_bytes: u32,
    /// For a batch that is in a file outside the log. The file is named by this number and the batch's entry,
    /// and `position` is in the file. The index holds no such batch.
    pub file: Option<NonZeroU64>,
}

impl From<Batch> for Placement {
    fn from(batch: Batch) -> Self {
        Self {
            batch,
            records_left: batch.records,
            origin: batch.entry,
            position: 0,
            bytes: 0,
            checksum: None,
            counted_bytes: 0,
            file: None,
        }
    }
}

impl Placement {
    /// Whether the batch has left the entry of its origin.
    pub fn is_moved(&self) -> bool {
        self.origin != self.batch.entry
    }
}
