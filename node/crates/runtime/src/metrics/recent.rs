//! The last minutes of appends: percentiles for `status`, and one point a second for the chart.

use std::collections::VecDeque;

use hdrhistogram::Histogram;
use raftlog_proto::v1::{NodeStatus, Second, StageLatency, Timings};

use crate::env::Instant;
use crate::stage::Stage;

pub const HISTORY_SECONDS: u64 = 300;
/// Percentiles cover the present period and the one before it.
const PERIOD_SECONDS: u64 = 30;
/// An older second says nothing about the present.
const LATEST_SECONDS: u32 = 10;

const STAGES: usize = Stage::ALL.len();
/// The place of the histogram of all stages together.
const TOTAL: usize = STAGES;

/// In microseconds: one for each stage, then the total.
type Histograms = [Histogram<u64>; STAGES + 1];

pub(super) struct Recent {
    start: Instant,
    /// Each with its number, counted from `start`.
    periods: VecDeque<(u64, Histograms)>,
    seconds: VecDeque<Sums>,
}

/// The appends of one second.
struct Sums {
    second: u64,
    appends: u64,
    micros: [u64; STAGES],
}

impl Default for Recent {
    fn default() -> Self {
        Self { start: Instant::now(), periods: VecDeque::new(), seconds: VecDeque::new() }
    }
}

fn histogram() -> Histogram<u64> {
    let hour_us = 3_600_000_000;
    let significant_digits = 2;
    Histogram::new_with_max(hour_us, significant_digits).expect("the bounds are valid")
}

impl Recent {
    pub fn add(&mut self, now: Instant, timings: &Timings) {
        let second = self.expire(now);
        let period = second / PERIOD_SECONDS;
        if self.periods.back().is_none_or(|(last, _)| *last != period) {
            self.periods.push_back((period, std::array::from_fn(|_| histogram())));
        }
        if self.seconds.back().is_none_or(|last| last.second != second) {
            self.seconds.push_back(Sums { second, appends: 0, micros: [0; STAGES] });
        }
        if let (Some((_, histograms)), Some(sums)) =
            (self.periods.back_mut(), self.seconds.back_mut())
        {
            for stage in Stage::ALL {
                histograms[stage as usize].saturating_record(stage.micros(timings));
                sums.micros[stage as usize] += stage.micros(timings);
            }
            histograms[TOTAL].saturating_record(Stage::total_micros(timings));
            sums.appends += 1;
        }
    }

    pub fn describe(&mut self, now: Instant, status: &mut NodeStatus, with_history: bool) {
        let second = self.expire(now);
        status.appends = self.periods.iter().map(|(_, histograms)| histograms[TOTAL].len()).sum();
        let names = Stage::ALL.map(Stage::name).into_iter().chain(["total"]).enumerate();
        let latency = |(slot, name): (usize, &str)| {
            let all = self.periods.iter().fold(histogram(), |all, (_, period)| all + &period[slot]);
            let [p50_us, p99_us, p999_us] =
                [0.5, 0.99, 0.999].map(|quantile| all.value_at_quantile(quantile));
            StageLatency { name: name.to_owned(), p50_us, p99_us, p999_us }
        };
        status.stages = names.filter(|_| status.appends > 0).map(latency).collect();

        let point = |sums: &Sums| {
            let [queue_us, page_cache_us, flush_us, quorum_us, apply_us] =
                sums.micros.map(|sum| sum / sums.appends);
            let mean = Some(Timings { queue_us, page_cache_us, flush_us, quorum_us, apply_us });
            Second { seconds_ago: (second - sums.second) as u32, appends: sums.appends, mean }
        };
        status.latest =
            self.seconds.back().map(point).filter(|latest| latest.seconds_ago <= LATEST_SECONDS);
        status.history = self.seconds.iter().filter(|_| with_history).map(point).collect();
    }

    /// Forgets what is too old, and returns the number of the present second.
    fn expire(&mut self, now: Instant) -> u64 {
        let second = now.duration_since(self.start).as_secs();
        let present_period = second / PERIOD_SECONDS;
        while self.periods.pop_front_if(|(period, _)| *period + 1 < present_period).is_some() {}
        while self.seconds.pop_front_if(|sums| sums.second + HISTORY_SECONDS <= second).is_some() {}
        second
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn with_flush(flush_us: u64) -> Timings {
        Timings { flush_us, apply_us: 1, ..Timings::default() }
    }

    /// The status at `second`, after one append in second 29 and two in second 31.
    fn status_at(second: u64) -> NodeStatus {
        let mut recent = Recent::default();
        let start = recent.start;
        let at = |seconds| start + Duration::from_secs(seconds);
        for (second, flush_us) in [(29, 100), (31, 200), (31, 240)] {
            recent.add(at(second), &with_flush(flush_us));
        }
        let mut status = NodeStatus::default();
        let with_history = true;
        recent.describe(at(second), &mut status, with_history);
        status
    }

    #[test]
    fn percentiles_cover_two_periods() {
        let stages = status_at(33).stages;
        let flush = &stages[Stage::Flush as usize];
        assert_eq!((flush.p50_us, flush.p99_us, stages[TOTAL].p50_us), (200, 240, 201));
    }

    #[test]
    fn the_latest_second_has_the_mean_of_its_appends() {
        let expected = Second { seconds_ago: 2, appends: 2, mean: Some(with_flush(220)) };
        assert_eq!(status_at(33).latest, Some(expected));
    }

    #[test]
    fn each_view_keeps_appends_for_its_own_time() {
        let counts =
            |status: NodeStatus| (status.appends, status.latest.is_some(), status.history.len());
        assert_eq!(
            [60, 90, 330].map(status_at).map(counts),
            [(2, false, 2), (0, false, 2), (0, false, 1)]
        );
    }
}
