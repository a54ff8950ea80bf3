//! Finds what the last process left, and changes nothing.
//!
//! After a clean stop every segment is sealed, and nothing is scanned. After a crash the last one
//! is open. A bad frame in it cannot say whether it was torn or has rotted, and a good frame after
//! it proves nothing, since pages reach the disk in any order. The marks decide: each intact header
//! says how far the segment had been synced.
//!
//! | What is wrong                          | Meaning                  | What the scan does         |
//! | -------------------------------------- | ------------------------ | -------------------------- |
//! | a frame at or above every mark         | never known synced       | the log ends before it     |
//! | a frame below some mark                | synced bytes changed     | keep it, to be repaired    |
//! | a sealed segment, even all of it       | the manifest has its end | keep it, to be repaired    |
//! | anything that hides where the log ends | a vote could lose data   | refuse                     |
//!
//! A sector that cannot be read counts as a bad frame. It hides where the log ends if the frame
//! after the last good one lies on it, since that frame and its mark may well have been synced.

use std::path::Path;

use bytes::Bytes;

use super::frame::{self, HEADER_BYTES, Header, Position};
use super::manifest::{self, Manifest};
use super::options::Options;
use super::segment_file::{
    Extent, FIRST_FRAME, FileKind, SegmentId, SegmentLabel, missing, open_listed,
};
use crate::disk::{File, Salvaged, salvage};
use crate::error::During;
use crate::{DataDir, Entry, EntryId, Error, LogIndex, Result};

/// The open segment, as far as it counts.
pub(super) struct OpenTail {
    pub(super) extent: Extent,
    pub(super) committed: Option<LogIndex>,
    /// Something was written above the extent.
    pub(super) is_torn: bool,
    /// Something inside the extent is bad.
    pub(super) is_damaged: bool,
}

/// A segment that is newer than the manifest is left from a crash during its first flush, unless
/// it has a mark: that flush then finished, and the manifest has been put back from an old copy.
pub(super) fn refuse_outdated_manifest(dir: &DataDir, manifest: &Manifest) -> Result<()> {
    for name in dir.list()? {
        let Some((id, FileKind::Segment)) = SegmentId::parse(&name) else { continue };
        if id < manifest.next_segment {
            continue;
        }
        let path = dir.path(&name);
        let file = dir.disk().open(&path).during("open", &path)?;
        let label = SegmentLabel::read(&file.map().during("map", &path)?, &path)?;
        if highest_mark(&written_part(&*file, &path)?.bytes, label) > Some(FIRST_FRAME) {
            let problem = format!("it is older than the segment {name}");
            return Err(Error::damaged(&dir.path(manifest::NAME), 0, problem));
        }
    }
    Ok(())
}

/// `None` if every segment is sealed. The segment must not be mapped: that would pin its cache.
pub(super) fn open_tail(dir: &DataDir, manifest: &Manifest) -> Result<Option<OpenTail>> {
    let Some(length) = manifest.open_bytes else { return Ok(None) };
    let Some(listed) = manifest.segments.last() else { return Ok(None) };
    let path = &dir.path(&listed.label.id.file_name(FileKind::Segment));
    let file = open_listed(dir, listed.label.id)?.ok_or_else(|| missing(dir, listed))?;
    let found = file.map().during("map", path)?.len();
    if found < length.get() as usize {
        return Err(Error::damaged(path, found as u64, "the file is cut short"));
    }
    let mark = highest_mark(&written_part(&*file, path)?.bytes, listed.label);
    let mark = mark.ok_or_else(|| Error::damaged(path, 0, "it has no intact frame"))?;
    let synced = mark.max(listed.end);
    // After a failed sync Linux may keep the lost pages in its cache, marked clean. So write out
    // what is dirty, forget the cached tail, and judge by what the disk has.
    file.sync(0..file.data_end().during("seek in", path)?).during("sync", path)?;
    file.drop_cache(synced.into()..u32::MAX.into()).during("drop the cache of", path)?;

    let written = written_part(&*file, path)?;
    let tail = find_tail(&written.bytes, listed, synced).map_err(|position| {
        Error::damaged(path, position.into(), "the last entry that was synced cannot be identified")
    })?;
    if is_unreadable_at(&written, listed.label, tail.extent.end) {
        let problem = "it cannot be read, which hides where the log ends";
        return Err(Error::damaged(path, tail.extent.end.into(), problem));
    }
    Ok(Some(tail))
}

/// Whether any of the frame that begins at `position`, if there is one, could not be read.
fn is_unreadable_at(written: &Salvaged, label: SegmentLabel, position: Position) -> bool {
    let rest = written.bytes.get(position.get()..).unwrap_or_default();
    let header = Header::decode(rest, label.salt, position);
    let body_bytes = header.map_or(0, |header| header.body_bytes);
    let end = position.get() + frame::frame_bytes(body_bytes);
    written.unreadable.iter().any(|page| page.start < end && position.get() < page.end)
}

fn written_part(file: &dyn File, path: &Path) -> Result<Salvaged> {
    let end = file.data_end().during("seek in", path)? as usize;
    let mapping = file.map().during("map", path)?;
    // A frame may end in zeros that the file system reports as a hole.
    let end = end.saturating_add(Entry::MAX_BODY_BYTES).min(mapping.len());
    Ok(salvage(&mapping, 0..end.min(Options::MAX_SEGMENT_BYTES as usize)))
}

fn intact_headers(
    segment: &Bytes,
    label: SegmentLabel,
) -> impl Iterator<Item = (Position, Header)> {
    frame::headers(|range| segment.slice(range), segment.len(), label.salt, FIRST_FRAME)
}

fn highest_mark(segment: &Bytes, label: SegmentLabel) -> Option<Position> {
    intact_headers(segment, label).map(|(_, header)| header.marks.synced).max()
}

/// Applies the table at the top of this file. The error is where the frames that are known end.
fn find_tail(segment: &Bytes, listed: &Extent, synced: Position) -> Result<OpenTail, Position> {
    let mut end = FIRST_FRAME;
    let mut last = None::<EntryId>;
    let mut committed = None;
    let mut is_damaged = false;
    for (position, header) in intact_headers(segment, listed.label) {
        let frame_bytes = frame::frame_bytes(header.body_bytes);
        let frame = segment.get(position.get()..position.get() + frame_bytes);
        let body = frame.map(|frame| &frame[HEADER_BYTES..][..header.body_bytes]);
        let is_whole = body.is_some_and(|body| header.matches(body, listed.label.salt));
        // Above the mark, only an unbroken run counts.
        if position >= synced && !(is_whole && position == end.max(synced)) {
            break;
        }
        is_damaged |= !is_whole || position != end;
        end = position.plus(frame_bytes);
        last = Some(header.id);
        committed = committed.max(header.marks.committed);
    }
    let extent = match last {
        Some(last) if end >= synced => Extent { last, end, ..*listed },
        _ if synced == listed.end => *listed,
        _ => return Err(end),
    };
    let is_torn = segment.iter().skip(extent.end.get()).any(|&byte| byte != 0);
    Ok(OpenTail { extent, committed, is_torn, is_damaged: is_damaged || end < synced })
}
