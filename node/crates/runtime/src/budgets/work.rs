//! Keeps crowds of readers from holding up the calls that arrive behind them.
//!
//! One append can wake thousands of readers. If they all ran before the thread next polled its sockets,
//! every other client would wait for them. So only a few readers go ahead between two polls, and long work
//! goes to other threads, where it needs one of a few slots.
//!
//! Listings, as for `raftlog topics` or the console, have slots of their own, and so do counts of records. So
//! however many people browse the cluster, no append, reader or worker waits behind them.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::env::Env;

const MAX_PACED_AT_ONCE: usize = 16;
const MAX_DISK_READERS: usize = 8;
const MAX_BUCKET_READERS: usize = 16;

pub struct WorkLimiter {
    paced: Semaphore,
    cores: Arc<Semaphore>,
    disk: Arc<Semaphore>,
    bucket: Arc<Semaphore>,
    listings: Arc<Semaphore>,
    counts: Arc<Semaphore>,
    env: Env,
}

/// What a piece of long work mostly waits for.
#[derive(Clone, Copy)]
pub enum Resource {
    Core,
    Disk,
    /// Its readers wait for the network, and must hold up no others.
    Bucket,
    /// A core or the disk, for a listing.
    Listing,
    /// The same for counting a topic's records, which may take much longer than a listing.
    Count,
}

impl WorkLimiter {
    pub(super) fn new(env: Env) -> Self {
        let cores = env.cores();
        Self {
            paced: Semaphore::new(MAX_PACED_AT_ONCE),
            cores: Arc::new(Semaphore::new(cores)),
            disk: Arc::new(Semaphore::new(MAX_DISK_READERS)),
            bucket: Arc::new(Semaphore::new(MAX_BUCKET_READERS)),
            listings: Arc::new(Semaphore::new(cores.div_ceil(2))),
            counts: Arc::new(Semaphore::new(cores.div_ceil(2))),
            env,
        }
    }

    /// Returns when the caller may do a little work on this thread.
    pub async fn pace(&self) {
        let _slot = self.paced.acquire().await;
        // tokio resumes a task that yields only after it has polled the sockets.
        tokio::task::yield_now().await;
    }

    /// Waits for a slot for long work, which is held until the result is dropped. Slots are given in the
    /// order in which they are asked for.
    pub async fn acquire_slot(&self, resource: Resource) -> impl Send + Sync + use<> {
        let slots = match resource {
            Resource::Core => &self.cores,
            Resource::Disk => &self.disk,
            Resource::Bucket => &self.bucket,
            Resource::Listing => &self.listings,
            Resource::Count => &self.counts,
        };
        slots.clone().acquire_owned().await
    }

    /// Runs long work for a client, such as unpacking or formatting, on another thread.
    pub async fn spawn_cpu<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        self.spawn_in_slot(Resource::Core, work).await
    }

    /// The same for a listing, which may go through all of the state.
    pub async fn spawn_listing<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        self.spawn_in_slot(Resource::Listing, work).await
    }

    async fn spawn_in_slot<T: Send + 'static>(
        &self,
        resource: Resource,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let slot = self.acquire_slot(resource).await;
        let holding_slot = move || {
            let _until_the_work_ends = slot;
            work()
        };
        self.env.blocking(holding_slot).await
    }
}
