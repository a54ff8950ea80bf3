//! Reads the whole log slowly, again and again, to find damage while other copies are still good.

use std::sync::Arc;
use std::time::Duration;

use raftlog_core::{Error, LogIndex, SegmentReader};

use super::Repairer;
use crate::blocking::blocking;
use crate::config::Scrub;
use crate::store::Store;

const STEP_BYTES: u64 = 1 << 20;
/// What an entry costs beyond its body, and an item of the index.
const OVERHEAD_BYTES: u64 = 48;
/// A repair that failed is tried again after this, and then ever less often.
const FIRST_RETRY_BACKOFF: Duration = Duration::from_secs(2);
const MAX_RETRY_BACKOFF: Duration = Duration::from_secs(60);

pub async fn scrub(repairer: Arc<Repairer>, topics: Arc<Store>, settings: Scrub) {
    let mut scrubber = Scrubber { repairer, settings, waiting: Vec::new() };
    let outcome: Result<(), Error> = async {
        for index in scrubber.repairer.log.suspects().to_vec() {
            scrubber.segment(index, false).await?;
        }
        loop {
            scrubber.pass(&topics).await?;
            let next_pass = tokio::time::Instant::now() + settings.interval;
            let mut pause = FIRST_RETRY_BACKOFF;
            while !scrubber.waiting.is_empty() && tokio::time::Instant::now() < next_pass {
                tokio::time::sleep(pause.min(settings.interval)).await;
                pause = MAX_RETRY_BACKOFF.min(pause.mul_f32(1.2));
                for index in std::mem::take(&mut scrubber.waiting) {
                    scrubber.repair(index).await;
                }
            }
            tokio::time::sleep_until(next_pass).await;
        }
    }
    .await;
    outcome.unwrap_or_else(|error| scrubber.repairer.telemetry.alarm.raise(error));
}

struct Scrubber {
    repairer: Arc<Repairer>,
    settings: Scrub,
    /// One damaged entry for each segment whose repair may succeed later.
    waiting: Vec<LogIndex>,
}

impl Scrubber {
    /// Covers what had been written when it began.
    async fn pass(&mut self, topics: &Arc<Store>) -> Result<(), Error> {
        let (mut next, last) = (Some(LogIndex(0)), self.repairer.log.progress().written);
        while let Some(index) = next.filter(|&index| Some(index) <= last) {
            next = self.segment(index, true).await?;
        }
        for run in topics.index.run_ends() {
            let checked = topics.clone();
            match blocking(move || checked.index.verify(run)).await {
                Ok(items) => self.pause_for(items as u64 * OVERHEAD_BYTES).await,
                Err(error) => self.repairer.rebuild_index(topics.clone(), error).await,
            }
        }
        Ok(())
    }

    /// Checks the segment that holds `index`, and returns the entry after it.
    async fn segment(
        &mut self,
        index: LogIndex,
        is_throttled: bool,
    ) -> Result<Option<LogIndex>, Error> {
        let log = self.repairer.log.clone();
        let Some(segment) = blocking(move || log.examine(index)).await?.map(Arc::new) else {
            return Ok(None);
        };
        let (mut next, last) = segment.entries().into_inner();
        while next <= last {
            let examined = segment.clone();
            match blocking(move || step(&examined, next)).await {
                Ok((reached, bytes)) if is_throttled => {
                    next = reached;
                    self.pause_for(bytes).await;
                }
                Ok((reached, _)) => next = reached,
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
        self.repairer.telemetry.metrics.scrubbed_bytes.inc_by(bytes);
        let seconds = bytes as f64 / self.settings.bytes_per_second as f64;
        tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
    }
}

/// Checks about a megabyte. Returns the next entry and the bytes read, or the entry that failed.
fn step(segment: &SegmentReader, from: LogIndex) -> Result<(LogIndex, u64), (LogIndex, Error)> {
    let (mut next, mut bytes) = (from, 0);
    if from == *segment.entries().start() {
        segment.check_file().map_err(|error| (from, error))?;
    }
    while bytes < STEP_BYTES && segment.entries().contains(&next) {
        bytes +=
            OVERHEAD_BYTES + segment.read(next).map_err(|error| (next, error))?.body.len() as u64;
        next = next.next();
    }
    Ok((next, bytes))
}
