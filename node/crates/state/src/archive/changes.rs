//! How entries change the archive: a leader's round, a trim or a deletion, and an operator's word.

use std::ops::Range;

use raftlog_core::{LogIndex, Offset, PartitionId};

use crate::ShardState;
use crate::archive::Archive;
use crate::outcome::Refusal;
use crate::stored::{
    ArchiveChange, ArchiveFile, ArchiveOwner, ArchivedPartition, Cleared, Compacted, FileId,
    Replacement,
};

impl ShardState {
    /// A change takes effect whole or not at all, but for the partitions that have been deleted.
    pub(crate) fn change_archive(
        &mut self,
        entry: LogIndex,
        change: &ArchiveChange,
    ) -> Result<(), Refusal> {
        if change.built_at < self.archive.progress.fence {
            return Err(Refusal::ArchiveChanged);
        }
        let mut changed = self.clone();
        changed.archive.progress.fence = entry.0;
        changed.archive.adopt(&change.cluster_id);
        for replacement in &change.replacements {
            changed.replace(entry, replacement)?;
        }
        for &Compacted { partition, compaction } in &change.compacted {
            if changed.topics.get(PartitionId(partition)).is_some() {
                changed.archive.partition_mut(PartitionId(partition)).compaction = compaction;
            }
        }
        changed.archive.note_cleaned_for(change.cleaned_for);
        let progress = &mut changed.archive.progress;
        if let Some(Cleared { through, clock_ms }) = change.cleared {
            progress.cleared_through = progress.cleared_through.max(through);
            progress.erased_since_ms =
                (changed.cleaning.last_erasure > through).then_some(clock_ms);
        }
        changed.forget_erasures();
        *self = changed;
        Ok(())
    }

    fn replace(&mut self, entry: LogIndex, replacement: &Replacement) -> Result<(), Refusal> {
        let id = PartitionId(replacement.partition);
        let Some(partition) = self.topics.get(id) else { return Ok(()) };
        let offsets = Offset(replacement.start_offset)..Offset(replacement.end_offset);
        let archive = &mut self.archive;
        let adjoins = offsets.start <= archive.end_of(id) && offsets.end <= partition.end;
        let covers = |file: &ArchiveFile| {
            offsets.start <= file.offsets().start && file.offsets().end <= offsets.end
        };
        let replaced = archive.overlapping(id, &offsets);
        if !adjoins || !replaced.iter().chain(&replacement.file).all(covers) {
            return Err(Refusal::ArchiveChanged);
        }
        replaced.iter().for_each(|file| archive.unlist(file));
        if let Some(file) = replacement.file {
            let owner = if replacement.is_in_bucket { archive.note_own_object() } else { 0 };
            archive.list(ArchiveFile { partition: id.0, owner, ..file }.into());
        }
        archive.progress.changed_at = entry.0;
        let leaves_the_log = offsets.end > archive.end_of(id);
        let archived = archive.partition_mut(id);
        archived.end_offset = archived.end_offset.max(offsets.end.0);
        archived.replaced_at = entry.0;
        self.trim_archive(entry, id);
        if leaves_the_log {
            self.note_hidden(entry);
        }
        if let Some(through) = replacement.superseded_through {
            self.deadlines.note_superseded(LogIndex(through), replacement.due_ms);
        }
        Ok(())
    }

    /// Drops the files below a partition's first offset, and notes whether that offset cuts the next.
    pub(crate) fn trim_archive(&mut self, entry: LogIndex, id: PartitionId) {
        let archive = &mut self.archive;
        let Some(partition) = self.topics.get(id).filter(|_| archive.partitions.contains_key(&id))
        else {
            return;
        };
        let has_dropped = archive.drop_below(entry, id, partition.first);
        let first_file = archive.files_of(id).next();
        let is_cut = first_file.is_some_and(|file| file.offsets().start < partition.first);
        let since_ms = &mut archive.partition_mut(id).cut_since_ms;
        let earlier_ms = since_ms.filter(|_| !has_dropped);
        *since_ms = is_cut.then(|| earlier_ms.unwrap_or(self.retention.clock_ms()));
        if is_cut {
            archive.cut.insert(id);
        } else {
            archive.cut.remove(&id);
        }
    }

    pub(crate) fn give_up_file(&mut self, entry: LogIndex, id: FileId) -> Result<(), Refusal> {
        let file = self.archive.get(id).cloned().ok_or(Refusal::NoSuchFile)?;
        self.archive.unlist(&file);
        self.archive.progress.changed_at = entry.0;
        self.archive.partition_mut(file.partition()).replaced_at = entry.0;
        self.topics.note_gaps([file.partition()]);
        self.trim_archive(entry, file.partition());
        Ok(())
    }

    /// Forgets the erasures whose records neither the log nor a file holds.
    pub(crate) fn forget_erasures(&mut self) {
        let through = self.live_start().min(self.archive.clear_through());
        let forgotten = self.erasures.forget_up_to(through);
        let progress = &mut self.archive.progress;
        // Nothing would hide those records in a file that is still being built.
        if let Some(last) = forgotten.filter(|_| !self.archive.owners.is_empty()) {
            progress.fence = progress.fence.max(last.0);
        }
        if self.erasures.is_empty() {
            progress.erased_since_ms = None;
        }
    }
}

impl Archive {
    pub(crate) fn delete_partition(&mut self, entry: LogIndex, id: PartitionId) {
        self.drop_below(entry, id, Offset(u64::MAX));
        self.partitions.remove(&id);
        self.sizes.remove(&id);
        self.cut.remove(&id);
    }

    pub(crate) fn note_erasure(&mut self, clock_ms: u64) {
        self.progress.erased_since_ms.get_or_insert(clock_ms);
    }

    pub(crate) fn note_cleaned_for(&mut self, goal: u64) {
        self.progress.cleaned_for = self.progress.cleaned_for.max(goal);
    }

    pub(crate) fn release(&mut self, cluster_id: &str) {
        for owner in self.owners.iter_mut().filter(|owner| owner.cluster_id == cluster_id) {
            owner.has_objects = false;
        }
    }

    /// Makes a cluster the owner of the objects that are stored from now on.
    fn adopt(&mut self, cluster_id: &str) {
        if self.owners.last().is_none_or(|last| last.cluster_id != cluster_id) {
            self.owners
                .push(ArchiveOwner { cluster_id: cluster_id.to_owned(), has_objects: false });
        }
    }

    /// Returns the number of the present owner.
    fn note_own_object(&mut self) -> u32 {
        if let Some(own) = self.owners.last_mut() {
            own.has_objects = true;
        }
        self.owners.len() as u32
    }

    fn partition_mut(&mut self, id: PartitionId) -> &mut ArchivedPartition {
        let new = || ArchivedPartition { partition: id.0, ..ArchivedPartition::default() };
        self.partitions.entry(id).or_insert_with(new)
    }

    fn overlapping(&self, id: PartitionId, offsets: &Range<Offset>) -> Vec<ArchiveFile> {
        let later = self.files_from(id, offsets.start).map(|file| **file);
        later.take_while(|file| file.offsets().start < offsets.end).collect()
    }

    /// Returns whether there was a file that ends by `first`.
    fn drop_below(&mut self, entry: LogIndex, id: PartitionId, first: Offset) -> bool {
        let below = self.files_of(id).take_while(|file| file.offsets().end <= first);
        let below = Vec::from_iter(below.cloned());
        for file in &below {
            self.unlist(file);
            self.progress.changed_at = entry.0;
        }
        !below.is_empty()
    }
}
