//! Consumer groups: their positions, their owners, and when they were last in use.
//!
//! A position that vanishes makes its group skip or repeat records. So the table drops one only when it
//! is short of room, only if a Kafka client committed it, and only once its group has long been idle.
//! Until the leader has found such groups, new Kafka groups are refused and all others go on.

use std::collections::BTreeMap;
use std::ops::{Bound, RangeInclusive};
use std::sync::Arc;

use imbl::OrdMap;
use raftlog_core::{LogIndex, Offset, PartitionId};

use crate::ShardState;
use crate::groups::owners::Owners;
use crate::outcome::{Applied, Refusal};
use crate::size::Size;
use crate::stored::{self, CommittedOffset, GroupExpiry, Limits, Ownership};
use crate::topics::Topic;
use crate::version::Version;

/// By how many percent the table may pass its limits: for a new Kafka group, and for any other.
const NEWCOMER_SLACK: u64 = 5;
const RESERVE_SLACK: u64 = 20;

/// The limits before version 3, which nothing may pass.
const POSITIONS_BEFORE_V3: Size = Size::new("positions", 100_000, 40);
const METADATA_BYTES_BEFORE_V3: usize = 16 << 20;

type Key = (Arc<str>, PartitionId);

#[derive(Clone, Default)]
pub struct Positions {
    by_group: OrdMap<Key, Position>,
    /// Each has a position or an owner.
    groups: OrdMap<Arc<str>, Group>,
    pub owners: Owners,
    metadata_bytes: usize,
}

#[derive(Clone)]
pub struct Position {
    pub offset: Offset,
    /// Whatever the group wants kept with it.
    pub metadata: Option<Arc<str>>,
    /// A Kafka client made its last commit, under version 3.
    is_kafka: bool,
}

#[derive(Clone)]
struct Group {
    /// The last entry with a commit or a rebalance.
    last_used: LogIndex,
}

impl Position {
    fn new(offset: u64, metadata: &str, is_kafka: bool) -> Self {
        let metadata = (!metadata.is_empty()).then(|| metadata.into());
        Self { offset: Offset(offset), metadata, is_kafka }
    }

    fn metadata_bytes(&self) -> usize {
        self.metadata.as_deref().map_or(0, str::len)
    }
}

/// What a table holds, or what a group's expiry would free.
#[derive(Clone, Copy, Default)]
struct Usage {
    positions: u64,
    groups: u64,
    owners: u64,
    metadata_bytes: u64,
}

impl Usage {
    /// The refusal for a figure that `matters`, and is beyond its limit by more than `slack` percent.
    fn excess(
        self,
        limits: &Limits,
        slack: u64,
        matters: impl Fn(fn(Self) -> u64) -> bool,
    ) -> Option<Refusal> {
        let is_beyond = |figure: fn(Self) -> u64, limit: u64| {
            figure(self) > limit + limit * slack / 100 && matters(figure)
        };
        if is_beyond(|usage| usage.positions, limits.positions)
            || is_beyond(|usage| usage.groups, limits.positions)
            // Each position may have one, and each group one more.
            || is_beyond(|usage| usage.owners, 2 * limits.positions)
        {
            return Some(Refusal::TooManyPositions { limit: limits.positions as usize });
        }
        is_beyond(|usage| usage.metadata_bytes, limits.metadata_bytes)
            .then_some(Refusal::TooMuchMetadata { limit: limits.metadata_bytes as usize })
    }

    fn is_short(self, limits: &Limits) -> bool {
        self.excess(limits, 0, |_| true).is_some()
    }
}

fn keys_of(group: &Arc<str>) -> RangeInclusive<Key> {
    (group.clone(), PartitionId(0))..=(group.clone(), PartitionId(u32::MAX))
}

impl Positions {
    pub fn get(&self, group: &str, topic: PartitionId) -> Option<&Position> {
        self.by_group.get(&(group.into(), topic))
    }

