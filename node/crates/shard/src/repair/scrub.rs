//! Reads the whole log slowly, again and again, to find damage while other copies are still good.

use std::sync::Arc;
use std::time::Duration;

use raftlog_core::{Error, LogIndex, SegmentReader};
use raftlog_runtime::config::Scrub;
use raftlog_runtime::env::Instant;
use raftlog_state::size::Size;
use raftlog_store::Store;

use crate::repair::{Repairer, rebuild_index};

const STEP_BYTES: Size = Size::new("scrub step", 1 << 20, 2000);
/// What an entry costs beyond its body, and an item of the index.
const OVERHEAD_BYTES: u64 = 48;
/// A repair that failed is tried again after this, and then ever less often.
const FIRST_RETRY_BACKOFF: Duration = Duration::from_secs(2);
const RETRY_BACKOFF_GROWTH: f32 = 1.2;
const MAX_RETRY_BACKOFF: Duration = Duration::from_secs(60);

pub(crate) async fn scrub(repairer: Arc<Repairer>, store: Arc<Store>, settings: Scrub) {
    let mut scrubber = Scrubber { repairer, store, settings, waiting: Vec::new() };
    let Err(error) = scrubber.run().await;
    scrubber.store.storage.exit.fail(error);
}

struct Scrubber {
    repairer: Arc<Repairer>,
    store: Arc<Store>,
    settings: Scrub,
    /// One damaged entry for each segment whose repair may succeed later.
    waiting: Vec<LogIndex>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pace {
    AtOnce,
    Throttled,
}

impl Scrubber {
    async fn run(&mut self) -> Result<std::convert::Infallible, Error> {
        for index in self.store.log().suspects().to_vec() {
            self.check_segment(index, Pace::AtOnce).await?;
        }
        loop {
            self.check_everything().await?;
            let next_pass = Instant::now() + self.settings.interval;
            self.retry_repairs_until(next_pass).await;
            tokio::time::sleep_until(next_pass).await;
        }
    }

    async fn retry_repairs_until(&mut self, deadline: Instant) {
        let mut backoff = FIRST_RETRY_BACKOFF;
        while !self.waiting.is_empty() && Instant::now() < deadline {
            tokio::time::sleep(backoff.min(self.settings.interval)).await;
            backoff = MAX_RETRY_BACKOFF.min(backoff.mul_f32(RETRY_BACKOFF_GROWTH));
            for index in std::mem::take(&mut self.waiting) {
                self.repair(index).await;
            }
        }
    }

    /// Checks the entries that had been written before the call, and then the index.
    async fn check_everything(&mut self) -> Result<(), Error> {
        let last = self.store.log().progress().written;
        let mut next = Some(LogIndex(0));
        while let Some(index) = next.filter(|&index| Some(index) <= last) {
            next = self.check_segment(index, Pace::Throttled).await?;
        }
        for run in self.store.index.run_ends() {
            let store = self.store.clone();
            match self.store.storage.env.blocking(move || store.index.verify(run)).await {
                Ok(items) => self.pause_for(items as u64 * OVERHEAD_BYTES).await,
                Err(error) => rebuild_index(&self.store, error).await,
            }
        }
        Ok(())
    }

    /// Checks the segment that holds `index`, and returns the entry after it.
    async fn check_segment(
        &mut self,
        index: LogIndex,
        pace: Pace,
    ) -> Result<Option<LogIndex>, Error> {
        let storage = self.store.storage.clone();
        let segment = storage.blocking(move |storage| storage.log.examine(index)).await?;
        let Some(segment) = segment.map(Arc::new) else { return Ok(None) };
        let (mut next, last) = segment.entries().into_inner();
        while next <= last {
            let segment = segment.clone();
            match storage.env.blocking(move || step(&segment, next)).await {
                Ok((reached, bytes)) => {
                    next = reached;
                    if pace == Pace::Throttled {
                        self.pause_for(bytes).await;
                    }
                }
                Err((damaged, error)) if error.is_damage() => {
                    self.repair(damaged).await;
                    break;
                }
                Err((_, error)) => return Err(error),
            }
        }
        Ok(Some(last.next()))
    }

    async fn repair(&mut self, index: LogIndex) {
        if self.repairer.repair(index).await.is_err() && !self.waiting.contains(&index) {
            self.waiting.push(index);
        }
    }

    async fn pause_for(&self, bytes: u64) {
        self.store.storage.metrics.counters.scrubbed_bytes.inc_by(bytes);
        let seconds = bytes as f64 / self.settings.bytes_per_second as f64;
        tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
    }
}

/// Checks about a megabyte. Returns the next entry and the bytes read, or the entry that failed.
fn step(segment: &SegmentReader, from: LogIndex) -> Result<(LogIndex, u64), (LogIndex, Error)> {
    let mut next = from;
    let mut bytes = 0;
    if from == *segment.entries().start() {
        segment.check_file().map_err(|error| (from, error))?;
    }
    while bytes < STEP_BYTES.get() as u64 && segment.entries().contains(&next) {
        let entry = segment.read(next).map_err(|error| (next, error))?;
        bytes += OVERHEAD_BYTES + entry.body.len() as u64;
        next = next.next();
    }
    Ok((next, bytes))
}
