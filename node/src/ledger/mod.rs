//! The ledger: what the committed entries add up to. It holds offsets and producers, never records.
//!
//! It is pure and deterministic: no clock, no disk, no dependence on the order of a hash map. The
//! same entries give the same ledger and the same answers on every node, which is why duplicates
//! and limits are decided here and not when a request arrives.

mod ages;
pub mod command;
mod producers;
#[cfg(test)]
mod tests;
pub mod wire;

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use ages::Ages;
use command::{AppendCommand, Command};
pub use producers::Producer;
use producers::Producers;
use raftlog_core::{Batch, LogIndex, Offset, TopicId};
use wire::{AppendView, RecordView};

use crate::pb::stored::{self, control};

pub const MOST_TOPICS: usize = 100_000;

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
    Refused(Refusal),
    /// It had no records to give offsets to.
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    SequenceMismatch { sequence: u64, next_sequence: u64 },
    SequenceTooOld { sequence: u64, next_sequence: u64 },
    TooManyTopics,
}

#[derive(Default)]
pub struct Ledger {
    /// Indexed by id.
    topics: Vec<Topic>,
    by_name: BTreeMap<Arc<str>, TopicId>,
    producers: Producers,
    pub ages: Ages,
}

impl Ledger {
    pub fn topic(&self, name: &str) -> Option<&Topic> {
        self.by_name.get(name).map(|id| &self.topics[id.0 as usize])
    }

    /// The topics whose names sort after `name`, in order.
    pub fn topics_after(&self, name: &str) -> impl Iterator<Item = &Topic> {
        let later = self.by_name.range::<str, _>((Bound::Excluded(name), Bound::Unbounded));
        later.map(|(_, id)| &self.topics[id.0 as usize])
    }

    pub fn producer(&self, topic: &str, id: &str) -> Option<&Producer> {
        self.producers.get(*self.by_name.get(topic)?, id)
    }

    /// Whether the topic exists or can still be created.
    pub fn has_room_for(&self, topic: &str) -> bool {
        self.topics.len() < MOST_TOPICS || self.by_name.contains_key(topic)
    }

    /// The last entry that the log can do without.
    pub fn dispensable(&self) -> Option<LogIndex> {
        self.ages.trimmed()
    }

    pub fn apply(&mut self, entry: LogIndex, command: &Command<'_>) -> Applied {
        match command {
            Command::Append(append) => return self.append(entry, append),
            Command::Control(control::Kind::Tick(clock_ms)) => self.ages.tick(*clock_ms),
            Command::Control(control::Kind::Trim(trim)) => {
                self.ages.trim(entry, trim.through);
                for (&id, &first) in trim.topics.iter().zip(&trim.first_offsets) {
                    self.topics.get_mut(id as usize).into_iter().for_each(|it| it.begin_at(first));
                }
            }
        }
        Applied::Done
    }

    /// Gives a batch its offsets. A refused batch creates no topic.
    fn append(&mut self, entry: LogIndex, command: &AppendCommand<'_>) -> Applied {
        self.ages.add(entry);
        let AppendCommand { request, fingerprint, timestamp_ms } = command;
        let known = request.producer.and_then(|producer| self.producer(request.topic, producer.id));
        let checksum_before = known.map_or(0, |producer| producer.values_crc32c);
        match request.producer.map(|it| producers::recognise(known, it.sequence, *fingerprint)) {
            Some(Ok(Some(original))) => return Applied::Duplicate(original),
            Some(Err(refusal)) => return Applied::Refused(refusal),
            _ if !self.has_room_for(request.topic) => {
                return Applied::Refused(Refusal::TooManyTopics);
            }
            _ => {}
        }

        let id = self.by_name.get(request.topic).copied();
        let id = id.unwrap_or_else(|| self.create(request.topic, Offset(0), i64::MIN));
        let topic = &mut self.topics[id.0 as usize];
        // Leaders' clocks differ, and any clock can step back.
        topic.last_timestamp_ms = topic.last_timestamp_ms.max(*timestamp_ms);
        let (first, records) = (topic.end, request.record_count as u32);
        let batch = Batch { first, records, timestamp_ms: topic.last_timestamp_ms, entry };
        topic.end = batch.end();

        if let Some(producer) = request.producer {
            let remembered = stored::RememberedBatch {
                entry: entry.0,
                sequence: producer.sequence,
                records,
                fingerprint: *fingerprint,
                first_offset: first.0,
            };
            let checksum = extend_checksum(checksum_before, request);
            self.producers.remember(id, producer.id, remembered, checksum);
        }
        Applied::New(id, batch)
    }

    /// Notes that the log now begins after `snapshot`, so no topic begins before it ended then.
    /// A trim further on in the log says as much, but a node may not have got that far.
    pub fn begin_after(&mut self, snapshot: &stored::Ledger) {
        for (topic, then) in self.topics.iter_mut().zip(&snapshot.topics) {
            topic.begin_at(then.end_offset);
        }
    }

    pub fn to_stored(&self) -> stored::Ledger {
        let topics = self.topics.iter().map(|topic| stored::Topic {
            name: topic.name.to_string(),
            first_offset: topic.first.0,
            end_offset: topic.end.0,
            last_timestamp_ms: topic.last_timestamp_ms,
        });
        stored::Ledger {
            topics: topics.collect(),
            producers: self.producers.to_stored(),
            ages: Some(self.ages.0.clone()),
        }
    }

    pub fn from_stored(stored: stored::Ledger) -> Self {
        let producers = Producers::from_stored(stored.producers);
        let mut ledger =
            Self { producers, ages: Ages(stored.ages.unwrap_or_default()), ..Self::default() };
        for topic in stored.topics {
            let id = ledger.create(&topic.name, Offset(topic.end_offset), topic.last_timestamp_ms);
            ledger.topics[id.0 as usize].begin_at(topic.first_offset);
        }
        ledger
    }

    fn create(&mut self, name: &str, end: Offset, last_timestamp_ms: i64) -> TopicId {
        let (id, name) = (TopicId(self.topics.len() as u32), Arc::<str>::from(name));
        self.by_name.insert(name.clone(), id);
        self.topics.push(Topic { id, name, first: Offset(0), end, last_timestamp_ms });
        id
    }
}

fn extend_checksum(checksum: u32, request: &AppendView<'_>) -> u32 {
    // The leader checked that every record parses.
    let records = request.records().filter_map(|record| RecordView::parse(record, |_, _| ()).ok());
    records.fold(checksum, |checksum, RecordView { value, .. }| {
        let length = (value.len() as u32).to_le_bytes();
        crc32c::crc32c_append(crc32c::crc32c_append(checksum, &length), value)
    })
}
