//! What is wanted of the archive for one partition.

use std::ops::Range;
use std::sync::Arc;

use raftlog_core::{Offset, PartitionId};
use raftlog_state::stored::ArchiveFile;

use crate::archive::garbage::Garbage;

#[derive(Clone)]
pub struct Task {
    pub partition: PartitionId,
    /// What is left to do.
    pub offsets: Range<Offset>,
    pub work: Work,
}

#[derive(Clone)]
pub enum Work {
    /// Takes all records below the end of the offsets out of the log, to the disks.
    Archive,
    /// Takes them to the bucket, from the log and from the disks.
    Upload,
    /// Writes the files with these offsets again, where they are.
    Rewrite,
    /// The same, without the garbage. Offsets that are still in the log go to the disks.
    Compact(Arc<Garbage>),
}

impl Work {
    /// Whether the partition's later tasks may go on if this one fails.
    pub fn stands_alone(&self) -> bool {
        matches!(self, Self::Rewrite)
    }
}

impl Task {
    pub fn below(partition: PartitionId, end: Offset, work: Work) -> Self {
        Self { partition, offsets: Offset(0)..end, work }
    }

    pub fn rewrite(file: &ArchiveFile) -> Self {
        Self { partition: file.partition(), offsets: file.offsets(), work: Work::Rewrite }
    }
}
