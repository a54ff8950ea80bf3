//! Finds the records of compacted topics that have a later one of the same key.
//!
//! There may be more keys than fit in memory. So the records are numbered in the order in which
//! they lie in the log, and their keys' hashes are sorted on the disk. The outcome is two bits for
//! each record. A pass numbers the records again as it goes, and looks up their bits.
//!
//! A *tombstone* deletes its key, and must not go while an older record of that key is left. Moves
//! put records out of order, so an older record may lie later in the log. A move *settles* a
//! batch's tombstones once no such record is left, and their time to expire counts from then.

use std::collections::{BTreeMap, BTreeSet};

use raftlog_core::{LogIndex, Offset, PartitionId, Placement, Sorter};
use raftlog_state::size::Size;
use raftlog_state::{Partition, ShardState};
use twox_hash::XxHash3_128;

use crate::Store;

/// So many keys take 16 MiB, and as much again while they are written.
const KEYS_IN_MEMORY: Size = Size::new("key sort", 512 << 10, 5);
/// A record's size shares a word with its number.
const SIZE_BITS: u32 = 24;
const MAX_SIZE: u64 = (1 << SIZE_BITS) - 1;

pub fn have_tombstones_expired(
    partition: &Partition,
    settled_ms: Option<u64>,
    clock_ms: u64,
) -> bool {
    let times = settled_ms.zip(partition.topic.settings.keep_tombstones_ms);
    times.is_some_and(|(settled_ms, keep_ms)| settled_ms.saturating_add(keep_ms) <= clock_ms)
}

/// The last entry whose records compaction may remove, by the topic's minimum lag.
pub fn last_old_enough(
    state: &ShardState,
    partition: &Partition,
    clock_ms: u64,
) -> Option<LogIndex> {
    match partition.topic.settings.min_compaction_lag_ms {
        None | Some(0) => Some(LogIndex(u64::MAX)),
        Some(lag_ms) => state.retention.last_entry_at(clock_ms.checked_sub(lag_ms)?),
    }
}

#[derive(Default)]
struct Bits(Vec<u64>);

impl Bits {
    fn set(&mut self, number: u64) {
        let word = (number / 64) as usize;
        self.0.resize(self.0.len().max(word + 1), 0);
        self.0[word] |= 1 << (number % 64);
    }

    fn get(&self, number: u64) -> bool {
        self.0.get((number / 64) as usize).is_some_and(|word| word >> (number % 64) & 1 == 1)
    }
}

/// What compaction may remove, by the records' numbers.
#[derive(Default)]
pub struct SupersededRecords {
    /// Every record of these partitions has a number, whether or not it lives.
    pub partitions: BTreeSet<PartitionId>,
    /// For each partition: the last entry that was old enough when the survey began.
    old_enough: BTreeMap<PartitionId, Option<LogIndex>>,
    numbers: Bits,
    outlived: Bits,
}

impl SupersededRecords {
    pub fn for_partitions_of(state: &ShardState, clock_ms: u64) -> Self {
        let compacted =
            || state.topics.partitions().filter(|partition| partition.topic.is_compacted());
        let old_enough = compacted()
            .map(|partition| (partition.id, last_old_enough(state, partition, clock_ms)));
        let partitions = compacted().map(|partition| partition.id).collect();
        Self { partitions, old_enough: old_enough.collect(), ..Self::default() }
    }

    /// Whether compaction must leave the batch as it is. Its records still supersede older ones.
    pub fn is_too_young(&self, partition: PartitionId, placement: &Placement) -> bool {
        self.old_enough.get(&partition).is_some_and(|&last| Some(placement.origin) > last)
    }

    pub fn contains(&self, number: u64) -> bool {
        self.numbers.get(number)
    }

    /// Whether an older record of the same key lies later in the log, and so will still be there when
    /// this record has been moved.
    pub fn is_outlived(&self, number: u64) -> bool {
        self.outlived.get(number)
    }
}

/// One record in the sort. Items sort by partition and key, and then by offset.
#[derive(Clone, Copy)]
struct Item([u64; 4]);

impl Item {
    fn new(partition: PartitionId, hash: u128, offset: Offset, number: u64, bytes: u64) -> Self {
        let partition_and_hash = u64::from(partition.0) << 32 | (hash >> 96) as u64;
        let number_and_size = number << SIZE_BITS | bytes.min(MAX_SIZE);
        Self([partition_and_hash, hash as u64, offset.0, number_and_size])
    }

    fn has_key_of(&self, other: &Self) -> bool {
        self.0[..2] == other.0[..2]
    }

    fn offset(&self) -> Offset {
        Offset(self.0[2])
    }

    fn number(&self) -> u64 {
        self.0[3] >> SIZE_BITS
    }

    fn bytes(&self) -> u64 {
        self.0[3] & MAX_SIZE
    }
}

pub struct KeySort {
    pub sorter: Sorter,
    /// Random and never stored, so nobody can make two keys collide, or tell a key from the files.
    seed: u64,
}

impl KeySort {
    /// Hold the store's `sorting` for as long as it lives.
    pub fn new(store: &Store) -> Self {
        Self { sorter: store.index.sorter(KEYS_IN_MEMORY.get()), seed: store.storage.env.random() }
    }

    /// For [`Self::find_superseded_offsets`], which needs no number and no size.
    pub fn add_offset(
        &mut self,
        partition: PartitionId,
        key: &[u8],
        offset: Offset,
    ) -> raftlog_core::Result<()> {
        self.add(partition, key, offset, 0, 0)
    }

    /// Shows the offset of each superseded record to `on_superseded`.
    pub fn find_superseded_offsets(
        &mut self,
        mut on_superseded: impl FnMut(Offset),
    ) -> raftlog_core::Result<()> {
        self.merge(|older, _| older.into_iter().for_each(|older| on_superseded(older.offset())))
    }

    /// Shows each record in order, after the one before it if that has the same key.
    fn merge(&mut self, mut visit: impl FnMut(Option<Item>, Item)) -> raftlog_core::Result<()> {
        let mut previous: Option<Item> = None;
        self.sorter.merge(|words| {
            let item = Item(words);
            visit(previous.replace(item).filter(|older| older.has_key_of(&item)), item);
        })
    }

    pub fn add(
        &mut self,
        partition: PartitionId,
        key: &[u8],
        offset: Offset,
        number: u64,
        bytes: u64,
    ) -> raftlog_core::Result<()> {
        let hash = XxHash3_128::oneshot_with_seed(self.seed, key);
        self.sorter.push(Item::new(partition, hash, offset, number, bytes).0)
    }

    /// Shows the number and the size of each superseded record to `on_superseded`.
    pub fn find_superseded(
        &mut self,
        superseded: &mut SupersededRecords,
        mut on_superseded: impl FnMut(u64, u64),
    ) -> raftlog_core::Result<()> {
        // Of the present key's older records, the number of the one that lies latest in the log.
        let mut last_older = None;
        self.merge(|older, item| {
            let Some(older) = older else {
                last_older = None;
                return;
            };
            superseded.numbers.set(older.number());
            on_superseded(older.number(), older.bytes());
            last_older = last_older.max(Some(older.number()));
            if last_older > Some(item.number()) {
                superseded.outlived.set(item.number());
            }
        })
    }
}
