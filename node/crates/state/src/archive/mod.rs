//! The archive: the files that hold the records which have left the log.
//!
//! All topics share one log, which can only lose its start. So a record that outlives its neighbours is copied,
//! once, into an immutable file that belongs to its partition alone. Retention, compaction and erasure then cost
//! only that partition's files. A file is either on every node's disk, or in the bucket.
//!
//! ```text
//! offsets   0        400       700   900              1000
//!           | bucket | bucket  |     | disks          | the log ...
//!                               a gap                 ^ the archive's end
//! ```
//!
//! The state lists the files, and a file that is not listed means nothing. So Raft decides which files count, and
//! the bucket needs no conditional write.
//!
//! # The fence
//!
//! A file's name has the entry at which it was built. Each change moves the *fence* to its own entry, and a file that
//! was built before the fence is refused. So a file that is older than the fence and not listed never will be: it is
//! *garbage*. Any node may delete garbage, however stale its state is, and a deposed leader destroys nothing.

mod changes;
mod file;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use imbl::ordmap::DiffItem;
use imbl::{OrdMap, OrdSet};
use raftlog_core::{LogIndex, Offset, PartitionId};

use crate::stored::{self, ArchiveFile, ArchiveOwner, ArchiveProgress, ArchivedPartition, FileId};

pub type Files = OrdMap<FileId, Arc<ArchiveFile>>;

#[derive(Clone, Default)]
pub struct Archive {
    /// By partition and end offset.
    by_offset: OrdMap<(PartitionId, Offset), Arc<ArchiveFile>>,
    on_disks: Files,
    in_bucket: Files,
    partitions: OrdMap<PartitionId, ArchivedPartition>,
    sizes: OrdMap<PartitionId, Sizes>,
    total: Sizes,
    /// The partitions whose first file has records below their first offset.
    cut: OrdSet<PartitionId>,
    owners: Vec<ArchiveOwner>,
    progress: ArchiveProgress,
}

/// What some files take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    /// On each node's disk.
    pub local_bytes: u64,
    pub bucket_bytes: u64,
}

impl Sizes {
    fn share_of(&mut self, file: &ArchiveFile) -> &mut u64 {
        if file.is_in_bucket() { &mut self.bucket_bytes } else { &mut self.local_bytes }
    }
}

impl Archive {
    pub fn get(&self, id: FileId) -> Option<&Arc<ArchiveFile>> {
        self.on_disks.get(&id).or_else(|| self.in_bucket.get(&id))
    }

    pub fn on_disks(&self) -> &Files {
        &self.on_disks
    }

    pub fn in_bucket(&self) -> &Files {
        &self.in_bucket
    }

    pub fn files(&self) -> impl Iterator<Item = &Arc<ArchiveFile>> {
        self.by_offset.values()
    }

    /// The partition's files that end after `offset`, in order.
    pub fn files_from(
        &self,
        partition: PartitionId,
        offset: Offset,
    ) -> impl DoubleEndedIterator<Item = &Arc<ArchiveFile>> {
        let later = (partition, offset.plus(1))..=(partition, Offset(u64::MAX));
        self.by_offset.range(later).map(|(_, file)| file)
    }

    pub fn files_of(
        &self,
        partition: PartitionId,
    ) -> impl DoubleEndedIterator<Item = &Arc<ArchiveFile>> {
        self.files_from(partition, Offset(0))
    }

    /// All zero for a partition that has been neither archived nor compacted.
    pub fn partition(&self, id: PartitionId) -> ArchivedPartition {
        self.partitions.get(&id).copied().unwrap_or_default()
    }

    /// All that lives of the partition below this offset is in files, and the log's copies are dead.
    pub fn end_of(&self, partition: PartitionId) -> Offset {
        Offset(self.partitions.get(&partition).map_or(0, |archived| archived.end_offset))
    }

    pub fn sizes_of(&self, partition: PartitionId) -> Sizes {
        self.sizes.get(&partition).copied().unwrap_or_default()
    }

