//! How far behind each group is.

use std::collections::{BTreeMap, BTreeSet};

use raftlog_core::{Offset, PartitionId};

use crate::ShardState;
use crate::topics::{Partition, TopicId};

/// Where a group is in a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupPosition {
    pub group: String,
    pub partition: String,
    pub partition_id: PartitionId,
    /// The next offset that the group will read.
    pub offset: u64,
    pub end_offset: u64,
    /// The retained records that it has yet to read.
    pub lag: u64,
    /// The offsets that retention or a truncation took before it had read them.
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

impl ShardState {
    /// By group, and then in the order of the partitions' creation.
    ///
    /// A group that has a position in a topic has all of the topic to read. So where a partition has
    /// records and the group has not committed yet, the group is shown at the first offset.
    pub fn positions_after(
        &self,
        last: Option<(String, PartitionId)>,
    ) -> impl Iterator<Item = GroupPosition> {
        let groups = self.positions.names_from(last.as_ref().map_or("", |(group, _)| group));
        let mut with_records = BTreeMap::<TopicId, Vec<&Partition>>::new();
        groups.flat_map(move |group| {
            let committed = self
                .positions
                .of_group(group)
                .filter_map(|(id, position)| Some((id, (self.topics.get(id)?, position.offset))));
            let mut rows = BTreeMap::from_iter(committed);
            for topic in BTreeSet::from_iter(rows.values().map(|(partition, _)| partition.topic.id))
            {
                let partitions = with_records
                    .entry(topic)
                    .or_insert_with(|| self.partitions_with_records(topic));
                for partition in partitions {
                    rows.entry(partition.id).or_insert((*partition, partition.first));
                }
            }
            let shown_before =
                last.as_ref().filter(|(name, _)| **name == **group).map(|(_, id)| *id);
            let later = rows.into_iter().filter(move |(id, _)| Some(*id) > shown_before);
            later.map(|(_, (partition, offset))| GroupPosition::new(group, partition, offset))
        })
    }

    fn partitions_with_records(&self, id: TopicId) -> Vec<&Partition> {
        let all =
            self.topics.topic(id).into_iter().flat_map(|topic| self.topics.partitions_of(topic));
        all.filter(|partition| partition.first < partition.end).collect()
    }

    /// How many groups have a position that retention or a truncation has passed.
    pub fn overtaken_groups(&self) -> u64 {
        let is_overtaken = |group: &&std::sync::Arc<str>| {
            self.positions.of_group(group).any(|(id, position)| {
                self.topics.get(id).is_some_and(|partition| partition.first > position.offset)
            })
        };
        self.positions.names_from("").filter(is_overtaken).count() as u64
    }
}
