//! Looking topics and partitions up.
//!
//! There are two ways to name a partition. Our own protocol gives each a name: partition 3 of
//! `orders` is `orders#3`, and partition 0 is just `orders`. The other protocols use a
//! [`TopicPartition`], and name many in one request. So their ports take one [`MetadataView`], and
//! look each partition up in that view. The whole request then sees one moment, and pays for one
//! linearizable read.
//!
//! A look-up checks the caller's right to a name first, so a caller without that right cannot learn
//! whether the topic exists.

use std::collections::BTreeMap;
use std::slice;
use std::sync::Arc;

use raftlog_cluster::router::{Router, ShardId};
use raftlog_core::{Offset, PartitionId};
use raftlog_proto::{Failure, limits};
use raftlog_runtime::auth::{Access, Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_state::{Partition, Position, Positions, Topic, Topics};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicPartition {
    pub topic: Arc<str>,
    pub number: u32,
}

/// A topic can be deleted, and another made under its name. A pin says which of them a client
/// means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TopicPin {
    /// The first topic of that name that the client meets.
    Any,
    /// The topic that exists now. If there is none, a reader's stream ends once there is one, so
    /// that the reader can learn its id.
    Present,
    Id(PartitionId),
}

/// The topics and positions at one moment, as one caller may see them.
pub struct MetadataView {
    pub(crate) shard: Arc<Shard>,
    pub(crate) access: Access,
    topics: Topics,
    positions: Positions,
}

impl MetadataView {
    /// The view has all that was acknowledged before this call.
    pub(crate) async fn latest(router: &Router, caller: &Caller) -> Result<Self, Error> {
        let access = router.node().authenticate(caller)?;
        Ok(Self::new(router.latest(ShardId::Catalog).await?, access))
    }

    pub(crate) fn new(shard: Arc<Shard>, access: Access) -> Self {
        let state = shard.state();
        let topics = state.topics.clone();
        let positions = state.positions.clone();
        drop(state);
        Self { shard, access, topics, positions }
    }

    /// Takes in the topics as this node now has them, and the caller's rights as they are now.
    pub(crate) fn refresh(&mut self, access: Access) {
        self.access = access;
        self.topics = self.shard.state().topics.clone();
    }

    pub fn cluster_size(&self) -> usize {
        self.shard.report().members.len()
    }

    /// The topics that the caller may see, sorted by name.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        let firsts = self.topics.partitions_after("").filter(|partition| partition.number == 0);
        let topics = firsts.map(|partition| &partition.topic);
        topics.filter(|topic| self.access.allows(Right::See(&topic.name)))
    }

    pub fn topic(&self, name: &str) -> Result<&Arc<Topic>, Error> {
        let first_partition = 0;
        Ok(&self.find(name, first_partition, Right::See(name))?.topic)
    }

    /// All the partitions of a topic. `name` is that of the topic, or of any of its partitions.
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

    /// The partition, if the caller may read its records.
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

    /// Fails unless the caller may know of the group.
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
        let found = self.topics.partition(&partition.topic, partition.number);
        Ok(found.and_then(|partition| self.positions.get(group, partition.id)))
    }

    /// The numbers of the partitions in which the group has a position, by topic.
    pub fn partitions_of_group(&self, group: &str) -> BTreeMap<Arc<str>, Vec<u32>> {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for partition in self.positions.of_group(group).filter_map(|(id, _)| self.topics.get(id)) {
            let topic = &partition.topic;
            if self.access.shows_position(group, &topic.name) {
                found.entry(topic.name.clone()).or_default().push(partition.number);
            }
        }
        found
    }
}

/// All the partitions of a topic, by their numbers. `name` is that of the topic, or of any of its
/// partitions.
pub(crate) fn partitions_of(topics: &Topics, name: &str) -> Result<Vec<Partition>, Error> {
    let named =
        topics.partition_named(name).ok_or_else(|| Error::TopicNotFound(name.to_owned()))?;
    Ok(topics.partitions_of(&named.topic).cloned().collect())
}

/// Like [`partitions_of`], if the caller may see the topic.
pub(crate) fn visible_partitions(
    topics: &Topics,
    access: &Access,
    name: &str,
) -> Result<Vec<Partition>, Error> {
    let partitions = partitions_of(topics, name)?;
    access.require(Right::See(&partitions[0].topic.name))?;
    Ok(partitions)
}

/// Like [`partitions_of`], but `name` must be the topic's own.
pub(crate) fn partitions_of_topic(shard: &Shard, name: &str) -> Result<Vec<Partition>, Error> {
    let topics = shard.state().topics.clone();
    let partitions = partitions_of(&topics, name)?;
    check_names_the_topic("topic", name, &partitions[0].topic)?;
    Ok(partitions)
}

/// Like [`select_partitions`] of [`partitions_of_topic`], but one partition costs the same in a topic of any size.
pub(crate) fn select_of_topic(
    shard: &Shard,
    name: &str,
    number: Option<u32>,
    offset: Option<Offset>,
) -> Result<Vec<Partition>, Error> {
    let named = number.and_then(|number| shard.state().topics.partition(name, number).cloned());
    match named {
        Some(partition) => select_partitions(&[partition], None, offset),
        None => select_partitions(&partitions_of_topic(shard, name)?, number, offset),
    }
}

/// Refuses the name of a further partition where a topic's is needed.
pub(crate) fn check_names_the_topic(field: &str, name: &str, topic: &Topic) -> Result<(), Failure> {
    if *topic.name == *name {
        return Ok(());
    }
    Err(Failure::invalid(field, format!("{name:?} is a partition of {:?}: name that", topic.name)))
}

/// Picks the partition with this `number` from all of a topic's, or all of them without a number.
///
/// An `offset` makes sense in only one partition, and must not be past that partition's end.
pub(crate) fn select_partitions(
    partitions: &[Partition],
    number: Option<u32>,
    offset: Option<Offset>,
) -> Result<Vec<Partition>, Error> {
    let name = &partitions[0].name;
    let count = partitions.len();
    let selected = match number {
        Some(number) if (number as usize) < count => slice::from_ref(&partitions[number as usize]),
        Some(_) => {
            let problem = format!("must be below {count}, the count that topic {name:?} has");
            return Err(Failure::invalid("partition", problem).into());
        }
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
