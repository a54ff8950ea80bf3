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

/// In microseconds: one for each stage, then the total.
type Histograms = [Histogram<u64>; 6];

pub struct Recent {
    start: Instant,
    periods: VecDeque<(u64, Histograms)>,
    seconds: VecDeque<Sums>,
}

struct Sums {
    second: u64,
    appends: u64,
    micros: [u64; 5],
}

impl Default for Recent {
    fn default() -> Self {
        Self { start: Instant::now(), periods: VecDeque::new(), seconds: VecDeque::new() }
    }
}

fn histogram() -> Histogram<u64> {
    Histogram::new_with_max(3_600_000_000, 2).expect("the bounds are valid")
}

impl Recent {
    pub fn add(&mut self, now: Instant, timings: &Timings) {
        let second = self.expire(now);
        let period = second / PERIOD_SECONDS;
        if self.periods.back().is_none_or(|(last, _)| *last != period) {
            self.periods.push_back((period, std::array::from_fn(|_| histogram())));
        }
        if self.seconds.back().is_none_or(|last| last.second != second) {
            self.seconds.push_back(Sums { second, appends: 0, micros: [0; 5] });
        }
        if let (Some((_, histograms)), Some(sums)) =
            (self.periods.back_mut(), self.seconds.back_mut())
        {
            for stage in Stage::ALL {
                histograms[stage as usize].saturating_record(stage.micros(timings));
                sums.micros[stage as usize] += stage.micros(timings);
            }
            histograms[5].saturating_record(Stage::total_micros(timings));
            sums.appends += 1;
        }
    }

    pub fn describe(&mut self, now: Instant, status: &mut NodeStatus, with_history: bool) {
        let second = self.expire(now);
        status.appends = self.periods.iter().map(|(_, histograms)| histograms[0].len()).sum();
        let names = Stage::ALL.map(Stage::name).into_iter().chain(["total"]).enumerate();
        let latency = |(slot, name): (usize, &str)| {
            let all = self.periods.iter().fold(histogram(), |all, (_, one)| all + &one[slot]);
            let [p50_us, p99_us, p999_us] = [0.5, 0.99, 0.999].map(|at| all.value_at_quantile(at));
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
            self.seconds.back().map(point).filter(|it| it.seconds_ago <= LATEST_SECONDS);
        status.history = self.seconds.iter().filter(|_| with_history).map(point).collect();
    }

    /// Forgets what is too old, and returns the number of the present second.
    fn expire(&mut self, now: Instant) -> u64 {
        let second = now.duration_since(self.start).as_secs();
        while self
            .periods
            .pop_front_if(|(period, _)| *period + 1 < second / PERIOD_SECONDS)
            .is_some()
        {}
        while self.seconds.pop_front_if(|sums| sums.second + HISTORY_SECONDS <= second).is_some() {}
        second
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn each_view_keeps_appends_for_its_own_time() {
        let mut recent = Recent::default();
        let (start, flush) =
            (recent.start, |flush_us| Timings { flush_us, apply_us: 1, ..Timings::default() });
        let at = |seconds| start + Duration::from_secs(seconds);
        for (second, flush_us) in [(29, 100), (31, 200), (31, 240)] {
            recent.add(at(second), &flush(flush_us));
        }
        let mut describe = |second| {
            let mut status = NodeStatus::default();
            recent.describe(at(second), &mut status, true);
            status
        };
        let status = describe(33);
        assert_eq!(
            (status.stages[2].p50_us, status.stages[2].p99_us, status.stages[5].p50_us),
            (200, 240, 201)
        );
        assert_eq!(
            status.latest,
            Some(Second { seconds_ago: 2, appends: 2, mean: Some(flush(220)) })
        );
        let counts = |it: NodeStatus| (it.appends, it.latest.is_some(), it.history.len());
        assert_eq!(
            [60, 90, 330].map(|second| counts(describe(second))),
            [(2, false, 2), (0, false, 2), (0, false, 1)]
        );
    }
}
