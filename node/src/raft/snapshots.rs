//! The snapshot: the ledger at the place where the log begins.
//!
//! The records stay where the log store put them, so a snapshot cannot stand in for the entries
//! that it covers. It is therefore never later than the last trim. A node that installs it gets
//! every retained record by ordinary replication. Segments end at different entries on each node,
//! so each moves its own snapshot up to its own latest checkpoint that the trim has passed.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use openraft::RaftSnapshotBuilder;
use parking_lot::Mutex;
use prost::Message;
use raftlog_core::{Error, Excerpt, LogIndex};

use super::Replica;
use super::checkpoints::{Checkpoints, next_entry};
use super::convert::meta_of;
use super::types::{Snapshot, Types};
use crate::alarm::with_next_step;
use crate::blocking::blocking;
use crate::ledger::Ledger;
use crate::pb::stored::Checkpoint;
use crate::topics::Topics;

const PURGE_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Snapshots {
    pub(super) topics: Arc<Topics>,
    pub(super) checkpoints: Checkpoints,
    /// The first entry after the snapshot. Held while the snapshot is replaced.
    start: Arc<Mutex<LogIndex>>,
}

/// A snapshot and the log after it, which retention cannot take away.
pub struct Pinned {
    /// Encoded. Empty if the log begins at its very first entry.
    pub snapshot: Bytes,
    pub start: LogIndex,
    pub log: Excerpt,
}

pub fn snapshot_of(encoded: Bytes) -> io::Result<Snapshot> {
    Ok(Snapshot { meta: meta_of(&Checkpoint::decode(encoded.clone())?)?, snapshot: encoded })
}

/// On every node: deletes what trims have made dispensable.
pub(super) async fn purge_after_trims(replica: Arc<Replica>) {
    let mut applied = replica.topics.applied.subscribe();
    loop {
        tokio::time::sleep(PURGE_INTERVAL).await;
        let dispensable = replica.topics.ledger().dispensable();
        let purged = replica.topics.log.purged().map(|id| id.index);
        let passed = |last: &LogIndex| Some(*last) > purged && Some(*last) <= dispensable;
        let candidates: Vec<_> =
            replica.topics.index.run_ends().into_iter().filter(passed).collect();
        if candidates.is_empty() {
            applied.changed().await.ok();
            continue;
        }
        let snapshots = replica.snapshots.clone();
        match blocking(move || snapshots.advance(&candidates)).await {
            // Raft's own watcher reports it if Raft has stopped.
            Ok(true) => drop(replica.raft.trigger().snapshot().await),
            Ok(false) => {}
            Err(error) if error.downcast_ref().is_some_and(Error::is_disk_full) => {
                tracing::warn!(%error, "cannot delete old segments yet");
            }
            Err(error) => return replica.alarm.raise(format!("{error:#}")),
        }
    }
}

impl Snapshots {
    pub(super) fn new(topics: Arc<Topics>, checkpoints: Checkpoints, start: LogIndex) -> Self {
        Self { topics, checkpoints, start: Arc::new(Mutex::new(start)) }
    }

    /// Blocks.
    pub fn pin(&self) -> Result<Pinned> {
        self.topics.log.sync()?;
        let start = self.start.lock();
        let snapshot = self.checkpoints.snapshot()?.unwrap_or_default();
        Ok(Pinned { snapshot, start: *start, log: self.topics.log.excerpt() })
    }

    pub(super) async fn current(&self) -> io::Result<Option<Snapshot>> {
        let checkpoints = self.checkpoints.clone();
        let encoded = blocking(move || checkpoints.snapshot()).await;
        let encoded = encoded.map_err(|error| io::Error::other(with_next_step(error)))?;
        encoded.map(snapshot_of).transpose()
    }

    /// Replaces all state with a leader's snapshot, and returns its digest. Blocks.
    pub(super) fn install(&self, encoded: &[u8]) -> Result<u64> {
        let checkpoint = Checkpoint::decode(encoded)?;
        let mut start = self.start.lock();
        // openraft takes an installed snapshot to mean that every earlier append is flushed.
        self.topics.log.sync()?;
        self.checkpoints.store_snapshot(encoded)?;
        *start = next_entry(&checkpoint);
        let stored = checkpoint.ledger.unwrap_or_default();
        let mut ledger = Ledger::from_stored(stored.clone());
        ledger.begin_after(&stored);
        self.topics.replace_ledger(ledger);
        self.topics.index.keep(*start..*start)?;
        self.checkpoints.keep(|_| false).map(|()| checkpoint.digest)
    }

    /// Adopts the latest of these checkpoints that is on the disk. Returns whether one was.
    fn advance(&self, candidates: &[LogIndex]) -> Result<bool> {
        let found =
            candidates.iter().rev().find_map(|&last| self.checkpoints.load(last).transpose());
        found.map_or(Ok(false), |checkpoint| self.adopt(checkpoint?).map(|()| true))
    }

    /// Makes one of this node's own checkpoints its snapshot, unless it has a later one.
    fn adopt(&self, checkpoint: Checkpoint) -> Result<()> {
        let mut start = self.start.lock();
        if next_entry(&checkpoint) >= *start {
            self.checkpoints.store_snapshot(&checkpoint.encode_to_vec())?;
            *start = next_entry(&checkpoint);
            self.topics.ledger().begin_after(&checkpoint.ledger.unwrap_or_default());
            self.topics.index.purge_before(*start)?;
            self.checkpoints.keep(|last| last >= *start)?;
        }
        Ok(())
    }
}

pub struct SnapshotBuilder {
    pub(super) snapshots: Snapshots,
    /// `None` for the snapshot that is stored already.
    pub(super) checkpoint: Option<Checkpoint>,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = Bytes;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        if let Some(checkpoint) = self.checkpoint.take() {
            let snapshots = self.snapshots.clone();
            blocking(move || snapshots.adopt(checkpoint)).await.map_err(io::Error::other)?;
        }
        self.snapshots.current().await?.map_or_else(|| snapshot_of(Bytes::new()), Ok)
    }
}
