//! Chooses the records that a subscription's waiting workers get next.
//!
//! The rule is that a key has at most one unsettled record, and that a key which is stuck holds up no
//! other. So a cursor never waits for a key. It *passes* the key's later records, and the state keeps
//! their range of offsets as a *blocked key*. A choice takes records from three sources, in this order:
//!
//! 1. unsettled records that are due again,
//! 2. the next record of each blocked key that has become free,
//! 3. new records from the cursors.
//!
//! # Example
//!
//! A subscription is ordered by key, and its topic has one partition.
//!
//! ```text
//! offset   0   1   2   3   4   5   6   7
//! key      a   b   a   b   c   a   d   e
//! ```
//!
//! A worker asks for three records. Nothing is unsettled, so all come from the cursor. It leases 0 and
//! 1, passes 2 and 3 because their keys are taken, and leases 4. The worker is then full, so the cursor
//! stops at 5.
//!
//! The worker acknowledges 1, is still busy with 4, and gives 0 back to be retried. Once that retry is
//! due, the state is:
//!
//! ```text
//! unsettled   0 (a), due    4 (c), leased
//! blocked     a: 2 to 2     b: 3 to 3, and b is free
//! cursor      5
//! ```
//!
//! Now two workers ask for two records each.
//!
//! 1. Offset 0 is due, and goes to the first worker.
//! 2. Key b is free. Its next record is 3, which fills the first worker.
//! 3. The cursor passes 5, because a is taken, so the range of a becomes 2 to 5. It leases 6 and 7 to
//!    the second worker, and ends at 8.
//!
//! Choosing changes nothing. The dispatcher logs the [`Choice`], the state checks each step when it
//! applies the entry, and only then do the workers get their records. `tests.rs` runs this example.

mod free_keys;
mod new_records;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use raftlog_core::{LogIndex, PartitionId};
use raftlog_state::entry::append::AppendCommand;
use raftlog_state::entry::batch::BatchView;
use raftlog_state::entry::batches::{only_batch, timestamp_of};
use raftlog_state::entry::records::Records;
use raftlog_state::size::Size;
use raftlog_state::stored::grant::Source;
use raftlog_state::stored::{Choice, Grant, LatestBatch};
use raftlog_state::subscriptions::{Blocked, OrderKey, RecordId, Subscription};
use raftlog_state::{Partition, ShardState};

use crate::Store;
use crate::queue::dead_letters::restore_original;
use crate::queue::draft::Cursors;
use crate::queue::lookahead::Lookahead;
use crate::queue::records::{Found, RecordRange, RecordReader, SCAN_BYTES};
use crate::queue::workers::{Assigned, LeaseLimits, Workers};
use crate::read::page::StoredRecord;
use crate::unreadable::Unreadable;

/// The records and keys that one choice names, which bounds its entry and the time to apply it.
const MAX_STEPS: Size = Size::new("steps of a choice", 5000, 5);

/// What a choice is to be made for.
pub struct AssignmentInput {
    pub subscription: u32,
    /// What each waiting worker asks for, in the order in which they are served.
    pub workers: Vec<LeaseLimits>,
    /// Of all the records together, unless the first is larger.
    pub max_bytes: usize,
    /// Which partition goes first. It counts up from choice to choice, so that none starves.
    pub rotation: usize,
    pub draft: Option<Arc<Choice>>,
}

#[derive(Default)]
pub struct Chosen {
    /// `None` if the choice would change nothing.
    pub choice: Option<Choice>,
    pub epoch: u64,
    /// One for each of the choice's grants.
    pub assigned: Vec<Assigned>,
    pub bytes: usize,
    /// The choice has stopped at a limit, so there may be more to find at once.
    pub is_cut_short: bool,
}

pub fn choose(
    store: &Store,
    input: &AssignmentInput,
    lookahead: &mut Lookahead,
) -> Result<Chosen, Unreadable> {
    let (state, clock_ms) = store.state_with_clock_ms();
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
    body: &Bytes,
) -> Result<Chosen, Unreadable> {
    let state = store.state().clone();
    // The leader's own must hold only facts, and other records may get these offsets.
    let lookahead = &mut Lookahead::default();
    let Some(mut chooser) = Chooser::new(store, &state, input, lookahead) else {
        return Ok(Chosen::default());
    };
    let view = only_batch(body);
    let append = match &view {
        Some(view) => Some(AppendCommand::of_batch(view, timestamp_of(body))),
        None => AppendCommand::parse(body).ok(),
    };
    let Some(append) = append else { return Ok(Chosen::default()) };
    let is_caught_up = |partition: &&Partition| {
        chooser.cursors.of(chooser.subscription, partition.id) == partition.end
    };
    let Some(partition) = state.partition(append.request.partition).filter(is_caught_up) else {
        return Ok(Chosen::default());
    };
    let fields = match view.as_ref().map(BatchView::payload) {
        Some(payload) => payload.open().map(|fields| Bytes::from(fields.into_owned())).ok(),
        None => Some(body.slice_ref(append.request.encoded())),
    };
    let Some(fields) = fields else { return Ok(Chosen::default()) };
    let timestamp_ms = partition.next_timestamp_ms(append.timestamp_ms);
    let records = Records::of(partition.end, &fields).map(|(offset, record)| StoredRecord {
        offset,
        timestamp_ms,
        encoded: fields.slice_ref(record),
        // No subscription is older than the system headers, and this batch is newer still.
        has_system_headers: true,
    });
    let end = partition.end.plus(append.request.record_count as u32);
    let range =
        RecordRange { start: partition.end, end, entry: LogIndex(0), records: records.collect() };
    chooser.reader.keep(partition.id, range);
    chooser.take_from_cursor(partition, end)?;
    Ok(chooser.finish(Some(LatestBatch::new(partition.id, partition.end, &append))))
}

