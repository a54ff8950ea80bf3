//! Finds a partition's records, wherever the cleaner has put them.
//!
//! The cleaner goes through the log in order. So a partition's newest batches are still in the
//! entries that gave them their offsets, and all the older ones that live are in moves.
//!
//! An offset that the index lacks is a gap only if this node holds all that lives. A node that began
//! from a snapshot does not, until it has applied the moves that let the others purge up to there.

use raftlog_core::{Error, LogIndex, Offset, PartitionId, Placement};
use raftlog_state::entry::request::RecordView;
use raftlog_state::erasures::Erased;
use raftlog_state::size::Size;

use crate::Store;

pub(crate) const BATCHES_PER_LOOKUP: Size = Size::new("index look-up", 256, 2);

/// Why records could not be read.
pub enum Unreadable {
    Index(Error),
    Entry(LogIndex, Error),
    /// This node has yet to be sent them.
    NotHere,
}

impl From<Unreadable> for raftlog_runtime::error::Error {
    fn from(unreadable: Unreadable) -> Self {
        match unreadable {
            Unreadable::Index(error) | Unreadable::Entry(_, error) => {
                Self::ReadFailed(error.into())
            }
            Unreadable::NotHere => Self::CatchingUp,
        }
    }
}

impl Store {
    /// Whether the log begins no later than what lives.
    pub fn is_complete(&self) -> bool {
        let log_start = self.log_start();
        self.state().live_start() >= log_start
    }

    /// Up to `limit` batches in order, from the one that holds `offset` or else the next. There are
    /// none only if no record follows. `None` if that offset has been trimmed, or the topic
    /// deleted. Blocks.
    pub(crate) fn locate(
        &self,
        partition: PartitionId,
        offset: Offset,
        limit: usize,
    ) -> Result<Option<Vec<Placement>>, Unreadable> {
        loop {
            let state = self.state();
            if state.topics.get(partition).is_none_or(|partition| offset < partition.first) {
                return Ok(None);
            }
            let moves = state.live_start()..LogIndex(state.cleaning.moves_end);
            drop(state);

            let start = moves.start;
            let mut found =
                self.index.find_from(partition, offset, start, limit).map_err(Unreadable::Index)?;
            let holds_offset = |found: &[Placement]| {
                found.first().is_some_and(|first| first.batch.first <= offset)
            };
            if holds_offset(&found) {
                return Ok(Some(found));
            }
            let moved = self
                .index
                .find_moved(partition, offset, moves, limit)
                .map_err(Unreadable::Index)?;
            if !moved.is_empty() {
                found = moved;
            }
            // If the log begins after `start`, the index lacks some of what was searched. Either the
            // cleaner has gone on meanwhile, and the search is repeated, or moves are still to come.
            if self.log_start() <= start {
                return Ok(Some(found));
            } else if holds_offset(&found) {
                found.truncate(1);
                return Ok(Some(found));
            } else if self.state().live_start() == start {
                return Err(Unreadable::NotHere);
            }
        }
    }

    /// As [`Store::locate`], for one batch. The inner `None` means that no record follows.
    pub(crate) fn locate_one(
        &self,
        partition: PartitionId,
        offset: Offset,
    ) -> Result<Option<Option<Placement>>, Unreadable> {
        let limit = 1;
        Ok(self.locate(partition, offset, limit)?.map(|found| found.first().copied()))
    }

    /// Offsets below `before` whose records may have the key, newest first. Blocks.
    ///
    /// A node that has just installed a snapshot refuses, since any of the key's records may be in a
    /// move that is still to come.
    pub fn locate_key(
        &self,
        partition: PartitionId,
        key: &[u8],
        before: Offset,
        limit: usize,
    ) -> Result<Vec<Offset>, Unreadable> {
        loop {
            let log_start = self.log_start();
            if !self.is_complete() {
                return Err(Unreadable::NotHere);
            }
            let found = self.index.find_key_anywhere(partition, key, before, limit);
            if self.log_start() == log_start {
                return found.map_err(Unreadable::Index);
            }
        }
    }

    /// As [`Store::locate`], if that takes only the heap and the batch has not been moved.
    pub(crate) fn locate_cached(
        &self,
        partition: PartitionId,
        offset: Offset,
        limit: usize,
    ) -> Option<Vec<Placement>> {
        let batches = self.index.find_cached(partition, offset, limit)?;
        let is_live = batches.first()?.batch.entry >= self.state().live_start();
        is_live.then_some(batches)
    }

    /// Shows the batches that end after `from` to `visit`, in order, until that returns false.
    /// Returns false if a trim or a deletion came in between. Blocks.
    pub(crate) fn walk(
        &self,
        partition: PartitionId,
        mut from: Offset,
        mut visit: impl FnMut(&Placement) -> Result<bool, Unreadable>,
    ) -> Result<bool, Unreadable> {
        // Most walks end at their first batch.
        let mut limit = 1;
        loop {
            let Some(found) = self.locate(partition, from, limit)? else { return Ok(false) };
            let Some(last) = found.last() else { return Ok(true) };
            from = last.batch.end();
            limit = BATCHES_PER_LOOKUP.get();
            for placement in &found {
                if !visit(placement)? {
                    return Ok(true);
                }
            }
        }
    }
}

/// Parses a record of an entry, and shows each header's name and value to `on_header`.
pub(crate) fn parse_record<'a>(
    entry: LogIndex,
    record: &'a [u8],
    on_header: impl FnMut(&'a str, &'a [u8]),
) -> Result<RecordView<'a>, Unreadable> {
    RecordView::parse(record, on_header).map_err(|problem| malformed_record(entry, &problem))
}

/// Whether a record of a batch has been erased.
pub(crate) fn is_erased(
    erased: &Erased,
    placement: &Placement,
    record: &[u8],
) -> Result<bool, Unreadable> {
    let entry = placement.batch.entry;
    erased
        .hides(record, entry, placement.origin)
        .map_err(|problem| malformed_record(entry, &problem))
}

pub(crate) fn malformed_record(entry: LogIndex, problem: &dyn std::fmt::Display) -> Unreadable {
    let problem = format!("in entry {entry}, {problem}");
    Unreadable::Entry(entry, Error::damaged("commitlog".as_ref(), 0, problem))
}
