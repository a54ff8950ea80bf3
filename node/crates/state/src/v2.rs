//! What only an unfinished upgrade from version 2 needs.
//!
//! A leader of version 2 applies the nodes' `retention.max_size` by a count of bytes in the state. This
//! build never reads that count. But until version 3 is active, a binary of version 2 may come back and open
//! this node's checkpoints, so the count is kept up exactly as that binary would keep it.

use raftlog_core::LogIndex;

use crate::ShardState;
use crate::entry::ENTRY_OVERHEAD_BYTES;
use crate::entry::request::AppendView;
use crate::stored::{self, SizeMark};
use crate::version::Version;

/// Marks are thinned out until they tell a size to within one part in this many.
const PRECISION: u64 = 64;
const MIN_STEP_BYTES: u64 = 1024;
const MARKS_BETWEEN_THINNINGS: usize = 128;

/// A running total of bytes, with marks of what the total was at some entries.
#[derive(Clone, Default)]
pub(crate) struct RetainedBytes(pub(crate) stored::RetainedBytes);

impl ShardState {
    pub(crate) fn count_entry_bytes(&mut self, entry: LogIndex, bytes: usize) {
        if self.version == Version::SECOND {
            self.retained_bytes.add(entry, bytes);
        }
    }

    pub(crate) fn count_batch_bytes(&mut self, entry: LogIndex, request: &AppendView<'_>) {
        let is_exempt = || {
            self.partition(request.partition)
                .is_some_and(|partition| partition.topic.settings.has_own_retention)
        };
        if self.version == Version::SECOND && !is_exempt() {
            self.retained_bytes.add(entry, request.encoded().len());
        }
    }
}

impl RetainedBytes {
    pub(crate) fn mark(&mut self, entry: LogIndex) {
        self.0.marks.push(SizeMark { entry: entry.0, total_bytes: self.0.total_bytes });
    }

    fn add(&mut self, entry: LogIndex, request_bytes: usize) {
        self.0.total_bytes += request_bytes as u64 + ENTRY_OVERHEAD_BYTES;
        let at_last_mark = self.0.marks.last().map_or(0, |mark| mark.total_bytes);
        if self.0.total_bytes - at_last_mark >= MIN_STEP_BYTES {
            self.mark(entry);
        }
        if self.0.marks.len() >= self.0.marks_kept as usize + MARKS_BETWEEN_THINNINGS {
            self.thin_out();
        }
    }

    pub(crate) fn trim(&mut self, through: LogIndex) {
        let passed = self.0.marks.partition_point(|mark| mark.entry <= through.0);
        self.0.marks.drain(..passed.saturating_sub(1));
    }

    fn thin_out(&mut self) {
        let mut kept: Vec<SizeMark> = Vec::with_capacity(self.0.marks.len());
        for &mark in &self.0.marks {
            let bytes_since = self.0.total_bytes - mark.total_bytes;
            if let [.., before, _] = kept[..]
                && mark.total_bytes - before.total_bytes < bytes_since / PRECISION
            {
                kept.pop();
            }
            kept.push(mark);
        }
        self.0.marks_kept = kept.len() as u32;
        self.0.marks = kept;
    }
}
