//! What the log's threads share.
//!
//! `state` is never held across IO, so taking it never waits for the disk. `active` and `manifest`
//! are. Locks are taken in this order: `active`, `manifest`, `state`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::dirty::Dirty;
use super::entry_cache::EntryCache;
use super::manifest::Manifest;
use super::observe::Observer;
use super::options::{Flush, Options};
use super::reserve;
use super::segment::{ActiveSegment, Segment, Spare};
use super::segment_file::{Extent, SegmentId};
use crate::threads::{self, Condvar, IoMutex};
use crate::{DataDir, Entry, EntryId, Error, LogIndex, Result, Vote};

pub(super) const DISK_FULL_RETRY: Duration = Duration::from_millis(250);

pub(super) struct Shared {
    pub(super) dir: DataDir,
    pub(super) options: Options,
    /// Whoever holds this lock may write to the open segment, or close it.
    pub(super) active: IoMutex<ActiveSegment>,
    /// Always what is on the disk.
    pub(super) manifest: IoMutex<Manifest>,
    pub(super) state: Mutex<State>,
    pub(super) wake_writer: Condvar,
    pub(super) wake_flusher: Condvar,
    pub(super) wake_maintenance: Condvar,
    pub(super) wake_waiters: Condvar,
}

/// A segment, and the part of it that readers may see.
#[derive(Clone)]
pub(super) struct Slot {
    pub(super) segment: Arc<Segment>,
    pub(super) extent: Extent,
}

pub(super) struct Append {
    pub(super) entries: Vec<Entry>,
    pub(super) flush: Flush,
    pub(super) observer: Box<dyn Observer>,
}

#[derive(Default)]
pub(super) struct State {
    /// Once set, nothing more is written and no watermark moves.
    pub(super) failure: Option<Error>,
    pub(super) vote: Option<Vote>,
    pub(super) purged: Option<EntryId>,
    pub(super) last: Option<EntryId>,
    pub(super) committed: Option<LogIndex>,
    pub(super) slots: Vec<Slot>,
    pub(super) cache: EntryCache,

    pub(super) queue: VecDeque<Append>,
    pub(super) queued_bytes: usize,
    pub(super) writing_since: Option<Instant>,
    pub(super) written: Option<LogIndex>,
    /// The marks have moved since the last frame that recorded them.
    pub(super) marker_due: bool,
    /// This segment takes no more entries, though it may have room.
    pub(super) to_roll: Option<SegmentId>,
    /// Entries that must each be the first of a segment, and are not written yet.
    pub(super) segment_starts: Vec<LogIndex>,

    pub(super) dirty: Dirty,
    pub(super) syncing_since: Option<Instant>,
    pub(super) syncing_bytes: u64,
    pub(super) flushed: Option<LogIndex>,
    /// Waiters compare these two counts, and not indexes, because Raft reuses indexes.
    pub(super) appends_queued: u64,
    pub(super) appends_flushed: u64,
    /// Threads that wait for a flush. While there is one, the flusher is never lazy.
    pub(super) waiters: usize,

    /// What is left of the open segment, if there is one.
    pub(super) open_room_bytes: u64,
    pub(super) spare: Option<Spare>,
    pub(super) disk_full: bool,
    /// Segments that the manifest no longer lists, for the maintenance thread to delete.
    pub(super) unlisted: Vec<SegmentId>,
    /// No file is left of a segment that ended before this entry.
    pub(super) deleted_before: Option<LogIndex>,
    pub(super) maintenance_due: bool,
}

impl State {
    pub(super) fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Everything written is on the disk.
    pub(super) fn is_clean(&self) -> bool {
        self.dirty.is_empty() && self.syncing_since.is_none()
    }

    pub(super) fn first(&self) -> Option<LogIndex> {
        let stored = self.slots.first().map(|slot| slot.extent.first).or(self.cache.first())?;
        Some(self.purged.map_or(stored, |purged| stored.max(purged.index.next())))
    }

    pub(super) fn slot_of(&self, index: LogIndex) -> Option<&Slot> {
        let after = self.slots.partition_point(|slot| slot.extent.last.index < index);
        self.slots.get(after).filter(|slot| slot.extent.first <= index)
    }
}

impl Shared {
    /// Stops the log for good, and fails every append that has not been flushed.
    pub(super) fn fail(&self, error: &Error) {
        let mut state = self.state.lock();
        // A write or sync that was under way when the log was closed can still fail.
        if matches!(error, Error::Io { .. }) {
            state.failure.take_if(|earlier| matches!(earlier, Error::Closed));
        }
        let is_first_failure = state.failure.is_none();
        let error = state.failure.get_or_insert_with(|| error.clone()).clone();
        let mut observers = std::mem::take(&mut state.dirty.observers);
        observers.extend(state.queue.drain(..).map(|append| append.observer));
        drop(state);
        for wake in
            [&self.wake_writer, &self.wake_flusher, &self.wake_maintenance, &self.wake_waiters]
        {
            wake.notify_all();
        }
        if is_first_failure && !matches!(error, Error::Closed) {
            self.options.monitor.failed(&error);
        }
        observers.into_iter().for_each(|observer| observer.flushed(Err(&error)));
    }

    /// Blocks until `done`, hurrying the flusher meanwhile.
    pub(super) fn flush_until(&self, done: impl Fn(&State) -> bool) -> Result<()> {
        let mut state = self.state.lock();
        state.waiters += 1;
        self.wake_flusher.notify_one();
        self.wake_waiters.wait_while(&mut state, |state| state.failure.is_none() && !done(state));
        state.waiters -= 1;
        state.check()
    }

    /// Durably changes the manifest. The maintenance thread then deletes the segments that left it.
    pub(super) fn change_manifest(&self, change: impl FnOnce(&mut Manifest)) -> Result<()> {
        let mut current = self.manifest.lock();
        let mut next = current.clone();
        change(&mut next);
        next.committed = {
            let state = self.state.lock();
            state.check()?;
            state.committed
        };
        if next != *current {
            self.retry_on_enospc(|| next.store(&self.dir))?;
        }
        let ids = current.segments.iter().map(|extent| extent.label.id);
        let mut state = self.state.lock();
        state.unlisted.extend(ids.filter(|&id| !next.lists(id)));
        self.request_maintenance(&mut state);
        *current = next;
        Ok(())
    }

    /// Runs a small write that can be repeated. On a full disk it draws on the reserve, and then
    /// waits for room.
    pub(super) fn retry_on_enospc(&self, store: impl Fn() -> Result<()>) -> Result<()> {
        loop {
            match reserve::draw_on(&self.dir, &store) {
                Err(error) if error.is_disk_full() => self.state.lock().check()?,
                other => return other,
            }
            threads::sleep(DISK_FULL_RETRY);
        }
    }

    pub(super) fn request_maintenance(&self, state: &mut State) {
        state.maintenance_due = true;
        self.wake_maintenance.notify_one();
    }
}
