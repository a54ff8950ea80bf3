//! Finds the unsettled records that retention or an erasure has removed from their topics.

use std::collections::BTreeSet;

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
    /// Some records are in a file that cannot be read now.
    pub has_unread: bool,
}

/// Reads the unsettled records of each topic that has an erasure pending. Blocks.
pub fn removed(store: &Store) -> Result<Removed, Unreadable> {
    let state = store.state().clone();
    let mut reader = RecordReader::new(store, &state);
    let mut subscriptions = Vec::new();
    let mut room = MAX_RECORDS.get();
    // The partitions whose files have failed once. They must hold up no other.
    let mut unread = BTreeSet::new();
    for subscription in state.subscriptions.iter() {
        let mut records = Vec::new();
        for (&id, _) in subscription.unsettled().iter().filter(|(_, record)| !record.is_removed) {
            if room == 0 {
                break;
            }
            let Some(partition) = state.topics.get(id.partition) else { continue };
            let may_be_erased = !state.erased_in(&partition.topic).is_empty();
            let is_archived = id.offset < state.archive.end_of(partition.id);
            let is_removed = id.offset < partition.first
                || (may_be_erased
                    && !(is_archived && unread.contains(&partition.id))
                    && match reader.record(id) {
                        Err(Unreadable::File(..) | Unreadable::Object(..)) => {
                            unread.insert(partition.id);
                            false
                        }
                        found => found?.is_none(),
                    });
            if is_removed {
                records.push(id.into());
                room -= 1;
            }
        }
        if !records.is_empty() {
            subscriptions.push(removed_records::Of { subscription: subscription.id, records });
        }
    }
    Ok(Removed {
        records: RemovedRecords { subscriptions },
        is_cut_short: room == 0,
        has_unread: !unread.is_empty(),
    })
}
