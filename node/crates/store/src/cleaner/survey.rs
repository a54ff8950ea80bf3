//! How much of each section of the log still lives, and how far it pays to clean.

use std::collections::BTreeSet;

use raftlog_core::{Error, LogIndex, Placement};
use raftlog_state::{Partition, ShardState};

use crate::Store;
use crate::cleaner::compaction::{KeySort, SupersededRecords, have_tombstones_expired};
use crate::cleaner::{applied_end, live_partition};
use crate::read::batch::{BatchReader, bytes_of};
use crate::read::keyed::Keyed;
use crate::unreadable::Unreadable;

/// With files, hidden records may take this share of what lives. On a disk that is short, all that is dead may take
/// the second.
const HIDDEN_SHARE: u64 = 6;
const SHORT_SHARE: u64 = 16;

pub struct Survey {
    pub start: LogIndex,

    sections: Vec<Section>,
    pub(super) superseded: SupersededRecords,
}

/// The entries of one run of the index, and so about one segment.
#[derive(Clone, Copy)]
struct Section {
    end: LogIndex,
    bytes: u64,
    live_bytes: u64,
    /// What the records take that have been hidden or archived.
    hidden_bytes: u64,
    /// How many partitions have a live record here, or in a section before.
    partitions: usize,
    /// The number of the first compacted record after the section.
    numbers_end: u64,
}

impl Section {
    fn dead_bytes(&self) -> u64 {
        self.bytes.saturating_sub(self.live_bytes)
    }
}

pub enum SurveyError {
    Unreadable(Unreadable),
    /// The files of the key sort could not be written or read.
    Sort(Error),
}

impl From<Unreadable> for SurveyError {
    fn from(unreadable: Unreadable) -> Self {
        Self::Unreadable(unreadable)
    }
}

/// The state of a survey that is under way.
struct Surveyor<'a> {
    store: &'a Store,
    state: ShardState,
    clock_ms: u64,
    keys: KeySort,
    reader: BatchReader,
}

impl Survey {
    /// Reads all the records of compacted topics. A second survey waits for the first.
    pub fn take(store: &Store) -> Result<Self, SurveyError> {
        let _alone = store.sorting.lock();
        let (mut surveyor, end) = Surveyor::new(store);
        let superseded = SupersededRecords::for_partitions_of(&surveyor.state, surveyor.clock_ms);
        let survey = surveyor.run(end, superseded).and_then(|mut survey| {
            let Self { sections, superseded, .. } = &mut survey;
            let on_superseded = |number, bytes| {
                let slot = sections.partition_point(|section| section.numbers_end <= number);
                sections[slot].live_bytes = sections[slot].live_bytes.saturating_sub(bytes);
            };
            surveyor.keys.find_superseded(superseded, on_superseded).map_err(SurveyError::Sort)?;
            Ok(survey)
        });
        surveyor.keys.sorter.close().map_err(SurveyError::Sort)?;
        survey
    }

    /// Leaves compaction aside, and so needs no room to sort keys in.
    pub fn without_compaction(store: &Store) -> Result<Self, Unreadable> {
        let (mut surveyor, end) = Surveyor::new(store);
        surveyor.run(end, SupersededRecords::default()).map_err(|error| match error {
            SurveyError::Unreadable(unreadable) => unreadable,
            SurveyError::Sort(error) => Unreadable::Index(error),
        })
    }

    pub fn live_bytes(&self) -> u64 {
        self.sections.iter().map(|section| section.live_bytes).sum()
    }

    /// The nearest end before which so many bytes are dead, whatever must be copied to free them.
    pub fn end_that_frees(&self, bytes: u64) -> Option<LogIndex> {
        let mut dead = 0;
        let last = self.sections.iter().find(|section| {
            dead += section.dead_bytes();
            dead >= bytes
        });
        last.map(|section| section.end)
    }

    pub fn end(&self) -> LogIndex {
        self.sections.last().map_or(self.start, |last| last.end)
    }

