//! The topics that exist, and their partitions.
//!
//! A [`Topic`] has a name, settings and a revision. A [`Partition`] has the offsets, and is what a batch is
//! appended to. Entries name a partition by a name of its own, which for partition 3 of `orders` is
//! `orders#3`, and for partition 0 is just `orders`. `orders#9` may also be an ordinary topic, so names
//! are looked up and never parsed.
//!
//! Each partition points to its topic, and a change gives them all a new `Topic`. So a copy of a partition
//! keeps the settings that it had when it was taken.

mod changes;

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use raftlog_core::{LogIndex, Offset, PartitionId};
use raftlog_proto::{partition_name, split_partition_name};
use twox_hash::XxHash3_64;

use crate::limits::{MAX_DELETED_NAMES, MAX_PARTITION_IDS, MAX_PARTITIONS};
use crate::recent::DeletedNames;
use crate::stored::{self, PartitionIdentity, TimeRange, TopicConfigs, TopicSettings};
use crate::v1;

/// The settings of a topic that an append has created.
fn default_settings() -> TopicSettings {
    TopicSettings { partitions: 1, ..TopicSettings::default() }
}

impl TopicSettings {
    /// Whether the nodes' `retention.max_age` applies.
    pub fn follows_nodes_age(&self) -> bool {
        !self.has_own_retention || self.inherits_max_age
    }

    /// The codec that new batches are stored in. With `None`, each stays as its producer packed it.
    pub fn fixed_codec(&self) -> Option<stored::Codec> {
        self.codec.map(|_| self.codec())
    }

    /// Whether the topic counts toward the nodes' `retention.max_size`, and loses records to that limit.
    pub fn follows_nodes_size(&self) -> bool {
        !self.has_own_retention || self.inherits_max_size
    }
}

/// Never given out again. A topic's id is the same number as the id of its partition 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicId(pub u32);

impl TopicId {
    pub fn first_partition(self) -> PartitionId {
        PartitionId(self.0)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    /// In the order of their numbers, which is also the order of their ids.
    pub partitions: Vec<PartitionId>,
    pub settings: TopicSettings,
    /// What a Kafka client has set, which the client must be able to read back.
    pub configs: Option<Arc<TopicConfigs>>,
    /// The last entry that changed the topic.
    pub revision: u64,
}

impl Topic {
    pub(crate) fn has_partition(&self, id: PartitionId) -> bool {
        self.partitions.binary_search(&id).is_ok()
    }

