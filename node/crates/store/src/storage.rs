//! A shard's open files, and the scope in which they may be used.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use raftlog_core::{
    CommitLog, DataDir, Entry, Error, Flush, FlushReport, LogIndex, Monitor, Options, Progress,
};
use raftlog_proto::v1::Disk;
use raftlog_runtime::env::Env;
use raftlog_runtime::exit::{Exit, ExitSignal, with_next_step};
use raftlog_runtime::metrics::Metrics;
use raftlog_state::version::Version;

use crate::checkpoints::Checkpoints;
use crate::flush_mode::FlushMode;
use crate::health::DiskHealth;
use crate::identity::IdentityFile;

/// How often the free space is measured while the log is being flushed, and while it is not.
const BUSY_SPACE_INTERVAL: Duration = Duration::from_millis(250);
const IDLE_SPACE_INTERVAL: Duration = Duration::from_millis(750);
const IDLE_AFTER: Duration = Duration::from_secs(2);
/// Queued entries that make no progress on a full disk for this long are stuck.
const STUCK_AFTER: Duration = Duration::from_secs(1);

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
    pub(crate) dir: DataDir,
    pub log: CommitLog,
    pub identity: Arc<IdentityFile>,
    pub checkpoints: Checkpoints,
    pub flush_mode: FlushMode,
    pub health: Arc<DiskHealth>,
    pub metrics: Arc<Metrics>,
}

/// What work on a shard's files can fail with.
pub trait WriteError: From<Error> + Send + 'static {
    fn of_storage(&self) -> Option<&Error>;
}

impl WriteError for Error {
    fn of_storage(&self) -> Option<&Error> {
        Some(self)
    }
}

