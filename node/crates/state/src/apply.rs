//! Applies one committed entry. This file passes each kind of entry to the part of the state that it
//! concerns, and has the path of an append, which concerns most of them.
//!
//! An append is checked in a fixed order, and the first check that has an answer ends it:
//!
//! 1. Is the partition still the one that the batch was meant for?
//! 2. Has the batch been appended before, by its message ids or by its producer's sequence?
//! 3. Does the expected offset hold, and is there room for a new topic, a pending batch or a new producer?
//!
//! A retry is recognised before the offset and the limits are looked at, so it gets the original's answer
//! even though the partition has grown since. The topic is created only after all the checks, so a refused
//! batch creates none.
//!
//! A batch's header has all that this needs, so its payload is never opened. Only a batch from before cluster
//! version 3 has no header, and has its records gone through.

use prost::Message;
use raftlog_core::{Batch, LogIndex, Offset};
use raftlog_proto::Failure;

use crate::dedup::Sent;
use crate::delays::{Due, is_held};
use crate::entry::Place;
use crate::entry::append::AppendCommand;
use crate::entry::batches::{Batches, Purpose};
use crate::entry::command::Command;
use crate::entry::request::{AppendView, ProducerView};
use crate::entry::transaction::Transaction;
use crate::limits::{MAX_HELD, MAX_PENDING};
use crate::outcome::{Applied, Refusal};
use crate::producers::{self, Recognised};
use crate::stored::{self, Ending, control};
use crate::topics::Partition;
use crate::version::Version;
use crate::{ShardState, v1};

impl ShardState {
    /// Fails on a record that does not parse, after which the state must not be used.
    pub fn apply(&mut self, entry: LogIndex, command: &Command<'_>) -> Result<Applied, Failure> {
        match command {
            Command::Batches(batches) => self.apply_batches(entry, batches),
            Command::Append(append) => self.append(Place { entry, slot: 0 }, append),
            Command::Deliver(batch) => self.deliver(entry, batch),
            Command::Relocate(batch) => Ok(self.relocate(entry, batch)),
            Command::Control(control) => Ok(self
                .apply_control(entry, control)
                .map_or_else(Applied::Refused, |()| Applied::Done)),
            Command::Move(moved) => Ok(self.apply_move(entry, moved)),
            Command::Boundary(boundary) => Ok(self.apply_boundary(entry, *boundary)),
            Command::Transaction(Transaction { batches, effects }) => {
                self.apply_transaction(entry, batches, effects)
            }
            Command::LeaseBatch(batch) => {
                self.note_client_entry(entry, batch.encoded_len());
                Ok(self.apply_lease_batch(entry, batch))
            }
        }
    }

    fn apply_batches(&mut self, entry: LogIndex, body: &Batches<'_>) -> Result<Applied, Failure> {
        let batches =
            body.batches.iter().map(|batch| AppendCommand::of_batch(batch, body.timestamp_ms));
        match &body.purpose {
            Purpose::Append => {
                let append = |(slot, batch)| self.append(Place { entry, slot }, &batch);
                (0..).zip(batches).map(append).collect::<Result<_, _>>().map(Applied::Each)
            }
            Purpose::Deliver => batches
                .map(|batch| self.deliver(entry, &batch))
                .collect::<Result<_, _>>()
                .map(Applied::Parts),
            Purpose::Relocate => {
                batches.for_each(|batch| _ = self.relocate(entry, &batch));
                Ok(Applied::Done)
            }
            Purpose::Transact(effects) => {
                self.apply_transaction(entry, &Vec::from_iter(batches), effects)
            }
        }
    }

