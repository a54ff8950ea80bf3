//! Appending.
//!
//! A front end takes each batch through three steps:
//!
//! 1. [`Appender::admit`] reserves memory before the request is read. When the node is full, a
//!    request waits in its socket, and not in the node's memory.
//! 2. [`Appender::validate_pinned`] checks the request and the caller's rights. Only validation
//!    makes a [`ValidatedBatch`], so nothing unchecked can reach the log.
//! 3. [`Appender::append`] commits the batch, here or through the leader. Batches that must stay in
//!    order go through a [`Submitter`] instead.
//!
//! The payload is copied once, into the buffer of the first step. That buffer becomes the entry's
//! body, unless the topic packs its batches (`packing.rs`) or the batch is small and shares its entry.
//!
//! A retry must not append twice. Most producers count a sequence, by which the state knows a
//! retry. The others give each record an id (`dedup.rs`), and may have it held until they commit it
//! (`held.rs`).

mod admission;
mod append;
mod batch;
mod dedup;
mod held;
mod packing;
mod partition_counts;
mod pipeline;
mod replicas;
#[cfg(test)]
mod tests;
mod v2;
mod validate;

use std::sync::Arc;

pub use admission::AdmittedRequest;
pub use append::Appended;
pub(crate) use append::check_delay;
pub use batch::ValidatedBatch;
pub use held::HeldMessage;
pub(crate) use packing::{Summarised, pack};
pub use partition_counts::PartitionCounts;
pub use pipeline::{Answers, Slot, Submitter};
use raftlog_cluster::Node;
use raftlog_cluster::router::{Router, ShardId, Target};
use raftlog_proto::limits;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_state::Partition;
pub use validate::KafkaPayload;
pub(crate) use validate::check_fields;

use crate::metadata::TopicPartition;

#[derive(Clone)]
pub struct Appender {
    node: Arc<Node>,
    router: Router,
}

impl Appender {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self { router: Router::new(node.clone()), node }
    }

    /// The partition, if the caller may append to it. Unlike an append by name, this never creates
    /// a topic.
    pub async fn appendable(
        &self,
        caller: &Caller,
        partition: &TopicPartition,
    ) -> Result<Partition, Error> {
        let TopicPartition { topic, number } = partition;
        limits::check_name("topic", topic)?;
        self.node.require(caller, Right::Append(topic))?;
        let found = self.router.look_up(Target::Partition(topic), |state| {
            state.topics.partition(topic, *number).cloned()
        });
        found.await?.ok_or_else(|| Error::TopicNotFound(topic.to_string()))
    }

    /// How many partitions the topic has. A topic that does not exist counts as one, since an
    /// append would create it so.
    pub async fn partition_count(&self, caller: &Caller, topic: &str) -> Result<u32, Error> {
        self.node.require(caller, Right::Append(topic))?;
        limits::check_name("topic", topic)?;
        let count = self.router.look_up(Target::Partition(topic), |state| {
            Some(state.topic(topic)?.settings.partitions)
        });
        Ok(count.await?.unwrap_or(1))
    }

    /// Whether this node's copy of the state has the producer in the partition.
    pub fn knows_producer(&self, partition: &TopicPartition, producer: &str) -> bool {
        let Some(shard) = self.router.local(Target::Partition(&partition.topic)) else {
            return false;
        };
        let state = shard.state();
        let partition = state.topics.partition(&partition.topic, partition.number);
        partition.is_some_and(|partition| state.producer(&partition.name, producer).is_some())
    }

    /// As far as this node knows, no made-up producer id that was issued after this time has been
    /// forgotten.
    pub fn producers_forgotten_until_ms(&self) -> Option<i64> {
        self.router.local(ShardId::Catalog)?.state().producers_forgotten_until_ms()
    }
}
