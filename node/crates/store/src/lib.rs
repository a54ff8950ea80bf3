//! One shard's data on this node, with no knowledge of Raft or of other nodes.
//!
//! The log and the [`archive`] are the only copies of the records. Everything else here is what the committed entries add
//! up to: the state, which says that a partition has offsets 0 to 249, and the index, which says
//! that offsets 200 to 249 are in entry 9,041. A read goes from the state through the index to the
//! entry, and serves slices of the entry's bytes. Checkpoints spare a start from applying the whole
//! log again.
//!
//! The data opens in two steps. [`Storage`] is the files: the log, the identity and the checkpoints.
//! Repair needs no more than that. [`Store`] adds the state and the index.
//!
//! Raft's state machine is the only writer of a `Store`, through [`Store::apply`]. A batch enters the
//! index and the state under one lock, so an offset that the state shows can always be found.
//!
//! Some decisions need the records themselves, which the state does not hold: what has
//! [expired](expiry), what the [`cleaner`] must copy, and which records a [subscription](queue)
//! leases next. The leader makes those here, and changes nothing. It proposes the outcome as an
//! entry, so all replicas agree without repeating the work.
#![expect(missing_docs, reason = "an inner layer of the node, with no stable API")]

mod apply;
pub mod archive;
pub mod backup;
pub mod checked_backup;
pub mod checkpoints;
pub mod cleaner;
mod clock;
mod copies;
pub mod delayed;
mod digests;
pub mod expiry;
pub mod files;
pub mod flush_mode;
mod headroom;
pub mod health;
pub mod identity;
pub mod queue;
pub mod read;
pub mod replay;
pub mod shortfall;
pub mod snapshot;
mod storage;
#[cfg(test)]
mod test_store;
pub mod unreadable;
mod watchers;

use std::sync::Arc;
use std::time::Duration;

pub use clock::Author;
use clock::LocalClock;
pub use digests::Digests;
use parking_lot::{Mutex, MutexGuard};
use prost::Message;
use raftlog_core::{CommitLog, IoMutex, LogIndex, PartitionIndex};
use raftlog_runtime::budgets::UnpackBudget;
use raftlog_runtime::env::Instant;
use raftlog_state::ShardState;
use raftlog_state::stored::Checkpoint;
use raftlog_state::version::SharedVersion;
pub use storage::{NodeDisk, Storage};
use tokio::sync::{Notify, watch};
pub use watchers::{Subject, Watch, Watchers};

use crate::checkpoints::{Restored, next_entry};
use crate::files::downloads::Downloads;
use crate::files::local::LocalFiles;
use crate::files::read::FileReads;
use crate::read::opened::OpenedBatches;
use std::sync::atomic::{AtomicU64, Ordering};

/// A reader's or a writer's way to the data.
pub struct Store {
    data: Arc<StoreData>,
    /// See [`Store::patient`].
    waits_for_bucket: bool,
}

impl std::ops::Deref for Store {
    type Target = StoreData;

    fn deref(&self) -> &StoreData {
        &self.data
    }
}

pub struct StoreData {
    pub storage: Arc<Storage>,
    pub files: LocalFiles,
    pub downloads: Downloads,
    file_reads: FileReads,
    /// The archive lists other files, or one of them has been found damaged.
    pub archive_changed: Notify,
    pub index: PartitionIndex,
    pub digests: Digests,
    /// The last entry that readers may see.
    pub applied: watch::Sender<Option<LogIndex>>,
    /// A delayed batch has been stored.
    pub scheduled: Notify,
    /// A topic has been deleted, and may have left delayed batches to free.
    deleted: Notify,
    state: Mutex<ShardState>,
    /// The last entry that the state has seen. It changes only while the state is locked.
    last_entry: AtomicU64,
    /// The first entry after the snapshot. Held while the snapshot is replaced.
    snapshot_end: IoMutex<LogIndex>,
    /// The same, for readers. It rises before the index loses anything.
    log_start: Mutex<LogIndex>,
    /// Follows the state's version, for the calls between nodes.
    active_version: SharedVersion,
    clock: Mutex<LocalClock>,
    /// When this store last saw a tick, or else when it was opened.
    ticked_at: Mutex<Instant>,
    /// Held while the cleaner sorts keys. A survey may outlast its term, and the next survey would
    /// use the same files.
    sorting: IoMutex<()>,
    pub watchers: Arc<Watchers>,
    pub opened: OpenedBatches,
    unpacking: Arc<UnpackBudget>,
}

impl Store {
    /// Resumes from the latest usable checkpoint, and returns the checkpoint without its state. Blocks.
    pub fn open(
        storage: Arc<Storage>,
        active_version: SharedVersion,
        unpacking: Arc<UnpackBudget>,
    ) -> anyhow::Result<(Arc<Self>, Checkpoint)> {
        let Restored { snapshot, mut latest, index } = storage.checkpoints.restore(&storage.log)?;
        let snapshot_end = next_entry(&snapshot);
        storage.health.set_state_bytes(latest.encoded_len() as u64);
        let state = ShardState::from_stored(latest.state.take().unwrap_or_default());
        active_version.raise_to(state.version());
        let data = StoreData {
            files: LocalFiles::open(&storage.dir)?,
            downloads: Downloads::default(),
            file_reads: FileReads::default(),
            archive_changed: Notify::new(),
            last_entry: AtomicU64::new(latest.last.map_or(0, |last| last.index)),
            storage,
            index,
            digests: Digests::default(),
            applied: watch::Sender::new(latest.last.map(|last| LogIndex(last.index))),
            scheduled: Notify::new(),
            deleted: Notify::new(),
            clock: Mutex::new(LocalClock::at(state.retention.clock_ms())),
            state: Mutex::new(state),
            snapshot_end: IoMutex::new(snapshot_end),
            log_start: Mutex::new(snapshot_end),
            active_version,
            ticked_at: Mutex::new(Instant::now()),
            sorting: IoMutex::new(()),
            watchers: Arc::default(),
            opened: OpenedBatches::default(),
            unpacking,
        };
        data.digests.reset(latest.last, latest.digest);
        Ok((Arc::new(Self { data: data.into(), waits_for_bucket: false }), latest))
    }

    /// The same data, for a reader that blocks until the bucket has answered. Any other reader gets only what has been
    /// fetched already, so that a slow bucket never holds the threads and slots of those who read the disk.
    pub fn patient(&self) -> Arc<Self> {
        Arc::new(Self { data: self.data.clone(), waits_for_bucket: true })
    }

    /// A copy of the state, and an entry after which it has seen none.
    pub fn state_with_last_entry(&self) -> (ShardState, LogIndex) {
        let state = self.state();
        (state.clone(), LogIndex(self.last_entry.load(Ordering::Relaxed)))
    }

    pub fn log(&self) -> &CommitLog {
        &self.storage.log
    }

    /// The guard must never be held across IO.
    pub fn state(&self) -> MutexGuard<'_, ShardState> {
        self.state.lock()
    }

    /// A copy of the state and the retention clock, with no entry applied between the two.
    fn state_with_clock_ms(&self) -> (ShardState, u64) {
        let state = self.state();
        (state.clone(), self.clock_ms())
    }

    pub fn since_tick(&self) -> Duration {
        self.ticked_at.lock().elapsed()
    }

    /// The retention clock. It may be behind, but is never ahead.
    pub fn clock_ms(&self) -> u64 {
        self.clock.lock().now_ms()
    }

    /// The first entry after the snapshot.
    pub fn log_start(&self) -> LogIndex {
        *self.log_start.lock()
    }
}
