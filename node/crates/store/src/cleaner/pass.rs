//! Goes through the start of the log, and builds the moves that keep what lives there.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;
use raftlog_core::{LogIndex, PartitionId, Placement};
use raftlog_state::delays::Due;
use raftlog_state::entry::moves::MoveWriter;
use raftlog_state::size::Size;
use raftlog_state::version::Version;
use raftlog_state::{Partition, ShardState};

use crate::Store;
use crate::cleaner::compaction::{SupersededRecords, have_tombstones_expired};
use crate::cleaner::live_partition;
use crate::cleaner::survey::Survey;
use crate::read::batch::BatchReader;
use crate::read::keyed::Keyed;
use crate::read::locate::is_erased;
use crate::unreadable::Unreadable;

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
    /// All that lives before `end` has been archived, so the moves will be empty.
    pub is_archived: bool,
    superseded: SupersededRecords,
    /// The partitions whose records the pass has copied while their compaction was off. What the survey
    /// found no longer holds for them, since a superseded record may now lie after its tombstone.
    outdated: BTreeSet<PartitionId>,
    /// The batches from `next` to `queue_end`.
    queue: VecDeque<(PartitionId, Placement)>,
    queue_end: LogIndex,
    /// The number of the first compacted record in the queue.
    number: u64,
}

pub struct Step {
    /// The delayed batches that must be relocated first.
    pub delayed: Vec<Due>,
    /// The move.
    pub body: Bytes,
    /// The move has no batch.
    pub is_empty: bool,
}

/// Builds the move of one step.
struct MoveBuilder<'a> {
    store: &'a Store,
    state: &'a ShardState,
    clock_ms: u64,
    reader: BatchReader,
    writer: MoveWriter,
    opened_bytes: usize,
}

impl Pass {
    pub fn new(Survey { start, superseded, .. }: Survey, end: LogIndex) -> Self {
        Self {
            next: start,
            end,
            is_archived: false,
            superseded,
            outdated: BTreeSet::new(),
            queue: VecDeque::new(),
            queue_end: start,
            number: 0,
        }
    }

    /// Builds the next move. No record may be hidden between this call and the step's entries, or the
    /// move would bring it back. If the call or those entries fail, the pass cannot go on.
    pub fn step(&mut self, store: &Store) -> Result<Step, Unreadable> {
        if self.next == self.queue_end {
            let (placements, run_end) =
                store.index.placements(self.next..self.end).map_err(Unreadable::Index)?;
            self.queue = placements.into();
            self.queue_end = run_end;
        }
        let clock_ms = store.clock_ms();
        let state = store.state().clone();
        let most_bytes = usual_move_bytes(store);
        let (delayed, mut end) = delayed_before(&state, self.queue_end, most_bytes);

        let mut builder = MoveBuilder {
            store,
            state: &state,
            clock_ms,
            reader: BatchReader::default(),
            writer: MoveWriter::default(),
            opened_bytes: 0,
        };
        while let Some(entry) = self.first_queued_entry().filter(|&entry| entry < end) {
            let was_empty = builder.writer.is_empty();
            let length_before = builder.writer.len();
            let is_first = builder.read_bytes() == 0;
            let (count, number) = self.add_entry(&mut builder, entry)?;
            let is_too_large = !was_empty && builder.writer.len() > most_bytes;
            let has_read_too_much = !is_first && builder.read_bytes() > MAX_READ_BYTES;
            if is_too_large || has_read_too_much {
                // This entry is left for the next move.
                builder.writer.truncate(length_before);
                end = entry;
            } else {
                self.queue.drain(..count);
                self.number = number;
            }
        }
        let entries = std::mem::replace(&mut self.next, end)..end;
        let passed = delayed.into_iter().filter(|(_, entry)| *entry < end);
        Ok(Step {
            delayed: passed.map(|(due, _)| due).collect(),
            is_empty: builder.writer.is_empty(),
            body: builder.writer.finish(entries),
        })
    }

