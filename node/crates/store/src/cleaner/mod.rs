//! What the cleaner decides, and the moves that it builds.
//!
//! All partitions share one log, and only the start of that log can be deleted. A record *lives* until
//! it is trimmed, erased, or superseded by a later record of its key, and one that lives would keep all
//! the log after it. So the cleaner has what lives in the oldest entries taken to the [archive](crate::archive), and
//! then passes those entries with a *move*, which is empty.
//!
//! The rest of this page is about a disk with no room for a file, and a cluster that is not at version 3 yet.
//! There the move itself holds what lives. The records keep their offsets, and only the index changes.
//! Such copying costs as much as appending, and comes again with the next pass. The rule is therefore to copy only where that frees at least as
//! much, and to go as far as frees the most beyond what is copied.
//!
//! # Example
//!
//! The topic `users` is compacted, and `clicks` is not. Each of entries 10 to 17 has one record, and
//! takes 200 bytes. Entry 18 takes 64, and trims `clicks` to offset 2.
//!
//! ```text
//! entry    10     11     12    | 13     14     15    | 16     17     18
//! topic    users  clicks users | clicks users  users | users  clicks (trim)
//! offset   0      0      1     | 1      2      3     | 4      2
//! key      a             b     |        a      c     | c
//! lives    no     no     yes   | no     yes    no    | yes    yes    no
//! ```
//!
//! 1. A [`Survey`] goes through the log a *section* at a time: the entries of one run of the index,
//!    which is about a segment. The state tells it that entries 11 and 13 are trimmed. Sorting the keys
//!    of `users` tells it that 14 supersedes 10, and 16 supersedes 15.
//! 2. [`Survey::best_end`] adds up the sections from the start, and picks entry 16:
//!
//!    ```text
//!    clean up to   copies   dead    gain
//!    13            200      400     200
//!    16            400      800     400
//!    19            800      864     64
//!    ```
//!
//! 3. A [`Pass`] builds the moves, each of which stays within a section. The first says that
//!    entries 10 to 12 hold nothing that lives, and carries offset 1 of `users`. The second says so
//!    of 13 to 15, and carries offset 2.
//! 4. The leader logs them as entries 19 and 20. Once they are applied, what lives begins at entry 16,
//!    and each node can delete its own segments before that. A reader of `users` from offset 0 gets 1
//!    from entry 19, 2 from entry 20, and 4 from entry 16.
//!
//! `tests.rs` runs this example. The shard's `leader/cleaner.rs` decides when to survey, cleans further
//! if an erasure or a full disk calls for that, and proposes the moves. Everything here blocks.

mod compaction;
mod pass;
mod survey;
#[cfg(test)]
mod tests;

pub(crate) use compaction::{KeySort, have_tombstones_expired, last_old_enough};
pub use pass::{Pass, Step, usual_move_bytes};
use raftlog_core::{Batch, LogIndex, PartitionId, Placement};
use raftlog_state::{Partition, ShardState};
use std::collections::BTreeMap;
use std::ops::Range;
pub use survey::{Survey, SurveyError};

use crate::Store;
use crate::unreadable::Unreadable;

/// The partition of a batch, unless all of the batch has been trimmed, deleted or archived.
fn live_partition<'a>(
    state: &'a ShardState,
    id: PartitionId,
    placement: &Placement,
) -> Option<&'a Partition> {
    let partition = state.topics.get(id)?;
    (placement.batch.end() > partition.first.max(state.archive.end_of(id))).then_some(partition)
}

/// The entry after the last that has been applied.
fn applied_end(store: &Store) -> LogIndex {
    store.applied.borrow().map_or(LogIndex(0), LogIndex::next)
}

/// The first entry that holds anything that lives, or else the end. The log before it is freed
/// without copying.
pub fn first_live_entry(store: &Store) -> Result<LogIndex, Unreadable> {
    let end = applied_end(store);
    let state = store.state().clone();
    let end = state.schedule.by_entry().next().map_or(end, |(_, held)| held.entry.min(end));
    let mut next = state.live_start();
    while next < end {
        let (placements, run_end) = store.index.placements(next..end).map_err(Unreadable::Index)?;
        for (id, placement) in &placements {
            if live_partition(&state, *id, placement).is_some() {
                return Ok(placement.batch.entry);
            }
        }
        next = run_end;
    }
    Ok(next)
}

/// Each partition's last batch that lives in these entries.
pub fn last_live_batches(
    store: &Store,
    mut entries: Range<LogIndex>,
) -> Result<BTreeMap<PartitionId, Batch>, Unreadable> {
    let state = store.state().clone();
    let mut last = BTreeMap::<_, Batch>::new();
    while !entries.is_empty() {
        let (placements, run_end) =
            store.index.placements(entries.clone()).map_err(Unreadable::Index)?;
        for (id, placement @ Placement { batch, .. }) in placements {
            let is_later = last.get(&id).is_none_or(|known| known.first < batch.first);
            if is_later && live_partition(&state, id, &placement).is_some() {
                last.insert(id, batch);
            }
        }
        entries.start = run_end;
    }
    Ok(last)
}
