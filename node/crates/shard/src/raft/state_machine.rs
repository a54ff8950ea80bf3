//! openraft's state machine: applies the committed entries to the [`Store`].
//!
//! Applying gives a batch its offsets, and copies no record. The records stay in the log, and the index
//! points at them.
//!
//! So that a start need not apply the whole log, the state machine ends a *run* of the index at the end
//! of each segment, and saves the state there as a *checkpoint*. Applying goes on while the checkpoint is
//! written. Once nothing lives before a checkpoint, `purge.rs` makes it the snapshot.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::{EntryPayload, RaftSnapshotBuilder};
use prost::Message;
use raftlog_core::{Error, LogIndex};
use raftlog_runtime::exit::with_next_step;
use raftlog_state::ShardState;
use raftlog_state::entry::command::Command;
use raftlog_state::entry::kind::is_boundary;
use raftlog_state::size::Size;
use raftlog_state::stored::Checkpoint;
use raftlog_store::{Author, Store};
use tokio::task::JoinHandle;

use crate::raft::apply::apply_entry;
use crate::raft::convert::{id_to_stored, membership_to_stored, meta_of};
use crate::raft::types::{LogId, Snapshot, SnapshotMeta, StoredMembership, Types};

/// A run of the index ends with its segment, or sooner if it has this many batches on the heap.
const RUN_BATCHES: Size = Size::new("index run", 128 << 10, 20);
const DISK_FULL_BACKOFF: Duration = Duration::from_secs(1);

pub(super) struct StateMachine {
    store: Arc<Store>,
    last: Option<LogId>,
    membership: StoredMembership,
    /// The checkpoint that is being written. There is at most one.
    saving: Option<JoinHandle<Option<()>>>,
}

/// All that the entries up to `last` add up to. Taking a capture copies next to nothing.
pub(super) struct Capture {
    pub last: Option<LogId>,
    pub membership: StoredMembership,
    pub state: ShardState,
    pub digest: u64,
}

impl Capture {
    /// Goes through the whole state, so it is no work for Raft's thread.
    pub fn to_checkpoint(&self) -> Checkpoint {
        Checkpoint {
            last: self.last.map(id_to_stored),
            membership_entry: self.membership.log_id().map(id_to_stored),
            membership: Some(membership_to_stored(self.membership.membership())),
            state: Some(self.state.to_stored()),
            digest: self.digest,
        }
    }
}

impl StateMachine {
    /// `resumed_from` is the checkpoint that the store was opened at.
    pub fn new(store: Arc<Store>, resumed_from: &Checkpoint) -> io::Result<Self> {
        let SnapshotMeta { last_log_id: last, last_membership: membership } =
            meta_of(resumed_from)?;
        Ok(Self { store, last, membership, saving: None })
    }

    fn publish(&self) {
        self.store.applied.send_replace(self.last.map(|last| LogIndex(last.index)));
    }

    fn capture(&self) -> Capture {
        Capture {
            last: self.last,
            membership: self.membership.clone(),
            state: self.store.state().clone(),
            digest: self.store.digests.latest().map_or(0, |(_, digest)| digest),
        }
    }

    /// The entry to end a run with, if `next` should begin a new run.
    fn run_end(&self, next: LogIndex, is_boundary: bool) -> Option<LogIndex> {
        let (first, batches) = self.store.index.uncut();
        let is_due = is_boundary
            || batches >= RUN_BATCHES.get()
            || self.store.log().segment_start(next) > Some(first);
        self.last.map(|last| LogIndex(last.index)).filter(|&last| is_due && last >= first)
    }

    async fn begin_checkpoint(&mut self, last: LogIndex) -> io::Result<()> {
        // The last checkpoint may be waiting for space, which a purge of what has been applied would free.
        self.publish();
        self.finish_checkpoint().await?;
        let store = self.store.clone();
        let run = store.index.cut(last);
        let capture = self.capture();
        let storage = self.store.storage.clone();
        self.saving = Some(self.store.storage.env.spawn(async move {
            let save = move |_: &_| store.save_checkpoint(last, &run, capture.to_checkpoint());
            if let Err(error) = storage.write(save).await {
                storage.exit.fail(error);
            }
        }));
        Ok(())
    }

