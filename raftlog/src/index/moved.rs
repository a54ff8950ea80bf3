//! The index of batches that the cleaner has appended again.
//!
//! A moved batch keeps its offsets, so unlike other batches, moved ones are in no order across the
//! runs. Each run has its own moved batches sorted, and a look-up asks every run that has any.

use std::ops::Range;

use super::keys::{Key, KeyHash};
use super::placement::Placement;
use super::run::Run;
use super::{Offset, PartitionId, PartitionIndex};
use crate::{LogIndex, Result};

impl PartitionIndex {
    /// Adds a batch that has been appended again, with its records' keys.
    pub fn add_moved(
        &self,
        partition: PartitionId,
        placement: Placement,
        keys: impl Iterator<Item = (Offset, KeyHash)>,
    ) {
        let mut inner = self.inner.lock();
        inner
            .recent_moved
            .insert((partition, placement.batch.end(), placement.batch.entry), placement);
        inner.recent_count += 1;
        inner.recent_keys.extend(keys.map(|(offset, hash)| Key::of_moved(partition, hash, offset)));
    }

    /// The first `limit` batches that end after `offset`, of those moved into `entries`. Blocks.
    pub fn find_moved(
        &self,
        partition: PartitionId,
        offset: Offset,
        entries: Range<LogIndex>,
        limit: usize,
    ) -> Result<Vec<Placement>> {
        let inner = self.inner.lock();
        let mut nearest = Nearest::new(entries, limit);
        let later = inner.recent_moved.range((partition, offset.plus(1), LogIndex(0))..);
        let of_partition = later.take_while(|((owner, ..), _)| *owner == partition);
        nearest.offer(of_partition.map(|(_, placement)| Ok(*placement)))?;
        let runs = inner.runs.clone();
        drop(inner);
        nearest.search(&runs, partition, offset)?;
        Ok(nearest.found)
    }

    /// Offsets below `before` whose records may have `key`, newest first, whether or not they have been
    /// moved. There may be more or fewer than `limit`, and only an empty result is the end. Blocks.
    pub fn find_key_anywhere(
        &self,
        partition: PartitionId,
        key: &[u8],
        before: Offset,
        limit: usize,
    ) -> Result<Vec<Offset>> {
        // In this order, a record that moves meanwhile is found at least once.
        let mut lists = vec![self.find_key(partition, key, before, limit)?];
        let inner = self.inner.lock();
        let bound = Key::of_moved(partition, KeyHash::of(key), before);
        if !inner.recent_moved.is_empty() {
            lists.push(bound.scan(&inner.recent_keys, limit));
        }
        let runs = inner.runs.clone();
        drop(inner);
        for run in runs.iter().filter(|run| run.has_moved()) {
            lists.push(run.keys().find(bound, limit)?);
        }
        // Below the end of a list that was cut short, some may be missing.
        let lowest = lists.iter().filter_map(|list| list.get(limit - 1)).max().copied();
        let offsets = lists.into_iter().flatten();
        let mut found = Vec::from_iter(offsets.filter(|&offset| Some(offset) >= lowest));
        found.sort_unstable_by(|left, right| right.cmp(left));
        found.dedup();
        Ok(found)
    }

    /// The batches at the start of `entries`, in log order, and the entry before which they end. One
    /// call goes as far as one run does. Blocks.
    pub fn placements(
        &self,
        entries: Range<LogIndex>,
    ) -> Result<(Vec<(PartitionId, Placement)>, LogIndex)> {
        let inner = self.inner.lock();
        let run = inner.runs.iter().find(|run| run.span.last >= entries.start).cloned();
        let mut placements = Vec::new();
        if run.is_none() {
            for (&partition, batches) in &inner.recent {
                placements.extend(batches.iter().map(|&batch| (partition, batch)));
            }
            let moved = inner.recent_moved.iter();
            placements.extend(moved.map(|(&(partition, ..), &placement)| (partition, placement)));
        }
        drop(inner);
        let mut end = entries.end;
        if let Some(run) = run {
            placements = run.items()?.collect::<Result<_>>()?;
            end = end.min(run.span.last.next());
        }
        placements.retain(|(_, placement)| (entries.start..end).contains(&placement.batch.entry));
        placements
            .sort_unstable_by_key(|(_, placement)| (placement.batch.entry, placement.position));
        Ok((placements, end))
    }
}

/// Keeps the first `limit` of the batches that it is shown, by offset.
struct Nearest {
    entries: Range<LogIndex>,
    limit: usize,
    found: Vec<Placement>,
}

impl Nearest {
    /// Only batches in `entries` count.
    fn new(entries: Range<LogIndex>, limit: usize) -> Self {
        Self { entries, limit, found: Vec::new() }
    }

    /// Takes batches in the order of their offsets, and stops at the first that is too far.
    fn offer(&mut self, sorted: impl Iterator<Item = Result<Placement>>) -> Result<()> {
        for placement in sorted {
            let placement = placement?;
            let slot = self.found.partition_point(|kept| kept.batch.first < placement.batch.first);
            if slot == self.limit {
                break;
            } else if self.entries.contains(&placement.batch.entry) {
                self.found.insert(slot, placement);
                self.found.truncate(self.limit);
            }
        }
        Ok(())
    }

    fn search(&mut self, runs: &[Run], partition: PartitionId, offset: Offset) -> Result<()> {
        let Range { start, end } = self.entries;
        let mut overlapping =
            runs.iter().filter(|run| run.span.last >= start && run.span.first < end);
        overlapping.try_for_each(|run| self.offer(run.moved_from(partition, offset)?))
    }
}
