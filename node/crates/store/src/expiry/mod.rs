//! Works out what has expired: by the nodes' retention, and by each topic's own.
//!
//! The leader checks every so often, and the outcome is a *trim*: an entry with each partition's new
//! first offset. A trim only hides records. The cleaner frees their space later.
//!
//! A batch's age is that of the entry which gave it its offsets, wherever it has been moved since.
//!
//! A size limit counts only the live records of the topics that it governs. So commits, leases, retries
//! and deleted records never push a record out. Say a compacted partition has a limit of 100 MB and its
//! batches take 150 MB, of which 30 MB are superseded and 5 MB erased. Then 115 MB live, and up to
//! 15 MB of the oldest are trimmed. `tally.rs` adds up the first of those figures from the index, `superseded.rs`
//! counts the second, and `erased.rs` measures the third when a key is erased.

mod due_trim;
mod erased;
mod ranges;
mod superseded;
mod tally;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};

pub use due_trim::DueTrim;
pub use erased::measure_erasure;
use raftlog_core::{LogIndex, LogView, Offset, PartitionId, Placement};
use raftlog_runtime::config::Retention;
use raftlog_state::stored::{ArchiveFile, Trim};
use raftlog_state::version::Version;
use raftlog_state::{Partition, ShardState};
use superseded::SupersededBytes;
use tally::{Tally, retained_bytes};

use crate::Store;
use crate::read::locate::BATCHES_PER_LOOKUP;
use crate::unreadable::Unreadable;

/// What the leader remembers between two checks, so that each costs only what has changed.
#[derive(Default)]
pub struct Expiry(BTreeMap<PartitionId, PartitionExpiry>);

#[derive(Default)]
struct PartitionExpiry {
    /// No retained batch has an earlier origin.
    oldest: Option<LogIndex>,
    tally: Tally,
    superseded: SupersededBytes,
}

/// What one check decides by.
struct View<'a> {
    store: &'a Store,
    state: &'a ShardState,
    log: &'a LogView,
    erased_bytes: BTreeMap<PartitionId, u64>,
}

impl View<'_> {
    /// It changes whenever a move or a new file may have left records of the partition out.
    fn last_rewrite_of(&self, partition: &Partition) -> u64 {
        self.state.cleaning.moves_end.max(self.state.archive.partition(partition.id).replaced_at)
    }

    /// No record below the offset got its offset after this entry.
    fn last_origin_below(
        &self,
        partition: &Partition,
        offset: Offset,
    ) -> Result<LogIndex, Unreadable> {
        let last = Offset(offset.0 - 1);
        if let Some(file) = self.state.archive.files_from(partition.id, last).next() {
            return Ok(LogIndex(file.last_origin));
        }
        let found = self.store.locate_one(partition.id, last)?.flatten();
        Ok(found
            .map(|placement| placement.origin)
            .or(self.state.retention.newest())
            .unwrap_or(LogIndex(0)))
    }
}

/// A file that cannot be read now holds back only the limit that needs it. The archive reports the trouble.
fn unless_in_the_archive<T>(found: Result<T, Unreadable>) -> Result<Option<T>, Unreadable> {
    match found {
        Err(unreadable) if unreadable.is_in_the_archive() => Ok(None),
        found => found.map(Some),
    }
}

