//! The topics that hold dead letters, and the retention that they get.
//!
//! A dead letter is a whole copy of a record, so it must not be kept for longer than the record's own
//! topic allows. A dead-letter topic that nobody named therefore *follows* its source: it takes over the
//! source's limits, now and whenever they change, until an operator gives it other limits. No dead-letter
//! topic is compacted, because each of a key's dead letters is a job of its own.

use std::sync::Arc;

use raftlog_core::LogIndex;

use crate::ShardState;
use crate::outcome::Refusal;
use crate::stored::TopicSettings;
use crate::topics::TopicId;
use crate::version::Version;

/// RocketMQ's clients expect a group's dead letters in a topic with this before the group's name.
pub const ROCKETMQ_DEAD_LETTER_PREFIX: &str = "%DLQ%";

pub fn default_dead_letter_topic(topic: &str, subscription: &str) -> String {
    format!("{topic}.{subscription}.dead")
}

/// Whether a subscription's dead-letter topic has a name that nobody chose.
pub(crate) fn has_default_name(dead_letter_topic: &str, topic: &str, subscription: &str) -> bool {
    dead_letter_topic == default_dead_letter_topic(topic, subscription)
        || dead_letter_topic.strip_prefix(ROCKETMQ_DEAD_LETTER_PREFIX) == Some(subscription)
}

/// The settings that decide how long records stay, with all others at their defaults.
fn retention_of(settings: &TopicSettings) -> TopicSettings {
    with_retention(TopicSettings::default(), settings)
}

fn with_retention(settings: TopicSettings, from: &TopicSettings) -> TopicSettings {
    TopicSettings {
        has_own_retention: from.has_own_retention,
        max_age_ms: from.max_age_ms,
        max_bytes: from.max_bytes,
        inherits_max_age: from.inherits_max_age,
        inherits_max_size: from.inherits_max_size,
        ..settings
    }
}

/// One of a topic's limits. Later variants count as keeping more.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Limit {
    Own(u64),
    OfTheNodes,
    None,
}

impl Limit {
    fn of(follows_nodes: bool, own: Option<u64>) -> Self {
        if follows_nodes { Self::OfTheNodes } else { own.map_or(Self::None, Self::Own) }
    }

    fn own(self) -> Option<u64> {
        if let Self::Own(limit) = self { Some(limit) } else { None }
    }
}

/// The retention that keeps as much as any of the sources does. `None` if there are none.
fn longest_retention(sources: &[TopicSettings]) -> Option<TopicSettings> {
    let age_of = |source: &TopicSettings| Limit::of(source.follows_nodes_age(), source.max_age_ms);
    let age = sources.iter().map(age_of).max()?;
    // The dead letters of all a source's partitions go to one partition.
    let size_of = |source: &TopicSettings| {
        let bytes = source.max_bytes.map(|bytes| bytes.saturating_mul(source.partitions.into()));
        Limit::of(source.follows_nodes_size(), bytes)
    };
    let size = sources.iter().map(size_of).max()?;
    let has_own_retention = age != Limit::OfTheNodes || size != Limit::OfTheNodes;
    Some(TopicSettings {
        has_own_retention,
        max_age_ms: age.own(),
        max_bytes: size.own(),
        inherits_max_age: has_own_retention && age == Limit::OfTheNodes,
        inherits_max_size: has_own_retention && size == Limit::OfTheNodes,
        ..TopicSettings::default()
    })
}

