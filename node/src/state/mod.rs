//! The state: what the committed entries add up to. It holds offsets and producers, never records.
//!
//! It is pure and deterministic: no clock, no disk, no dependence on the order of a hash map. The
//! same entries give the same state and the same answers on every node, which is why duplicates
//! and limits are decided here and not when a request arrives.

pub mod batch;
mod clock;
pub mod command;
pub mod delays;
mod offsets;
mod producers;
#[cfg(test)]
mod tests;

use std::ops::Bound;
use std::sync::Arc;

use batch::AppendView;
use clock::RetentionClock;
use command::{AppendCommand, Command};
use delays::{Due, EntryRef, Schedule};
use imbl::{OrdMap, Vector};
pub use offsets::GroupPosition;
pub use producers::Producer;
use producers::Producers;
use raftlog_core::{Batch, LogIndex, Offset, TopicId};
use raftlog_proto::Failure;

use crate::types::error::{Error, Refusal};
use crate::types::limits::{MAX_PENDING, MAX_TOPICS};
use crate::types::pb::stored::{self, control};
use crate::types::version::Version;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    /// The oldest retained record.
    pub first: Offset,
    pub end: Offset,
    last_timestamp_ms: i64,
}

impl Topic {
    pub fn out_of_range(&self, offset: Offset) -> Error {
        Error::OffsetOutOfRange {
            topic: self.name.to_string(),
            offset,
            first: self.first,
            end: self.end,
        }
    }

    fn begin_at(&mut self, first: u64) {
        self.first = self.first.max(Offset(first)).min(self.end);
    }
}

/// What applying an entry came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Applied {
    New(TopicId, Batch),
    /// It had been appended before, at this offset.
    Duplicate(Offset),
    /// It is pending, or was when it first came.
    Delayed {
        is_duplicate: bool,
    },
    Refused(Refusal),
    /// It had no records to give offsets to.
    Done,
}

/// Its collections are persistent: a clone shares their memory, and costs next to nothing. So
/// whatever goes through all of the state takes a clone to another thread.
#[derive(Clone, Default)]
pub struct ShardState {
    /// Indexed by id.
    topics: Vector<Topic>,
    by_name: OrdMap<Arc<str>, TopicId>,
    producers: Producers,
    positions: OrdMap<(String, TopicId), Offset>,
    version: Version,
    pub retention: RetentionClock,
    pub schedule: Schedule,
}

impl ShardState {
    /// The active cluster version.
    pub fn version(&self) -> Version {
        self.version
    }

    pub fn topic(&self, name: &str) -> Option<&Topic> {
        self.by_name.get(name).map(|id| &self.topics[id.0 as usize])
    }

    /// The topics whose names sort after `name`, in order.
    pub fn topics_after(&self, name: &str) -> impl Iterator<Item = &Topic> {
        let later = self.by_name.range::<_, str>((Bound::Excluded(name), Bound::Unbounded));
        later.map(|(_, id)| &self.topics[id.0 as usize])
    }

    pub fn producer(&self, topic: &str, id: &str) -> Option<&Producer> {
        self.producers.get(*self.by_name.get(topic)?, id)
    }

    /// What applying this batch would come to, if it has been appended before.
    pub fn answer_to_retry(
        &self,
        topic: &str,
        producer: &str,
        sequence: u64,
        fingerprint: u64,
    ) -> Option<Applied> {
        let answer = producers::recognise(self.producer(topic, producer), sequence, fingerprint);
        answer.filter(|answer| !matches!(answer, Applied::Refused(_)))
    }

    /// Whether the topic exists or can still be created.
    pub fn has_room_for(&self, topic: &str) -> bool {
        self.topics.len() < MAX_TOPICS || self.by_name.contains_key(topic)
    }

