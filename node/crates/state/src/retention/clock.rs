//! How old the entries are, without trusting any wall clock.
//!
//! The *retention clock* counts the time for which the cluster has run. The leader advances it with
//! ticks in the log, by what its monotonic clock has measured since the tick before. Each tick marks
//! the entries before it. The clock can fall behind real time, as it does while all nodes are down,
//! but never gets ahead. So no jump of a wall clock makes fresh records look old.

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

    /// The nodes' retention keeps no record that got its offset in an entry up to this one.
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
        (self.holds_anything() || v1::keeps_ages_of_trimmed_entries(version))
            && self.0.newest > self.0.marks.last().map(|mark| mark.entry)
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

    /// As a tick that marks no entry. Returns the clock.
    pub(crate) fn advance(&mut self, clock_ms: u64) -> u64 {
        self.0.clock_ms = self.0.clock_ms.max(clock_ms);
        self.0.clock_ms
    }

    pub(crate) fn tick(&mut self, clock_ms: u64, version: Version) {
        let clock_ms = self.advance(clock_ms);
        let Some(entry) = self.0.newest.filter(|_| self.has_unmarked(version)) else { return };
        let mut kept: Vec<AgeMark> = Vec::with_capacity(self.0.marks.len() + 1);
        for mark in self.0.marks.iter().copied().chain([AgeMark { entry, clock_ms }]) {
            // Without the last one kept, its entries would count as being as young as this mark.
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

    #[test]
    fn a_month_of_ticks_leaves_few_marks_which_are_never_early_and_at_most_a_hundredth_late() {
        const MINUTES: u64 = 30 * 24 * 60;
        let mut clock = RetentionClock::default();
        for minute in 1..=MINUTES {
            clock.add(LogIndex(minute));
            clock.tick(minute * 60_000, Version::MAX);
        }
        assert!(clock.0.marks.len() < 1500, "{}", clock.0.marks.len());
        for age in [0, 1, 60, 1440, 10_000, MINUTES - 1] {
            let late = MINUTES - age - clock.last_entry_at((MINUTES - age) * 60_000).unwrap().0;
            assert!(late <= age / 99, "{late} minutes late at an age of {age}");
        }
    }

    #[test]
    fn a_trim_that_leaves_nothing_covers_itself() {
        let mut clock = RetentionClock::default();
        clock.add(LogIndex(5));
        clock.trim(LogIndex(7), 4, Version::MAX);
        assert_eq!((clock.trimmed(), clock.holds_anything()), (Some(LogIndex(4)), true));
        clock.trim(LogIndex(8), 5, Version::MAX);
        assert_eq!((clock.trimmed(), clock.holds_anything()), (Some(LogIndex(8)), false));
    }
}
