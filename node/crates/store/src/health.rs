//! How this node's disk is doing: how fast it writes and flushes, and whether it has room.
//!
//! Decisions rest on this: appends are refused on a full disk, readers are throttled beside a busy
//! one, and a leader hands over from a stuck one. Followers report it with every heartbeat.
//!
//! A disk is *short* once the data has taken three quarters of the room that it can have. The cleaner then works
//! harder, and the verdict says so. After that the disk runs out in two steps. Below `storage.min_free` it is *full*, and takes no more records,
//! while consumers still commit. Below the *reserve*, which is about half of that, it takes only
//! the entries that free space. The reserve is what the cleaner and a new snapshot need.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use raftlog_core::{FlushReport, Progress};
use raftlog_proto::v1::Disk;
use raftlog_runtime::env::Instant;

use crate::headroom::Headroom;

/// An average forgets at this pace. It is weighted by time and not by count, so
/// one slow flush after a pause shows at once, and a short hiccup under load does not.
const MEMORY: Duration = Duration::from_millis(300);
const STALE_AFTER: Duration = Duration::from_secs(10);

/// When the last operation ended, and the average time as of then.
#[derive(Default)]
struct Average(Mutex<Option<(Instant, Duration)>>);

impl Average {
    fn add(&self, now: Instant, took: Duration) {
        let mut last = self.0.lock();
        let average = last.map_or(took, |(then, average)| {
            let kept = (-now.duration_since(then).div_duration_f64(MEMORY)).exp();
            average.mul_f64(kept) + took.mul_f64(1.0 - kept)
        });
        *last = Some((now, average));
    }

    /// How long ago the last operation ended, and the average. `None` if it ended long ago.
    fn recent(&self) -> Option<(Duration, Duration)> {
        let (then, average) = (*self.0.lock())?;
        Some((then.elapsed(), average)).filter(|(ago, _)| *ago < STALE_AFTER)
    }
}

pub struct DiskHealth {
    /// `storage.min_free`.
    min_free_bytes: u64,
    /// What the latest checkpoint takes. `None` until the state has been loaded.
    state_bytes: Mutex<Option<u64>>,
    writes: Average,
    flushes: Average,
    flushed_bytes: AtomicU64,
    log_bytes: AtomicU64,
    archive_bytes: AtomicU64,
    segment_bytes: AtomicU64,
    headroom: Mutex<Headroom>,
    /// `None` on a disk that has no size.
    free_bytes: Mutex<Option<u64>>,
}

impl DiskHealth {
    pub fn new(min_free_bytes: u64) -> Self {
        Self {
            min_free_bytes,
            state_bytes: Mutex::new(None),
            writes: Average::default(),
            flushes: Average::default(),
            flushed_bytes: AtomicU64::new(0),
            log_bytes: AtomicU64::new(0),
            archive_bytes: AtomicU64::new(0),
            segment_bytes: AtomicU64::new(0),
            headroom: Mutex::default(),
            free_bytes: Mutex::new(None),
        }
    }

    pub(crate) fn add_write(&self, took: Duration) {
        self.writes.add(Instant::now(), took);
    }

    pub(crate) fn add_flush(&self, report: &FlushReport) {
        let now = Instant::now();
        self.flushes.add(now, report.took);
        self.headroom.lock().add_flush(now, report.took);
        self.flushed_bytes.fetch_add(report.bytes, Ordering::Relaxed);
    }

    pub(crate) fn set_free_bytes(&self, free_bytes: Option<u64>) {
        let before = std::mem::replace(&mut *self.free_bytes.lock(), free_bytes);
        match (self.is_low(before), self.is_low(free_bytes)) {
            (false, true) => tracing::error!(free_bytes, "less is free than storage.min_free"),
            (true, false) => tracing::info!(free_bytes, "there is enough free space again"),
            _ => {}
        }
    }

    fn is_low(&self, free_bytes: Option<u64>) -> bool {
        let above_reserve = self.reserve_bytes() + self.min_free_bytes / 4;
        free_bytes.is_some_and(|free| free < self.min_free_bytes.max(above_reserve))
    }

    pub(crate) fn set_log_bytes(&self, bytes: u64, segment_bytes: u64) {
        self.log_bytes.store(bytes, Ordering::Relaxed);
        self.segment_bytes.store(segment_bytes, Ordering::Relaxed);
    }

    pub fn set_archive_bytes(&self, bytes: u64) {
        self.archive_bytes.store(bytes, Ordering::Relaxed);
    }

    pub fn min_free_bytes(&self) -> u64 {
        self.min_free_bytes
    }

