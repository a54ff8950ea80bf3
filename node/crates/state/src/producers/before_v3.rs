//! The table of producers before cluster version 3. Stored logs must replay as they were applied.
//!
//! Each pair of a partition and a producer takes a place, and the pair that appended longest ago is
//! forgotten without a trace.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use imbl::{HashMap, OrdMap};
use raftlog_core::PartitionId;

use crate::entry::Place;
use crate::entry::batch::ProducerView;
use crate::producers::{BATCHES_EACH, KAFKA_PREFIX, Producer, issued_ms, place_of};
use crate::stored::{self, RememberedBatch};

const MAX_PRODUCERS: usize = 100_000;
const MAX_BATCHES: usize = 250_000;

type Key = (PartitionId, Arc<str>);

#[derive(Clone, Default)]
pub struct TableOfVersion2 {
    known: HashMap<Key, Producer>,
    /// Each producer's latest batch, by its place.
    latest: OrdMap<Place, Key>,
    /// All the other batches, by their places.
    earlier: OrdMap<Place, Key>,
}

impl TableOfVersion2 {
    pub fn get(&self, topic: PartitionId, id: &str) -> Option<&Producer> {
        self.known.get(&(topic, id.into()))
    }

    /// Those that have appended to any of the partitions, and that nobody made up.
    pub fn chosen_ids(&self, partitions: &BTreeSet<PartitionId>) -> BTreeSet<Arc<str>> {
        let known = self.known.keys().filter(|(topic, _)| partitions.contains(topic));
        let is_chosen = |id: &&Arc<str>| {
            let epoch = id.starts_with(KAFKA_PREFIX).then_some(0);
            issued_ms(ProducerView { id, sequence: 0, epoch }).is_none()
        };
        known.map(|(_, id)| id).filter(is_chosen).cloned().collect()
    }

    /// Notes a batch that has been appended, with the producer's checksum after it.
    pub fn remember(
        &mut self,
        topic: PartitionId,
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
        if producer.batches.len() == BATCHES_EACH
            && let Some(oldest) = producer.batches.pop_front()
        {
            self.earlier.remove(&place_of(&oldest));
        }
        producer.batches.push_back(batch);
        self.forget_excess();
    }

    pub fn forget(&mut self, topics: &BTreeSet<PartitionId>) {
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
        if self.known.len() > MAX_PRODUCERS
            && let Some(key) = remove_oldest(&mut self.latest)
        {
            self.remove(&key);
        }
        if self.latest.len() + self.earlier.len() > MAX_BATCHES
            && let Some(key) = remove_oldest(&mut self.earlier)
            && let Some(producer) = self.known.get_mut(&key)
        {
            producer.batches.pop_front();
            producer.batches.shrink_to(2 * producer.batches.len());
        }
    }

    pub fn to_stored(&self) -> Vec<stored::Producer> {
        let stored = |key: &Key| stored::Producer {
            partition: key.0.0,
            id: key.1.to_string(),
            values_crc32c: self.known[key].values_crc32c,
            epoch: self.known[key].epoch,
            batches: self.known[key].batches.iter().copied().collect(),
        };
        self.latest.values().map(stored).collect()
    }

    pub fn from_stored(stored: Vec<stored::Producer>) -> Self {
        let mut producers = Self::default();
        for stored::Producer { partition: topic, id, values_crc32c, epoch, batches } in stored {
            let key = (PartitionId(topic), Arc::from(id));
            let mut entries = batches.iter().map(|batch| (place_of(batch), key.clone()));
            producers.latest.extend(entries.next_back());
            producers.earlier.extend(entries);
            producers.known.insert(key, Producer { values_crc32c, epoch, batches: batches.into() });
        }
        producers
    }
}

fn remove_oldest(batches: &mut OrdMap<Place, Key>) -> Option<Key> {
    let oldest = batches.get_min()?.0;
    batches.remove(&oldest)
}
