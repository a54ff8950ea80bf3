//! Keeps readers of old records from taking the disk away from appends.
//!
//! Only bytes that a long scan gets from the device count, and only while the log is being flushed.
//! So look-ups and readers near the end are never slowed, and neither is anyone on a quiet node.
//! What readers may take is `storage.cold_read_rate` plus twice what is being appended, so that one
//! who is far behind gains on any producer.

use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use parking_lot::Mutex;

use crate::telemetry::Flushed;

/// The log counts as busy for this long after each flush.
const BUSY_AFTER_FLUSH: Duration = Duration::from_millis(10);
/// How much of what appends have earned may be kept for later.
const MOST_CREDIT_BYTES: f64 = (16 << 20) as f64;
/// Clients take ten seconds of silence for a dead stream.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Pacer(Mutex<Option<Account>>);

struct Account {
    /// What has been read beyond the allowance.
    debt_bytes: f64,
    settled_at: Instant,
    flushed_bytes: u64,
}

impl Pacer {
    /// How long a reader must wait, that has just had `bytes` read from the device.
    pub(super) fn charge(&self, bytes: u64, rate: u64, flushed: Flushed, now: Instant) -> Duration {
        if bytes == 0 || now > flushed.last_at + BUSY_AFTER_FLUSH {
            return Duration::ZERO;
        }
        let (bytes, rate, mut account) = (bytes as f64, rate as f64, self.0.lock());
        let owed = account.as_ref().map_or(0.0, |then| {
            let appended = flushed.bytes.saturating_sub(then.flushed_bytes) as f64;
            then.debt_bytes - rate * (now - then.settled_at).as_secs_f64() - 2.0 * appended
        });
        let debt_bytes =
            (owed.max(-MOST_CREDIT_BYTES) + bytes).min(rate * LONGEST_PAUSE.as_secs_f64());
        *account = Some(Account { debt_bytes, settled_at: now, flushed_bytes: flushed.bytes });
        Duration::from_secs_f64(debt_bytes.max(0.0) / rate)
    }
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

    /// The pause in milliseconds for each read, at 10 MiB a second.
    fn pauses<const N: usize>(reads: [(u64, u64, u64); N]) -> [u128; N] {
        let (pacer, start) = (Pacer::default(), Instant::now());
        reads.map(|(at_ms, bytes, flushed_bytes)| {
            let now = start + Duration::from_millis(at_ms);
            let flushed = Flushed { bytes: flushed_bytes, last_at: now };
            pacer.charge(bytes, 10 * MIB, flushed, now).as_micros().div_ceil(100) / 10
        })
    }

    #[test]
    fn readers_share_the_rate_and_none_waits_for_long() {
        let reads = [(0, MIB, 0), (0, MIB, 0), (100, MIB, 0), (100, 0, 0)];
        assert_eq!(pauses(reads), [100, 200, 200, 0]);
        assert_eq!(pauses([(0, 50 * MIB, 0), (1000, MIB, 0)]), [1000, 100]);
    }

    #[test]
    fn a_reader_may_always_go_twice_as_fast_as_the_producers() {
        let reads = [(0, MIB, 0), (0, 5 * MIB, 3 * MIB), (0, MIB, 3 * MIB)];
        assert_eq!(pauses(reads), [100, 0, 100]);
    }

    #[test]
    fn nobody_waits_while_the_log_is_quiet() {
        let flushed = Flushed { bytes: 0, last_at: Instant::now() };
        let later = flushed.last_at + 2 * BUSY_AFTER_FLUSH;
        assert_eq!(Pacer::default().charge(50 * MIB, MIB, flushed, later), Duration::ZERO);
    }
}
