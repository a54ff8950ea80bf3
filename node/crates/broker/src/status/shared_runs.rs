//! Lets any number of callers have a costly report for the price of one.
//!
//! A *run* makes the report once. As with a group commit, a caller joins the next run that has not
//! begun, so its answer is never older than its question. Runs take turns, and each sets the pause
//! before the next, which bounds what all callers together can cost.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use raftlog_runtime::env::{Env, Instant};
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};
use tokio::time::sleep_until;

/// A run's result is `None` if the node has stopped.
type Run<T> = Shared<BoxFuture<'static, Option<T>>>;

/// Callers with the same key `K` share a result `T`.
pub(super) struct SharedRuns<K, T> {
    not_begun: Arc<Mutex<BTreeMap<K, Run<T>>>>,
    /// The earliest start of the next run, unless it may start at once.
    next_start: Arc<AsyncMutex<Option<Instant>>>,
}

/// One run's turn. No other run begins until the turn has ended.
pub(super) struct Turn {
    next_start: OwnedMutexGuard<Option<Instant>>,
    began: Instant,
}

impl Turn {
    pub(super) fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub(super) fn end_with_pause(mut self, pause: Duration) {
        *self.next_start = Some(Instant::now() + pause);
    }
}

impl<K, T> Default for SharedRuns<K, T> {
    fn default() -> Self {
        Self { not_begun: Arc::default(), next_start: Arc::default() }
    }
}

impl<K: Ord + Copy + Send + 'static, T: Clone + Send + Sync + 'static> SharedRuns<K, T> {
    /// `work` is used only if no run is waiting. A run goes on even if all its callers give up.
    pub(super) async fn join<F: Future<Output = T> + Send>(
        &self,
        env: &Env,
        key: K,
        work: impl FnOnce(Turn) -> F + Send + 'static,
    ) -> T {
        let not_begun = self.not_begun.clone();
        let next_start = self.next_start.clone();
        let in_turn = async move {
            let next_start = next_start.lock_owned().await;
            if let Some(start) = next_start.filter(|&start| start > Instant::now()) {
                sleep_until(start).await;
            }
            not_begun.lock().remove(&key);
            work(Turn { next_start, began: Instant::now() }).await
        };
        let start = || env.spawn(in_turn).map(|joined| joined.ok().flatten()).boxed().shared();
        let run = self.not_begun.lock().entry(key).or_insert_with(start).clone();
        match run.await {
            Some(result) => result,
            // The caller's task is about to be dropped too.
            None => std::future::pending().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn callers_share_the_first_run_that_begins_after_they_ask() {
        let runs = SharedRuns::<(), u64>::default();
        let env = Env::os();
        let start = Instant::now();
        // A run takes 4 s, pauses for as long, and returns the second in which it began.
        let ask_at = async |second| {
            sleep(Duration::from_secs(second)).await;
            let work = move |turn: Turn| async move {
                let began = start.elapsed().as_secs();
                sleep(Duration::from_secs(4)).await;
                let cost = turn.elapsed();
                turn.end_with_pause(cost);
                began
            };
            runs.join(&env, (), work).await
        };
        assert_eq!(join_all([0, 1, 2, 7, 9, 30].map(ask_at)).await, [0, 8, 8, 8, 16, 30]);
    }
}
