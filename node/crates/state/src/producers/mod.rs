//! What the state remembers of producers, so that it can tell a retry from a new batch.
//!
//! For each partition that a producer appends to, the state keeps its latest batches. `table.rs` bounds
//! that memory, and `forgotten.rs` makes sure that a producer which had to go is refused, and never
//! taken for a new one.

mod before_v3;
mod chosen_ids;
mod forgotten;
mod table;
#[cfg(test)]
mod tests;
mod values_checksum;

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::sync::Arc;

use before_v3::TableOfVersion2;
use raftlog_core::{LogIndex, Offset, PartitionId};
use raftlog_proto::limits;
use table::Table;
pub use values_checksum::{ValuesChecksum, extend_checksum};

use crate::ShardState;
use crate::entry::Place;
use crate::entry::batch::ProducerView;
use crate::outcome::{Applied, Refusal};
use crate::stored::{self, RememberedBatch};
use crate::topics::{Partition, Topic};

/// The sequence of a producer that has epochs returns to 0 here.
const SEQUENCE_PERIOD: u64 = 1 << 31;
const BATCHES_EACH: usize = limits::PRODUCER_BATCHES;

const KAFKA_PREFIX: &str = "kafka-";
/// The upper half of a Kafka producer's id counts seconds from here, the start of 2020.
const KAFKA_ID_EPOCH_MS: i64 = 1_577_836_800_000;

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

/// An id for a Kafka producer, which carries its time of issue to the second.
pub fn kafka_producer_id(issued_ms: i64, serial: u32) -> u64 {
    let seconds = issued_ms.saturating_sub(KAFKA_ID_EPOCH_MS) / 1000;
    (seconds.clamp(0, i32::MAX.into()) as u64) << 32 | u64::from(serial)
}

/// The name under which the state knows a Kafka producer.
pub fn kafka_producer_name(id: u64) -> String {
    format!("{KAFKA_PREFIX}{id}")
}

/// When a made-up id was issued. `None` for a name that a user chose.
fn issued_ms(sender: ProducerView<'_>) -> Option<i64> {
    if sender.epoch.is_none() {
        return raftlog_proto::producer_issued_ms(sender.id);
    }
    let id: u64 = sender.id.strip_prefix(KAFKA_PREFIX)?.parse().ok()?;
    // No node has issued an id as small as that of `kafka-1`.
    let seconds = Some((id >> 32) as i64).filter(|&seconds| seconds > 0)?;
    Some(KAFKA_ID_EPOCH_MS + 1000 * seconds)
}

fn place_of(batch: &RememberedBatch) -> Place {
    Place { entry: LogIndex(batch.entry), slot: batch.slot }
}

#[derive(Clone)]
pub(crate) enum Producers {
    BeforeV3(TableOfVersion2),
    Current(Table),
}

impl Default for Producers {
    fn default() -> Self {
        Self::BeforeV3(TableOfVersion2::default())
    }
}

impl Producers {
    pub fn get(&self, partition: &Partition, id: &str) -> Option<&Producer> {
        match self {
            Self::BeforeV3(table) => table.get(partition.id, id),
            Self::Current(table) => table.get(partition, id),
        }
    }

    pub fn forget_topic(&mut self, topic: &Topic) {
        match self {
            Self::BeforeV3(table) => table.forget(&topic.partitions.iter().copied().collect()),
            Self::Current(table) => table.delete_topic(topic.id),
        }
    }

    /// Frees some more of what deleted topics have left.
    pub fn sweep(&mut self) {
        if let Self::Current(table) = self {
            table.sweep();
        }
    }

    pub fn to_stored(&self) -> (Vec<stored::Producer>, Vec<stored::TopicProducers>) {
        match self {
            Self::BeforeV3(table) => (table.to_stored(), Vec::new()),
            Self::Current(table) => (Vec::new(), table.to_stored()),
        }
    }

    pub fn of_version_2(stored: Vec<stored::Producer>) -> Self {
        Self::BeforeV3(TableOfVersion2::from_stored(stored))
    }

    pub fn from_stored(stored: Vec<stored::TopicProducers>) -> Self {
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
    pub fn producer(&self, topic: &str, id: &str) -> Option<&Producer> {
        self.producers.get(self.partition(topic)?, id)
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
    pub fn refusal_of_forgotten(&self, topic: &str, sender: ProducerView<'_>) -> Option<Refusal> {
        let Producers::Current(table) = &self.producers else { return None };
        table.refusal_of_forgotten(self.partition(topic)?, sender)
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
        topic: &str,
        sender: ProducerView<'_>,
        now_ms: i64,
    ) -> Result<(), Refusal> {
        let Producers::Current(table) = &mut self.producers else { return Ok(()) };
        let topic = self.topics.partition_named(topic).map(|partition| partition.topic.id);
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
