//! How old the entries are, without trusting any wall clock.
//!
//! The *retention clock* counts the time for which the cluster has run. The leader advances the clock with
//! ticks in the log, by what its monotonic clock has measured since the tick before. Each tick leaves a
//! *mark*, which says that all entries so far were in the log at that time.
//!
//! The clock can fall behind real time, as it does while all nodes are down, but never gets ahead. So no
//! jump of a wall clock makes fresh records look old.

use raftlog_core::LogIndex;

use crate::stored::{self, AgeMark};
use crate::v1;
use crate::version::Version;

/// Marks are thinned out until they tell an age to within one part in this many.
const PRECISION: u64 = 100;

#[derive(Clone, Default)]
pub struct RetentionClock(pub(crate) stored::RetentionClock);

impl RetentionClock {
    pub fn clock_ms(&self) -> u64 {
        self.0.clock_ms
    }

    /// The nodes' retention keeps no record that got its offset in an entry up to the one returned.
    pub fn trimmed(&self) -> Option<LogIndex> {
        self.0.trimmed.map(LogIndex)
    }

    /// The last entry that a client caused.
    pub fn newest(&self) -> Option<LogIndex> {
        self.0.newest.map(LogIndex)
    }

    /// Whether anything is left that could expire.
    pub fn holds_anything(&self) -> bool {
        self.0.newest > self.0.trimmed
    }

    /// Whether the next tick would give an entry its age.
    pub fn has_unmarked(&self, version: Version) -> bool {
        let needs_ages = self.holds_anything() || v1::keeps_ages_of_trimmed_entries(version);
        let last_marked = self.0.marks.last().map(|mark| mark.entry);
        needs_ages && self.0.newest > last_marked
    }

    /// The last entry that is known to have been in the log at that time.
    pub fn last_entry_at(&self, clock_ms: u64) -> Option<LogIndex> {
        let old = self.0.marks.partition_point(|mark| mark.clock_ms <= clock_ms);
        self.0.marks[..old].last().map(|mark| LogIndex(mark.entry))
    }

    /// Notes an entry that a client caused.
    pub(crate) fn add(&mut self, entry: LogIndex) {
        self.0.newest = Some(entry.0);
    }

    /// Sets the clock as a tick does, but marks no entry. Returns the clock, which never goes back.
    pub(crate) fn advance(&mut self, clock_ms: u64) -> u64 {
        self.0.clock_ms = self.0.clock_ms.max(clock_ms);
        self.0.clock_ms
    }

    pub(crate) fn tick(&mut self, clock_ms: u64, version: Version) {
        let clock_ms = self.advance(clock_ms);
        let Some(entry) = self.0.newest.filter(|_| self.has_unmarked(version)) else { return };
        let mut kept: Vec<AgeMark> = Vec::with_capacity(self.0.marks.len() + 1);
        for mark in self.0.marks.iter().copied().chain([AgeMark { entry, clock_ms }]) {
            // Dropping the last mark that was kept makes its entries count as being as young as `mark`.
            if let [.., before, _] = kept[..]
                && mark.clock_ms - before.clock_ms < (clock_ms - mark.clock_ms) / PRECISION
            {
                kept.pop();
            }
            kept.push(mark);
        }
        self.0.marks = kept;
    }

    /// If the trim at `entry` leaves nothing, the log up to the trim itself is not needed.
    pub(crate) fn trim(&mut self, entry: LogIndex, through: u64, version: Version) {
        let through = if self.0.newest <= Some(through) { entry.0 } else { through };
        self.0.trimmed = self.0.trimmed.max(Some(through));
        if !v1::keeps_ages_of_trimmed_entries(version) {
            self.0.marks.retain(|mark| mark.entry > through);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE_MS: u64 = 60_000;
    const MINUTES: u64 = 30 * 24 * 60;

    /// Each minute has a tick, and an entry with the minute's number.
    fn after_a_month_of_ticks() -> RetentionClock {
        let mut clock = RetentionClock::default();
        for minute in 1..=MINUTES {
            clock.add(LogIndex(minute));
            clock.tick(minute * MINUTE_MS, Version::MAX);
        }
        clock
    }

    #[test]
    fn a_month_of_ticks_leaves_few_marks() {
        let marks = after_a_month_of_ticks().0.marks.len();
        assert!(marks < 1500, "{marks}");
    }

    #[test]
    fn an_entry_reaches_an_age_at_most_a_hundredth_late() {
        let clock = after_a_month_of_ticks();
        for age in [0, 1, 60, 1440, 10_000, MINUTES - 1] {
            let minute = MINUTES - age;
            let last_entry = clock.last_entry_at(minute * MINUTE_MS).unwrap();
            let late = minute.checked_sub(last_entry.0).expect("an entry has aged early");
            assert!(late <= age / 99, "{late} minutes late at an age of {age}");
        }
    }

    #[test]
    fn a_trim_that_leaves_nothing_covers_itself() {
        let mut clock = RetentionClock::default();
        let newest = 5;
        clock.add(LogIndex(newest));
        clock.trim(LogIndex(7), newest - 1, Version::MAX);
        assert_eq!(clock.trimmed(), Some(LogIndex(4)));
        assert!(clock.holds_anything());
        clock.trim(LogIndex(8), newest, Version::MAX);
        assert_eq!(clock.trimmed(), Some(LogIndex(8)));
        assert!(!clock.holds_anything());
    }
}