impl Expiry {
    /// The trim that is due, if any is. Blocks.
    pub fn due_trim(
        &mut self,
        store: &Store,
        limits: Retention,
    ) -> Result<Option<DueTrim>, Unreadable> {
        let applied = *store.applied.borrow();
        let clock_ms = store.clock_ms();
        let state = store.state().clone();
        let log = store.log().view();
        let view = View { store, state: &state, log: &log, erased_bytes: state.erased_bytes() };
        self.0.retain(|&id, _| state.topics.get(id).is_some());

        let aged = |age_ms: u64| state.retention.last_entry_at(clock_ms.checked_sub(age_ms)?);
        let by_age = limits.max_age.and_then(|age| aged(age.as_millis() as u64)).min(applied);
        let by_size = limits.max_bytes.map_or(Ok(None), |limit| self.last_beyond(&view, limit));
        let by_size = unless_in_the_archive(by_size)?.flatten().min(applied);
        let through = by_age.max(by_size);
        let trimmed = state.retention.trimmed();

        let mut trim =
            Trim { through: through.max(trimmed).map_or(0, |entry| entry.0), ..Trim::default() };
        for partition in state.topics.partitions().filter(|partition| has_records(partition)) {
            let settings = partition.topic.settings;
            let too_old = if settings.follows_nodes_age() {
                by_age
            } else {
                settings.max_age_ms.and_then(aged)
            };
            let horizon = too_old.max(by_size.filter(|_| settings.follows_nodes_size()));
            if horizon.is_none() && settings.max_bytes.is_none() {
                continue;
            }
            let known = self.0.entry(partition.id).or_default();
            let by_horizon = unless_in_the_archive(known.first_after(store, partition, horizon))?;
            let by_own_size = unless_in_the_archive(known.first_within_own_size(&view, partition))?;
            if let Some(first) =
                by_horizon.max(by_own_size).filter(|&first| first > partition.first)
            {
                if state.version() >= Version::THIRD {
                    trim.last_origin =
                        trim.last_origin.max(Some(view.last_origin_below(partition, first)?.0));
                }
                trim.partitions.push(partition.id.0);
                trim.first_offsets.push(first.0);
            }
        }
        let is_due = through > trimmed || !trim.partitions.is_empty();
        Ok(is_due.then_some(DueTrim { trim, limits, searched: state }))
    }

    /// The last entry whose records the nodes' `retention.max_size` has no room for.
    fn last_beyond(&mut self, view: &View<'_>, limit: u64) -> Result<Option<LogIndex>, Unreadable> {
        let is_governed = |partition: &&Partition| {
            partition.topic.settings.follows_nodes_size() && has_records(partition)
        };
        let limit_of = |partition: &Partition| partition.topic.settings.max_bytes.unwrap_or(limit);
        let governed = Vec::from_iter(view.state.topics.partitions().filter(is_governed));
        let mut bytes = 0;
        for partition in &governed {
            let tally = &mut self.0.entry(partition.id).or_default().tally;
            tally.update(view, partition, limit_of(partition))?;
            bytes += tally.bytes();
        }
        if bytes <= limit {
            return Ok(None);
        }
        let mut live_bytes = 0;
        for partition in &governed {
            let known = self.0.entry(partition.id).or_default();
            let dead_bytes = known.dead_bytes(view, partition, limit_of(partition))?;
            live_bytes += known.tally.bytes().saturating_sub(dead_bytes);
        }
        match live_bytes.saturating_sub(limit) {
            0 => Ok(None),
            excess => self.oldest_taking(view, &governed, excess),
        }
    }

    /// The origin of the last of the oldest batches that take `bytes` together. The newest batch of all
    /// stays, however large.
    fn oldest_taking(
        &self,
        view: &View<'_>,
        partitions: &[&Partition],
        mut bytes: u64,
    ) -> Result<Option<LogIndex>, Unreadable> {
        let mut queues =
            Vec::from_iter(partitions.iter().map(|partition| OldestBatches::of(partition)));
        // A partition is first listed by what is known of it, so that only the oldest partitions
        // are read.
        let known_oldest =
            |partition: &Partition| self.0.get(&partition.id).and_then(|known| known.oldest);
        let listed = partitions
            .iter()
            .enumerate()
            .map(|(place, partition)| Reverse((known_oldest(partition), place)));
        let mut oldest_first = BinaryHeap::from_iter(listed);
        // The latest origin that has been taken.
        let mut taken = None;
        // The latest origin that has been taken, and that a later batch is known to follow.
        let mut followed = None;
        while let Some(Reverse((listed_origin, place))) = oldest_first.pop() {
            let queue = &mut queues[place];
            let Some(batch) = queue.peek(view.store)? else { continue };
            let origin = Some(batch.origin);
            if origin <= listed_origin {
                if origin > taken {
                    followed = taken;
                    if bytes == 0 {
                        break;
                    }
                }
                taken = taken.max(origin);
                bytes = bytes.saturating_sub(retained_bytes(view, queue.partition, &batch)?);
                queue.batches.pop_front();
            }
            oldest_first.push(Reverse((origin, place)));
        }
        Ok(followed)
    }
}

