//! The index from a partition's offsets to log entries: RocketMQ's ConsumeQueue.
//!
//! The batches of all partitions lie mixed in one log, so a reader needs to be told which entry holds
//! its offset. The index has one item for each batch and for each key, and no payload.
//!
//! New items collect on the heap. When the owner *cuts* them off, about once for each segment, they
//! become a *run*: one sorted file for all partitions, read through a mapping. So neither the heap nor
//! the open files grow with the log or with the number of partitions.
//!
//! ```text
//!            run of entries 0 to 3     run of entries 4 to 6     on the heap
//! partition  0      0      1           0      1      1           0
//! offsets    0..5   5..7   0..9        7..8   9..12  12..20      8..30
//! entry      0      3      1           5      4      6           7
//! ```
//!
//! A partition's offsets rise from run to run. So a look-up of offset 10 in partition 1 bisects the
//! runs, then bisects the second run, and finds entry 4.
//!
//! The index is a cache. It is never synced on the way to an answer, and whatever is missing at a
//! start is filled in again by applying the log.

mod keys;
mod layout;
mod moved;
mod placement;
mod run;
mod sorter;
mod span;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use keys::Key;
pub use keys::KeyHash;
use parking_lot::Mutex;
pub use placement::Placement;
use run::{MovedBatches, Run, Wanted};
pub use sorter::Sorter;
use span::Span;

use crate::data_dir::DRAFT_SUFFIX;
use crate::{DataDir, Error, LogIndex, Result};

const DIR: &str = "index";

/// A partition's number. Partitions are numbered in the order of their creation, alike on every node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PartitionId(pub u32);

/// A record's place in its partition: 0, 1, 2.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Offset(pub u64);

impl Offset {
    /// The offset so many records later.
    pub fn plus(self, records: u32) -> Self {
        Self(self.0.saturating_add(records.into()))
    }
}

impl fmt::Display for Offset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Consecutive records of one partition, and the entry that holds them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Batch {
    /// The first record's offset.
    pub first: Offset,
    /// How many records there are.
    pub records: u32,
    /// The time that the records were given, in milliseconds since the Unix epoch.
    pub timestamp_ms: i64,
    /// The entry.
    pub entry: LogIndex,
}

impl Batch {
    /// The offset after the last record.
    pub fn end(&self) -> Offset {
        self.first.plus(self.records)
    }
}

/// The index of all partitions. One owner adds to it, and any thread may look things up.
pub struct PartitionIndex {
    dir: DataDir,
    inner: Mutex<Inner>,
}

struct Inner {
    /// In log order. Shared, so that a look-up can search them without the lock.
    runs: Arc<Vec<Run>>,
    /// The runs whose saving has failed.
    unsaved: Vec<Span>,
    recent: BTreeMap<PartitionId, Vec<Placement>>,
    recent_moved: MovedBatches,
    recent_count: usize,
    recent_keys: Vec<Key>,
    /// The first entry that no run covers.
    recent_start: LogIndex,
}

/// A run that has been cut off and is still on the heap. Pass it to [`PartitionIndex::save`].
pub struct UnsavedRun(Run);

impl PartitionIndex {
    /// Opens the index in `dir`, with the runs that reach from `start` on without a gap. Blocks.
    ///
    /// Call [`PartitionIndex::keep`] next, to say where applying will resume.
    pub fn open(dir: &DataDir, start: LogIndex) -> Result<Self> {
        let dir = dir.child(DIR)?;
        sorter::delete_files(&dir)?;
        let mut runs = Vec::new();
        let mut next = start;
        for span in dir.list()?.iter().filter_map(|name| Span::parse(name)) {
            let continues = span.first == next || (runs.is_empty() && span.first < next);
            if continues && span.last >= next {
                match Run::open(&dir, span) {
                    Ok(run) => runs.push(run),
                    Err(error @ Error::Io { .. }) => return Err(error),
                    Err(error) => {
                        tracing::warn!(%error, "rebuilding the index from here on");
                        break;
                    }
                }
                next = span.last.next();
            }
        }
        let inner = Inner {
            runs: runs.into(),
            unsaved: Vec::new(),
            recent: BTreeMap::new(),
            recent_moved: BTreeMap::new(),
            recent_count: 0,
            recent_keys: Vec::new(),
            recent_start: next,
        };
        Ok(Self { dir, inner: Mutex::new(inner) })
    }

    /// The last entry of each run, in order: the places where applying could resume.
    pub fn run_ends(&self) -> Vec<LogIndex> {
        self.inner.lock().runs.iter().map(|run| run.span.last).collect()
    }

