//! What the state remembers of producers, so that it can tell a retry from a new batch.
//!
//! Memory is bounded in three ways, and each forgets by log order, so all replicas forget alike.

use std::cmp::Ordering;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use imbl::{HashMap, OrdMap};
use raftlog_core::{LogIndex, Offset, TopicId};
use raftlog_proto::limits;

use super::batch::ProducerView;
use super::{Applied, Place, Refusal};
use crate::types::pb::stored::{self, RememberedBatch};

/// The sequence of a producer that has epochs returns to 0 here.
const SEQUENCE_PERIOD: u64 = 1 << 31;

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
    pub epoch: u32,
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
    /// Each producer's latest batch, by its place.
    latest: OrdMap<Place, Key>,
    /// All the other batches, by their places.
    earlier: OrdMap<Place, Key>,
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
    pub fn remember(
        &mut self,
        topic: TopicId,
        sender: ProducerView<'_>,
        batch: RememberedBatch,
        crc32c: u32,
    ) {
        let key = (topic, Arc::from(sender.id));
        if let Some(epoch) = sender.epoch
            && self.known.get(&key).is_some_and(|known| known.epoch != epoch)
        {
            self.remove(&key);
        }
        let epoch = sender.epoch.unwrap_or(0);
        let new = || Producer { values_crc32c: 0, epoch, batches: VecDeque::with_capacity(1) };
        let producer = self.known.entry(key.clone()).or_insert_with(new);
        let previous = producer.batches.back().map(place_of);
        let previous = previous.and_then(|entry| self.latest.remove_with_key(&entry));
        // One allocation serves all the copies of a key.
        let key = previous.as_ref().map_or(key, |(_, key)| key.clone());
        self.earlier.extend(previous);
        self.latest.insert(place_of(&batch), key);
        producer.values_crc32c = crc32c;
        if producer.batches.len() == self.capacity.batches_each
            && let Some(oldest) = producer.batches.pop_front()
        {
            self.earlier.remove(&place_of(&oldest));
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
            self.earlier.remove(&place_of(&batch));
            self.latest.remove(&place_of(&batch));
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
            epoch: self.known[key].epoch,
            batches: self.known[key].batches.iter().copied().collect(),
        };
        self.latest.values().map(stored).collect()
    }

    pub fn from_stored(stored: Vec<stored::Producer>) -> Self {
        let mut producers = Self::default();
        for stored::Producer { topic, id, values_crc32c, epoch, batches } in stored {
            let key = (TopicId(topic), Arc::from(id));
            let mut entries = batches.iter().map(|batch| (place_of(batch), key.clone()));
            producers.latest.extend(entries.next_back());
            producers.earlier.extend(entries);
            producers.known.insert(key, Producer { values_crc32c, epoch, batches: batches.into() });
        }
        producers
    }
}

fn place_of(batch: &RememberedBatch) -> Place {
    Place { entry: LogIndex(batch.entry), slot: batch.slot }
}

fn remove_oldest(batches: &mut OrdMap<Place, Key>) -> Option<Key> {
    let oldest = batches.get_min()?.0;
    batches.remove(&oldest)
}

/// What a batch is, by its producer's sequence.
pub enum Recognised {
    /// With the sequence under which to remember it.
    New(u64),
    /// A retry, or a batch that is out of order.
    Settled(Applied),
}

/// With an epoch, Kafka's rules apply: a producer that is not known may begin anywhere, a new epoch
/// begins at 0, and an older one is refused.
pub fn recognise(
    known: Option<&Producer>,
    ProducerView { sequence, epoch, .. }: ProducerView<'_>,
    fingerprint: u64,
) -> Recognised {
    let refused = |refusal| Recognised::Settled(Applied::Refused(refusal));
    let next_sequence = known.map_or(0, Producer::next_sequence);
    let sequence = match (epoch, known) {
        (None, _) => sequence,
        (Some(_), None) => return Recognised::New(sequence),
        (Some(epoch), Some(known)) => match epoch.cmp(&known.epoch) {
            Ordering::Less => return refused(Refusal::Fenced { epoch: known.epoch }),
            Ordering::Equal => widen(sequence, next_sequence),
            Ordering::Greater if sequence == 0 => return Recognised::New(0),
            Ordering::Greater => {
                return refused(Refusal::SequenceMismatch { sequence, next_sequence: 0 });
            }
        },
    };
    if sequence == next_sequence {
        return Recognised::New(sequence);
    }
    let remembered = known.map(|producer| &producer.batches);
    let Some(batches) = remembered.filter(|batches| batches[0].sequence <= sequence) else {
        return refused(Refusal::SequenceTooOld { sequence, next_sequence });
    };
    let same =
        |batch: &&RememberedBatch| (batch.sequence, batch.fingerprint) == (sequence, fingerprint);
    Recognised::Settled(match batches.iter().find(same) {
        Some(original) if original.is_delayed => Applied::Delayed { is_duplicate: true },
        Some(original) => Applied::Duplicate(Offset(original.first_offset)),
        None => Applied::Refused(Refusal::SequenceMismatch { sequence, next_sequence }),
    })
}

/// Of all the numbers that wrap to `sequence`, the nearest to `next`.
fn widen(sequence: u64, next: u64) -> u64 {
    let lowest = next.saturating_sub(SEQUENCE_PERIOD / 2);
    lowest + sequence.wrapping_sub(lowest) % SEQUENCE_PERIOD
}
