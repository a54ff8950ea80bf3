//! What the state remembers of producers, so that it can tell a retry from a new batch.
//!
//! A producer numbers its records in each partition, and a batch carries the *sequence* of its first record.
//! The state keeps the producer's latest batches there. Say that these are the sequences 10 to 14 and 15 to
//! 19. Then a batch at 20 is new. A batch at 15 with the same fingerprint is a retry, and is answered with
//! the original's offset. A batch at 25 is refused because it leaves a gap, and a batch at 5 because the
//! state can no longer tell whether it is a retry.
//!
//! The rule is that **a batch is refused rather than appended twice**. Memory is bounded, so `table.rs` must
//! forget producers, and `forgotten.rs` makes sure that such a producer is never taken for a new one.

mod before_v3;
mod forgotten;
mod ids;
mod table;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::sync::Arc;

use before_v3::TableBeforeV3;
use ids::KAFKA_PREFIX;
pub use ids::{kafka_producer_id, kafka_producer_name};
use raftlog_core::{LogIndex, Offset, PartitionId};
use raftlog_proto::limits;
use table::Table;

use crate::ShardState;
use crate::entry::Place;
use crate::entry::request::ProducerView;
use crate::outcome::{Applied, Refusal};
use crate::stored::{self, RememberedBatch};
use crate::topics::{Partition, Topic};

/// The sequence of a producer that has epochs returns to 0 here.
const SEQUENCE_PERIOD: u64 = 1 << 31;
/// The most batches that are remembered of one producer in one partition.
const BATCHES_EACH: usize = limits::PRODUCER_BATCHES;

/// One producer in one partition.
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

fn place_of(batch: &RememberedBatch) -> Place {
    Place { entry: LogIndex(batch.entry), slot: batch.slot }
}

#[derive(Clone)]
pub(crate) enum Producers {
    BeforeV3(TableBeforeV3),
    Current(Table),
}

impl Default for Producers {
    fn default() -> Self {
        Self::BeforeV3(TableBeforeV3::default())
    }
}

impl Producers {
    pub(crate) fn get(&self, partition: &Partition, id: &str) -> Option<&Producer> {
        match self {
            Self::BeforeV3(table) => table.get(partition.id, id),
            Self::Current(table) => table.get(partition, id),
        }
    }

    pub(crate) fn forget_topic(&mut self, topic: &Topic) {
        match self {
            Self::BeforeV3(table) => table.forget(&topic.partitions.iter().copied().collect()),
            Self::Current(table) => table.delete_topic(topic.id),
        }
    }

    /// Frees some more of what deleted topics have left.
    pub(crate) fn sweep(&mut self) {
        if let Self::Current(table) = self {
            table.sweep();
        }
    }

    pub(crate) fn to_stored(&self) -> (Vec<stored::Producer>, Vec<stored::TopicProducers>) {
        match self {
            Self::BeforeV3(table) => (table.to_stored(), Vec::new()),
            Self::Current(table) => (Vec::new(), table.to_stored()),
        }
    }

    pub(crate) fn from_stored_before_v3(stored: Vec<stored::Producer>) -> Self {
        Self::BeforeV3(TableBeforeV3::from_stored(stored))
    }

    pub(crate) fn from_stored(stored: Vec<stored::TopicProducers>) -> Self {
        Self::Current(Table::from_stored(stored))
    }
}

/// How full the table of producers is.
#[derive(Default)]
pub struct ProducerCounts {
    /// Pairs of a producer and a partition.
    pub remembered: u64,
    pub forgotten_names: u64,
}

impl ShardState {
    pub fn producer(&self, partition: &str, id: &str) -> Option<&Producer> {
        self.producers.get(self.partition(partition)?, id)
    }

    /// The ids that users have chosen for a topic's producers, in order from `first` on.
    pub fn producer_ids_from<'a>(
        &'a self,
        topic: &Topic,
        first: &'a str,
    ) -> Box<dyn Iterator<Item = Arc<str>> + 'a> {
        match &self.producers {
            Producers::Current(table) => Box::new(table.ids_from(topic.id, first)),
            Producers::BeforeV3(table) => {
                let ids = table.chosen_ids(&topic.partitions.iter().copied().collect());
                Box::new(ids.into_iter().skip_while(move |id| **id < *first))
            }
        }
    }

    /// The refusal for a producer that the partition does not know, but may have known.
    pub fn refusal_of_forgotten(
        &self,
        partition: &str,
        sender: ProducerView<'_>,
    ) -> Option<Refusal> {
        let Producers::Current(table) = &self.producers else { return None };
        table.refusal_of_forgotten(self.partition(partition)?, sender)
    }

    /// No made-up id with a later time of issue has been forgotten, in any topic.
    pub fn producers_forgotten_until_ms(&self) -> Option<i64> {
        let Producers::Current(table) = &self.producers else { return None };
        table.forgotten_until_ms()
    }

    pub fn producer_counts(&self) -> ProducerCounts {
        let Producers::Current(table) = &self.producers else { return ProducerCounts::default() };
        table.counts()
    }

    /// For a producer that is new to the partition, which may not exist yet.
    pub(crate) fn make_room_for_producer(
        &mut self,
        partition: &str,
        sender: ProducerView<'_>,
        now_ms: i64,
    ) -> Result<(), Refusal> {
        let Producers::Current(table) = &mut self.producers else { return Ok(()) };
        let topic = self.topics.partition_named(partition).map(|partition| partition.topic.id);
        table.make_room(topic, sender.id, &self.topics, &self.limits, now_ms)
    }

    /// Notes a batch that has been appended, with the producer's checksum after it.
    pub(crate) fn remember_batch(
        &mut self,
        partition: PartitionId,
        sender: ProducerView<'_>,
        batch: RememberedBatch,
        crc32c: u32,
    ) {
        match (&mut self.producers, self.topics.get(partition)) {
            (Producers::BeforeV3(table), _) => table.remember(partition, sender, batch, crc32c),
            (Producers::Current(table), Some(partition)) => {
                table.remember(partition, sender, batch, crc32c);
                table.shrink_windows(&self.limits);
            }
            (Producers::Current(_), None) => {}
        }
    }

    /// Carries the producers over to the table of version 3.
    pub(crate) fn upgrade_producers(&mut self) {
        let Producers::BeforeV3(before) = &self.producers else { return };
        let mut table = Table::default();
        for producer in before.to_stored() {
            let Some(partition) = self.topics.get(PartitionId(producer.partition)) else {
                continue;
            };
            let epoch = producer.id.starts_with(KAFKA_PREFIX).then_some(producer.epoch);
            let sender = ProducerView { id: &producer.id, sequence: 0, epoch };
            for &batch in &producer.batches {
                table.remember(partition, sender, batch, producer.values_crc32c);
            }
        }
        self.producers = Producers::Current(table);
    }
}

/// What a batch is, by its producer's sequence.
pub(crate) enum Recognised {
    /// With the sequence under which to remember the batch.
    New(u64),
    /// A retry, or a batch that is out of order.
    Answered(Applied),
}

/// With an epoch, Kafka's rules apply: a producer that is not known may begin anywhere, a new epoch
/// begins at 0, and an older epoch is refused.
pub(crate) fn recognise(
    known: Option<&Producer>,
    ProducerView { sequence, epoch, .. }: ProducerView<'_>,
    fingerprint: u64,
) -> Recognised {
    let refused = |refusal| Recognised::Answered(Applied::Refused(refusal));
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
    let is_original =
        |batch: &&RememberedBatch| batch.sequence == sequence && batch.fingerprint == fingerprint;
    Recognised::Answered(match batches.iter().find(is_original) {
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