    /// How far to clean, no further than `limit`, to free the most beyond what is copied.
    ///
    /// Afterwards no start of the log has more dead bytes than live ones, so the log is at most twice
    /// what lives. Less than `min_bytes` is not worth freeing.
    pub fn best_end(&self, limit: LogIndex, min_bytes: u64) -> Option<LogIndex> {
        let mut live = 0;
        let mut dead = 0;
        let mut best = None;
        for section in self.sections.iter().take_while(|section| section.end <= limit) {
            live += section.live_bytes;
            dead += section.dead_bytes();
            if dead >= live.max(min_bytes) {
                best = best.max(Some((dead - live, section.end)));
            }
        }
        best.map(|(_, end)| end)
    }

    /// As [`Self::best_end`], where what lives goes to the archive. A record is copied there only once, so it pays to
    /// copy much more. But each partition's file counts as `bytes_per_file`.
    pub fn best_end_for_archive(
        &self,
        limit: LogIndex,
        min_bytes: u64,
        bytes_per_file: u64,
        is_short: bool,
    ) -> Option<LogIndex> {
        let (mut live, mut dead, mut hidden) = (0, 0, 0);
        let mut best = None;
        for section in self.sections.iter().take_while(|section| section.end <= limit) {
            live += section.live_bytes;
            dead += section.dead_bytes();
            hidden += section.hidden_bytes;
            let gain = match is_short {
                true => dead.checked_sub(live / SHORT_SHARE),
                false => dead.checked_sub(live).max(hidden.checked_sub(live / HIDDEN_SHARE)),
            };
            if dead >= min_bytes + section.partitions as u64 * bytes_per_file {
                best = best.max(gain.map(|gain| (gain, section.end)));
            }
        }
        best.map(|(_, end)| end)
    }

    /// The ends that divide the log before `end` into parts with about so many live bytes. `bytes` is given how many
    /// partitions have records up to there.
    pub fn windows(&self, end: LogIndex, bytes: impl Fn(usize) -> u64) -> Vec<LogIndex> {
        let mut live = 0;
        let mut ends = Vec::new();
        for pair in self.sections.windows(2).take_while(|pair| pair[0].end < end) {
            live += pair[0].live_bytes;
            if live + pair[1].live_bytes > bytes(pair[1].partitions) {
                ends.push(pair[0].end);
                live = 0;
            }
        }
        ends.push(end);
        ends
    }

    /// The end of the first few sections, but not of the last, which is still growing.
    pub fn end_of_oldest(&self, count: usize) -> Option<LogIndex> {
        let (_growing, others) = self.sections.split_last()?;
        others.iter().take(count).next_back().map(|section| section.end)
    }

    /// How many more bytes could die before the log is twice what lives.
    pub fn slack_bytes(&self) -> u64 {
        let all_bytes = self.sections.iter().map(|section| section.bytes).sum();
        (2 * self.live_bytes()).saturating_sub(all_bytes)
    }
}

impl<'a> Surveyor<'a> {
    /// Also returns the entry that the survey is to end before.
    fn new(store: &'a Store) -> (Self, LogIndex) {
        let end = applied_end(store);
        let keys = KeySort::new(store);
        let clock_ms = store.clock_ms();
        let state = store.state().clone();
        (Self { store, state, clock_ms, keys, reader: BatchReader::default() }, end)
    }

