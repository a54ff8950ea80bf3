//! Lets a burst of appends in a few at a time, so that the stages overlap.
//!
//! Group commit makes a convoy: appends that share a flush are answered together, and their writers
//! send the next ones together. One thread would then check all of them before Raft saw the first,
//! with the disks and the followers idle, and would be idle itself while those worked.
//!
//! So only a few pass in each turn of the event loop. The rest wait until the thread has done what
//! else it has to, which includes sending those few on. Nobody waits for a timer, a disk or a peer.

use std::sync::Arc;

use tokio::sync::{Notify, Semaphore};

use crate::env::Env;

/// With fewer, the messages and flushes become too small to pay for themselves.
const PLACES: usize = 16;

pub struct BurstLimiter {
    places: Semaphore,
    passed: Notify,
}

impl BurstLimiter {
    /// Also starts the task that gives the places back after each turn.
    pub fn start(env: &Env) -> Arc<Self> {
        let limiter = Arc::new(Self { places: Semaphore::new(PLACES), passed: Notify::new() });
        let own = limiter.clone();
        env.spawn(async move {
            loop {
                own.passed.notified().await;
                tokio::task::yield_now().await;
                own.places.add_permits(PLACES.saturating_sub(own.places.available_permits()));
            }
        });
        limiter
    }

    /// Appends that have to wait get their places in the order in which they came.
    pub async fn pass(&self) {
        // The semaphore is never closed.
        if let Ok(place) = self.places.acquire().await {
            place.forget();
        }
        self.passed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn a_burst_reaches_the_next_stage_in_order_and_in_several_groups() {
        let (limiter, (sender, mut next_stage)) =
            (BurstLimiter::start(&Env::os()), mpsc::channel(100));
        for caller in 0..40 {
            let (limiter, sender) = (limiter.clone(), sender.clone());
            tokio::spawn(async move {
                limiter.pass().await;
                sender.send(caller).await.unwrap();
            });
        }
        let next_stage = tokio::spawn(async move {
            let (mut callers, mut groups) = (Vec::new(), Vec::new());
            while callers.len() < 40 {
                groups.push(next_stage.recv_many(&mut callers, 100).await);
            }
            (callers, groups)
        });
        assert_eq!(next_stage.await.unwrap(), (Vec::from_iter(0..40), vec![16, 16, 8]));
    }
}
