//! The flusher thread: group commit.
//!
//! The flusher syncs everything written so far, then advances the watermark and tells the
//! observers. What is written during a sync forms the next group, so groups grow with the load
//! and no timer is involved. Only appends that asked for [`Flush::Lazily`] wait for one.
//!
//! A failed sync is final. Linux may have marked the lost pages clean, so a second try could
//! succeed and mean nothing. The watermark stays where it was, and the log fails.

use std::sync::atomic::Ordering;
use std::time::Instant;

use super::cache_evict::CacheEvictor;
use super::dirty::{Dirty, DirtyRange};
use super::observe::FlushReport;
use super::options::Flush;
use super::segment::OpenSegment;
use super::segment_file::{Extent, FIRST_FRAME, FileKind};
use super::state::Shared;
use crate::Result;
use crate::error::During;

pub(super) fn run(shared: &Shared) -> Result<()> {
    let mut evictor = CacheEvictor::default();
    loop {
        let (group, began) = wait_for_group(shared)?;
        let synced = group.ranges.iter().try_for_each(|range| sync(shared, range));
        let result = synced.and_then(|()| advance_watermark(shared, &group));
        match &result {
            Ok(at) => {
                let entries = group.entries;
                let bytes = group.bytes();
                shared.options.monitor.flushed(&FlushReport { entries, bytes, took: *at - began });
            }
            Err(error) => shared.fail(error),
        }
        for observer in group.observers {
            observer.flushed(result.as_ref().copied());
        }
        result?;
        for DirtyRange { extent, .. } in group.ranges {
            evictor.flushed(extent.label.id, extent.end.into());
        }
        evictor.release(&shared.dir, shared.options.keep_cached_bytes)?;
    }
}

/// Takes all that is dirty once it is due, and returns it with the time at which its sync begins.
fn wait_for_group(shared: &Shared) -> Result<(Dirty, Instant)> {
    let mut state = shared.state.lock();
    let mut interval_began = None;
    loop {
        state.check()?;
        match state.dirty.flush {
            None => shared.wake_flusher.wait(&mut state),
            Some(Flush::Lazily(rule)) if state.waiters == 0 => {
                let waited = interval_began.get_or_insert_with(Instant::now).elapsed();
                if waited < rule.interval {
                    shared.wake_flusher.wait_for(&mut state, rule.interval - waited);
                } else if state.dirty.is_due(&rule) {
                    break;
                } else {
                    interval_began = None;
                }
            }
            Some(_) => break,
        }
    }
    let began = Instant::now();
    state.syncing_since = Some(began);
    state.syncing_bytes = state.dirty.bytes();
    Ok((std::mem::take(&mut state.dirty), began))
}

fn sync(shared: &Shared, range: &DirtyRange) -> Result<()> {
    let OpenSegment { file, segment, synced, prezeroer } = &*range.open;
    if let failed @ Err(_) = file.sync(range.start.into()..range.extent.end.into()) {
        return failed.during("sync", &segment.path());
    }
    if range.start == FIRST_FRAME {
        // Ranges are synced in order, so the segment before is whole, and can be sealed.
        let name = |kind| segment.label.id.file_name(kind);
        shared.retry_on_enospc(|| {
            shared.dir.rename(&name(FileKind::Spare), &name(FileKind::Segment))
        })?;
        shared.change_manifest(|manifest| {
            range.follows.iter().for_each(|(_, full)| manifest.seal(*full));
            manifest.open(range.extent, shared.options.segment_bytes);
        })?;
        // A segment that was rolled early gives its unused blocks back.
        if let Some((before, Extent { end, .. })) = &range.follows
            && end.0 < shared.options.segment_bytes / 8 * 7
        {
            before.file.shrink((*end).into()).during("shrink", &before.segment.path())?;
        }
    }
    prezeroer.synced(range.extent.end.0 - range.start.0);
    synced.store(range.extent.end.0, Ordering::Release);
    Ok(())
}

fn advance_watermark(shared: &Shared, group: &Dirty) -> Result<Instant> {
    let mut state = shared.state.lock();
    state.check()?;
    state.flushed = group.ranges.last().map(|range| range.extent.last.index);
    state.appends_flushed += group.observers.len() as u64;
    state.syncing_since = None;
    state.syncing_bytes = 0;
    shared.wake_waiters.notify_all();
    Ok(Instant::now())
}