    fn apply_control(&mut self, entry: LogIndex, control: &control::Kind) -> Result<(), Refusal> {
        match control {
            control::Kind::Commit(position) => {
                self.note_client_entry(entry, position.encoded_len());
                self.commit(entry, position)?;
            }
            control::Kind::CommitMany(positions) => {
                self.note_client_entry(entry, positions.encoded_len());
                self.commit_many(entry, positions)?;
            }
            control::Kind::Generation(generation) => {
                self.note_client_entry(entry, generation.encoded_len());
                self.set_generation(entry, generation);
            }
            control::Kind::DeleteGroup(name) => self.positions.delete_group(name)?,
            control::Kind::ExpireGroups(expiry) => self.expire_groups(expiry),
            control::Kind::TakeOwnership(ownership) => self.take_ownership(entry, ownership)?,
            control::Kind::RaiseVersion(number) => self.raise_version(entry, *number),
            control::Kind::Upgrade(upgrade) => self.upgrade(entry, upgrade),
            control::Kind::Tick(clock_ms) => {
                self.retention.tick(*clock_ms, self.version);
                self.producers.sweep();
            }
            control::Kind::Trim(trim) => self.trim(entry, trim),
            control::Kind::ChangeTopic(change) => self.change_topic(entry, change)?,
            control::Kind::AutoCreate(is_on) => self.topics.refuses_auto_create = !is_on,
            control::Kind::Cancel(cancel) => self.cancel(entry, cancel, Ending::Cancelled)?,
            control::Kind::ChangeSubscription(change) => self.change_subscription(entry, change)?,
            control::Kind::DropUnsettled(removed) => self.drop_unsettled(entry, removed),
            control::Kind::ChangeArchive(change) => self.change_archive(entry, change)?,
            control::Kind::ReleaseCluster(cluster_id) => self.archive.release(cluster_id),
            control::Kind::GiveUpFile(id) => self.give_up_file(entry, *id)?,
        }
        Ok(())
    }

    fn take_ownership(
        &mut self,
        entry: LogIndex,
        ownership: &stored::Ownership,
    ) -> Result<(), Refusal> {
        self.retention.add(entry);
        let stored::Ownership { topic, name, owner, .. } = ownership;
        let is_of_group = topic.is_empty();
        if is_of_group {
            return self.give_group_an_owner(entry, ownership);
        }
        self.subscriptions.give_an_owner(topic, name, owner);
        Ok(())
    }
}

/// What a leader asks before it proposes an append, to spare the log an entry that would have no effect.
impl ShardState {
    /// What applying this batch would come to, if it has been appended before.
    pub fn answer_to_retry(
        &self,
        partition: &str,
        sender: ProducerView<'_>,
        fingerprint: u64,
    ) -> Option<Applied> {
        match producers::recognise(self.producer(partition, sender.id), sender, fingerprint) {
            Recognised::New(_) | Recognised::Answered(Applied::Refused(_)) => None,
            Recognised::Answered(answer) => Some(answer),
        }
    }

    /// Why an append to this name could not create its topic, if it would have to.
    pub fn refusal_to_create(&self, name: &str) -> Option<Refusal> {
        self.refusal_to_create_at(Version::MAX, name)
    }

    fn refusal_to_create_at(&self, version: Version, name: &str) -> Option<Refusal> {
        if self.partition(name).is_some() {
            None
        } else if self.topics.refuses_auto_create {
            Some(Refusal::NoAutoCreate)
        } else if version >= Version::THIRD && self.topics.is_meant_for_a_partition(name) {
            Some(Refusal::NoSuchPartition)
        } else {
            (!self.topics.has_room_for(1)).then_some(Refusal::TooManyTopics)
        }
    }
}

/// Appending.
impl ShardState {
    pub(crate) fn append(
        &mut self,
        place: Place,
        command: &AppendCommand<'_>,
    ) -> Result<Applied, Failure> {
        self.retention.add(place.entry);
        let applied = self.admit(place, command)?;
        // A delayed batch is counted when it is delivered.
        if applied != (Applied::Delayed { is_duplicate: false }) {
            self.count_batch_bytes(place.entry, &command.request);
        }
        Ok(applied)
    }

