//! Looking topics and partitions up.
//!
//! Our own protocol names a partition by a name of its own. The others name it by its topic and its
//! number, and many in one request, so they take a [`MetadataView`] and look each up in that.

use std::collections::BTreeMap;
use std::sync::Arc;

use raftlog_cluster::router::{Router, ShardId};
use raftlog_core::{Offset, PartitionId};
use raftlog_proto::{Failure, limits};
use raftlog_runtime::auth::{Access, Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_state::{Partition, Position, Positions, Topic, Topics};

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

impl MetadataView {
    /// It has all that was acknowledged before this call.
    pub(crate) async fn latest(router: &Router, caller: &Caller) -> Result<Self, Error> {
        let access = router.node().authenticate(caller)?;
        Ok(Self::new(router.latest(ShardId::Catalog).await?, access))
    }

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
        visible_partitions(&self.topics, &self.access, name)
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

/// By their numbers, all the partitions of the topic that has this name, or of which it is one.
pub(crate) fn partitions_of(topics: &Topics, name: &str) -> Result<Vec<Partition>, Error> {
    let named =
        topics.partition_named(name).ok_or_else(|| Error::TopicNotFound(name.to_owned()))?;
    Ok(topics.partitions_of(&named.topic).cloned().collect())
}

/// The same, if the caller may see that topic.
pub(crate) fn visible_partitions(
    topics: &Topics,
    access: &Access,
    name: &str,
) -> Result<Vec<Partition>, Error> {
    let partitions = partitions_of(topics, name)?;
    access.require(Right::See(&partitions[0].topic.name))?;
    Ok(partitions)
}

/// The same, but the name must be the topic's.
pub(crate) fn partitions_of_topic(shard: &Shard, name: &str) -> Result<Vec<Partition>, Error> {
    let topics = shard.state().topics.clone();
    let partitions = partitions_of(&topics, name)?;
    check_names_the_topic("topic", name, &partitions[0].topic)?;
    Ok(partitions)
}

/// Refuses the name of a further partition where a topic's is needed.
pub(crate) fn check_names_the_topic(field: &str, name: &str, topic: &Topic) -> Result<(), Failure> {
    if *topic.name == *name {
        return Ok(());
    }
    Err(Failure::invalid(field, format!("{name:?} is a partition of {:?}: name that", topic.name)))
}

/// One partition, or all. An offset is of one, and must not be past its end.
pub(crate) fn select(
    partitions: &[Partition],
    partition: Option<u32>,
    offset: Option<Offset>,
) -> Result<Vec<Partition>, Error> {
    let (name, count) = (&partitions[0].name, partitions.len());
    let selected = match partition {
        Some(number) => partitions.get(number as usize..=number as usize).ok_or_else(|| {
            Failure::invalid(
                "partition",
                format!("must be below {count}, the count that topic {name:?} has"),
            )
        })?,
        None if offset.is_some() && count > 1 => {
            let problem = format!("is needed with an offset, since topic {name:?} has {count}");
            return Err(Failure::invalid("partition", problem).into());
        }
        None => partitions,
    };
    match offset.filter(|&offset| offset > selected[0].end) {
        Some(offset) => Err(Error::out_of_range(&selected[0], offset)),
        None => Ok(selected.to_vec()),
    }
}

/// Which topic of its name a reader wants to follow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TopicPin {
    /// The first that it meets.
    Any,
    /// The one that exists now. Otherwise the stream ends once there is one, so that the reader can
    /// learn its id.
    Present,
    Id(PartitionId),
}
