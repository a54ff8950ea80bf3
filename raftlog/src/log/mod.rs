//! The commit log: numbered entries in fixed-size, memory-mapped segments.
//!
//! An append must not wait for the disk, and an acknowledgement must. So [`CommitLog::append`] only
//! queues the entries, and three threads do the rest:
//!
//! ```text
//! append -> queue -> writer -> page cache -> flusher -> Observer::flushed
//!             \-> cache (readable at once)      maintenance: next segment, deletions
//! ```
//!
//! The log keeps four rules:
//!
//! - An entry that was reported flushed survives any crash, until it is truncated or purged.
//! - After the first failed write or sync, nothing more is written or reported flushed.
//! - No byte of a frame is ever overwritten.
//! - Every read of a segment is checked: against both of the frame's checksums, or against the checksum of
//!   the part that was asked for.
//!
//! Any crash is safe, because of the order of the steps. A segment is synced, then listed in the
//! *manifest*, and only then are its entries reported flushed. A segment is deleted only once a
//! manifest without it is durable. A truncation only records a new end in the manifest. So a start
//! trusts the manifest, and has just one thing to find out: where the last segment ends (`scan.rs`).

mod cache_evict;
mod dirty;
mod entry_cache;
mod flusher;
mod frame;
mod inspection;
mod maintenance;
mod manifest;
mod observe;
mod options;
mod positions;
mod presence;
mod prezero;
mod recovery;
mod repair;
mod reserve;
mod scan;
mod segment;
mod segment_file;
mod state;
#[cfg(test)]
mod tests;
mod truncate;
mod view;
mod vote;
mod writer;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
pub use inspection::Inspection;
pub use observe::{FlushReport, Monitor, Observer, Progress, WriteReport};
pub use options::{Flush, LazyFlush, Options};
use parking_lot::Mutex;
pub use repair::{Rewrite, SegmentReader};
use segment_file::FileKind;
use state::{Append, Shared, Slot, State};
pub use view::LogView;

use crate::error::During;
use crate::threads::{self, Condvar, IoMutex, JoinHandle};
use crate::{DataDir, Entry, EntryId, Error, LogIndex, Result, Vote};

const DIR: &str = "commitlog";

/// An open commit log.
///
/// Any thread may read at any time. The methods that change it take `&self` so that readers can
/// share it, but they are for one owner, who calls them one after another.
///
/// Dropping it without [`CommitLog::close`] is like a crash: what is queued is not written.
pub struct CommitLog {
    shared: Arc<Shared>,
    threads: IoMutex<Vec<JoinHandle<()>>>,
    suspects: Vec<LogIndex>,
}

impl CommitLog {
    /// [`CommitLog::append`] refuses more once this much waits to be written.
    pub const QUEUE_BYTES: usize = 128 << 20;

    /// Recovers the log in `dir`'s `commitlog`, and starts its threads. Blocks.
    pub fn open(dir: &DataDir, mut options: Options) -> Result<Self> {
        options.segment_bytes = options.segment_bytes.clamp(1024, Options::MAX_SEGMENT_BYTES);
        let dir = dir.child(DIR)?;
        let recovery::Recovered { manifest, slots, vote, suspects } =
            recovery::recover(&dir, options.may_create)?;
        let last = slots.last().map(|slot| slot.extent.last).or(manifest.purged);
        let state = State {
            vote,
            purged: manifest.purged,
            last,
            committed: manifest.committed,
            slots,
            written: last.map(|id| id.index),
            flushed: last.map(|id| id.index),
            ..State::default()
        };
        let shared = Shared {
            dir,
            options,
            active: IoMutex::default(),
            manifest: IoMutex::new(manifest),
            state: Mutex::new(state),
            wake_writer: Condvar::new(),
            wake_flusher: Condvar::new(),
            wake_maintenance: Condvar::new(),
            wake_waiters: Condvar::new(),
        };
        let log = Self { shared: Arc::new(shared), threads: IoMutex::default(), suspects };
        log.spawn("log-maintenance", maintenance::run)?;
        log.spawn("log-writer", writer::run)?;
        log.spawn("log-flusher", flusher::run)?;
        Ok(log)
    }

