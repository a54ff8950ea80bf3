//! The seam between the node and the world around it.
//!
//! Every other layer gets the wall clock, randomness, sockets, its data directory and threads for
//! blocking work from an [`Env`]. The binary backs it with the operating system, and a simulation
//! can back it with a [`Platform`] of its own. The monotonic clock is tokio's [`Instant`], which a
//! paused runtime already controls.
//!
//! An `Env` also owns the tasks that are spawned through it. A shard runs in a [child](Env::child),
//! so closing the shard ends all of its tasks and no others. The `Env` also says on which threads they run:
//! Raft's own, or [those for clients](Env::for_clients).

mod bucket;
mod clock;
mod os;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use bucket::{Bucket, BucketError, BucketResult, Object, open_bucket_on};
pub use clock::{ClusterClock, MAX_SKEW_MS};
use futures_util::future::BoxFuture;
use raftlog_core::DataDir;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::{EnterGuard, Handle};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
pub use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::config::BucketConfig;

/// A connection, with or without TLS.
pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// A port that is being listened on.
pub trait Listener: Send + Sync {
    /// The address that the port is bound to.
    fn address(&self) -> SocketAddr;

    /// The next connection, and the address that it comes from.
    fn accept(&self) -> BoxFuture<'_, io::Result<(Box<dyn Socket>, IpAddr)>>;
}

/// The page faults of the whole process, since it started.
pub struct PageFaults {
    /// Those that the page cache answered.
    pub minor: u64,
    /// Those that waited for a device.
    pub major: u64,
}

/// All that a node asks of the machine that it runs on.
pub trait Platform: Send + Sync {
    /// This machine's wall clock. It may jump in either direction, so go by [`Env::unix_ms`].
    fn wall_clock_ms(&self) -> i64;

    /// Fit for ids, and not for secrets.
    fn random(&self) -> u64;

    /// Looks `HOST:PORT` up. Blocks.
    fn resolve(&self, address: &str) -> io::Result<Vec<SocketAddr>>;

    /// Listens on the first of the addresses that can be bound.
    fn listen(&self, addresses: &[SocketAddr]) -> io::Result<Box<dyn Listener>>;

    /// Each of the host's addresses gets `timeout`. Looking the host up may take any time.
    fn connect<'a>(
        &self,
        address: &'a str,
        timeout: Duration,
    ) -> BoxFuture<'a, io::Result<Box<dyn Socket>>>;

    /// Raises the limit on open files as far as it can go, and returns it. `None` is no limit.
    fn raise_open_files_limit(&self) -> io::Result<Option<u64>>;

    /// Opens and locks a directory. Every file of the node is reached through it. Blocks.
    fn open_data_dir(&self, path: &Path) -> raftlog_core::Result<DataDir>;

    /// Fails on settings that cannot work, and says what would. It makes no request. Blocks.
    fn open_bucket(&self, config: &BucketConfig) -> Result<Arc<dyn Bucket>, String>;

    /// How many threads can run at once.
    fn cores(&self) -> usize;

    /// Starts a runtime with threads of its own, which lasts as long as the process.
    fn start_runtime(&self, name: &str, threads: usize) -> io::Result<Handle>;

    /// Starts `work` where it cannot hold up the runtime's thread.
    fn start_blocking(&self, work: Box<dyn FnOnce() + Send>);

    /// What the calling thread has read from storage devices so far, read-ahead included.
    fn device_bytes_read(&self) -> u64;

    fn page_faults(&self) -> PageFaults;

    /// Has the allocator return its unused memory.
    fn release_memory(&self);
}

/// A [`Platform`], and a scope for tasks. Clones share both.
#[derive(Clone)]
pub struct Env {
    platform: Arc<dyn Platform>,
    clock: Arc<ClusterClock>,
    runtime: Handle,
    cancelled: CancellationToken,
    running: TaskTracker,
}

impl Env {
    /// The scope's tasks run on the runtime that calls this.
    pub fn new(platform: Arc<dyn Platform>) -> Self {
        Self {
            platform,
            clock: Arc::default(),
            runtime: Handle::current(),
            cancelled: CancellationToken::new(),
            running: TaskTracker::new(),
        }
    }

    pub fn os() -> Self {
        Self::new(Arc::new(os::Os))
    }

    /// The cluster's time, in milliseconds since the Unix epoch.
    pub fn unix_ms(&self) -> i64 {
        self.clock.correct(self.wall_clock_ms())
    }

    pub fn clock(&self) -> &ClusterClock {
        &self.clock
    }

    /// A scope that can end on its own, and that also ends with this one.
    pub fn child(&self) -> Self {
        Self {
            platform: self.platform.clone(),
            clock: self.clock.clone(),
            runtime: self.runtime.clone(),
            cancelled: self.cancelled.child_token(),
            running: TaskTracker::new(),
        }
    }

    /// The same scope, with so many threads of its own. With no threads, it keeps the present ones.
    pub fn for_clients(&self, threads: usize) -> io::Result<Self> {
        if threads == 0 {
            return Ok(self.clone());
        }
        Ok(Self { runtime: self.start_runtime("clients", threads)?, ..self.clone() })
    }

    /// While the guard lives, the sockets and tasks that libraries make belong to these threads.
    pub fn enter(&self) -> EnterGuard<'_> {
        self.runtime.enter()
    }

    /// Runs `task` until it completes or the scope ends. In the second case its result is `None`.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        self.running.spawn_on(self.cancelled.clone().run_until_cancelled_owned(task), &self.runtime)
    }

    /// Awaits `task` on these threads, and not on the caller's. The task ends if the caller gives up.
    pub async fn run<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        AbortOnDropHandle::new(self.spawn(task)).await.ok().flatten()
    }

    /// Runs `work`, which may wait for a disk or take long, off the threads that serve calls and send
    /// heartbeats. Once the work has begun, it goes on even if the caller gives up.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let (sender, result) = oneshot::channel();
        let running = self.running.token();
        self.platform.start_blocking(Box::new(move || {
            sender.send(catch_unwind(AssertUnwindSafe(work))).ok();
            drop(running);
        }));
        match result.await {
            Ok(Ok(value)) => value,
            Ok(Err(panic)) => resume_unwind(panic),
            // The runtime is shutting down, and is about to drop this task too.
            Err(_) => std::future::pending().await,
        }
    }

    /// Ends the scope's tasks, without waiting for them.
    pub fn cancel(&self) {
        self.cancelled.cancel();
    }

    /// Ends the scope's tasks, and waits for them and for all blocking work that has begun.
    pub async fn shut_down(&self) {
        self.cancel();
        self.running.close();
        self.running.wait().await;
    }
}

impl std::ops::Deref for Env {
    type Target = dyn Platform;

    fn deref(&self) -> &Self::Target {
        &*self.platform
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn shutting_a_child_down_ends_only_its_own_tasks() {
        let parent = Env::os();
        let child = parent.child();
        let of_parent = parent.spawn(std::future::pending::<()>());
        let of_child = child.spawn(std::future::pending::<()>());
        child.shut_down().await;
        assert_eq!(of_child.await.unwrap(), None);
        assert!(!of_parent.is_finished());
    }

    #[tokio::test]
    async fn shutting_down_waits_for_blocking_work_whose_caller_has_gone() {
        let env = Env::os();
        let (finish, may_finish) = std::sync::mpsc::channel::<()>();
        assert!(env.blocking(move || may_finish.recv()).now_or_never().is_none());
        assert!(env.shut_down().now_or_never().is_none());
        finish.send(()).unwrap();
        env.shut_down().await;
    }
}
