//! openraft's state machine: gives committed batches their offsets, and copies none of them.
//!
//! The records stay where the log store put them, so a snapshot cannot stand in for the entries
//! that it covers. It is therefore taken where the log is to *begin*, and not at the last applied
//! entry. A node that installs it gets every retained record by ordinary replication.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::{EntryPayload, RaftSnapshotBuilder};
use parking_lot::Mutex;
use prost::Message;
use raftlog_core::{CommitLog, Folder, LogIndex};
use tokio::task::JoinHandle;

use super::checkpoints::{Checkpoints, Restored, next_entry};
use super::convert::{id_to_stored, membership_to_stored, meta_of};
use super::digests::Digests;
use super::types::{LogId, Snapshot, SnapshotMeta, StoredMembership, Types};
use crate::alarm::Alarm;
use crate::blocking::blocking;
use crate::ledger::Ledger;
use crate::ledger::command::AppendCommand;
use crate::pb::stored::Checkpoint;
use crate::topics::Topics;

/// A run of the index ends with its segment, or sooner if it has this many batches on the heap.
const RUN_BATCHES: usize = 128 << 10;
const DISK_FULL_PAUSE: Duration = Duration::from_secs(1);

pub struct StateMachine {
    stores: Stores,
    alarm: Alarm,
    last: Option<LogId>,
    membership: StoredMembership,
    digests: Arc<Digests>,
    /// The checkpoint that is being written. There is at most one.
    saving: Option<JoinHandle<()>>,
}

#[derive(Clone)]
struct Stores {
    topics: Arc<Topics>,
    checkpoints: Checkpoints,
    /// The first entry after the snapshot. Held while the snapshot is replaced.
    start: Arc<Mutex<LogIndex>>,
}

impl StateMachine {
    /// Resumes from the latest usable checkpoint. Blocks.
    pub fn open(folder: &Folder, log: Arc<CommitLog>, alarm: Alarm) -> Result<Self> {
        let checkpoints = Checkpoints::open(folder)?;
        let Restored { snapshot, latest, index } = checkpoints.restore(&log)?;
        let start = Arc::new(Mutex::new(next_entry(&snapshot)));
        let SnapshotMeta { last_log_id: last, last_membership: membership } = meta_of(&latest)?;
        let digests = Arc::<Digests>::default();
        digests.reset(latest.last, latest.digest);
        let mut ledger = Ledger::from_stored(latest.ledger.unwrap_or_default());
        ledger.begin_after(&snapshot.ledger.unwrap_or_default());
        let topics = Arc::new(Topics::new(log, index, ledger));
        let stores = Stores { topics, checkpoints, start };
        let machine = Self { stores, alarm, last, membership, digests, saving: None };
        machine.publish();
        Ok(machine)
    }

    pub fn topics(&self) -> Arc<Topics> {
        self.stores.topics.clone()
    }

    pub fn digests(&self) -> Arc<Digests> {
        self.digests.clone()
    }

    fn publish(&self) {
        self.stores.topics.applied.send_replace(self.last.map(|last| LogIndex(last.index)));
    }

    fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            last: self.last.map(id_to_stored),
            membership_entry: self.membership.log_id().map(id_to_stored),
            membership: Some(membership_to_stored(self.membership.membership())),
            ledger: Some(self.stores.topics.ledger().to_stored()),
            digest: self.digests.latest().map_or(0, |digest| digest.value),
        }
    }

    /// The entry to end a run with, if `next` should begin a new one.
    fn run_end(&self, next: LogIndex) -> Option<LogIndex> {
        let Topics { index, log, .. } = &*self.stores.topics;
        let (first, batches) = index.uncut();
        let is_due = batches >= RUN_BATCHES || log.segment_start(next) > Some(first);
        self.last.map(|last| LogIndex(last.index)).filter(|&last| is_due && last >= first)
    }

    async fn begin_checkpoint(&mut self, last: LogIndex) -> io::Result<()> {
        self.finish_checkpoint().await?;
        let (stores, alarm) = (self.stores.clone(), self.alarm.clone());
        let (run, checkpoint) = (stores.topics.index.cut(last), self.checkpoint());
        let save = Arc::new(move || {
            stores.topics.log.sync()?;
            stores.topics.index.save(&run)?;
            stores.checkpoints.store(last, &checkpoint.encode_to_vec())
        });
        self.saving = Some(tokio::spawn(async move {
            loop {
                let save = save.clone();
                match blocking(move || save()).await {
                    Ok(()) => return,
                    Err(error) if error.is_disk_full() => {
                        tracing::warn!(%error, "cannot write a checkpoint yet");
                        tokio::time::sleep(DISK_FULL_PAUSE).await;
                    }
                    Err(error) => return alarm.raise(error),
                }
            }
        }));
        Ok(())
    }

    async fn finish_checkpoint(&mut self) -> io::Result<()> {
        match self.saving.take() {
            Some(saving) => Ok(saving.await?),
            None => Ok(()),
        }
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
            if let Some(last) = self.run_end(index) {
                self.begin_checkpoint(last).await?;
            }
            let mut body = Bytes::new();
            let applied = match entry.payload {
                EntryPayload::Blank => None,
                EntryPayload::Membership(membership) => {
                    self.membership = StoredMembership::new(Some(entry.log_id), membership);
                    None
                }
                EntryPayload::Normal(proposal) => {
                    body = proposal.body;
                    let command = AppendCommand::parse(&body).map_err(io::Error::other)?;
                    Some(self.stores.topics.apply(index, &command))
                }
            };
            self.last = Some(entry.log_id);
            self.digests.absorb(id_to_stored(entry.log_id), &body, applied);
            responder.into_iter().for_each(|responder| responder.send(applied));
        }
        self.publish();
        Ok(())
    }

    /// openraft insists on a snapshot only when it has purged up to the last applied entry.
    /// Otherwise it is taken at the latest checkpoint, and the log keeps everything after that.
    async fn try_create_snapshot_builder(&mut self, force: bool) -> Option<SnapshotBuilder> {
        if force {
            return Some(self.get_snapshot_builder().await);
        }
        let loaded = self.finish_checkpoint().await.map_err(anyhow::Error::from);
        let (stores, last) = (self.stores.clone(), self.stores.topics.index.run_ends().pop()?);
        let checkpoint =
            blocking(move || loaded.and_then(|()| stores.checkpoints.load(last))).await;
        let checkpoint = checkpoint.inspect_err(|error| self.alarm.raise(error)).ok()??;
        Some(SnapshotBuilder { stores: self.stores.clone(), checkpoint })
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        SnapshotBuilder { stores: self.stores.clone(), checkpoint: self.checkpoint() }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, data: Bytes) -> io::Result<()> {
        self.finish_checkpoint().await?;
        let stores = self.stores.clone();
        let digest = blocking(move || stores.install(&data)).await.map_err(io::Error::other)?;
        self.digests.reset(meta.last_log_id.map(id_to_stored), digest);
        (self.last, self.membership) = (meta.last_log_id, meta.last_membership.clone());
        self.publish();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let checkpoints = self.stores.checkpoints.clone();
        let encoded = blocking(move || checkpoints.snapshot()).await.map_err(io::Error::other)?;
        encoded.map(snapshot_of).transpose()
    }
}

pub fn snapshot_of(encoded: Bytes) -> io::Result<Snapshot> {
    Ok(Snapshot { meta: meta_of(&Checkpoint::decode(encoded.clone())?)?, snapshot: encoded })
}

impl Stores {
    /// Replaces all state with a leader's snapshot, and returns its digest.
    fn install(&self, encoded: &[u8]) -> Result<u64> {
        let checkpoint = Checkpoint::decode(encoded)?;
        let mut start = self.start.lock();
        // openraft takes an installed snapshot to mean that every earlier append is flushed.
        self.topics.log.sync()?;
        self.checkpoints.store_snapshot(encoded)?;
        *start = next_entry(&checkpoint);

        let stored = checkpoint.ledger.unwrap_or_default();
        let mut ledger = Ledger::from_stored(stored.clone());
        ledger.begin_after(&stored);
        *self.topics.ledger() = ledger;
        self.topics.index.keep(*start..*start)?;
        self.checkpoints.keep(&[]).map(|()| checkpoint.digest)
    }

    /// Makes one of this node's own checkpoints its snapshot, unless it has a later one.
    fn adopt(&self, checkpoint: Checkpoint) -> Result<Bytes> {
        let encoded = checkpoint.encode_to_vec();
        let mut start = self.start.lock();
        if next_entry(&checkpoint) >= *start {
            self.checkpoints.store_snapshot(&encoded)?;
            *start = next_entry(&checkpoint);
            self.topics.ledger().begin_after(&checkpoint.ledger.unwrap_or_default());
            self.topics.index.purge_before(*start)?;
            self.checkpoints.keep(&self.topics.index.run_ends())?;
        }
        Ok(encoded.into())
    }
}

pub struct SnapshotBuilder {
    stores: Stores,
    checkpoint: Checkpoint,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = Bytes;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let (stores, checkpoint) = (self.stores.clone(), self.checkpoint.clone());
        snapshot_of(blocking(move || stores.adopt(checkpoint)).await.map_err(io::Error::other)?)
    }
}
