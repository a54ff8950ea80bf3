//! The snapshot: the state at the place where the log begins.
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
use raftlog_core::{Error, LogIndex, LogView};
use tokio::sync::watch;

use super::Replica;
use super::checkpoints::{Checkpoints, next_entry};
use super::convert::meta_of;
use super::types::{Snapshot, Types};
use crate::blocking::blocking;
use crate::state::ShardState;
use crate::store::Store;
use crate::types::exit::with_next_step;
use crate::types::pb::stored::{Checkpoint, CheckpointVersion};
use crate::types::version::Version;

const PURGE_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Snapshots {
    pub(super) topics: Arc<Store>,
    pub(super) checkpoints: Checkpoints,
    /// The first entry after the snapshot. Held while the snapshot is replaced.
    start: Arc<Mutex<LogIndex>>,
}

/// A snapshot and the log after it, which retention cannot take away.
pub struct Pinned {
    /// Encoded. Empty if the log begins at its very first entry.
    pub snapshot: Bytes,
    pub start: LogIndex,
    pub log: LogView,
}

/// Decodes the whole state, which may be megabytes.
pub fn snapshot_of(encoded: Bytes) -> io::Result<Snapshot> {
    Ok(Snapshot { meta: meta_of(&Checkpoint::decode(encoded.clone())?)?, snapshot: encoded })
}

/// The marker that a directory needs before it stores this snapshot. Bytes that do not decode are
/// refused wherever they are used.
pub fn version_of_snapshot(encoded: &[u8]) -> Version {
    let state = CheckpointVersion::decode(encoded).ok().and_then(|checkpoint| checkpoint.state);
    Version::from_field(state.map_or(0, |state| state.version))
}

/// On every node: deletes what trims have made purgeable_index.
///
/// On a leader, a purge waits for the followers that still need its entries. They get one interval
/// to take them. After that, `overdue_purge` fails their streams.
pub(super) async fn purge_after_trims(
    replica: Arc<Replica>,
    overdue_purge: watch::Sender<LogIndex>,
) {
    let mut applied = replica.topics.applied.subscribe();
    // The last entry of the snapshot that this task adopted last.
    let mut adopted = None;
    // Raft's own watcher reports it if Raft has stopped.
    let purge_up_to_the_snapshot = async || replica.raft.trigger().snapshot().await.ok();
    loop {
        tokio::time::sleep(PURGE_INTERVAL).await;
        let purged = replica.topics.log.purged().map(|id| id.index);
        let overdue = adopted.filter(|&last| Some(last) > purged);
        if let Some(last) = overdue {
            overdue_purge.send_replace(last);
            // openraft ignores a trigger that comes while it still reads an earlier snapshot.
            purge_up_to_the_snapshot().await;
        }

        let purgeable_index = replica.topics.state().purgeable_index();
        let passed = |last: &LogIndex| Some(*last) > purged && Some(*last) <= purgeable_index;
        let candidates: Vec<_> =
            replica.topics.index.run_ends().into_iter().filter(passed).collect();
        if candidates.is_empty() {
            if overdue.is_none() {
                applied.changed().await.ok();
            }
            continue;
        }
        let snapshots = replica.snapshots.clone();
        match blocking(move || snapshots.advance(&candidates)).await {
            Ok(Some(last)) => {
                adopted = Some(last);
                purge_up_to_the_snapshot().await;
            }
            Ok(None) => {}
            Err(error) if error.downcast_ref().is_some_and(Error::is_disk_full) => {
                tracing::warn!(%error, "cannot delete old segments yet");
            }
            Err(error) => return replica.alarm.raise(format!("{error:#}")),
        }
    }
}

impl Snapshots {
    pub(super) fn new(topics: Arc<Store>, checkpoints: Checkpoints, start: LogIndex) -> Self {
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
        blocking(move || {
            let encoded = checkpoints.snapshot().map_err(with_next_step);
            encoded.map_err(io::Error::other)?.map(snapshot_of).transpose()
        })
        .await
    }

    /// Replaces all state with a leader's snapshot, and returns its digest. Blocks.
    pub(super) fn install(&self, encoded: &[u8]) -> Result<u64> {
        let checkpoint = Checkpoint::decode(encoded)?;
        let mut start = self.start.lock();
        // openraft takes an installed snapshot to mean that every earlier append is flushed.
        self.topics.log.sync()?;
        self.checkpoints.store_snapshot(encoded)?;
        *start = next_entry(&checkpoint);
        let stored = checkpoint.state.unwrap_or_default();
        let mut state = ShardState::from_stored(stored.clone());
        state.begin_after(&stored);
        self.topics.replace_state(state);
        self.topics.index.keep(*start..*start)?;
        self.checkpoints.keep(|_| false).map(|()| checkpoint.digest)
    }

    /// Adopts the latest of these checkpoints that is on the disk, and returns its last entry.
    fn advance(&self, candidates: &[LogIndex]) -> Result<Option<LogIndex>> {
        for &last in candidates.iter().rev() {
            if let Some(checkpoint) = self.checkpoints.load(last)? {
                return self.adopt(checkpoint).map(|()| Some(last));
            }
        }
        Ok(None)
    }

    /// Makes one of this node's own checkpoints its snapshot, unless it has a later one.
    fn adopt(&self, checkpoint: Checkpoint) -> Result<()> {
        let mut start = self.start.lock();
        if next_entry(&checkpoint) >= *start {
            self.checkpoints.store_snapshot(&checkpoint.encode_to_vec())?;
            *start = next_entry(&checkpoint);
            self.topics.state().begin_after(&checkpoint.state.unwrap_or_default());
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
