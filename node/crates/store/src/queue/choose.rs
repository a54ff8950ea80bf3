//! Chooses the records that a subscription's waiting workers get next.
//!
//! First come those that are due again, then the next records of keys that have become free, and then
//! new ones from the cursors. The state checks each step when the choice is applied.
//!
//! A choice that leases nothing is not worth an entry at once. The dispatcher keeps it as a *draft*, and
//! the next choice goes on from where the draft has got to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use raftlog_core::{LogIndex, Offset, PartitionId};
use raftlog_state::entry::command::AppendCommand;
use raftlog_state::entry::moves::Records;
use raftlog_state::size::Size;
use raftlog_state::stored::grant::Source;
use raftlog_state::stored::{BlockedKey, Choice, Grant, LatestBatch};
use raftlog_state::subscriptions::{Blocked, OrderKey, RecordId, Subscription};
use raftlog_state::{Partition, ShardState};

use crate::Store;
use crate::queue::dead_letters::restore_original;
use crate::queue::draft::Cursors;
use crate::queue::lookahead::{Lookahead, Next};
use crate::queue::records::{Found, Interest, RecordRange, RecordReader, SCAN_BYTES};
use crate::queue::workers::{Assigned, Assignment, BYTES_PER_WORKER, LeaseLimits};
use crate::read::locate::Unreadable;
use crate::read::page::StoredRecord;

/// The records and keys that one choice names, which bounds its entry and the time to apply it.
const MAX_STEPS: Size = Size::new("steps of a choice", 5000, 5);

/// What a choice is to be made for.
pub struct AssignmentInput {
    pub subscription: u32,
    pub workers: Vec<LeaseLimits>,
    /// Of all the records together, unless the first is larger.
    pub max_bytes: usize,
    /// Which lane goes first. It counts up, so that none starves.
    pub rotation: usize,
    pub draft: Option<Arc<Choice>>,
}

#[derive(Default)]
pub struct Chosen {
    /// `None` if it would change nothing.
    pub choice: Option<Choice>,
    pub epoch: u64,
    /// One for each of its grants.
    pub assigned: Vec<Assigned>,
    pub bytes: usize,
    /// It has stopped at a limit, so there may be more to find at once.
    pub is_cut_short: bool,
}

pub fn choose(
    store: &Store,
    input: &AssignmentInput,
    lookahead: &mut Lookahead,
) -> Result<Chosen, Unreadable> {
    let (state, clock_ms) = (store.state().clone(), store.clock_ms());
    let Some(mut chooser) = Chooser::new(store, &state, input, lookahead) else {
        return Ok(Chosen::default());
    };
    chooser.take_due(clock_ms)?;
    chooser.take_from_free_keys()?;
    let mut cursors = Vec::from_iter(state.cursors_of(chooser.subscription));
    let first = input.rotation % cursors.len().max(1);
    cursors.rotate_left(first);
    chooser.begin_part();
    for (partition, end) in cursors {
        chooser.take_from_cursor(partition, end)?;
    }
    Ok(chooser.finish(None))
}

/// Chooses from an append that is still on its way into the log, so that its leases are committed along
/// with it. The choice has no effect unless the batch gets the offsets that it is expected to. It does
/// not block.
pub fn choose_ahead(
    store: &Store,
    input: &AssignmentInput,
    lookahead: &mut Lookahead,
    body: &Bytes,
) -> Result<Chosen, Unreadable> {
    let state = store.state().clone();
    let (Some(mut chooser), Ok(append)) =
        (Chooser::new(store, &state, input, lookahead), AppendCommand::parse(body))
    else {
        return Ok(Chosen::default());
    };
    let is_caught_up = |partition: &&Partition| {
        chooser.cursors.of(chooser.subscription, partition.id) == partition.end
    };
    let Some(partition) = state.partition(append.request.topic).filter(is_caught_up) else {
        return Ok(Chosen::default());
    };
    let (request, timestamp_ms) =
        (append.request.encoded(), partition.next_timestamp_ms(append.timestamp_ms));
    let records =
        Records::of_request(partition.end, request).map(|(offset, record)| StoredRecord {
            offset,
            timestamp_ms,
            encoded: body.slice_ref(record),
            has_system_headers: true,
        });
    let end = partition.end.plus(append.request.record_count as u32);
    let range =
        RecordRange { start: partition.end, end, entry: LogIndex(0), records: records.collect() };
    chooser.reader.keep(partition.id, range);
    chooser.take_from_cursor(partition, end)?;
    Ok(chooser.finish(Some(LatestBatch::new(partition.id, partition.end, request))))
}

