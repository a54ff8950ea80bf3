//! The table of producers before cluster version 3. Stored logs must replay as they were applied.
//!
//! Each pair of a partition and a producer takes a row, and the pair that appended longest ago is
//! forgotten without a trace.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use imbl::{HashMap, OrdMap};
use raftlog_core::PartitionId;

use crate::entry::Place;
use crate::entry::request::ProducerView;
use crate::producers::ids::{KAFKA_PREFIX, issued_ms};
use crate::producers::{BATCHES_EACH, Producer, place_of};
use crate::stored::{self, RememberedBatch};

const MAX_PRODUCERS: usize = 100_000;
const MAX_BATCHES: usize = 250_000;

/// A partition, and a producer's id.
type Key = (PartitionId, Arc<str>);

#[derive(Clone, Default)]
pub(crate) struct TableBeforeV3 {
    known: HashMap<Key, Producer>,
    /// Each producer's latest batch, by its place.
    latest: OrdMap<Place, Key>,
    /// All the other batches, by their places.
    earlier: OrdMap<Place, Key>,
}

impl TableBeforeV3 {
    pub(super) fn get(&self, partition: PartitionId, id: &str) -> Option<&Producer> {
        self.known.get(&(partition, id.into()))
    }

    /// The chosen ids that have appended to any of the partitions.
    pub(super) fn chosen_ids(&self, partitions: &BTreeSet<PartitionId>) -> BTreeSet<Arc<str>> {
        let known = self.known.keys().filter(|(partition, _)| partitions.contains(partition));
        let is_chosen = |id: &&Arc<str>| {
            let epoch = id.starts_with(KAFKA_PREFIX).then_some(0);
            issued_ms(ProducerView { id, sequence: 0, epoch }).is_none()
        };
        known.map(|(_, id)| id).filter(is_chosen).cloned().collect()
    }

    /// Notes a batch that has been appended, with the producer's checksum after it.
    pub(super) fn remember(
        &mut self,
        partition: PartitionId,
        sender: ProducerView<'_>,
        batch: RememberedBatch,
        crc32c: u32,
    ) {
        let key = (partition, Arc::from(sender.id));
        if let Some(epoch) = sender.epoch
            && self.known.get(&key).is_some_and(|known| known.epoch != epoch)
        {
            self.remove(&key);
        }
        let epoch = sender.epoch.unwrap_or(0);
        let new = || Producer { values_crc32c: 0, epoch, batches: VecDeque::with_capacity(1) };
        let producer = self.known.entry(key.clone()).or_insert_with(new);
        let previous = producer.batches.back().map(place_of);
        let previous = previous.and_then(|place| self.latest.remove_with_key(&place));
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

    pub(super) fn forget(&mut self, partitions: &BTreeSet<PartitionId>) {
        let gone = self.latest.values().filter(|(partition, _)| partitions.contains(partition));
        for key in Vec::from_iter(gone.cloned()) {
            self.remove(&key);
        }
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

    pub(super) fn to_stored(&self) -> Vec<stored::Producer> {
        let stored = |key: &Key| {
            let (partition, id) = key;
            let producer = &self.known[key];
            stored::Producer {
                partition: partition.0,
                id: id.to_string(),
                values_crc32c: producer.values_crc32c,
                epoch: producer.epoch,
                batches: producer.batches.iter().copied().collect(),
            }
        };
        self.latest.values().map(stored).collect()
    }

    pub(super) fn from_stored(stored: Vec<stored::Producer>) -> Self {
        let mut producers = Self::default();
        for stored::Producer { partition, id, values_crc32c, epoch, batches } in stored {
            let key = (PartitionId(partition), Arc::from(id));
            let mut places = batches.iter().map(|batch| (place_of(batch), key.clone()));
            producers.latest.extend(places.next_back());
            producers.earlier.extend(places);
            producers.known.insert(key, Producer { values_crc32c, epoch, batches: batches.into() });
        }
        producers
    }
}

fn remove_oldest(batches: &mut OrdMap<Place, Key>) -> Option<Key> {
    let oldest = batches.get_min()?.0;
    batches.remove(&oldest)
}
