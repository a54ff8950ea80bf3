//! Describing topics and producers.

use std::sync::Arc;

use raftlog_proto::{Failure, limits};
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_state::entry::batch::ProducerView;
use raftlog_state::{Partition, Producer};

use crate::{Broker, Consistency};

const DEFAULT_PAGE_SIZE: usize = 1000;
const MAX_PAGE_SIZE: usize = 10_000;
/// Each may have a thousand partitions.
const MAX_PRODUCERS_PER_PAGE: u32 = 100;

/// One page of any listing.
pub struct Listing<T> {
    pub items: Vec<T>,
    /// Asks for the next page. Empty after the last.
    pub next_page_token: String,
}

/// A `page_size` of zero asks for the default.
pub(crate) fn items_per_page(page_size: u32) -> usize {
    if page_size == 0 { DEFAULT_PAGE_SIZE } else { MAX_PAGE_SIZE.min(page_size as usize) }
}

pub(crate) fn bad_page_token() -> Error {
    Failure::invalid("page_token", "is not one that this call has returned").into()
}

impl<T> Listing<T> {
    pub(crate) fn take(
        mut items: impl Iterator<Item = T>,
        page_size: u32,
        token_of: impl Fn(&T) -> String,
    ) -> Self {
        let page: Vec<T> = items.by_ref().take(items_per_page(page_size)).collect();
        let has_more = items.next().is_some();
        let next_page_token = page.last().filter(|_| has_more).map(token_of).unwrap_or_default();
        Self { items: page, next_page_token }
    }
}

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

impl Broker {
    pub async fn describe_topic(
        &self,
        caller: &Caller,
        name: &str,
        consistency: Consistency,
    ) -> Result<Partition, Error> {
        self.require(caller, Right::See(name))?;
        limits::check_name("topic", name)?;
        self.shard_at(consistency).await?.partition(name)
    }

    /// The topics that the caller may see, by name. A page's token is the last name on it.
    pub async fn list_topics(
        &self,
        caller: &Caller,
        page_token: &str,
        page_size: u32,
    ) -> Result<Listing<Partition>, Error> {
        let access = self.authenticate(caller)?;
        let (shard, page_token) = (self.read_barrier().await?, page_token.to_owned());
        let list = move || {
            let state = shard.state().clone();
            let later = state
                .topics
                .partitions_after(&page_token)
                .filter(|topic| access.allows(Right::See(&topic.name)));
            Listing::take(later.cloned(), page_size, |topic| topic.name.to_string())
        };
        Ok(self.spawn_listing(list).await)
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
        let access = self.authenticate(caller)?;
        access.require(Right::Append(topic))?;
        limits::check_name("topic", topic)?;
        let state = self.read_barrier().await?.state().clone();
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
        Ok(self.spawn_listing(list).await)
    }

    pub async fn describe_producer(
        &self,
        caller: &Caller,
        topic: &str,
        id: &str,
    ) -> Result<ProducerInfo, Error> {
        self.require(caller, Right::See(topic))?;
        limits::check_name("topic", topic)?;
        limits::check_name("producer_id", id)?;
        let shard = self.read_barrier().await?;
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
