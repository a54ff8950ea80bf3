//! The delayed batches that are pending. Their records stay in the log, where this points.

use imbl::{OrdMap, OrdSet};
use raftlog_core::LogIndex;

use crate::types::pb::stored;

/// A pending batch. They are delivered in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Due {
    pub at_ms: i64,
    /// The entry that first stored it.
    pub id: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryRef {
    pub entry: LogIndex,
    pub bytes: u32,
}

#[derive(Clone, Default)]
pub struct Schedule {
    pending: OrdMap<Due, EntryRef>,
    entries: OrdSet<LogIndex>,
}

impl Schedule {
    pub fn len(&self) -> usize {
        self.pending.len()
    }

    /// Soonest first.
    pub fn pending(&self) -> impl Iterator<Item = (Due, EntryRef)> {
        self.pending.iter().map(|(due, place)| (*due, *place))
    }

    /// The entries that hold one, oldest first.
    pub fn entries(&self) -> impl Iterator<Item = LogIndex> {
        self.entries.iter().copied()
    }

    pub(super) fn insert(&mut self, due: Due, place: EntryRef) {
        self.pending.insert(due, place);
        self.entries.insert(place.entry);
    }

    /// Returns whether it was pending.
    pub(super) fn remove(&mut self, due: Due) -> bool {
        self.pending.remove(&due).is_some_and(|place| self.entries.remove(&place.entry).is_some())
    }

    pub(super) fn to_stored(&self) -> stored::Schedule {
        stored::Schedule {
            deliver_at_ms: self.pending.keys().map(|due| due.at_ms).collect(),
            ids: self.pending.keys().map(|due| due.id).collect(),
            entries: self.pending.values().map(|place| place.entry.0).collect(),
            bytes: self.pending.values().map(|place| place.bytes).collect(),
        }
    }

    pub(super) fn from_stored(stored: stored::Schedule) -> Self {
        let stored::Schedule { deliver_at_ms, ids, entries, bytes } = stored;
        let dues = deliver_at_ms.into_iter().zip(ids).map(|(at_ms, id)| Due { at_ms, id });
        let places = entries
            .into_iter()
            .zip(bytes)
            .map(|(entry, bytes)| EntryRef { entry: LogIndex(entry), bytes });
        let pending: OrdMap<Due, EntryRef> = dues.zip(places).collect();
        Self { entries: pending.values().map(|place| place.entry).collect(), pending }
    }
}
