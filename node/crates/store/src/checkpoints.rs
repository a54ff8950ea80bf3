//! The state on disk: checkpoints at the ends of the index's runs, and the snapshot.
//!
//! Checkpoints are caches that spare a start from applying the whole log. The snapshot is not: it
//! is the state just before the log's first entry, and nothing else holds it. Every method blocks.
//!
//! If the state that openraft finds at a start is ahead of the log, it purges the whole log. So a
//! checkpoint is written only after its entry is flushed, and is checked against the log again
//! before it is used.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use prost::Message;
use raftlog_core::{
    CommitLog, DataDir, EntryId, Error, Format, LogIndex, LogView, PartitionIndex, Vote,
};
use raftlog_state::stored::Checkpoint;

const FORMAT: Format = Format { magic: *b"RLOGCKPT", version: 1 };
const DIR: &str = "checkpoints";
const SNAPSHOT: &str = "snapshot";
/// Another node's snapshot, which this node has fetched and the next opening installs.
const FETCHED: &str = "snapshot.borrowed";

/// Between two checkpoints that are kept lies this many times as much log as one of them takes.
const LOG_PER_CHECKPOINT: u64 = 16;
/// The newest may turn out to be damaged.
const NEWEST_KEPT: usize = 2;

pub struct Checkpoints {
    root: DataDir,
    dir: DataDir,
    /// The snapshot's file has been loaded or stored.
    has_snapshot: AtomicBool,
    /// The entry after the latest checkpoint that has been written, or given up.
    settled_end: AtomicU64,
}

/// Where a start resumes.
pub struct Restored {
    pub snapshot: Checkpoint,
    /// The snapshot itself, if no checkpoint after it is usable.
    pub latest: Checkpoint,
    pub index: PartitionIndex,
}

/// The first entry that a checkpoint does not cover.
pub fn next_entry(checkpoint: &Checkpoint) -> LogIndex {
    checkpoint.last.map_or(LogIndex(0), |last| LogIndex(last.index).next())
}

fn file_name(last: LogIndex) -> String {
    format!("{:020}.ckpt", last.0)
}

fn last_entry_in(name: &str) -> Option<LogIndex> {
    let last = LogIndex(name.get(..20)?.parse().ok()?);
    (name == file_name(last)).then_some(last)
}

/// Of checkpoints in log order, those between the oldest and the newest that are too close to the
/// one before them. `bytes_after` is how much log follows an entry.
fn too_close(
    stored: &[LogIndex],
    min_bytes_apart: u64,
    bytes_after: impl Fn(LogIndex) -> u64,
) -> Vec<LogIndex> {
    let Some((&oldest, others)) = stored[..stored.len().saturating_sub(NEWEST_KEPT)].split_first()
    else {
        return Vec::new();
    };
    let mut after_kept = bytes_after(oldest);
    let is_too_close = |last: &LogIndex| {
        let after = bytes_after(*last);
        let is_too_close = after_kept - after < min_bytes_apart;
        if !is_too_close {
            after_kept = after;
        }
        is_too_close
    };
    others.iter().copied().filter(is_too_close).collect()
}

/// Checks the snapshot and each checkpoint in a stopped node's directory, and changes nothing.
pub fn inspect_checkpoints(root: &DataDir) -> Result<Vec<Result<()>>> {
    let dir = root.existing_child(DIR);
    let names = dir.list()?.into_iter().filter(|name| name.ends_with(".ckpt"));
    let files = names.map(|name| dir.load(&name, FORMAT)).chain([root.load(SNAPSHOT, FORMAT)]);
    let check = |file: raftlog_core::Result<Bytes>| Ok(Checkpoint::decode(file?).map(drop)?);
    Ok(files.filter_map(Result::transpose).map(check).collect())
}

impl Checkpoints {
    pub fn open(root: &DataDir) -> Result<Self> {
        Ok(Self {
            root: root.clone(),
            dir: root.child(DIR)?,
            has_snapshot: AtomicBool::new(false),
            settled_end: AtomicU64::new(0),
        })
    }

    /// For a stopped node's folder. Unlike [`Self::open`], it creates nothing.
    pub(crate) fn inspect(root: &DataDir) -> Self {
        Self {
            root: root.clone(),
            dir: root.existing_child(DIR),
            has_snapshot: AtomicBool::new(false),
            settled_end: AtomicU64::new(0),
        }
    }

