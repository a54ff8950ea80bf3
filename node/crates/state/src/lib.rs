//! The state: what the committed entries add up to. It holds offsets and producers, never records.
//!
//! It is pure and deterministic: no clock, no disk, no dependence on the order of a hash map. The
//! same entries give the same state and the same answers on every node, which is why duplicates
//! and limits are decided here and not when a request arrives.
#![expect(missing_docs, reason = "an inner layer of the node, with no stable API")]

mod cleaning;
mod clock;
mod dead_letter_topics;
pub mod dedup;
pub mod delays;
pub mod entry;
pub mod erasures;
pub mod event_time;
mod lag;
mod lifecycle;
pub mod limits;
mod positions;
mod producers;
mod refusal;
pub mod size;
pub mod stored;
pub mod subscription_defaults;
pub mod subscriptions;
#[cfg(test)]
mod test_log;
#[cfg(test)]
mod tests;
mod topics;
mod v2;
mod values_checksum;
pub mod version;
mod versions;

use std::sync::Arc;

use clock::RetentionClock;
pub use dead_letter_topics::{ROCKETMQ_DEAD_LETTER_PREFIX, default_dead_letter_topic};
use dedup::{Messages, Sent};
use delays::{Due, EntryRef, Schedule, is_held};
use entry::batch::{AppendView, ProducerView};
use entry::command::{AppendCommand, Command};
use erasures::Erasures;
use imbl::OrdMap;
pub use lag::GroupPosition;
pub use positions::{GroupPart, Position, Positions};
pub use producers::{Producer, kafka_producer_id, kafka_producer_name};
use producers::{Producers, Recognised};
use prost::Message;
use raftlog_core::{Batch, LogIndex, Offset, PartitionId};
use raftlog_proto::Failure;
pub use refusal::Refusal;
use subscriptions::{LeaseBatchOutcome, Subscriptions};
pub use topics::{Partition, Topic, TopicId, Topics};
use v2::RetainedBytes;
use values_checksum::ValuesChecksum;
pub use values_checksum::extend_checksum;

use crate::limits::{MAX_HELD, MAX_PENDING};
use crate::stored::{Ending, control};
use crate::version::Version;

/// What applying an entry came to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Applied {
    New(PartitionId, Batch),
    /// It had been appended before, at this offset.
    Duplicate(Offset),
    /// It is pending, or was when it first came.
    Delayed {
        is_duplicate: bool,
    },
    Refused(Refusal),
    /// It was a move, and its batches are now to be read from it.
    Moved,
    /// It was a transaction, and this is what each of its batches came to.
    Parts(Arc<[Applied]>),
    /// It was a transaction with no effect, because of this one of its batches and positions.
    PartRefused(usize, Refusal),
    LeaseBatch(Arc<LeaseBatchOutcome>),
    /// It had no records to give offsets to.
    Done,
}

/// Where a batch is in the log. Only a transaction has more than one slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub entry: LogIndex,
    pub slot: u32,
}

/// Its collections are persistent: a clone shares their memory, and costs next to nothing. So
/// whatever goes through all of the state takes a clone to another thread.
#[derive(Clone, Default)]
pub struct ShardState {
    pub topics: Topics,
    producers: Producers,
    pub positions: Positions,
    version: Version,
    /// All zero before version 3.
    pub limits: stored::Limits,
    pub retention: RetentionClock,
    pub schedule: Schedule,
    /// These stay empty in version 1.
    pub cleaning: stored::Cleaning,
    pub erasures: Erasures,
    meter: RetainedBytes,
    /// Of each group that has members.
    pub generations: OrdMap<String, Arc<stored::Generation>>,
    pub subscriptions: Subscriptions,
    pub messages: Messages,
}

impl ShardState {
    /// The active cluster version.
    pub fn version(&self) -> Version {
        self.version
    }

    pub fn topic(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topics.topic_named(name)
    }

    pub fn partition(&self, name: &str) -> Option<&Partition> {
        self.topics.partition_named(name)
    }

    /// The topic of a delayed batch, unless that has been deleted since the batch was first stored.
    pub fn partition_of_delayed(&self, name: &str, due: Due) -> Option<&Partition> {
        self.partition(name).filter(|topic| topic.created <= due.first_place().entry)
    }

    /// What applying this batch would come to, if it has been appended before.
    pub fn answer_to_retry(
        &self,
        topic: &str,
        producer: ProducerView<'_>,
        fingerprint: u64,
    ) -> Option<Applied> {
        match producers::recognise(self.producer(topic, producer.id), producer, fingerprint) {
            Recognised::New(_) | Recognised::Settled(Applied::Refused(_)) => None,
            Recognised::Settled(answer) => Some(answer),
        }
    }

