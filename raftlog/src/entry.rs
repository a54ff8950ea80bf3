//! What the log stores: entries, their ids, and the vote.

use std::fmt;

use bytes::{Buf, BufMut, Bytes, TryGetError};

/// An entry's place in the log. Raft gives the same index to another entry after a truncation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LogIndex(pub u64);

impl LogIndex {
    /// The index that follows.
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    /// An optional index as one number: how many entries there are up to and including it.
    pub(crate) fn to_count(index: Option<Self>) -> u64 {
        index.map_or(0, |index| index.next().0)
    }

    pub(crate) fn from_count(count: u64) -> Option<Self> {
        count.checked_sub(1).map(Self)
    }
}

impl fmt::Display for LogIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Names one entry for ever: no two different entries have the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryId {
    /// The term of the leader that proposed it.
    pub term: u64,
    /// That leader's node id.
    pub leader: u64,
    /// Its place in the log.
    pub index: LogIndex,
}

impl EntryId {
    pub(crate) const ZERO: Self = Self { term: 0, leader: 0, index: LogIndex(0) };

    pub(crate) fn put(&self, out: &mut impl BufMut) {
        out.put_u64_le(self.index.0);
        out.put_u64_le(self.term);
        out.put_u64_le(self.leader);
    }

    pub(crate) fn take(input: &mut impl Buf) -> Result<Self, TryGetError> {
        let index = LogIndex(input.try_get_u64_le()?);
        Ok(Self { index, term: input.try_get_u64_le()?, leader: input.try_get_u64_le()? })
    }
}

/// One entry. The log never looks inside the body.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Which entry this is.
    pub id: EntryId,
    /// At most [`Entry::MAX_BODY_BYTES`]. When read from a segment, it borrows the mapping.
    pub body: Bytes,
}

impl Entry {
    /// The largest body. It fits the smallest segment that a node accepts.
    pub const MAX_BODY_BYTES: usize = 15 << 20;
}

/// The node that this one voted for, which it must never forget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vote {
    /// The election's term.
    pub term: u64,
    /// The candidate's node id.
    pub candidate: u64,
    /// A majority is known to have voted the same way.
    pub won: bool,
}
