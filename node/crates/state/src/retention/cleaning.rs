//! How far the cleaner has got, and what it has been asked to do.
//!
//! The log can only lose its start. So the cleaner goes through it in order, and each move says that
//! some more entries hold nothing that lives. Readers pass over all that the index has for those.

use raftlog_core::LogIndex;

use crate::ShardState;
use crate::entry::moves::Move;
use crate::outcome::Applied;
use crate::stored::Boundary;
use crate::version::Version;

impl ShardState {
    /// The first entry that the log cannot do without.
    pub fn live_start(&self) -> LogIndex {
        if self.version > Version::FIRST {
            return LogIndex(self.cleaning.start);
        }
        let after_trim = self.retention.trimmed().map_or(LogIndex(0), LogIndex::next);
        self.schedule.by_entry().next().map_or(after_trim, |(_, held)| held.entry.min(after_trim))
    }

    /// Whether the headers that begin with `raftlog:` have a meaning in a batch from this entry.
    pub fn has_system_headers(&self, origin: LogIndex) -> bool {
        origin >= self.system_headers_from()
    }

    pub fn system_headers_from(&self) -> LogIndex {
        LogIndex(if self.version > Version::FIRST { self.cleaning.raised_at + 1 } else { u64::MAX })
    }

    pub(crate) fn note_hidden(&mut self, entry: LogIndex) {
        self.cleaning.hidden_before = entry.next().0;
    }

    /// A move has no effect unless it goes on where the last ended, and passes no pending batch.
    pub(crate) fn apply_move(&mut self, entry: LogIndex, moved: &Move<'_>) -> Applied {
        let end = moved.entries.end;
        if moved.entries.start != self.live_start() || end > entry {
            return Applied::Done;
        } else if moved.is_loss {
            self.schedule.retain(|held| held.entry >= end);
            let all = Vec::from_iter(self.topics.partitions().map(|partition| partition.id));
            self.topics.note_gaps(all);
        } else if self.schedule.by_entry().next().is_some_and(|(_, held)| held.entry < end) {
            return Applied::Done;
        }
        // If it leaves nothing at all, the log does not need the move itself.
        let start = if moved.is_empty() && end == entry { entry.next() } else { end };
        self.cleaning.start = start.0;
        self.cleaning.moves_end = entry.next().0;
        self.erasures.forget_up_to(start);
        Applied::Moved
    }

    pub(crate) fn apply_boundary(&mut self, entry: LogIndex, boundary: Boundary) -> Applied {
        self.cleaning.last_boundary = entry.0;
        self.cleaning.last_boundary_clock_ms = boundary.clock_ms;
        if boundary.is_goal {
            self.cleaning.goal = entry.0;
        }
        Applied::Done
    }
}
