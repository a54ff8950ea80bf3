//! The two layouts of a run's file. `docs/format.md` has their fields.
//!
//! A run gets the second layout only if one of its batches has a checksum. So a log that an older release
//! can read has an index that it can read too.

use bytes::{Buf, BufMut};

use super::{Batch, Offset, PartitionId, Placement};
use crate::{Format, LogIndex};

pub(super) const CHECKSUM_BYTES: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Layout {
    /// An item names its batch's entry.
    First = 1,
    /// An item names the batch's place in its entry too.
    Second = 2,
}

impl Layout {
    pub(super) fn format(self) -> Format {
        Format { magic: *b"RLOGINDX", version: self as u32 }
    }

    /// With the item's checksum.
    pub(super) fn item_bytes(self, is_moved: bool) -> usize {
        match (self, is_moved) {
            (Self::First, false) => 36,
            (Self::First, true) => 56,
            (Self::Second, false) => 52,
            (Self::Second, true) => 64,
        }
    }

    /// How many keys share a checksum. Beside compressed records, the keys are much of what the disk holds.
    pub(super) fn keys_per_block(self) -> usize {
        match self {
            Self::First => 1,
            Self::Second => 32,
        }
    }

    /// Writes an item, without its checksum.
    pub(super) fn put_item(self, out: &mut Vec<u8>, partition: PartitionId, item: &Placement) {
        out.put_u32_le(partition.0);
        out.put_u32_le(item.batch.records);
        out.put_u64_le(item.batch.first.0);
        out.put_i64_le(item.batch.timestamp_ms);
        out.put_u64_le(item.batch.entry.0);
        if item.is_moved() {
            out.put_u64_le(item.origin.0);
            out.put_u32_le(item.records_left);
        }
        if item.is_moved() || self == Self::Second {
            out.put_u32_le(item.position);
            out.put_u32_le(item.bytes);
        }
        if self == Self::Second {
            out.put_u32_le(item.counted_bytes);
            out.put_u32_le(item.checksum.unwrap_or_default());
        }
    }

    pub(super) fn take_item(self, mut fields: &[u8], is_moved: bool) -> (PartitionId, Placement) {
        let partition = PartitionId(fields.get_u32_le());
        let records = fields.get_u32_le();
        let first = Offset(fields.get_u64_le());
        let timestamp_ms = fields.get_i64_le();
        let entry = LogIndex(fields.get_u64_le());
        let mut item = Placement::from(Batch { first, records, timestamp_ms, entry });
        if is_moved {
            item.origin = LogIndex(fields.get_u64_le());
            item.records_left = fields.get_u32_le();
        }
        if is_moved || self == Self::Second {
            item.position = fields.get_u32_le();
            item.bytes = fields.get_u32_le();
        }
        if self == Self::Second {
            item.counted_bytes = fields.get_u32_le();
            item.checksum = (item.counted_bytes > 0).then(|| fields.get_u32_le());
        }
        (partition, item)
    }
}
