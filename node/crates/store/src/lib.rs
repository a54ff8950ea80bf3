//! One shard's data on this node, with no knowledge of Raft or of other nodes.
//!
//! It opens in two steps. [`Storage`] is the files: the log, the identity and the checkpoints. Repair
//! needs no more than that. [`Store`] adds what the committed entries add up to: the state, and the
//! index from offsets to entries. Records are never copied out of the log.
//!
//! Raft's state machine is the only writer of a `Store`. A batch enters the index and the state under
//! one lock, so an offset that the state shows can always be found.
#![expect(missing_docs, reason = "an inner layer of the node, with no stable API")]

pub mod backup;
pub mod checkpoints;
pub mod cleaner;
mod clock;
pub mod delayed;
mod digests;
pub mod expiry;
pub mod flush_mode;
mod headroom;
pub mod health;
pub mod identity;
pub mod queue;
pub mod read;
pub mod shortfall;
pub mod snapshot;
mod storage;
mod watchers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub use clock::Author;
use clock::LocalClock;
pub use digests::Digests;
use parking_lot::{Mutex, MutexGuard};
use prost::Message;
use raftlog_core::{Batch, CommitLog, IoMutex, LogIndex, Offset, PartitionId, PartitionIndex};
use raftlog_proto::{Failure, KEY_HEADER};
use raftlog_runtime::env::Instant;
use raftlog_state::entry::batch::RecordView;
use raftlog_state::entry::command::{AppendCommand, Command};
use raftlog_state::entry::moves::Records;
use raftlog_state::entry::transaction::Transaction;
use raftlog_state::stored::Checkpoint;
use raftlog_state::stored::control::Kind;
use raftlog_state::version::SharedVersion;
use raftlog_state::{Applied, ShardState};
pub use storage::{NodeDisk, Storage};
use tokio::sync::{Notify, watch};
pub use watchers::{Subject, Watch, Watchers};

use crate::checkpoints::{Restored, next_entry};

pub struct Store {
    pub storage: Arc<Storage>,
    pub index: PartitionIndex,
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
    clock: Mutex<LocalClock>,
    /// When this store last saw a tick, or else when it was opened.
    ticked_at: Mutex<Instant>,
    /// Held while the cleaner sorts keys. A survey may outlast its term, and the next would use the same files.
    sorting: IoMutex<()>,
    pub watchers: Arc<Watchers>,
}

