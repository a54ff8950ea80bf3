//! When the clients of a run take their next step.

use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use tokio::sync::watch;
use tokio::time::timeout;

pub struct Pace {
    slowness: u32,
    is_stopping: watch::Sender<bool>,
    is_paused: watch::Sender<bool>,
}

impl Pace {
    pub(super) fn new(slowness: u32) -> Self {
        Self {
            slowness,
            is_stopping: watch::Sender::new(false),
            is_paused: watch::Sender::new(false),
        }
    }

    /// Waits a little, and through any pause. Returns whether there is to be a next step.
    pub async fn goes_on(&self, rng: &mut StdRng, most_ms: u64) -> bool {
        let time = Duration::from_micros(rng.random_range(0..most_ms * 1000));
        // A slow client's waits can add up to more than it is given to finish.
        _ = timeout(
            time * self.slowness,
            self.is_stopping.subscribe().wait_for(|is_stopping| *is_stopping),
        )
        .await;
        self.is_paused.subscribe().wait_for(|is_paused| !is_paused).await.unwrap();
        !*self.is_stopping.borrow()
    }

    /// Some faults bite only on a quiet cluster.
    pub fn set_paused(&self, is_paused: bool) {
        self.is_paused.send_replace(is_paused);
    }

    pub fn stop(&self) {
        self.is_stopping.send_replace(true);
    }
}
