//! Tells a transfer that is under way from a connection that carries only pings.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

/// The slowest supported link carries this much several times a second, and pings in minutes.
const STEP_BYTES: usize = 8 << 10;
/// Allows for a lost packet on a link with long queues.
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

/// The bytes that go one way on a connection.
#[derive(Debug, Default)]
pub struct Traffic(Mutex<Steps>);

#[derive(Debug, Default)]
struct Steps {
    /// When the latest [`STEP_BYTES`] were complete.
    latest_at: Option<Instant>,
    bytes_since: usize,
    total_bytes: u64,
    counted_at: Option<Instant>,
}

impl Traffic {
    pub fn count(&self, bytes: usize) {
        let mut steps = self.0.lock();
        steps.bytes_since += bytes;
        steps.total_bytes += bytes as u64;
        steps.counted_at = Some(Instant::now());
        if steps.bytes_since >= STEP_BYTES {
            steps.latest_at = steps.counted_at;
            steps.bytes_since = 0;
        }
    }

    /// All that has moved, pings and their answers included.
    pub fn total_bytes(&self) -> u64 {
        self.0.lock().total_bytes
    }

    /// When anything last moved, even a ping.
    pub fn counted_at(&self) -> Option<Instant> {
        self.0.lock().counted_at
    }

    /// When a transfer was last seen to make progress.
    pub fn progressed_at(&self) -> Option<Instant> {
        self.0.lock().latest_at
    }

    pub fn is_flowing(&self) -> bool {
        self.progressed_at().is_some_and(|at| at.elapsed() < LONGEST_PAUSE)
    }

    /// Waits for `limit`, and after that for as long as bytes keep moving.
    pub async fn timeout_unless_flowing<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let began = Instant::now();
        let mut work = std::pin::pin!(work);
        match timeout_at(began + limit, &mut work).await {
            Ok(done) => Some(done),
            Err(_) => self.wait_while_flowing(began, work).await,
        }
    }

    /// For an answer that was asked for at `asked_at` and is late. Waits for as long as bytes keep
    /// arriving, since they may be that answer, or be queued ahead of it.
    pub async fn wait_while_flowing<T>(
        &self,
        asked_at: Instant,
        answer: impl Future<Output = T>,
    ) -> Option<T> {
        let mut answer = std::pin::pin!(answer);
        let mut seen = asked_at;
        loop {
            seen = self.progressed_at().filter(|&at| at > seen)?;
            if let Ok(answer) = timeout_at(seen + LONGEST_PAUSE, &mut answer).await {
                return Some(answer);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Whether an answer is waited for that takes a minute, at so many bytes a second.
    async fn is_awaited_at(bytes_per_second: usize) -> bool {
        let traffic = Traffic::default();
        let asked_at = Instant::now();
        sleep(SECOND).await;
        traffic.count(STEP_BYTES);
        let answer = async {
            for _ in 0..60 {
                sleep(SECOND).await;
                traffic.count(bytes_per_second);
            }
        };
        traffic.wait_while_flowing(asked_at, answer).await.is_some()
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_transfer_keeps_a_late_answer_awaited() {
        assert!(is_awaited_at(50_000).await);
        assert!(!is_awaited_at(17).await);
    }
}