    /// The last entry that the log can do without.
    pub fn purgeable_index(&self) -> Option<LogIndex> {
        let before_pending =
            self.schedule.entries().next().map(|entry| LogIndex(entry.0.saturating_sub(1)));
        self.retention
            .trimmed()
            .map(|trimmed| before_pending.map_or(trimmed, |before| before.min(trimmed)))
    }

    /// Fails on a record that does not parse, after which the state must not be used.
    pub fn apply(&mut self, entry: LogIndex, command: &Command<'_>) -> Result<Applied, Failure> {
        match command {
            Command::Append(append) => self.append(entry, append),
            Command::Deliver(batch) => Ok(self.deliver(entry, batch)),
            Command::Relocate(batch) => Ok(self.relocate(entry, batch)),
            Command::Control(control) => Ok(self.control(entry, control)),
        }
    }

    /// A leader may send a delivery again. Only the one that finds the batch pending counts.
    fn deliver(&mut self, entry: LogIndex, batch: &AppendCommand<'_>) -> Applied {
        if !self.schedule.remove(due(batch, batch.fingerprint)) {
            return Applied::Done;
        }
        self.retention.add(entry);
        let topic = self.topic_for(batch.request.topic);
        Applied::New(topic, self.extend(topic, entry, batch))
    }

    fn relocate(&mut self, entry: LogIndex, batch: &AppendCommand<'_>) -> Applied {
        let due = due(batch, batch.fingerprint);
        if self.schedule.remove(due) {
            self.schedule.insert(due, entry_ref(batch, entry));
        }
        Applied::Done
    }

    fn control(&mut self, entry: LogIndex, control: &control::Kind) -> Applied {
        match control {
            control::Kind::Commit(position) => {
                self.retention.add(entry);
                return self.commit(position);
            }
            control::Kind::RaiseVersion(number) => {
                self.version = self.version.max(Version::from_field(*number));
            }
            control::Kind::Tick(clock_ms) => self.retention.tick(*clock_ms),
            control::Kind::Trim(trim) => {
                self.retention.trim(entry, trim.through);
                for (&id, &first) in trim.topics.iter().zip(&trim.first_offsets) {
                    if let Some(topic) = self.topics.get_mut(id as usize) {
                        topic.begin_at(first);
                    }
                }
            }
        }
        Applied::Done
    }

    /// Gives a batch its offsets, or schedules it. A refused batch creates no topic.
    fn append(&mut self, entry: LogIndex, command: &AppendCommand<'_>) -> Result<Applied, Failure> {
        self.retention.add(entry);
        let AppendCommand { request, fingerprint, .. } = command;
        let known = request.producer.and_then(|producer| self.producer(request.topic, producer.id));
        let checksum_before = known.map_or(0, |producer| producer.values_crc32c);
        let recognised =
            request.producer.and_then(|it| producers::recognise(known, it.sequence, *fingerprint));
        if let Some(settled) = recognised.or_else(|| self.refusal(request).map(Applied::Refused)) {
            return Ok(settled);
        }

        let topic = self.topic_for(request.topic);
        let first = self.topics[topic.0 as usize].end;
        let is_delayed = request.deliver_at_ms.is_some();
        if let Some(producer) = request.producer {
            let remembered = stored::RememberedBatch {
                entry: entry.0,
                sequence: producer.sequence,
                records: request.record_count as u32,
                fingerprint: *fingerprint,
                first_offset: first.0,
                is_delayed,
            };
            let mut checksum = checksum_before;
            for record in request.parsed_records() {
                checksum = extend_checksum(checksum, record?.value);
            }
            self.producers.remember(topic, producer.id, remembered, checksum);
        }
        if is_delayed {
            self.schedule.insert(due(command, entry.0), entry_ref(command, entry));
            return Ok(Applied::Delayed { is_duplicate: false });
        }
        Ok(Applied::New(topic, self.extend(topic, entry, command)))
    }

