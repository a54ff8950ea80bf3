//! When the clients of a run take their next step.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use tokio::sync::watch;

pub struct Pace {
    slowness: u32,
    is_stopping: AtomicBool,
    is_paused: watch::Sender<bool>,
}

impl Pace {
    pub(super) fn new(slowness: u32) -> Self {
        Self { slowness, is_stopping: AtomicBool::new(false), is_paused: watch::Sender::new(false) }
    }

    /// Waits a little, and through any pause. Returns whether there is to be a next step.
    pub async fn goes_on(&self, rng: &mut StdRng, most_ms: u64) -> bool {
        let time = Duration::from_micros(rng.random_range(0..most_ms * 1000));
        tokio::time::sleep(time * self.slowness).await;
        self.is_paused.subscribe().wait_for(|is_paused| !is_paused).await.unwrap();
        !self.is_stopping.load(Ordering::Relaxed)
    }

    /// Some faults bite only on a quiet cluster.
    pub fn set_paused(&self, is_paused: bool) {
        self.is_paused.send_replace(is_paused);
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
    }
}