impl WriteError for anyhow::Error {
    fn of_storage(&self) -> Option<&Error> {
        self.downcast_ref()
    }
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
        let opening_env = env.clone();
        let open = move || {
            let env = opening_env;
            // The last process may have been killed between a rename and its sync. A power cut must not
            // take back a snapshot once the log has been purged up to it.
            dir.sync()?;
            let log = CommitLog::open(&dir, options)?;
            health.set_free_bytes(dir.free_bytes()?);
            let checkpoints = Checkpoints::open(&dir)?;
            let flush_mode = FlushMode::open(dir.clone())?;
            anyhow::Ok(Self {
                env,
                exit,
                dir,
                log,
                identity,
                checkpoints,
                flush_mode,
                health,
                metrics,
            })
        };
        let storage = Arc::new(env.blocking(open).await.map_err(with_next_step)?);
        env.spawn(storage.clone().measure_free_space());
        Ok(storage)
    }

    /// Runs work that changes files, other than the log's own appends, off the runtime's thread.
    ///
    /// Once the log is closed the directory may belong to the next shard, so no work begins after
    /// that. A failed write or sync ends the process even if the caller has gone. A full disk is the
    /// caller's to deal with.
    pub async fn write<T: Send + 'static, E: WriteError>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E> {
        let checked = |storage: &Self| {
            storage.log.check()?;
            work(storage).inspect_err(|error| match error.of_storage() {
                Some(error @ Error::Io { .. }) if !error.is_disk_full() => {
                    storage.exit.fail_on_disk_error(error)
                }
                _ => {}
            })
        };
        self.blocking(checked).await
    }

    /// Runs work that only reads, or that the log itself guards, off the runtime's thread.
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
    pub(crate) fn cached_entry(&self, index: LogIndex) -> Option<Entry> {
        self.log.read_cached(index..index.next(), usize::MAX)?.pop()
    }

    pub fn is_full(&self) -> bool {
        self.health.is_full(&self.log.progress())
    }

    pub fn describe_disk(&self) -> Disk {
        self.health.describe(&self.log.progress())
    }

    /// Returns once no binary that is older than `version` can open this directory.
    pub async fn store_marker(self: &Arc<Self>, version: Version) -> Result<(), Error> {
        if version <= self.identity.marker() {
            return Ok(());
        }
        self.write(move |storage| storage.identity.raise_marker(version)).await
    }

    pub async fn set_flush_mode(self: &Arc<Self>, flush: Flush) -> Result<(), Error> {
        if flush != Flush::Now {
            self.record_async().await?;
        }
        self.flush_mode.set(flush);
        Ok(())
    }

    /// Returns once the directory records that the async mode has been in use.
    pub async fn record_async(self: &Arc<Self>) -> Result<(), Error> {
        if self.flush_mode.has_been_async() {
            return Ok(());
        }
        self.write(|storage| storage.flush_mode.record_async()).await
    }

    /// Returns once all that has been appended is flushed, as it must be before a vote or a snapshot.
    ///
    /// Entries that wait for space would hold both up for good, though only a leader's snapshot can
    /// free that space. None of them has been acknowledged, so the shard is reopened without them.
    pub async fn flush_or_reopen(self: &Arc<Self>) -> Result<(), Error> {
        let mut flushed = pin!(self.blocking(|storage| storage.log.sync()));
        tokio::select! {
            biased;
            outcome = &mut flushed => return outcome,
            () = self.until_stuck_for_space() => {}
        }
        self.exit.raise(Exit::Reopen("its last entries have no room on the disk".into()));
        flushed.await
    }

    /// Returns once queued entries have waited a while for the disk to have room.
    pub async fn until_stuck_for_space(&self) {
        loop {
            let written_before = self.log.progress().written;
            tokio::time::sleep(STUCK_AFTER).await;
            let Progress { disk_full, queued_bytes, written, .. } = self.log.progress();
            if disk_full && queued_bytes > 0 && written == written_before {
                return;
            }
        }
    }

    async fn measure_free_space(self: Arc<Self>) {
        loop {
            let is_busy = self.health.has_flushed_within(IDLE_AFTER);
            let interval = if is_busy { BUSY_SPACE_INTERVAL } else { IDLE_SPACE_INTERVAL };
            tokio::time::sleep(interval).await;
            self.health
                .set_log_bytes(self.log.view().bytes_from(LogIndex(0)), self.log.segment_bytes());
            let dir = self.dir.clone();
            match self.env.blocking(move || dir.free_bytes()).await {
                Ok(free_bytes) => self.health.set_free_bytes(free_bytes),
                Err(error) => return self.exit.fail(with_next_step(error)),
            }
        }
    }

    /// Small segments, so that a few entries fill one and end a run of the index.
    #[cfg(any(test, feature = "test-support"))]
    pub async fn for_test(dir: &DataDir) -> Arc<Self> {
        let env = Env::os();
        let min_free_bytes = 0;
        let disk = NodeDisk {
            dir: dir.clone(),
            identity: IdentityFile::establish(&env, dir, "n").unwrap(),
            health: Arc::new(DiskHealth::new(min_free_bytes)),
        };
        let options = Options { segment_bytes: 4096, cache_bytes: 1000, ..Options::default() };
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

    fn bytes_to_keep_free(&self) -> u64 {
        self.health.snapshot_room_bytes()
    }

    fn allocated(&self, free_bytes: Option<u64>) {
        self.health.set_free_bytes(free_bytes);
    }

    fn failed(&self, error: &Error) {
        self.exit.fail_on_disk_error(error);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures_util::FutureExt;
    use raftlog_core::simulation::{Call, SimulatedDisk};

    use super::*;

    #[tokio::test]
    async fn a_write_that_fails_during_a_reopening_is_fatal_though_its_caller_has_gone() {
        let storage = Storage::for_test(&DataDir::in_memory()).await;
        let (began, has_begun) = std::sync::mpsc::channel();
        let (finish, may_finish) = std::sync::mpsc::channel();
        let failing = storage.write(move |_| {
            began.send(()).unwrap();
            may_finish.recv().unwrap();
            DataDir::open("/dev/null/data".as_ref())
        });
        assert!(failing.now_or_never().is_none());
        has_begun.recv().unwrap();

        storage.exit.raise(Exit::Reopen(String::new()));
        storage.log.abort();
        finish.send(()).unwrap();
        storage.env.shut_down().await;
        assert!(matches!(storage.exit.raised().await, Exit::Fatal(_)));
    }

    #[tokio::test]
    async fn what_an_opening_finds_survives_a_power_cut() {
        let disk = SimulatedDisk::default();
        let path = "/data".as_ref();
        let dir = disk.open_data_dir(path).unwrap();
        Storage::for_test(&dir).await.log.abort();
        disk.intercept(|call, _| match call {
            Call::SyncDir => Err(std::io::Error::other("killed")),
            _ => Ok(()),
        });
        Checkpoints::open(&dir).unwrap().store_snapshot(b"state").unwrap_err();
        disk.intercept(|_, _| Ok(()));

        let storage = Storage::for_test(&dir).await;
        assert!(storage.checkpoints.snapshot().unwrap().is_some());
        for _ in 0..32 {
            let dir = disk.after_power_cut(&mut rand::rng()).open_data_dir(path).unwrap();
            assert!(Checkpoints::open(&dir).unwrap().snapshot().unwrap().is_some());
        }
    }

    #[tokio::test]
    async fn no_write_begins_once_the_log_is_closed() {
        let storage = Storage::for_test(&DataDir::in_memory()).await;
        storage.log.abort();
        assert!(matches!(storage.store_marker(Version::MAX).await, Err(Error::Closed)));
        assert_eq!(storage.identity.marker(), Version::FIRST);
    }

    #[tokio::test]
    async fn the_async_record_is_written_once_though_its_first_caller_gives_up() {
        let disk = SimulatedDisk::default();
        let storage = Storage::for_test(&disk.open_data_dir("/data".as_ref()).unwrap()).await;
        let drafts = Arc::new(AtomicUsize::new(0));
        let counted = drafts.clone();
        disk.intercept(move |call, path| {
            if matches!(call, Call::Create) && path.ends_with("async.draft") {
                counted.fetch_add(1, Ordering::Relaxed);
            }
            Ok(())
        });

        storage.record_async().now_or_never();
        storage.record_async().await.unwrap();
        assert!(storage.flush_mode.has_been_async());
        storage.env.shut_down().await;
        assert_eq!(drafts.load(Ordering::Relaxed), 1);
    }
}
