//! The state: what the committed entries add up to. It holds offsets and producers, never records.
//!
//! It is pure and deterministic: no clock, no disk, no dependence on the order of a hash map. The
//! same entries give the same state and the same answers on every node, which is why duplicates
//! and limits are decided here and not when a request arrives.
#![expect(missing_docs, reason = "an inner layer of the node, with no stable API")]

mod apply;
mod checkpoint;
pub mod dedup;
pub mod delays;
pub mod entry;
pub mod erasures;
pub mod event_time;
mod groups;
pub mod limits;
mod outcome;
mod producers;
mod recent;
mod retention;
pub mod size;
pub mod stored;
pub mod subscription_defaults;
pub mod subscriptions;
#[cfg(test)]
mod test_log;
#[cfg(test)]
mod tests;
mod topics;
mod transactions;
pub mod upgrade;
mod v1;
mod v2;
pub mod version;

use std::sync::Arc;

use dedup::Messages;
use delays::Schedule;
use erasures::Erasures;
pub use groups::{GroupPart, GroupPosition, Position, Positions};
use imbl::OrdMap;
pub use outcome::{Applied, LeaseBatchOutcome, Refusal};
use producers::Producers;
pub use producers::{Producer, extend_checksum, kafka_producer_id, kafka_producer_name};
use retention::clock::RetentionClock;
use subscriptions::Subscriptions;
pub use subscriptions::dead_letter_topics::{
    ROCKETMQ_DEAD_LETTER_PREFIX, default_dead_letter_topic,
};
pub use topics::{Partition, Topic, TopicId, Topics};
use v2::RetainedBytes;
use version::Version;

/// Its collections are persistent: a clone shares their memory, and costs next to nothing. So
/// whatever goes through all of the state takes a clone to another thread.
#[derive(Clone, Default)]
pub struct ShardState {
    pub topics: Topics,
    producers: Producers,
    pub positions: Positions,
    version: Version,
    /// All zero before version 3.
    pub limits: stored::Limits,
    pub retention: RetentionClock,
    pub schedule: Schedule,
    /// These stay empty in version 1.
    pub cleaning: stored::Cleaning,
    pub erasures: Erasures,
    retained_bytes: RetainedBytes,
    /// Of each group that has members.
    pub generations: OrdMap<String, Arc<stored::Generation>>,
    pub subscriptions: Subscriptions,
    pub messages: Messages,
}

impl ShardState {
    /// The active cluster version.
    pub fn version(&self) -> Version {
        self.version
    }

    pub fn topic(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topics.topic_named(name)
    }

    pub fn partition(&self, name: &str) -> Option<&Partition> {
        self.topics.partition_named(name)
    }
}
