//! Which parts of the log hold hidden records, and since when.
//!
//! Nodes end their segments at different entries, and agree only at boundaries. So a hidden record has left every
//! disk once the cleaner has passed the next boundary after it. The entries between two boundaries are a *stretch*,
//! and each stretch remembers when the first of its records was hidden.
//!
//! With one retention for all topics, a stretch dies whole soon after that, and nothing is copied. Otherwise its
//! deadline comes, and the cleaner takes what still lives there to the archive.

use raftlog_core::LogIndex;

use crate::size::Size;
use crate::stored::{self, Stretch};

/// Beyond this, the two oldest stretches become one.
const MAX_STRETCHES: Size = Size::new("stretches", 1024, 3);

/// It stays empty before cluster version 3.
#[derive(Clone, Default)]
pub struct Deadlines(pub(crate) stored::Deadlines);

fn earlier(left: Option<u64>, right: Option<u64>) -> Option<u64> {
    left.into_iter().chain(right).min()
}

impl Stretch {
    /// Whether it has held a hidden record for `wait_ms`, or a compacted topic's time has come.
    pub fn is_due(&self, clock_ms: u64, wait_ms: u64) -> bool {
        let by_age_ms = self.hidden_since_ms.map(|since_ms| since_ms.saturating_add(wait_ms));
        earlier(by_age_ms, self.due_ms).is_some_and(|due_ms| due_ms <= clock_ms)
    }

    pub fn has_deadline(&self) -> bool {
        self.hidden_since_ms.is_some() || self.due_ms.is_some()
    }
}

impl Deadlines {
    /// The stretches that end with a boundary which the cleaner has yet to pass, oldest first.
    pub fn closed(&self) -> &[Stretch] {
        &self.0.closed
    }

    /// The entries after the last boundary.
    pub fn open(&self) -> Stretch {
        self.0.open.unwrap_or_default()
    }

    pub fn are_pending(&self) -> bool {
        self.open().has_deadline() || self.closed().iter().any(Stretch::has_deadline)
    }

    /// Records that got their offsets up to `origin` have been hidden.
    pub(crate) fn note_hidden(&mut self, origin: LogIndex, clock_ms: u64) {
        if let Some(stretch) = self.last_holding(origin) {
            stretch.hidden_since_ms.get_or_insert(clock_ms);
        }
    }

    pub(crate) fn note_superseded(&mut self, origin: LogIndex, due_ms: u64) {
        if let Some(stretch) = self.last_holding(origin) {
            stretch.due_ms = earlier(stretch.due_ms, Some(due_ms));
        }
    }

    /// The last stretch that may have a copy of a record from `origin`, unless all such have been passed.
    fn last_holding(&mut self, origin: LogIndex) -> Option<&mut Stretch> {
        let stored::Deadlines { closed, open, passed, copies_end } = &mut self.0;
        let end = origin.next().0.max(*copies_end);
        let later = closed.iter_mut().find(|stretch| stretch.end >= end);
        (end > *passed).then(|| later.unwrap_or_else(|| open.get_or_insert_default()))
    }

    /// A move with records ends before `end`.
    pub(crate) fn note_copies(&mut self, end: LogIndex) {
        self.0.copies_end = end.0;
    }

    pub(crate) fn close_at(&mut self, boundary: LogIndex) {
        let stored::Deadlines { closed, open, .. } = &mut self.0;
        closed.push(Stretch { end: boundary.0, ..open.take().unwrap_or_default() });
        if closed.len() > MAX_STRETCHES.get() {
            let oldest = closed.remove(0);
            closed[0].hidden_since_ms = earlier(closed[0].hidden_since_ms, oldest.hidden_since_ms);
            closed[0].due_ms = earlier(closed[0].due_ms, oldest.due_ms);
        }
    }

    /// Nothing lives before `start` any more.
    pub(crate) fn pass(&mut self, start: LogIndex) {
        let count = self.0.closed.partition_point(|stretch| stretch.end <= start.0);
        if let Some(last) = self.0.closed.drain(..count).next_back() {
            self.0.passed = last.end;
        }
    }
}
