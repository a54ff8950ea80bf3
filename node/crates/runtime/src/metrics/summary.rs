//! What the log says of appends: each stage's distribution once a minute, and the slow ones.

use std::time::Duration;

use raftlog_core::WriteReport;
use raftlog_proto::v1::Timings;

use crate::env::Instant;
use crate::stage::Stage;

/// Upper bounds in microseconds. From 10 ms on they are RocketMQ's.
pub(super) const BUCKETS_US: [u64; 17] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 50_000, 100_000, 200_000, 500_000, 1_000_000,
    2_000_000, 3_000_000, 4_000_000, 5_000_000, 10_000_000,
];
const WARNING_INTERVAL: Duration = Duration::from_secs(1);

/// Counts for each bucket, and one for beyond.
type Distribution = [u64; BUCKETS_US.len() + 1];

#[derive(Default)]
pub(super) struct Summary {
    stages: [Distribution; Stage::ALL.len()],
    warned_at: Option<Instant>,
    /// Slow appends since the last warning.
    unreported: u64,
}

impl Summary {
    pub fn add(&mut self, timings: &Timings) {
        for stage in Stage::ALL {
            let bucket = BUCKETS_US.partition_point(|&bound| bound < stage.micros(timings));
            self.stages[stage as usize][bucket] += 1;
        }
    }

    pub fn log_and_reset(&mut self, interval: Duration) {
        let over = humantime::format_duration(interval);
        for (stage, counts) in Stage::ALL.into_iter().zip(std::mem::take(&mut self.stages)) {
            let appends: u64 = counts.iter().sum();
            if appends > 0 {
                tracing::info!(stage = %stage.name(), appends, %over, "{}", buckets(&counts));
            }
        }
    }

    pub fn warn_of_slow_append(
        &mut self,
        now: Instant,
        topic: &str,
        timings: &Timings,
        write: Option<WriteReport>,
    ) {
        if self.warned_at.is_some_and(|then| now < then + WARNING_INTERVAL) {
            self.unreported += 1;
            return;
        }
        self.warned_at = Some(now);
        let Timings { queue_us, page_cache_us, flush_us, quorum_us, apply_us } = *timings;
        // The topic is quoted and escaped. The faults are left out if the write has not ended.
        tracing::warn!(
            slowest = %Stage::slowest(timings).name(),
            topic,
            queue_us,
            page_cache_us,
            flush_us,
            quorum_us,
            apply_us,
            minor_faults = write.map(|write| write.minor_faults),
            major_faults = write.map(|write| write.major_faults),
            others_not_logged = std::mem::take(&mut self.unreported),
            "slow append: {}",
            crate::format::time(Stage::total_micros(timings)),
        );
    }
}

fn buckets(counts: &Distribution) -> String {
    let bounds = BUCKETS_US.iter().map(|&bound| match bound {
        ..1_000_000 => format!("<={}ms", bound as f64 / 1e3),
        _ => format!("<={}s", bound / 1_000_000),
    });
    let labelled = bounds.chain([">10s".to_owned()]).zip(counts);
    labelled.map(|(bound, count)| format!("[{bound}]:{count}")).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_includes_its_upper_bound() {
        let mut summary = Summary::default();
        for flush_us in [0, 250, 10_000, 10_001, 10_000_001] {
            summary.add(&Timings { flush_us, ..Timings::default() });
        }
        assert_eq!(
            buckets(&summary.stages[Stage::Flush as usize]),
            "[<=0.1ms]:1 [<=0.25ms]:1 [<=0.5ms]:0 [<=1ms]:0 [<=2.5ms]:0 [<=5ms]:0 [<=10ms]:1 \
             [<=50ms]:1 [<=100ms]:0 [<=200ms]:0 [<=500ms]:0 [<=1s]:0 [<=2s]:0 [<=3s]:0 [<=4s]:0 \
             [<=5s]:0 [<=10s]:0 [>10s]:1"
        );
    }
}
