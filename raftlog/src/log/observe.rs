//! How the log reports what it has done.
//!
//! Callbacks run on the log's own threads, with no lock held. They must be quick.

use std::time::{Duration, Instant};

use crate::{Error, LogIndex};

/// Follows one append. It is queued together with the entries, so it cannot miss a step.
pub trait Observer: Send {
    /// The writer has taken the entries from the queue.
    fn write_began(&mut self, _at: Instant) {}

    /// The entries are in the page cache.
    fn written(&mut self, _report: &WriteReport) {}

    /// The entries, and all before them, are on the disk; or else the log has failed for good.
    fn flushed(self: Box<Self>, result: Result<Instant, &Error>);
}

/// Follows the log as a whole.
pub trait Monitor: Send + Sync {
    /// The writer has written all that it took from the queue.
    fn wrote(&self, _took: Duration) {}

    /// One group has been flushed.
    fn flushed(&self, _report: &FlushReport) {}

    /// No segment is allocated that would leave less of the disk free. The disk then counts as full.
    fn bytes_to_keep_free(&self) -> u64 {
        0
    }

    /// The next segment has been allocated, which has left so much of the disk free.
    fn allocated(&self, _free_bytes: Option<u64>) {}

    /// A write or sync has failed, and the log will take nothing more. Called at most once.
    fn failed(&self, _error: &Error) {}
}

impl Monitor for () {}

/// What the writer took from the queue at once, which may be several appends.
#[derive(Clone, Copy, Debug)]
pub struct WriteReport {
    /// When all of it was in the page cache.
    pub at: Instant,
    /// Page faults that needed no disk read.
    pub minor_faults: u64,
    /// Page faults that waited for a disk read.
    pub major_faults: u64,
}

/// One group that the flusher has synced.
#[derive(Clone, Copy, Debug)]
pub struct FlushReport {
    /// How many entries shared the sync. Zero, if it was only for a marker.
    pub entries: u64,
    /// The size of their frames.
    pub bytes: u64,
    /// How long the sync took.
    pub took: Duration,
}

/// The log's watermarks at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// The last entry in the page cache.
    pub written: Option<LogIndex>,
    /// The last entry on the disk.
    pub flushed: Option<LogIndex>,
    /// Appended and not yet written.
    pub queued_bytes: usize,
    /// Written and not yet flushed.
    pub dirty_bytes: u64,
    /// When the write that is now under way began.
    pub writing_since: Option<Instant>,
    /// When the sync that is now under way began.
    pub syncing_since: Option<Instant>,
    /// The next segment cannot be prepared for want of space.
    pub disk_full: bool,
    /// What can still be appended with no new blocks: the rest of the open segment and the next one,
    /// less what is queued.
    pub room_bytes: u64,
}

/// For an owner that learns the outcome from [`CommitLog::sync`](super::CommitLog::sync).
impl Observer for () {
    fn flushed(self: Box<Self>, _: Result<Instant, &Error>) {}
}
