//! How far the cleaner has got, and what it has been asked to do.
//!
//! The log can only lose its start. So the cleaner goes through the log in order. It takes what still lives to the
//! archive, and passes the entries with a *move*, which holds whatever could not go there. A move of the entries 100 to 199 says that these now hold nothing that lives:
//! the log starts at 200, and readers pass over all that the index has for earlier entries.
//!
//! A *boundary* is an entry that begins a segment on every node. Once the cleaner has passed a boundary,
//! every file before the boundary can be deleted, which is how an erasure meets its deadline.

use raftlog_core::LogIndex;

use crate::entry::moves::Move;
use crate::outcome::Applied;
use crate::stored::Boundary;
use crate::version::Version;
use crate::{ShardState, v1};

impl ShardState {
    /// The first entry that the log cannot do without.
    pub fn live_start(&self) -> LogIndex {
        if v1::has_cleaner(self.version) {
            return LogIndex(self.cleaning.start);
        }
        v1::live_start(self.retention.trimmed(), self.schedule.oldest_entry())
    }

    /// Whether the headers that begin with `raftlog:` have a meaning in a batch from this entry.
    pub fn has_system_headers(&self, origin: LogIndex) -> bool {
        origin >= self.system_headers_from()
    }

    /// The first entry for which [`Self::has_system_headers`] holds.
    pub fn system_headers_from(&self) -> LogIndex {
        v1::system_headers_from(self.version, LogIndex(self.cleaning.raised_at))
    }

    /// Tells the cleaner that `entry` has hidden records which the nodes' retention would have kept.
    pub(crate) fn note_hidden(&mut self, entry: LogIndex) {
        self.cleaning.hidden_before = entry.next().0;
    }

    /// Records that got their offsets up to `origin` have just been hidden, and must leave the log in time.
    pub(crate) fn start_deadline(&mut self, origin: LogIndex) {
        if self.version >= Version::THIRD {
            self.deadlines.note_hidden(origin, self.retention.clock_ms());
        }
    }

    /// Gives a deadline to whatever was hidden before the upgrade in `entry`.
    pub(crate) fn begin_deadlines(&mut self, entry: LogIndex) {
        let clock_ms = self.retention.clock_ms();
        self.deadlines.note_copies(LogIndex(self.cleaning.moves_end));
        if self.cleaning.hidden_before > 0 {
            self.deadlines.note_hidden(entry, clock_ms);
        }
        if self.cleaning.goal <= self.cleaning.start {
            self.archive.note_cleaned_for(self.cleaning.goal);
        }
        if !self.erasures.is_empty() {
            self.archive.note_erasure(clock_ms);
        }
    }

    /// A move has no effect unless it goes on where the last ended, and passes no pending batch.
    pub(crate) fn apply_move(&mut self, entry: LogIndex, moved: &Move<'_>) -> Applied {
        let end = moved.entries.end;
        if moved.entries.start != self.live_start() || end > entry {
            return Applied::Done;
        }
        if moved.is_loss {
            self.schedule.lose_before(end);
            let all = Vec::from_iter(self.topics.partitions().map(|partition| partition.id));
            self.topics.note_gaps(all);
        } else if self.schedule.oldest_entry().is_some_and(|pending| pending < end) {
            return Applied::Done;
        }
        // If nothing at all lives, the log does not need the move itself.
        let start = if moved.is_empty() && end == entry { entry.next() } else { end };
        self.cleaning.start = start.0;
        self.cleaning.moves_end = entry.next().0;
        self.forget_erasures();
        self.deadlines.pass(start);
        if self.version >= Version::THIRD && !moved.is_empty() {
            self.deadlines.note_copies(entry.next());
        }
        Applied::Moved
    }

    pub(crate) fn apply_boundary(&mut self, entry: LogIndex, boundary: Boundary) -> Applied {
        self.cleaning.last_boundary = entry.0;
        self.cleaning.last_boundary_clock_ms = boundary.clock_ms;
        if self.version >= Version::THIRD {
            self.deadlines.close_at(entry);
        }
        if boundary.is_goal {
            self.cleaning.goal = entry.0;
        }
        Applied::Done
    }
}
