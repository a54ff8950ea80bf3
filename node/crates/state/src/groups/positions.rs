//! The table of groups: each group's positions, its owners, and when it was last in use.

use std::ops::{Bound, RangeInclusive};
use std::sync::Arc;

use imbl::OrdMap;
use raftlog_core::{LogIndex, Offset, PartitionId};

use crate::groups::owners::Owners;
use crate::groups::usage::Usage;
use crate::outcome::Refusal;
use crate::stored::{self, CommittedOffset};
use crate::topics::{Topic, Topics};

/// A group's name, and a partition.
type Key = (Arc<str>, PartitionId);

#[derive(Clone, Default)]
pub struct Positions {
    by_group: OrdMap<Key, Position>,
    /// For each group that has a position or an owner, the last entry with a commit or a rebalance.
    pub(super) last_used: OrdMap<Arc<str>, LogIndex>,
    pub owners: Owners,
    metadata_bytes: usize,
}

#[derive(Clone)]
pub struct Position {
    pub offset: Offset,
    /// Whatever the group wants kept with the offset.
    pub metadata: Option<Arc<str>>,
    /// A Kafka client made the last commit, under version 3. Only such a position may expire.
    pub(super) is_kafka: bool,
}

impl Position {
    pub(super) fn new(offset: u64, metadata: &str, is_kafka: bool) -> Self {
        let metadata = (!metadata.is_empty()).then(|| metadata.into());
        Self { offset: Offset(offset), metadata, is_kafka }
    }

    fn metadata_text(&self) -> &str {
        self.metadata.as_deref().unwrap_or_default()
    }

    fn metadata_bytes(&self) -> usize {
        self.metadata_text().len()
    }
}

fn keys_of(group: &Arc<str>) -> RangeInclusive<Key> {
    (group.clone(), PartitionId(0))..=(group.clone(), PartitionId(u32::MAX))
}

/// Looking up.
impl Positions {
    pub fn get(&self, group: &str, partition: PartitionId) -> Option<&Position> {
        self.by_group.get(&(group.into(), partition))
    }

    /// In the order of the partitions' creation.
    pub fn of_group(
        &self,
        group: &str,
    ) -> impl Iterator<Item = (PartitionId, &Position)> + use<'_> {
        let positions = self.by_group.range(keys_of(&group.into()));
        positions.map(|((_, partition), position)| (*partition, position))
    }

    pub(super) fn has_any_of(&self, group: &str) -> bool {
        self.of_group(group).next().is_some()
    }

    /// The groups' names from `first` on, in order.
    pub fn names_from(&self, first: &str) -> impl Iterator<Item = &Arc<str>> + use<'_> {
        let first = Arc::<str>::from(first);
        self.last_used.range((Bound::Included(first), Bound::Unbounded)).map(|(name, _)| name)
    }

    pub fn len(&self) -> usize {
        self.by_group.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_group.is_empty()
    }

    pub(super) fn usage(&self) -> Usage {
        Usage {
            positions: self.by_group.len() as u64,
            groups: self.last_used.len() as u64,
            owners: self.owners.len() as u64,
            metadata_bytes: self.metadata_bytes as u64,
        }
    }

    /// An expiry takes the positions that Kafka clients have committed, and the group if it has no others.
    pub(super) fn freed_by_expiry_of(&self, group: &str) -> Usage {
        let positions = self.of_group(group).map(|(_, position)| position);
        let (expiring, staying): (Vec<&Position>, Vec<_>) =
            positions.partition(|position| position.is_kafka);
        let ends_group = staying.is_empty();
        Usage {
            positions: expiring.len() as u64,
            groups: ends_group.into(),
            owners: if ends_group { self.owners.of_group(group).count() as u64 } else { 0 },
            metadata_bytes: expiring.iter().map(|position| position.metadata_bytes() as u64).sum(),
        }
    }
}

/// Changing.
impl Positions {
    /// Notes a use of the group, which is made if it is new. Returns the one allocation of its name.
    pub(super) fn open(&mut self, group: &str, entry: LogIndex) -> Arc<str> {
        let known = self.last_used.get_key_value(group).map(|(name, _)| name.clone());
        let name = known.unwrap_or_else(|| group.into());
        self.last_used.insert(name.clone(), entry);
        name
    }

    pub(super) fn note_use(&mut self, group: &str, entry: LogIndex) {
        if let Some(last_used) = self.last_used.get_mut(group) {
            *last_used = entry;
        }
    }

    /// `None` drops the position.
    pub(super) fn set(
        &mut self,
        group: Arc<str>,
        partition: PartitionId,
        position: Option<Position>,
    ) {
        let key = (group, partition);
        self.metadata_bytes += position.as_ref().map_or(0, Position::metadata_bytes);
        let before = match position {
            Some(position) => self.by_group.insert(key, position),
            None => self.by_group.remove(&key),
        };
        self.metadata_bytes -= before.as_ref().map_or(0, Position::metadata_bytes);
    }

