//! Bytes that a size limit does not count, by where they lie in a partition.

use raftlog_core::Offset;
use raftlog_state::Partition;

/// The partition's offsets are divided evenly, so that the bytes stop counting as retention passes
/// them.
#[derive(Default)]
pub(super) struct BytesByRange {
    first: Offset,
    offsets_each: u64,
    bytes: Vec<u64>,
}

impl BytesByRange {
    pub fn of(partition: &Partition, count: usize) -> Self {
        let offsets_each = (partition.end.0 - partition.first.0).div_ceil(count as u64).max(1);
        Self { first: partition.first, offsets_each, bytes: vec![0; count] }
    }

    /// The offset must be one that the partition had.
    pub fn add(&mut self, offset: Offset, bytes: u64) {
        self.bytes[((offset.0 - self.first.0) / self.offsets_each) as usize] += bytes;
    }

    /// Each range's end and bytes.
    pub fn iter(&self) -> impl Iterator<Item = (Offset, u64)> {
        let ends = (1..).map(|number| Offset(self.first.0 + number * self.offsets_each));
        ends.zip(self.bytes.iter().copied())
    }
}