    /// Keeps just the runs that end inside `entries`, and deletes every other. Entries will be
    /// added again from `entries.end` on. Blocks.
    pub fn keep(&self, entries: Range<LogIndex>) -> Result<()> {
        let mut inner = self.inner.lock();
        Arc::make_mut(&mut inner.runs).retain(|run| entries.contains(&run.span.last));
        inner.recent.clear();
        inner.recent_moved.clear();
        inner.recent_keys.clear();
        inner.recent_count = 0;
        inner.recent_start = entries.end;
        drop(inner);
        self.delete_files(|span| !self.inner.lock().runs.iter().any(|run| run.span == span))
    }

    /// Deletes the runs that hold nothing from `start` on. Blocks.
    pub fn purge_before(&self, start: LogIndex) -> Result<()> {
        Arc::make_mut(&mut self.inner.lock().runs).retain(|run| run.span.last >= start);
        self.delete_files(|span| span.last < start)
    }

    /// Adds a partition's next batch.
    pub fn add(&self, partition: PartitionId, batch: Placement) {
        let mut inner = self.inner.lock();
        inner.recent.entry(partition).or_default().push(batch);
        inner.recent_count += 1;
    }

    /// Adds the keys of a partition's next records.
    pub fn add_keys(&self, partition: PartitionId, keys: impl Iterator<Item = (Offset, KeyHash)>) {
        let keys = keys.map(|(offset, hash)| Key::new(partition, hash, offset));
        self.inner.lock().recent_keys.extend(keys);
    }

    /// Up to `limit` offsets below `before` whose records may have `key`, newest first. It leaves out
    /// the keys of moved batches. Blocks.
    fn find_key(
        &self,
        partition: PartitionId,
        key: &[u8],
        before: Offset,
        limit: usize,
    ) -> Result<Vec<Offset>> {
        let inner = self.inner.lock();
        let bound = Key::new(partition, KeyHash::of(key), before);
        let mut found = bound.scan(&inner.recent_keys, limit);
        let runs = inner.runs.clone();
        drop(inner);
        for run in runs.iter().rev() {
            if found.len() == limit {
                break;
            }
            found.extend(run.keys().find(bound, limit - found.len())?);
        }
        Ok(found)
    }

    /// Shows `visit` the offset of each record whose key has one of the hashes, in no order. A record
    /// that has been moved may be shown twice. Blocks.
    pub fn visit_keys(
        &self,
        partition: PartitionId,
        hashes: &BTreeSet<KeyHash>,
        mut visit: impl FnMut(Offset),
    ) -> Result<()> {
        let inner = self.inner.lock();
        keys::visit_among(&inner.recent_keys, partition, hashes, &mut visit);
        let runs = inner.runs.clone();
        drop(inner);
        runs.iter().try_for_each(|run| run.keys().visit(partition, hashes, &mut visit))
    }

    /// The first entry since the last cut, and how many batches have been added since. Four keys
    /// count as one more.
    pub fn uncut(&self) -> (LogIndex, usize) {
        let inner = self.inner.lock();
        (inner.recent_start, inner.recent_count + inner.recent_keys.len() / 4)
    }

    /// Turns the batches since the last cut into a run that ends with entry `last`.
    pub fn cut(&self, last: LogIndex) -> UnsavedRun {
        let mut inner = self.inner.lock();
        let span = Span { first: inner.recent_start, last };
        let keys = std::mem::take(&mut inner.recent_keys);
        let moved = std::mem::take(&mut inner.recent_moved);
        let run = Run::build(&self.dir, span, &std::mem::take(&mut inner.recent), &moved, keys);
        Arc::make_mut(&mut inner.runs).push(run.clone());
        inner.recent_count = 0;
        inner.recent_start = last.next();
        UnsavedRun(run)
    }

    /// Moves a run from the heap to its file, durably. Earlier runs that could not be saved go first,
    /// because an opening stops at the first that is missing. A run that would leave less than
    /// `kept_bytes` free fails as on a full disk. Blocks.
    pub fn save(&self, UnsavedRun(run): &UnsavedRun, kept_bytes: u64) -> Result<()> {
        let mut inner = self.inner.lock();
        let failed_spans = std::mem::take(&mut inner.unsaved);
        let failed = inner.runs.iter().filter(|held| failed_spans.contains(&held.span));
        let runs = Vec::from_iter(failed.chain([run]).cloned());
        drop(inner);
        for (saved, run) in runs.iter().enumerate() {
            self.save_one(run, kept_bytes).inspect_err(|_| {
                self.inner.lock().unsaved.extend(runs[saved..].iter().map(|run| run.span));
            })?;
        }
        Ok(())
    }

