//! Where in a partition the records of some keys may be, by the index alone.
//!
//! With that, work on a few keys opens only their batches, however large the partition is.

use std::collections::BTreeSet;

use raftlog_core::{Batch, KeyHash, Offset, PartitionId};

use crate::Store;
use crate::unreadable::Unreadable;
use raftlog_state::stored::ArchiveFile;

/// Offsets are noted in ranges of this length, so that a key which fills its partition takes little memory.
const OFFSETS_PER_RANGE: u64 = 32;

/// The numbers of the ranges that may have such a record.
pub(crate) struct Candidates(BTreeSet<u64>);

impl Candidates {
    /// Of the archive, it asks only the files that `is_asked` picks. Blocks.
    pub fn of(
        store: &Store,
        partition: PartitionId,
        hashes: &BTreeSet<KeyHash>,
        is_asked: impl Fn(&ArchiveFile) -> bool,
    ) -> Result<Self, Unreadable> {
        if !store.is_complete() {
            return Err(Unreadable::NotHere);
        }
        let mut ranges = BTreeSet::new();
        let mut note = |offset: Offset| _ = ranges.insert(offset.0 / OFFSETS_PER_RANGE);
        // In this order, a record that is archived meanwhile is found at least once.
        store.index.visit_keys(partition, hashes, &mut note).map_err(Unreadable::Index)?;
        let mut from = Offset(0);
        'look_again: loop {
            let archive = store.state().archive.clone();
            let files = archive.files_from(partition, from).filter(|file| is_asked(file));
            let files = Vec::from_iter(files.cloned());
            for (slot, file) in files.iter().enumerate() {
                if !store.visit_keys_in_file(file, &files[slot + 1..], hashes, &mut note)? {
                    continue 'look_again;
                }
                from = file.offsets().end;
            }
            return Ok(Self(ranges));
        }
    }

    /// The first offset from `offset` on that may have such a record.
    pub fn next_from(&self, offset: Offset) -> Option<Offset> {
        let range = self.0.range(offset.0 / OFFSETS_PER_RANGE..).next()?;
        Some(offset.max(Offset(range * OFFSETS_PER_RANGE)))
    }

    /// Those of a batch's records that may be such a record. None after the last of them is gone through.
    pub fn among<'a>(
        &self,
        batch: &Batch,
        mut records: impl Iterator<Item = (Offset, &'a [u8])>,
    ) -> impl Iterator<Item = &'a [u8]> {
        let mut from = batch.first;
        std::iter::from_fn(move || {
            let next = self.next_from(from).filter(|&next| next < batch.end())?;
            let (offset, record) = records.find(|(offset, _)| *offset >= next)?;
            from = offset.plus(1);
            Some(record)
        })
    }

    pub fn touch(&self, batch: &Batch) -> bool {
        self.next_from(batch.first).is_some_and(|offset| offset < batch.end())
    }
}