    /// Queues entries that continue the log. They can be read at once, and `observer` is told of
    /// their progress. On an error the observer is dropped untold, and nothing was queued.
    pub fn append(
        &self,
        entries: Vec<Entry>,
        flush: Flush,
        observer: Box<dyn Observer>,
    ) -> Result<()> {
        let mut state = self.shared.state.lock();
        state.check()?;
        if state.queued_bytes >= Self::QUEUE_BYTES {
            return Err(Error::QueueFull);
        }
        let limit = writer::body_limit(self.shared.options.segment_bytes);
        let mut last = state.last;
        for Entry { id, body } in &entries {
            match last.map(|last| last.index.next()) {
                Some(expected) if expected != id.index => {
                    return Err(Error::OutOfOrder { expected, found: id.index });
                }
                _ if body.len() > limit => {
                    return Err(Error::EntryTooLarge { index: id.index, bytes: body.len(), limit });
                }
                _ => last = Some(*id),
            }
        }
        if entries.is_empty() {
            return Err(Error::EmptyAppend);
        }
        for entry in &entries {
            state.queued_bytes += entry_cache::weight(entry);
            state.cache.push(entry.clone());
        }
        state.last = last;
        state.appends_queued += 1;
        state.queue.push_back(Append { entries, flush, observer });
        drop(state);
        self.shared.wake_writer.notify_one();
        Ok(())
    }

    /// Reads the entries of `range` that the log holds, within `max_bytes` of bodies.
    /// The first is returned whatever its size. Blocks.
    pub fn read(&self, range: Range<LogIndex>, max_bytes: usize) -> Result<Vec<Entry>> {
        let range = Self::clamp(&self.shared.state.lock(), range);
        collect(range, max_bytes, |index| {
            let state = self.shared.state.lock();
            if let Some(entry) = state.cache.get(index) {
                return Ok(Some(entry.clone()));
            }
            let Some(Slot { segment, extent }) = state.slot_of(index).cloned() else {
                return Ok(None);
            };
            drop(state);
            segment.read(&extent, index).map(Some)
        })
    }

    /// Reads `part` of an entry's body, given its CRC32C, at a cost that does not grow with the entry.
    /// `None` if the log does not hold the entry, or those bytes have another checksum. Reading the whole
    /// entry then tells why. Blocks.
    pub fn read_part(
        &self,
        index: LogIndex,
        part: Range<usize>,
        checksum: u32,
    ) -> Result<Option<Bytes>> {
        let state = self.shared.state.lock();
        if Self::clamp(&state, index..index.next()).is_empty() {
            return Ok(None);
        } else if let Some(Entry { body, .. }) = state.cache.get(index) {
            return Ok((part.end <= body.len()).then(|| body.slice(part)));
        }
        let Some(Slot { segment, extent }) = state.slot_of(index).cloned() else { return Ok(None) };
        drop(state);
        segment.read_part(&extent, index, part, checksum)
    }

    /// As [`CommitLog::read`], but from the heap alone: `None` if it would take a segment.
    pub fn read_cached(&self, range: Range<LogIndex>, max_bytes: usize) -> Option<Vec<Entry>> {
        let state = self.shared.state.lock();
        let cached = |index| state.cache.get(index).cloned().map(Some).ok_or(());
        collect(Self::clamp(&state, range), max_bytes, cached).ok()
    }

    /// An entry's id, which can be had even if its body is damaged. `None` if the log does not hold
    /// it. Blocks.
    pub fn id_of(&self, index: LogIndex) -> Result<Option<EntryId>> {
        let state = self.shared.state.lock();
        if let Some(entry) = state.cache.get(index) {
            return Ok(Some(entry.id));
        }
        let slot = state.slot_of(index).cloned();
        drop(state);
        let Some(Slot { segment, extent }) = slot else { return Ok(None) };
        let (id, _) = segment.identify(&extent, index)?;
        Ok(Some(id))
    }

    /// Removes every entry from `from` on, durably. Blocks.
    pub fn truncate(&self, from: LogIndex) -> Result<()> {
        self.or_fail(truncate::truncate(&self.shared, from))
    }

