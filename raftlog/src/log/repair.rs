//! Checking one segment as the disk has it, and replacing it with a good copy.
//!
//! The log does not know where good entries come from. Its owner reads the ones that are still
//! good here, gets the others elsewhere, and writes them all to a [`Rewrite`].

use std::io::IoSlice;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;

use super::frame::{self, Header, Marks, Position};
use super::positions::Positions;
use super::segment::Segment;
use super::segment_file::{self, Extent, FIRST_FRAME, FileKind};
use super::state::Shared;
use super::{CommitLog, truncate};
use crate::data_dir::DRAFT_SUFFIX;
use crate::disk::{File, Mapping, Unmapped};
use crate::error::During;
use crate::{DataDir, Entry, EntryId, Error, LogIndex, Result, WritePath};

impl CommitLog {
    /// One entry of each segment that opening the log found damaged. Other damage shows only when
    /// an entry is read or examined.
    pub fn suspects(&self) -> &[LogIndex] {
        &self.suspects
    }

    /// The first segment that holds `index` or a later entry, as far as it is written. Blocks.
    pub fn examine(&self, index: LogIndex) -> Result<Option<SegmentReader>> {
        let last_sealed = self.shared.manifest.lock().last_sealed();
        let state = self.shared.state.lock();
        let purged = state.purged;
        let index = purged.map_or(index, |purged| index.max(purged.index.next()));
        let mut extents = state.slots.iter().map(|slot| slot.extent);
        let extent = extents.find(|extent| extent.last.index >= index);
        drop(state);
        let examine = |extent: Extent| {
            let is_sealed = Some(extent.label.id) <= last_sealed;
            SegmentReader::new(&self.shared.dir, extent, purged, is_sealed)
        };
        extent.map(examine).transpose()
    }

    /// Seals the open segment, so that it can be rewritten. Any thread may call it, even while
    /// the owner appends. Blocks.
    pub fn seal(&self) -> Result<()> {
        self.or_fail(truncate::seal_open_segment(&self.shared))
    }

    /// Begins a new copy of a sealed segment. Make one at a time. Blocks.
    pub fn rewrite(&self, reader: &SegmentReader) -> Result<Rewrite> {
        Rewrite::begin(self.shared.clone(), reader)
    }
}

/// One segment, read with system calls and not through the mapping. So the page cache hides no
/// damage, and a file that was deleted or replaced is noticed. Every method may block.
pub struct SegmentReader {
    dir: DataDir,
    extent: Extent,
    purged: Option<EntryId>,
    mapping: Arc<dyn Mapping>,
    segment: Arc<Segment>,
    is_missing: bool,
    is_sealed: bool,
}

impl SegmentReader {
    pub(super) fn new(
        dir: &DataDir,
        extent: Extent,
        purged: Option<EntryId>,
        is_sealed: bool,
    ) -> Result<Self> {
        let path = dir.path(&extent.label.id.file_name(FileKind::Segment));
        let file = segment_file::open_listed(dir, extent.label.id)?;
        let is_missing = file.is_none();
        let mapping: Arc<dyn Mapping> = Arc::new(match file {
            Some(file) => Unmapped::new(file).during("open", &path)?,
            None => Unmapped::missing(),
        });
        let segment = Segment::new(dir, extent.label, mapping.clone(), Positions::Unloaded);
        Ok(Self { dir: dir.clone(), extent, purged, mapping, segment, is_missing, is_sealed })
    }

    /// The segment's file.
    pub fn path(&self) -> PathBuf {
        self.segment.path()
    }

    /// The entries that the segment should hold. Those that have been purged are left out.
    pub fn entries(&self) -> RangeInclusive<LogIndex> {
        let kept = self.purged.map_or(LogIndex(0), |purged| purged.index.next());
        self.extent.first.max(kept)..=self.extent.last.index
    }

    /// How many of its bytes belong to the log.
    pub fn bytes(&self) -> u64 {
        self.extent.end.into()
    }

    /// Only a sealed segment can be rewritten: see [`CommitLog::seal`].
    pub fn is_sealed(&self) -> bool {
        self.is_sealed
    }

    /// Checks that the file is there, has its header, and is long enough.
    pub fn check_file(&self) -> Result<()> {
        if self.is_missing {
            return Err(segment_file::missing(&self.dir, &self.extent));
        }
        segment_file::check_outside(&self.mapping, &self.path(), &self.extent)
    }

    /// Reads and checks one of its entries.
    pub fn read(&self, index: LogIndex) -> Result<Entry> {
        if self.is_missing || !self.entries().contains(&index) {
            return Err(segment_file::missing(&self.dir, &self.extent));
        }
        self.segment.read(&self.extent, index)
    }

