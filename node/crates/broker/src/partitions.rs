//! Topics as the protocols see them that name a partition by its number, and many in one request.

use std::collections::BTreeMap;
use std::sync::Arc;

use raftlog_core::Offset;
use raftlog_proto::limits;
use raftlog_runtime::auth::{Access, Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_state::{Partition, Position, Positions, Topic, Topics};
use raftlog_store::read::seek;

use crate::{Broker, Consistency};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TopicPartition {
    pub topic: Arc<str>,
    pub number: u32,
}

/// The topics and positions at one moment, as one caller may see them.
pub struct MetadataView {
    pub(crate) shard: Arc<Shard>,
    pub(crate) access: Access,
    topics: Topics,
    positions: Positions,
}

impl Broker {
    /// It has all that was acknowledged before this call.
    pub async fn catalog(&self, caller: &Caller) -> Result<MetadataView, Error> {
        let access = self.authenticate(caller)?;
        Ok(MetadataView::new(self.shard_at(Consistency::Linearizable).await?, access))
    }

    /// The leader's timestamp of the batch that has this offset, unless the batch is gone.
    pub async fn append_time(
        &self,
        catalog: &MetadataView,
        partition: &TopicPartition,
        offset: Offset,
    ) -> Result<Option<i64>, Error> {
        let topic = catalog.partition(partition)?.id;
        self.search(&catalog.shard, move |store| seek::timestamp_at(store, topic, offset)).await
    }

    /// The first record whose own time is at least `time_ms`, with that time.
    pub async fn seek_event_time(
        &self,
        catalog: &MetadataView,
        partition: &TopicPartition,
        time_ms: i64,
    ) -> Result<Option<(Offset, i64)>, Error> {
        let topic = catalog.readable(partition)?.clone();
        let seek = move |store: &_| seek::first_by_event_time(store, &topic, time_ms);
        self.search(&catalog.shard, seek).await
    }
}

impl MetadataView {
    fn new(shard: Arc<Shard>, access: Access) -> Self {
        let state = shard.state();
        let (topics, positions) = (state.topics.clone(), state.positions.clone());
        drop(state);
        Self { shard, access, topics, positions }
    }

    /// Takes in what this node has applied since, and the caller's rights as they are now.
    pub(crate) fn refresh(&mut self, access: Access) {
        self.access = access;
        self.topics = self.shard.state().topics.clone();
    }

    pub fn cluster_size(&self) -> usize {
        self.shard.report().members.len()
    }

    /// By name.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        let firsts = self.topics.partitions_after("").filter(|partition| partition.number == 0);
        let topics = firsts.map(|partition| &partition.topic);
        topics.filter(|topic| self.access.allows(Right::See(&topic.name)))
    }

    pub fn topic(&self, name: &str) -> Result<&Arc<Topic>, Error> {
        Ok(&self.find(name, 0, Right::See(name))?.topic)
    }

    /// All the partitions of the topic that has this name, or of which it is one.
    pub fn partitions(&self, name: &str) -> Result<Vec<Partition>, Error> {
        limits::check_name("topic", name)?;
        self.access.require(Right::See(name))?;
        let topic = self
            .topics
            .partition_named(name)
            .ok_or_else(|| Error::TopicNotFound(name.to_owned()))?;
        let partitions = Vec::from_iter(self.topics.partitions_of(&topic.topic).cloned());
        self.access.require(Right::See(&partitions[0].name))?;
        Ok(partitions)
    }

    pub fn partition(
        &self,
        TopicPartition { topic, number }: &TopicPartition,
    ) -> Result<&Partition, Error> {
        self.find(topic, *number, Right::See(topic))
    }

    pub(crate) fn readable(
        &self,
        TopicPartition { topic, number }: &TopicPartition,
    ) -> Result<&Partition, Error> {
        self.find(topic, *number, Right::Read(topic))
    }

    fn find(&self, name: &str, number: u32, right: Right<'_>) -> Result<&Partition, Error> {
        limits::check_name("topic", name)?;
        self.access.require(right)?;
        self.topics.partition(name, number).ok_or_else(|| Error::TopicNotFound(name.to_owned()))
    }

    pub fn check_group(&self, group: &str) -> Result<(), Error> {
        limits::check_name("group", group)?;
        if self.access.allows(Right::Admin) {
            Ok(())
        } else {
            self.access.require(Right::Join(group))
        }
    }

    /// The groups that have a position which the caller may see.
    pub fn groups(&self) -> impl Iterator<Item = &str> {
        let names = self.positions.names_from("").map(|group| &**group);
        names.filter(|group| !self.partitions_of_group(group).is_empty())
    }

    pub fn position(
        &self,
        group: &str,
        partition: &TopicPartition,
    ) -> Result<Option<&Position>, Error> {
        if !self.access.shows_position(group, &partition.topic) {
            self.access.require(Right::Group(group))?;
            self.readable(partition)?;
        }
        let topic = self.topics.partition(&partition.topic, partition.number);
        Ok(topic.and_then(|topic| self.positions.get(group, topic.id)))
    }

    /// The numbers of the partitions in which the group has a position, by topic.
    pub fn partitions_of_group(&self, group: &str) -> BTreeMap<Arc<str>, Vec<u32>> {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for topic in self.positions.of_group(group).filter_map(|(id, _)| self.topics.get(id)) {
            let whole = &topic.topic;
            if self.access.shows_position(group, &whole.name) {
                found.entry(whole.name.clone()).or_default().push(topic.number);
            }
        }
        found
    }
}