struct Chooser<'a> {
    state: &'a ShardState,
    subscription: &'a Subscription,
    input: &'a AssignmentInput,
    reader: RecordReader<'a>,
    lookahead: &'a mut Lookahead,
    /// The reader's count at which the present part of the choice stops.
    until_bytes: usize,
    assignments: Vec<Assignment>,
    /// The hands that can take more are among these. Suspects take theirs from the end.
    open: std::ops::Range<usize>,
    /// How many more records the cursors may lease, or keys they may block.
    room: usize,
    leased_keys: BTreeSet<OrderKey>,
    passed: BTreeMap<(OrderKey, PartitionId), Blocked>,
    cursors: Cursors,
    choice: Choice,
    chosen: Chosen,
}

impl<'a> Chooser<'a> {
    fn new(
        store: &'a Store,
        state: &'a ShardState,
        input: &'a AssignmentInput,
        lookahead: &'a mut Lookahead,
    ) -> Option<Self> {
        let subscription = state.subscriptions.get(input.subscription)?;
        lookahead.follow(subscription);
        let draft = input.draft.as_deref().filter(|draft| draft.revision == subscription.revision);
        let passed = draft.into_iter().flat_map(|draft| &draft.passed);
        let passed =
            BTreeMap::from_iter(passed.map(|it| ((it.key, PartitionId(it.topic)), it.into())));
        let newly_blocked = passed.keys().filter(|key| !subscription.blocked().contains_key(*key));
        Some(Self {
            state,
            subscription,
            input,
            reader: RecordReader::new(store, state),
            lookahead,
            until_bytes: SCAN_BYTES.get(),
            assignments: vec![Assignment::default(); input.workers.len()],
            open: 0..input.workers.len(),
            room: state.subscriptions.room_of(subscription).saturating_sub(newly_blocked.count()),
            leased_keys: BTreeSet::new(),
            passed,
            cursors: Cursors::after(draft),
            choice: Choice { missed: draft.map_or(0, |draft| draft.missed), ..Choice::default() },
            chosen: Chosen { epoch: subscription.epoch, ..Chosen::default() },
        })
    }

    fn begin_part(&mut self) {
        self.until_bytes = self.reader.read_bytes + SCAN_BYTES.get();
    }

    /// Whether there is room for one more step.
    fn may_step(&mut self) -> bool {
        let Choice { grants, gone, exhausted, .. } = &self.choice;
        let is_at_limit = grants.len() + gone.len() + exhausted.len() + self.passed.len()
            >= MAX_STEPS.get()
            || self.chosen.bytes >= self.input.max_bytes;
        self.chosen.is_cut_short |= is_at_limit;
        !is_at_limit && !self.open.is_empty()
    }

    /// The same, for a step that may have to read.
    fn may_read(&mut self) -> bool {
        let has_read_enough = self.reader.read_bytes >= self.until_bytes;
        self.chosen.is_cut_short |= has_read_enough;
        !has_read_enough && self.may_step()
    }

    fn take_due(&mut self, clock_ms: u64) -> Result<(), Unreadable> {
        let subscription = self.subscription;
        for id in subscription.redeliveries_due(clock_ms).take(MAX_STEPS.get()) {
            let unsettled = &subscription.unsettled()[&id];
            if !self.may_read() {
                break;
            } else if unsettled.is_suspect() && self.assignments[self.open.end - 1].records > 0 {
                continue;
            }
            match self.reader.record(id)? {
                Some(found) => {
                    _ = self.assign(
                        found,
                        unsettled.key,
                        Source::Unsettled,
                        unsettled.is_suspect(),
                    )?
                }
                None => self.choice.gone.push(id.into()),
            }
        }
        Ok(())
    }