    /// However little data there is, a disk that others have filled is short too.
    fn is_short(&self, free_bytes: u64) -> bool {
        let data_bytes =
            self.log_bytes.load(Ordering::Relaxed) + self.archive_bytes.load(Ordering::Relaxed);
        let least_room =
            self.min_free_bytes.saturating_add(self.segment_bytes.load(Ordering::Relaxed));
        free_bytes.saturating_sub(self.min_free_bytes) < least_room.max(data_bytes / 3)
    }

    pub(crate) fn set_state_bytes(&self, bytes: u64) {
        *self.state_bytes.lock() = Some(bytes);
    }

    /// What the log must leave free, because no segment can be deleted before a new snapshot is
    /// written. The state counts twice, since it may have grown since its checkpoint.
    pub fn snapshot_room_bytes(&self) -> u64 {
        self.state_bytes.lock().map_or(self.min_free_bytes / 4, |bytes| 2 * bytes)
    }

    fn reserve_bytes(&self) -> u64 {
        self.min_free_bytes / 2 + self.snapshot_room_bytes()
    }

    pub fn is_in_reserve(&self, free_bytes: Option<u64>) -> bool {
        free_bytes.is_some_and(|free| free < self.reserve_bytes())
    }

    /// What will be free once the log has written its queue. `None` on a disk that has no size.
    pub fn free_bytes_after(&self, progress: &Progress) -> Option<u64> {
        self.free_bytes.lock().map(|free| free.saturating_sub(progress.queued_bytes as u64))
    }

    /// Since the process started.
    pub fn flushed_bytes(&self) -> u64 {
        self.flushed_bytes.load(Ordering::Relaxed)
    }

    /// How many bytes a second readers can take from the device without slowing the flushes.
    pub fn spare_rate(&self) -> u64 {
        self.headroom.lock().bytes_per_second(Instant::now())
    }

    /// A reader would go faster than [`Self::spare_rate`].
    pub fn note_waiting_reader(&self) {
        self.headroom.lock().note_waiting_reader();
    }

    pub fn has_written_within(&self, span: Duration) -> bool {
        self.writes.recent().is_some_and(|(ago, _)| ago < span)
    }

    pub fn has_flushed_within(&self, span: Duration) -> bool {
        self.flushes.recent().is_some_and(|(ago, _)| ago < span)
    }

    /// True if the log has no room for its next segment, or too little is free.
    pub fn is_full(&self, progress: &Progress) -> bool {
        progress.disk_full || self.is_low(self.free_bytes_after(progress))
    }

    pub(crate) fn describe(&self, progress: &Progress) -> Disk {
        let micros = |time: Duration| time.as_micros() as u64;
        let running_us =
            |since: Option<_>| since.map_or(0, |since| micros(Instant::from_std(since).elapsed()));
        let (flushed_ago, flush_time) = self.flushes.recent().unzip();
        let free_bytes = *self.free_bytes.lock();
        Disk {
            flush_us: flush_time.map(micros),
            flushed_ago_us: flushed_ago.map(micros),
            write_us: self.writes.recent().map(|(_, average)| micros(average)),
            writing_us: running_us(progress.writing_since),
            flushing_us: running_us(progress.syncing_since),
            dirty_bytes: progress.dirty_bytes,
            free_bytes,
            is_full: self.is_full(progress),
            is_short: free_bytes.is_some_and(|free| self.is_short(free)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds flushes, each given by when it ended and what it took, and returns the average in ms.
    fn average_ms(flushes: impl Iterator<Item = (u64, u64)>) -> u128 {
        let average = Average::default();
        let start = Instant::now();
        for (ended_ms, took_ms) in flushes {
            average.add(start + Duration::from_millis(ended_ms), Duration::from_millis(took_ms));
        }
        let (_, time) = average.0.lock().unwrap();
        time.as_millis()
    }

    /// A hundred flushes of 1 ms each, and then one of 60 ms.
    fn load_with_a_hiccup() -> impl Iterator<Item = (u64, u64)> {
        (1..=100).map(|ended_ms| (ended_ms, 1)).chain([(160, 60)])
    }

    #[test]
    fn a_hiccup_under_load_hardly_shows() {
        assert_eq!(average_ms(load_with_a_hiccup()), 11);
    }

    #[test]
    fn a_slow_flush_after_a_pause_shows_at_once() {
        let average_ms = average_ms(load_with_a_hiccup().chain([(5000, 310)]));
        assert!((309..=310).contains(&average_ms));
    }
}