/// A record that may go out now.
struct Candidate<'a> {
    found: Found<'a>,
    key: Option<OrderKey>,
    source: Source,
    /// Its last lease ran out, so it may have killed its worker.
    is_suspect: bool,
}

/// A choice that is being made.
struct Chooser<'a> {
    state: &'a ShardState,
    subscription: &'a Subscription,
    input: &'a AssignmentInput,
    reader: RecordReader<'a>,
    lookahead: &'a mut Lookahead,
    /// The reader's count at which the present part of the choice stops.
    until_bytes: usize,
    workers: Workers<'a>,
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
        let passed = BTreeMap::from_iter(
            passed.map(|blocked| ((blocked.key, PartitionId(blocked.partition)), blocked.into())),
        );
        let newly_blocked = passed.keys().filter(|key| !subscription.blocked().contains_key(*key));
        Some(Self {
            state,
            subscription,
            input,
            reader: RecordReader::new(store, state),
            lookahead,
            until_bytes: SCAN_BYTES.get(),
            workers: Workers::new(&input.workers),
            room: state.subscriptions.room_of(subscription).saturating_sub(newly_blocked.count()),
            leased_keys: BTreeSet::new(),
            passed,
            cursors: Cursors::after(draft),
            choice: Choice { missed: draft.map_or(0, |draft| draft.missed), ..Choice::default() },
            chosen: Chosen { epoch: subscription.epoch, ..Chosen::default() },
        })
    }

    /// Each part of a choice may read as much, so that one source cannot starve the next.
    fn begin_part(&mut self) {
        self.until_bytes = self.reader.read_bytes + SCAN_BYTES.get();
    }

    /// Whether there is room for one more step.
    fn may_step(&mut self) -> bool {
        let Choice { grants, gone, exhausted, .. } = &self.choice;
        let steps = grants.len() + gone.len() + exhausted.len() + self.passed.len();
        let is_at_limit = steps >= MAX_STEPS.get() || self.chosen.bytes >= self.input.max_bytes;
        self.chosen.is_cut_short |= is_at_limit;
        !is_at_limit && self.workers.have_room()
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
            }
            let is_suspect = unsettled.is_suspect();
            if is_suspect && !self.workers.have_room_for_a_suspect() {
                continue;
            }
            match self.reader.record(id)? {
                Some(found) => {
                    let source = Source::Unsettled;
                    self.assign(Candidate { found, key: unsettled.key, source, is_suspect })?;
                }
                None => self.choice.gone.push(id.into()),
            }
        }
        Ok(())
    }

    /// Grants a lease on the record. Returns whether a worker had room for it.
    fn assign(&mut self, candidate: Candidate<'_>) -> Result<bool, Unreadable> {
        let Candidate { found, key, source, is_suspect } = candidate;
        let bytes = found.record.encoded.len();
        let worker = if is_suspect {
            self.workers.assign_suspect(bytes)
        } else {
            self.workers.assign(bytes)
        };
        let Some(worker) = worker else { return Ok(false) };
        let LeaseLimits { lease_ms, request_id, .. } = self.input.workers[worker];

        let id = RecordId { partition: found.partition.id, offset: found.record.offset };
        self.choice.grants.push(Grant {
            partition: id.partition.0,
            offset: id.offset.0,
            key,
            lease_ms: if lease_ms == 0 { self.subscription.settings.lease_ms } else { lease_ms },
            source: source.into(),
            is_in_batch: false,
            request_id,
        });
        self.leased_keys.extend(key);
        let (partition, mut record) = restore_original(self.subscription, found)?;
        record.detach();
        self.chosen.bytes += bytes;
        self.chosen.assigned.push(Assigned { worker, id, partition, record, is_suspect });
        Ok(true)
    }

    fn finish(self, after: Option<LatestBatch>) -> Chosen {
        let Self { mut choice, chosen, workers, passed, cursors, subscription, .. } = self;
        choice.cursors = cursors.into_stored();
        for (grant, assigned) in choice.grants.iter_mut().zip(&chosen.assigned) {
            grant.is_in_batch = workers.is_in_batch(assigned);
        }
        let passed = passed.into_iter();
        choice.passed =
            passed.map(|((key, partition), blocked)| blocked.to_stored(key, partition)).collect();
        let changes_anything = choice != Choice::default();
        let choice = Choice { revision: subscription.revision, after, ..choice };
        Chosen { choice: changes_anything.then_some(choice), ..chosen }
    }
}