    fn take_from_free_keys(&mut self) -> Result<(), Unreadable> {
        let (subscription, state) = (self.subscription, self.state);
        let workers = &self.input.workers[self.open.clone()];
        let wanted = workers.iter().map(|it| it.max_records).sum::<usize>().min(MAX_STEPS.get());
        let ready = subscription.ready().take(wanted);
        let ready = Vec::from_iter(ready.filter_map(|(key, partition)| {
            Some((
                key,
                state.topics.get(partition)?,
                subscription.blocked().get(&(key, partition))?,
            ))
        }));

        let mut unknown = BTreeMap::<PartitionId, (&Partition, BTreeSet<_>)>::new();
        for &(key, partition, blocked) in &ready {
            if let Next::SearchFrom(offset) = self.lookahead.next(key, partition, blocked) {
                unknown
                    .entry(partition.id)
                    .or_insert((partition, BTreeSet::new()))
                    .1
                    .insert((offset, key));
            }
        }
        self.begin_part();
        for (partition, keys) in unknown.into_values() {
            if self.may_read() {
                self.lookahead.search(
                    &mut self.reader,
                    subscription,
                    partition,
                    keys,
                    self.until_bytes,
                )?;
            }
        }

        self.begin_part();
        for (key, partition, blocked) in ready {
            while !self.leased_keys.contains(&key) && self.may_read() {
                match self.lookahead.next(key, partition, blocked) {
                    Next::At(offset) => {
                        match self.reader.record(RecordId { partition: partition.id, offset })? {
                            Some(found) => {
                                _ = self.assign(found, Some(key), Source::BlockedKey, false)?
                            }
                            None => {
                                self.lookahead.forget_next(key, partition.id);
                                continue;
                            }
                        }
                    }
                    Next::SearchFrom(_) => self.chosen.is_cut_short = true,
                    Next::Nowhere => {
                        self.choice.exhausted.push(BlockedKey {
                            topic: partition.id.0,
                            key,
                            ..BlockedKey::default()
                        });
                    }
                }
                break;
            }
        }
        Ok(())
    }

