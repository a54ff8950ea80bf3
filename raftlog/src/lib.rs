//! The commit log of raftlog. It knows nothing of openraft, tonic or tokio.
//!
//! - [`DataDir`] is a locked data directory, on disk or in memory.
//! - [`CommitLog`] stores numbered entries in memory-mapped segments, and tells an [`Observer`]
//!   when each append has been written and when it has been flushed.
//! - [`PartitionIndex`] maps partition offsets to the entries that hold them.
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
mod threads;

pub use checksum::extend_crc32c;
pub use data_dir::DataDir;
pub use disk::WritePath;
pub use entry::{Entry, EntryId, LogIndex, Vote};
pub use envelope::Format;
pub use error::{Error, Result};
pub use index::{Batch, Offset, PartitionId, PartitionIndex, Placement, Sorter, UnsavedRun};
pub use log::{
    CommitLog, Flush, FlushReport, Inspection, LazyFlush, LogView, Monitor, Observer, Options,
    Progress, Rewrite, SegmentReader, WriteReport,
};
pub use threads::IoMutex;

/// What a simulation puts in the place of the threads and the disk.
#[cfg(feature = "unstable-simulation")]
#[doc(hidden)]
pub mod simulation {
    pub use crate::disk::simulated::{Call, SimulatedDisk};
    pub use crate::threads::{Scheduler, set_scheduler};
}
