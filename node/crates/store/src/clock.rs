//! This node's reading of the retention clock, between the entries that set it.
//!
//! Each such entry starts the count of elapsed time afresh, so a new leader counts no second twice
//! and no lease runs short. Only the entry's author goes on counting, since it took the stamp from
//! this very count. Otherwise the clock would lose the time of each commit, and under load stand still.

use raftlog_runtime::env::Instant;

/// Who proposed an entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Author {
    /// This process.
    Local,
    Other,
}

pub(crate) struct LocalClock {
    set_ms: u64,
    set_at: Instant,
}

impl LocalClock {
    pub fn at(clock_ms: u64) -> Self {
        Self { set_ms: clock_ms, set_at: Instant::now() }
    }

    pub fn now_ms(&self) -> u64 {
        self.set_ms + self.set_at.elapsed().as_millis() as u64
    }

    /// An entry has left the state's clock at `clock_ms`.
    pub fn follow(&mut self, clock_ms: u64, author: Author) {
        if author == Author::Other || clock_ms > self.now_ms() {
            *self = Self::at(clock_ms);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_the_author_of_a_stamp_counts_the_time_that_its_commit_took() {
        let mut leader = LocalClock::at(1000);
        let mut follower = LocalClock::at(90_000);
        let stamp = leader.now_ms();
        advance(Duration::from_millis(40)).await;
        leader.follow(stamp, Author::Local);
        follower.follow(stamp, Author::Other);
        assert_eq!((leader.now_ms(), follower.now_ms()), (1040, 1000));
    }
}
