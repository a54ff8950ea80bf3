//! Opening a log: find what the last process left, and seal it.
//!
//! After a clean stop every segment is sealed, and nothing is scanned. After a crash the last one
//! is open, and is scanned up to its first bad frame. That frame cannot say whether it was torn
//! or has rotted, and a good frame after it proves nothing, since pages reach the disk in any
//! order. The marks decide: each intact header says how far the segment had been synced.
//!
//! | The good frames end | Meaning                           | Verdict                  |
//! | ------------------- | --------------------------------- | ------------------------ |
//! | at or above a mark  | the rest was never known synced   | seal there, cut the rest |
//! | below some mark     | synced bytes have changed         | refuse, and cut nothing  |

use std::path::Path;
use std::sync::Arc;

use super::frame::{self, HEADER_BYTES, Position};
use super::manifest::{self, Extent, Manifest};
use super::positions::Positions;
use super::segment::{FIRST_FRAME, FileKind, Segment, SegmentId, SegmentLabel};
use super::state::Slot;
use super::vote;
use crate::disk::{File, Mapping};
use crate::error::{During, if_present};
use crate::folder::DRAFT_SUFFIX;
use crate::{EntryId, Error, Folder, LogIndex, Result, Vote};

pub(super) struct Recovered {
    pub(super) manifest: Manifest,
    pub(super) slots: Vec<Slot>,
    pub(super) vote: Option<Vote>,
}

pub(super) fn recover(folder: &Folder, may_create: bool) -> Result<Recovered> {
    let names = folder.list()?;
    let mut manifest = match Manifest::load(folder)? {
        Some(manifest) => manifest,
        None => create(folder, &names, may_create)?,
    };
    let vote = vote::load(folder)?;
    refuse_outdated_manifest(folder, &manifest, &names)?;

    // Scanned before it is mapped for readers, because a mapped page stays in the cache.
    let (mut open_file, mut scanned) = (None, Positions::Unloaded);
    if let (true, Some(&listed)) = (manifest.last_is_open, manifest.segments.last()) {
        let path = folder.path(&listed.label.id.file_name(FileKind::Segment));
        let (file, _) = open_listed(folder, &listed)?;
        let tail = scan_open_segment(&*file, &path, &listed)?;
        manifest.seal(tail.extent);
        manifest.committed = manifest.committed.max(tail.committed);
        open_file = Some((file, path, tail.extent.end));
        scanned = Positions::Heap(tail.positions);
    }
    let mut slots = Vec::new();
    for &extent in &manifest.segments {
        let (_, mapping) = open_listed(folder, &extent)?;
        let segment = Segment::new(folder, extent.label, mapping, Positions::Unloaded);
        slots.push(Slot { segment, extent });
    }
    if let Some(last) = slots.last() {
        *last.segment.positions.lock() = scanned;
    }
    if let Some(purged) = manifest.purged {
        manifest.purge(purged);
        slots.retain(|slot| manifest.lists(slot.extent.label.id));
    }
    // A commit can be known before the entry has reached this disk.
    let last = manifest.segments.last().map(|extent| extent.last).or(manifest.purged);
    manifest.committed = manifest.committed.min(last.map(|id| id.index));

    // Stored even if unchanged: the last process may have died between a rename and its sync.
    manifest.store(folder)?;
    if let Some((file, path, end)) = open_file {
        file.shrink(end.into()).during("shrink", &path)?;
    }
    for name in names.iter().filter(|name| is_leftover(name, &manifest)) {
        folder.remove(name)?;
    }
    Ok(Recovered { manifest, slots, vote })
}

fn create(folder: &Folder, names: &[String], may_create: bool) -> Result<Manifest> {
    let is_segment = |name: &String| matches!(SegmentId::parse(name), Some((_, FileKind::Segment)));
    let has_voted = names.iter().any(|name| name == vote::NAME) && vote::load(folder)?.is_some();
    if !may_create || has_voted || names.iter().any(is_segment) {
        let needed_for = "this folder has held a log, and the manifest lists its segments".into();
        return Err(Error::Missing { path: folder.path(manifest::NAME), needed_for });
    }
    vote::store(folder, None)?;
    Ok(Manifest::default())
}

/// A segment that is newer than the manifest is left from a crash during its first flush, unless
/// it has a mark: that flush then finished, and the manifest has been put back from an old copy.
fn refuse_outdated_manifest(folder: &Folder, manifest: &Manifest, names: &[String]) -> Result<()> {
    for name in names {
        let Some((id, FileKind::Segment)) = SegmentId::parse(name) else { continue };
        if id < manifest.next_segment {
            continue;
        }
        let path = folder.path(name);
        let file = folder.disk().open(&path).during("open", &path)?;
        let label = SegmentLabel::read(&file.map().during("map", &path)?, &path)?;
        if highest_mark(&written_part(&*file, &path)?, label) > FIRST_FRAME {
            let problem = format!("it is older than the segment {name}");
            return Err(Error::damaged(&folder.path(manifest::NAME), 0, problem));
        }
    }
    Ok(())
}