    /// In the order of the topics' creation.
    pub fn of_group(
        &self,
        group: &str,
    ) -> impl Iterator<Item = (PartitionId, &Position)> + use<'_> {
        self.by_group.range(keys_of(&group.into())).map(|((_, topic), position)| (*topic, position))
    }

    fn group(&self, name: &str) -> Option<&Group> {
        self.groups.get(name)
    }

    /// The groups' names from `first` on, in order.
    pub fn names_from(&self, first: &str) -> impl Iterator<Item = &Arc<str>> + use<'_> {
        let first = Arc::<str>::from(first);
        self.groups.range((Bound::Included(first), Bound::Unbounded)).map(|(name, _)| name)
    }

    pub fn len(&self) -> usize {
        self.by_group.len()
    }

    fn usage(&self) -> Usage {
        Usage {
            positions: self.by_group.len() as u64,
            groups: self.groups.len() as u64,
            owners: self.owners.len() as u64,
            metadata_bytes: self.metadata_bytes as u64,
        }
    }

    /// Makes the group if it is new. Returns the one allocation of its name.
    fn open(&mut self, name: &str, entry: LogIndex) -> Arc<str> {
        let name =
            self.groups.get_key_value(name).map_or_else(|| name.into(), |(it, _)| it.clone());
        let new = Group { last_used: entry };
        self.groups.entry(name.clone()).or_insert(new).last_used = entry;
        name
    }

    fn drop_if_empty(&mut self, name: &str) {
        if self.owners.of_group(name).next().is_none() && self.of_group(name).next().is_none() {
            self.groups.remove(name);
        }
    }

    fn set(&mut self, key: Key, position: Option<Position>) {
        self.metadata_bytes += position.as_ref().map_or(0, Position::metadata_bytes);
        let before = match position {
            Some(position) => self.by_group.insert(key, position),
            None => self.by_group.remove(&key),
        };
        self.metadata_bytes -= before.as_ref().map_or(0, Position::metadata_bytes);
    }

    /// Drops some of a group's positions, and the group with the last of them.
    fn drop_from(&mut self, group: &str, is_dropped: impl Fn(&Position) -> bool) {
        let name = Arc::<str>::from(group);
        let dropped = self.of_group(group).filter(|(_, position)| is_dropped(position));
        for topic in Vec::from_iter(dropped.map(|(topic, _)| topic)) {
            self.set((name.clone(), topic), None);
        }
        if self.of_group(group).next().is_none() {
            self.groups.remove(group);
            self.owners.forget_group(group);
        }
    }

    /// Returns whether there was such a group.
    pub(crate) fn delete_group(&mut self, name: &str) -> bool {
        let exists = self.groups.contains_key(name);
        self.drop_from(name, |_| true);
        exists
    }

    pub(crate) fn forget_topic(&mut self, topic: &Topic) {
        for group in self.owners.forget_topic(topic.id) {
            self.drop_if_empty(&group);
        }
        let gone = self.by_group.keys().filter(|(_, partition)| topic.has_partition(*partition));
        for keys in Vec::from_iter(gone.cloned()).chunk_by(|a, b| a.0 == b.0) {
            keys.iter().for_each(|key| self.set(key.clone(), None));
            self.drop_if_empty(&keys[0].0);
        }
    }

    pub(crate) fn note_use(&mut self, group: &str, entry: LogIndex) {
        if let Some(group) = self.groups.get_mut(group) {
            group.last_used = entry;
        }
    }

    /// Before version 3 nothing stores when a group was last used.
    pub(crate) fn upgrade(&mut self, entry: LogIndex) {
        for name in Vec::from_iter(self.groups.keys().cloned()) {
            self.note_use(&name, entry);
        }
    }

    pub(crate) fn to_stored(&self) -> Vec<stored::Group> {
        let group = |(name, group): (&Arc<str>, &Group)| {
            let positions = |is_kafka| {
                let wanted = self.of_group(name).filter(|(_, it)| it.is_kafka == is_kafka);
                let stored = wanted.map(|(topic, position)| stored::Position {
                    partition_id: topic.0,
                    offset: Some(position.offset.0),
                    metadata: position.metadata.as_deref().unwrap_or_default().to_owned(),
                });
                stored.collect()
            };
            stored::Group {
                name: name.to_string(),
                last_used: group.last_used.0,
                owners: self.owners.to_stored(name),
                kafka_positions: positions(true),
                other_positions: positions(false),
            }
        };
        self.groups.iter().map(group).collect()
    }

    pub(crate) fn from_stored(groups: Vec<stored::Group>) -> Self {
        let mut table = Self::default();
        for group in groups {
            let name = table.open(&group.name, LogIndex(group.last_used));
            group.owners.iter().for_each(|ownership| table.owners.add(&name, ownership));
            for (is_kafka, positions) in
                [(true, group.kafka_positions), (false, group.other_positions)]
            {
                for stored::Position { partition_id: topic_id, offset, metadata } in positions {
                    let position = offset.map(|offset| Position::new(offset, &metadata, is_kafka));
                    table.set((name.clone(), PartitionId(topic_id)), position);
                }
            }
        }
        table
    }
}

