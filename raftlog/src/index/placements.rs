//! What the index offers the cleaner, and readers of a log in which batches move.

use std::ops::Range;

use super::keys::Key;
use super::moved::Nearest;
use super::run::{self, Wanted};
use super::{Batch, Offset, PartitionId, PartitionIndex, Placement, Sorter};
use crate::{LogIndex, Result};

impl PartitionIndex {
    /// Adds a batch that has been appended again, with its records' keys.
    pub fn add_moved<'a>(
        &self,
        topic: PartitionId,
        placement: Placement,
        keys: impl Iterator<Item = (Offset, &'a [u8])>,
    ) {
        let mut inner = self.inner.lock();
        inner.recent_moved.insert((topic, placement.batch.end(), placement.batch.entry), placement);
        inner.recent_count += 1;
        inner.recent_keys.extend(keys.map(|(offset, key)| Key::of_moved(topic, key, offset)));
    }

    /// Up to `limit` consecutive batches that end after `offset`, of those that got their offsets in
    /// entry `from` or later. Blocks.
    pub fn find_from(
        &self,
        topic: PartitionId,
        offset: Offset,
        from: LogIndex,
        limit: usize,
    ) -> Result<Vec<Batch>> {
        let (inner, wanted) = (self.inner.lock(), Wanted { topic, offset, from });
        let (recent, runs) = (inner.find_recent(wanted, limit), inner.runs.clone());
        let is_recent = inner.recent.get(&topic).is_some_and(|batches| batches[0].first <= offset);
        drop(inner);
        let older = if is_recent { Vec::new() } else { run::find(&runs, wanted, limit)? };
        Ok(if older.is_empty() { recent } else { older })
    }

    /// The first `limit` batches that end after `offset`, of those moved into `entries`. Blocks.
    pub fn find_moved(
        &self,
        topic: PartitionId,
        offset: Offset,
        entries: Range<LogIndex>,
        limit: usize,
    ) -> Result<Vec<Placement>> {
        let (inner, mut nearest) = (self.inner.lock(), Nearest::new(entries, limit));
        let later = inner.recent_moved.range((topic, offset.plus(1), LogIndex(0))..);
        nearest.offer(later.take_while(|(key, _)| key.0 == topic).map(|(_, it)| Ok(*it)))?;
        let runs = inner.runs.clone();
        drop(inner);
        nearest.search(&runs, topic, offset)?;
        Ok(nearest.found)
    }

    /// As [`PartitionIndex::find_key`], for moved records too. It may return more or fewer than
    /// `limit`, and only an empty result is the end. Blocks.
    pub fn find_key_anywhere(
        &self,
        topic: PartitionId,
        key: &[u8],
        before: Offset,
        limit: usize,
    ) -> Result<Vec<Offset>> {
        // In this order, a record that moves meanwhile is found at least once.
        let mut lists = vec![self.find_key(topic, key, before, limit)?];
        let (inner, bound) = (self.inner.lock(), Key::of_moved(topic, key, before));
        if !inner.recent_moved.is_empty() {
            lists.push(bound.scan(&inner.recent_keys, limit));
        }
        let runs = inner.runs.clone();
        drop(inner);
        for run in runs.iter().filter(|run| run.has_moved()) {
            lists.push(run.find_key(bound, limit)?);
        }
        // Below the end of a list that was cut short, some may be missing.
        let lowest = lists.iter().filter_map(|list| list.get(limit - 1)).max().copied();
        let mut found =
            Vec::from_iter(lists.into_iter().flatten().filter(|&it| Some(it) >= lowest));
        found.sort_unstable_by(|a, b| b.cmp(a));
        found.dedup();
        Ok(found)
    }

    /// The batches in the first of `entries`, in log order, and the entry before which those end.
    /// That is one run's worth. Blocks.
    pub fn placements(
        &self,
        entries: Range<LogIndex>,
    ) -> Result<(Vec<(PartitionId, Placement)>, LogIndex)> {
        let inner = self.inner.lock();
        let run = inner.runs.iter().find(|run| run.span.last >= entries.start).cloned();
        let mut placements = Vec::new();
        if run.is_none() {
            for (&topic, batches) in &inner.recent {
                placements.extend(batches.iter().map(|&batch| (topic, batch.into())));
            }
            placements.extend(inner.recent_moved.iter().map(|(key, it)| (key.0, *it)));
        }
        drop(inner);
        let mut end = entries.end;
        if let Some(run) = run {
            placements = run.items()?.collect::<Result<_>>()?;
            end = end.min(run.span.last.next());
        }
        placements.retain(|(_, it)| (entries.start..end).contains(&it.batch.entry));
        placements.sort_unstable_by_key(|(_, it)| (it.batch.entry, it.position));
        Ok((placements, end))
    }

    /// A sorter that keeps its files beside the index. Have one at a time.
    pub fn sorter(&self, items_in_memory: usize) -> Sorter {
        Sorter::new(self.dir.clone(), items_in_memory)
    }
}
