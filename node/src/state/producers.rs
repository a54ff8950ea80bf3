//! What the state remembers of producers, so that it can tell a retry from a new batch.
//!
//! Memory is bounded in three ways, and each forgets by log order, so all replicas forget alike.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use imbl::{HashMap, OrdMap};
use raftlog_core::{LogIndex, Offset, TopicId};
use raftlog_proto::limits;

use super::{Applied, Refusal};
use crate::types::pb::stored::{self, RememberedBatch};

#[derive(Clone, Copy)]
pub struct Capacity {
    pub producers: usize,
    pub batches_each: usize,
    pub batches_in_all: usize,
}

impl Default for Capacity {
    fn default() -> Self {
        Self { producers: 100_000, batches_each: limits::PRODUCER_BATCHES, batches_in_all: 250_000 }
    }
}

#[derive(Clone)]
pub struct Producer {
    /// The CRC32C of all its values, each preceded by its length.
    pub values_crc32c: u32,
    /// Oldest first, and never empty.
    batches: VecDeque<RememberedBatch>,
}

impl Producer {
    pub fn next_sequence(&self) -> u64 {
        self.batches.back().map_or(0, |latest| latest.sequence + u64::from(latest.records))
    }
}

type Key = (TopicId, Arc<str>);

#[derive(Clone, Default)]
pub struct Producers {
    capacity: Capacity,
    known: HashMap<Key, Producer>,
    /// Each producer's latest batch, by its entry.
    latest: OrdMap<LogIndex, Key>,
    /// All the other batches, by their entries.
    earlier: OrdMap<LogIndex, Key>,
}

impl Producers {
    #[cfg(test)]
    pub fn with_capacity(capacity: Capacity) -> Self {
        Self { capacity, ..Self::default() }
    }

    pub fn get(&self, topic: TopicId, id: &str) -> Option<&Producer> {
        self.known.get(&(topic, id.into()))
    }

    /// Notes a batch that has been appended, with the producer's checksum after it.
    pub fn remember(&mut self, topic: TopicId, id: &str, batch: RememberedBatch, crc32c: u32) {
        let key = (topic, Arc::from(id));
        let new = || Producer { values_crc32c: 0, batches: VecDeque::with_capacity(1) };
        let producer = self.known.entry(key.clone()).or_insert_with(new);
        let previous = producer.batches.back().map(|previous| LogIndex(previous.entry));
        let previous = previous.and_then(|entry| self.latest.remove_with_key(&entry));
        // One allocation serves all the copies of a key.
        let key = previous.as_ref().map_or(key, |(_, key)| key.clone());
        self.earlier.extend(previous);
        self.latest.insert(LogIndex(batch.entry), key);
        producer.values_crc32c = crc32c;
        if producer.batches.len() == self.capacity.batches_each
            && let Some(oldest) = producer.batches.pop_front()
        {
            self.earlier.remove(&LogIndex(oldest.entry));
        }
        producer.batches.push_back(batch);
        self.forget_excess();
    }

    pub fn forget(&mut self, topics: &BTreeSet<TopicId>) {
        let gone = self.latest.values().filter(|key| topics.contains(&key.0));
        Vec::from_iter(gone.cloned()).iter().for_each(|key| self.remove(key));
    }

    fn remove(&mut self, key: &Key) {
        for batch in self.known.remove(key).into_iter().flat_map(|gone| gone.batches) {
            self.earlier.remove(&LogIndex(batch.entry));
            self.latest.remove(&LogIndex(batch.entry));
        }
    }

    fn forget_excess(&mut self) {
        if self.known.len() > self.capacity.producers
            && let Some(key) = remove_oldest(&mut self.latest)
        {
            self.remove(&key);
        }
        if self.latest.len() + self.earlier.len() > self.capacity.batches_in_all
            && let Some(key) = remove_oldest(&mut self.earlier)
            && let Some(producer) = self.known.get_mut(&key)
        {
            producer.batches.pop_front();
            producer.batches.shrink_to(2 * producer.batches.len());
        }
    }

    pub fn to_stored(&self) -> Vec<stored::Producer> {
        let stored = |key: &Key| stored::Producer {
            topic: key.0.0,
            id: key.1.to_string(),
            values_crc32c: self.known[key].values_crc32c,
            batches: self.known[key].batches.iter().copied().collect(),
        };
        self.latest.values().map(stored).collect()
    }

    pub fn from_stored(stored: Vec<stored::Producer>) -> Self {
        let mut producers = Self::default();
        for stored::Producer { topic, id, values_crc32c, batches } in stored {
            let key = (TopicId(topic), Arc::from(id));
            let mut entries = batches.iter().map(|batch| (LogIndex(batch.entry), key.clone()));
            producers.latest.extend(entries.next_back());
            producers.earlier.extend(entries);
            producers.known.insert(key, Producer { values_crc32c, batches: batches.into() });
        }
        producers
    }
}

fn remove_oldest(batches: &mut OrdMap<LogIndex, Key>) -> Option<Key> {
    let oldest = batches.get_min()?.0;
    batches.remove(&oldest)
}

/// Decides what a batch is by its sequence. `None` means new.
pub fn recognise(producer: Option<&Producer>, sequence: u64, fingerprint: u64) -> Option<Applied> {
    let next_sequence = producer.map_or(0, Producer::next_sequence);
    if sequence == next_sequence {
        return None;
    }
    let remembered = producer.map(|producer| &producer.batches);
    let Some(batches) = remembered.filter(|batches| batches[0].sequence <= sequence) else {
        return Some(Applied::Refused(Refusal::SequenceTooOld { sequence, next_sequence }));
    };
    let same =
        |batch: &&RememberedBatch| (batch.sequence, batch.fingerprint) == (sequence, fingerprint);
    Some(match batches.iter().find(same) {
        Some(original) if original.is_delayed => Applied::Delayed { is_duplicate: true },
        Some(original) => Applied::Duplicate(Offset(original.first_offset)),
        None => Applied::Refused(Refusal::SequenceMismatch { sequence, next_sequence }),
    })
}
