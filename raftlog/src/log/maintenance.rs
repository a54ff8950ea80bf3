//! The maintenance thread: the slow file work that no append should wait for.
//!
//! It prepares the next segment, records purges, deletes segments that have left the manifest,
//! and moves the tables of sealed segments off the heap.

use super::segment::Spare;
use super::segment_file::{FileKind, SegmentId};
use super::state::{DISK_FULL_RETRY, Shared, Slot, State};
use super::{positions, reserve};
use crate::Result;

pub(super) fn run(shared: &Shared) -> Result<()> {
    let mut next_id = shared.manifest.lock().next_segment;
    loop {
        // Deleting comes even if preparing fails, since it may be what makes room.
        let outcomes = [prepare(shared, &mut next_id), delete(shared), save_positions(shared)];
        let mut retry = false;
        for outcome in outcomes {
            match outcome {
                Err(error) if error.is_disk_full() => retry = true,
                other => other?,
            }
        }
        let mut state = shared.state.lock();
        if retry {
            shared.wake_maintenance.wait_for(&mut state, DISK_FULL_RETRY);
        } else {
            let idle = |state: &mut State| !state.maintenance_due && state.failure.is_none();
            shared.wake_maintenance.wait_while(&mut state, idle);
        }
        state.check()?;
        state.maintenance_due = false;
    }
}

fn prepare(shared: &Shared, next_id: &mut SegmentId) -> Result<()> {
    if shared.state.lock().spare.is_some() {
        return Ok(());
    }
    let options = &shared.options;
    let prepare =
        || Spare::prepare(&shared.dir, *next_id, options.segment_bytes, options.write_path);
    let kept_bytes = options.monitor.bytes_to_keep_free();
    let room = shared.dir.check_room(options.segment_bytes.into(), kept_bytes);
    let spare = room.and_then(|()| prepare());
    let full = spare.as_ref().err().filter(|error| error.is_disk_full());
    let was_full = std::mem::replace(&mut shared.state.lock().disk_full, full.is_some());
    match (full, was_full) {
        (Some(error), false) => tracing::error!(%error, "no room for the next segment"),
        (None, true) if spare.is_ok() => tracing::info!("there is room for the next segment again"),
        _ => {}
    }
    let spare = spare?;
    options.monitor.allocated(shared.dir.free_bytes()?);
    shared.state.lock().spare = Some(spare);
    shared.wake_writer.notify_one();
    *next_id = next_id.next();
    reserve::refill(&shared.dir)
}

/// A segment is deleted only once a manifest without it is durable.
pub(super) fn delete(shared: &Shared) -> Result<()> {
    let purged = shared.state.lock().purged;
    if let Some(purged) = purged
        && shared.manifest.lock().lags_behind(purged)
    {
        shared.change_manifest(|manifest| manifest.purge(purged))?;
    }
    let unlisted = std::mem::take(&mut shared.state.lock().unlisted);
    let has_deleted = !unlisted.is_empty();
    for id in unlisted {
        FileKind::ALL.into_iter().try_for_each(|kind| shared.dir.remove(&id.file_name(kind)))?;
    }
    if has_deleted {
        shared.dir.sync()?;
    }
    shared.state.lock().deleted_before = purged.map(|last| last.index.next());
    Ok(())
}

pub(super) fn save_positions(shared: &Shared) -> Result<()> {
    // The open segment still grows, and so may one that the manifest does not list yet.
    let last_sealed = shared.manifest.lock().last_sealed();
    let mut sealed = shared.state.lock().slots.clone();
    sealed.retain(|slot| Some(slot.extent.label.id) <= last_sealed);
    sealed.iter().try_for_each(|Slot { segment, .. }| {
        positions::save(&shared.dir, segment.label, &segment.positions)
    })
}