    /// Removes every entry up to and including `last_purged`. Blocks only if that is all of them.
    /// Otherwise the purge becomes durable in the background, and a crash may bring the entries back.
    pub fn purge(&self, last_purged: EntryId) -> Result<()> {
        let mut state = self.shared.state.lock();
        state.check()?;
        if state.purged.is_some_and(|purged| purged.index >= last_purged.index) {
            return Ok(());
        }
        if state.last.is_none_or(|last| last.index <= last_purged.index) {
            drop(state);
            return self.or_fail(truncate::restart_after(&self.shared, last_purged));
        }
        state.purged = Some(last_purged);
        let gone = state.slots.partition_point(|slot| slot.extent.last.index <= last_purged.index);
        let unmapped_after_unlocking: Vec<Slot> = state.slots.drain(..gone).collect();
        self.shared.request_maintenance(&mut state);
        drop(state);
        drop(unmapped_after_unlocking);
        Ok(())
    }

    /// Makes the next append begin a new segment, if the open one holds `index` or an earlier
    /// entry. Only whole segments are deleted, so a slow log would otherwise keep its old entries.
    pub fn roll_past(&self, index: LogIndex) {
        let mut state = self.shared.state.lock();
        let last = state.slots.last().map(|slot| slot.extent).filter(|last| last.first <= index);
        state.to_roll = last.map(|last| last.label.id).or(state.to_roll);
    }

    /// Makes the entry at `index` the first of a segment. Call it just before that is appended.
    pub fn begin_segment_at(&self, index: LogIndex) {
        self.shared.state.lock().segment_starts.push(index);
    }

    /// No file is left of a segment that ended before this entry.
    pub fn deleted_before(&self) -> LogIndex {
        self.shared.state.lock().deleted_before.unwrap_or(LogIndex(0))
    }

    /// Frees all but the newest `bytes` of the entries on the heap, unless some are not flushed.
    pub fn shrink_cache(&self, bytes: usize) {
        let mut state = self.shared.state.lock();
        if state.is_clean() {
            let written = state.written;
            state.cache.evict(written, bytes);
            state.cache.shrink_to_fit();
        }
    }

    /// The size of new segments.
    pub fn segment_bytes(&self) -> u64 {
        self.shared.options.segment_bytes.into()
    }

    /// The entries that have been written so far. They stay readable when they are purged.
    pub fn view(&self) -> LogView {
        let state = self.shared.state.lock();
        LogView { slots: state.slots.clone() }
    }

    /// Blocks until everything appended so far is flushed.
    pub fn sync(&self) -> Result<()> {
        let target = self.shared.state.lock().appends_queued;
        self.shared.flush_until(|state| state.appends_flushed >= target)
    }

    /// Blocks until an entry is flushed, whatever waits behind it. The entry must be one that no
    /// truncation can take.
    pub fn sync_through(&self, index: LogIndex) -> Result<()> {
        self.shared.flush_until(|state| state.flushed >= Some(index))
    }

    /// Stores the vote durably, after everything appended so far. Blocks.
    pub fn save_vote(&self, vote: Vote) -> Result<()> {
        self.sync()?;
        self.or_fail(self.shared.retry_on_enospc(|| vote::store(&self.shared.dir, Some(vote))))?;
        self.shared.state.lock().vote = Some(vote);
        Ok(())
    }

    /// Notes that the log is committed up to `index`. The note rides on later frames, so after a
    /// crash [`CommitLog::committed`] may be lower.
    pub fn set_committed(&self, index: LogIndex) {
        let mut state = self.shared.state.lock();
        state.committed = state.committed.max(Some(index)).min(state.last.map(|id| id.index));
        if !std::mem::replace(&mut state.marker_due, true) {
            self.shared.wake_writer.notify_one();
        }
    }

    /// Takes back the note of [`CommitLog::set_committed`]. That becomes durable with the next
    /// [`CommitLog::truncate`].
    pub fn forget_committed(&self) {
        self.shared.state.lock().committed = None;
    }

    /// The highest entry known to be committed. It is never past the end of the log.
    pub fn committed(&self) -> Option<LogIndex> {
        self.shared.state.lock().committed
    }

    /// Fails if the log has failed, or has been closed.
    pub fn check(&self) -> Result<()> {
        self.shared.state.lock().check()
    }

