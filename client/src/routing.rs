//! Which partition each record of an atomic write goes to.
//!
//! The gRPC calls write to the partition that they name, so the client splits a batch by its keys.
//! A batch whose keys span partitions becomes several batches in one transaction.
//!
//! The client remembers each topic's count of partitions, and sends the count along as a condition. So
//! a write takes one call, and still never goes by an outdated count. For example, `0:8` says that batch 0 was
//! routed among 8 partitions. If the topic has 12 by now, the node refuses the write with `TOPIC_CHANGED`, and
//! the client looks the topic up and routes the write again.

use raftlog_proto::v1::AppendRequest;

use crate::layout::{Destination, TopicLayout, has_keys, split_by_partition};
use crate::{Ack, Client, Consistency, Error, Failure, Reason, partition_name};

/// Partition 0 has its topic's name. With this suffix, the name means that partition and not the topic.
const FIRST_PARTITION_SUFFIX: &str = "#0";
/// So many conditions fit into a request's headers.
const MAX_CONDITIONS: usize = 256;

/// A write's batches, each for one partition.
#[derive(Default)]
pub(crate) struct Routed {
    pub(crate) batches: Vec<AppendRequest>,
    /// For each of the caller's batches, the index in `batches` of the part with its first record.
    pub(crate) firsts: Vec<usize>,
    /// The items of [`raftlog_proto::PARTITION_COUNTS_KEY`].
    pub(crate) conditions: Vec<String>,
}

impl Client {
    /// How many partitions a topic has. That is 1 for one that does not exist yet, and for the name of
    /// a further partition.
    pub async fn partition_count(&self, topic: &str) -> Result<u32, Error> {
        Ok(self.layout(topic).await?.partitions)
    }

    /// What a writer needs to know of a topic.
    pub async fn layout(&self, topic: &str) -> Result<TopicLayout, Error> {
        Ok(self.look_up_exactly(topic).await?.layout)
    }

    /// Asks the cluster what a name stands for. `orders#0` is partition 0 of `orders`, unless a topic has
    /// that very name.
    async fn look_up(&self, name: &str) -> Result<Destination, Error> {
        let found = self.look_up_exactly(name).await?;
        if found.layout.topic_id.is_none()
            && let Some(topic) = name.strip_suffix(FIRST_PARTITION_SUFFIX)
            && let Destination { name, layout, is_whole_topic: true } =
                self.look_up_exactly(topic).await?
        {
            let layout = TopicLayout { partitions: 1, ..layout };
            return Ok(Destination { name, layout, is_whole_topic: false });
        }
        Ok(found)
    }

    /// Takes the name as the gRPC calls do.
    async fn look_up_exactly(&self, name: &str) -> Result<Destination, Error> {
        let details = match self.topic_details(name).await {
            Ok(details) => Some(details),
            Err(error) if error.reason() == Some(Reason::TopicNotFound) => None,
            Err(error) => return Err(error),
        };
        let topic = details.as_ref().filter(|details| details.name == name);
        let layout = TopicLayout {
            topic_id: details.as_ref().map(|details| details.id),
            partitions: topic.map_or(1, |topic| topic.partitions.len() as u32),
        };
        Ok(Destination { name: name.to_owned(), layout, is_whole_topic: topic.is_some() })
    }

    /// Looks a name up for a writer, whatever the consistency of its reads. A writer that waits only for
    /// the page cache must work with no quorum.
    pub(crate) async fn destination(&self, name: &str) -> Result<Destination, Error> {
        let consistency = match self.ack {
            Ack::PageCache => Consistency::Local,
            _ => Consistency::Linearizable,
        };
        self.clone().with_consistency(consistency).look_up(name).await
    }

    /// The name to send to the cluster. It differs from `name` only for a name such as `orders#0`.
    pub(crate) async fn name_for_calls(&self, name: &str) -> Result<String, Error> {
        if !name.ends_with(FIRST_PARTITION_SUFFIX) {
            return Ok(name.to_owned());
        }
        Ok(self.destination(name).await?.name)
    }

    pub(crate) async fn route(&self, batches: Vec<AppendRequest>) -> Result<Routed, Error> {
        let mut routed = Routed::default();
        for mut batch in batches {
            let first = routed.batches.len();
            routed.firsts.push(first);
            if !has_keys(&batch.records) && !batch.topic.ends_with(FIRST_PARTITION_SUFFIX) {
                routed.batches.push(batch);
                continue;
            }
            let has_room = routed.conditions.len() < MAX_CONDITIONS;
            let destination = match self.destinations.get(&batch.topic).filter(|_| has_room) {
                Some(known) => {
                    let condition = format!("{first}:{}", known.layout.partitions);
                    routed.conditions.extend(known.is_whole_topic.then_some(condition));
                    known
                }
                None => self.remember(&batch.topic).await?,
            };
            let records = std::mem::take(&mut batch.records);
            let parts = split_by_partition(records, destination.layout.partitions);
            if parts.len() > 1 && batch.expected_offset.is_some() {
                let problem = "is for one partition, and the records' keys belong to several";
                return Err(Failure::invalid("expected_offset", problem).into());
            }
            routed.batches.extend(parts.into_iter().map(|(partition, records)| AppendRequest {
                topic: partition_name(&destination.name, partition),
                records,
                ..batch.clone()
            }));
        }
        Ok(routed)
    }

    async fn remember(&self, name: &str) -> Result<Destination, Error> {
        let destination = self.destination(name).await?;
        if destination.layout.topic_id.is_some() {
            self.destinations.insert(name, destination.clone());
        }
        Ok(destination)
    }
}
