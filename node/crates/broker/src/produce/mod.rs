//! Appending.
//!
//! A front end takes each batch through three steps: [`Appender::admit`] makes room for it,
//! [`Appender::validate`] checks it, and [`Appender::append`] commits it here or through the leader. Batches
//! that must stay in order go through a [`Submitter`] instead of the last step.
//!
//! Records whose producers count no sequence have ids instead (`dedup.rs`), and may be held until their
//! producer commits them (`held.rs`).

mod admission;
mod append;
mod dedup;
mod held;
mod partition_counts;
mod pipeline;
mod replicas;
#[cfg(test)]
mod tests;
mod validate;

use std::sync::Arc;

pub use admission::AdmittedRequest;
pub use append::Appended;
pub(crate) use append::check_delay;
pub use held::HeldMessage;
pub use partition_counts::PartitionCounts;
pub use pipeline::{Answers, Slot, Submitter};
use raftlog_cluster::Node;
use raftlog_cluster::router::{Router, ShardId, Target};
use raftlog_proto::limits;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_state::Partition;
pub use validate::ValidatedBatch;
pub(crate) use validate::{check_fields, check_records};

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

    /// The partition, if the caller may append to it. Unlike an append by name, this never creates a topic.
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

    /// How many partitions the topic has. One that an append would create has one.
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

    /// No made-up producer id with a later time of issue has been forgotten, as far as this node knows.
    pub fn producers_forgotten_until_ms(&self) -> Option<i64> {
        self.router.local(ShardId::Catalog)?.state().producers_forgotten_until_ms()
    }
}
