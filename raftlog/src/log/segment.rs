//! A segment in its three roles: a spare that is ready to be written, the open segment that the writer
//! fills, and the mapping through which readers get checked entries.

use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use bytes::Bytes;

use super::frame::{self, HEADER_BYTES, Header, Position, Salt};
use super::positions::Positions;
use super::prezero::Prezeroer;
use super::segment_file::{self, Extent, FIRST_FRAME, FileKind, SegmentId, SegmentLabel};
use crate::checksum::crc32c_of;
use crate::disk::{File, Mapping};
use crate::error::During;
use crate::threads::IoMutex;
use crate::{DataDir, Entry, EntryId, Error, LogIndex, Result, WritePath};

/// An empty segment with all its blocks, ready to be written.
pub(super) struct Spare {
    pub(super) file: Arc<dyn File>,
    pub(super) segment: Arc<Segment>,
}

impl Spare {
    pub(super) fn prepare(
        dir: &DataDir,
        id: SegmentId,
        length: u32,
        write_path: WritePath,
    ) -> Result<Self> {
        let label = SegmentLabel { id, salt: Salt(rand::random()) };
        let path = dir.path(&id.file_name(FileKind::Spare));
        let file = dir.disk().create(&path, length.into(), write_path).during("create", &path)?;
        file.write_at(0, &mut [IoSlice::new(&label.segment_header())]).during("write", &path)?;
        file.sync(0..FIRST_FRAME.into()).during("sync", &path)?;
        dir.sync()?;
        let mapping = file.map().during("map", &path)?;
        Ok(Self { file, segment: Segment::new(dir, label, mapping, Positions::empty()) })
    }
}

/// The segment that is being written.
pub(super) struct OpenSegment {
    pub(super) file: Arc<dyn File>,
    pub(super) segment: Arc<Segment>,
    /// Set by the flusher, and copied into every frame.
    pub(super) synced: AtomicU32,
    pub(super) prezeroer: Prezeroer,
}

/// The place where the next frame goes. It is empty until the first append after an open or a
/// truncation, because no frame is ever overwritten.
#[derive(Default)]
pub(super) struct ActiveSegment(pub(super) Option<(Arc<OpenSegment>, Extent)>);

/// A segment as readers see it. It holds no descriptor, so open files do not grow with the log.
pub(super) struct Segment {
    pub(super) label: SegmentLabel,
    pub(super) positions: IoMutex<Positions>,
    dir: DataDir,
    mapping: Arc<dyn Mapping>,
}

impl Segment {
    pub(super) fn new(
        dir: &DataDir,
        label: SegmentLabel,
        mapping: Arc<dyn Mapping>,
        positions: Positions,
    ) -> Arc<Self> {
        Arc::new(Self { label, positions: IoMutex::new(positions), dir: dir.clone(), mapping })
    }

    pub(super) fn path(&self) -> std::path::PathBuf {
        self.dir.path(&self.label.id.file_name(FileKind::Segment))
    }

    /// Reads an entry of `extent`, checking both checksums.
    pub(super) fn read(&self, extent: &Extent, index: LogIndex) -> Result<Entry> {
        let (position, header) = self.find(extent, index)?;
        let start = position.get() + HEADER_BYTES;
        let body = self.slice(start..start + header.body_bytes)?;
        if !header.matches(&body, self.label.salt) {
            let problem = format!("the body of entry {index} fails its checksum");
            return Err(self.damage(position, problem));
        }
        Ok(Entry { id: header.id, body })
    }

    /// Reads `part` of an entry's body, and nothing else. `None` unless it has this checksum, which also
    /// proves the table of positions right.
    pub(super) fn read_part(
        &self,
        extent: &Extent,
        index: LogIndex,
        part: Range<usize>,
        checksum: u32,
    ) -> Result<Option<Bytes>> {
        let mut positions = self.positions.lock();
        positions.load(&self.dir, self.label)?;
        let body_start = positions.get((index.0 - extent.first.0) as usize).get() + HEADER_BYTES;
        drop(positions);
        if body_start + part.end > extent.end.get().min(self.mapping.len()) {
            return Ok(None);
        }
        let bytes = self.slice(body_start + part.start..body_start + part.end)?;
        Ok((crc32c_of(&bytes) == checksum).then_some(bytes))
    }

    /// An entry's id and where its frame ends, which take only its header.
    pub(super) fn identify(&self, extent: &Extent, index: LogIndex) -> Result<(EntryId, Position)> {
        let (position, header) = self.find(extent, index)?;
        Ok((header.id, position.plus(frame::frame_bytes(header.body_bytes))))
    }

    /// The size of an entry's frame. It comes from the table if the neighbouring positions are
    /// plausible, and otherwise from the entry's header.
    pub(super) fn frame_bytes(&self, extent: &Extent, index: LogIndex) -> Result<u64> {
        if extent.first < index && index.0 + 2 <= extent.last.index.0 {
            let mut positions = self.positions.lock();
            positions.load(&self.dir, self.label)?;
            let slot = (index.0 - extent.first.0) as usize;
            let around = [slot - 1, slot, slot + 1, slot + 2].map(|slot| positions.get(slot));
            let [_, start, end, after_next] = around;
            if around.is_sorted_by(|earlier, later| earlier < later) && after_next < extent.end {
                return Ok((end.0 - start.0).into());
            }
        }
        let (_, header) = self.find(extent, index)?;
        Ok(frame::frame_bytes(header.body_bytes) as u64)
    }

    fn slice(&self, range: Range<usize>) -> Result<Bytes> {
        match self.mapping.clone().slice(range.clone()) {
            Ok(bytes) => Ok(bytes),
            failed => failed.reading(&self.path(), range.start),
        }
    }

    fn damage(&self, position: Position, problem: String) -> Error {
        Error::damaged(&self.path(), position.into(), problem)
    }

    fn find(&self, extent: &Extent, index: LogIndex) -> Result<(Position, Header)> {
        if self.mapping.len() == 0 {
            return Err(segment_file::missing(&self.dir, extent));
        }
        let slot = (index.0 - extent.first.0) as usize;
        let look = |position: Position| {
            let header = self.header_at(position, extent.end)?;
            let wanted = header.filter(|header| !header.is_marker && header.id.index == index);
            let damage = || self.damage(position, format!("entry {index} has no intact header"));
            wanted.map(|header| (position, header)).ok_or_else(damage)
        };
        let mut positions = self.positions.lock();
        positions.load(&self.dir, self.label)?;
        let position = positions.get(slot);
        let is_trusted = positions.is_trusted();
        drop(positions);
        let found = look(position);
        if found.is_ok() || is_trusted {
            return found;
        }
        // Either the table or the frame is wrong, and only the segment can say which.
        let mut positions = self.positions.lock();
        if !positions.is_trusted() {
            tracing::debug!(segment = %self.path().display(), "rebuilding the table of positions");
            *positions = Positions::scan(&self.mapping, extent);
        }
        look(positions.get(slot))
    }

    fn header_at(&self, position: Position, end: Position) -> Result<Option<Header>> {
        let end = end.min(Position(self.mapping.len().try_into().unwrap_or(u32::MAX)));
        let header_end = position.plus(HEADER_BYTES);
        if header_end > end {
            return Ok(None);
        }
        let bytes = self.slice(position.get()..header_end.get())?;
        let header = Header::decode(&bytes, self.label.salt, position);
        Ok(header.filter(|header| header_end.plus(header.body_bytes) <= end))
    }
}
