//! Keeps crowds of readers from holding up the calls that arrive behind them.
//!
//! One append can wake thousands of readers. If they all ran before the thread next looked at its
//! sockets, every other client would wait for them. So only a few go ahead between two looks, and
//! long work goes to other threads, no more at once than there are cores.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::Broker;

const QUICK_TURNS_AT_ONCE: usize = 16;
const MAX_DISK_READERS: usize = 8;

pub(super) struct Turns {
    quick: Semaphore,
    cores: Arc<Semaphore>,
    disk: Arc<Semaphore>,
}

/// What a piece of long work mostly waits for.
#[derive(Clone, Copy)]
pub(super) enum Resource {
    Core,
    Disk,
}

impl Turns {
    pub fn new(cores: usize) -> Self {
        Self {
            quick: Semaphore::new(QUICK_TURNS_AT_ONCE),
            cores: Arc::new(Semaphore::new(cores)),
            disk: Arc::new(Semaphore::new(MAX_DISK_READERS)),
        }
    }

    /// Returns when the caller may do a little work on this thread.
    pub async fn quick(&self) {
        let _turn = self.quick.acquire().await;
        // tokio resumes a task that yields only after it has polled the sockets.
        tokio::task::yield_now().await;
    }

    /// The turn lasts until the result is dropped. Turns are given in the order of asking.
    pub async fn long(&self, resource: Resource) -> impl Send + use<> {
        let turns = match resource {
            Resource::Core => &self.cores,
            Resource::Disk => &self.disk,
        };
        turns.clone().acquire_owned().await
    }
}

impl Broker {
    /// Runs long work for a client, such as unpacking or formatting, on another thread.
    pub async fn compute<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let turn = self.turns.long(Resource::Core).await;
        let in_turn = move || {
            let _until_the_work_ends = turn;
            work()
        };
        self.env.blocking(in_turn).await
    }
}