    fn first_queued_entry(&self) -> Option<LogIndex> {
        self.queue.front().map(|(_, placement)| placement.batch.entry)
    }

    /// Returns how many batches the entry has, and the number of the first compacted record after it.
    fn add_entry(
        &mut self,
        builder: &mut MoveBuilder<'_>,
        entry: LogIndex,
    ) -> Result<(usize, u64), Unreadable> {
        let mut count = 0;
        let mut number = self.number;
        let batches = self.queue.iter().take_while(|(_, placement)| placement.batch.entry == entry);
        for (id, placement) in batches {
            let is_numbered = self.superseded.partitions.contains(id);
            if let Some(partition) = live_partition(builder.state, *id, placement) {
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

/// The delayed batches before `end` that one step relocates, each with its entry. Also returns where
/// the step must end, which is earlier than `end` if there are too many.
fn delayed_before(
    state: &ShardState,
    end: LogIndex,
    most_bytes: usize,
) -> (Vec<(Due, LogIndex)>, LogIndex) {
    let mut delayed = Vec::new();
    let mut bytes = 0;
    for (due, held) in state.schedule.by_entry().take_while(|(_, held)| held.entry < end) {
        let is_full = delayed.len() >= RELOCATIONS.get() || bytes >= most_bytes as u64;
        // The batches of one transaction go together.
        if is_full && delayed.last().is_some_and(|(_, entry)| *entry < held.entry) {
            return (delayed, held.entry);
        }
        bytes += held.weight();
        delayed.push((due, held.entry));
    }
    (delayed, end)
}

impl MoveBuilder<'_> {
    fn read_bytes(&self) -> usize {
        self.reader.read_bytes + self.opened_bytes
    }

    /// Adds what lives of a batch. If compaction applies to the batch, `superseded` comes with the
    /// number of its first record. A batch that loses no record is copied as it is packed.
    fn add(
        &mut self,
        partition: &Partition,
        placement: &Placement,
        superseded: Option<(&SupersededRecords, u64)>,
    ) -> Result<(), Unreadable> {
        let stored =
            self.reader.read(self.store, partition, placement)?.ok_or(Unreadable::NotHere)?;
        let erased = self.state.erased_in(&partition.topic);
        let first = placement.batch.first;
        let may_lose_records =
            superseded.is_some() || first < partition.first || stored.may_have_erased(&erased);
        if !may_lose_records && let Some(payload) = stored.to_payload() {
            self.writer.add(partition.id, placement, stored.settled_ms, payload);
            return Ok(());
        }

        self.opened_bytes += stored.bytes_to_open();
        let open = stored.open(self.store)?;
        let have_expired = have_tombstones_expired(partition, stored.settled_ms, self.clock_ms);
        let mut kept = Vec::new();
        let mut has_tombstone = false;
        // A move cannot tell what the partition's files hold.
        let mut is_outlived = self.state.archive.files_of(partition.id).next().is_some();
        for (nth, (offset, record)) in (0..).zip(open.records()) {
            let mut lives = offset >= partition.first && !is_erased(&erased, placement, record)?;
            if lives && let Some((superseded, first_number)) = superseded {
                let is_tombstone = Keyed::of(self.state, placement, record)?.is_tombstone;
                lives =
                    !(superseded.contains(first_number + nth) || (is_tombstone && have_expired));
                has_tombstone |= lives && is_tombstone;
                is_outlived |= lives && is_tombstone && superseded.is_outlived(first_number + nth);
            }
            kept.extend(lives.then_some((offset, record)));
        }
        let settled_ms =
            stored.settled_ms.or((has_tombstone && !is_outlived).then_some(self.clock_ms));
        if kept.is_empty() {
            return Ok(());
        } else if self.state.version() < Version::THIRD {
            self.writer.add_bare(partition.id, placement, settled_ms, &kept);
            return Ok(());
        }
        let payload = stored.retaining(self.state, placement, &kept)?;
        self.writer.add(partition.id, placement, settled_ms, payload);
        Ok(())
    }
}