    pub fn restore(&self, log: &CommitLog) -> Result<Restored> {
        let mut snapshot = Checkpoint::decode(self.snapshot()?.unwrap_or_default())?;
        if let Some(encoded) = self.fetched()? {
            let fetched = Checkpoint::decode(encoded)?;
            if let Some(last) = fetched.last.filter(|last| last.index >= next_entry(&snapshot).0) {
                prepare_for_snapshot(log, last.into())?;
                self.root.move_over(FETCHED, SNAPSHOT)?;
                self.has_snapshot.store(true, Ordering::Release);
                snapshot = fetched;
            } else {
                self.root.remove(FETCHED)?;
            }
        }
        let start = next_entry(&snapshot);
        if let Some(purged) = log.purged().filter(|purged| purged.index >= start) {
            let path = self.root.path(SNAPSHOT);
            bail!("{} is missing or old: it must cover entry {}", path.display(), purged.index);
        }
        // The last process may have died between storing the snapshot and purging.
        if let Some(last) = snapshot.last {
            log.purge(last.into())?;
        }

        let index = PartitionIndex::open(&self.root, start)?;
        let mut candidates = index.run_ends().into_iter().rev();
        let latest = candidates.find_map(|last| self.load_if_sound(last, log).transpose());
        let latest = latest.transpose()?.unwrap_or_else(|| snapshot.clone());
        index.keep(start..next_entry(&latest))?;
        self.settled_end.store(next_entry(&latest).0, Ordering::Release);
        let run_ends = index.run_ends();
        self.keep(|last| run_ends.binary_search(&last).is_ok())?;
        Ok(Restored { snapshot, latest, index })
    }

    /// A damaged file is dropped. The repair that fetched it runs again, and fetches another.
    fn fetched(&self) -> raftlog_core::Result<Option<Bytes>> {
        match self.root.load(FETCHED, FORMAT) {
            Err(error) if error.is_damage() => {
                tracing::warn!(%error, "doing without a borrowed snapshot");
                self.root.remove(FETCHED).map(|()| None)
            }
            loaded => loaded,
        }
    }

    fn load_if_sound(&self, last: LogIndex, log: &CommitLog) -> Result<Option<Checkpoint>> {
        let Some(checkpoint) = self.load(last)? else { return Ok(None) };
        let id = match log.id_of(last) {
            // An earlier checkpoint will do. Applying from there has the entry repaired.
            Err(error) if error.is_damage() => None,
            id => id?,
        };
        let recorded = checkpoint.last.map(EntryId::from);
        Ok((id.is_some() && id == recorded).then_some(checkpoint))
    }