    /// Checks a batch, and then gives it offsets or schedules it.
    fn admit(&mut self, place: Place, command: &AppendCommand<'_>) -> Result<Applied, Failure> {
        let request = &command.request;
        if self.has_lost_its_partition(request) {
            return Ok(Applied::Refused(Refusal::NoSuchTopic));
        }
        if let Some(answer) = self.answer_to_repeated_messages(request) {
            return Ok(answer);
        }

        let known = request.producer.and_then(|sender| self.producer(request.partition, sender.id));
        let newcomer = request.producer.filter(|_| known.is_none());
        if let Some(sender) = newcomer
            && let Some(refusal) = self.refusal_of_forgotten(request.partition, sender)
        {
            tracing::debug!(
                request.topic = request.partition,
                "refusing a producer that may have been forgotten"
            );
            return Ok(Applied::Refused(refusal));
        }
        let checksum_before = known.map_or(0, |producer| producer.values_crc32c);
        let recognise = |sender| producers::recognise(known, sender, command.fingerprint);
        let sequence = match request.producer.map(recognise) {
            Some(Recognised::Answered(answer)) => return Ok(answer),
            Some(Recognised::New(sequence)) => sequence,
            None => 0,
        };

        if let Some(refusal) = self.refusal_of_new_batch(request) {
            return Ok(Applied::Refused(refusal));
        }
        if let Some(sender) = newcomer
            && let Err(refusal) =
                self.make_room_for_producer(request.partition, sender, command.timestamp_ms)
        {
            return Ok(Applied::Refused(refusal));
        }

        let Partition { id: partition, end: first, .. } =
            *self.partition_or_create(place.entry, request.partition);
        let is_delayed = request.deliver_at_ms.is_some();
        if let Some(sender) = request.producer {
            let remembered = stored::RememberedBatch {
                entry: place.entry.0,
                sequence,
                records: request.record_count as u32,
                fingerprint: command.fingerprint,
                first_offset: first.0,
                is_delayed,
                slot: place.slot,
            };
            let checksum = command.checksum_after(checksum_before)?;
            self.remember_batch(partition, sender, remembered, checksum);
        }
        if let Some(at_ms) = request.deliver_at_ms {
            let due = Due::of_new_batch(at_ms, place);
            self.schedule_batch(due, place.entry, command);
            self.messages.remember(request, partition, Sent::Pending(due));
            return Ok(Applied::Delayed { is_duplicate: false });
        }
        self.messages.remember(request, partition, Sent::At(first));
        self.give_offsets(place.entry, command)
    }

    /// Whether the batch is tied to a partition's id, and its name now stands for another partition or none.
    fn has_lost_its_partition(&self, request: &AppendView<'_>) -> bool {
        let Some(id) = request.partition_id else { return false };
        self.partition(request.partition).is_none_or(|partition| partition.id.0 != id)
    }

    fn refusal_of_new_batch(&self, request: &AppendView<'_>) -> Option<Refusal> {
        let end = self.partition(request.partition).map_or(Offset(0), |partition| partition.end);
        if let Some(expected) = request.expected_offset.map(Offset)
            && expected != end
        {
            return Some(Refusal::OffsetMismatch { expected, end });
        }
        self.refusal_to_create_at(self.version, request.partition)
            .or_else(|| self.refusal_to_schedule(request.deliver_at_ms?))
    }

    fn refusal_to_schedule(&self, deliver_at_ms: i64) -> Option<Refusal> {
        if is_held(deliver_at_ms) && self.schedule.held_count() >= MAX_HELD.get() {
            return Some(Refusal::TooManyHeld);
        }
        (self.schedule.len() >= MAX_PENDING.get()).then_some(Refusal::TooManyPending)
    }

    pub(crate) fn partition_or_create(&mut self, entry: LogIndex, name: &str) -> &mut Partition {
        self.topics.get_or_create(name, v1::creation_entry(self.version, entry))
    }

    /// Puts a batch at the end of its partition.
    pub(crate) fn give_offsets(
        &mut self,
        entry: LogIndex,
        command: &AppendCommand<'_>,
    ) -> Result<Applied, Failure> {
        let request = &command.request;
        let has_system_headers = self.has_system_headers(entry);
        let partition = self.partition_or_create(entry, request.partition);
        let batch = Batch {
            first: partition.end,
            records: request.record_count as u32,
            timestamp_ms: partition.next_timestamp_ms(command.timestamp_ms),
            entry,
        };
        partition.last_timestamp_ms = batch.timestamp_ms;
        partition.end = batch.end();
        if has_system_headers {
            partition.note_event_times(&batch, command)?;
        }
        let id = partition.id;
        self.note_latest_batch(id, batch.first, command);
        Ok(Applied::New(id, batch))
    }
}