    fn save_one(&self, run: &Run, kept_bytes: u64) -> Result<()> {
        // Someone may have deleted the caches meanwhile.
        self.dir.create()?;
        let mapped = run.save(&self.dir, kept_bytes)?;
        let mut inner = self.inner.lock();
        let runs = Arc::make_mut(&mut inner.runs);
        if let Some(held) = runs.iter_mut().rfind(|held| held.span == run.span) {
            *held = mapped;
        }
        Ok(())
    }

    /// Up to `limit` consecutive batches, the first of which holds `offset`. There may be fewer
    /// even though the partition goes on, and there are none if the offset is not indexed. Blocks.
    pub fn find(
        &self,
        partition: PartitionId,
        offset: Offset,
        limit: usize,
    ) -> Result<Vec<Placement>> {
        let batches = self.find_from(partition, offset, LogIndex(0), limit)?;
        let holds_offset = batches.first().is_some_and(|found| found.batch.first <= offset);
        Ok(if holds_offset { batches } else { Vec::new() })
    }

    /// Up to `limit` consecutive batches that end after `offset`, of those that got their offsets in
    /// entry `from` or later. Blocks.
    pub fn find_from(
        &self,
        partition: PartitionId,
        offset: Offset,
        from: LogIndex,
        limit: usize,
    ) -> Result<Vec<Placement>> {
        let inner = self.inner.lock();
        let wanted = Wanted { partition, offset, from };
        let recent = inner.find_recent(wanted, limit);
        let runs = inner.runs.clone();
        let is_recent =
            inner.recent.get(&partition).is_some_and(|batches| batches[0].batch.first <= offset);
        drop(inner);
        let older = if is_recent { Vec::new() } else { run::find(&runs, wanted, limit)? };
        Ok(if older.is_empty() { recent } else { older })
    }

    /// As [`PartitionIndex::find`], but from the heap alone: `None` if it would take a run.
    pub fn find_cached(
        &self,
        partition: PartitionId,
        offset: Offset,
        limit: usize,
    ) -> Option<Vec<Placement>> {
        let inner = self.inner.lock();
        let is_recent = inner.recent.get(&partition)?[0].batch.first <= offset;
        is_recent.then(|| inner.find_recent(Wanted::anywhere(partition, offset), limit))
    }

    /// Checks every item of the run that ends with `last`, and returns how many there are. Blocks.
    pub fn verify(&self, last: LogIndex) -> Result<usize> {
        let run = self.inner.lock().runs.iter().find(|run| run.span.last == last).cloned();
        run.map_or(Ok(0), |run| run.verify())
    }

    /// Checks every run in a stopped node's directory, and changes nothing. Blocks.
    pub fn inspect(dir: &DataDir) -> Result<Vec<Result<usize>>> {
        let dir = dir.existing_child(DIR);
        let spans = dir.list()?.into_iter().filter_map(|name| Span::parse(&name));
        Ok(spans.map(|span| Run::open(&dir, span)?.verify()).collect())
    }

    /// Deletes the run that `error` is about, so that the next start rebuilds it. Returns whether
    /// the error is about a run. Blocks.
    pub fn discard(&self, error: &Error) -> Result<bool> {
        let Error::Damaged { path, .. } = error else { return Ok(false) };
        let span = path.file_name().and_then(|name| Span::parse(name.to_str()?));
        let Some(damaged) = span else { return Ok(false) };
        self.delete_files(|span| span == damaged)?;
        Ok(true)
    }

    /// A sorter that keeps its files beside the index. Have one at a time.
    pub fn sorter(&self, items_in_memory: usize) -> Sorter {
        Sorter::new(self.dir.clone(), items_in_memory)
    }

    fn delete_files(&self, unwanted: impl Fn(Span) -> bool) -> Result<()> {
        for name in self.dir.list()? {
            if Span::parse(name.trim_end_matches(DRAFT_SUFFIX)).is_some_and(&unwanted) {
                self.dir.remove(&name)?;
            }
        }
        self.dir.sync()
    }
}

impl Inner {
    fn find_recent(&self, wanted: Wanted, limit: usize) -> Vec<Placement> {
        let batches = self.recent.get(&wanted.partition).map_or(&[][..], Vec::as_slice);
        let start = batches.partition_point(|found| wanted.comes_after(&found.batch));
        batches[start..].iter().take(limit).copied().collect()
    }
}

#[cfg(test)]
mod tests;
