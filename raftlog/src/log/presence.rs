//! Checks that the log's files still have their names.
//!
//! Writes and syncs succeed on a file that has been deleted, and all of it is lost when the process
//! ends. Nothing tells the writer so, and the log's owner has to look.

use super::segment::OpenSegment;
use super::segment_file::FileKind;
use super::state::Shared;
use super::{manifest, vote};
use crate::error::During;
use crate::{Error, LogIndex, Result};

/// Fails if what is flushed from now on would not be found by the next start.
pub(super) fn check_vital_files(shared: &Shared) -> Result<()> {
    shared.dir.require(manifest::NAME)?;
    shared.dir.require(vote::NAME)?;
    check_any_open_segment(shared)?;
    // Last, because a start is all that it takes if nothing else is wrong.
    shared.dir.check_lock()
}

/// Has the maintenance thread prepare another spare, if the file of this one is gone.
pub(super) fn replace_missing_spare(shared: &Shared) -> Result<()> {
    let spare = shared.state.lock().spare.as_ref().map(|spare| spare.segment.label.id);
    let Some(id) = spare else { return Ok(()) };
    if shared.dir.stat(&id.file_name(FileKind::Spare))?.is_none() {
        let mut state = shared.state.lock();
        let closed_after_unlocking = state.spare.take_if(|spare| spare.segment.label.id == id);
        shared.request_maintenance(&mut state);
        drop(state);
        drop(closed_after_unlocking);
    }
    Ok(())
}

fn check_any_open_segment(shared: &Shared) -> Result<()> {
    // The writer must not wait for these look-ups, so they run without its lock. The segment may
    // then be closed, shrunk or purged meanwhile, and a failure is checked again with the lock.
    let open = shared.active.lock().0.as_ref().map(|(open, _)| open.clone());
    if open.is_none_or(|open| check_open_segment(shared, &open).is_ok()) {
        return Ok(());
    }
    let active = shared.active.lock();
    active.0.as_ref().map_or(Ok(()), |(open, _)| check_open_segment(shared, open))
}

fn check_open_segment(shared: &Shared, open: &OpenSegment) -> Result<()> {
    let path = open.segment.path();
    let written = open.file.stat().during("look up", &path)?;
    if written.length < u64::from(shared.options.segment_bytes) {
        return Err(Error::damaged(&path, written.length, "it was cut short while in use"));
    }
    // In this order, because its first flush renames it from the one to the other.
    for kind in [FileKind::Spare, FileKind::Segment] {
        let named = shared.dir.stat(&open.segment.label.id.file_name(kind))?;
        if named.is_some_and(|named| named.id == written.id) {
            return Ok(());
        }
    }
    Err(Error::vanished(&path))
}

/// The last entry of each sealed segment whose file is gone, or too short to hold its frames.
pub(super) fn missing_sealed_segments(shared: &Shared) -> Result<Vec<LogIndex>> {
    let last_sealed = shared.manifest.lock().last_sealed();
    let extents = || Vec::from_iter(shared.state.lock().slots.iter().map(|slot| slot.extent));
    let mut missing = Vec::new();
    for extent in extents().into_iter().filter(|extent| Some(extent.label.id) <= last_sealed) {
        let file = shared.dir.stat(&extent.label.id.file_name(FileKind::Segment))?;
        // The log itself may have purged or truncated the segment meanwhile.
        if file.is_none_or(|file| file.length < u64::from(extent.end))
            && extents().contains(&extent)
        {
            missing.push(extent.last.index);
        }
    }
    Ok(missing)
}
