//! Applies a change to a topic: creating, updating, truncating or deleting it, or erasing a key in it.
//!
//! The broker checks a change against the topic as it finds it, and other entries may be applied before the
//! change is. So a change names the *revision* that it was checked against, and is refused if the topic has
//! another by then.
//!
//! A change only hides records. The cleaner takes them off the disk.

use std::sync::Arc;

use raftlog_core::{KeyHash, LogIndex, Offset};
use raftlog_proto::partition_name;

use crate::ShardState;
use crate::outcome::Refusal;
use crate::stored::topic_change::Kind;
use crate::stored::{TopicChange, TopicConfigs, TopicSettings, Truncation};
use crate::topics::{Partition, Topic};

impl ShardState {
    pub(crate) fn change_topic(
        &mut self,
        entry: LogIndex,
        TopicChange { name, revision, kind, configs, erased, key_crc32c }: &TopicChange,
    ) -> Result<(), Refusal> {
        if let Some(Kind::Create(settings)) = kind {
            let existing = None;
            return self.configure(entry, name, existing, *settings, configs.as_ref());
        }
        let topic = self.partition(name).ok_or(Refusal::NoSuchTopic)?.topic.clone();
        if topic.revision != *revision {
            return Err(Refusal::TopicChanged);
        }
        match kind {
            Some(Kind::Update(settings)) => {
                let adds_partitions = settings.partitions as usize > topic.partitions.len();
                if adds_partitions && self.subscriptions.any_is_ordered_by_key(name) {
                    return Err(Refusal::OrderedSubscription);
                }
                self.configure(entry, name, Some(&topic), *settings, configs.as_ref())?
            }
            Some(Kind::Truncate(truncation)) => self.truncate(entry, &topic, truncation)?,
            Some(Kind::Erase(hash)) => {
                self.erase(entry, &topic, hash, key_crc32c.map(KeyHash), erased)?;
                self.start_deadline(entry);
            }
            Some(Kind::Delete(_)) => self.delete_topic(entry, &topic),
            Some(Kind::Create(_)) | None => {}
        }
        self.topics.update_topic(topic.id, |topic| topic.revision = entry.0);
        self.note_hidden(entry);
        Ok(())
    }

    /// Makes the topic or the partitions that are missing, and gives the topic the settings.
    fn configure(
        &mut self,
        entry: LogIndex,
        name: &str,
        existing: Option<&Topic>,
        settings: TopicSettings,
        configs: Option<&TopicConfigs>,
    ) -> Result<(), Refusal> {
        self.refuse_to_compact_dead_letters(name, &settings)?;
        let settings_before = existing.map(|topic| topic.settings).unwrap_or_default();
        let present = existing.map_or(0, |topic| topic.partitions.len() as u32);
        let missing = present..settings.partitions.max(1);
        let is_taken = |&number: &u32| self.partition(&partition_name(name, number)).is_some();
        if let Some(partition) = missing.clone().find(is_taken) {
            return Err(Refusal::TopicExists { partition });
        }
        if !self.topics.has_room_for(missing.len()) {
            return Err(Refusal::TooManyTopics);
        }
        let id = existing.map_or_else(|| self.topics.create(name, entry), |topic| topic.id);
        self.topics.grow(id, settings.partitions, entry);
        self.topics.update_topic(id, |topic| {
            topic.settings = settings;
            topic.configs = configs.cloned().map(Arc::new).or(topic.configs.take());
        });
        self.note_new_settings(entry, name, &settings_before);
        Ok(())
    }

    fn truncate(
        &mut self,
        entry: LogIndex,
        topic: &Topic,
        truncation: &Truncation,
    ) -> Result<(), Refusal> {
        let id = topic.partitions.get(truncation.partition as usize);
        let partition = id.and_then(|&id| self.topics.get_mut(id)).ok_or(Refusal::NoSuchTopic)?;
        let Partition { id, first, end, .. } = *partition;
        let offset = Offset(truncation.before);
        if offset > end {
            return Err(Refusal::PastTheEnd { offset, first, end });
        }
        partition.begin_at(offset);
        if offset > first {
            self.trim_archive(entry, id);
            self.start_deadline(entry);
        }
        Ok(())
    }

    fn delete_topic(&mut self, entry: LogIndex, topic: &Topic) {
        self.close_cursors(entry, topic);
        self.topics.remove(topic);
        self.stop_following(topic.id);
        self.producers.forget_topic(topic);
        self.positions.forget_topic(topic);
        for &id in &topic.partitions {
            self.schedule.delete_partition(id);
            self.archive.delete_partition(entry, id);
        }
        self.start_deadline(entry);
    }
}
