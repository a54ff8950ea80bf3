//! Where each entry of a segment begins.
//!
//! The open segment's table is on the heap. A sealed one's moves to a mapped file, so that the
//! heap does not grow with the log. The file is a cache and has no checksum: the header that a
//! position leads to proves it right or wrong, and a wrong table is rebuilt from the segment.

use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::frame::{self, Position};
use super::segment_file::{Extent, FIRST_FRAME, FileKind, SegmentLabel};
use crate::disk::{Mapping, salvage};
use crate::error::During;
use crate::threads::IoMutex;
use crate::{DataDir, Format, Result};

const FORMAT: Format = Format { magic: *b"RLOGPOSN", version: 1 };

pub(super) enum Positions {
    /// Nobody has read the segment yet.
    Unloaded,
    /// Made by this process from the frames themselves.
    Heap(Vec<Position>),
    Mapped {
        file: Arc<dyn Mapping>,
        trusted: bool,
    },
}

impl Positions {
    pub(super) fn empty() -> Self {
        Self::Heap(Vec::new())
    }

    /// An entry whose header is damaged gets the position where the good frames before it end.
    pub(super) fn scan(mapping: &Arc<dyn Mapping>, extent: &Extent) -> Self {
        let mut table = Vec::new();
        let mut end = FIRST_FRAME;
        let most_frames = extent.end.get() / frame::HEADER_BYTES;
        let length = extent.end.get().min(mapping.len());
        let slot = |index: u64| (index.saturating_sub(extent.first.0) as usize).min(most_frames);
        let slice = |range| salvage(mapping, range).bytes;
        for (position, header) in frame::headers(slice, length, extent.label.salt, FIRST_FRAME) {
            if !header.is_marker {
                table.resize(slot(header.id.index.0), end);
                table.push(position);
            }
            if !header.is_marker || position == end {
                end = position.plus(frame::frame_bytes(header.body_bytes));
            }
        }
        table.resize(slot(extent.last.index.next().0), end);
        Self::Heap(table)
    }

    pub(super) fn extend(&mut self, more: impl Iterator<Item = Position>) {
        match self {
            Self::Heap(table) => table.extend(more),
            _ => unreachable!("only a sealed segment's table leaves the heap"),
        }
    }

    /// Position 0, where no frame can be, stands for a slot that the table lacks. A table that
    /// cannot be read is no longer trusted, and so is rebuilt.
    pub(super) fn get(&mut self, slot: usize) -> Position {
        let position = match self {
            Self::Unloaded => None,
            Self::Heap(table) => table.get(slot).copied(),
            Self::Mapped { file, trusted } => {
                let start = FIRST_FRAME.get() + slot * 4;
                let read = (start + 4 <= file.len()).then(|| file.clone().slice(start..start + 4));
                match read.transpose() {
                    Ok(bytes) => bytes.map(|mut bytes| Position(bytes.get_u32_le())),
                    Err(error) => {
                        tracing::warn!(%error, "cannot read a table of positions: rebuilding it");
                        *trusted = false;
                        None
                    }
                }
            }
        };
        position.unwrap_or(Position(0))
    }

    pub(super) fn is_trusted(&self) -> bool {
        matches!(self, Self::Heap(_) | Self::Mapped { trusted: true, .. })
    }

    /// Maps the file, on first use. A missing, damaged or foreign one counts as an empty table.
    pub(super) fn load(&mut self, dir: &DataDir, label: SegmentLabel) -> Result<()> {
        if matches!(self, Self::Unloaded) {
            *self = Self::Mapped { file: map(dir, label)?, trusted: false };
        }
        Ok(())
    }
}

fn map(dir: &DataDir, label: SegmentLabel) -> Result<Arc<dyn Mapping>> {
    let name = label.id.file_name(FileKind::Positions);
    let if_ours = || -> Result<_> {
        let Some(file) = dir.map(&name)? else { return Ok(None) };
        let header = file.clone().slice(0..FIRST_FRAME.get().min(file.len()));
        Ok((header.reading(&dir.path(&name), 0)? == label.header(FORMAT)).then_some(file))
    };
    let file = match if_ours() {
        Err(error) if error.is_damage() => {
            tracing::warn!(%error, "rebuilding a table of positions");
            None
        }
        other => other?,
    };
    Ok(file.unwrap_or_else(|| Arc::new(Bytes::new())))
}

/// Moves a sealed segment's table from the heap to its file, unless it is there already.
pub(super) fn save(
    dir: &DataDir,
    label: SegmentLabel,
    positions: &IoMutex<Positions>,
) -> Result<()> {
    // A reader that holds the lock may be in a long rebuild. The next call will see its table.
    let content = match positions.try_lock().as_deref() {
        Some(Positions::Heap(table)) => {
            let mut content = label.header(FORMAT);
            content.extend(table.iter().flat_map(|position| position.0.to_le_bytes()));
            content
        }
        _ => return Ok(()),
    };
    dir.replace(&label.id.file_name(FileKind::Positions), &content)?;
    let file = map(dir, label)?;
    *positions.lock() = Positions::Mapped { file, trusted: true };
    Ok(())
}