    /// Checks that nobody has deleted or replaced the log's files. Call it every so often, since
    /// writes to a deleted file succeed. Any thread may call it. Blocks.
    ///
    /// Without its open segment, manifest, vote or lock, the log fails for good. A sealed segment
    /// can be rewritten, so for each that is missing, one of its entries is returned.
    pub fn check_files(&self) -> Result<Vec<LogIndex>> {
        self.check()?;
        self.or_fail(presence::check_vital_files(&self.shared))?;
        presence::replace_missing_spare(&self.shared)?;
        presence::missing_sealed_segments(&self.shared)
    }

    /// The vote last saved.
    pub fn vote(&self) -> Option<Vote> {
        self.shared.state.lock().vote
    }

    /// The last entry appended or, in an empty log, the last one purged.
    pub fn last(&self) -> Option<EntryId> {
        self.shared.state.lock().last
    }

    /// The last entry purged.
    pub fn purged(&self) -> Option<EntryId> {
        self.shared.state.lock().purged
    }

    /// The first entry of the segment that holds `index`, once that has been written.
    pub fn segment_start(&self, index: LogIndex) -> Option<LogIndex> {
        self.shared.state.lock().slot_of(index).map(|slot| slot.extent.first)
    }

    /// The watermarks, and what the writer and the flusher are doing.
    pub fn progress(&self) -> Progress {
        let state = self.shared.state.lock();
        let spare_bytes = if state.spare.is_some() { self.segment_bytes() } else { 0 };
        Progress {
            room_bytes: (state.open_room_bytes + spare_bytes)
                .saturating_sub(state.queued_bytes as u64),
            written: state.written,
            flushed: state.flushed,
            queued_bytes: state.queued_bytes,
            dirty_bytes: state.dirty.bytes() + state.syncing_bytes,
            writing_since: state.writing_since,
            syncing_since: state.syncing_since,
            disk_full: state.disk_full,
        }
    }

    /// Stops cleanly: drains the queue, flushes, and seals the last segment. Blocks.
    pub fn close(&self) -> Result<()> {
        self.or_fail(truncate::seal(&self.shared))?;
        self.stop();
        let spare = self.shared.state.lock().spare.take();
        if let Some(spare) = spare {
            self.shared.dir.remove(&spare.segment.label.id.file_name(FileKind::Spare))?;
        }
        maintenance::delete(&self.shared)?;
        // The tables of positions are caches, so a full disk is no reason to fail.
        match maintenance::save_positions(&self.shared) {
            Err(error) if error.is_disk_full() => Ok(()),
            saved => saved,
        }
    }

    /// Stops at once, as a crash would: what is queued is not written. Once this returns, the log
    /// changes no file on its own, and its directory can be opened again. Blocks.
    pub fn abort(&self) {
        self.stop();
    }

    fn clamp(state: &State, range: Range<LogIndex>) -> Range<u64> {
        let Some((first, last)) = state.first().zip(state.last) else { return 0..0 };
        range.start.max(first).0..range.end.min(last.index.next()).0
    }

    fn or_fail(&self, result: Result<()>) -> Result<()> {
        result.inspect_err(|error| self.shared.fail(error))
    }

    fn spawn(&self, name: &str, run: fn(&Shared) -> Result<()>) -> Result<()> {
        let shared = self.shared.clone();
        let body = move || run(&shared).unwrap_or_else(|error| shared.fail(&error));
        let thread = threads::spawn(name, body);
        self.threads.lock().push(thread.during("start a thread for", &self.shared.dir.path(""))?);
        Ok(())
    }

    fn stop(&self) {
        self.shared.fail(&Error::Closed);
        for thread in self.threads.lock().drain(..) {
            if let Err(panic) = thread.join()
                && !std::thread::panicking()
            {
                std::panic::resume_unwind(panic);
            }
        }
    }
}

impl Drop for CommitLog {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Fetches the entries of `range` in order, until one is gone or the next would pass `max_bytes`.
fn collect<E>(
    range: Range<u64>,
    max_bytes: usize,
    mut fetch: impl FnMut(LogIndex) -> Result<Option<Entry>, E>,
) -> Result<Vec<Entry>, E> {
    let mut entries = Vec::new();
    let mut bytes = 0_usize;
    for index in range {
        let Some(entry) = fetch(LogIndex(index))? else { break };
        bytes = bytes.saturating_add(entry.body.len());
        if bytes > max_bytes && !entries.is_empty() {
            break;
        }
        entries.push(entry);
        if bytes >= max_bytes {
            break;
        }
    }
    Ok(entries)
}
