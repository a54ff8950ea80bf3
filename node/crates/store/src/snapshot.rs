//! The snapshot: the state at the place where the log begins.
//!
//! Records stay in the log, so a snapshot cannot stand in for the entries that it covers. It is
//! therefore never later than the first entry that lives, and a node that installs it gets every
//! retained record by ordinary replication. Segments end at different entries on each node, so each
//! node moves its own snapshot up to the end of its own last segment that the cleaner has passed.
//!
//! Every method here blocks.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use bytes::Bytes;
use prost::Message;
use raftlog_core::{LogIndex, LogView, UnsavedRun};
use raftlog_runtime::env::Instant;
use raftlog_state::ShardState;
use raftlog_state::archive::{Archive, Files};
use raftlog_state::stored::{Checkpoint, CheckpointVersion};
use raftlog_state::version::Version;

use crate::Store;
use crate::checkpoints::next_entry;
use crate::clock::LocalClock;

/// More than a state at all its limits takes.
pub const MAX_SNAPSHOT_BYTES: usize = 1 << 30;

/// A snapshot and the log after it, which retention cannot take away.
pub struct Pinned {
    /// Encoded. Empty if the log begins at its very first entry.
    pub snapshot: Bytes,
    pub start: LogIndex,
    /// This entry is applied, and late enough that nothing lives in the entries before `start`.
    pub last: Option<LogIndex>,
    pub log: LogView,
    /// As it is after `last`. Its files on the disks stay here, but those in the bucket may go.
    pub archive: Archive,
    _held: Arc<Files>,
}

/// The marker that a directory needs before it stores this snapshot.
pub fn version_of_snapshot(encoded: &[u8]) -> Result<Version, prost::DecodeError> {
    let state = CheckpointVersion::decode(encoded)?.state.unwrap_or_default();
    Ok(Version::from_field(state.version))
}

impl Store {
    /// Saves a run of the index, and the checkpoint at its end. Both are caches, so they are given up
    /// where the disk has no room for them beside the next snapshot, and applying goes on.
    pub fn save_checkpoint(
        &self,
        last: LogIndex,
        run: &UnsavedRun,
        checkpoint: Checkpoint,
    ) -> raftlog_core::Result<()> {
        let checkpoints = &self.storage.checkpoints;
        self.log().sync_through(last)?;
        let encoded = checkpoint.encode_to_vec();
        drop(checkpoint);
        let bytes = encoded.len() as u64;
        self.storage.health.set_state_bytes(bytes);
        let snapshot_room_bytes = self.storage.health.snapshot_room_bytes();
        let save = || {
            self.index.save(run, snapshot_room_bytes)?;
            // A checkpoint must leave room for the next segment too.
            checkpoints.store(last, &encoded, snapshot_room_bytes + self.log().segment_bytes())?;
            checkpoints.thin_out(bytes, &self.log().view())
        };
        match save() {
            Err(error) if error.is_disk_full() => {
                tracing::warn!(
                    "the disk has no room for a checkpoint, so the next start takes longer"
                );
            }
            saved => saved?,
        }
        checkpoints.settle(last);
        Ok(())
    }

    pub fn pin_snapshot(&self) -> Result<Pinned> {
        let start = self.snapshot_end.lock();
        ensure!(self.is_complete(), "this node is still catching up");
        // The state is a moment ahead of what is published as applied.
        let applied = *self.applied.borrow();
        let (archive, last, _held) = {
            let state = self.state();
            let last = applied
                .map(|applied| applied.max(LogIndex(self.last_entry.load(Ordering::Relaxed))));
            (state.archive.clone(), last, self.files.hold(state.archive.on_disks().clone()))
        };
        self.log().sync()?;
        let snapshot = self.storage.checkpoints.snapshot()?.unwrap_or_default();
        Ok(Pinned { snapshot, start: *start, last, log: self.log().view(), archive, _held })
    }

    /// Replaces all state with a leader's snapshot.
    pub fn install_snapshot(&self, encoded: &[u8]) -> Result<()> {
        let checkpoints = &self.storage.checkpoints;
        let checkpoint = Checkpoint::decode(encoded)?;
        let mut start = self.snapshot_end.lock();
        // openraft takes an installed snapshot to mean that every earlier append is flushed.
        self.log().sync()?;
        checkpoints.store_snapshot(encoded)?;
        self.storage.health.set_state_bytes(encoded.len() as u64);
        *start = next_entry(&checkpoint);
        *self.log_start.lock() = *start;

        let state = ShardState::from_stored(checkpoint.state.unwrap_or_default());
        *self.ticked_at.lock() = Instant::now();
        *self.clock.lock() = LocalClock::at(state.retention.clock_ms());
        self.active_version.raise_to(state.version());
        // A large state takes long to free, so that is done without the lock.
        let mut locked = self.state();
        let replaced = std::mem::replace(&mut *locked, state);
        self.last_entry.store(start.0.saturating_sub(1), Ordering::Relaxed);
        drop(locked);
        self.archive_changed.notify_one();
        drop(replaced);
        self.digests.reset(checkpoint.last, checkpoint.digest);
        self.index.keep(*start..*start)?;
        self.watchers.wake_all();
        Ok(checkpoints.keep(|_| false)?)
    }

    /// Adopts the latest of these checkpoints that is on the disk, and returns its last entry.
    pub fn advance_snapshot(&self, candidates: &[LogIndex]) -> Result<Option<LogIndex>> {
        for &last in candidates.iter().rev() {
            if let Some(checkpoint) = self.storage.checkpoints.load(last)? {
                return self.adopt_as_snapshot(checkpoint).map(|()| Some(last));
            }
        }
        Ok(None)
    }

    /// Makes one of this node's own checkpoints its snapshot, unless the snapshot is later.
    pub fn adopt_as_snapshot(&self, checkpoint: Checkpoint) -> Result<()> {
        let checkpoints = &self.storage.checkpoints;
        let mut start = self.snapshot_end.lock();
        if next_entry(&checkpoint) >= *start {
            checkpoints.store_snapshot(&checkpoint.encode_to_vec())?;
            *start = next_entry(&checkpoint);
            *self.log_start.lock() = *start;
            self.index.purge_before(*start)?;
            checkpoints.keep(|last| last >= *start)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use raftlog_core::simulation::SimulatedDisk;

    use super::*;
    use crate::test_store::{TestStore, append};

    #[tokio::test]
    async fn a_run_of_the_index_leaves_the_room_for_a_snapshot() {
        let disk = SimulatedDisk::default();
        let dir = disk.open_data_dir("/data".as_ref()).unwrap();
        let mut test = TestStore::in_dir(&dir, LogIndex(0)).await;
        // The long name makes the state larger than the run.
        test.commit([append(&"t".repeat(200), "key", 1)]);
        let store = &test.store;
        let state = Some(store.state().to_stored());
        let checkpoint = Checkpoint { state, ..Checkpoint::default() };
        let room_bytes = 2 * checkpoint.encoded_len() as u64;
        let run = store.index.cut(LogIndex(0));

        disk.leave_free(Some(room_bytes + 1));
        store.save_checkpoint(LogIndex(0), &run, checkpoint).unwrap();
        assert!(dir.existing_child("index").list().unwrap().is_empty());
    }
}