impl ShardState {
    /// Dead letters are about to be appended to `name`, which is created even while appends may create
    /// no topic. `source` is the topic that they come from, if the name is a default.
    pub(crate) fn open_dead_letter_topic(
        &mut self,
        entry: LogIndex,
        name: &str,
        source: Option<Arc<str>>,
    ) -> Result<(), Refusal> {
        if self.partition(name).is_none() && !self.topics.has_room_for(1) {
            return Err(Refusal::TooManyTopics);
        }
        let topic = &self.partition_or_create(entry, name).topic;
        let id = topic.id;
        let has_own_retention = topic.settings.has_own_retention;
        let is_first_use = self.subscriptions.dead_letter_topics.insert(id).is_none();
        if self.version < Version::THIRD {
            return Ok(());
        }
        self.stop_compacting(entry, id);
        let follows = (is_first_use && !has_own_retention) || self.sources_of(id).next().is_some();
        if let Some(source) = source.filter(|_| follows)
            && self.subscriptions.dead_letter_sources.insert((id, source)).is_none()
        {
            self.follow_sources(entry, id);
        }
        Ok(())
    }

    pub(crate) fn refuse_to_compact_dead_letters(
        &self,
        name: &str,
        settings: &TopicSettings,
    ) -> Result<(), Refusal> {
        let holds_dead_letters = || {
            let holders = &self.subscriptions.dead_letter_topics;
            self.partition(name).is_some_and(|partition| holders.contains(&partition.topic.id))
                || self
                    .subscriptions
                    .iter()
                    .any(|subscription| subscription.settings.dead_letter_topic == name)
        };
        let is_compacted = settings.keep_tombstones_ms.is_some();
        if self.version >= Version::THIRD && is_compacted && holds_dead_letters() {
            return Err(Refusal::CompactsDeadLetters);
        }
        Ok(())
    }

    /// An operator has created or updated a topic, which had these settings before.
    pub(crate) fn note_new_settings(
        &mut self,
        entry: LogIndex,
        name: &str,
        before: &TopicSettings,
    ) {
        let Some(topic) = self.topic(name) else { return };
        if retention_of(&topic.settings) != retention_of(before) {
            self.stop_following(topic.id);
        }
        let links = self.subscriptions.dead_letter_sources.clone();
        for (follower, _) in links.iter().filter(|(_, source)| **source == *name) {
            self.follow_sources(entry, *follower);
        }
    }

    pub(crate) fn stop_following(&mut self, id: TopicId) {
        for source in Vec::from_iter(self.sources_of(id).cloned()) {
            self.subscriptions.dead_letter_sources.remove(&(id, source));
        }
    }

    pub(crate) fn stop_compacting_dead_letters(&mut self, entry: LogIndex) {
        for id in self.subscriptions.dead_letter_topics.clone() {
            self.stop_compacting(entry, id);
        }
    }

    fn sources_of(&self, id: TopicId) -> impl Iterator<Item = &Arc<str>> {
        let links = self.subscriptions.dead_letter_sources.range((id, Arc::from(""))..);
        links.take_while(move |(follower, _)| *follower == id).map(|(_, source)| source)
    }

    /// While no source exists, the dead-letter topic keeps the limits that it has.
    fn follow_sources(&mut self, entry: LogIndex, id: TopicId) {
        let sources =
            self.sources_of(id).filter_map(|name| Some(self.partition(name)?.topic.settings));
        if let Some(retention) = longest_retention(&Vec::from_iter(sources)) {
            self.change_settings(entry, id, |settings| with_retention(settings, &retention));
        }
    }

    fn stop_compacting(&mut self, entry: LogIndex, id: TopicId) {
        let without_compaction = |settings| TopicSettings {
            keep_tombstones_ms: None,
            compact_within_ms: None,
            ..settings
        };
        self.change_settings(entry, id, without_compaction);
    }

    /// The settings are then no longer what a Kafka client's settings came to, so those are dropped.
    fn change_settings(
        &mut self,
        entry: LogIndex,
        id: TopicId,
        change: impl FnOnce(TopicSettings) -> TopicSettings,
    ) {
        let Some(topic) = self.topics.topic(id) else { return };
        let changed = change(topic.settings);
        if changed == topic.settings {
            return;
        }

        self.topics.update_topic(id, |topic| {
            topic.settings = TopicSettings { kafka: None, ..changed };
            topic.revision = entry.0;
        });
    }
}
