//! How this node's disk is doing. Followers tell the leader with every heartbeat.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use raftlog_core::Progress;
use raftlog_proto::v1::Disk;

/// The average of flush times forgets at this pace. It is weighted by time and not by count, so
/// one slow flush after a pause shows at once, and a short hiccup under load does not.
const MEMORY: Duration = Duration::from_millis(300);
const STALE_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct DiskWatch {
    /// When the last flush ended, and the average as of then.
    flushes: Mutex<Option<(Instant, Duration)>>,
    free_bytes: Mutex<Option<u64>>,
}

impl DiskWatch {
    pub(super) fn flushed(&self, now: Instant, took: Duration) {
        let mut flushes = self.flushes.lock();
        let average = flushes.map_or(took, |(then, average)| {
            let kept = (-now.duration_since(then).div_duration_f64(MEMORY)).exp();
            average.mul_f64(kept) + took.mul_f64(1.0 - kept)
        });
        *flushes = Some((now, average));
    }

    pub(super) fn set_free_bytes(&self, free_bytes: Option<u64>) {
        *self.free_bytes.lock() = free_bytes;
    }

    pub fn describe(&self, progress: &Progress) -> Disk {
        let age_us = |since: Option<Instant>| since.map_or(0, |it| it.elapsed().as_micros() as u64);
        let recent = self.flushes.lock().filter(|(then, _)| then.elapsed() < STALE_AFTER);
        Disk {
            flush_us: recent.map(|(_, average)| average.as_micros() as u64),
            writing_us: age_us(progress.writing_since),
            flushing_us: age_us(progress.syncing_since),
            dirty_bytes: progress.dirty_bytes,
            free_bytes: *self.free_bytes.lock(),
        }
    }
}

/// How long a flush takes there. One that is under way and has already taken longer counts.
pub fn flush_micros(disk: &Disk) -> Option<u64> {
    disk.flush_us.max(Some(disk.flushing_us).filter(|&so_far| so_far > 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_flush_after_a_pause_shows_and_a_hiccup_under_load_does_not() {
        let (watch, start, ms) = (DiskWatch::default(), Instant::now(), Duration::from_millis);
        let average_ms = || watch.flushes.lock().unwrap().1.as_millis();
        (1..=100).for_each(|at| watch.flushed(start + ms(at), ms(1)));
        watch.flushed(start + ms(160), ms(60));
        assert_eq!(average_ms(), 11);
        watch.flushed(start + ms(5000), ms(310));
        assert!((309..=310).contains(&average_ms()));
    }
}
