//! One shard's data on this node, with no knowledge of Raft or of other nodes.
//!
//! It opens in two steps. [`Storage`] is the files: the log, the identity and the checkpoints. Repair
//! needs no more than that. [`Store`] adds what the committed entries add up to: the state, and the
//! index from offsets to entries. Records are never copied out of the log.
//!
//! Raft's state machine is the only writer of a `Store`. A batch enters the index and the state under
//! one lock, so an offset that the state shows can always be found.

pub mod backup;
pub mod checkpoints;
pub mod cleaner;
pub mod delayed;
mod digests;
pub mod expiry;
pub mod flush_mode;
pub mod health;
pub mod identity;
pub mod locate;
pub mod reader;
pub mod seek;
pub mod shortfall;
pub mod snapshot;
mod storage;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use digests::Digests;
use parking_lot::{Mutex, MutexGuard};
use raftlog_core::{CommitLog, IoMutex, LogIndex, Offset, TopicIndex};
use raftlog_proto::Failure;
pub use storage::{NodeDisk, Storage};
use tokio::sync::{Notify, watch};

use crate::env::Instant;
use crate::state::batch::RecordView;
use crate::state::command::Command;
use crate::state::moves::Records;
use crate::state::{Applied, ShardState};
use crate::store::checkpoints::{Restored, next_entry};
use crate::types::pb::stored::Checkpoint;
use crate::types::pb::stored::control::Kind;
use crate::types::version::SharedVersion;

pub struct Store {
    pub storage: Arc<Storage>,
    pub index: TopicIndex,
    pub digests: Digests,
    /// The last entry that readers may see.
    pub applied: watch::Sender<Option<LogIndex>>,
    /// A delayed batch has been stored.
    pub scheduled: Notify,
    state: Mutex<ShardState>,
    /// The first entry after the snapshot. Held while the snapshot is replaced.
    snapshot_end: IoMutex<LogIndex>,
    /// The same, for readers. It rises before the index loses anything.
    log_start: Mutex<LogIndex>,
    /// Follows the state's version, for the calls between nodes.
    active_version: SharedVersion,
    /// When this store last saw the retention clock move, or else when it was opened.
    ticked_at: Mutex<Instant>,
    /// By topic name, so that an append wakes only that topic's readers.
    followed: Mutex<BTreeMap<String, watch::Sender<()>>>,
}

impl Store {
    /// Resumes from the latest usable checkpoint, and returns that without its state. Blocks.
    pub fn open(
        storage: Arc<Storage>,
        active_version: SharedVersion,
    ) -> anyhow::Result<(Arc<Self>, Checkpoint)> {
        let Restored { snapshot, mut latest, index } = storage.checkpoints.restore(&storage.log)?;
        let snapshot_end = next_entry(&snapshot);
        let state = ShardState::from_stored(latest.state.take().unwrap_or_default());
        active_version.raise_to(state.version());
        let store = Self {
            storage,
            index,
            digests: Digests::default(),
            applied: watch::Sender::new(latest.last.map(|last| LogIndex(last.index))),
            scheduled: Notify::new(),
            state: Mutex::new(state),
            snapshot_end: IoMutex::new(snapshot_end),
            log_start: Mutex::new(snapshot_end),
            active_version,
            ticked_at: Mutex::new(Instant::now()),
            followed: Mutex::default(),
        };
        store.digests.reset(latest.last, latest.digest);
        Ok((Arc::new(store), latest))
    }

    pub fn log(&self) -> &CommitLog {
        &self.storage.log
    }

    /// Never held across IO.
    pub fn state(&self) -> MutexGuard<'_, ShardState> {
        self.state.lock()
    }

    /// By how much the retention clock is behind, at least.
    pub fn since_tick(&self) -> Duration {
        self.ticked_at.lock().elapsed()
    }

    /// The retention clock. It may be behind, but is never ahead.
    pub fn clock_ms(&self) -> u64 {
        // In this order, a tick in between can only make it earlier.
        let ticked_ms = self.state().retention.clock_ms();
        ticked_ms + self.since_tick().as_millis() as u64
    }

    /// The first entry after the snapshot.
    pub fn log_start(&self) -> LogIndex {
        *self.log_start.lock()
    }

    /// Fails on a record that does not parse, after which the store must not be used.
    pub fn apply(&self, entry: LogIndex, command: &Command<'_>) -> Result<Applied, Failure> {
        let mut state = self.state();
        let applied = state.apply(entry, command)?;
        match (command, applied) {
            (Command::Append(append) | Command::Deliver(append), Applied::New(topic, batch)) => {
                let keys = keys_of(Records::of_request(batch.first, append.request.encoded()))?;
                self.index.add(topic, batch);
                self.index.add_keys(topic, keys.into_iter());
                drop(state);
                if let Some(readers) = self.followed.lock().get(append.request.topic) {
                    readers.send_replace(());
                }
            }
            (Command::Move(moved), Applied::Moved) => {
                for batch in moved.batches() {
                    let keys = keys_of(batch.records())?;
                    self.index.add_moved(batch.topic, batch.placement(entry), keys.into_iter());
                }
            }
            // Its readers may have to be told that it is gone.
            (Command::Control(Kind::ChangeTopic(change)), _) => {
                drop(state);
                let followed = self.followed.lock();
                let of_topic = followed.iter().filter(|(name, _)| name.starts_with(&change.name));
                of_topic.for_each(|(_, readers)| readers.send_replace(()));
            }
            (Command::Control(Kind::Tick(_)), _) => *self.ticked_at.lock() = Instant::now(),
            (Command::Control(Kind::RaiseVersion(_)), _) => {
                self.active_version.raise_to(state.version());
            }
            (_, Applied::Delayed { .. }) => self.scheduled.notify_one(),
            _ => {}
        }
        Ok(applied)
    }

    /// Begins to watch a topic, which need not exist. Watch first, then look at the state.
    pub fn watch_topic(self: &Arc<Self>, topic: &str) -> TopicWatch {
        let changes = self.followed.lock().entry(topic.to_owned()).or_default().subscribe();
        TopicWatch { store: Arc::downgrade(self), topic: topic.to_owned(), changes: Some(changes) }
    }
}

fn keys_of(records: Records<'_>) -> Result<Vec<(Offset, &[u8])>, Failure> {
    let mut keys = Vec::new();
    for (offset, record) in records {
        let key = RecordView::parse(record, |_, _| ())?.key;
        if !key.is_empty() {
            keys.push((offset, key));
        }
    }
    Ok(keys)
}

pub struct TopicWatch {
    store: Weak<Store>,
    topic: String,
    /// `None` only while being dropped.
    changes: Option<watch::Receiver<()>>,
}

impl TopicWatch {
    /// Returns once the topic has grown or been changed since the last call.
    pub async fn changed(&mut self) {
        if let Some(changes) = &mut self.changes {
            // The sender lives as long as the store, which the caller holds while it waits.
            changes.changed().await.ok();
        }
    }
}

impl Drop for TopicWatch {
    fn drop(&mut self) {
        let Some(store) = self.store.upgrade() else { return };
        let mut followed = store.followed.lock();
        self.changes = None;
        if followed.get(&self.topic).is_some_and(watch::Sender::is_closed) {
            followed.remove(&self.topic);
        }
    }
}