    fn refusal(&self, request: &AppendView<'_>) -> Option<Refusal> {
        let end = self.topic(request.topic).map_or(Offset(0), |topic| topic.end);
        match request.expected_offset.map(Offset) {
            Some(expected) if expected != end => Some(Refusal::OffsetMismatch { expected, end }),
            _ if !self.has_room_for(request.topic) => Some(Refusal::TooManyTopics),
            _ if request.deliver_at_ms.is_some() && self.schedule.len() >= MAX_PENDING.get() => {
                Some(Refusal::TooManyPending)
            }
            _ => None,
        }
    }

    fn topic_for(&mut self, name: &str) -> TopicId {
        self.by_name.get(name).copied().unwrap_or_else(|| self.create(name, Offset(0), i64::MIN))
    }

    fn extend(&mut self, topic: TopicId, entry: LogIndex, command: &AppendCommand<'_>) -> Batch {
        let topic = &mut self.topics[topic.0 as usize];
        // Leaders' clocks differ, and any clock can step back.
        topic.last_timestamp_ms = topic.last_timestamp_ms.max(command.timestamp_ms);
        let (first, records) = (topic.end, command.request.record_count as u32);
        let batch = Batch { first, records, timestamp_ms: topic.last_timestamp_ms, entry };
        topic.end = batch.end();
        batch
    }

    /// Notes that the log now begins after `snapshot`, so no topic begins before it ended then.
    /// A trim further on in the log says as much, but a node may not have got that far.
    pub fn begin_after(&mut self, snapshot: &stored::ShardState) {
        for (topic, then) in self.topics.iter_mut().zip(&snapshot.topics) {
            topic.begin_at(then.end_offset);
        }
    }

    pub fn to_stored(&self) -> stored::ShardState {
        let topics = self.topics.iter().map(|topic| stored::Topic {
            name: topic.name.to_string(),
            first_offset: topic.first.0,
            end_offset: topic.end.0,
            last_timestamp_ms: topic.last_timestamp_ms,
        });
        let position = |GroupPosition { group, topic, offset, .. }| stored::CommittedOffset {
            group,
            topic,
            offset,
        };
        stored::ShardState {
            topics: topics.collect(),
            producers: self.producers.to_stored(),
            retention: Some(self.retention.0.clone()),
            positions: self.positions_after(None).map(position).collect(),
            schedule: Some(self.schedule.to_stored()),
            version: self.version.to_field(),
        }
    }

    pub fn from_stored(stored: stored::ShardState) -> Self {
        let producers = Producers::from_stored(stored.producers);
        let mut state = Self {
            producers,
            retention: RetentionClock(stored.retention.unwrap_or_default()),
            ..Self::default()
        };
        state.version = Version::from_field(stored.version);
        for topic in stored.topics {
            let id = state.create(&topic.name, Offset(topic.end_offset), topic.last_timestamp_ms);
            state.topics[id.0 as usize].begin_at(topic.first_offset);
        }
        for position in &stored.positions {
            state.commit(position);
        }
        state.schedule = Schedule::from_stored(stored.schedule.unwrap_or_default());
        state
    }

    fn create(&mut self, name: &str, end: Offset, last_timestamp_ms: i64) -> TopicId {
        let (id, name) = (TopicId(self.topics.len() as u32), Arc::<str>::from(name));
        self.by_name.insert(name.clone(), id);
        self.topics.push_back(Topic { id, name, first: Offset(0), end, last_timestamp_ms });
        id
    }
}

fn due(command: &AppendCommand<'_>, id: u64) -> Due {
    Due { at_ms: command.request.deliver_at_ms.unwrap_or_default(), id }
}

fn entry_ref(command: &AppendCommand<'_>, entry: LogIndex) -> EntryRef {
    EntryRef { entry, bytes: command.request.encoded_len() as u32 }
}

/// Adds one value to a producer's `values_crc32c`.
pub fn extend_checksum(checksum: u32, value: &[u8]) -> u32 {
    let length = (value.len() as u32).to_le_bytes();
    crc32c::crc32c_append(crc32c::crc32c_append(checksum, &length), value)
}