    pub fn is_compacted(&self) -> bool {
        self.settings.keep_tombstones_ms.is_some()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Partition {
    /// Never given out again.
    pub id: PartitionId,
    pub name: Arc<str>,
    pub topic: Arc<Topic>,
    /// Its place in its topic, from 0.
    pub number: u32,
    /// The oldest retained offset.
    pub first: Offset,
    pub end: Offset,
    /// The entry that created the partition, or zero if that entry was of version 1.
    pub created: LogIndex,
    /// A partition of its name was deleted before.
    pub is_remade: bool,
    /// Some of its offsets may have no record.
    pub has_gaps: bool,
    /// Some of its batches have no header and are in an entry with others, so their size is not known.
    pub shares_entries: bool,
    pub(crate) last_timestamp_ms: i64,
    /// See `event_time.rs`.
    pub(crate) time_ranges: Option<Arc<Vec<TimeRange>>>,
}

impl Partition {
    /// The timestamp of a batch that its leader has stamped with `stamp_ms`. Timestamps never go back,
    /// although leaders' clocks differ and any clock can step back.
    pub fn next_timestamp_ms(&self, stamp_ms: i64) -> i64 {
        self.last_timestamp_ms.max(stamp_ms)
    }

    /// No batch has a later timestamp.
    pub fn last_timestamp_ms(&self) -> i64 {
        self.last_timestamp_ms
    }

    /// Hides the records before `first`.
    pub(crate) fn begin_at(&mut self, first: Offset) {
        self.first = self.first.max(first).min(self.end);
    }
}

#[derive(Clone, Default)]
pub struct Topics {
    partitions: OrdMap<PartitionId, Partition>,
    by_name: OrdMap<Arc<str>, PartitionId>,
    with_own_retention: OrdSet<PartitionId>,
    next_id: u32,
    pub refuses_auto_create: bool,
    /// The names of deleted partitions.
    deleted: DeletedNames<MAX_DELETED_NAMES>,
}

fn hash_name(name: &str) -> u64 {
    XxHash3_64::oneshot(name.as_bytes())
}

/// Looking up.
impl Topics {
    pub fn topic(&self, id: TopicId) -> Option<&Arc<Topic>> {
        let first = self.get(id.first_partition())?;
        (first.number == 0).then_some(&first.topic)
    }

    /// `None` for the name of any partition but partition 0.
    pub(crate) fn topic_named(&self, name: &str) -> Option<&Arc<Topic>> {
        let first = self.partition_named(name)?;
        (first.number == 0).then_some(&first.topic)
    }

    pub fn get(&self, id: PartitionId) -> Option<&Partition> {
        self.partitions.get(&id)
    }

    pub fn partition_named(&self, name: &str) -> Option<&Partition> {
        self.get(*self.by_name.get(name)?)
    }

    pub fn partition(&self, topic: &str, number: u32) -> Option<&Partition> {
        self.get(*self.topic_named(topic)?.partitions.get(number as usize)?)
    }

    /// In the order of their numbers.
    pub fn partitions_of<'a>(&'a self, topic: &'a Topic) -> impl Iterator<Item = &'a Partition> {
        topic.partitions.iter().filter_map(|&id| self.get(id))
    }

    /// Of all topics, in the order of their creation.
    pub fn partitions(&self) -> impl Iterator<Item = &Partition> {
        self.partitions.values()
    }

    /// The partitions that have been created since [`Self::next_partition_id`] was `first`.
    pub fn partitions_from(&self, first: PartitionId) -> impl Iterator<Item = &Partition> {
        (first.0..self.next_id).filter_map(|id| self.get(PartitionId(id)))
    }

    pub fn next_partition_id(&self) -> PartitionId {
        PartitionId(self.next_id)
    }

    pub fn partitions_with_own_retention(&self) -> impl Iterator<Item = &Partition> {
        self.with_own_retention.iter().map(|id| &self.partitions[id])
    }

    /// The partitions whose names sort after `name`, in order.
    pub fn partitions_after(&self, name: &str) -> impl Iterator<Item = &Partition> {
        let later = self.by_name.range::<_, str>((Bound::Excluded(name), Bound::Unbounded));
        later.map(|(_, id)| &self.partitions[id])
    }

    /// The latest timestamp that any batch has been given.
    pub fn latest_timestamp_ms(&self) -> i64 {
        self.partitions().map(|partition| partition.last_timestamp_ms).max().unwrap_or(i64::MIN)
    }

    pub fn has_given_out(&self, id: PartitionId) -> bool {
        id.0 < self.next_id
    }

    pub fn was_deleted(&self, name: &str) -> bool {
        self.deleted.contains(hash_name(name))
    }

    /// Whether the name is like `orders#3`, where the topic `orders` exists or did lately. A writer
    /// may have learnt the name before the topic was made again with fewer partitions.
    pub(crate) fn is_meant_for_a_partition(&self, name: &str) -> bool {
        split_partition_name(name)
            .is_some_and(|(topic, _)| self.by_name.contains_key(topic) || self.was_deleted(topic))
    }

    pub fn has_room_for(&self, partitions: usize) -> bool {
        self.partitions.len() + partitions <= MAX_PARTITIONS
            && self.next_id as usize + partitions <= MAX_PARTITION_IDS
    }
}

/// Changing.
impl Topics {
    pub(crate) fn get_mut(&mut self, id: PartitionId) -> Option<&mut Partition> {
        self.partitions.get_mut(&id)
    }

    /// A name that is new makes a topic of one partition.
    pub(crate) fn get_or_create(&mut self, name: &str, entry: LogIndex) -> &mut Partition {
        let known = self.by_name.get(name).copied();
        let id = known.unwrap_or_else(|| self.create(name, entry).first_partition());
        &mut self.partitions[&id]
    }

    /// Makes a topic of one partition.
    pub(crate) fn create(&mut self, name: &str, entry: LogIndex) -> TopicId {
        let id = TopicId(self.next_id);
        let topic = Arc::new(Topic {
            id,
            name: name.into(),
            partitions: vec![id.first_partition()],
            settings: default_settings(),
            configs: None,
            revision: entry.0,
        });
        let number = 0;
        self.add_partition(topic.name.clone(), topic, number, entry);
        id
    }

    /// Adds partitions until the topic has `count`. Their names must be free.
    fn grow(&mut self, id: TopicId, count: u32, entry: LogIndex) {
        let Some(topic) = self.topic(id).cloned() else { return };
        let added = Vec::from_iter((topic.partitions.len() as u32..count).map(|number| {
            let name = partition_name(&topic.name, number).into();
            self.add_partition(name, topic.clone(), number, entry)
        }));
        self.update_topic(id, |topic| topic.partitions.extend(added));
    }

    fn add_partition(
        &mut self,
        name: Arc<str>,
        topic: Arc<Topic>,
        number: u32,
        entry: LogIndex,
    ) -> PartitionId {
        let id = PartitionId(self.next_id);
        self.next_id += 1;
        self.insert(Partition {
            id,
            is_remade: self.was_deleted(&name),
            name,
            topic,
            number,
            first: Offset(0),
            end: Offset(0),
            created: entry,
            has_gaps: false,
            shares_entries: false,
            last_timestamp_ms: i64::MIN,
            time_ranges: None,
        });
        id
    }

    /// Changes a copy of the topic, and points all its partitions to the copy.
    pub(crate) fn update_topic(&mut self, id: TopicId, change: impl FnOnce(&mut Topic)) {
        let Some(mut topic) = self.topic(id).cloned() else { return };
        change(Arc::make_mut(&mut topic));
        for &id in &topic.partitions {
            let partition = &mut self.partitions[&id];
            partition.topic = topic.clone();
            partition.has_gaps |= topic.is_compacted();
            if topic.settings.has_own_retention {
                self.with_own_retention.insert(id);
            } else {
                self.with_own_retention.remove(&id);
            }
        }
    }

    /// Notes that some offsets of these partitions may have no record.
    pub(crate) fn note_gaps(&mut self, partitions: impl IntoIterator<Item = PartitionId>) {
        for id in partitions {
            if let Some(partition) = self.get_mut(id) {
                partition.has_gaps = true;
            }
        }
    }

    fn remove(&mut self, topic: &Topic) {
        for id in &topic.partitions {
            self.with_own_retention.remove(id);
            if let Some(partition) = self.partitions.remove(id) {
                self.by_name.remove(&partition.name);
                self.deleted.insert(hash_name(&partition.name));
            }
        }
    }

    fn insert(&mut self, partition: Partition) {
        self.by_name.insert(partition.name.clone(), partition.id);
        if partition.topic.settings.has_own_retention {
            self.with_own_retention.insert(partition.id);
        }
        self.partitions.insert(partition.id, partition);
    }
}

/// Storing. On the disk each partition has a copy of its topic's settings and revision, and partition 0
/// has the configs.
impl Topics {
    pub(crate) fn to_stored(&self) -> (Vec<stored::Partition>, stored::Catalog) {
        let partitions = self.partitions().map(|partition| stored::Partition {
            name: partition.name.to_string(),
            first_offset: partition.first.0,
            end_offset: partition.end.0,
            last_timestamp_ms: partition.last_timestamp_ms,
            identity: Some(PartitionIdentity {
                id: partition.id.0,
                topic: partition.topic.id.0,
                number: partition.number,
                created: partition.created.0,
                revision: partition.topic.revision,
                is_remade: partition.is_remade,
                has_gaps: partition.has_gaps,
                shares_entries: partition.shares_entries,
            }),
            settings: Some(partition.topic.settings),
            configs: partition.topic.configs.as_deref().filter(|_| partition.number == 0).cloned(),
            time_ranges: partition.time_ranges.as_deref().cloned().unwrap_or_default(),
        });
        let catalog = stored::Catalog {
            next_partition_id: self.next_id,
            refuses_auto_create: self.refuses_auto_create,
            deleted_names: self.deleted.to_stored(),
        };
        (partitions.collect(), catalog)
    }

    pub(crate) fn from_stored(
        partitions: Vec<stored::Partition>,
        catalog: stored::Catalog,
    ) -> Self {
        let mut topics = Self {
            next_id: v1::next_partition_id(&catalog, partitions.len()),
            refuses_auto_create: catalog.refuses_auto_create,
            deleted: DeletedNames::from_stored(catalog.deleted_names),
            ..Self::default()
        };
        let mut by_topic = BTreeMap::<_, Vec<_>>::new();
        for (place, partition) in (0..).zip(partitions) {
            let identity = partition.identity.unwrap_or(v1::identity_at(place));
            by_topic.entry(identity.topic).or_default().push((identity, partition));
        }
        for partitions in by_topic.into_values() {
            topics.load_topic(partitions);
        }
        topics
    }

    fn load_topic(&mut self, partitions: Vec<(PartitionIdentity, stored::Partition)>) {
        let Some((identity, first)) = partitions.first() else { return };
        let topic = Arc::new(Topic {
            id: TopicId(identity.topic),
            name: first.name.as_str().into(),
            partitions: partitions.iter().map(|(identity, _)| PartitionId(identity.id)).collect(),
            settings: first.settings.unwrap_or_else(default_settings),
            configs: first.configs.clone().map(Arc::new),
            revision: identity.revision,
        });
        for (identity, partition) in partitions {
            let time_ranges = partition.time_ranges;
            self.insert(Partition {
                id: PartitionId(identity.id),
                name: if identity.number == 0 { topic.name.clone() } else { partition.name.into() },
                topic: topic.clone(),
                number: identity.number,
                first: Offset(partition.first_offset.min(partition.end_offset)),
                end: Offset(partition.end_offset),
                created: LogIndex(identity.created),
                is_remade: identity.is_remade,
                has_gaps: identity.has_gaps,
                shares_entries: identity.shares_entries,
                last_timestamp_ms: partition.last_timestamp_ms,
                time_ranges: (!time_ranges.is_empty()).then(|| time_ranges.into()),
            });
        }
    }
}
