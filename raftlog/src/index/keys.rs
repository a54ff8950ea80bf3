//! The index from keys to offsets: RocketMQ's IndexService.
//!
//! It holds a hash of each key and not the key, so what it finds are candidates, which the caller
//! must compare with the records. A run's keys are sorted when it is saved, off the caller's thread.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, BufMut};

use super::layout::{CHECKSUM_BYTES, Layout};
use super::span::Span;
use super::{Offset, PartitionId};
use crate::disk::Mapping;
use crate::error::During;
use crate::{Error, Result};

const KEY_BYTES: usize = 16;
/// Bisecting a run for one hash costs about as much as reading so many of its keys in order.
const KEYS_PER_BISECTION: usize = 2048;
/// No partition's number has this bit.
const MOVED: u32 = 1 << 31;

/// What the index knows of a key: its CRC32C.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyHash(pub u32);

impl KeyHash {
    /// The hash of this key.
    pub fn of(key: &[u8]) -> Self {
        Self(crc32c::crc32c(key))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    partition: PartitionId,
    hash: KeyHash,
    pub(super) offset: Offset,
}

impl Key {
    pub(super) fn new(partition: PartitionId, hash: KeyHash, offset: Offset) -> Self {
        Self { partition, hash, offset }
    }

    /// The keys of moved records are in no order of offsets, so they go under a partition of their own.
    pub(super) fn of_moved(partition: PartitionId, hash: KeyHash, offset: Offset) -> Self {
        Self::new(PartitionId(partition.0 | MOVED), hash, offset)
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

/// Shows `visit` the offsets of those of `keys` that are of the partition, moved or not, and have one of
/// the hashes.
pub(super) fn visit_among(
    keys: &[Key],
    partition: PartitionId,
    hashes: &BTreeSet<KeyHash>,
    visit: &mut impl FnMut(Offset),
) {
    let is_wanted =
        |key: &&Key| key.partition.0 & !MOVED == partition.0 && hashes.contains(&key.hash);
    keys.iter().filter(is_wanted).for_each(|key| visit(key.offset));
}

#[derive(Clone)]
pub(super) enum Keys {
    /// In log order.
    Unsaved(Arc<Vec<Key>>),
    Saved(KeyFile),
}

impl Keys {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Unsaved(keys) => keys.len(),
            Self::Saved(file) => file.len(),
        }
    }

    pub(super) fn encode(&self, layout: Layout, span: Span, out: &mut Vec<u8>) -> Result<()> {
        let mut keys = self.all()?;
        keys.sort_unstable();
        out.reserve_exact(keys.len().div_ceil(layout.keys_per_block()) * block_bytes(layout));
        for (number, block) in keys.chunks(layout.keys_per_block()).enumerate() {
            let start = out.len();
            for Key { partition, hash, offset } in block {
                out.put_u32_le(partition.0);
                out.put_u32_le(hash.0);
                out.put_u64_le(offset.0);
            }
            out.put_u32_le(span.checksum(number, &out[start..]));
        }
        Ok(())
    }

    pub(super) fn verify(&self) -> Result<()> {
        self.all().map(drop)
    }

    /// The offsets of up to `limit` keys that precede `bound`, newest first.
    pub(super) fn find(&self, bound: Key, limit: usize) -> Result<Vec<Offset>> {
        let file = match self {
            Self::Unsaved(keys) => return Ok(bound.scan(keys, limit)),
            Self::Saved(file) => file,
        };
        let end = file.slot_of(bound)?;
        let earlier = file.read(end.saturating_sub(limit)..end)?;
        let found = earlier.iter().rev().take_while(|key| key.precedes(&bound));
        Ok(found.map(|key| key.offset).collect())
    }

    /// As [`visit_among`].
    pub(super) fn visit(
        &self,
        partition: PartitionId,
        hashes: &BTreeSet<KeyHash>,
        visit: &mut impl FnMut(Offset),
    ) -> Result<()> {
        let file = match self {
            Self::Unsaved(keys) => {
                visit_among(keys, partition, hashes, visit);
                return Ok(());
            }
            Self::Saved(file) => file,
        };
        for key_at in [Key::new, Key::of_moved] {
            let slots = |lowest, highest| -> Result<Range<usize>> {
                let start = file.slot_of(key_at(partition, lowest, Offset(0)))?;
                Ok(start..file.slot_of(key_at(partition, highest, Offset(u64::MAX)))?)
            };
            let of_partition = slots(KeyHash(0), KeyHash(u32::MAX))?;
            if of_partition.len() <= hashes.len() * KEYS_PER_BISECTION {
                visit_among(&file.read(of_partition)?, partition, hashes, visit);
                continue;
            }
            for &hash in hashes {
                file.read(slots(hash, hash)?)?.iter().for_each(|key| visit(key.offset));
            }
        }
        Ok(())
    }

    fn all(&self) -> Result<Vec<Key>> {
        match self {
            Self::Unsaved(keys) => Ok(keys.to_vec()),
            Self::Saved(file) => file.read(0..file.len()),
        }
    }
}

/// A run's sorted keys, from `start` to the end of its file, in *blocks* that each end with a checksum.
#[derive(Clone)]
pub(super) struct KeyFile {
    pub(super) content: Arc<dyn Mapping>,
    pub(super) start: usize,
    pub(super) layout: Layout,
    pub(super) span: Span,
    pub(super) path: Arc<Path>,
}

/// The size of any block but the last.
fn block_bytes(layout: Layout) -> usize {
    layout.keys_per_block() * KEY_BYTES + CHECKSUM_BYTES
}

impl KeyFile {
    pub(super) fn len(&self) -> usize {
        let bytes = self.content.len().saturating_sub(self.start);
        let in_last_block =
            (bytes % block_bytes(self.layout)).saturating_sub(CHECKSUM_BYTES) / KEY_BYTES;
        bytes / block_bytes(self.layout) * self.layout.keys_per_block() + in_last_block
    }

    /// How many keys sort before `bound`.
    fn slot_of(&self, bound: Key) -> Result<usize> {
        let mut low = 0;
        let mut high = self.len();
        while low < high {
            let middle = low.midpoint(high);
            if self.read(middle..middle + 1)?[0] < bound {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        Ok(low)
    }

    fn read(&self, slots: Range<usize>) -> Result<Vec<Key>> {
        let keys_per_block = self.layout.keys_per_block();
        let blocks = slots.start / keys_per_block..slots.end.div_ceil(keys_per_block);
        let position =
            |block: usize| (self.start + block * block_bytes(self.layout)).min(self.content.len());
        let range = position(blocks.start)..position(blocks.end);
        let bytes = self.content.clone().slice(range.clone()).reading(&self.path, range.start)?;
        let mut keys = Vec::with_capacity(slots.len());
        for (number, block) in blocks.zip(bytes.chunks(block_bytes(self.layout))) {
            let (fields, mut checksum) = block.split_at(block.len() - CHECKSUM_BYTES);
            if checksum.get_u32_le() != self.span.checksum(number, fields) {
                let problem = "a key fails its checksum";
                return Err(Error::damaged(&self.path, position(number) as u64, problem));
            }
            let numbered = (number * keys_per_block..).zip(fields.chunks_exact(KEY_BYTES));
            for (_, mut key) in numbered.filter(|(slot, _)| slots.contains(slot)) {
                let partition = PartitionId(key.get_u32_le());
                let hash = KeyHash(key.get_u32_le());
                keys.push(Key { partition, hash, offset: Offset(key.get_u64_le()) });
            }
        }
        Ok(keys)
    }
}
