//! Goes through the start of the log, and builds the moves that keep what lives there.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;
use raftlog_core::{LogIndex, PartitionId, Placement};
use raftlog_state::delays::Due;
use raftlog_state::entry::moves::MoveWriter;
use raftlog_state::size::Size;
use raftlog_state::{Partition, ShardState};

use crate::Store;
use crate::cleaner::compaction::{Keyed, SupersededRecords, have_tombstones_expired, settled_ms};
use crate::cleaner::{Survey, owner};
use crate::read::locate::{EntryReader, Unreadable, is_erased, records_in};

/// Appends wait behind a move.
const MOVE_BYTES: Size = Size::new("move", 1 << 20, 300);
/// What one step may read, since an operator's changes wait for it.
const MAX_READ_BYTES: usize = 16 << 20;
const RELOCATIONS: Size = Size::new("relocations", 2048, 2);

/// Only a move of a single entry is larger.
pub fn usual_move_bytes(store: &Store) -> usize {
    MOVE_BYTES.get().min(store.log().segment_bytes() as usize / 4)
}

pub struct Pass {
    /// Where the next move begins.
    pub next: LogIndex,
    pub end: LogIndex,
    superseded: SupersededRecords,
    /// The topics whose records it has copied while their compaction was off. Their verdicts no longer
    /// hold, since a superseded record may now lie after its tombstone.
    outdated: BTreeSet<PartitionId>,
    /// The batches from `next` to `queue_end`.
    queue: VecDeque<(PartitionId, Placement)>,
    queue_end: LogIndex,
    /// That of the first compacted record in the queue.
    number: u64,
}

pub struct Step {
    /// The delayed batches that must be relocated first.
    pub delayed: Vec<Due>,
    pub body: Bytes,
    /// It has no batch.
    pub is_empty: bool,
}

/// What one step decides by.
struct Builder<'a> {
    store: &'a Store,
    state: &'a ShardState,
    clock_ms: u64,
    entries: EntryReader,
    writer: MoveWriter,
    read_bytes: usize,
}

impl Pass {
    pub fn new(Survey { start, superseded, .. }: Survey, end: LogIndex) -> Self {
        Self {
            next: start,
            end,
            superseded,
            outdated: BTreeSet::new(),
            queue: VecDeque::new(),
            queue_end: start,
            number: 0,
        }
    }

    /// Nothing may be hidden between this call and the step's entries. After a failure, of it or of
    /// those, the pass cannot go on.
    pub fn step(&mut self, store: &Store) -> Result<Step, Unreadable> {
        if self.next == self.queue_end {
            let placements =
                store.index.placements(self.next..self.end).map_err(Unreadable::Index)?;
            (self.queue, self.queue_end) = (placements.0.into(), placements.1);
        }
        let (clock_ms, state) = (store.clock_ms(), store.state().clone());
        let most_bytes = usual_move_bytes(store);

        let (mut end, mut delayed, mut delayed_bytes) = (self.queue_end, Vec::new(), 0);
        for (due, held) in state.schedule.by_entry().take_while(|(_, it)| it.entry < self.queue_end)
        {
            let is_full = delayed.len() >= RELOCATIONS.get() || delayed_bytes >= most_bytes as u64;
            // The batches of one transaction go together.
            if is_full && delayed.last().is_some_and(|(_, entry)| *entry < held.entry) {
                end = held.entry;
                break;
            }
            delayed_bytes += held.weight();
            delayed.push((due, held.entry));
        }

        let (entries, writer) = (EntryReader::default(), MoveWriter::default());
        let mut builder =
            Builder { store, state: &state, clock_ms, entries, writer, read_bytes: 0 };
        while let Some(entry) = self.queue.front().map(|it| it.1.batch.entry).filter(|&it| it < end)
        {
            let (was_empty, length) = (builder.writer.is_empty(), builder.writer.len());
            let is_first = builder.read_bytes == 0;
            let (count, number) = self.add_entry(&mut builder, entry)?;
            if (!was_empty && builder.writer.len() > most_bytes)
                || (!is_first && builder.read_bytes > MAX_READ_BYTES)
            {
                builder.writer.truncate(length);
                end = entry;
            } else {
                self.queue.drain(..count);
                self.number = number;
            }
        }
        let entries = std::mem::replace(&mut self.next, end)..end;
        Ok(Step {
            delayed: delayed.into_iter().filter(|it| it.1 < end).map(|it| it.0).collect(),
            is_empty: builder.writer.is_empty(),
            body: builder.writer.finish(entries),
        })
    }

    /// Returns how many batches the entry has, and the number of the first compacted record after it.
    fn add_entry(
        &mut self,
        builder: &mut Builder<'_>,
        entry: LogIndex,
    ) -> Result<(usize, u64), Unreadable> {
        let (mut count, mut number) = (0, self.number);
        for (id, placement) in self.queue.iter().take_while(|it| it.1.batch.entry == entry) {
            let is_numbered = self.superseded.partitions.contains(id);
            if let Some(partition) = owner(builder.state, *id, placement) {
                if is_numbered && !partition.topic.is_compacted() {
                    self.outdated.insert(*id);
                }
                let is_compacting = is_numbered
                    && !self.outdated.contains(id)
                    && !self.superseded.is_too_young(*id, placement);
                let superseded = is_compacting.then_some((&self.superseded, number));
                builder.add(partition, placement, superseded)?;
            }
            number += if is_numbered { placement.records_left.into() } else { 0 };
            count += 1;
        }
        Ok((count, number))
    }
}

impl Builder<'_> {
    /// `superseded` come with the number of the batch's first record.
    fn add(
        &mut self,
        partition: &Partition,
        placement: &Placement,
        superseded: Option<(&SupersededRecords, u64)>,
    ) -> Result<(), Unreadable> {
        let entry = placement.batch.entry;
        let is_new_entry = !self.entries.holds(entry);
        let body = self.entries.read(self.store, entry)?.ok_or(Unreadable::NotHere)?;
        self.read_bytes += if is_new_entry { body.len() } else { 0 };
        let erased = self.state.erased_in(&partition.topic);
        let settled_ms = settled_ms(&body, placement);
        let have_expired = have_tombstones_expired(partition, settled_ms, self.clock_ms);

        let (mut kept, mut has_tombstone, mut is_outlived) = (Vec::new(), false, false);
        for (nth, (offset, record)) in (0..).zip(records_in(&body, partition, placement)?) {
            let mut lives = offset >= partition.first && !is_erased(&erased, placement, record)?;
            if lives && let Some((superseded, first)) = superseded {
                let is_tombstone = Keyed::of(self.state, placement, record)?.is_tombstone;
                lives = !(superseded.is_superseded(first + nth) || (is_tombstone && have_expired));
                has_tombstone |= lives && is_tombstone;
                is_outlived |= lives && is_tombstone && superseded.is_outlived(first + nth);
            }
            kept.extend(lives.then_some((offset, record)));
        }
        let settled_ms = settled_ms.or((has_tombstone && !is_outlived).then_some(self.clock_ms));
        self.writer.add(partition.id, placement, settled_ms, &kept);
        Ok(())
    }
}
