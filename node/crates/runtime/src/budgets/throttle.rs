//! Keeps readers of old records from taking the disk away from appends.
//!
//! Only bytes that a long scan gets from the device count, and only while the log is being flushed.
//! So look-ups and readers near the end are never slowed, and neither is anyone on a quiet node.
//! Together the readers may take `storage.cold_read_rate` plus twice what is being appended, so a
//! lone reader that is far behind gains on any producer.
//!
//! Two totals only grow: what has been taken, and what has been allowed. A reader adds to the first
//! and waits until the second has caught up, so readers go on in the order in which they came.

use std::time::Duration;

use parking_lot::Mutex;

use crate::env::Instant;

/// How much of an unused allowance may be kept for later.
const MAX_CREDIT_BYTES: u64 = 16 << 20;
/// Clients take ten seconds of silence for a dead stream.
const MAX_WAIT: Duration = Duration::from_secs(1);
/// Appends add to the allowance, so the end of a pause cannot be known ahead.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Throttle(Mutex<TokenBucket>);

#[derive(Default)]
struct TokenBucket {
    taken_bytes: u64,
    allowed_bytes: u64,
    latest: Option<RateSample>,
}

/// What the allowance follows from, at one moment.
#[derive(Clone, Copy)]
pub struct RateSample {
    pub at: Instant,
    pub bytes_per_second: u64,
    pub flushed_bytes: u64,
}

impl TokenBucket {
    /// Adds what has been earned since the last sample, and returns how much has been allowed in all.
    fn refill(&mut self, now: RateSample) -> u64 {
        let then = self.latest.replace(now).unwrap_or(now);
        let by_time = (now.bytes_per_second as f64 * (now.at - then.at).as_secs_f64()) as u64;
        let by_appends = 2 * now.flushed_bytes.saturating_sub(then.flushed_bytes);
        let earned = by_time.saturating_add(by_appends);
        let most = self.taken_bytes + MAX_CREDIT_BYTES;
        self.allowed_bytes = self.allowed_bytes.saturating_add(earned).min(most);
        self.allowed_bytes
    }

    /// Returns what must have been allowed before the taker goes on.
    fn take(&mut self, bytes: u64, now: RateSample) -> u64 {
        self.refill(now);
        self.taken_bytes += bytes;
        self.taken_bytes
    }
}

impl Throttle {
    /// Pauses a reader that has just read `bytes` from the device. `sample` gives `None` once readers
    /// need no longer make way, and `on_pause` is told of each pause.
    pub async fn wait(
        &self,
        bytes: u64,
        sample: impl Fn() -> Option<RateSample>,
        on_pause: impl Fn(Duration),
    ) {
        let Self(bucket) = self;
        let Some(began) = sample() else { return };
        let needed = bucket.lock().take(bytes, began);
        let must_wait =
            |now: RateSample| now.at < began.at + MAX_WAIT && bucket.lock().refill(now) < needed;
        while sample().is_some_and(must_wait) {
            on_pause(POLL_INTERVAL);
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        // If the wait was cut short, later readers do not pay for the rest.
        let mut bucket = bucket.lock();
        bucket.allowed_bytes = bucket.allowed_bytes.max(needed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// The sample after so many seconds at 1 MiB each, with so many MiB flushed.
    fn clock() -> impl Fn(u64, u64) -> RateSample {
        let start = Instant::now();
        move |seconds, flushed| RateSample {
            at: start + Duration::from_secs(seconds),
            bytes_per_second: MIB,
            flushed_bytes: flushed * MIB,
        }
    }

    #[test]
    fn readers_share_the_rate_in_the_order_in_which_they_came() {
        let mut bucket = TokenBucket::default();
        let at = clock();
        assert_eq!([2, 1].map(|mib| bucket.take(mib * MIB, at(0, 0)) / MIB), [2, 3]);
        assert_eq!([0, 2, 3].map(|seconds| bucket.refill(at(seconds, 0)) / MIB), [0, 2, 3]);
    }

    #[test]
    fn appends_during_a_pause_shorten_it_by_twice_their_size() {
        let mut bucket = TokenBucket::default();
        let at = clock();
        let needed = bucket.take(100 * MIB, at(0, 7));
        assert_eq!(bucket.refill(at(0, 57)), needed);
    }

    #[test]
    fn a_long_time_without_readers_allows_only_a_short_burst() {
        let mut bucket = TokenBucket::default();
        let at = clock();
        bucket.take(MIB, at(0, 0));
        let needed = bucket.take(20 * MIB, at(3600, 9000));
        assert_eq!(needed - bucket.refill(at(3600, 9000)), 4 * MIB);
    }
}