    /// The log is purged only up to a checkpoint, and deleted only by whole segments. Under load
    /// both come by themselves. A log that is slow or quiet needs them made.
    async fn prepare_to_purge(&mut self, entry: LogIndex) -> io::Result<()> {
        let live_start = self.store.state().live_start();
        let Some(last_dead) = live_start.0.checked_sub(1).map(LogIndex) else { return Ok(()) };
        self.store.log().roll_past(last_dead);
        if last_dead == entry { self.begin_checkpoint(entry).await } else { Ok(()) }
    }

    async fn finish_checkpoint(&mut self) -> io::Result<()> {
        if let Some(saving) = self.saving.take() {
            saving.await?;
        }
        Ok(())
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = Bytes;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((self.last, self.membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let index = LogIndex(entry.log_id.index);
            let is_boundary =
                matches!(&entry.payload, EntryPayload::Normal(normal) if is_boundary(&normal.body));
            if let Some(last) = self.run_end(index, is_boundary) {
                self.begin_checkpoint(last).await?;
            }
            let id = entry.log_id;
            let author = if responder.is_some() { Author::Local } else { Author::Other };
            let mut frees_entries = false;
            let applied =
                apply_entry(entry, &mut self.membership, &self.store.digests, |command| {
                    frees_entries = matches!(command, Command::Move(moved) if moved.is_empty());
                    self.store.apply(index, command, author)
                });
            let applied = applied.map_err(io::Error::other)?;
            self.last = Some(id);
            if let Some(responder) = responder {
                responder.send(applied);
            }
            if frees_entries {
                self.prepare_to_purge(index).await?;
            }
        }
        self.publish();
        Ok(())
    }

    /// openraft insists on a snapshot only at a start, if the log is purged and there has never been one.
    /// Otherwise it is told of the snapshot that `purge.rs` has stored.
    async fn try_create_snapshot_builder(&mut self, force: bool) -> Option<SnapshotBuilder> {
        let capture = force.then(|| self.capture());
        Some(SnapshotBuilder { store: self.store.clone(), capture })
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        SnapshotBuilder { store: self.store.clone(), capture: Some(self.capture()) }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, data: Bytes) -> io::Result<()> {
        self.finish_checkpoint().await?;
        loop {
            let store = self.store.clone();
            let data = data.clone();
            match self.store.storage.write(move |_| store.install_snapshot(&data)).await {
                Err(error) if error.downcast_ref().is_some_and(Error::is_disk_full) => {
                    tracing::warn!(%error, "cannot store the leader's snapshot yet");
                    tokio::time::sleep(DISK_FULL_BACKOFF).await;
                }
                installed => break installed.map_err(io::Error::other)?,
            }
        }
        tracing::debug!("installed the leader's snapshot");
        self.last = meta.last_log_id;
        self.membership = meta.last_membership.clone();
        self.publish();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        stored_snapshot(&self.store).await
    }
}

pub(super) struct SnapshotBuilder {
    store: Arc<Store>,
    /// `None` for the snapshot that is stored already.
    capture: Option<Capture>,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = Bytes;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        if let Some(capture) = self.capture.take() {
            let store = self.store.clone();
            let adopted =
                self.store.storage.write(move |_| store.adopt_as_snapshot(capture.to_checkpoint()));
            adopted.await.map_err(io::Error::other)?;
        }
        stored_snapshot(&self.store).await?.map_or_else(|| decode_snapshot(Bytes::new()), Ok)
    }
}

async fn stored_snapshot(store: &Store) -> io::Result<Option<Snapshot>> {
    let loaded = store.storage.blocking(|storage| {
        let encoded = storage.checkpoints.snapshot().map_err(with_next_step);
        encoded.map_err(io::Error::other)?.map(decode_snapshot).transpose()
    });
    loaded.await
}

/// Decodes the whole state, which may be megabytes.
pub(super) fn decode_snapshot(encoded: Bytes) -> io::Result<Snapshot> {
    let checkpoint = Checkpoint::decode(encoded.clone())?;
    Ok(Snapshot { meta: meta_of(&checkpoint)?, snapshot: encoded })
}
