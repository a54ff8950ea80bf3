//! The topics that exist. Each partition is a [`Partition`], and has a copy of its whole's settings.

use std::ops::Bound;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet, Vector};
use raftlog_core::{LogIndex, Offset, PartitionId};
use raftlog_proto::{partition_name, split_partition_name};
use twox_hash::XxHash3_64;

use crate::limits::{MAX_DELETED_NAMES, MAX_TOPIC_IDS, MAX_TOPICS};
use crate::stored::{self, TimeRange, TopicConfigs, TopicIdentity, TopicSettings};
use crate::version::Version;

/// Those of a topic that an append has created.
fn default_settings() -> TopicSettings {
    TopicSettings { partitions: 1, ..TopicSettings::default() }
}

impl TopicSettings {
    /// Whether the nodes' `retention.max_age` applies.
    pub fn follows_nodes_age(&self) -> bool {
        !self.has_own_retention || self.inherits_max_age
    }

    /// Whether the topic counts toward the nodes' `retention.max_size`, and loses records to it.
    pub fn follows_nodes_size(&self) -> bool {
        !self.has_own_retention || self.inherits_max_size
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Partition {
    /// Never given out again.
    pub id: PartitionId,
    pub name: Arc<str>,
    /// The oldest retained offset.
    pub first: Offset,
    pub end: Offset,
    /// Partition 0.
    pub whole: PartitionId,
    pub number: u32,
    pub settings: TopicSettings,
    /// What a Kafka client has set, which it must be able to read back.
    pub configs: Option<Arc<TopicConfigs>>,
    /// The entry that created it, or zero if that was of version 1.
    pub created: LogIndex,
    /// The last entry that changed the whole topic.
    pub revision: u64,
    /// A topic of its name was deleted before.
    pub is_remade: bool,
    /// Some of its offsets may have no record.
    pub has_gaps: bool,
    /// Some of its batches are in an entry with others, so an entry's size is not theirs.
    pub shares_entries: bool,
    pub(crate) last_timestamp_ms: i64,
    /// See `own_times.rs`.
    pub(crate) time_ranges: Option<Arc<Vec<TimeRange>>>,
}

impl Partition {
    pub fn is_compacted(&self) -> bool {
        self.settings.keep_tombstones_ms.is_some()
    }

    /// That of a batch which its leader has stamped so. Leaders' clocks differ, and any clock can step back.
    pub fn next_timestamp_ms(&self, stamp_ms: i64) -> i64 {
        self.last_timestamp_ms.max(stamp_ms)
    }

    pub(crate) fn begin_at(&mut self, first: u64) {
        self.first = self.first.max(Offset(first)).min(self.end);
    }
}

#[derive(Clone, Default)]
pub struct Topics {
    by_id: OrdMap<PartitionId, Partition>,
    by_name: OrdMap<Arc<str>, PartitionId>,
    with_own_retention: OrdSet<PartitionId>,
    next_id: u32,
    pub refuses_auto_create: bool,
    /// Hashes of names, oldest first, and the same as a set.
    deleted: Vector<u64>,
    deleted_set: OrdSet<u64>,
}

fn hash_name(name: &str) -> u64 {
    XxHash3_64::oneshot(name.as_bytes())
}

impl Topics {
    pub fn get(&self, id: PartitionId) -> Option<&Partition> {
        self.by_id.get(&id)
    }

    pub fn named(&self, name: &str) -> Option<&Partition> {
        self.get(*self.by_name.get(name)?)
    }

    /// In the order of their creation.
    pub fn iter(&self) -> impl Iterator<Item = &Partition> {
        self.by_id.values()
    }

    pub fn with_own_retention(&self) -> impl Iterator<Item = &Partition> {
        self.with_own_retention.iter().map(|id| &self.by_id[id])
    }

    /// Those whose names sort after `name`, in order.
    pub fn after(&self, name: &str) -> impl Iterator<Item = &Partition> {
        let later = self.by_name.range::<_, str>((Bound::Excluded(name), Bound::Unbounded));
        later.map(|(_, id)| &self.by_id[id])
    }

    /// All the partitions of the whole that `topic` is one of, in order.
    pub fn partitions_of(&self, topic: &Partition) -> impl Iterator<Item = &Partition> + use<'_> {
        let whole = &self.by_id[&topic.whole];
        let numbers = 0..whole.settings.partitions;
        numbers.filter_map(|number| self.named(&partition_name(&whole.name, number)))
    }

    /// A partition of the topic that has this name as a whole.
    pub fn partition(&self, name: &str, number: u32) -> Option<&Partition> {
        let whole = self.named(name).filter(|it| it.number == 0)?;
        match number {
            0 => Some(whole),
            _ if number < whole.settings.partitions => self.named(&partition_name(name, number)),
            _ => None,
        }
    }

    /// The latest that any batch has been given.
    pub fn latest_timestamp_ms(&self) -> i64 {
        self.iter().map(|topic| topic.last_timestamp_ms).max().unwrap_or(i64::MIN)
    }

    pub fn has_given_out(&self, id: PartitionId) -> bool {
        id.0 < self.next_id
    }

    pub fn was_deleted(&self, name: &str) -> bool {
        self.deleted_set.contains(&hash_name(name))
    }

    /// Whether the name is that of a further partition of a topic that exists, or did lately. A writer
    /// may have learnt it before the topic was made again with fewer.
    pub fn is_meant_for_a_partition(&self, name: &str) -> bool {
        split_partition_name(name)
            .is_some_and(|(whole, _)| self.named(whole).is_some() || self.was_deleted(whole))
    }

    pub fn has_room_for(&self, more: usize) -> bool {
        self.by_id.len() + more <= MAX_TOPICS && self.next_id as usize + more <= MAX_TOPIC_IDS
    }

    pub(crate) fn get_mut(&mut self, id: PartitionId) -> Option<&mut Partition> {
        self.by_id.get_mut(&id)
    }

    pub(crate) fn configure(&mut self, id: PartitionId, settings: TopicSettings) {
        let topic = &mut self.by_id[&id];
        topic.settings = settings;
        topic.has_gaps |= topic.is_compacted();
        if settings.has_own_retention {
            self.with_own_retention.insert(id);
        } else {
            self.with_own_retention.remove(&id);
        }
    }

    pub(crate) fn update_all(&mut self, mut change: impl FnMut(&mut Partition)) {
        for id in Vec::from_iter(self.by_id.keys().copied()) {
            change(&mut self.by_id[&id]);
        }
    }

    pub(crate) fn get_or_create(&mut self, name: &str, entry: LogIndex) -> &mut Partition {
        match self.by_name.get(name) {
            Some(id) => &mut self.by_id[id],
            None => self.create(name, entry),
        }
    }

    /// Makes a topic of one partition.
    pub(crate) fn create(&mut self, name: &str, entry: LogIndex) -> &mut Partition {
        let id = PartitionId(self.next_id);
        self.next_id += 1;
        self.insert(Partition {
            id,
            name: name.into(),
            first: Offset(0),
            end: Offset(0),
            whole: id,
            number: 0,
            settings: default_settings(),
            configs: None,
            created: entry,
            revision: entry.0,
            is_remade: self.was_deleted(name),
            has_gaps: false,
            shares_entries: false,
            last_timestamp_ms: i64::MIN,
            time_ranges: None,
        })
    }

    pub(crate) fn remove(&mut self, id: PartitionId) {
        let Some(topic) = self.by_id.remove(&id) else { return };
        self.by_name.remove(&topic.name);
        self.with_own_retention.remove(&id);
        let hash = hash_name(&topic.name);
        if self.deleted_set.insert(hash).is_none() {
            self.deleted.push_back(hash);
        }
        if self.deleted.len() > MAX_DELETED_NAMES
            && let Some(oldest) = self.deleted.pop_front()
        {
            self.deleted_set.remove(&oldest);
        }
    }

    fn insert(&mut self, topic: Partition) -> &mut Partition {
        self.by_name.insert(topic.name.clone(), topic.id);
        self.with_own_retention.extend(topic.settings.has_own_retention.then_some(topic.id));
        self.by_id.entry(topic.id).or_insert(topic)
    }

    pub(crate) fn to_stored(
        &self,
        version: Version,
    ) -> (Vec<stored::Topic>, Option<stored::Catalog>) {
        let is_new = version > Version::FIRST;
        let topics = self.iter().map(|topic| stored::Topic {
            name: topic.name.to_string(),
            first_offset: topic.first.0,
            end_offset: topic.end.0,
            last_timestamp_ms: topic.last_timestamp_ms,
            identity: is_new.then_some(TopicIdentity {
                id: topic.id.0,
                whole: topic.whole.0,
                partition: topic.number,
                created: topic.created.0,
                revision: topic.revision,
                is_remade: topic.is_remade,
                has_gaps: topic.has_gaps,
                shares_entries: topic.shares_entries,
            }),
            settings: is_new.then_some(topic.settings),
            configs: topic.configs.as_deref().filter(|_| topic.number == 0).cloned(),
            time_ranges: topic.time_ranges.as_deref().cloned().unwrap_or_default(),
        });
        let catalog = is_new.then(|| stored::Catalog {
            next_topic_id: self.next_id,
            refuses_auto_create: self.refuses_auto_create,
            deleted_names: self.deleted.iter().copied().collect(),
        });
        (topics.collect(), catalog)
    }

    pub(crate) fn from_stored(
        stored: Vec<stored::Topic>,
        catalog: Option<stored::Catalog>,
    ) -> Self {
        let catalog = catalog.unwrap_or_default();
        let mut topics = Self {
            next_id: catalog.next_topic_id.max(stored.len() as u32),
            refuses_auto_create: catalog.refuses_auto_create,
            deleted_set: catalog.deleted_names.iter().copied().collect(),
            deleted: catalog.deleted_names.into(),
            ..Self::default()
        };
        for (id, topic) in (0..).zip(stored) {
            let identity =
                topic.identity.unwrap_or(TopicIdentity { id, whole: id, ..Default::default() });
            let configs = match topics.get(PartitionId(identity.whole)) {
                Some(whole) => whole.configs.clone(),
                None => topic.configs.map(Arc::new),
            };
            topics.insert(Partition {
                id: PartitionId(identity.id),
                name: topic.name.into(),
                first: Offset(topic.first_offset.min(topic.end_offset)),
                end: Offset(topic.end_offset),
                whole: PartitionId(identity.whole),
                number: identity.partition,
                settings: topic.settings.unwrap_or_else(default_settings),
                configs,
                created: LogIndex(identity.created),
                revision: identity.revision,
                is_remade: identity.is_remade,
                has_gaps: identity.has_gaps,
                shares_entries: identity.shares_entries,
                last_timestamp_ms: topic.last_timestamp_ms,
                time_ranges: (!topic.time_ranges.is_empty()).then(|| topic.time_ranges.into()),
            });
        }
        topics
    }
}
