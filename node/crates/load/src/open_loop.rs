//! Open-loop load: records are due at a fixed rate, whether or not earlier ones have been answered.
//!
//! Each record is timed from when it was due. A stall therefore counts against every record that it
//! holds up, and not only against those that were in flight.

use std::io;
use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::mpsc;

const MAX_UNANSWERED: usize = 1 << 16;
/// At higher rates, one tick sends several records.
const SHORTEST_TICK: Duration = Duration::from_micros(100);
/// A system that answers less than this share of the offered rate has not kept up.
const KEPT_UP_SHARE: f64 = 0.9;
const MAX_LATENCY_US: u64 = 3_600_000_000;
const SIGNIFICANT_DIGITS: u8 = 3;

/// The latency at one rate. Rates are records a second.
#[derive(Clone, Copy, serde::Serialize)]
pub struct Point {
    pub offered_per_s: u32,
    pub records_per_s: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub p999_ms: f64,
}

impl Point {
    /// If the system has not kept up, the latency is that of a growing backlog, and depends on the
    /// length of the run.
    pub fn has_kept_up(&self) -> bool {
        self.records_per_s >= KEPT_UP_SHARE * f64::from(self.offered_per_s)
    }
}

/// Offers records at a fixed rate for `length`. `send` queues one record, and returns a future of
/// its answer. Answers must come in order.
pub async fn offer<Answer: Future<Output = Result<()>>>(
    per_second: u32,
    length: Duration,
    send: impl AsyncFn() -> Result<Answer>,
) -> Result<Point> {
    // One record first, so that opening the connection is not timed.
    send().await?.await?;
    let (sent, mut unanswered) = mpsc::channel(MAX_UNANSWERED);
    let interval = Duration::from_secs(1) / per_second;
    let began = Instant::now();
    let mut ticker = Ticker::every(interval.max(SHORTEST_TICK))?;
    let sending = async move {
        let mut due = began;
        while due < began + length && began.elapsed() < length {
            while Instant::now() < due {
                ticker.tick().await?;
            }
            if sent.send((due, send().await?)).await.is_err() {
                break;
            }
            due += interval;
        }
        anyhow::Ok(())
    };
    let timing = async {
        let mut latencies_us = Histogram::<u64>::new_with_max(MAX_LATENCY_US, SIGNIFICANT_DIGITS)?;
        while let Some((due, answer)) = unanswered.recv().await {
            answer.await?;
            latencies_us.saturating_record(due.elapsed().as_micros() as u64);
        }
        anyhow::Ok(latencies_us)
    };
    let ((), latencies_us) = tokio::try_join!(sending, timing)?;
    let ms_at = |quantile| latencies_us.value_at_quantile(quantile) as f64 / 1e3;
    let seconds = began.elapsed().max(length).as_secs_f64();
    Ok(Point {
        offered_per_s: per_second,
        records_per_s: (latencies_us.len() as f64 / seconds).round(),
        p50_ms: ms_at(0.5),
        p99_ms: ms_at(0.99),
        p999_ms: ms_at(0.999),
    })
}

/// A timer of the kernel's. tokio's own timers round up to a millisecond, which is longer than an
/// append.
struct Ticker(pipe::Receiver);

impl Ticker {
    fn every(period: Duration) -> Result<Self> {
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        let times = Itimerspec { it_interval: period.try_into()?, it_value: period.try_into()? };
        rustix::time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &times)?;
        Ok(Self(pipe::Receiver::from_owned_fd_unchecked(timer)?))
    }

    async fn tick(&mut self) -> io::Result<()> {
        self.0.read_u64().await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn a_stall_counts_against_the_records_that_could_not_be_sent_during_it() {
        let calls = Cell::new(0);
        let send = async || {
            if calls.replace(calls.get() + 1) == 1 {
                tokio::time::sleep(Duration::from_millis(900)).await;
            }
            Ok(std::future::ready(Ok(())))
        };
        // Nine in ten are due during the stall, and more than half at least 300 ms before its end.
        let point = offer(100, Duration::from_secs(1), send).await.unwrap();
        assert!(point.p50_ms >= 300.0, "{}", point.p50_ms);
    }
}