    /// The first id that is known from `index` on. Any log that has the entry with this id has the
    /// same entries before it as this log should.
    pub fn anchor(&self, index: LogIndex) -> EntryId {
        let mut later = (index.max(self.extent.first).0..self.extent.last.index.0).map(LogIndex);
        let identify = |index| self.segment.identify(&self.extent, index).ok();
        let known = if self.is_missing { None } else { later.find_map(identify) };
        known.map_or(self.extent.last, |(id, _)| id)
    }
}

/// A new copy of a sealed segment. It has the same name, salt and end, so the manifest does not
/// change, and one rename is the whole repair. Every method blocks.
pub struct Rewrite {
    shared: Arc<Shared>,
    extent: Extent,
    file: Arc<dyn File>,
    positions: Vec<Position>,
    end: Position,
    last: Option<EntryId>,
}

impl Rewrite {
    fn begin(shared: Arc<Shared>, reader: &SegmentReader) -> Result<Self> {
        let extent = reader.extent;
        let dir = &shared.dir;
        let path = dir.path(&draft_name(&extent));
        if !reader.is_sealed {
            return Err(Error::damaged(&reader.path(), 0, "it is open, and cannot be repaired"));
        }
        let length = extent.end.into();
        let file = dir.disk().create(&path, length, WritePath::Pwrite).during("create", &path)?;
        let header = extent.label.segment_header();
        file.write_at(0, &mut [IoSlice::new(&header)]).during("write", &path)?;
        let mut rewrite =
            Self { shared, extent, file, positions: Vec::new(), end: FIRST_FRAME, last: None };
        // No other log need have the purged entries any more, so empty entries take their places. First
        // the purge is made durable, so that no crash can bring those entries back.
        if let Some(purged) = reader.purged.filter(|purged| purged.index >= extent.first) {
            rewrite.shared.change_manifest(|manifest| manifest.purge(purged))?;
            while let Some(index) = rewrite.wanted().filter(|&index| index <= purged.index) {
                rewrite.add(&Entry { id: EntryId { index, ..purged }, body: Bytes::new() })?;
            }
        }
        Ok(rewrite)
    }

    /// The entry that must be added next. `None` once the copy is whole.
    pub fn wanted(&self) -> Option<LogIndex> {
        let next = LogIndex(self.extent.first.0 + self.positions.len() as u64);
        Some(next).filter(|&next| next <= self.extent.last.index)
    }

    /// Adds the next entry. Markers are left out, so the frames may end before the file does.
    pub fn add(&mut self, Entry { id, body }: &Entry) -> Result<()> {
        let path = self.shared.dir.path(&draft_name(&self.extent));
        let salt = self.extent.label.salt;
        let end = self.end.plus(frame::frame_bytes(body.len()));
        if Some(id.index) != self.wanted()
            || end > self.extent.end
            || body.len() > Entry::MAX_BODY_BYTES
        {
            let problem = format!("entry {} does not fit", id.index);
            return Err(Error::damaged(&path, self.end.into(), problem));
        }
        let marks = Marks { synced: FIRST_FRAME, committed: None };
        let header = Header::entry(*id, body, marks, salt).encode(salt, self.end);
        let mut parts = [&header[..], body].map(IoSlice::new);
        self.file.write_at(self.end.into(), &mut parts).during("write", &path)?;
        self.positions.push(self.end);
        self.end = end;
        self.last = Some(*id);
        Ok(())
    }

    /// Puts the copy in the segment's place. It does nothing if the segment has been cut or purged.
    pub fn finish(self) -> Result<()> {
        let dir = &self.shared.dir;
        let draft = draft_name(&self.extent);
        let path = dir.path(&draft);
        if self.last != Some(self.extent.last) {
            let problem = "it does not end with the right entry";
            return Err(Error::damaged(&path, self.end.into(), problem));
        }
        self.file.sync(0..self.extent.end.into()).during("sync", &path)?;
        let mapping = self.file.map().during("map", &path)?;

        // Hold the writer lock, so that a truncation cannot run during the swap.
        let _writer = self.shared.active.lock();
        if !self.shared.state.lock().slots.iter().any(|slot| slot.extent == self.extent) {
            return dir.remove(&draft);
        }
        dir.rename(&draft, &self.extent.label.id.file_name(FileKind::Segment))?;
        dir.sync()?;
        let segment =
            Segment::new(dir, self.extent.label, mapping, Positions::Heap(self.positions));
        let mut state = self.shared.state.lock();
        if let Some(slot) = state.slots.iter_mut().find(|slot| slot.extent == self.extent) {
            slot.segment = segment;
        }
        self.shared.request_maintenance(&mut state);
        Ok(())
    }
}

fn draft_name(extent: &Extent) -> String {
    extent.label.id.file_name(FileKind::Segment) + DRAFT_SUFFIX
}
