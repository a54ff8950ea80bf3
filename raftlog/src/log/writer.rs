//! The writer thread: moves appends from the queue into the page cache. It never syncs.
//!
//! It takes everything that is queued and writes it with one call per segment. Once the log has
//! been quiet for a moment it adds a marker, so that the last flush is on record too.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};

use super::dirty::DirtyRange;
use super::entry_cache;
use super::frame::{self, ALIGNMENT, HEADER_BYTES, Header, Marks, Position};
use super::observe::WriteReport;
use super::options::Flush;
use super::prezero::Prezeroer;
use super::segment::{ActiveSegment, OpenSegment, Spare};
use super::segment_file::{Extent, FIRST_FRAME};
use super::state::{Append, Shared, Slot};
use crate::error::During;
use crate::{Entry, EntryId, LogIndex, Result};

/// Until the marker is synced, damage to the last flush would pass for a torn tail.
const MARKER_DELAY: Duration = Duration::from_millis(40);

/// Frames in one write. Each has three parts, and Linux takes 1,024 parts in a call.
const FRAMES_PER_WRITE: usize = 340;

/// The largest body that fits in an empty segment, with room left for a marker.
pub(super) fn body_limit(segment_bytes: u32) -> usize {
    let room = (segment_bytes as usize).saturating_sub(FIRST_FRAME.get() + 2 * HEADER_BYTES);
    (room - room % ALIGNMENT).min(Entry::MAX_BODY_BYTES)
}

pub(super) fn run(shared: &Shared) -> Result<()> {
    loop {
        let appends = wait_for_work(shared)?;
        let mut active = shared.active.lock();
        if appends.is_empty() {
            write_marker(shared, &mut active)?;
        } else {
            write_appends(shared, &mut active, appends)?;
        }
    }
}

/// Returns the queued appends, or none if it is time for a marker.
fn wait_for_work(shared: &Shared) -> Result<Vec<Append>> {
    let mut state = shared.state.lock();
    state.writing_since = None;
    loop {
        state.check()?;
        if !state.queue.is_empty() {
            break;
        } else if !state.marker_due {
            shared.wake_writer.wait(&mut state);
        } else if shared.wake_writer.wait_for(&mut state, MARKER_DELAY).timed_out()
            && state.is_clean()
        {
            break;
        }
    }
    state.marker_due = !state.queue.is_empty();
    state.writing_since = Some(Instant::now());
    Ok(state.queue.drain(..).collect())
}

fn write_appends(
    shared: &Shared,
    active: &mut ActiveSegment,
    mut appends: Vec<Append>,
) -> Result<()> {
    let began = Instant::now();
    let faults_before = page_faults();
    appends.iter_mut().for_each(|append| append.observer.write_began(began));

    let entries: Vec<&Entry> = appends.iter().flat_map(|append| &append.entries).collect();
    let count = entries.len();
    let weight: usize = entries.iter().copied().map(entry_cache::weight).sum();
    let written = write_entries(shared, active, &entries);
    let ranges = written.inspect_err(|error| {
        shared.fail(error);
        appends.drain(..).for_each(|append| append.observer.flushed(Err(error)));
    })?;

    let at = Instant::now();
    let faults = page_faults();
    let minor_faults = faults.minor.saturating_sub(faults_before.minor);
    let major_faults = faults.major.saturating_sub(faults_before.major);
    let report = WriteReport { at, minor_faults, major_faults };
    shared.options.monitor.wrote(at - began);
    appends.iter_mut().for_each(|append| append.observer.written(&report));

    let mut state = shared.state.lock();
    for Append { observer, flush, .. } in appends {
        state.dirty.observers.push(observer);
        state.dirty.schedule(flush);
    }
    // If the log has failed meanwhile, this thread ends, and its end fails those observers.
    state.check()?;
    for range in ranges {
        let slot = Slot { segment: range.open.segment.clone(), extent: range.extent };
        state.slots.pop_if(|last| last.extent.label == slot.extent.label);
        state.slots.push(slot);
        state.written = Some(range.extent.last.index);
        state.open_room_bytes = u64::from(shared.options.segment_bytes - range.extent.end.0);
        state.dirty.add(range);
    }
    state.dirty.entries += count as u64;
    state.queued_bytes -= weight;
    let written = state.written;
    let limit = shared.options.cache_bytes + state.queued_bytes;
    state.cache.evict(written, limit);
    shared.wake_flusher.notify_one();
    Ok(())
}