    /// Why an append could not create its topic, if it would have to.
    pub fn refusal_to_create(&self, topic: &str) -> Option<Refusal> {
        self.refusal_to_create_at(Version::MAX, topic)
    }

    fn refusal_to_create_at(&self, version: Version, topic: &str) -> Option<Refusal> {
        if self.partition(topic).is_some() {
            None
        } else if self.topics.refuses_auto_create {
            Some(Refusal::NoAutoCreate)
        } else if version >= Version::THIRD && self.topics.is_meant_for_a_partition(topic) {
            Some(Refusal::NoSuchPartition)
        } else {
            (!self.topics.has_room_for(1)).then_some(Refusal::TooManyTopics)
        }
    }

    /// Fails on a record that does not parse, after which the state must not be used.
    pub fn apply(&mut self, entry: LogIndex, command: &Command<'_>) -> Result<Applied, Failure> {
        match command {
            Command::Append(append) => self.append(Place { entry, slot: 0 }, append),
            Command::Deliver(batch) => self.deliver(entry, batch),
            Command::Relocate(batch) => Ok(self.relocate(entry, batch)),
            Command::Control(control) => Ok(self.control(entry, control)),
            Command::Move(moved) => Ok(self.apply_move(entry, moved)),
            Command::Boundary(boundary) => Ok(self.apply_boundary(entry, *boundary)),
            Command::Transaction(transaction) => self.transact(entry, transaction),
            Command::LeaseBatch(round) => {
                self.note_group_entry(entry, round.encoded_len());
                Ok(self.apply_lease_batch(entry, round))
            }
        }
    }

    /// A leader may send a delivery again. Only the one that finds the batch pending counts.
    fn deliver(&mut self, entry: LogIndex, batch: &AppendCommand<'_>) -> Result<Applied, Failure> {
        let due = due(batch, batch.fingerprint);
        let topic = self.schedule.get(due).and_then(|it| it.partition);
        if !self.schedule.remove(due)
            || self.partition_of_delayed(batch.request.topic, due).is_none()
        {
            return Ok(Applied::Done);
        }
        if is_held(due.at_ms) {
            self.messages.end(due, topic, Ending::Committed);
        }
        self.retention.add(entry);
        self.meter_batch(entry, &batch.request);
        self.extend(entry, batch)
    }

    fn relocate(&mut self, entry: LogIndex, batch: &AppendCommand<'_>) -> Applied {
        let due = due(batch, batch.fingerprint);
        if self.schedule.remove(due) {
            self.hold(due, entry, &batch.request);
        }
        Applied::Done
    }

    fn hold(&mut self, due: Due, entry: LogIndex, request: &AppendView<'_>) {
        if let Some(topic) = self.partition_of_delayed(request.topic, due) {
            let topic = (self.version > Version::FIRST).then_some(topic.id);
            let bytes = request.encoded().len() as u32;
            self.schedule.insert(due, EntryRef { entry, bytes, partition: topic });
        }
    }

    fn control(&mut self, entry: LogIndex, control: &control::Kind) -> Applied {
        match control {
            control::Kind::Commit(position) => {
                self.note_group_entry(entry, position.encoded_len());
                return self.commit(entry, position);
            }
            control::Kind::CommitMany(positions) => {
                self.note_group_entry(entry, positions.encoded_len());
                return self.commit_many(entry, positions);
            }
            control::Kind::Generation(generation) => {
                self.note_group_entry(entry, generation.encoded_len());
                self.positions.note_use(&generation.group, entry);
                match generation.members.is_empty() {
                    true => self.generations.remove(&generation.group),
                    false => {
                        self.generations.insert(generation.group.clone(), generation.clone().into())
                    }
                };
            }
            control::Kind::RaiseVersion(number) => self.raise_version(entry, *number),
            control::Kind::Upgrade(upgrade) => self.upgrade(entry, upgrade),
            control::Kind::TakeOwnership(claim @ stored::Ownership { topic, name, owner, .. }) => {
                self.retention.add(entry);
                if topic.is_empty() {
                    return self.give_group_an_owner(entry, claim);
                }
                self.subscriptions.give_an_owner(topic, name, owner);
            }
            control::Kind::ExpireGroups(expiry) => self.expire_groups(expiry),
            control::Kind::DropUnsettled(removed) => self.drop_unsettled(entry, removed),
            control::Kind::Tick(clock_ms) => {
                self.retention.tick(*clock_ms, self.version);
                self.producers.sweep();
            }
            control::Kind::Trim(trim) => self.trim(entry, trim),
            control::Kind::ChangeTopic(change) => {
                return self
                    .change_topic(entry, change)
                    .map_or_else(Applied::Refused, |()| Applied::Done);
            }
            control::Kind::DeleteGroup(name) => {
                if !self.positions.delete_group(name) {
                    return Applied::Refused(Refusal::NoSuchGroup);
                }
            }
            control::Kind::Cancel(cancel) => {
                if let Err(refusal) = self.cancel(entry, cancel, Ending::Cancelled) {
                    return Applied::Refused(refusal);
                }
            }
            control::Kind::ChangeSubscription(change) => {
                return self.change_subscription(entry, change).unwrap_or_else(Applied::Refused);
            }
            control::Kind::AutoCreate(is_on) => self.topics.refuses_auto_create = !is_on,
        }
        Applied::Done
    }