/// Applying entries.
impl ShardState {
    pub(crate) fn commit(&mut self, entry: LogIndex, commit: &CommittedOffset) -> Applied {
        let CommittedOffset { group, partition: topic, offset, partition_id: topic_id, .. } =
            commit;
        let topic =
            self.partition(topic).filter(|topic| topic_id.is_none_or(|id| id == topic.id.0));
        let Some(topic) = topic else { return Applied::Refused(Refusal::NoSuchTopic) };
        if Offset(*offset) > topic.end {
            let offset = Offset(*offset);
            return Applied::Refused(Refusal::PastTheEnd {
                offset,
                first: topic.first,
                end: topic.end,
            });
        }
        let mut changed = self.positions.clone();
        let key = (changed.open(group, entry), topic.id);
        let is_kafka = false;
        changed.set(key, Some(Position::new(*offset, "", is_kafka)));
        self.replace_positions(changed, RESERVE_SLACK)
    }

    /// A Kafka client's commit: all or none.
    pub(crate) fn commit_many(&mut self, entry: LogIndex, commit: &stored::Positions) -> Applied {
        let is_newcomer = self.positions.of_group(&commit.group).next().is_none();
        let is_kafka = self.version >= Version::THIRD;
        let mut changed = self.positions.clone();
        let group = changed.open(&commit.group, entry);
        for stored::Position { partition_id: topic_id, offset, metadata } in &commit.positions {
            if self.topics.get(PartitionId(*topic_id)).is_some() {
                let position = offset.map(|offset| Position::new(offset, metadata, is_kafka));
                changed.set((group.clone(), PartitionId(*topic_id)), position);
            }
        }
        changed.drop_if_empty(&group);
        self.replace_positions(changed, if is_newcomer { NEWCOMER_SLACK } else { RESERVE_SLACK })
    }

    pub(crate) fn give_group_an_owner(
        &mut self,
        entry: LogIndex,
        ownership: &Ownership,
    ) -> Applied {
        let mut ownership = ownership.clone();
        ownership.topic_ids.retain(|&id| self.topics.get(PartitionId(id)).is_some());
        let mut changed = self.positions.clone();
        let group = changed.open(&ownership.name, entry);
        changed.owners.add(&group, &ownership);
        changed.drop_if_empty(&group);
        self.replace_positions(changed, RESERVE_SLACK)
    }

    /// A change is refused by what the table held before it, so that no commit is too large to ever fit.
    fn replace_positions(&mut self, changed: Positions, slack: u64) -> Applied {
        let before = self.positions.usage();
        let after = changed.usage();
        let refusal = match self.version >= Version::THIRD {
            true => before.excess(&self.limits, slack, |figure| figure(after) > figure(before)),
            false => refusal_before_v3(&changed),
        };
        if let Some(refusal) = refusal {
            return Applied::Refused(refusal);
        }
        self.positions = changed;
        Applied::Done
    }

