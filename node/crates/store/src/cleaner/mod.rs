//! What the cleaner decides, and the moves that it builds.
//!
//! All partitions share one log, and only the start of that log can be deleted. A record *lives* until
//! it is trimmed, erased, or superseded by a later record of its key, and one that lives would keep all
//! the log after it. So the cleaner appends what lives in the oldest entries again, in an entry called
//! a *move*. The records keep their offsets, and only the index changes.
//!
//! Copying costs as much as appending. The rule is therefore to copy only where that frees at least as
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

pub use pass::{Pass, Step, usual_move_bytes};
use raftlog_core::{LogIndex, PartitionId, Placement};
use raftlog_state::{Partition, ShardState};
pub use survey::{Survey, SurveyError};

use crate::Store;
use crate::read::locate::Unreadable;

/// The partition of a batch, unless all of the batch has been trimmed or deleted.
fn live_partition<'a>(
    state: &'a ShardState,
    id: PartitionId,
    placement: &Placement,
) -> Option<&'a Partition> {
    state.topics.get(id).filter(|partition| placement.batch.end() > partition.first)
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
