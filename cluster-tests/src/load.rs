//! The benchmarks' workloads, and the statistics of their results.

use std::cell::RefCell;
use std::convert::Infallible;
use std::fmt::Debug;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use bytes::Bytes;
use raftlog_load::{Noise, closed_loop};

/// What the docs recommend within one data centre.
pub const SHORT_ELECTION_TIMEOUT: &str = "raft.election_timeout=300ms";

const WARM_UP: Duration = Duration::from_secs(1);

static NOISE: LazyLock<Noise> = LazyLock::new(|| Noise::new(64 << 20));

#[derive(Clone, Copy)]
pub struct Load {
    /// Each writer has one batch in flight.
    pub writers: usize,
    pub batch: usize,
    pub size: usize,
}

pub const LONE: Load = Load { writers: 1, batch: 1, size: 1024 };
pub const MANY: Load = Load { writers: 64, batch: 1, size: 1024 };
pub const BULK: Load = Load { writers: 32, batch: 100, size: 1024 };
pub const SMALL: Load = Load { writers: 32, batch: 100, size: 128 };

pub fn percentile_ms(times: &mut [Duration], share: f64) -> f64 {
    times.sort_unstable();
    times[((times.len() as f64 * share).ceil() as usize).max(1) - 1].as_secs_f64() * 1e3
}

impl Load {
    pub fn values(&self) -> Vec<Bytes> {
        (0..self.batch).map(|_| NOISE.value(self.size)).collect()
    }

    /// Returns the time of each batch that was answered within `length`, after a warm-up.
    pub async fn run<T, E: Debug>(
        &self,
        length: Duration,
        append: impl AsyncFn(Vec<Bytes>) -> Result<T, E>,
    ) -> Vec<Duration> {
        LazyLock::force(&NOISE);
        let start = Instant::now() + WARM_UP;
        let timed = start..start + length;
        let times = RefCell::new(Vec::new());
        let next_batch = || (Instant::now() < timed.end).then(|| self.values());
        let on_answer =
            |_, took| times.borrow_mut().extend(timed.contains(&Instant::now()).then_some(took));
        // The first error ends the whole benchmark.
        let append = async |_: &usize, values| Ok::<T, Infallible>(append(values).await.unwrap());
        closed_loop::run(0..self.writers, next_batch, append, on_answer).await;
        times.into_inner()
    }

    /// Records a second.
    pub fn rate(&self, times: &[Duration], length: Duration) -> f64 {
        (times.len() * self.batch) as f64 / length.as_secs_f64()
    }
}

/// The middle value, or the upper of the two in the middle.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
