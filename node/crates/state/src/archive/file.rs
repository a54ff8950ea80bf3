//! What the state knows of one file of the archive, and the file's name.

use std::fmt;
use std::ops::Range;

use raftlog_core::{LogIndex, Offset, PartitionId};

use crate::stored::{ArchiveFile, FileId};

impl FileId {
    /// The id that [`fmt::Display`] writes as this name.
    pub fn parse(name: &str) -> Option<Self> {
        let (built_at, random) = name.strip_suffix(".arc")?.split_once('-')?;
        let id = Self {
            built_at: built_at.parse().ok()?,
            random: u64::from_str_radix(random, 16).ok()?,
        };
        (id.to_string() == name).then_some(id)
    }
}

/// The file's name, on a disk and in the bucket.
impl fmt::Display for FileId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:020}-{:016x}.arc", self.built_at, self.random)
    }
}

impl ArchiveFile {
    pub fn id(&self) -> FileId {
        self.id.unwrap_or_default()
    }

    pub fn partition(&self) -> PartitionId {
        PartitionId(self.partition)
    }

    pub fn offsets(&self) -> Range<Offset> {
        Offset(self.first_offset)..Offset(self.end_offset)
    }

    /// Erasures hide the file's records as if they were in this entry.
    pub fn built_at(&self) -> LogIndex {
        LogIndex(self.id().built_at)
    }

    pub fn is_in_bucket(&self) -> bool {
        self.owner > 0
    }
}
