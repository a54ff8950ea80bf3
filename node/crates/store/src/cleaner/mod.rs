//! What the cleaner decides, and the moves that it builds. The leader's job proposes them.
//!
//! A [`Survey`] finds out how much lives in each stretch of the log, and which records of compacted
//! topics have been superseded. A [`Pass`] then goes through the log's start, and builds one move
//! after another. Everything here blocks.

mod compaction;
mod pass;
mod survey;

pub use pass::{Pass, Step, usual_move_bytes};
use raftlog_core::{LogIndex, PartitionId, Placement};
use raftlog_state::{Partition, ShardState};
pub use survey::{Survey, SurveyError};

use crate::Store;
use crate::read::locate::Unreadable;

/// The topic of a batch, unless all of the batch has been trimmed or deleted.
fn owner<'a>(
    state: &'a ShardState,
    partition: PartitionId,
    placement: &Placement,
) -> Option<&'a Partition> {
    state.topics.get(partition).filter(|partition| placement.batch.end() > partition.first)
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
        let placements;
        (placements, next) = store.index.placements(next..end).map_err(Unreadable::Index)?;
        if let Some((_, live)) =
            placements.iter().find(|(partition, it)| owner(&state, *partition, it).is_some())
        {
            return Ok(live.batch.entry);
        }
    }
    Ok(next)
}
