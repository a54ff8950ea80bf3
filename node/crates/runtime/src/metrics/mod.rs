//! Where the time went, for every audience: Prometheus, log lines, `status` and the status page.
//!
//! An operator whose appends are slow needs to know which [`Stage`] is slow. The leader times each stage of
//! each append, and [`Metrics::appended`] gives those times to three views. Prometheus gets histograms
//! since the start, `status` gets the last minutes, and the log gets a summary at each interval and a
//! warning for a slow append. What can be read off the node's state is not counted at all: the broker
//! collects it as [`Gauges`] at each scrape.
//!
//! This layer only observes. No decision anywhere depends on it, and it never waits for the disk or for
//! Raft, so it keeps working when they are stuck.

mod counters;
mod gauges;
mod recent;
mod summary;

use std::time::Duration;

pub use gauges::{FollowerGauges, Gauges, GroupLag, ShardGauges, SubscriptionGauges};
use parking_lot::Mutex;
use raftlog_core::WriteReport;
use raftlog_proto::v1::{NodeStatus, Timings};
pub use recent::HISTORY_SECONDS;

use crate::env::Instant;
use crate::stage::Stage;

#[derive(Default)]
pub struct Metrics {
    pub counters: counters::Counters,
    recent: Mutex<recent::Recent>,
    summary: Mutex<summary::Summary>,
}

impl Metrics {
    /// Notes an append that this node took as leader, whether it succeeded or ran out of time.
    pub fn appended(
        &self,
        topic: &str,
        timings: &Timings,
        write: Option<WriteReport>,
        slow_append: Duration,
    ) {
        self.counters.appended(timings);
        // The clock is read under the lock, so that no thread brings an earlier time after a later one.
        self.recent.lock().add(Instant::now(), timings);
        let mut summary = self.summary.lock();
        summary.add(timings);
        if Duration::from_micros(Stage::total_micros(timings)) > slow_append {
            summary.warn_of_slow_append(Instant::now(), topic, timings, write);
        }
    }

    pub fn describe_appends(&self, status: &mut NodeStatus, with_history: bool) {
        self.recent.lock().describe(Instant::now(), status, with_history);
    }

    /// Logs the distribution of each stage over the `interval` since the last call.
    pub fn log_summary(&self, interval: Duration) {
        self.summary.lock().log_and_reset(interval);
    }
}
