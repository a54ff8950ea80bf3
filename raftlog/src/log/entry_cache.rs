//! The newest entries, on the heap: all that are not yet written, and a bounded number that are.
//!
//! It makes an entry readable the moment it is appended, and lets replication, apply and readers
//! near the end go on without touching a page that might have to come from the disk.

use std::collections::VecDeque;

use crate::{Entry, LogIndex};

/// What an entry costs beyond its body, so that empty ones are bounded too.
const OVERHEAD_BYTES: usize = 128;

pub(super) fn weight(entry: &Entry) -> usize {
    entry.body.len() + OVERHEAD_BYTES
}

/// Consecutive entries that end where the log ends.
#[derive(Default)]
pub(super) struct EntryCache {
    entries: VecDeque<Entry>,
    bytes: usize,
}

impl EntryCache {
    pub(super) fn first(&self) -> Option<LogIndex> {
        self.entries.front().map(|entry| entry.id.index)
    }

    pub(super) fn get(&self, index: LogIndex) -> Option<&Entry> {
        self.entries.get(index.0.checked_sub(self.first()?.0)? as usize)
    }

    pub(super) fn push(&mut self, entry: Entry) {
        self.bytes += weight(&entry);
        self.entries.push_back(entry);
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.entries.shrink_to_fit();
    }

    /// Drops the oldest entries, none of them past `written`, until `limit` bytes remain.
    pub(super) fn evict(&mut self, written: Option<LogIndex>, limit: usize) {
        while self.bytes > limit
            && let Some(entry) = self.entries.pop_front_if(|entry| Some(entry.id.index) <= written)
        {
            self.bytes -= weight(&entry);
        }
    }
}