impl Store {
    /// Resumes from the latest usable checkpoint, and returns that without its state. Blocks.
    pub fn open(
        storage: Arc<Storage>,
        active_version: SharedVersion,
    ) -> anyhow::Result<(Arc<Self>, Checkpoint)> {
        let Restored { snapshot, mut latest, index } = storage.checkpoints.restore(&storage.log)?;
        let snapshot_end = next_entry(&snapshot);
        storage.health.set_state_bytes(latest.encoded_len() as u64);
        let state = ShardState::from_stored(latest.state.take().unwrap_or_default());
        active_version.raise_to(state.version());
        let store = Self {
            storage,
            index,
            digests: Digests::default(),
            applied: watch::Sender::new(latest.last.map(|last| LogIndex(last.index))),
            scheduled: Notify::new(),
            clock: Mutex::new(LocalClock::at(state.retention.clock_ms())),
            state: Mutex::new(state),
            snapshot_end: IoMutex::new(snapshot_end),
            log_start: Mutex::new(snapshot_end),
            active_version,
            ticked_at: Mutex::new(Instant::now()),
            sorting: IoMutex::new(()),
            watchers: Arc::default(),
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

    /// Fails on a record that does not parse, after which the store must not be used.
    pub fn apply(
        &self,
        entry: LogIndex,
        command: &Command<'_>,
        author: Author,
    ) -> Result<Applied, Failure> {
        let mut state = self.state();
        let mut woken = Vec::new();
        if let Command::Control(Kind::ChangeTopic(change)) = command {
            // Its readers may have to be told that it is gone.
            let partitions = state.partitions_named(&change.name);
            woken.extend(partitions.map(|partition| Subject::Partition(partition.id)));
            woken.push(Subject::Subscriptions(change.name.as_str().into()));
        }
        let first_new_id = state.topics.next_partition_id();
        let applied = state.apply(entry, command)?;
        let created = state.topics.partitions_from(first_new_id);
        woken.extend(created.map(|partition| Subject::Creation(partition.name.clone())));
        match (command, &applied) {
            (
                Command::Append(append) | Command::Deliver(append),
                &Applied::New(partition, batch),
            ) => {
                if append.request.has_metadata {
                    let records = Records::of_request(batch.first, append.request.encoded());
                    self.index_batch(&state, partition, batch, records)?;
                } else {
                    self.index.add(partition, batch);
                }
                let subscribed =
                    state.subscribed_name(partition).cloned().map(Subject::Subscriptions);
                drop(state);
                self.watchers.wake(
                    woken.into_iter().chain(subscribed).chain([Subject::Partition(partition)]),
                );
                return Ok(applied);
            }
            (Command::Transaction(transaction), Applied::Parts(parts)) => {
                self.index_transaction(&state, transaction, parts, &mut woken)?;
            }
            (Command::Move(moved), Applied::Moved) => {
                for batch in moved.batches() {
                    let placement = batch.placement(entry);
                    let keys =
                        keys_of(batch.records(), state.has_system_headers(placement.origin))?;
                    self.index.add_moved(batch.partition, placement, keys.into_iter());
                }
            }
            (Command::Control(Kind::ChangeSubscription(change)), _) => {
                woken.push(Subject::Subscriptions(change.topic.as_str().into()))
            }
            (Command::Control(Kind::Tick(_)), _) => *self.ticked_at.lock() = Instant::now(),
            (Command::Control(Kind::DropUnsettled(removed)), _) => {
                let ids = removed.subscriptions.iter().map(|of| of.subscription);
                let subscriptions = ids.filter_map(|id| state.subscriptions.get(id));
                woken.extend(
                    subscriptions
                        .map(|subscription| Subject::Subscriptions(subscription.topic.clone())),
                );
            }
            (Command::Control(Kind::RaiseVersion(_) | Kind::Upgrade(_)), _) => {
                self.active_version.raise_to(state.version());
            }
            (_, Applied::Delayed { .. }) => self.scheduled.notify_one(),
            _ => {}
        }
        if command.sets_the_clock() {
            self.clock.lock().follow(state.retention.clock_ms(), author);
        }
        drop(state);
        self.watchers.wake(woken);
        Ok(applied)
    }

    fn index_batch(
        &self,
        state: &ShardState,
        partition: PartitionId,
        batch: Batch,
        records: Records<'_>,
    ) -> Result<(), Failure> {
        let keys = keys_of(records, state.has_system_headers(batch.entry))?;
        self.index.add(partition, batch);
        self.index.add_keys(partition, keys.into_iter());
        Ok(())
    }

    /// Adds what has changed to `woken`.
    fn index_transaction(
        &self,
        state: &ShardState,
        transaction: &Transaction<'_>,
        parts: &[Applied],
        woken: &mut Vec<Subject>,
    ) -> Result<(), Failure> {
        let mut by_partition = BTreeMap::<PartitionId, (Batch, Vec<&[u8]>)>::new();
        for (AppendCommand { request, .. }, part) in transaction.batches.iter().zip(parts) {
            match *part {
                Applied::New(partition, batch) => {
                    let empty = (Batch { records: 0, ..batch }, Vec::new());
                    let (all, requests) = by_partition.entry(partition).or_insert(empty);
                    all.records += batch.records;
                    requests.push(request.encoded());
                    woken.push(Subject::Partition(partition));
                }
                Applied::Delayed { .. } => self.scheduled.notify_one(),
                _ => {}
            }
        }
        for (partition, (batch, requests)) in by_partition {
            self.index_batch(state, partition, batch, Records::of_requests(batch.first, requests))?;
            woken.extend(state.subscribed_name(partition).cloned().map(Subject::Subscriptions));
        }
        // An acknowledgement may free a key.
        let ids = BTreeSet::from_iter(transaction.effects.acks.iter().map(|it| it.subscription));
        let subscriptions = ids.into_iter().filter_map(|id| state.subscriptions.get(id));
        woken.extend(
            subscriptions.map(|subscription| Subject::Subscriptions(subscription.topic.clone())),
        );
        Ok(())
    }
}

fn keys_of(
    records: Records<'_>,
    has_system_headers: bool,
) -> Result<Vec<(Offset, &[u8])>, Failure> {
    let mut keys = Vec::new();
    for (offset, record) in records {
        let view = RecordView::parse(record, |name, value| {
            if has_system_headers && name == KEY_HEADER && !value.is_empty() {
                keys.push((offset, value));
            }
        })?;
        if !view.key.is_empty() {
            keys.push((offset, view.key));
        }
    }
    Ok(keys)
}
