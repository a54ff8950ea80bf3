//! The entries that a run of the index covers. They name the run's file, and seed its checksums.

use crate::LogIndex;

/// The entries that a run covers, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub(super) first: LogIndex,
    pub(super) last: LogIndex,
}

impl Span {
    pub(super) fn file_name(self) -> String {
        format!("{:020}-{:020}.idx", self.first.0, self.last.0)
    }

    pub(super) fn parse(name: &str) -> Option<Self> {
        let (first, last) = name.strip_suffix(".idx")?.split_once('-')?;
        let span =
            Self { first: LogIndex(first.parse().ok()?), last: LogIndex(last.parse().ok()?) };
        (span.file_name() == name).then_some(span)
    }

    /// Binds an item to its file and its place there.
    pub(super) fn checksum(self, slot: usize, fields: &[u8]) -> u32 {
        crc32c::crc32c_append((self.last.0 as u32).rotate_left(16) ^ slot as u32, fields)
    }
}
