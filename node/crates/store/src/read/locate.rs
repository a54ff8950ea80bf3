//! Finds a partition's records, wherever the cleaner has put them.
//!
//! The cleaner goes through the log in order. So a partition's newest batches are still in the
//! entries that gave them their offsets, and all the older ones that live are in the archive or, before
//! that, in moves. Below the archive's end only the files count, whatever the log still holds.
//!
//! An offset that the index lacks is a gap only if this node holds all that lives. A node that began
//! from a snapshot does not, until it has applied the moves that let the others purge up to there.

use raftlog_core::{Error, LogIndex, Offset, PartitionId, Placement};
use raftlog_state::entry::request::RecordView;
use raftlog_state::erasures::Erased;
use raftlog_state::size::Size;

use crate::Store;
use crate::files::summary_of;
use crate::unreadable::Unreadable;
use raftlog_core::KeyHash;
use raftlog_state::stored::ArchiveFile;
use std::sync::Arc;

pub(crate) const BATCHES_PER_LOOKUP: Size = Size::new("index look-up", 256, 2);

impl Store {
    /// Whether the log begins no later than what lives.
    pub fn is_complete(&self) -> bool {
        let log_start = self.log_start();
        self.state().live_start() >= log_start
    }

    /// Up to `limit` batches in order, from the one that holds `wanted` or else the next. There are
    /// none only if no record follows. `None` if that offset has been trimmed, or the topic
    /// deleted. Blocks.
    pub(crate) fn locate(
        &self,
        partition: PartitionId,
        wanted: Offset,
        limit: usize,
    ) -> Result<Option<Vec<Placement>>, Unreadable> {
        loop {
            let state = self.state();
            if state.topics.get(partition).is_none_or(|partition| wanted < partition.first) {
                return Ok(None);
            }
            let file = state.archive.files_from(partition, wanted).next().cloned();
            if let Some(file) = file {
                drop(state);
                match self.locate_in_file(&file, wanted, limit)? {
                    None => continue,
                    found => return Ok(found),
                }
            }
            let offset = wanted.max(state.archive.end_of(partition));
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
            let archive = self.state().archive.clone();
            let archived_end = archive.end_of(partition);
            let mut found = Vec::new();
            if before > archived_end {
                let in_log = self.index.find_key_anywhere(partition, key, before, limit);
                if self.log_start() != log_start {
                    continue;
                }
                found = in_log.map_err(Unreadable::Index)?;
                found.retain(|&offset| offset >= archived_end);
            }
            if !found.is_empty() {
                return Ok(found);
            }
            let files =
                archive.files_of(partition).rev().skip_while(|file| file.offsets().start >= before);
            if let Some(found) =
                self.newest_with_key(&Vec::from_iter(files.cloned()), key, before)?
            {
                return Ok(found);
            }
        }
    }

    /// The candidates of the first of the files that has any. `None` if a file has been replaced.
    fn newest_with_key(
        &self,
        files: &[Arc<ArchiveFile>],
        key: &[u8],
        before: Offset,
    ) -> Result<Option<Vec<Offset>>, Unreadable> {
        let hashes = [KeyHash::of(key)].into();
        let mut found = Vec::new();
        for (slot, file) in files.iter().enumerate() {
            // The further the search has gone, the further it is likely to go.
            let upcoming = &files[slot + 1..files.len().min(slot + 2 + 2 * slot)];
            let note = |offset| found.extend((offset < before).then_some(offset));
            if !self.visit_keys_in_file(file, upcoming, &hashes, note)? {
                return Ok(None);
            } else if !found.is_empty() {
                break;
            }
        }
        found.sort_unstable_by(|left, right| right.cmp(left));
        found.dedup();
        Ok(Some(found))
    }

    /// As [`Store::locate`], if that takes only the heap and the batch has not been moved.
    pub(crate) fn locate_cached(
        &self,
        partition: PartitionId,
        offset: Offset,
        limit: usize,
    ) -> Option<Vec<Placement>> {
        let batches = self.index.find_cached(partition, offset, limit)?;
        let state = self.state();
        let is_live = batches.first()?.batch.entry >= state.live_start()
            && offset >= state.archive.end_of(partition);
        is_live.then_some(batches)
    }

    /// Shows the batches that end after `from` to `visit`, in order, until that returns false.
    /// Returns false if a trim or a deletion came in between. Blocks.
    pub(crate) fn walk(
        &self,
        partition: PartitionId,
        from: Offset,
        visit: impl FnMut(&Placement) -> Result<bool, Unreadable>,
    ) -> Result<bool, Unreadable> {
        self.walk_by_files(partition, from, |_| false, visit)
    }

    /// The same, but a file that lies wholly ahead is shown as one batch if `is_enough` says so. Then nothing of
    /// it is read.
    pub(crate) fn walk_by_files(
        &self,
        partition: PartitionId,
        mut from: Offset,
        is_enough: impl Fn(&ArchiveFile) -> bool,
        mut visit: impl FnMut(&Placement) -> Result<bool, Unreadable>,
    ) -> Result<bool, Unreadable> {
        // Most walks end at their first batch.
        let mut limit = 1;
        loop {
            let next_file = self.state().archive.files_from(partition, from).next().cloned();
            if let Some(file) =
                next_file.filter(|file| from <= file.offsets().start && is_enough(file))
            {
                from = file.offsets().end;
                if !visit(&summary_of(&file))? {
                    return Ok(true);
                }
                continue;
            }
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