    pub(crate) fn expire_groups(&mut self, expiry: &GroupExpiry) {
        for group in &expiry.groups {
            if self.is_idle_since(group, LogIndex(expiry.idle_since)) {
                self.positions.drop_from(group, |position| position.is_kafka);
            }
        }
    }

    fn is_idle_since(&self, name: &str, entry: LogIndex) -> bool {
        self.positions.group(name).is_some_and(|group| group.last_used <= entry)
            && !self.generations.contains_key(name)
    }

    pub(crate) fn positions_of_version_2(&self) -> Vec<CommittedOffset> {
        let stored = |((group, topic), position): (&Key, &Position)| {
            Some(CommittedOffset {
                group: group.to_string(),
                partition: self.topics.get(*topic)?.name.to_string(),
                offset: position.offset.0,
                partition_id: None,
                metadata: position.metadata.as_deref().unwrap_or_default().to_owned(),
            })
        };
        self.positions.by_group.iter().filter_map(stored).collect()
    }

    pub(crate) fn load_positions_of_version_2(&mut self, stored: Vec<CommittedOffset>) {
        for CommittedOffset { group, partition: topic, offset, metadata, .. } in stored {
            if let Some(topic) = self.partition(&topic).map(|topic| topic.id) {
                let key = (self.positions.open(&group, LogIndex(0)), topic);
                let is_kafka = false;
                self.positions.set(key, Some(Position::new(offset, &metadata, is_kafka)));
            }
        }
    }
}

fn refusal_before_v3(changed: &Positions) -> Option<Refusal> {
    if changed.len() > POSITIONS_BEFORE_V3.get() {
        return Some(Refusal::TooManyPositions { limit: POSITIONS_BEFORE_V3.get() });
    }
    (changed.metadata_bytes > METADATA_BYTES_BEFORE_V3)
        .then_some(Refusal::TooMuchMetadata { limit: METADATA_BYTES_BEFORE_V3 })
}

/// For the leader.
impl ShardState {
    pub fn position(&self, group: &str, topic: &str) -> Option<Offset> {
        Some(self.positions.get(group, self.partition(topic)?.id)?.offset)
    }

    pub fn is_short_of_positions(&self) -> bool {
        self.version >= Version::THIRD && self.positions.usage().is_short(&self.limits)
    }

    /// The groups that must expire to end a shortage, the longest idle first, of those that have been
    /// idle since the entry. Each comes with the count of positions that it loses. It goes through the
    /// whole table.
    pub fn abandoned_groups(&self, idle_since: LogIndex) -> Vec<(&Arc<str>, u64)> {
        let table = &self.positions;
        let idle = table.groups.iter().filter(|(name, _)| self.is_idle_since(name, idle_since));
        let oldest_first = BTreeMap::from_iter(idle.map(|(name, it)| ((it.last_used, name), name)));
        let mut left = table.usage();
        let mut abandoned = Vec::new();
        for name in oldest_first.into_values() {
            let (kafka, others): (Vec<&Position>, Vec<_>) =
                table.of_group(name).map(|(_, position)| position).partition(|it| it.is_kafka);
            let metadata_bytes: usize = kafka.iter().map(|it| it.metadata_bytes()).sum();
            let owners = if others.is_empty() { table.owners.of_group(name).count() } else { 0 };
            let without = Usage {
                owners: left.owners - owners as u64,
                positions: left.positions - kafka.len() as u64,
                groups: left.groups - u64::from(others.is_empty()),
                metadata_bytes: left.metadata_bytes - metadata_bytes as u64,
            };
            if left.excess(&self.limits, 0, |figure| figure(without) < figure(left)).is_some() {
                abandoned.push((name, kafka.len() as u64));
                left = without;
            } else if !left.is_short(&self.limits) {
                break;
            }
        }
        abandoned
    }
}