fn write_entries(
    shared: &Shared,
    active: &mut ActiveSegment,
    mut entries: &[&Entry],
) -> Result<Vec<DirtyRange>> {
    let mut state = shared.state.lock();
    let last = entries.last().map(|entry| entry.id.index);
    let starts = Vec::from_iter(state.segment_starts.extract_if(.., |start| Some(*start) <= last));
    // An early roll only frees space sooner, so it must not wait for space.
    let to_roll = state.to_roll.filter(|_| !state.disk_full);
    let committed = state.committed;
    let readable = state.slots.last().map(|slot| slot.extent);
    drop(state);
    let limit = shared.options.segment_bytes as usize - HEADER_BYTES;
    // How many of the entries one write can put into a segment, from `start` on.
    let fitting = |start: Position, entries: &[&Entry]| {
        let mut end = start.get();
        let fits = |entry: &&&Entry| {
            let is_first = end == FIRST_FRAME.get();
            end += frame::frame_bytes(entry.body.len());
            end <= limit && (is_first || !starts.contains(&entry.id.index))
        };
        entries.iter().take(FRAMES_PER_WRITE).take_while(fits).count()
    };
    let mut ranges = Vec::new();
    while let Some(first) = entries.first() {
        let (open, mut extent, follows) = match active.0.take() {
            Some((open, extent))
                if fitting(extent.end, &[first]) == 1 && to_roll != Some(extent.label.id) =>
            {
                (open, extent, None)
            }
            full => {
                let (open, extent) = begin_segment(shared, first.id)?;
                let sealed =
                    full.map(|(before, written)| (before, final_extent(written, readable)));
                (open, extent, sealed)
            }
        };
        let (now, later) = entries.split_at(fitting(extent.end, entries));
        let start = extent.end;
        write_frames(&open, &mut extent, now, committed)?;
        if let Some(zeros) = open.prezeroer.ahead_of(extent.end, &shared.options) {
            write(&open, extent.end, &mut [IoSlice::new(zeros)])?;
        }
        ranges.push(DirtyRange { open: open.clone(), start, extent, follows });
        active.0 = Some((open, extent));
        entries = later;
    }
    Ok(ranges)
}

/// Opens the spare, whose first entry will be `first`. Blocks until there is a spare.
fn begin_segment(shared: &Shared, first: EntryId) -> Result<(Arc<OpenSegment>, Extent)> {
    let Spare { file, segment } = take_spare(shared)?;
    let extent = Extent { label: segment.label, first: first.index, last: first, end: FIRST_FRAME };
    let synced = AtomicU32::new(FIRST_FRAME.0);
    let open = OpenSegment { file, segment, synced, prezeroer: Prezeroer::default() };
    Ok((Arc::new(open), extent))
}

/// The extent at which the manifest seals a full segment. It leaves out a last marker, as readers and
/// repairs do. Otherwise a repaired file would be shorter than the manifest says.
fn final_extent(written: Extent, readable: Option<Extent>) -> Extent {
    let has_same_entries =
        |readable: &Extent| readable.label == written.label && readable.last == written.last;
    readable.filter(has_same_entries).unwrap_or(written)
}

fn write_frames(
    open: &OpenSegment,
    extent: &mut Extent,
    entries: &[&Entry],
    committed: Option<LogIndex>,
) -> Result<()> {
    let start = extent.end;
    let salt = extent.label.salt;
    let marks = marks(open, committed);
    let mut headers = Vec::with_capacity(entries.len());
    for entry in entries {
        let header = Header::entry(entry.id, &entry.body, marks, salt);
        headers.push((extent.end, header.encode(salt, extent.end)));
        extent.end = extent.end.plus(frame::frame_bytes(entry.body.len()));
        extent.last = entry.id;
    }
    let mut parts = Vec::with_capacity(3 * entries.len());
    for ((_, header), Entry { body, .. }) in headers.iter().zip(entries) {
        let padding = &[0; ALIGNMENT][..body.len().next_multiple_of(ALIGNMENT) - body.len()];
        parts.extend([header, &body[..], padding].map(IoSlice::new));
    }
    write(open, start, &mut parts)?;
    open.segment.positions.lock().extend(headers.iter().map(|(position, _)| *position));
    Ok(())
}

fn write_marker(shared: &Shared, active: &mut ActiveSegment) -> Result<()> {
    // Entries leave room for the marker that follows them. A second marker, which would only carry
    // a newer commit, is not worth a new segment.
    let limit = shared.options.segment_bytes as usize;
    let Some((open, extent)) = &mut active.0 else { return Ok(()) };
    if extent.end.get() + HEADER_BYTES > limit {
        return Ok(());
    }
    let start = extent.end;
    let salt = extent.label.salt;
    let header = Header::marker(extent.last, marks(open, shared.state.lock().committed), salt);
    write(open, start, &mut [IoSlice::new(&header.encode(salt, start))])?;
    extent.end = start.plus(HEADER_BYTES);

    let mut state = shared.state.lock();
    state.dirty.add(DirtyRange { open: open.clone(), start, extent: *extent, follows: None });
    state.dirty.schedule(Flush::Now);
    shared.wake_flusher.notify_one();
    Ok(())
}

fn write(open: &OpenSegment, start: Position, parts: &mut [IoSlice<'_>]) -> Result<()> {
    match open.file.write_at(start.into(), parts) {
        Ok(()) => Ok(()),
        failed => failed.during("write", &open.segment.path()),
    }
}

fn marks(open: &OpenSegment, committed: Option<LogIndex>) -> Marks {
    Marks { synced: Position(open.synced.load(Ordering::Acquire)), committed }
}

fn take_spare(shared: &Shared) -> Result<Spare> {
    let mut state = shared.state.lock();
    loop {
        state.check()?;
        if let Some(spare) = state.spare.take() {
            state.open_room_bytes = shared.options.segment_bytes.into();
            shared.request_maintenance(&mut state);
            return Ok(spare);
        }
        shared.wake_writer.wait(&mut state);
    }
}

#[derive(Default)]
struct PageFaults {
    minor: u64,
    major: u64,
}

/// This thread's faults so far. The call fails only on a bad argument.
fn page_faults() -> PageFaults {
    getrusage(UsageWho::RUSAGE_THREAD).map_or(PageFaults::default(), |usage| PageFaults {
        minor: usage.minor_page_faults() as u64,
        major: usage.major_page_faults() as u64,
    })
}