fn has_records(partition: &Partition) -> bool {
    partition.first < partition.end
}

/// A partition's oldest batches, read a few at a time.
struct OldestBatches<'a> {
    partition: &'a Partition,
    batches: VecDeque<Placement>,
    /// The offset after them.
    end: Offset,
}

impl<'a> OldestBatches<'a> {
    fn of(partition: &'a Partition) -> Self {
        Self { partition, batches: VecDeque::new(), end: partition.first }
    }

    fn peek(&mut self, store: &Store) -> Result<Option<Placement>, Unreadable> {
        if self.batches.is_empty() && self.end < self.partition.end {
            let found = store.locate(self.partition.id, self.end, BATCHES_PER_LOOKUP.get())?;
            // A truncation or a deletion has come in between, so the total is no longer true.
            self.batches = found.ok_or(Unreadable::NotHere)?.into();
            self.end = self.batches.back().map_or(self.partition.end, |last| last.batch.end());
        }
        Ok(self.batches.front().copied())
    }
}

impl PartitionExpiry {
    /// The offset after the last batch whose origin is `horizon` or earlier.
    fn first_after(
        &mut self,
        store: &Store,
        partition: &Partition,
        horizon: Option<LogIndex>,
    ) -> Result<Offset, Unreadable> {
        let mut first = partition.first;
        if horizon.is_none() || self.oldest > horizon {
            return Ok(first);
        }
        let mut oldest = None;
        let is_of_one_side = |file: &ArchiveFile| {
            Some(LogIndex(file.last_origin)) <= horizon
                || Some(LogIndex(file.first_origin)) > horizon
        };
        let walked = store.walk_by_files(partition.id, first, is_of_one_side, |placement| {
            // The trim may fail, so the batches that it covers are not passed over next time.
            oldest.get_or_insert(placement.origin);
            let has_expired = Some(placement.origin) <= horizon;
            if has_expired {
                first = placement.batch.end();
            }
            Ok(has_expired)
        });
        // The files that have expired whole go even if the next cannot be read.
        unless_in_the_archive(walked)?;
        self.oldest = oldest;
        Ok(first)
    }

    /// How much of the tally is erased or superseded. It first brings the tally up to date with the
    /// cleaner.
    fn dead_bytes(
        &mut self,
        view: &View<'_>,
        partition: &Partition,
        limit: u64,
    ) -> Result<u64, Unreadable> {
        self.tally.reset_if_outdated(view, partition);
        self.tally.update(view, partition, limit)?;
        self.superseded.count_if_due(view, partition, &self.tally)?;
        let erased_bytes = view.erased_bytes.get(&partition.id).copied().unwrap_or(0);
        Ok(erased_bytes + self.superseded.bytes(partition, &self.tally))
    }

    fn first_within_own_size(
        &mut self,
        view: &View<'_>,
        partition: &Partition,
    ) -> Result<Offset, Unreadable> {
        let Some(limit) = partition.topic.settings.max_bytes else { return Ok(partition.first) };
        self.tally.update(view, partition, limit)?;
        if self.tally.bytes() <= limit {
            return Ok(partition.first);
        }
        let room = limit.saturating_add(self.dead_bytes(view, partition, limit)?);
        let first = self.tally.first_keeping(view, partition, room)?;
        // The newest record stays, however large.
        Ok(first.min(Offset(partition.end.0 - 1)))
    }
}