    /// `None` if there is no such checkpoint, or it is damaged.
    pub(crate) fn load(&self, last: LogIndex) -> Result<Option<Checkpoint>> {
        match self.dir.load(&file_name(last), FORMAT) {
            Ok(payload) => Ok(payload.map(Checkpoint::decode).transpose()?),
            Err(error @ (Error::Damaged { .. } | Error::UnknownVersion { .. })) => {
                tracing::warn!(%error, "doing without a checkpoint");
                Ok(None)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Fails as on a full disk, if it would leave less than `kept_bytes` free.
    pub(crate) fn store(
        &self,
        last: LogIndex,
        encoded: &[u8],
        kept_bytes: u64,
    ) -> raftlog_core::Result<()> {
        self.root.check_room(encoded.len() as u64, kept_bytes)?;
        // Someone may have deleted the caches meanwhile.
        self.root.child(DIR)?.store(&file_name(last), FORMAT, encoded)
    }

    /// Keeps the checkpoints of a large state to a fraction of the log's size. Each takes about
    /// `bytes`.
    pub(crate) fn thin_out(&self, bytes: u64, log: &LogView) -> raftlog_core::Result<()> {
        let bytes_after = |last: LogIndex| log.bytes_from(last.next());
        let surplus = too_close(&self.stored()?, LOG_PER_CHECKPOINT * bytes, bytes_after);
        surplus.into_iter().try_for_each(|last| self.dir.remove(&file_name(last)))
    }

    /// The log is flushed up to `last`, and its checkpoint has been written or never will be.
    pub(crate) fn settle(&self, last: LogIndex) {
        self.settled_end.fetch_max(last.next().0, Ordering::AcqRel);
    }

    pub fn is_settled(&self, last: LogIndex) -> bool {
        last.0 < self.settled_end.load(Ordering::Acquire)
    }

    /// In log order.
    pub(crate) fn stored(&self) -> raftlog_core::Result<Vec<LogIndex>> {
        Ok(self.dir.list()?.iter().filter_map(|name| last_entry_in(name)).collect())
    }

    /// Deletes every checkpoint that is not wanted.
    pub(crate) fn keep(&self, is_wanted: impl Fn(LogIndex) -> bool) -> raftlog_core::Result<()> {
        for name in self.dir.list()? {
            if last_entry_in(name.trim_end_matches(".draft")).is_some_and(|last| !is_wanted(last)) {
                self.dir.remove(&name)?;
            }
        }
        Ok(())
    }

    /// The snapshot, still encoded. `None` only if there has never been one.
    ///
    /// A deleted file is an error. Told that there is no snapshot, openraft would have one built from
    /// the latest state, and the log would lose all the records before that.
    pub fn snapshot(&self) -> Result<Option<Bytes>> {
        let is_expected = self.has_snapshot.load(Ordering::Acquire);
        if is_expected {
            self.require_snapshot()?;
        }
        let snapshot = self.root.load(SNAPSHOT, FORMAT).context("cannot read the snapshot")?;
        let path = self.root.path(SNAPSHOT);
        ensure!(snapshot.is_some() || !is_expected, "{} has just been deleted", path.display());
        self.has_snapshot.fetch_or(snapshot.is_some(), Ordering::Release);
        Ok(snapshot)
    }

    /// Fails if the snapshot's file has been deleted.
    pub fn require_snapshot(&self) -> raftlog_core::Result<()> {
        self.root.require(SNAPSHOT)
    }

    pub fn store_snapshot(&self, encoded: &[u8]) -> Result<()> {
        self.store_making_room(SNAPSHOT, encoded)?;
        self.has_snapshot.store(true, Ordering::Release);
        Ok(())
    }

    /// Keeps another node's snapshot for the next opening.
    pub fn store_fetched(&self, encoded: &[u8]) -> raftlog_core::Result<()> {
        self.store_making_room(FETCHED, encoded)
    }

    /// A new snapshot is what lets segments go. So on a full disk the checkpoints make way for it.
    fn store_making_room(&self, name: &str, snapshot: &[u8]) -> raftlog_core::Result<()> {
        match self.root.store(name, FORMAT, snapshot) {
            Err(error) if error.is_disk_full() => {
                self.keep(|_| false)?;
                self.root.store(name, FORMAT, snapshot)
            }
            stored => stored,
        }
    }
}

/// Does to the log what Raft would before it installed a snapshot that ends with `last`.
fn prepare_for_snapshot(log: &CommitLog, last: EntryId) -> raftlog_core::Result<()> {
    if log.vote().is_none_or(|vote| (vote.term, vote.candidate) < (last.term, last.leader)) {
        log.save_vote(Vote { term: last.term, candidate: last.leader, won: true })?;
    }
    match log.id_of(last.index) {
        Ok(Some(own)) if own != last => log.truncate(last.index),
        Err(error) if !error.is_damage() => Err(error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use raftlog_core::simulation::SimulatedDisk;

    use super::*;

    #[test]
    fn checkpoints_make_way_for_a_borrowed_snapshot() {
        let disk = SimulatedDisk::default();
        let checkpoints =
            Checkpoints::open(&disk.open_data_dir("/data".as_ref()).unwrap()).unwrap();
        let kept_bytes = 0;
        checkpoints.store(LogIndex(7), b"an old state", kept_bytes).unwrap();
        disk.leave_free(Some(0));
        checkpoints.store_fetched(b"a new state").unwrap();
        assert_eq!(checkpoints.fetched().unwrap().unwrap(), "a new state");
    }

    #[test]
    fn a_snapshot_that_is_deleted_is_not_taken_for_none() {
        let dir = tempfile::tempdir().unwrap();
        let root = DataDir::open(dir.path()).unwrap();
        let writer = Checkpoints::open(&root).unwrap();
        let reader = Checkpoints::open(&root).unwrap();
        assert_eq!(writer.snapshot().unwrap(), None);
        writer.store_snapshot(b"state").unwrap();
        assert_eq!(reader.snapshot().unwrap().unwrap(), "state");

        std::fs::remove_file(root.path(SNAPSHOT)).unwrap();
        for checkpoints in [writer, reader] {
            let error = checkpoints.snapshot().unwrap_err().to_string();
            assert!(error.contains("snapshot is missing"), "{error}");
        }
    }

    #[test]
    fn thinning_spaces_out_the_checkpoints_between_the_oldest_and_the_two_newest() {
        let stored: Vec<LogIndex> = (1..=10).map(LogIndex).collect();
        let surplus =
            |min_bytes_apart| too_close(&stored, min_bytes_apart, |last| 1000 - 100 * last.0);
        assert_eq!(surplus(100), []);
        assert_eq!(surplus(300), [2, 3, 5, 6, 8].map(LogIndex));
        assert_eq!(surplus(u64::MAX), stored[1..8]);
    }
}
