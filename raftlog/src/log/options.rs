//! What the log's owner decides.

use std::sync::Arc;
use std::time::Duration;

use super::observe::Monitor;
use crate::WritePath;

/// How to open a log.
#[derive(Clone)]
pub struct Options {
    /// The size of new segments, up to [`Options::MAX_SEGMENT_BYTES`]. Old ones keep theirs.
    pub segment_bytes: u32,
    /// How bytes get into a segment.
    pub write_path: WritePath,
    /// How much of the newest written entries to keep on the heap for
    /// [`read_cached`](super::CommitLog::read_cached).
    pub cache_bytes: usize,
    /// How much of the newest flushed log to leave in the page cache. Older pages are given back,
    /// unless they have been read.
    pub keep_cached_bytes: u64,
    /// Whether a directory with no log gets an empty one, or is an error.
    pub may_create: bool,
    /// Told of every flush, and of a failure.
    pub monitor: Arc<dyn Monitor>,
}

impl Options {
    /// Positions in a segment are 32 bits wide.
    pub const MAX_SEGMENT_BYTES: u32 = 2 << 30;
}

impl Default for Options {
    fn default() -> Self {
        Self {
            segment_bytes: 256 << 20,
            write_path: WritePath::default(),
            cache_bytes: 8 << 20,
            keep_cached_bytes: 128 << 20,
            may_create: true,
            monitor: Arc::new(()),
        }
    }
}

/// When an append is to be flushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    /// As soon as it has been written, together with whatever else has been by then.
    Now,
    /// When the rule says so, or earlier if something after it must be flushed.
    Lazily(LazyFlush),
}

/// The rule for appends that nobody waits for. The rule of the latest append holds for all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LazyFlush {
    /// How often the flusher looks.
    pub interval: Duration,
    /// It flushes once this much is dirty,
    pub min_bytes: u64,
    /// or once the oldest dirty byte has waited this long.
    pub max_delay: Duration,
}
