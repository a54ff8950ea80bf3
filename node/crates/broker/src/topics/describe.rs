//! Describing topics and producers.

use std::sync::Arc;

use raftlog_cluster::router::{Consistency, ShardId, Target};
use raftlog_proto::limits;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_state::entry::batch::ProducerView;
use raftlog_state::{Partition, Producer};

use crate::listing::Listing;
use crate::topics::TopicAdmin;

/// Each may have a thousand partitions.
const MAX_PRODUCERS_PER_PAGE: u32 = 100;

/// Both are zero for a new producer.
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

    /// The topics that the caller may see, by name. A page's token is the last name on it.
    pub async fn list_partitions(
        &self,
        caller: &Caller,
        page_token: &str,
        page_size: u32,
    ) -> Result<Listing<Partition>, Error> {
        let access = self.node.authenticate(caller)?;
        let (shard, page_token) =
            (self.router.latest(ShardId::Catalog).await?, page_token.to_owned());
        let list = move || {
            let state = shard.state().clone();
            let later = state
                .topics
                .partitions_after(&page_token)
                .filter(|topic| access.allows(Right::See(&topic.name)));
            Listing::take(later.cloned(), page_size, |topic| topic.name.to_string())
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
        let topic = state
            .partition(topic)
            .cloned()
            .ok_or_else(|| Error::TopicNotFound(topic.to_owned()))?;
        let page_size = match page_size {
            1..MAX_PRODUCERS_PER_PAGE => page_size,
            _ => MAX_PRODUCERS_PER_PAGE,
        };
        let list = move || {
            let names = state.topics.partitions_of(&topic.topic).map(|partition| &partition.name);
            let names = Vec::from_iter(names.filter(|name| access.allows(Right::Append(name))));
            let describe = |id: Arc<str>| {
                let progress =
                    |&name: &&Arc<str>| Some((name.clone(), state.producer(name, &id)?.into()));
                NamedProducer { partitions: names.iter().filter_map(progress).collect(), id }
            };
            let ids = state.producer_ids_from(&topic.topic, prefix.as_str().max(&page_token));
            let ids = ids.filter(|id| **id != page_token).take_while(|id| id.starts_with(&prefix));
            Listing::take(ids.map(describe), page_size, |producer| producer.id.to_string())
        };
        Ok(self.node.budgets().work.spawn_listing(list).await)
    }

    pub async fn describe_producer(
        &self,
        caller: &Caller,
        topic: &str,
        id: &str,
    ) -> Result<ProducerInfo, Error> {
        self.node.require(caller, Right::See(topic))?;
        limits::check_name("topic", topic)?;
        limits::check_name("producer_id", id)?;
        let shard = self.router.latest(Target::Partition(topic)).await?;
        let state = shard.state();
        if let Some(producer) = state.producer(topic, id) {
            return Ok(producer.into());
        }
        match state.refusal_of_forgotten(topic, ProducerView { id, ..ProducerView::default() }) {
            Some(refusal) => Err(Error::Refused { refusal, topic: topic.to_owned() }),
            None => Ok(ProducerInfo::default()),
        }
    }
}
