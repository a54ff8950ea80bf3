//! openraft's state machine: gives committed batches their offsets, and copies none of them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use openraft::EntryPayload;
use openraft::storage::{EntryResponder, RaftStateMachine};
use prost::Message;
use raftlog_core::{CommitLog, DataDir, Error, LogIndex};
use tokio::task::JoinHandle;

use super::checkpoints::{Checkpoints, Restored, next_entry};
use super::convert::{id_to_stored, membership_to_stored, meta_of};
use super::digests::Digests;
use super::snapshots::{SnapshotBuilder, Snapshots};
use super::types::{LogId, Snapshot, SnapshotMeta, StoredMembership, Types};
use crate::blocking::blocking;
use crate::state::ShardState;
use crate::state::command::Command;
use crate::store::Store;
use crate::types::exit::ExitSignal;
use crate::types::pb::stored::Checkpoint;
use crate::types::pb::stored::control::Kind;
use crate::types::version::SharedVersion;

/// A run of the index ends with its segment, or sooner if it has this many batches on the heap.
const RUN_BATCHES: usize = 128 << 10;
const DISK_FULL_BACKOFF: Duration = Duration::from_secs(1);

pub struct StateMachine {
    topics: Arc<Store>,
    snapshots: Snapshots,
    alarm: ExitSignal,
    last: Option<LogId>,
    membership: StoredMembership,
    digests: Arc<Digests>,
    /// The checkpoint that is being written. There is at most one.
    saving: Option<JoinHandle<()>>,
}

impl StateMachine {
    /// Resumes from the latest usable checkpoint. Blocks.
    pub fn open(
        folder: &DataDir,
        log: Arc<CommitLog>,
        alarm: ExitSignal,
        active_version: SharedVersion,
    ) -> Result<Self> {
        let checkpoints = Checkpoints::open(folder)?;
        let Restored { snapshot, latest, index } = checkpoints.restore(&log)?;
        let start = next_entry(&snapshot);
        let SnapshotMeta { last_log_id: last, last_membership: membership } = meta_of(&latest)?;
        let digests = Arc::<Digests>::default();
        digests.reset(latest.last, latest.digest);
        let mut state = ShardState::from_stored(latest.state.unwrap_or_default());
        state.begin_after(&snapshot.state.unwrap_or_default());
        let topics = Arc::new(Store::new(log, index, state, active_version));
        let snapshots = Snapshots::new(topics.clone(), checkpoints, start);
        let machine = Self { topics, snapshots, alarm, last, membership, digests, saving: None };
        machine.publish();
        Ok(machine)
    }

    pub fn snapshots(&self) -> Snapshots {
        self.snapshots.clone()
    }

    pub fn digests(&self) -> Arc<Digests> {
        self.digests.clone()
    }

    fn publish(&self) {
        self.topics.applied.send_replace(self.last.map(|last| LogIndex(last.index)));
    }

    fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            last: self.last.map(id_to_stored),
            membership_entry: self.membership.log_id().map(id_to_stored),
            membership: Some(membership_to_stored(self.membership.membership())),
            state: Some(self.topics.state().to_stored()),
            digest: self.digests.latest().map_or(0, |digest| digest.value),
        }
    }

    /// The entry to end a run with, if `next` should begin a new one.
    fn run_end(&self, next: LogIndex) -> Option<LogIndex> {
        let Store { index, log, .. } = &*self.topics;
        let (first, batches) = index.uncut();
        let is_due = batches >= RUN_BATCHES || log.segment_start(next) > Some(first);
        self.last.map(|last| LogIndex(last.index)).filter(|&last| is_due && last >= first)
    }

    async fn begin_checkpoint(&mut self, last: LogIndex) -> io::Result<()> {
        self.finish_checkpoint().await?;
        let (stores, alarm) = (self.snapshots.clone(), self.alarm.clone());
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
                        tokio::time::sleep(DISK_FULL_BACKOFF).await;
                    }
                    Err(error) => return alarm.raise(error),
                }
            }
        }));
        Ok(())
    }

    /// The log is purged only up to a checkpoint, and deleted only by whole segments. Under load
    /// both come by themselves. A log that is slow or quiet needs them made.
    async fn prepare_to_purge(&mut self, trim: LogIndex) -> io::Result<()> {
        let Some(trimmed) = self.topics.state().retention.trimmed() else { return Ok(()) };
        self.topics.log.roll_past(trimmed);
        if trimmed == trim { self.begin_checkpoint(trim).await } else { Ok(()) }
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
            let (mut body_crc32c, mut is_trim) = (0, false);
            let applied = match entry.payload {
                EntryPayload::Blank => None,
                EntryPayload::Membership(membership) => {
                    self.membership = StoredMembership::new(Some(entry.log_id), membership);
                    None
                }
                EntryPayload::Normal(proposal) => {
                    // This comes first, since reading in order brings the body into the cache.
                    // Parsing hops from record to record, and would wait for memory at each.
                    body_crc32c = crc32c::crc32c(&proposal.body);
                    let command = Command::parse(&proposal.body).map_err(io::Error::other)?;
                    is_trim = matches!(command, Command::Control(Kind::Trim(_)));
                    Some(self.topics.apply(index, &command))
                }
            };
            self.last = Some(entry.log_id);
            self.digests.absorb(id_to_stored(entry.log_id), body_crc32c, applied);
            responder.into_iter().for_each(|responder| responder.send(applied));
            if is_trim {
                self.prepare_to_purge(index).await?;
            }
        }
        self.publish();
        Ok(())
    }

    /// openraft insists on a snapshot only when it has purged up to the last applied entry.
    /// Otherwise it is told of the one that retention has stored.
    async fn try_create_snapshot_builder(&mut self, force: bool) -> Option<SnapshotBuilder> {
        let checkpoint = force.then(|| self.checkpoint());
        Some(SnapshotBuilder { snapshots: self.snapshots.clone(), checkpoint })
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        SnapshotBuilder { snapshots: self.snapshots.clone(), checkpoint: Some(self.checkpoint()) }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, data: Bytes) -> io::Result<()> {
        self.finish_checkpoint().await?;
        let digest = loop {
            let (snapshots, data) = (self.snapshots.clone(), data.clone());
            match blocking(move || snapshots.install(&data)).await {
                Err(error) if error.downcast_ref().is_some_and(Error::is_disk_full) => {
                    tracing::warn!(%error, "cannot store the leader's snapshot yet");
                    tokio::time::sleep(DISK_FULL_BACKOFF).await;
                }
                installed => break installed.map_err(io::Error::other)?,
            }
        };
        self.digests.reset(meta.last_log_id.map(id_to_stored), digest);
        (self.last, self.membership) = (meta.last_log_id, meta.last_membership.clone());
        self.publish();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        self.snapshots.current().await
    }
}
