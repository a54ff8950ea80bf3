//! The index from keys to offsets: RocketMQ's IndexService.
//!
//! It holds a hash of each key and not the key, so what it finds are candidates, which the caller
//! must compare with the records. A run's keys are sorted when it is saved, off the caller's thread.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, BufMut};

use super::span::Span;
use super::{Offset, PartitionId};
use crate::disk::Mapping;
use crate::error::During;
use crate::{Error, Result};

pub(super) const KEY_BYTES: usize = 20;
/// No partition's number has this bit.
const MOVED: u32 = 1 << 31;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    partition: PartitionId,
    hash: u32,
    pub(super) offset: Offset,
}

impl Key {
    pub(super) fn new(partition: PartitionId, key: &[u8], offset: Offset) -> Self {
        Self { partition, hash: crc32c::crc32c(key), offset }
    }

    /// The keys of moved records are in no order of offsets, so they go under a partition of their own.
    pub(super) fn of_moved(partition: PartitionId, key: &[u8], offset: Offset) -> Self {
        Self::new(PartitionId(partition.0 | MOVED), key, offset)
    }

    /// Whether `self` has the same partition and hash, at a lower offset.
    fn precedes(&self, bound: &Self) -> bool {
        (self.partition, self.hash) == (bound.partition, bound.hash) && self.offset < bound.offset
    }

    /// Searches keys that are in log order, for the highest offsets.
    pub(super) fn scan(self, keys: &[Self], limit: usize) -> Vec<Offset> {
        let found = keys.iter().rev().filter(|key| key.precedes(&self)).map(|key| key.offset);
        if self.partition.0 & MOVED == 0 {
            return found.take(limit).collect();
        }
        let mut found = Vec::from_iter(found);
        found.sort_unstable_by(|left, right| right.cmp(left));
        found.truncate(limit);
        found
    }
}

#[derive(Clone)]
pub(super) enum Keys {
    /// In log order.
    Unsaved(Arc<Vec<Key>>),
    /// Sorted, from `start` to the end of `file`.
    Saved { file: Arc<dyn Mapping>, start: usize },
}

impl Keys {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Unsaved(keys) => keys.len(),
            Self::Saved { file, start } => (file.len() - start) / KEY_BYTES,
        }
    }

    pub(super) fn encode(&self, span: Span, path: &Path, out: &mut Vec<u8>) -> Result<()> {
        let mut keys = self.read(0..self.len(), span, path)?;
        keys.sort_unstable();
        out.reserve_exact(keys.len() * KEY_BYTES);
        for (slot, Key { partition, hash, offset }) in keys.into_iter().enumerate() {
            let start = out.len();
            out.put_u32_le(partition.0);
            out.put_u32_le(hash);
            out.put_u64_le(offset.0);
            out.put_u32_le(span.checksum(slot, &out[start..]));
        }
        Ok(())
    }

    pub(super) fn verify(&self, span: Span, path: &Path) -> Result<()> {
        self.read(0..self.len(), span, path).map(drop)
    }

    /// The offsets of up to `limit` keys that precede `bound`, newest first.
    pub(super) fn find(
        &self,
        bound: Key,
        limit: usize,
        span: Span,
        path: &Path,
    ) -> Result<Vec<Offset>> {
        if let Self::Unsaved(keys) = self {
            return Ok(bound.scan(keys, limit));
        }
        let mut low = 0;
        let mut high = self.len();
        while low < high {
            let middle = low.midpoint(high);
            if self.read(middle..middle + 1, span, path)?[0] < bound {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        let earlier = self.read(low.saturating_sub(limit)..low, span, path)?;
        let found = earlier.iter().rev().take_while(|key| key.precedes(&bound));
        Ok(found.map(|key| key.offset).collect())
    }

    fn read(&self, slots: Range<usize>, span: Span, path: &Path) -> Result<Vec<Key>> {
        let (file, start) = match self {
            Self::Unsaved(keys) => return Ok(keys[slots].to_vec()),
            Self::Saved { file, start } => (file, start),
        };
        let position = |slot: usize| start + slot * KEY_BYTES;
        let range = position(slots.start)..position(slots.end);
        let bytes = file.clone().slice(range.clone()).reading(path, range.start)?;
        let decode = |(slot, item): (usize, &[u8])| {
            let (mut fields, mut checksum) = item.split_at(KEY_BYTES - 4);
            if checksum.get_u32_le() != span.checksum(slot, fields) {
                let problem = "a key fails its checksum";
                return Err(Error::damaged(path, position(slot) as u64, problem));
            }
            let partition = PartitionId(fields.get_u32_le());
            let hash = fields.get_u32_le();
            Ok(Key { partition, hash, offset: Offset(fields.get_u64_le()) })
        };
        slots.zip(bytes.chunks_exact(KEY_BYTES)).map(decode).collect()
    }
}
