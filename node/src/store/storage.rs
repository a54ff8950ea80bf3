//! A shard's open files, and the scope in which they may be used.

use std::sync::Arc;
use std::time::Duration;

use raftlog_core::{CommitLog, DataDir, Entry, Error, FlushReport, LogIndex, Monitor, Options};
use raftlog_proto::v1::Disk;

use super::checkpoints::Checkpoints;
use super::flush_mode::FlushMode;
use super::health::DiskHealth;
use super::identity::IdentityFile;
use crate::env::Env;
use crate::metrics::Metrics;
use crate::types::exit::{ExitSignal, with_next_step};
use crate::types::version::Version;

/// How often the free space is measured while the log is being flushed, and while it is not.
const BUSY_SPACE_INTERVAL: Duration = Duration::from_millis(250);
const IDLE_SPACE_INTERVAL: Duration = Duration::from_millis(750);
const IDLE_AFTER: Duration = Duration::from_secs(2);

/// What a node keeps of its disk for as long as the process runs, through any reopening.
#[derive(Clone)]
pub struct NodeDisk {
    pub dir: DataDir,
    pub identity: Arc<IdentityFile>,
    pub health: Arc<DiskHealth>,
}

pub struct Storage {
    /// The shard's scope. Blocking work on these files runs in it, so closing can wait for that.
    pub env: Env,
    pub exit: ExitSignal,
    pub log: CommitLog,
    pub identity: Arc<IdentityFile>,
    pub checkpoints: Checkpoints,
    pub flush_mode: FlushMode,
    pub health: Arc<DiskHealth>,
    pub metrics: Arc<Metrics>,
}

impl Storage {
    /// Recovers the log. From here on, a failed write or sync raises `exit`.
    pub async fn open(
        env: Env,
        exit: ExitSignal,
        NodeDisk { dir, identity, health }: NodeDisk,
        mut options: Options,
        metrics: Arc<Metrics>,
    ) -> anyhow::Result<Arc<Self>> {
        let monitor =
            LogMonitor { exit: exit.clone(), health: health.clone(), metrics: metrics.clone() };
        options.monitor = Arc::new(monitor);
        let (opening_env, opening_dir) = (env.clone(), dir.clone());
        let open = move || {
            let (env, dir) = (opening_env, opening_dir);
            let log = CommitLog::open(&dir, options)?;
            health.set_free_bytes(dir.free_bytes()?);
            let checkpoints = Checkpoints::open(&dir)?;
            let flush_mode = FlushMode::open(env.clone(), dir)?;
            anyhow::Ok(Self { env, exit, log, identity, checkpoints, flush_mode, health, metrics })
        };
        let storage = Arc::new(env.blocking(open).await.map_err(with_next_step)?);
        env.spawn(storage.clone().measure_free_space(dir));
        Ok(storage)
    }

    /// Runs work on these files off the runtime's thread.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let storage = self.clone();
        self.env.blocking(move || work(&storage)).await
    }

    /// One entry. `None` if the log does not hold it. Blocks.
    pub fn entry(&self, index: LogIndex) -> Result<Option<Entry>, Error> {
        Ok(self.log.read(index..index.next(), usize::MAX)?.pop())
    }

    /// The same, if the entry is in the log's cache of its tail.
    pub fn cached_entry(&self, index: LogIndex) -> Option<Entry> {
        self.log.read_cached(index..index.next(), usize::MAX)?.pop()
    }

    pub fn is_full(&self) -> bool {
        self.health.is_full(&self.log.progress())
    }

    pub fn describe_disk(&self) -> Disk {
        self.health.describe(&self.log.progress())
    }

    /// Returns once no binary that is older than `version` can open this directory. A full disk is
    /// the caller's to report, and any other failure to write ends the process.
    pub async fn store_marker(self: &Arc<Self>, version: Version) -> Result<(), Error> {
        if version <= self.identity.marker() {
            return Ok(());
        }
        let stored = self.blocking(move |storage| storage.identity.raise_marker(version)).await;
        if let Err(error @ Error::Io { .. }) = &stored
            && !error.is_disk_full()
        {
            self.exit.fail_on_disk_error(error);
        }
        stored
    }

    async fn measure_free_space(self: Arc<Self>, dir: DataDir) {
        loop {
            let is_busy = self.health.has_flushed_within(IDLE_AFTER);
            tokio::time::sleep(if is_busy { BUSY_SPACE_INTERVAL } else { IDLE_SPACE_INTERVAL })
                .await;
            let dir = dir.clone();
            match self.env.blocking(move || dir.free_bytes()).await {
                Ok(free_bytes) => self.health.set_free_bytes(free_bytes),
                Err(error) => return self.exit.fail(with_next_step(error)),
            }
        }
    }

    /// Small segments, so that a few entries fill one and end a run of the index.
    #[cfg(test)]
    pub async fn for_test(dir: &DataDir) -> Arc<Self> {
        let env = Env::os();
        let disk = NodeDisk {
            dir: dir.clone(),
            identity: IdentityFile::establish(&env, dir, "n").unwrap(),
            health: Arc::new(DiskHealth::new(0)),
        };
        let mut options = Options::default();
        options.segment_bytes = 4096;
        options.cache_bytes = 1000;
        Self::open(env, ExitSignal::default(), disk, options, Arc::default()).await.unwrap()
    }
}

/// Hears from the log's own threads.
struct LogMonitor {
    exit: ExitSignal,
    health: Arc<DiskHealth>,
    metrics: Arc<Metrics>,
}

impl Monitor for LogMonitor {
    fn wrote(&self, took: Duration) {
        self.health.add_write(took);
    }

    fn flushed(&self, report: &FlushReport) {
        self.health.add_flush(report);
        self.metrics.counters.flushed(report);
    }

    fn failed(&self, error: &Error) {
        self.exit.fail_on_disk_error(error);
    }
}
