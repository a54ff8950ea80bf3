//! The commit log of raftlog. It knows nothing of openraft, tonic or tokio.
//!
//! - [`Folder`] is a locked data folder, on disk or in memory.
//! - [`CommitLog`] stores numbered entries in memory-mapped segments, and tells an [`Observer`]
//!   when each append has been written and when it has been flushed.
//! - [`TopicIndex`] maps topic offsets to the entries that hold them.
//!
//! A method whose docs say that it *blocks* may wait for the disk. No other does.

mod disk;
mod document;
mod entry;
mod error;
mod folder;
mod index;
mod log;

pub use disk::WritePath;
pub use document::Format;
pub use entry::{Entry, EntryId, LogIndex, Vote};
pub use error::{Error, Result};
pub use folder::Folder;
pub use index::{Batch, Offset, TopicId, TopicIndex, UnsavedRun};
pub use log::{
    CommitLog, Examination, Excerpt, Flush, FlushReport, Inspection, LazyFlush, Monitor, Observer,
    Options, Progress, Rewrite, WriteReport,
};