fn open_listed(folder: &Folder, extent: &Extent) -> Result<(Arc<dyn File>, Arc<dyn Mapping>)> {
    let name = |kind| extent.label.id.file_name(kind);
    let path = folder.path(&name(FileKind::Segment));
    let open = |path: &Path| if_present(folder.disk().open(path)).during("open", path);
    let file = match open(&path)? {
        Some(file) => file,
        // One sync covers the spare's rename and the manifest's, so a crash may keep either.
        None => {
            let Some(file) = open(&folder.path(&name(FileKind::Spare)))? else {
                let needed_for =
                    format!("it holds entries {} to {}", extent.first, extent.last.index);
                return Err(Error::Missing { path, needed_for });
            };
            folder.rename(&name(FileKind::Spare), &name(FileKind::Segment))?;
            file
        }
    };
    let mapping = file.map().during("map", &path)?;
    if SegmentLabel::read(&mapping, &path)? != extent.label {
        return Err(Error::damaged(&path, 0, "it is not the segment that the manifest lists"));
    }
    if mapping.len() < extent.end.get() {
        return Err(Error::damaged(&path, mapping.len() as u64, "the file is cut short"));
    }
    Ok((file, mapping))
}

fn written_part(file: &dyn File, path: &Path) -> Result<bytes::Bytes> {
    let end = file.data_end().during("seek in", path)? as usize;
    let mapping = file.map().during("map", path)?;
    // A frame may end in zeros that the file system reports as a hole.
    let end = end.saturating_add(crate::Entry::MAX_BODY_BYTES).min(mapping.len());
    Ok(mapping.slice(0..end.min(u32::MAX as usize / 2 + 1)))
}

fn highest_mark(segment: &[u8], label: SegmentLabel) -> Position {
    let headers = frame::headers(segment, label.salt, FIRST_FRAME);
    headers.map(|(_, header)| header.marks.synced).max().unwrap_or(FIRST_FRAME)
}

struct Tail {
    extent: Extent,
    positions: Vec<Position>,
    committed: Option<LogIndex>,
}

fn scan_open_segment(file: &dyn File, path: &Path, listed: &Extent) -> Result<Tail> {
    let synced = highest_mark(&written_part(file, path)?, listed.label).max(listed.end);
    // After a failed sync Linux may keep the lost pages in its cache, marked clean. So write out
    // what is dirty, forget the cached tail, and judge by what the disk has.
    file.sync(0..file.data_end().during("seek in", path)?).during("sync", path)?;
    file.drop_cache(synced.into()..u32::MAX.into()).during("drop the cache of", path)?;

    let segment = written_part(file, path)?;
    let tail = good_frames(&segment, listed);
    let end = tail.extent.end;
    if end < synced {
        let problem = format!("a frame is bad, though the file was synced up to byte {}", synced.0);
        return Err(Error::damaged(path, end.into(), problem));
    }
    if segment.iter().skip(end.get()).any(|&byte| byte != 0) {
        tracing::warn!(segment = %path.display(), position = end.0, "cutting a torn tail");
    }
    Ok(tail)
}

/// The unbroken run of whole frames that `segment` begins with.
fn good_frames(segment: &[u8], listed: &Extent) -> Tail {
    let extent = Extent { end: FIRST_FRAME, ..*listed };
    let mut tail = Tail { extent, positions: Vec::new(), committed: None };
    let salt = listed.label.salt;
    loop {
        let position = tail.extent.end;
        let rest = segment.get(position.get()..).unwrap_or_default();
        let Some(header) = frame::Header::decode(rest, salt, position) else { return tail };
        let Some(frame) = rest.get(..frame::frame_bytes(header.body_bytes)) else { return tail };
        let expected = listed.first.0 + tail.positions.len() as u64;
        let in_order = header.entry.is_none_or(|id: EntryId| id.index.0 == expected);
        if !in_order || !header.matches(&frame[HEADER_BYTES..][..header.body_bytes], salt) {
            return tail;
        }
        if let Some(id) = header.entry {
            tail.positions.push(position);
            tail.extent.last = id;
        }
        tail.extent.end = position.plus(frame.len());
        tail.committed = tail.committed.max(header.marks.committed);
    }
}

/// Whether this is a file of ours that the log no longer needs. Other files are left alone.
fn is_leftover(name: &str, manifest: &Manifest) -> bool {
    match name.strip_suffix(DRAFT_SUFFIX) {
        Some(target) => target == vote::NAME || SegmentId::parse(target).is_some(),
        None => SegmentId::parse(name).is_some_and(|(id, _)| !manifest.lists(id)),
    }
}
