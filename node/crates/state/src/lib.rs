//! The replicated state of a shard: what its committed entries add up to.
//!
//! Raft gives every replica the same entries in the same order. This crate gives them their meaning:
//! [`ShardState::apply`] takes the next entry, changes the state, and returns what the entry came to, as an
//! [`Applied`]. The state knows offsets, producers, positions and leases. It never holds a record, because
//! the records stay in the log or the [`archive`].
//!
//! **The same entries give the same state and the same answers**, on every node and in every release. So
//! nothing here reads a clock, touches a disk, or depends on the order of a hash map. Whatever an entry
//! needs from outside, such as the time or a random number, the leader has written into the entry.
//!
//! That is why duplicates and limits are decided here, and not when a request arrives. Suppose that a
//! producer sends a batch, loses its connection, and sends the batch again to a new leader. Both copies
//! may be committed, and neither leader could have known. Every replica gives offsets to the first copy,
//! and answers the second with [`Applied::Duplicate`]. A [`Refusal`] is such an answer too: the entry stays
//! in the log, but what it asked for does not happen.
//!
//! Two rules follow for whoever changes this crate:
//!
//! - What a stored entry comes to never changes, because old logs are replayed and replicas compare digests
//!   of the outcomes. New behaviour takes a new kind of entry and a new [cluster version](version).
//! - Whatever can affect a later entry goes into [`ShardState::to_stored`], because a node that starts from
//!   a checkpoint must go on exactly like a node that has applied every entry.
#![expect(missing_docs, reason = "an inner layer of the node, with no stable API")]

mod apply;
pub mod archive;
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

use archive::Archive;
use dedup::Messages;
use delays::Schedule;
pub use entry::batch::extend_checksum;
use erasures::Erasures;
pub use groups::positions::{Position, Positions};
pub use groups::{GroupPart, GroupPosition};
use imbl::OrdMap;
pub use outcome::{Applied, LeaseBatchOutcome, Refusal};
use producers::Producers;
pub use producers::{Producer, kafka_producer_id, kafka_producer_name};
use retention::clock::RetentionClock;
use retention::deadlines::Deadlines;
use subscriptions::Subscriptions;
pub use subscriptions::dead_letter_topics::{
    ROCKETMQ_DEAD_LETTER_PREFIX, default_dead_letter_topic,
};
pub use topics::{Partition, Topic, TopicId, Topics};
use v2::RetainedBytes;
use version::Version;

/// The state after some entry.
///
/// Its collections are persistent: a clone shares their memory, and costs next to nothing. So a task that
/// goes through all of the state takes a clone to another thread.
#[derive(Clone, Default)]
pub struct ShardState {
    pub topics: Topics,
    producers: Producers,
    pub positions: Positions,
    version: Version,
    /// All zero before version 3.
    limits: stored::Limits,
    pub retention: RetentionClock,
    pub schedule: Schedule,
    pub cleaning: stored::Cleaning,
    pub erasures: Erasures,
    pub deadlines: Deadlines,
    pub archive: Archive,
    /// Counted only while version 2 is active.
    retained_bytes: RetainedBytes,
    /// The last rebalance of each group that has members.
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

    /// By a name such as `orders#3`, or `orders` for partition 0.
    pub fn partition(&self, name: &str) -> Option<&Partition> {
        self.topics.partition_named(name)
    }
}
