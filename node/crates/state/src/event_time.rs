//! Where to look for a record by its *own time*: the one that its producer gave it.
//!
//! A batch's timestamp is the leader's and never goes back, so the index can be searched by it. Own
//! times come in any order. So a topic that has any is cut into a few dozen stretches, each with its
//! latest own time and with how far own times run ahead of timestamps. A search skips the stretches
//! that are too early, and in the others the batches whose timestamps are.

use std::ops::Range;
use std::sync::Arc;

use raftlog_core::{Batch, Offset};
use raftlog_proto::Failure;

use crate::entry::batch::{AppendView, RecordView};
use crate::stored::TimeRange;
use crate::topics::Partition;

/// Its value is in milliseconds since the Unix epoch, as decimal text.
pub const TIME_HEADER: &str = "raftlog:time";

const MAX_RANGES: usize = 64;
const MIN_RANGE_OFFSETS: u64 = 4096;

/// The own time that a header gives, if it is the one for that.
pub fn time_in(name: &str, value: &[u8]) -> Option<i64> {
    (name == TIME_HEADER).then(|| str::from_utf8(value).ok()?.parse().ok())?
}

/// Of several such headers, the last counts.
pub fn event_time(record: &[u8]) -> Result<Option<i64>, Failure> {
    let mut time_ms = None;
    RecordView::parse(record, |name, value| time_ms = time_in(name, value).or(time_ms))?;
    Ok(time_ms)
}

fn merged(earlier: TimeRange, later: TimeRange) -> TimeRange {
    TimeRange {
        end_offset: later.end_offset,
        latest_ms: earlier.latest_ms.max(later.latest_ms),
        lead_ms: earlier.lead_ms.max(later.lead_ms),
    }
}

impl Partition {
    /// Notes the batch that has just got its offsets. A record with no time of its own has its batch's.
    pub(crate) fn note_event_times(
        &mut self,
        batch: &Batch,
        request: &AppendView<'_>,
    ) -> Result<(), Failure> {
        if !request.has_metadata && self.time_ranges.is_none() {
            return Ok(());
        }
        let (mut latest_ms, mut has_own) = (i64::MIN, false);
        for record in request.records() {
            let own = event_time(record)?;
            has_own |= own.is_some();
            latest_ms = latest_ms.max(own.unwrap_or(batch.timestamp_ms));
        }
        if has_own || self.time_ranges.is_some() {
            self.add_time_range(batch, latest_ms);
        }
        Ok(())
    }

    fn add_time_range(&mut self, batch: &Batch, latest_ms: i64) {
        let first = self.first.0;
        let before =
            TimeRange { end_offset: batch.first.0, latest_ms: batch.timestamp_ms, lead_ms: 0 };
        let time_ranges =
            Arc::make_mut(self.time_ranges.get_or_insert_with(|| vec![before].into()));
        time_ranges.retain(|range| range.end_offset > first);

        let lead_ms = latest_ms.saturating_sub(batch.timestamp_ms);
        let new = TimeRange { end_offset: batch.end().0, latest_ms, lead_ms };
        let length = MIN_RANGE_OFFSETS.max((batch.first.0 - first) / (MAX_RANGES as u64 / 2));
        let start_of_last = time_ranges.iter().nth_back(1).map_or(first, |it| it.end_offset);
        match time_ranges.last_mut() {
            Some(last) if last.end_offset - start_of_last < length => *last = merged(*last, new),
            _ => time_ranges.push(new),
        }
        if time_ranges.len() > MAX_RANGES {
            let start =
                |slot: usize| slot.checked_sub(1).map_or(first, |it| time_ranges[it].end_offset);
            let pair_length = |&slot: &usize| time_ranges[slot + 1].end_offset - start(slot);
            let slot = (0..MAX_RANGES).min_by_key(pair_length).unwrap_or(0);
            let earlier = time_ranges.remove(slot);
            time_ranges[slot] = merged(earlier, time_ranges[slot]);
        }
    }

    /// Where a record with an own time of `time_ms` or later may be, in order. Each range comes with
    /// the lowest timestamp that such a record's batch can have.
    pub fn places_of_event_time(&self, time_ms: i64) -> Vec<(Range<Offset>, i64)> {
        let all =
            [TimeRange { end_offset: self.end.0, latest_ms: self.last_timestamp_ms, lead_ms: 0 }];
        let (mut start, mut places) = (self.first, Vec::new());
        for range in self.time_ranges.as_ref().map_or(&all[..], |it| &it[..]) {
            let end = start.max(Offset(range.end_offset));
            if range.latest_ms >= time_ms && start < end {
                places.push((start..end, time_ms.saturating_sub(range.lead_ms)));
            }
            start = end;
        }
        places
    }
}

#[cfg(test)]
mod tests {
    use raftlog_core::LogIndex;

    use super::*;
    use crate::topics::Topics;

    #[test]
    fn a_backfill_is_searched_in_one_short_stretch_however_long_it_grows() {
        let mut topic = Topics::default().get_or_create("t", LogIndex(1)).clone();
        for number in 0..10_000 {
            let batch = Batch {
                first: topic.end,
                records: 1000,
                timestamp_ms: 1 << 40,
                entry: LogIndex(1),
            };
            topic.end = batch.end();
            topic.add_time_range(&batch, number);
        }
        assert!(topic.time_ranges.as_ref().unwrap().len() <= MAX_RANGES);
        for number in [0, 17, 5000, 9999] {
            let (offsets, _) = &topic.places_of_event_time(number)[0];
            assert!(offsets.contains(&Offset(1000 * number as u64)), "{number}: {offsets:?}");
            assert!(offsets.end.0 - offsets.start.0 <= topic.end.0 / 16, "{number}: {offsets:?}");
        }
        assert_eq!(topic.places_of_event_time(10_000), []);
    }
}
