//! How far behind each group is.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use raftlog_core::{Offset, PartitionId};

use crate::ShardState;
use crate::topics::{Partition, TopicId};

/// Where a group is in a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupPosition {
    pub group: String,
    /// The partition's name.
    pub partition: String,
    pub partition_id: PartitionId,
    /// The next offset that the group will read.
    pub offset: u64,
    pub end_offset: u64,
    /// The retained records that the group has yet to read.
    pub lag: u64,
    /// The offsets that retention or a truncation took before the group had read them.
    pub missed: u64,
}

impl GroupPosition {
    fn new(group: &str, partition: &Partition, offset: Offset) -> Self {
        Self {
            group: group.to_owned(),
            partition: partition.name.to_string(),
            partition_id: partition.id,
            offset: offset.0,
            end_offset: partition.end.0,
            lag: partition.end.0.saturating_sub(partition.first.max(offset).0),
            missed: partition.first.0.saturating_sub(offset.0),
        }
    }
}

/// Of each topic that a listing has met so far, since many groups may read the same topic.
type PartitionsWithRecords<'a> = BTreeMap<TopicId, Vec<&'a Partition>>;

impl ShardState {
    /// By group, and then in the order of the partitions' creation.
    ///
    /// A group that has a position in a topic has all of the topic to read. So where a partition has
    /// records and the group has not committed yet, the group is shown at the first offset.
    pub fn positions_after(
        &self,
        only_group: Option<String>,
        last: Option<(String, PartitionId)>,
    ) -> impl Iterator<Item = GroupPosition> {
        let first_group = only_group.as_ref().or(last.as_ref().map(|(group, _)| group));
        let groups = self.positions.names_from(first_group.map_or("", String::as_str));
        let groups = groups
            .take_while(move |group| only_group.as_deref().is_none_or(|only| *only == ***group));
        let mut with_records = PartitionsWithRecords::new();
        groups.flat_map(move |group| {
            let last_shown = last.as_ref().filter(|(name, _)| **name == **group).map(|(_, id)| *id);
            let offsets = self.next_offsets_of(group, &mut with_records);
            let later =
                offsets.into_values().filter(move |(partition, _)| Some(partition.id) > last_shown);
            later.map(|(partition, offset)| GroupPosition::new(group, partition, offset))
        })
    }

    /// The next offset that a group will read, in each partition that it has to read.
    fn next_offsets_of<'a>(
        &'a self,
        group: &str,
        with_records: &mut PartitionsWithRecords<'a>,
    ) -> BTreeMap<PartitionId, (&'a Partition, Offset)> {
        let mut offsets = BTreeMap::new();
        for (id, position) in self.positions.of_group(group) {
            if let Some(partition) = self.topics.get(id) {
                offsets.insert(id, (partition, position.offset));
            }
        }
        let topics = BTreeSet::from_iter(offsets.values().map(|(partition, _)| partition.topic.id));
        for topic in topics {
            let partitions =
                with_records.entry(topic).or_insert_with(|| self.partitions_with_records(topic));
            for partition in partitions {
                offsets.entry(partition.id).or_insert((*partition, partition.first));
            }
        }
        offsets
    }

    fn partitions_with_records(&self, id: TopicId) -> Vec<&Partition> {
        let Some(topic) = self.topics.topic(id) else { return Vec::new() };
        let partitions = self.topics.partitions_of(topic);
        partitions.filter(|partition| partition.first < partition.end).collect()
    }

    /// How many groups have a position that retention or a truncation has passed.
    pub fn overtaken_groups(&self) -> u64 {
        let is_overtaken = |group: &&Arc<str>| {
            self.positions.of_group(group).any(|(id, position)| {
                self.topics.get(id).is_some_and(|partition| partition.first > position.offset)
            })
        };
        self.positions.names_from("").filter(is_overtaken).count() as u64
    }
}