    fn cancel(
        &mut self,
        entry: LogIndex,
        cancel: &stored::Cancel,
        ending: Ending,
    ) -> Result<(), Refusal> {
        let topic_of = |due| (due, self.schedule.get(due).and_then(|it| it.partition));
        let batches = Vec::from_iter(cancel.dues().map(topic_of));
        if !self.schedule.cancel(cancel) {
            return Err(Refusal::NotPending);
        }
        batches.into_iter().for_each(|(due, topic)| self.messages.end(due, topic, ending));
        self.note_hidden(entry);
        Ok(())
    }

    /// A client caused it, so retention must come to pass it.
    fn note_group_entry(&mut self, entry: LogIndex, bytes: usize) {
        self.retention.add(entry);
        self.meter_entry(entry, bytes);
    }

    fn trim(&mut self, entry: LogIndex, trim: &stored::Trim) {
        self.retention.trim(entry, trim.through, self.version);
        self.meter.trim(LogIndex(trim.through));
        for (&id, &first) in trim.topics.iter().zip(&trim.first_offsets) {
            let Some(topic) = self.topics.get_mut(PartitionId(id)) else { continue };
            topic.begin_at(first);
            if topic.topic.settings.has_own_retention {
                self.note_hidden(entry);
            }
        }
    }

    fn append(&mut self, place: Place, command: &AppendCommand<'_>) -> Result<Applied, Failure> {
        let entry = place.entry;
        self.retention.add(entry);
        let applied = self.admit(place, command)?;
        if applied != (Applied::Delayed { is_duplicate: false }) {
            self.meter_batch(entry, &command.request);
        }
        Ok(applied)
    }

    /// Gives a batch its offsets, or schedules it. A refused batch creates no topic.
    fn admit(&mut self, place: Place, command: &AppendCommand<'_>) -> Result<Applied, Failure> {
        let Place { entry, slot } = place;
        let AppendCommand { request, fingerprint, .. } = command;
        if request
            .topic_id
            .is_some_and(|id| self.partition(request.topic).is_none_or(|it| it.id.0 != id))
        {
            return Ok(Applied::Refused(Refusal::NoSuchTopic));
        } else if let Some(answer) = self.answer_to_repeated_messages(request) {
            return Ok(answer);
        }
        let known = request.producer.and_then(|producer| self.producer(request.topic, producer.id));
        let newcomer = request.producer.filter(|_| known.is_none());
        if let Some(refusal) = newcomer.and_then(|it| self.refusal_of_forgotten(request.topic, it))
        {
            tracing::debug!(request.topic, "refusing a producer that may have been forgotten");
            return Ok(Applied::Refused(refusal));
        }
        let checksum_before = known.map_or(0, |producer| producer.values_crc32c);
        let sequence =
            match request.producer.map(|it| producers::recognise(known, it, *fingerprint)) {
                Some(Recognised::Settled(applied)) => return Ok(applied),
                Some(Recognised::New(sequence)) => sequence,
                None => 0,
            };
        if let Some(refusal) = self.refusal(request) {
            return Ok(Applied::Refused(refusal));
        } else if let Some(sender) = newcomer
            && let Err(refusal) =
                self.make_room_for_producer(request.topic, sender, command.timestamp_ms)
        {
            return Ok(Applied::Refused(refusal));
        }

        let Partition { id: topic, end: first, .. } = *self.partition_for(entry, request.topic);
        let is_delayed = request.deliver_at_ms.is_some();
        if let Some(producer) = request.producer {
            let remembered = stored::RememberedBatch {
                entry: entry.0,
                sequence,
                records: request.record_count as u32,
                fingerprint: *fingerprint,
                first_offset: first.0,
                is_delayed,
                slot,
            };
            let mut checksum = ValuesChecksum::after(checksum_before);
            for record in request.parsed_records() {
                checksum.add(record?.value);
            }
            self.remember_batch(topic, producer, remembered, checksum.get());
        }
        if is_delayed {
            let due = due(command, Due::id_of(place));
            self.hold(due, entry, request);
            self.messages.remember(request, topic, Sent::Pending(due));
            return Ok(Applied::Delayed { is_duplicate: false });
        }
        self.messages.remember(request, topic, Sent::At(first));
        self.extend(entry, command)
    }

