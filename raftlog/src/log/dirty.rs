//! What the writer has written and the flusher has yet to sync.

use std::sync::Arc;
use std::time::Instant;

use super::frame::Position;
use super::observe::Observer;
use super::options::{Flush, LazyFlush};
use super::segment::OpenSegment;
use super::segment_file::Extent;

/// The unsynced bytes of one segment: from `start` to the end of `extent`.
pub(super) struct DirtyRange {
    pub(super) open: Arc<OpenSegment>,
    pub(super) start: Position,
    pub(super) extent: Extent,
    /// The segment that ended just before this one was begun, and its final extent.
    pub(super) follows: Option<(Arc<OpenSegment>, Extent)>,
}

/// What the flusher's next group will cover.
#[derive(Default)]
pub(super) struct Dirty {
    pub(super) ranges: Vec<DirtyRange>,
    /// One for each append.
    pub(super) observers: Vec<Box<dyn Observer>>,
    pub(super) entries: u64,
    since: Option<Instant>,
    /// `None` while nothing is dirty.
    pub(super) flush: Option<Flush>,
}

impl Dirty {
    pub(super) fn add(&mut self, range: DirtyRange) {
        self.since.get_or_insert_with(Instant::now);
        match self.ranges.last_mut() {
            Some(last) if last.extent.label == range.extent.label => last.extent = range.extent,
            _ => self.ranges.push(range),
        }
    }

    pub(super) fn schedule(&mut self, flush: Flush) {
        if self.flush != Some(Flush::Now) {
            self.flush = Some(flush);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.ranges.iter().map(|range| u64::from(range.extent.end) - u64::from(range.start)).sum()
    }

    pub(super) fn is_due(&self, rule: &LazyFlush) -> bool {
        self.bytes() >= rule.min_bytes
            || self.since.is_some_and(|since| since.elapsed() >= rule.max_delay)
    }
}
