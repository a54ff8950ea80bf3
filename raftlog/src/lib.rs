//! The commit log of raftlog, and the index into it. It knows nothing of openraft, tonic or tokio.
//!
//! A shard keeps all that it has in one log of numbered *entries*. The same entries are Raft's log and
//! the records of every partition, so a record is written to the disk once, and one sync serves all
//! partitions. [`CommitLog`] stores the entries in memory-mapped segments. An append returns at once,
//! and an [`Observer`] is told when the entries have been written and when they have been flushed.
//! The log's promise is that a flushed entry survives any crash, and that a damaged one is reported
//! and never served.
//!
//! Readers ask for a partition's offset, and not for an entry. [`PartitionIndex`] maps the one to the
//! other: for example, offsets 200 to 249 of partition 3 are in entry 9,041. The index is only a
//! cache, which applying the log again rebuilds.
//!
//! Both live in a [`DataDir`]: a locked directory, on disk or in memory.
//!
//! A method whose docs say that it *blocks* may wait for the disk. No other does.

mod checksum;
mod data_dir;
mod disk;
mod entry;
mod envelope;
mod error;
mod index;
mod log;
mod shelf;
mod threads;

pub use checksum::{crc32c_of, extend_crc32c, join_crc32c};
pub use data_dir::DataDir;
pub use disk::WritePath;
pub use entry::{Entry, EntryId, LogIndex, Vote};
pub use envelope::Format;
pub use error::{Error, Result};
pub use index::{
    Batch, KeyHash, Offset, PartitionId, PartitionIndex, Placement, Sorter, UnsavedRun,
};
pub use log::{
    CommitLog, Flush, FlushReport, Inspection, LazyFlush, LogView, Monitor, Observer, Options,
    Progress, Rewrite, SegmentReader, WriteReport,
};
pub use shelf::{Shelf, ShelvedFile};
pub use threads::{IoMutex, Latch};

/// What a simulation puts in the place of the threads and the disk.
#[cfg(feature = "unstable-simulation")]
#[doc(hidden)]
pub mod simulation {
    pub use crate::disk::simulated::{Call, SimulatedDisk};
    pub use crate::threads::{Scheduler, set_scheduler};
}
