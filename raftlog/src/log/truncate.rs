//! Ending the open segment: for a truncation, a purge of everything, a repair or a clean stop.
//!
//! Readers may hold slices of any byte that was ever written, so nothing is overwritten. The log
//! is drained, the manifest seals it at its new end, and the next append begins a new segment.

use parking_lot::MutexGuard;

use super::entry_cache::EntryCache;
use super::segment::ActiveSegment;
use super::segment_file::Extent;
use super::state::{Shared, Slot};
use crate::error::During;
use crate::{EntryId, LogIndex, Result};

/// Removes every entry from `from` on.
pub(super) fn truncate(shared: &Shared, from: LogIndex) -> Result<()> {
    let active = drain(shared)?;
    let state = shared.state.lock();
    if state.last.is_none_or(|last| last.index < from) {
        return Ok(());
    }
    let kept = LogIndex::from_count(from.0).filter(|&kept| Some(kept) >= state.first());
    let holder = kept.and_then(|kept| Some((kept, state.slot_of(kept)?.clone())));
    let purged = state.purged;
    drop(state);
    let end = holder.map(|(kept, Slot { segment, extent })| {
        let (last, end) = segment.identify(&extent, kept)?;
        Ok(Extent { last, end, ..extent })
    });
    end_at(shared, active, end.transpose()?, purged)
}

/// Removes every entry, and makes the log continue after `purged`.
pub(super) fn restart_after(shared: &Shared, purged: EntryId) -> Result<()> {
    end_at(shared, drain(shared)?, None, Some(purged))
}

/// Seals the log as it is.
pub(super) fn seal(shared: &Shared) -> Result<()> {
    let active = drain(shared)?;
    let state = shared.state.lock();
    let end = state.slots.last().map(|slot| slot.extent);
    let purged = state.purged;
    drop(state);
    end_at(shared, active, end, purged)
}

/// Seals the open segment, if there is one, and leaves the queue alone. So unlike the rest of this
/// module it may run beside appends, which go on in a new segment.
pub(super) fn seal_open_segment(shared: &Shared) -> Result<()> {
    let mut active = shared.active.lock();
    shared.flush_until(|state| state.is_clean())?;
    let Some((open, _)) = &active.0 else { return Ok(()) };
    // The writer's own extent may end in a marker, which readers and repairs know nothing of.
    let is_open = |slot: &&Slot| slot.extent.label == open.segment.label;
    let extent = shared.state.lock().slots.last().filter(is_open).map(|slot| slot.extent);
    let Some(extent) = extent else { return Ok(()) };
    shared.change_manifest(|manifest| manifest.seal(extent))?;
    close_active(shared, &mut active)
}

/// Waits until all is flushed, and keeps the writer from adding even a marker.
fn drain(shared: &Shared) -> Result<MutexGuard<'_, ActiveSegment>> {
    shared.flush_until(|state| state.appends_flushed == state.appends_queued)?;
    let active = shared.active.lock();
    shared.flush_until(|state| state.is_clean())?;
    Ok(active)
}

/// Makes a drained log end with `end`, first for readers and then durably. With `None` it is empty.
fn end_at(
    shared: &Shared,
    mut active: MutexGuard<'_, ActiveSegment>,
    end: Option<Extent>,
    purged: Option<EntryId>,
) -> Result<()> {
    let last = end.map(|extent| extent.last).or(purged);
    let last_index = last.map(|id| id.index);
    {
        let mut state = shared.state.lock();
        state.slots.retain(|slot| end.is_some_and(|end| slot.extent.label.id <= end.label.id));
        if let Some(end) = end
            && let Some(slot) = state.slots.last_mut()
        {
            slot.extent = end;
        }
        state.cache = EntryCache::default();
        state.purged = purged;
        state.last = last;
        state.written = last_index;
        state.flushed = last_index;
        state.committed = state.committed.min(last_index);
    }
    shared.change_manifest(|manifest| {
        match end {
            Some(end) => manifest.seal(end),
            None => manifest.clear(),
        }
        if let Some(purged) = purged {
            manifest.purge(purged);
        }
    })?;
    close_active(shared, &mut active)
}

/// Makes the next append begin a new segment, and gives the unused blocks of the last one back.
fn close_active(shared: &Shared, active: &mut ActiveSegment) -> Result<()> {
    shared.state.lock().open_room_bytes = 0;
    match active.0.take() {
        Some((open, written)) => {
            open.file.shrink(written.end.into()).during("shrink", &open.segment.path())
        }
        None => Ok(()),
    }
}
