//! Applies entries.

use prost::Message;
use raftlog_core::{Batch, LogIndex, Offset};
use raftlog_proto::Failure;

use crate::dedup::Sent;
use crate::delays::{Due, due, is_held};
use crate::entry::Place;
use crate::entry::append::AppendCommand;
use crate::entry::batch::{AppendView, ProducerView};
use crate::entry::command::Command;
use crate::limits::{MAX_HELD, MAX_PENDING};
use crate::outcome::{Applied, Refusal};
use crate::producers::{self, Recognised, ValuesChecksum};
use crate::stored::{self, Ending, control};
use crate::topics::Partition;
use crate::version::Version;
use crate::{ShardState, v1};

impl ShardState {
    /// Fails on a record that does not parse, after which the state must not be used.
    pub fn apply(&mut self, entry: LogIndex, command: &Command<'_>) -> Result<Applied, Failure> {
        match command {
            Command::Append(append) => self.append(Place { entry, slot: 0 }, append),
            Command::Deliver(batch) => self.deliver(entry, batch),
            Command::Relocate(batch) => Ok(self.relocate(entry, batch)),
            Command::Control(control) => Ok(self.control(entry, control)),
            Command::Move(moved) => Ok(self.apply_move(entry, moved)),
            Command::Boundary(boundary) => Ok(self.apply_boundary(entry, *boundary)),
            Command::Transaction(transaction) => self.apply_transaction(entry, transaction),
            Command::LeaseBatch(lease_batch) => {
                self.note_client_entry(entry, lease_batch.encoded_len());
                Ok(self.apply_lease_batch(entry, lease_batch))
            }
        }
    }

    fn control(&mut self, entry: LogIndex, control: &control::Kind) -> Applied {
        match control {
            control::Kind::Commit(position) => {
                self.note_client_entry(entry, position.encoded_len());
                return self.commit(entry, position);
            }
            control::Kind::CommitMany(positions) => {
                self.note_client_entry(entry, positions.encoded_len());
                return self.commit_many(entry, positions);
            }
            control::Kind::Generation(generation) => {
                self.note_client_entry(entry, generation.encoded_len());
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
            control::Kind::TakeOwnership(
                ownership @ stored::Ownership { topic, name, owner, .. },
            ) => {
                self.retention.add(entry);
                if topic.is_empty() {
                    return self.give_group_an_owner(entry, ownership);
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

    pub(crate) fn append(
        &mut self,
        place: Place,
        command: &AppendCommand<'_>,
    ) -> Result<Applied, Failure> {
        let entry = place.entry;
        self.retention.add(entry);
        let applied = self.admit(place, command)?;
        if applied != (Applied::Delayed { is_duplicate: false }) {
            self.count_batch_bytes(entry, &command.request);
        }
        Ok(applied)
    }

    /// Gives a batch its offsets, or schedules it. A refused batch creates no topic.
    fn admit(&mut self, place: Place, command: &AppendCommand<'_>) -> Result<Applied, Failure> {
        let Place { entry, slot } = place;
        let AppendCommand { request, fingerprint, .. } = command;
        if request
            .partition_id
            .is_some_and(|id| self.partition(request.partition).is_none_or(|it| it.id.0 != id))
        {
            return Ok(Applied::Refused(Refusal::NoSuchTopic));
        } else if let Some(answer) = self.answer_to_repeated_messages(request) {
            return Ok(answer);
        }
        let known =
            request.producer.and_then(|producer| self.producer(request.partition, producer.id));
        let newcomer = request.producer.filter(|_| known.is_none());
        if let Some(refusal) =
            newcomer.and_then(|it| self.refusal_of_forgotten(request.partition, it))
        {
            tracing::debug!(request.partition, "refusing a producer that may have been forgotten");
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
                self.make_room_for_producer(request.partition, sender, command.timestamp_ms)
        {
            return Ok(Applied::Refused(refusal));
        }

        let Partition { id: topic, end: first, .. } = *self.partition_for(entry, request.partition);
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
        let end = self.partition(request.partition).map_or(Offset(0), |topic| topic.end);
        match request.expected_offset.map(Offset) {
            Some(expected) if expected != end => Some(Refusal::OffsetMismatch { expected, end }),
            _ => self.refusal_to_create_at(self.version, request.partition).or_else(|| {
                if is_held(request.deliver_at_ms?) && self.schedule.held_count() >= MAX_HELD.get() {
                    return Some(Refusal::TooManyHeld);
                }
                (self.schedule.len() >= MAX_PENDING.get()).then_some(Refusal::TooManyPending)
            }),
        }
    }

    pub(crate) fn partition_for(&mut self, entry: LogIndex, name: &str) -> &mut Partition {
        let created = v1::creation_entry(self.version, entry);
        self.topics.get_or_create(name, created)
    }

    pub(crate) fn extend(
        &mut self,
        entry: LogIndex,
        command: &AppendCommand<'_>,
    ) -> Result<Applied, Failure> {
        let has_system_headers = self.has_system_headers(entry);
        let topic = self.partition_for(entry, command.request.partition);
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
}
