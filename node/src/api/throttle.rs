//! Keeps readers of old records from taking the disk away from appends.
//!
//! Only bytes that a long scan gets from the device count, and only while the log is being flushed.
//! So look-ups and readers near the end are never slowed, and neither is anyone on a quiet node.
//! Together the readers may take `storage.cold_read_rate` plus twice what is being appended, so a
//! lone one who is far behind gains on any producer.
//!
//! Two totals only grow: what has been taken, and what has been allowed. A reader adds to the first
//! and waits until the second has caught up, so readers go on in the order in which they came.

use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use parking_lot::Mutex;

use crate::server::Node;

/// The log counts as busy for this long after each flush.
const BUSY_AFTER_FLUSH: Duration = Duration::from_millis(10);
/// How much of an unused allowance may be kept for later.
const MAX_CREDIT_BYTES: u64 = 16 << 20;
/// Clients take ten seconds of silence for a dead stream.
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// Appends add to the allowance, so the end of a pause cannot be known ahead.
const LOOK_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Pacer(Mutex<TokenBucket>);

#[derive(Default)]
struct TokenBucket {
    taken_bytes: u64,
    allowed_bytes: u64,
    latest: Option<RateSample>,
}

/// What the allowance follows from, at one moment.
#[derive(Clone, Copy)]
struct RateSample {
    at: Instant,
    bytes_per_second: u64,
    flushed_bytes: u64,
}

impl RateSample {
    /// `None` if readers are free now.
    fn of(node: &Node) -> Option<Self> {
        let (rate, flushed) =
            (node.dynamic.borrow().cold_read_rate?, node.telemetry.disk.flushed()?);
        // A slow disk finishes few flushes, and needs the readers out of its way the most.
        let is_busy = flushed.last_at.elapsed() < BUSY_AFTER_FLUSH
            || node.replica.get()?.topics.log.progress().syncing_since.is_some();
        let (at, flushed_bytes) = (Instant::now(), flushed.bytes);
        is_busy.then_some(Self { at, bytes_per_second: rate, flushed_bytes })
    }
}

impl TokenBucket {
    /// Returns how much has been allowed by now.
    fn settle(&mut self, now: RateSample) -> u64 {
        let then = self.latest.replace(now).unwrap_or(now);
        let by_time = (now.bytes_per_second as f64 * (now.at - then.at).as_secs_f64()) as u64;
        let earned = by_time.saturating_add(2 * (now.flushed_bytes - then.flushed_bytes));
        let most = self.taken_bytes + MAX_CREDIT_BYTES;
        self.allowed_bytes = self.allowed_bytes.saturating_add(earned).min(most);
        self.allowed_bytes
    }

    /// Returns what must have been allowed before the taker goes on.
    fn take(&mut self, bytes: u64, now: RateSample) -> u64 {
        self.settle(now);
        self.taken_bytes += bytes;
        self.taken_bytes
    }
}

pub(super) fn is_in_force(node: &Node) -> bool {
    RateSample::of(node).is_some()
}

/// Waits for the turn of a reader that has just had `bytes` read from the device.
pub(super) async fn make_way(node: &Node, bytes: u64) {
    let (Pacer(account), Some(began)) = (&node.pacer, RateSample::of(node)) else { return };
    let needed = account.lock().take(bytes, began);
    let must_wait =
        |now: RateSample| now.at < began.at + MAX_BACKOFF && account.lock().settle(now) < needed;
    while RateSample::of(node).is_some_and(must_wait) {
        tokio::time::sleep(LOOK_INTERVAL).await;
        node.telemetry.metrics.read_pauses.inc_by(LOOK_INTERVAL.as_secs_f64());
    }
    // If it was let off, later readers do not pay for it.
    let mut account = account.lock();
    account.allowed_bytes = account.allowed_bytes.max(needed);
}

/// Runs `work`, and also returns how many bytes it had read from a device, read-ahead included.
pub(super) fn metered<T>(work: impl FnOnce() -> T) -> (T, u64) {
    // The call fails only on a bad argument. Linux counts in blocks of 512 bytes.
    let so_far =
        || getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |it| it.block_reads() as u64 * 512);
    let before = so_far();
    (work(), so_far().saturating_sub(before))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// The terms after so many seconds at 1 MiB each, with so many MiB flushed.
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
        let (mut account, at) = (TokenBucket::default(), clock());
        assert_eq!([2, 1].map(|mib| account.take(mib * MIB, at(0, 0)) / MIB), [2, 3]);
        assert_eq!([0, 2, 3].map(|seconds| account.settle(at(seconds, 0)) / MIB), [0, 2, 3]);
    }

    #[test]
    fn appends_during_a_pause_shorten_it_by_twice_their_size() {
        let (mut account, at) = (TokenBucket::default(), clock());
        let needed = account.take(100 * MIB, at(0, 7));
        assert_eq!(account.settle(at(0, 57)), needed);
    }

    #[test]
    fn a_long_time_without_readers_allows_only_a_short_burst() {
        let (mut account, at) = (TokenBucket::default(), clock());
        account.take(MIB, at(0, 0));
        let needed = account.take(20 * MIB, at(3600, 9000));
        assert_eq!(needed - account.settle(at(3600, 9000)), 4 * MIB);
    }
}
