//! Where the time went, for every audience: metrics, log lines, `status` and the page.
//!
//! Nothing here waits for the disk or for Raft, so it all keeps working when they are stuck.

mod disk;
mod recent;
mod registry;
mod summary;
mod verdict;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub use disk::{flush_micros, write_micros};
use parking_lot::Mutex;
use raftlog_core::{DataDir, FlushReport, Monitor, WriteReport};
use raftlog_proto::Failure;
use raftlog_proto::v1::{NodeStatus, Timings};
pub use recent::HISTORY_SECONDS;
pub use verdict::verdict;

use crate::blocking::blocking;
use crate::types::exit::{ExitSignal, with_next_step};
use crate::types::trace::Stage;

const IDLE_TIME: Duration = Duration::from_secs(2);
const FREE_SPACE_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Metrics {
    pub alarm: ExitSignal,
    pub metrics: registry::Counters,
    pub disk: disk::DiskWatch,
    has_written: AtomicBool,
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
        slow: Duration,
    ) {
        let now = Instant::now();
        self.metrics.appended(timings);
        self.recent.lock().add(now, timings);
        let mut summary = self.summary.lock();
        summary.add(timings);
        if Duration::from_micros(Stage::total_micros(timings)) > slow {
            summary.warn_of_slow_append(now, topic, timings, write);
        }
    }

    /// Notes an error that a client was sent.
    pub fn refused(&self, status: &tonic::Status) {
        Failure::from_status(status)
            .iter()
            .for_each(|failure| self.metrics.refused(failure.reason()));
    }

    pub fn leader_elected(&self) {
        self.metrics.elections.inc();
    }

    pub fn describe_appends(&self, status: &mut NodeStatus, with_history: bool) {
        self.recent.lock().describe(Instant::now(), status, with_history);
    }

    /// The periodic work: the summary in the log, a look at the free space, and tidying the heap.
    pub async fn run(
        self: Arc<Self>,
        folder: DataDir,
        summary_interval: Duration,
        min_free_bytes: u64,
    ) {
        let summarise = async {
            loop {
                tokio::time::sleep(summary_interval).await;
                self.summary.lock().log_and_reset(summary_interval);
            }
        };
        let measure = async {
            loop {
                let folder = folder.clone();
                match blocking(move || folder.free_bytes()).await {
                    Ok(free_bytes) => self.disk.set_free_bytes(free_bytes, min_free_bytes),
                    Err(error) => return self.alarm.raise(with_next_step(error)),
                }
                let is_busy =
                    self.disk.flushed().is_some_and(|it| it.last_at.elapsed() < IDLE_TIME);
                tokio::time::sleep(FREE_SPACE_INTERVAL * if is_busy { 1 } else { 3 }).await;
            }
        };
        // The allocator gives freed memory back only while it is being used.
        let tidy = async {
            loop {
                tokio::time::sleep(IDLE_TIME).await;
                if !self.has_written.swap(false, Ordering::Relaxed) {
                    mimalloc::collect(true);
                }
            }
        };
        tokio::select! {
            () = summarise => {}
            () = measure => {}
            () = tidy => {}
        }
    }
}

impl Monitor for Metrics {
    fn wrote(&self, took: Duration) {
        self.has_written.store(true, Ordering::Relaxed);
        self.disk.writes.add(Instant::now(), took);
    }

    fn flushed(&self, report: &FlushReport) {
        self.metrics.flushed(report);
        self.disk.add_flush(Instant::now(), report);
    }

    fn failed(&self, error: &raftlog_core::Error) {
        if error.is_damage() {
            return self.alarm.raise(with_next_step(error.clone()));
        }
        let advice = "Nothing has been acknowledged since: check the disk, then restart";
        self.alarm.raise(format!("{error}. {advice}"));
    }
}
