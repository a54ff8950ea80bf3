//! Describing topics, their partitions and their producers.

use std::sync::Arc;

use raftlog_cluster::router::{Consistency, ShardId, Target};
use raftlog_proto::limits;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_state::entry::request::ProducerView;
use raftlog_state::{Partition, Producer};

use crate::listing::Listing;
use crate::metadata::{MetadataView, visible_partitions};
use crate::topics::TopicAdmin;

/// Few, because each producer may have appended to a thousand partitions.
const MAX_PRODUCERS_PER_PAGE: u32 = 100;

/// How far a producer has got in one partition. Both figures are zero for a new producer.
#[derive(Default)]
pub struct ProducerInfo {
    pub next_sequence: u64,
    pub values_crc32c: u32,
}

pub struct NamedProducer {
    pub id: Arc<str>,
    /// By the name of each partition that it has appended to.
    pub partitions: Vec<(Arc<str>, ProducerInfo)>,
}

impl From<&Producer> for ProducerInfo {
    fn from(producer: &Producer) -> Self {
        Self { next_sequence: producer.next_sequence(), values_crc32c: producer.values_crc32c }
    }
}

impl TopicAdmin {
    /// A view that has all that was acknowledged before this call.
    pub async fn metadata(&self, caller: &Caller) -> Result<MetadataView, Error> {
        MetadataView::latest(&self.router, caller).await
    }

    /// All the partitions of a topic. `name` is that of the topic, or of any of its partitions.
    pub async fn partitions(
        &self,
        caller: &Caller,
        name: &str,
        consistency: Consistency,
    ) -> Result<Vec<Partition>, Error> {
        let access = self.node.authenticate(caller)?;
        access.require(Right::See(name))?;
        limits::check_name("topic", name)?;
        let shard = self.router.for_read(ShardId::Catalog, consistency).await?;
        let topics = shard.state().topics.clone();
        visible_partitions(&topics, &access, name)
    }

    pub async fn describe_partition(
        &self,
        caller: &Caller,
        name: &str,
        consistency: Consistency,
    ) -> Result<Partition, Error> {
        self.node.require(caller, Right::See(name))?;
        limits::check_name("topic", name)?;
        self.router.for_read(Target::Partition(name), consistency).await?.partition(name)
    }

    /// The partitions of all topics that the caller may see, by name. A page's token is its last
    /// name.
    pub async fn list_partitions(
        &self,
        caller: &Caller,
        page_token: &str,
        page_size: u32,
    ) -> Result<Listing<Partition>, Error> {
        let access = self.node.authenticate(caller)?;
        let shard = self.router.latest(ShardId::Catalog).await?;
        let last_name = page_token.to_owned();
        let list = move || {
            let state = shard.state().clone();
            let later = state.topics.partitions_after(&last_name);
            let shown = later.filter(|partition| access.allows(Right::See(&partition.name)));
            Listing::take(shown.cloned(), page_size, |partition| partition.name.to_string())
        };
        Ok(self.node.budgets().work.spawn_listing(list).await)
    }

    /// The topic's producers whose chosen ids begin with `prefix`. A page's token is its last id.
    pub async fn list_producers(
        &self,
        caller: &Caller,
        topic: &str,
        prefix: String,
        page_token: String,
        page_size: u32,
    ) -> Result<Listing<NamedProducer>, Error> {
        let access = self.node.authenticate(caller)?;
        access.require(Right::Append(topic))?;
        limits::check_name("topic", topic)?;
        let state = self.router.latest(Target::Partition(topic)).await?.state().clone();
        let partition =
            state.partition(topic).ok_or_else(|| Error::TopicNotFound(topic.to_owned()))?;
        let topic = partition.topic.clone();
        let page_size = match page_size {
            1..MAX_PRODUCERS_PER_PAGE => page_size,
            _ => MAX_PRODUCERS_PER_PAGE,
        };
        let list = move || {
            let names = state.topics.partitions_of(&topic).map(|partition| &partition.name);
            let names = Vec::from_iter(names.filter(|name| access.allows(Right::Append(name))));
            let describe = |id: Arc<str>| {
                let progress =
                    |&name: &&Arc<str>| Some((name.clone(), state.producer(name, &id)?.into()));
                NamedProducer { partitions: names.iter().filter_map(progress).collect(), id }
            };
            let ids = state.producer_ids_from(&topic, prefix.as_str().max(&page_token));
            let ids = ids.filter(|id| **id != page_token).take_while(|id| id.starts_with(&prefix));
            Listing::take(ids.map(describe), page_size, |producer| producer.id.to_string())
        };
        Ok(self.node.budgets().work.spawn_listing(list).await)
    }

    pub async fn describe_producer(
        &self,
        caller: &Caller,
        partition: &str,
        id: &str,
    ) -> Result<ProducerInfo, Error> {
        self.node.require(caller, Right::See(partition))?;
        limits::check_name("topic", partition)?;
        limits::check_name("producer_id", id)?;
        let shard = self.router.latest(Target::Partition(partition)).await?;
        let state = shard.state();
        if let Some(producer) = state.producer(partition, id) {
            return Ok(producer.into());
        }
        let producer = ProducerView { id, ..ProducerView::default() };
        match state.refusal_of_forgotten(partition, producer) {
            Some(refusal) => Err(Error::Refused { refusal, topic: partition.to_owned() }),
            None => Ok(ProducerInfo::default()),
        }
    }
}
