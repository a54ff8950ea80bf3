//! How this node's disk is doing. Followers tell the leader with every heartbeat.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use raftlog_core::{FlushReport, Progress};
use raftlog_proto::v1::Disk;

/// An average forgets at this pace. It is weighted by time and not by count, so
/// one slow flush after a pause shows at once, and a short hiccup under load does not.
const MEMORY: Duration = Duration::from_millis(300);
const STALE_AFTER: Duration = Duration::from_secs(10);

/// When the last operation ended, and the average time as of then.
#[derive(Default)]
pub(super) struct Average(Mutex<Option<(Instant, Duration)>>);

impl Average {
    pub(super) fn add(&self, now: Instant, took: Duration) {
        let mut last = self.0.lock();
        let average = last.map_or(took, |(then, average)| {
            let kept = (-now.duration_since(then).div_duration_f64(MEMORY)).exp();
            average.mul_f64(kept) + took.mul_f64(1.0 - kept)
        });
        *last = Some((now, average));
    }

    /// In microseconds: how long ago, and the average.
    fn recent(&self) -> Option<(u64, u64)> {
        let (then, average) = self.0.lock().filter(|(then, _)| then.elapsed() < STALE_AFTER)?;
        Some((then.elapsed().as_micros() as u64, average.as_micros() as u64))
    }
}

/// What the flusher has done so far.
#[derive(Clone, Copy)]
pub struct Flushed {
    pub bytes: u64,
    pub last_at: Instant,
}

#[derive(Default)]
pub struct DiskWatch {
    pub(super) writes: Average,
    flushes: Average,
    flushed: Mutex<Option<Flushed>>,
    /// What is free, and whether that is too little.
    space: Mutex<(Option<u64>, bool)>,
}

impl DiskWatch {
    pub(super) fn add_flush(&self, now: Instant, report: &FlushReport) {
        self.flushes.add(now, report.took);
        let mut flushed = self.flushed.lock();
        let bytes = flushed.map_or(0, |before| before.bytes) + report.bytes;
        *flushed = Some(Flushed { bytes, last_at: now });
    }

    /// `None` before the first flush.
    pub fn flushed(&self) -> Option<Flushed> {
        *self.flushed.lock()
    }

    pub(super) fn set_free_bytes(&self, free_bytes: Option<u64>, min_free_bytes: u64) {
        let is_low = free_bytes.is_some_and(|free| free < min_free_bytes);
        match (std::mem::replace(&mut *self.space.lock(), (free_bytes, is_low)).1, is_low) {
            (false, true) => tracing::error!(free_bytes, "less is free than storage.min_free"),
            (true, false) => tracing::info!(free_bytes, "there is enough free space again"),
            _ => {}
        }
    }

    pub fn is_full(&self, progress: &Progress) -> bool {
        progress.disk_full || self.space.lock().1
    }

    pub fn describe(&self, progress: &Progress) -> Disk {
        let age_us = |since: Option<Instant>| since.map_or(0, |it| it.elapsed().as_micros() as u64);
        let (flushed_ago_us, flush_us) = self.flushes.recent().unzip();
        let free_bytes = self.space.lock().0;
        Disk {
            flush_us,
            flushed_ago_us,
            write_us: self.writes.recent().map(|(_, average)| average),
            writing_us: age_us(progress.writing_since),
            flushing_us: age_us(progress.syncing_since),
            dirty_bytes: progress.dirty_bytes,
            free_bytes,
            is_full: self.is_full(progress),
        }
    }
}

/// How long a flush takes there. One that is under way and has already taken longer counts.
pub fn flush_micros(disk: &Disk) -> Option<u64> {
    disk.flush_us.max(Some(disk.flushing_us).filter(|&so_far| so_far > 0))
}

/// The same for a write to the page cache.
pub fn write_micros(disk: &Disk) -> u64 {
    disk.write_us.unwrap_or(0).max(disk.writing_us)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_flush_after_a_pause_shows_and_a_hiccup_under_load_does_not() {
        let (watch, start, ms) = (Average::default(), Instant::now(), Duration::from_millis);
        let average_ms = || watch.0.lock().unwrap().1.as_millis();
        (1..=100).for_each(|at| watch.add(start + ms(at), ms(1)));
        watch.add(start + ms(160), ms(60));
        assert_eq!(average_ms(), 11);
        watch.add(start + ms(5000), ms(310));
        assert!((309..=310).contains(&average_ms()));
    }
}
