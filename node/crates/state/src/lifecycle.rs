//! Creating, updating, truncating and deleting a topic, and erasing a key in it.
//!
//! Each only hides records. The cleaner takes them off the disk.

use std::collections::BTreeSet;
use std::sync::Arc;

use raftlog_core::{LogIndex, Offset, PartitionId};
use raftlog_proto::partition_name;

use crate::erasures::{Erasure, hash_dead_letter};
use crate::limits::MAX_ERASURES;
use crate::stored::topic_change::Kind;
use crate::stored::{TopicChange, TopicConfigs, TopicSettings, Truncation};
use crate::{Partition, Refusal, ShardState};

impl ShardState {
    /// The broker has checked the change against the topic as it was at that revision.
    pub(crate) fn change_topic(
        &mut self,
        entry: LogIndex,
        TopicChange { name, revision, kind, configs, erased }: &TopicChange,
    ) -> Result<(), Refusal> {
        if let Some(Kind::Create(settings)) = kind {
            return self.configure(entry, name, Vec::new(), *settings, configs.as_ref());
        }
        let topic = self.partition(name).ok_or(Refusal::NoSuchTopic)?;
        if topic.revision != *revision {
            return Err(Refusal::TopicChanged);
        }
        let whole = topic.whole;
        let partitions = Vec::from_iter(self.topics.partitions_of(topic).map(|it| it.id));
        match kind {
            Some(Kind::Update(settings)) => {
                let is_ordered =
                    self.subscriptions.of_topic(name).any(|it| it.settings.ordered_by_key);
                if is_ordered && settings.partitions as usize > partitions.len() {
                    return Err(Refusal::OrderedSubscription);
                }
                self.configure(entry, name, partitions.clone(), *settings, configs.as_ref())?
            }
            Some(Kind::Truncate(Truncation { partition, before })) => {
                let id = partitions.get(*partition as usize);
                let topic =
                    id.and_then(|&id| self.topics.get_mut(id)).ok_or(Refusal::NoSuchTopic)?;
                let Partition { first, end, .. } = *topic;
                if Offset(*before) > end {
                    return Err(Refusal::PastTheEnd { offset: Offset(*before), first, end });
                }
                topic.begin_at(*before);
            }
            Some(Kind::Erase(_)) if self.erasures.len() >= MAX_ERASURES.get() => {
                return Err(Refusal::TooManyErasures);
            }
            Some(Kind::Erase(hash)) => {
                let hash = hash[..].try_into().unwrap_or_default();
                let others = Vec::from_iter(self.subscriptions.dead_letter_topics.iter().copied());
                let of_dead_letters =
                    (!others.is_empty()).then(|| hash_dead_letter(&hash, name.as_bytes()));
                self.erasures
                    .add(entry, Erasure { whole, hash, of_dead_letters, bytes: erased[..].into() });
                self.update_each(&others, |topic| topic.has_gaps = true);
                self.note_erasure(entry, name);
                self.cleaning.last_erasure = entry.0;
                self.update_each(&partitions, |topic| topic.has_gaps = true);
            }
            Some(Kind::Delete(_)) => self.delete(entry, name, partitions.iter().copied().collect()),
            Some(Kind::Create(_)) | None => {}
        }
        self.update_each(&partitions, |topic| topic.revision = entry.0);
        self.note_hidden(entry);
        Ok(())
    }

    /// Makes the partitions that are missing, and gives all of them the settings.
    fn configure(
        &mut self,
        entry: LogIndex,
        name: &str,
        mut partitions: Vec<PartitionId>,
        settings: TopicSettings,
        configs: Option<&TopicConfigs>,
    ) -> Result<(), Refusal> {
        self.refuse_to_compact_dead_letters(name, &settings)?;
        let before = self.partition(name).map(|topic| topic.settings).unwrap_or_default();
        let missing = partitions.len() as u32..settings.partitions;
        let is_taken = |&number: &u32| self.partition(&partition_name(name, number)).is_some();
        if let Some(partition) = missing.clone().find(is_taken) {
            return Err(Refusal::TopicExists { partition });
        } else if !self.topics.has_room_for(missing.len()) {
            return Err(Refusal::TooManyTopics);
        }
        for number in missing {
            let topic = self.topics.create(&partition_name(name, number), entry);
            partitions.push(topic.id);
            (topic.whole, topic.number) = (partitions[0], number);
        }
        partitions.iter().for_each(|&id| self.topics.configure(id, settings));
        let configs =
            configs.cloned().map(Arc::new).or_else(|| self.partition(name)?.configs.clone());
        self.update_each(&partitions, |topic| topic.configs = configs.clone());
        self.note_new_settings(entry, name, &before);
        Ok(())
    }

    fn delete(&mut self, entry: LogIndex, name: &str, partitions: BTreeSet<PartitionId>) {
        self.close_cursors(entry, name, &partitions);
        partitions.iter().for_each(|&id| self.topics.remove(id));
        partitions.iter().for_each(|&id| self.stop_following(id));
        self.producers.forget_topic(&partitions);
        self.positions.forget_topics(|topic| partitions.contains(&topic));
        self.schedule.retain(|held| held.partition.is_none_or(|id| !partitions.contains(&id)));
    }

    pub(crate) fn update_each(&mut self, ids: &[PartitionId], change: impl Fn(&mut Partition)) {
        for &id in ids {
            self.topics.get_mut(id).map(&change);
        }
    }
}