    pub fn sizes(&self) -> Sizes {
        self.total
    }

    /// The partitions whose first file has records below their first offset.
    pub fn cut_partitions(&self) -> impl Iterator<Item = PartitionId> {
        self.cut.iter().copied()
    }

    pub fn progress(&self) -> ArchiveProgress {
        self.progress
    }

    /// The files that are in the bucket here, and no longer in `later`. It costs only as much as has changed.
    pub fn dropped_from_bucket<'a>(
        &'a self,
        later: &'a Self,
    ) -> impl Iterator<Item = &'a Arc<ArchiveFile>> {
        self.in_bucket.diff(&later.in_bucket).filter_map(|item| match item {
            DiffItem::Remove(_, file) => Some(file),
            DiffItem::Add(..) | DiffItem::Update { .. } => None,
        })
    }

    /// Whether a leader may ever have built a file.
    pub fn has_been_opened(&self) -> bool {
        !self.owners.is_empty()
    }

    /// Whether no state, now or later, lists the file.
    pub fn is_garbage(&self, id: FileId) -> bool {
        id.built_at < self.progress.fence && self.get(id).is_none()
    }

    /// The id of the cluster under which a file is stored in the bucket. `None` for a file on the disks.
    pub fn owner_of(&self, file: &ArchiveFile) -> Option<&str> {
        let owner = self.owners.get((file.owner as usize).checked_sub(1)?)?;
        Some(&owner.cluster_id)
    }

    /// This cluster, and those that it was restored from.
    pub fn owners(&self) -> &[ArchiveOwner] {
        &self.owners
    }

    /// The files that are in the bucket under the id of another cluster than this one. They are the oldest there.
    pub fn inherited<'a>(
        &'a self,
        cluster_id: &'a str,
    ) -> impl Iterator<Item = &'a Arc<ArchiveFile>> {
        self.in_bucket.values().take_while(move |file| self.owner_of(file) != Some(cluster_id))
    }

    /// The last erasure that may be forgotten, as far as the files are concerned.
    pub(crate) fn clear_through(&self) -> LogIndex {
        LogIndex(if self.by_offset.is_empty() { u64::MAX } else { self.progress.cleared_through })
    }

    fn list(&mut self, file: Arc<ArchiveFile>) {
        for sizes in [self.sizes.entry(file.partition()).or_default(), &mut self.total] {
            *sizes.share_of(&file) += u64::from(file.bytes);
        }
        self.files_beside(&file).insert(file.id(), file.clone());
        self.by_offset.insert((file.partition(), file.offsets().end), file);
    }

    fn unlist(&mut self, file: &ArchiveFile) {
        for sizes in [self.sizes.entry(file.partition()).or_default(), &mut self.total] {
            *sizes.share_of(file) -= u64::from(file.bytes);
        }
        self.files_beside(file).remove(&file.id());
        self.by_offset.remove(&(file.partition(), file.offsets().end));
    }

    fn files_beside(&mut self, file: &ArchiveFile) -> &mut Files {
        if file.is_in_bucket() { &mut self.in_bucket } else { &mut self.on_disks }
    }

    pub(crate) fn to_stored(&self) -> stored::Archive {
        stored::Archive {
            files: self.files().map(|file| **file).collect(),
            partitions: self.partitions.values().copied().collect(),
            owners: self.owners.clone(),
            progress: Some(self.progress),
        }
    }

    pub(crate) fn from_stored(stored: stored::Archive) -> Self {
        let stored::Archive { files, partitions, owners, progress } = stored;
        let mut archive =
            Self { owners, progress: progress.unwrap_or_default(), ..Self::default() };
        files.into_iter().for_each(|file| archive.list(file.into()));
        for partition in partitions {
            let id = PartitionId(partition.partition);
            archive.cut.extend(partition.cut_since_ms.map(|_| id));
            archive.partitions.insert(id, partition);
        }
        archive
    }
}