    fn take_from_cursor(
        &mut self,
        partition: &'a Partition,
        end: Offset,
    ) -> Result<(), Unreadable> {
        let subscription = self.subscription;
        let before = self.cursors.of(subscription, partition.id);
        let is_redrive = subscription.lane(partition.id).end.is_some();
        let mut cursor = before.max(partition.first).min(end);
        let trimmed = cursor.0.saturating_sub(before.0);
        let (start, mut reached) = (cursor, 0);
        'partition: while cursor < end && self.may_read() {
            let Some(range) = self.reader.range(partition, cursor)? else {
                // Retention has come in between.
                self.chosen.is_cut_short = true;
                break;
            };
            for record in range.records_from(cursor).iter().take_while(|it| it.offset < end) {
                cursor = record.offset;
                let interest = Interest::of(subscription, is_redrive, range.entry, record)?;
                let is_wanted = !matches!(interest, Interest::None);
                let found = || Found { partition, entry: range.entry, record: record.clone() };
                if is_wanted && !self.reach(partition.id, cursor, interest.key(), found)? {
                    break 'partition;
                }
                reached += 1;
            }
            cursor = range.end.min(end);
        }
        if cursor > before {
            self.cursors.0.insert(partition.id, cursor);
        }
        // The state counts what a redrive misses. What compaction removes has been superseded.
        if !is_redrive {
            let has_lost_gaps =
                subscription.counts.has_seen_erasure && !partition.topic.is_compacted();
            self.choice.missed +=
                trimmed + if has_lost_gaps { cursor.0 - start.0 - reached } else { 0 };
        }
        Ok(())
    }

    /// Leases the record at a cursor, or has it wait behind its key. False if the cursor must stop.
    fn reach(
        &mut self,
        partition: PartitionId,
        offset: Offset,
        key: Option<OrderKey>,
        found: impl FnOnce() -> Found<'a>,
    ) -> Result<bool, Unreadable> {
        let subscription = self.subscription;
        let waiting = key.and_then(|key| {
            self.passed
                .get(&(key, partition))
                .or_else(|| subscription.blocked().get(&(key, partition)))
        });
        let last_waiting = waiting.map(|it| it.last);
        let needs_room = last_waiting.is_none();
        if !self.may_step() || (needs_room && self.room == 0) {
            return Ok(false);
        }
        let is_taken = |key: &OrderKey| {
            !needs_room || subscription.head_of(*key).is_some() || self.leased_keys.contains(key)
        };
        if let Some(key) = key.filter(is_taken) {
            self.lookahead.pass(key, partition, last_waiting, offset);
            let one_more = |it: &mut Blocked| (it.last, it.count) = (offset, it.count + 1);
            self.passed
                .entry((key, partition))
                .and_modify(one_more)
                .or_insert(Blocked::only(offset));
        } else if !self.assign(found(), key, Source::Cursor, false)? {
            return Ok(false);
        }
        self.room -= usize::from(needs_room);
        Ok(true)
    }

    /// Returns whether a hand had room for it. A suspect needs the last open one to be empty.
    fn assign(
        &mut self,
        found: Found<'_>,
        key: Option<OrderKey>,
        source: Source,
        is_suspect: bool,
    ) -> Result<bool, Unreadable> {
        let bytes = found.record.encoded.len();
        let is_too_full = |assignment: Assignment| {
            assignment.records > 0 && assignment.bytes + bytes > BYTES_PER_WORKER.get()
        };
        if !is_suspect && is_too_full(self.assignments[self.open.start]) {
            self.open.next();
        }
        let worker = if is_suspect { self.open.next_back() } else { self.open.clone().next() };
        let Some(worker) = worker else { return Ok(false) };
        let (LeaseLimits { max_records, lease_ms, request_id, .. }, assignment) =
            (self.input.workers[worker], &mut self.assignments[worker]);
        (assignment.records, assignment.bytes) = (assignment.records + 1, assignment.bytes + bytes);
        if !is_suspect && assignment.records >= max_records {
            self.open.next();
        }

        let id = RecordId { partition: found.partition.id, offset: found.record.offset };
        self.choice.grants.push(Grant {
            topic: id.partition.0,
            offset: id.offset.0,
            key,
            lease_ms: if lease_ms == 0 { self.subscription.settings.lease_ms } else { lease_ms },
            source: source.into(),
            is_in_batch: false,
            demand: request_id,
        });
        self.leased_keys.extend(key);
        let (partition, mut record) = restore_original(self.subscription, found)?;
        // A slice would keep its whole entry in memory.
        record.encoded = Bytes::copy_from_slice(&record.encoded);
        self.chosen.bytes += bytes;
        self.chosen.assigned.push(Assigned { worker, id, partition, record, is_suspect });
        Ok(true)
    }

    fn finish(self, after: Option<LatestBatch>) -> Chosen {
        let Self { mut choice, chosen, assignments, passed, cursors, subscription, input, .. } =
            self;
        let cursors =
            cursors.0.into_iter().map(|(partition, offset)| RecordId { partition, offset }.into());
        choice.cursors = cursors.collect();
        for (grant, assigned) in choice.grants.iter_mut().zip(&chosen.assigned) {
            grant.is_in_batch = assignments[assigned.worker].records > 1
                || (input.workers[assigned.worker].is_concurrent && !assigned.is_suspect);
        }
        choice.passed =
            passed.into_iter().map(|((key, partition), it)| it.to_stored(key, partition)).collect();
        let changes_anything = choice != Choice::default();
        let choice = Choice { revision: subscription.revision, after, ..choice };
        Chosen { choice: changes_anything.then_some(choice), ..chosen }
    }
}
