//! Finds the unsettled records that retention or an erasure has removed from their topics.

use raftlog_state::size::Size;
use raftlog_state::stored::{RemovedRecords, removed_records};

use crate::Store;
use crate::queue::records::RecordReader;
use crate::unreadable::Unreadable;

/// What one entry names, which bounds the time to apply it.
const MAX_RECORDS: Size = Size::new("removed records", 10_000, 2);

pub struct Removed {
    pub records: RemovedRecords,
    /// There may be more.
    pub is_cut_short: bool,
}

/// Reads the unsettled records of each topic that has an erasure pending. Blocks.
pub fn removed(store: &Store) -> Result<Removed, Unreadable> {
    let state = store.state().clone();
    let mut reader = RecordReader::new(store, &state);
    let mut subscriptions = Vec::new();
    let mut room = MAX_RECORDS.get();
    for subscription in state.subscriptions.iter() {
        let mut records = Vec::new();
        for (&id, _) in subscription.unsettled().iter().filter(|(_, record)| !record.is_removed) {
            if room == 0 {
                break;
            }
            let Some(partition) = state.topics.get(id.partition) else { continue };
            let may_be_erased = !state.erased_in(&partition.topic).is_empty();
            if id.offset < partition.first || (may_be_erased && reader.record(id)?.is_none()) {
                records.push(id.into());
                room -= 1;
            }
        }
        if !records.is_empty() {
            subscriptions.push(removed_records::Of { subscription: subscription.id, records });
        }
    }
    Ok(Removed { records: RemovedRecords { subscriptions }, is_cut_short: room == 0 })
}