    pub(super) fn drop_if_empty(&mut self, group: &str) {
        if self.owners.of_group(group).next().is_none() && !self.has_any_of(group) {
            self.last_used.remove(group);
        }
    }

    /// Drops some of a group's positions, and the group with the last of them.
    pub(super) fn drop_from(&mut self, group: &str, is_dropped: impl Fn(&Position) -> bool) {
        let name = Arc::<str>::from(group);
        let dropped = self.of_group(group).filter(|(_, position)| is_dropped(position));
        for partition in Vec::from_iter(dropped.map(|(partition, _)| partition)) {
            self.set(name.clone(), partition, None);
        }
        if !self.has_any_of(group) {
            self.last_used.remove(group);
            self.owners.forget_group(group);
        }
    }

    pub(crate) fn delete_group(&mut self, group: &str) -> Result<(), Refusal> {
        let exists = self.last_used.contains_key(group);
        self.drop_from(group, |_| true);
        if exists { Ok(()) } else { Err(Refusal::NoSuchGroup) }
    }

    pub(crate) fn forget_topic(&mut self, topic: &Topic) {
        for group in self.owners.forget_topic(topic.id) {
            self.drop_if_empty(&group);
        }
        let gone = self.by_group.keys().filter(|(_, partition)| topic.has_partition(*partition));
        let gone = Vec::from_iter(gone.cloned());
        for keys_of_group in gone.chunk_by(|(group, _), (next_group, _)| group == next_group) {
            let (group, _) = &keys_of_group[0];
            for (_, partition) in keys_of_group {
                self.set(group.clone(), *partition, None);
            }
            self.drop_if_empty(group);
        }
    }

    /// Before version 3 nothing stores when a group was last used, so the upgrade counts as a use of each.
    pub(crate) fn upgrade(&mut self, entry: LogIndex) {
        for group in Vec::from_iter(self.last_used.keys().cloned()) {
            self.note_use(&group, entry);
        }
    }
}

/// Storing. Before version 3 a checkpoint has only the positions, each with its partition's name.
impl Positions {
    pub(crate) fn to_stored(&self) -> Vec<stored::Group> {
        let stored = |(name, last_used): (&Arc<str>, &LogIndex)| stored::Group {
            name: name.to_string(),
            last_used: last_used.0,
            owners: self.owners.to_stored(name),
            kafka_positions: self.stored_positions(name, |position| position.is_kafka),
            other_positions: self.stored_positions(name, |position| !position.is_kafka),
        };
        self.last_used.iter().map(stored).collect()
    }

    fn stored_positions(
        &self,
        group: &str,
        is_wanted: fn(&Position) -> bool,
    ) -> Vec<stored::Position> {
        let wanted = self.of_group(group).filter(|(_, position)| is_wanted(position));
        let stored = wanted.map(|(partition, position)| stored::Position {
            partition_id: partition.0,
            offset: Some(position.offset.0),
            metadata: position.metadata_text().to_owned(),
        });
        stored.collect()
    }

    pub(crate) fn from_stored(groups: Vec<stored::Group>) -> Self {
        let mut table = Self::default();
        for group in groups {
            let name = table.open(&group.name, LogIndex(group.last_used));
            for ownership in &group.owners {
                table.owners.add(&name, ownership);
            }
            for (is_kafka, positions) in
                [(true, group.kafka_positions), (false, group.other_positions)]
            {
                for stored::Position { partition_id, offset, metadata } in positions {
                    let position = offset.map(|offset| Position::new(offset, &metadata, is_kafka));
                    table.set(name.clone(), PartitionId(partition_id), position);
                }
            }
        }
        table
    }

    pub(crate) fn to_stored_before_v3(&self, topics: &Topics) -> Vec<CommittedOffset> {
        let stored = |((group, partition), position): (&Key, &Position)| {
            Some(CommittedOffset {
                group: group.to_string(),
                partition: topics.get(*partition)?.name.to_string(),
                offset: position.offset.0,
                partition_id: None,
                metadata: position.metadata_text().to_owned(),
            })
        };
        self.by_group.iter().filter_map(stored).collect()
    }

    pub(crate) fn load_stored_before_v3(&mut self, stored: Vec<CommittedOffset>, topics: &Topics) {
        let last_used = LogIndex(0);
        let is_kafka = false;
        for CommittedOffset { group, partition, offset, metadata, .. } in stored {
            let Some(partition) = topics.partition_named(&partition) else { continue };
            let group = self.open(&group, last_used);
            self.set(group, partition.id, Some(Position::new(offset, &metadata, is_kafka)));
        }
    }
}
