//! The manifest: the list of segments that make up the log.
//!
//! No entry is reported flushed before the manifest lists its segment, so a segment that is not
//! listed holds nothing that anyone was promised. Only the last segment can be open. The others
//! are sealed: their end is recorded here, and whatever lies above it is ignored.

use std::num::NonZeroU32;

use bytes::{Buf, BufMut, TryGetError};

use super::frame::{Position, Salt};
use super::segment_file::{Extent, SegmentId, SegmentLabel};
use crate::{DataDir, EntryId, Error, Format, LogIndex, Result};

pub(super) const NAME: &str = "manifest";
const FORMAT: Format = Format { magic: *b"RLOGMANI", version: 1 };

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Manifest {
    /// In log order, with no gap between them.
    pub(super) segments: Vec<Extent>,
    /// The size of the last segment's file, if it is open. Its extent is then only a lower bound.
    pub(super) open_bytes: Option<NonZeroU32>,
    /// Entries up to this one are gone, even where their bytes are still in a segment.
    pub(super) purged: Option<EntryId>,
    pub(super) committed: Option<LogIndex>,
    /// No segment with this id or a higher one has ever been listed.
    pub(super) next_segment: SegmentId,
}

pub(super) fn missing(dir: &DataDir) -> Error {
    let needed_for = "this folder has held a log, and the manifest lists its segments".into();
    Error::Missing { path: dir.path(NAME), needed_for }
}

impl Manifest {
    /// Ends the log at `extent`, which seals it. Later segments are dropped.
    pub(super) fn seal(&mut self, extent: Extent) {
        self.segments.retain(|listed| listed.label.id < extent.label.id);
        self.segments.push(extent);
        self.open_bytes = None;
    }

    /// Adds an open segment. The one before it must have been sealed.
    pub(super) fn open(&mut self, extent: Extent, file_bytes: u32) {
        self.segments.push(extent);
        self.open_bytes = NonZeroU32::new(file_bytes);
        self.next_segment = extent.label.id.next();
    }

    pub(super) fn clear(&mut self) {
        self.segments.clear();
        self.open_bytes = None;
    }

    /// Drops the sealed segments that hold nothing after `purged`.
    pub(super) fn purge(&mut self, purged: EntryId) {
        self.segments.drain(..self.segments_within(purged));
        if self.purged.is_none_or(|earlier| earlier.index < purged.index) {
            self.purged = Some(purged);
        }
    }

    /// Whether [`Manifest::purge`] has something to do.
    pub(super) fn lags_behind(&self, purged: EntryId) -> bool {
        self.purged.is_none_or(|own| own.index < purged.index) || self.segments_within(purged) > 0
    }

    /// How many sealed segments hold nothing after `purged`.
    fn segments_within(&self, purged: EntryId) -> usize {
        let sealed = self.segments.len() - usize::from(self.open_bytes.is_some());
        self.segments[..sealed].partition_point(|extent| extent.last.index <= purged.index)
    }

    pub(super) fn last_sealed(&self) -> Option<SegmentId> {
        let open_segments = usize::from(self.open_bytes.is_some());
        self.segments.iter().nth_back(open_segments).map(|extent| extent.label.id)
    }

    pub(super) fn lists(&self, id: SegmentId) -> bool {
        self.segments.binary_search_by_key(&id, |extent| extent.label.id).is_ok()
    }

    pub(super) fn store(&self, dir: &DataDir) -> Result<()> {
        dir.store(NAME, FORMAT, &self.encode())
    }

    pub(super) fn load(dir: &DataDir) -> Result<Option<Self>> {
        let Some(payload) = dir.load(NAME, FORMAT)? else { return Ok(None) };
        let manifest = Self::decode(&payload).ok().filter(Self::is_consistent);
        let damage = || Error::damaged(&dir.path(NAME), 0, "it does not describe a log");
        manifest.map(Some).ok_or_else(damage)
    }

    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_u32_le(self.open_bytes.map_or(0, NonZeroU32::get));
        out.put_u8(self.purged.is_some().into());
        self.purged.unwrap_or(EntryId::ZERO).put(&mut out);
        out.put_u64_le(LogIndex::to_count(self.committed));
        out.put_u64_le(self.next_segment.0);
        for extent in &self.segments {
            out.put_u64_le(extent.label.id.0);
            out.put_u32_le(extent.label.salt.0);
            out.put_u32_le(extent.end.0);
            out.put_u64_le(extent.first.0);
            extent.last.put(&mut out);
        }
        out
    }

    pub(super) fn decode(mut input: &[u8]) -> Result<Self, TryGetError> {
        let open_bytes = NonZeroU32::new(input.try_get_u32_le()?);
        let purged = (input.try_get_u8()? != 0).then_some(EntryId::take(&mut input)?);
        let committed = LogIndex::from_count(input.try_get_u64_le()?);
        let next_segment = SegmentId(input.try_get_u64_le()?);
        let mut segments = Vec::new();
        while input.has_remaining() {
            let id = SegmentId(input.try_get_u64_le()?);
            let label = SegmentLabel { id, salt: Salt(input.try_get_u32_le()?) };
            let end = Position(input.try_get_u32_le()?);
            let first = LogIndex(input.try_get_u64_le()?);
            segments.push(Extent { label, first, last: EntryId::take(&mut input)?, end });
        }
        Ok(Self { segments, open_bytes, purged, committed, next_segment })
    }

    fn is_consistent(&self) -> bool {
        let follows = |pair: &[Extent]| {
            pair[0].label.id < pair[1].label.id && pair[0].last.index.next() == pair[1].first
        };
        self.segments.windows(2).all(follows)
            && self.segments.iter().all(|extent| extent.first <= extent.last.index)
            && !(self.open_bytes.is_some() && self.segments.is_empty())
    }
}