    fn refusal(&self, request: &AppendView<'_>) -> Option<Refusal> {
        let end = self.partition(request.topic).map_or(Offset(0), |topic| topic.end);
        match request.expected_offset.map(Offset) {
            Some(expected) if expected != end => Some(Refusal::OffsetMismatch { expected, end }),
            _ => self.refusal_to_create_at(self.version, request.topic).or_else(|| {
                if is_held(request.deliver_at_ms?) && self.schedule.held_count() >= MAX_HELD.get() {
                    return Some(Refusal::TooManyHeld);
                }
                (self.schedule.len() >= MAX_PENDING.get()).then_some(Refusal::TooManyPending)
            }),
        }
    }

    fn partition_for(&mut self, entry: LogIndex, name: &str) -> &mut Partition {
        // Version 1 does not store it, so it must be the same after a restart.
        let created = if self.version > Version::FIRST { entry } else { LogIndex(0) };
        self.topics.get_or_create(name, created)
    }

    fn extend(&mut self, entry: LogIndex, command: &AppendCommand<'_>) -> Result<Applied, Failure> {
        let has_system_headers = self.has_system_headers(entry);
        let topic = self.partition_for(entry, command.request.topic);
        topic.last_timestamp_ms = topic.next_timestamp_ms(command.timestamp_ms);
        let (first, records) = (topic.end, command.request.record_count as u32);
        let batch = Batch { first, records, timestamp_ms: topic.last_timestamp_ms, entry };
        topic.end = batch.end();
        if has_system_headers {
            topic.note_event_times(&batch, &command.request)?;
        }
        let id = topic.id;
        self.note_latest_batch(id, first, command.request.encoded());
        Ok(Applied::New(id, batch))
    }

    pub fn to_stored(&self) -> stored::ShardState {
        let (mut topics, catalog) = self.topics.to_stored();
        let is_new = self.version > Version::FIRST;
        if !is_new {
            for partition in &mut topics {
                partition.identity = None;
                partition.settings = None;
            }
        }
        let (sent_messages, ended_batches) = self.messages.to_stored();
        let (producers, topic_producers) = self.producers.to_stored();
        let has_limits = self.version >= Version::THIRD;
        stored::ShardState {
            limits: has_limits.then_some(self.limits),
            topic_producers,
            groups: if has_limits { self.positions.to_stored() } else { Vec::new() },
            sent_messages,
            ended_batches,
            topics,
            producers,
            retention: Some(self.retention.0.clone()),
            positions: if has_limits { Vec::new() } else { self.positions_of_version_2() },
            schedule: Some(self.schedule.to_stored()),
            version: self.version.to_field(),
            catalog: is_new.then_some(catalog),
            cleaning: is_new.then_some(self.cleaning),
            erasures: self.erasures.to_stored(),
            meter: (self.version == Version::SECOND).then(|| self.meter.0.clone()),
            generations: self.generations.values().map(|it| (**it).clone()).collect(),
            subscriptions: self.subscriptions.to_stored(),
        }
    }

    pub fn from_stored(stored: stored::ShardState) -> Self {
        let mut state = Self {
            topics: Topics::from_stored(stored.topics, stored.catalog.unwrap_or_default()),
            producers: match stored.limits {
                Some(_) => Producers::from_stored(stored.topic_producers),
                None => Producers::of_version_2(stored.producers),
            },
            positions: Positions::from_stored(stored.groups),
            limits: stored.limits.unwrap_or_default(),
            version: Version::from_field(stored.version),
            retention: RetentionClock(stored.retention.unwrap_or_default()),
            schedule: Schedule::from_stored(stored.schedule.unwrap_or_default()),
            cleaning: stored.cleaning.unwrap_or_default(),
            erasures: Erasures::from_stored(stored.erasures),
            meter: RetainedBytes(stored.meter.unwrap_or_default()),
            generations: stored
                .generations
                .into_iter()
                .map(|it| (it.group.clone(), Arc::new(it)))
                .collect(),
            messages: Messages::from_stored(stored.sent_messages, stored.ended_batches),
            subscriptions: Subscriptions::from_stored(stored.subscriptions.unwrap_or_default()),
        };
        state.load_positions_of_version_2(stored.positions);
        state
    }
}

fn due(command: &AppendCommand<'_>, id: u64) -> Due {
    Due { at_ms: command.request.deliver_at_ms.unwrap_or_default(), id }
}
