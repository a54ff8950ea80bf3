//! How fast readers of old records may go before they slow the flushes down.
//!
//! No device says how much room it has to spare, so this finds out as a congestion control does.
//! The rate grows while readers are waiting for it and flushes keep the pace that they had at the
//! lowest rate. The rate is halved as soon as they do not.

use std::time::Duration;

use raftlog_runtime::env::Instant;

/// In bytes a second.
const MIN_RATE: u64 = 16 << 20;
const MAX_RATE: u64 = 16 << 30;
const GROWTH: f64 = 1.25;
/// Flushes may take this many times their usual time.
const TOLERANCE: f64 = 1.25;
/// The rate changes once in each window, by the mean time of its flushes.
const WINDOW: Duration = Duration::from_millis(100);
/// A window that ends later than this says nothing of the present.
const STALE_AFTER: Duration = Duration::from_secs(1);
/// How much the newest window counts in the usual time.
const WEIGHT: f64 = 0.25;

pub(crate) struct Headroom {
    bytes_per_second: u64,
    /// The mean time of a flush at the lowest rate.
    usual: Option<Duration>,
    window: Option<Window>,
}

struct Window {
    began: Instant,
    flushes: u32,
    took: Duration,
    have_readers_waited: bool,
}

impl Default for Headroom {
    fn default() -> Self {
        Self { bytes_per_second: MIN_RATE, usual: None, window: None }
    }
}

impl Headroom {
    pub(crate) fn bytes_per_second(&self, now: Instant) -> u64 {
        let is_fresh = self.window.as_ref().is_some_and(|window| now < window.began + STALE_AFTER);
        if is_fresh { self.bytes_per_second } else { MIN_RATE }
    }

    pub(crate) fn note_waiting_reader(&mut self) {
        if let Some(window) = &mut self.window {
            window.have_readers_waited = true;
        }
    }

    pub(crate) fn add_flush(&mut self, now: Instant, took: Duration) {
        self.bytes_per_second = self.bytes_per_second(now);
        if let Some(ended) = self.window.take_if(|window| now >= window.began + WINDOW) {
            self.adjust(&ended);
        }
        let new =
            Window { began: now, flushes: 0, took: Duration::ZERO, have_readers_waited: false };
        let window = self.window.get_or_insert(new);
        window.flushes += 1;
        window.took += took;
    }

    fn adjust(&mut self, window: &Window) {
        let mean = window.took / window.flushes;
        let usual = self.usual.unwrap_or(mean);
        // Readers make no flush faster, so a lower time is news at any rate.
        if self.bytes_per_second == MIN_RATE || mean < usual {
            self.usual = Some(usual.mul_f64(1.0 - WEIGHT) + mean.mul_f64(WEIGHT));
        }
        self.bytes_per_second = if window.have_readers_waited && mean <= usual.mul_f64(TOLERANCE) {
            MAX_RATE.min((self.bytes_per_second as f64 * GROWTH) as u64)
        } else {
            MIN_RATE.max(self.bytes_per_second / 2)
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(PartialEq)]
    enum Readers {
        Waiting,
        Content,
    }

    struct Minute {
        headroom: Headroom,
        now: Instant,
        /// In MiB a second.
        rates: Vec<u64>,
    }

    /// Runs for a minute, on a disk whose flushes slow down past `room` MiB a second.
    fn run(room: u64, readers: Readers) -> Minute {
        let mut headroom = Headroom::default();
        let mut now = Instant::now();
        let mut rates = Vec::new();
        for _ in 0..6000 {
            now += Duration::from_millis(10);
            let rate = headroom.bytes_per_second(now) >> 20;
            headroom.add_flush(now, Duration::from_millis(if rate > room { 5 } else { 1 }));
            if readers == Readers::Waiting {
                headroom.note_waiting_reader();
            }
            rates.push(rate);
        }
        Minute { headroom, now, rates }
    }

    #[test]
    fn the_rate_settles_around_what_the_disk_has_to_spare() {
        let rates = run(400, Readers::Waiting).rates;
        assert!(rates[200..].iter().all(|rate| (100..=625).contains(rate)), "{rates:?}");
    }

    #[test]
    fn the_rate_stays_low_on_a_disk_with_no_room() {
        assert_eq!(run(16, Readers::Waiting).rates.into_iter().max(), Some(20));
    }

    #[test]
    fn the_rate_stays_low_while_nobody_waits() {
        assert_eq!(run(400, Readers::Content).rates.into_iter().max(), Some(16));
    }

    #[test]
    fn the_rate_has_a_ceiling() {
        let Minute { headroom, now, .. } = run(u64::MAX, Readers::Waiting);
        assert_eq!(headroom.bytes_per_second(now), MAX_RATE);
    }

    #[test]
    fn flushes_that_become_faster_set_the_usual_time() {
        let Minute { mut headroom, mut now, .. } = run(u64::MAX, Readers::Waiting);
        for took_us in [[100; 30], [500; 30]].concat() {
            now += WINDOW;
            headroom.add_flush(now, Duration::from_micros(took_us));
            headroom.note_waiting_reader();
            if headroom.bytes_per_second(now) == MIN_RATE {
                return;
            }
        }
        panic!("flushes took five times as long, and the rate stayed up");
    }

    #[test]
    fn a_flush_that_does_not_end_brings_the_lowest_rate_back() {
        let Minute { headroom, now, .. } = run(400, Readers::Waiting);
        assert!(headroom.bytes_per_second(now) > MIN_RATE);
        assert_eq!(headroom.bytes_per_second(now + STALE_AFTER), MIN_RATE);
    }
}
