//! Where to look for a record by its *event time*: the time that its producer gave it.
//!
//! A batch's timestamp is the leader's and never goes back, so the index can be searched by timestamp. Event
//! times come in any order. So a partition that has any is cut into a few dozen ranges of offsets. Each range
//! notes its latest event time, and its *lead*: how far an event time runs ahead of its batch's timestamp.
//!
//! A search for 12:00 skips a range whose latest event time is 11:50. In a range with a lead of five minutes,
//! it also skips the batches that were stamped before 11:55.

use std::ops::Range;
use std::sync::Arc;

use raftlog_core::{Batch, Offset};
use raftlog_proto::Failure;

use crate::entry::append::AppendCommand;
use crate::entry::request::RecordView;
use crate::entry::system_headers::time_in;
use crate::stored::TimeRange;
use crate::topics::Partition;

const MAX_RANGES: usize = 64;
const MIN_RANGE_OFFSETS: u64 = 4096;

/// The event time of an encoded record. Of several such headers, the last counts.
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

/// Makes one range of the two neighbours that span the fewest offsets. The first range begins at `first`.
fn merge_shortest_pair(ranges: &mut Vec<TimeRange>, first: u64) {
    let start_of =
        |slot: usize| slot.checked_sub(1).map_or(first, |before| ranges[before].end_offset);
    let pair_length = |&slot: &usize| ranges[slot + 1].end_offset - start_of(slot);
    let slot = (0..MAX_RANGES).min_by_key(pair_length).unwrap_or(0);
    let earlier = ranges.remove(slot);
    ranges[slot] = merged(earlier, ranges[slot]);
}

impl Partition {
    /// Notes the batch that has just got its offsets. A record with no event time has its batch's timestamp.
    pub(crate) fn note_event_times(
        &mut self,
        batch: &Batch,
        command: &AppendCommand<'_>,
    ) -> Result<(), Failure> {
        let mut latest_ms = None;
        let mut lacks_event_time = false;
        if let Some(view) = command.batch {
            latest_ms = view.summary().latest_event_time_ms;
            lacks_event_time = view.summary().lacks_event_time;
        } else if command.request.has_metadata {
            for record in command.request.records() {
                let time_ms = event_time(record)?;
                lacks_event_time |= time_ms.is_none();
                latest_ms = latest_ms.max(time_ms);
            }
        }
        match latest_ms {
            Some(latest_ms) if lacks_event_time => {
                self.add_time_range(batch, latest_ms.max(batch.timestamp_ms))
            }
            Some(latest_ms) => self.add_time_range(batch, latest_ms),
            None if self.time_ranges.is_some() => self.add_time_range(batch, batch.timestamp_ms),
            None => {}
        }
        Ok(())
    }

    fn add_time_range(&mut self, batch: &Batch, latest_ms: i64) {
        let first = self.first.0;
        let before_any_event_time =
            TimeRange { end_offset: batch.first.0, latest_ms: batch.timestamp_ms, lead_ms: 0 };
        let ranges = self.time_ranges.get_or_insert_with(|| vec![before_any_event_time].into());
        let ranges = Arc::make_mut(ranges);
        ranges.retain(|range| range.end_offset > first);

        let lead_ms = latest_ms.saturating_sub(batch.timestamp_ms);
        let new = TimeRange { end_offset: batch.end().0, latest_ms, lead_ms };
        let full_length = MIN_RANGE_OFFSETS.max((batch.first.0 - first) / (MAX_RANGES as u64 / 2));
        let start_of_last = ranges.iter().nth_back(1).map_or(first, |before| before.end_offset);
        match ranges.last_mut() {
            Some(last) if last.end_offset - start_of_last < full_length => {
                *last = merged(*last, new)
            }
            _ => ranges.push(new),
        }
        if ranges.len() > MAX_RANGES {
            merge_shortest_pair(ranges, first);
        }
    }

    /// Where a record with an event time of `time_ms` or later may be, in order. Each range comes with
    /// the lowest timestamp that such a record's batch can have.
    pub fn places_of_event_time(&self, time_ms: i64) -> Vec<(Range<Offset>, i64)> {
        let by_timestamps_alone =
            [TimeRange { end_offset: self.end.0, latest_ms: self.last_timestamp_ms, lead_ms: 0 }];
        let ranges = self.time_ranges.as_deref().map_or(&by_timestamps_alone[..], Vec::as_slice);
        let mut start = self.first;
        let mut places = Vec::new();
        for range in ranges {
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
    fn a_backfill_is_searched_in_one_short_range_however_long_it_grows() {
        let mut partition = Topics::default().get_or_create("t", LogIndex(1)).clone();
        for time_ms in 0..10_000 {
            let first = partition.end;
            let batch = Batch { first, records: 1000, timestamp_ms: 1 << 40, entry: LogIndex(1) };
            partition.end = batch.end();
            partition.add_time_range(&batch, time_ms);
        }
        assert!(partition.time_ranges.as_ref().unwrap().len() <= MAX_RANGES);
        for time_ms in [0, 17, 5000, 9999] {
            let (offsets, _) = &partition.places_of_event_time(time_ms)[0];
            assert!(offsets.contains(&Offset(1000 * time_ms as u64)), "{time_ms}: {offsets:?}");
            assert!(
                offsets.end.0 - offsets.start.0 <= partition.end.0 / 16,
                "{time_ms}: {offsets:?}"
            );
        }
        assert_eq!(partition.places_of_event_time(10_000), []);
    }
}
