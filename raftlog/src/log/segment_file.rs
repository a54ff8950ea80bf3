//! A segment's file from the outside: its names, its header, and the part that belongs to the log.

use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, BufMut};

use super::frame::{Position, Salt};
use crate::disk::{File, Mapping};
use crate::envelope::ENVELOPE_BYTES;
use crate::error::{During, if_present};
use crate::{DataDir, EntryId, Error, Format, LogIndex, Result};

const FORMAT: Format = Format { magic: *b"RLOGSEGM", version: 1 };

/// Where the first frame goes: after the envelope and the label.
pub(super) const FIRST_FRAME: Position = Position(ENVELOPE_BYTES as u32 + 16);

/// Counts up in log order, with gaps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SegmentId(pub(super) u64);

/// The files that are named after a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileKind {
    /// The segment, from when it is prepared until its first flush.
    Spare,
    Segment,
    Positions,
}

impl FileKind {
    pub(super) const ALL: [Self; 3] = [Self::Spare, Self::Segment, Self::Positions];

    fn extension(self) -> &'static str {
        match self {
            Self::Spare => "spare",
            Self::Segment => "seg",
            Self::Positions => "pos",
        }
    }
}

impl SegmentId {
    pub(super) fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub(super) fn file_name(self, kind: FileKind) -> String {
        format!("{:020}.{}", self.0, kind.extension())
    }

    /// `None` for a name that this log would never make.
    pub(super) fn parse(name: &str) -> Option<(Self, FileKind)> {
        let id = Self(name.split_once('.')?.0.parse().ok()?);
        FileKind::ALL.into_iter().find(|&kind| id.file_name(kind) == name).map(|kind| (id, kind))
    }
}

/// Tells a segment from every other, even from one of the same id in another directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SegmentLabel {
    pub(super) id: SegmentId,
    pub(super) salt: Salt,
}

impl SegmentLabel {
    /// A file's header of [`FIRST_FRAME`] bytes.
    pub(super) fn header(&self, format: Format) -> Vec<u8> {
        let mut payload = Vec::new();
        payload.put_u64_le(self.id.0);
        payload.put_u32_le(self.salt.0);
        payload.put_u32_le(0);
        format.wrap(&payload)
    }

    pub(super) fn segment_header(&self) -> Vec<u8> {
        self.header(FORMAT)
    }

    pub(super) fn read(mapping: &Arc<dyn Mapping>, path: &Path) -> Result<Self> {
        if mapping.len() < FIRST_FRAME.get() {
            return Err(Error::damaged(path, mapping.len() as u64, "the file is cut short"));
        }
        let header = mapping.clone().slice(0..FIRST_FRAME.get()).reading(path, 0)?;
        let mut payload = FORMAT.unwrap(&header, path)?;
        Ok(Self { id: SegmentId(payload.get_u64_le()), salt: Salt(payload.get_u32_le()) })
    }
}

/// The part of a segment that belongs to the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub(super) label: SegmentLabel,
    pub(super) first: LogIndex,
    pub(super) last: EntryId,
    pub(super) end: Position,
}

/// A listed segment's file. One sync covers the spare's rename and the manifest's, so after a
/// crash it may still have its first name.
pub(super) fn open_listed(dir: &DataDir, id: SegmentId) -> Result<Option<Arc<dyn File>>> {
    for kind in [FileKind::Segment, FileKind::Spare] {
        let path = dir.path(&id.file_name(kind));
        if let Some(file) = if_present(dir.disk().open(&path)).during("open", &path)? {
            return Ok(Some(file));
        }
    }
    Ok(None)
}

pub(super) fn missing(dir: &DataDir, extent: &Extent) -> Error {
    let needed_for = format!("it holds entries {} to {}", extent.first, extent.last.index);
    Error::Missing { path: dir.path(&extent.label.id.file_name(FileKind::Segment)), needed_for }
}

/// Checks what can be checked of a segment without reading its frames.
pub(super) fn check_outside(
    mapping: &Arc<dyn Mapping>,
    path: &Path,
    extent: &Extent,
) -> Result<()> {
    if SegmentLabel::read(mapping, path)? != extent.label {
        Err(Error::damaged(path, 0, "it is not the segment that the manifest lists"))
    } else if mapping.len() < extent.end.get() {
        Err(Error::damaged(path, mapping.len() as u64, "the file is cut short"))
    } else {
        Ok(())
    }
}