    fn run(&mut self, end: LogIndex, superseded: SupersededRecords) -> Result<Survey, SurveyError> {
        let store = self.store;
        let state = self.state.clone();
        let log = store.log().view();
        let start = state.live_start();
        let bytes_from = |entry| log.frame_bytes_from(entry).map_err(Unreadable::Index);
        let mut pending = state.schedule.by_entry().map(|(_, held)| held).peekable();
        let mut sections = Vec::new();
        let mut next = start;
        let mut number = 0;
        let mut partitions = BTreeSet::new();
        while next < end {
            store.log().check().map_err(|_| Unreadable::NotHere)?;
            let (placements, end) = store.index.placements(next..end).map_err(Unreadable::Index)?;
            let mut live_bytes = 0;
            let mut hidden_bytes = 0;
            while let Some(held) = pending.next_if(|held| held.entry < end) {
                live_bytes += held.weight();
            }
            for (id, placement) in &placements {
                let is_compacted = superseded.partitions.contains(id);
                if let Some(partition) = live_partition(&state, *id, placement) {
                    partitions.insert(*id);
                    let bytes = bytes_of(store, &log, partition, placement)?;
                    live_bytes += if is_compacted {
                        let is_too_young = superseded.is_too_young(*id, placement);
                        self.add_keys(partition, placement, bytes, number, is_too_young)?
                    } else {
                        bytes
                    };
                } else {
                    hidden_bytes += match placement.bytes {
                        0 => log.frame_bytes(placement.batch.entry).map_err(Unreadable::Index)?,
                        bytes => bytes.into(),
                    };
                }
                number += if is_compacted { placement.records_left.into() } else { 0 };
            }
            let bytes = bytes_from(next)?.saturating_sub(bytes_from(end)?);
            sections.push(Section {
                end,
                bytes,
                live_bytes,
                hidden_bytes,
                partitions: partitions.len(),
                numbers_end: number,
            });
            next = end;
        }
        Ok(Survey { start, sections, superseded })
    }

    /// Returns how many of the batch's `bytes` live, unless its records turn out to be superseded.
    fn add_keys(
        &mut self,
        partition: &Partition,
        placement: &Placement,
        bytes: u64,
        first_number: u64,
        is_too_young: bool,
    ) -> Result<u64, SurveyError> {
        let stored =
            self.reader.read(self.store, partition, placement)?.ok_or(Unreadable::NotHere)?;
        let have_expired =
            !is_too_young && have_tombstones_expired(partition, stored.settled_ms, self.clock_ms);
        let open = stored.open(self.store)?;
        let share_of = open.shares_of(bytes);
        let mut live_bytes = 0;
        for (number, (offset, record)) in (first_number..).zip(open.records()) {
            let Keyed { key, is_tombstone } = Keyed::of(&self.state, placement, record)?;
            if offset < partition.first || (is_tombstone && have_expired) {
                continue;
            }
            let bytes = share_of(record);
            live_bytes += bytes;
            if !key.is_empty() {
                let freed_bytes = if is_too_young { 0 } else { bytes };
                self.keys
                    .add(partition.id, key, offset, number, freed_bytes)
                    .map_err(SurveyError::Sort)?;
            }
        }
        Ok(live_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sections of 100 bytes, of which so many live.
    fn best_end(live: &[u64], limit: u64) -> Option<u64> {
        let section = |(end, &live_bytes)| Section {
            hidden_bytes: 0,
            partitions: 1,
            end: LogIndex(end),
            bytes: 100,
            live_bytes,
            numbers_end: 0,
        };
        let sections = (1..).zip(live).map(section).collect();
        let survey =
            Survey { start: LogIndex(0), sections, superseded: SupersededRecords::default() };
        let min_bytes = 100;
        survey.best_end(LogIndex(limit), min_bytes).map(|end| end.0)
    }

    #[test]
    fn cleaning_goes_as_far_as_frees_the_most() {
        assert_eq!(best_end(&[10, 10, 90, 100], 9), Some(2));
        assert_eq!(best_end(&[100, 0, 0, 100], 9), Some(3));
    }

    #[test]
    fn cleaning_stops_at_its_limit() {
        assert_eq!(best_end(&[100, 0, 0, 100], 2), Some(2));
    }

    #[test]
    fn cleaning_never_copies_more_than_it_frees() {
        assert_eq!(best_end(&[100, 100, 0, 60], 9), None);
    }

    #[test]
    fn less_than_a_segment_is_not_worth_freeing() {
        assert_eq!(best_end(&[1], 9), None);
    }
}
