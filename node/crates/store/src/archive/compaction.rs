//! Finds what compaction can remove from one partition, and says when that is worth doing.
//!
//! A [`Scan`] reads the whole partition, in the archive and in the log, and no other. It sorts the keys' hashes on
//! the disk, and notes the offset of each record that has a later one of the same key. Only the files with such a
//! record are then written again, and the log's records are archived up to the last such.
//!
//! A tombstone is *settled* by the first compaction that leaves no older record of its key, and is removed by the
//! first that comes `keep_tombstones_ms` after that.

use std::ops::Range;
use std::sync::Arc;

use raftlog_core::Offset;
use raftlog_state::stored::{Compacted, Compaction};
use raftlog_state::{Partition, ShardState};

use crate::Store;
use crate::archive::garbage::Garbage;
use crate::archive::{Task, Work, max_file_bytes};
use crate::cleaner::{KeySort, SurveyError, have_tombstones_expired, last_old_enough};
use crate::read::keyed::Keyed;
use crate::read::seek::{Amount, estimate};
use crate::unreadable::Unreadable;

/// A file that is smaller than the largest by this factor is merged into a neighbour that is being written.
const SMALL_SHARE: usize = 8;
/// How many batches tell what has been appended since the last compaction.
const SAMPLED_BATCHES: u64 = 64;

pub struct Scan {
    /// In the order of their offsets. A task must not take effect unless all before it have.
    pub tasks: Vec<Task>,
    /// What holds once they all have.
    pub compacted: Compacted,
}

impl Scan {
    /// `state` has all that was appended by `clock_ms`. `due_ms` is when the cleaner is to go past the log's copies
    /// of what is removed. Blocks.
    pub fn of(
        store: &Store,
        state: &ShardState,
        partition: &Partition,
        clock_ms: u64,
        due_ms: u64,
    ) -> Result<Self, SurveyError> {
        let _alone = store.sorting.lock();
        let mut keys = KeySort::new(store);
        let found = find_garbage(store, state, partition, clock_ms, &mut keys);
        keys.sorter.close().map_err(SurveyError::Sort)?;
        let (garbage, compaction) = found?;
        let garbage = Arc::new(Garbage { due_ms, settings: partition.topic.settings, ..garbage });
        let task = |offsets| Task {
            partition: partition.id,
            offsets,
            work: Work::Compact(garbage.clone()),
        };
        Ok(Self {
            tasks: ranges_with(&garbage, store, state, partition).into_iter().map(task).collect(),
            compacted: Compacted { partition: partition.id.0, compaction: Some(compaction) },
        })
    }
}

fn find_garbage(
    store: &Store,
    state: &ShardState,
    partition: &Partition,
    clock_ms: u64,
    keys: &mut KeySort,
) -> Result<(Garbage, Compaction), SurveyError> {
    let old_enough = last_old_enough(state, partition, clock_ms);
    let mut garbage = Garbage::default();
    let mut young_from = partition.end;
    let mut earliest_settled_ms = None::<u64>;
    let mut sort_failure = None;
    store.read_each(partition, partition.first..partition.end, |placement, stored| {
        if Some(placement.origin) > old_enough {
            young_from = young_from.min(placement.batch.first);
        }
        let is_old = placement.batch.first < young_from;
        let have_expired = have_tombstones_expired(partition, stored.settled_ms, clock_ms);
        for (offset, record) in
            stored.open(store)?.records().filter(|(offset, _)| *offset >= partition.first)
        {
            let Keyed { key, is_tombstone } = Keyed::of(state, placement, record)?;
            if is_old && is_tombstone && have_expired {
                garbage.removed.insert(offset);
            } else if is_old && is_tombstone {
                let settled_ms = stored.settled_ms.unwrap_or(clock_ms);
                earliest_settled_ms =
                    Some(earliest_settled_ms.map_or(settled_ms, |ms| ms.min(settled_ms)));
                if stored.settled_ms.is_none() {
                    garbage.unsettled.insert(offset);
                }
            }
            if !key.is_empty() && sort_failure.is_none() {
                sort_failure = keys.add_offset(partition.id, key, offset).err();
            }
        }
        Ok(sort_failure.is_none())
    })?;
    let note = |offset| {
        if offset < young_from {
            garbage.removed.insert(offset);
        }
    };
    sort_failure
        .map_or_else(|| keys.find_superseded_offsets(note), Err)
        .map_err(SurveyError::Sort)?;
    Ok((
        garbage,
        Compaction { end_offset: young_from.0, clock_ms, settled_ms: earliest_settled_ms },
    ))
}

/// The ranges that are to be written again. Neighbours are joined, so that files which shrink become one.
fn ranges_with(
    garbage: &Garbage,
    store: &Store,
    state: &ShardState,
    partition: &Partition,
) -> Vec<Range<Offset>> {
    let small_bytes = max_file_bytes(store) / SMALL_SHARE;
    let files = state.archive.files_of(partition.id);
    let files = files.map(|file| (file.offsets(), file.bytes as usize <= small_bytes));
    let changed_end = garbage.removed.last().max(garbage.unsettled.last()).map(|last| last.plus(1));
    let in_log = changed_end
        .map(|end| state.archive.end_of(partition.id)..end)
        .filter(|range| !range.is_empty());
    let pieces = Vec::from_iter(files.chain(in_log.map(|range| (range, false))));

    let is_changed =
        |slot: usize| pieces.get(slot).is_some_and(|(offsets, _)| garbage.is_among(offsets));
    let mut ranges = Vec::<Range<Offset>>::new();
    let mut follows_one = false;
    for (slot, (offsets, is_small)) in pieces.iter().enumerate() {
        let is_taken = is_changed(slot) || (*is_small && (follows_one || is_changed(slot + 1)));
        match ranges.last_mut() {
            Some(last) if is_taken && follows_one => last.end = offsets.end,
            _ => ranges.extend(is_taken.then(|| offsets.clone())),
        }
        follows_one = is_taken;
    }
    ranges
}

/// About how much a compaction could free, and how much it would go through in vain. Each record that has come
/// since the last one may have superseded another, of its own size or of the usual size. Blocks.
pub fn gain_and_cost(
    store: &Store,
    partition: &Partition,
    compacted_end: Offset,
) -> Result<(u64, u64), Unreadable> {
    let split = compacted_end.clamp(partition.first, partition.end);
    let amount = |offsets| estimate(store, partition, offsets, SAMPLED_BATCHES);
    let Amount { records, bytes } = amount(partition.first..split)?;
    let new = amount(split..partition.end)?;
    let of_usual_size = bytes.checked_div(records).unwrap_or(0) * new.records.min(records);
    Ok((new.bytes.max(of_usual_size), bytes))
}
