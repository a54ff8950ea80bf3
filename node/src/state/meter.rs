//! How much has been appended that counts toward the nodes' `retention.max_size`.
//!
//! The size of the log would also count what must push no record out: pending delays, moves, and
//! topics with their own retention. So the state keeps a total of the rest, and marks that say what
//! the total was after some of the entries.

use raftlog_core::LogIndex;

use crate::types::pb::stored::{self, SizeMark};

/// Marks are thinned out until they tell a size to within one part in this many.
const PRECISION: u64 = 64;
const MIN_STEP_BYTES: u64 = 1024;
const MARKS_BETWEEN_THINNINGS: usize = 128;
/// About what an entry takes in the log, beyond the request in it.
pub const ENTRY_OVERHEAD_BYTES: u64 = 72;

#[derive(Clone, Default)]
pub struct SizeMeter(pub(super) stored::SizeMeter);

impl SizeMeter {
    /// Since version 2 began.
    pub fn total_bytes(&self) -> u64 {
        self.0.total_bytes
    }

    /// The last entry that must go for those after it to fit in `bytes`. `None` if all fit.
    pub fn last_beyond(&self, bytes: u64) -> Option<LogIndex> {
        let marks = &self.0.marks;
        let beyond = marks.partition_point(|mark| self.0.total_bytes - mark.total_bytes > bytes);
        marks.get(beyond).filter(|_| beyond > 0).map(|mark| LogIndex(mark.entry))
    }

    pub(super) fn mark(&mut self, entry: LogIndex) {
        self.0.marks.push(SizeMark { entry: entry.0, total_bytes: self.0.total_bytes });
    }

    pub(super) fn add(&mut self, entry: LogIndex, request_bytes: usize) {
        self.0.total_bytes += request_bytes as u64 + ENTRY_OVERHEAD_BYTES;
        let marked = self.0.marks.last().map_or(0, |mark| mark.total_bytes);
        if self.0.total_bytes - marked >= MIN_STEP_BYTES {
            self.mark(entry);
        }
        if self.0.marks.len() >= self.0.marks_kept as usize + MARKS_BETWEEN_THINNINGS {
            self.thin_out();
        }
    }

    pub(super) fn trim(&mut self, through: LogIndex) {
        let passed = self.0.marks.partition_point(|mark| mark.entry <= through.0);
        self.0.marks.drain(..passed.saturating_sub(1));
    }

    fn thin_out(&mut self) {
        let mut kept: Vec<SizeMark> = Vec::with_capacity(self.0.marks.len());
        for &mark in &self.0.marks {
            let since = self.0.total_bytes - mark.total_bytes;
            if let [.., before, _] = kept[..]
                && mark.total_bytes - before.total_bytes < since / PRECISION
            {
                kept.pop();
            }
            kept.push(mark);
        }
        self.0.marks_kept = kept.len() as u32;
        self.0.marks = kept;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gigabyte_leaves_few_marks_which_keep_within_a_limit_and_nearly_all_of_it() {
        const ENTRIES: u64 = 500_000;
        let mut meter = SizeMeter::default();
        meter.mark(LogIndex(0));
        (1..=ENTRIES)
            .for_each(|entry| meter.add(LogIndex(entry), 2000 - ENTRY_OVERHEAD_BYTES as usize));
        assert!(meter.0.marks.len() < 1200, "{}", meter.0.marks.len());
        for limit in [64 << 10, 10_000_000, 900_000_000] {
            let kept = (ENTRIES - meter.last_beyond(limit).unwrap().0) * 2000;
            assert!(
                (limit - limit / PRECISION - 2000..=limit).contains(&kept),
                "{kept} of {limit}"
            );
        }
        assert_eq!(meter.last_beyond(ENTRIES * 2000), None);
    }
}
