//! The ids of producers, which are of two kinds.
//!
//! A *made-up* id comes from a client library, or from a node for a Kafka client, and carries its time of
//! issue. A *chosen* id is a name that a user gave, such as `import`, and may come back at any time. The
//! difference decides what a forgotten producer must leave behind: see `forgotten.rs`.

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use twox_hash::XxHash3_64;

use crate::entry::request::ProducerView;
use crate::topics::TopicId;

pub(super) const KAFKA_PREFIX: &str = "kafka-";
/// The upper half of a Kafka producer's id counts seconds from here, the start of 2020.
const KAFKA_ID_EPOCH_MS: i64 = 1_577_836_800_000;

/// An id for a Kafka producer, which carries its time of issue to the second.
pub fn kafka_producer_id(issued_ms: i64, serial: u32) -> u64 {
    let seconds = issued_ms.saturating_sub(KAFKA_ID_EPOCH_MS) / 1000;
    (seconds.clamp(0, i32::MAX.into()) as u64) << 32 | u64::from(serial)
}

/// The name under which the state knows a Kafka producer.
pub fn kafka_producer_name(id: u64) -> String {
    format!("{KAFKA_PREFIX}{id}")
}

/// When a made-up id was issued. `None` for a chosen id.
pub(super) fn issued_ms(sender: ProducerView<'_>) -> Option<i64> {
    if sender.epoch.is_none() {
        return raftlog_proto::producer_issued_ms(sender.id);
    }
    let id: u64 = sender.id.strip_prefix(KAFKA_PREFIX)?.parse().ok()?;
    // No node has issued an id as small as that of `kafka-1`.
    let seconds = Some((id >> 32) as i64).filter(|&seconds| seconds > 0)?;
    Some(KAFKA_ID_EPOCH_MS + 1000 * seconds)
}

/// The hash of a producer's id.
pub(super) type IdHash = u64;

pub(super) fn hash_id(id: &str) -> IdHash {
    XxHash3_64::oneshot(id.as_bytes())
}

/// Each topic's chosen ids. The table goes by hashes, and keeps these only so that they can be listed.
#[derive(Clone, Default)]
pub(super) struct ChosenIds {
    by_hash: OrdMap<(TopicId, IdHash), Arc<str>>,
    sorted: OrdSet<(TopicId, Arc<str>)>,
}

impl ChosenIds {
    pub(super) fn get(&self, topic: TopicId, id_hash: IdHash) -> Option<&str> {
        self.by_hash.get(&(topic, id_hash)).map(|id| &**id)
    }

    /// A topic's ids from `first` on, in order.
    pub(super) fn starting_at(
        &self,
        topic: TopicId,
        first: &str,
    ) -> impl Iterator<Item = Arc<str>> {
        let later = self.sorted.range((topic, Arc::from(first))..);
        later.take_while(move |(other, _)| *other == topic).map(|(_, id)| id.clone())
    }

    pub(super) fn insert(&mut self, topic: TopicId, id_hash: IdHash, id: &str) {
        if self.get(topic, id_hash).is_none() {
            let id = Arc::<str>::from(id);
            self.sorted.insert((topic, id.clone()));
            self.by_hash.insert((topic, id_hash), id);
        }
    }

    pub(super) fn remove(&mut self, topic: TopicId, id_hash: IdHash) {
        if let Some(id) = self.by_hash.remove(&(topic, id_hash)) {
            self.sorted.remove(&(topic, id));
        }
    }
}
