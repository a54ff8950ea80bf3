//! The subscriptions, through which workers share a topic's records.
//!
//! Leases go through the log, and a record goes out only once its lease is committed. So attempts,
//! order and leases survive a change of leader, and a deposed leader hands out nothing.
//!
//! A subscription belongs to a topic's name. It may be older than the topic, and outlives it.

pub(crate) mod dead_letter_topics;
mod lease_batch;
mod subscription;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
pub(crate) use lease_batch::LeaseStatus;
use raftlog_core::{LogIndex, Offset, PartitionId};
use subscription::Load;
pub use subscription::{Blocked, OrderKey, PartitionCursor, RecordId, Subscription, Unsettled};
use twox_hash::XxHash3_64;

use crate::ShardState;
use crate::limits::{
    MAX_DELETED_SUBSCRIPTIONS, MAX_SUBSCRIPTIONS, MAX_UNSETTLED, MAX_UNSETTLED_IN_ALL,
    MIN_UNSETTLED,
};
use crate::outcome::{Applied, Refusal};
use crate::recent::DeletedNames;
use crate::stored::subscription_change::Kind;
use crate::stored::{self, LatestBatch, SubscriptionChange, SubscriptionSettings};
use crate::topics::{Partition, Topic, TopicId};
use crate::version::Version;

/// A topic's name, and a subscription's.
type Name = (Arc<str>, Arc<str>);

#[derive(Clone, Default)]
pub struct Subscriptions {
    by_id: OrdMap<u32, Arc<Subscription>>,
    by_name: OrdMap<Name, u32>,
    last_id: u32,
    deleted: DeletedNames<MAX_DELETED_SUBSCRIPTIONS>,
    latest_batch: Option<LatestBatch>,
    /// The topics that have been given dead letters, each by its partition 0.
    pub dead_letter_topics: OrdSet<TopicId>,
    /// Those of them that follow another topic's retention, each with that topic's name.
    pub(crate) dead_letter_sources: OrdSet<(TopicId, Arc<str>)>,
    /// Of them all.
    load: Load,
}

fn hash_name(topic: &str, name: &str) -> u64 {
    XxHash3_64::oneshot(format!("{topic}\n{name}").as_bytes())
}

impl LatestBatch {
    pub fn new(topic: PartitionId, first: Offset, request: &[u8]) -> Self {
        Self { partition: topic.0, first_offset: first.0, hash: XxHash3_64::oneshot(request) }
    }
}

impl Subscriptions {
    pub fn get(&self, id: u32) -> Option<&Arc<Subscription>> {
        self.by_id.get(&id)
    }

    pub fn named(&self, topic: &str, name: &str) -> Option<&Arc<Subscription>> {
        self.get(*self.by_name.get(&(topic.into(), name.into()))?)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Subscription>> {
        self.by_id.values()
    }

    /// Those whose topic and name sort after these, in order.
    pub fn after(
        &self,
        topic: &str,
        name: &str,
    ) -> impl Iterator<Item = &Arc<Subscription>> + use<'_> {
        let start: Name = (topic.into(), name.into());
        self.by_name
            .range((Bound::Excluded(start), Bound::Unbounded))
            .map(|(_, id)| &self.by_id[id])
    }

    pub fn of_topic<'a>(&'a self, topic: &'a str) -> impl Iterator<Item = &'a Arc<Subscription>> {
        self.after(topic, "").take_while(move |it| &*it.topic == topic)
    }

    pub fn was_deleted(&self, topic: &str, name: &str) -> bool {
        self.deleted.contains(hash_name(topic, name))
    }

    pub fn has_unsettled(&self) -> bool {
        self.load.items > 0
    }

    /// How many more records its cursors may lease, or keys they may block.
    pub fn room_of(&self, subscription: &Subscription) -> usize {
        let own = subscription.load().items;
        let of_all = MAX_UNSETTLED_IN_ALL.saturating_sub(self.load.items);
        MAX_UNSETTLED.get().saturating_sub(own).min(of_all).max(MIN_UNSETTLED.saturating_sub(own))
    }

    pub(crate) fn change<T>(
        &mut self,
        id: u32,
        change: impl FnOnce(&mut Subscription) -> T,
    ) -> Option<T> {
        let subscription = Arc::make_mut(self.by_id.get_mut(&id)?);
        let before = subscription.load();
        let outcome = change(subscription);
        let after = subscription.load();
        self.load.items = self.load.items + after.items - before.items;
        self.load.reason_bytes = self.load.reason_bytes + after.reason_bytes - before.reason_bytes;
        Some(outcome)
    }

    pub(crate) fn give_an_owner(&mut self, topic: &str, name: &str, owner: &str) {
        if let Some(id) = self.named(topic, name).map(|subscription| subscription.id) {
            self.change(id, |subscription| _ = subscription.owner.get_or_insert(owner.into()));
        }
    }

    fn insert(&mut self, subscription: Subscription) {
        self.load.items += subscription.load().items;
        self.load.reason_bytes += subscription.load().reason_bytes;
        self.by_name
            .insert((subscription.topic.clone(), subscription.name.clone()), subscription.id);
        self.by_id.insert(subscription.id, Arc::new(subscription));
    }

    fn delete(&mut self, id: u32) {
        self.change(id, |subscription| subscription.forget(|_| true));
        let Some(gone) = self.by_id.remove(&id) else { return };
        self.by_name.remove(&(gone.topic.clone(), gone.name.clone()));
        self.deleted.insert(hash_name(&gone.topic, &gone.name));
    }

    pub(crate) fn to_stored(&self) -> Option<stored::Subscriptions> {
        (self.last_id > 0).then(|| stored::Subscriptions {
            last_id: self.last_id,
            all: self.iter().map(|it| it.to_stored()).collect(),
            deleted: self.deleted.to_stored(),
            latest_batch: self.latest_batch,
            dead_letter_topics: self.dead_letter_topics.iter().map(|id| id.0).collect(),
            dead_letter_sources: self
                .dead_letter_sources
                .iter()
                .map(|(id, source)| stored::DeadLetterSource {
                    dead_letter_topic: id.0,
                    source: source.to_string(),
                })
                .collect(),
        })
    }

    pub(crate) fn from_stored(stored: stored::Subscriptions) -> Self {
        let mut subscriptions = Self {
            last_id: stored.last_id,
            deleted: DeletedNames::from_stored(stored.deleted),
            latest_batch: stored.latest_batch,
            dead_letter_topics: stored.dead_letter_topics.into_iter().map(TopicId).collect(),
            dead_letter_sources: stored
                .dead_letter_sources
                .into_iter()
                .map(|link| (TopicId(link.dead_letter_topic), Arc::<str>::from(link.source)))
                .collect(),
            ..Self::default()
        };
        for subscription in stored.all {
            subscriptions.insert(Subscription::from_stored(subscription));
        }
        subscriptions
    }
}

impl ShardState {
    /// The partitions of the topic of this name. There are none if it does not exist.
    pub fn partitions_named(&self, name: &str) -> impl Iterator<Item = &Partition> + use<'_> {
        self.topic(name).into_iter().flat_map(|topic| self.topics.partitions_of(topic))
    }

    /// Each lane of a subscription, with the offset before which its records end.
    pub fn cursors_of<'a>(
        &'a self,
        subscription: &'a Subscription,
    ) -> impl Iterator<Item = (&'a Partition, Offset)> {
        let redrives =
            subscription.cursors.iter().filter_map(|(id, lane)| Some((lane.redrive_end?, id)));
        let redrives = redrives.filter_map(|(end, id)| Some((self.topics.get(*id)?, end)));
        self.partitions_named(&subscription.topic).map(|it| (it, it.end)).chain(redrives)
    }

    /// The name of the topic that a partition belongs to, if that has a subscription.
    pub fn subscribed_name(&self, partition: PartitionId) -> Option<&Arc<str>> {
        self.subscriptions.by_id.get_min()?;
        let name = &self.topics.get(partition)?.topic.name;
        self.subscriptions.of_topic(name).next().map(|_| name)
    }

    pub(crate) fn note_latest_batch(&mut self, topic: PartitionId, first: Offset, request: &[u8]) {
        if self.subscribed_name(topic).is_some() {
            self.subscriptions.latest_batch = Some(LatestBatch::new(topic, first, request));
        }
    }

    pub(crate) fn change_subscription(
        &mut self,
        entry: LogIndex,
        change: &SubscriptionChange,
    ) -> Result<Applied, Refusal> {
        let SubscriptionChange { topic, name, kind, .. } = change;
        let Some(known) = self.subscriptions.named(topic, name).cloned() else {
            return match kind {
                Some(Kind::Put(settings)) => self.subscribe(entry, change, settings),
                Some(Kind::Ensure(settings)) if !self.subscriptions.was_deleted(topic, name) => {
                    self.subscribe(entry, change, settings)
                }
                _ => Err(Refusal::NoSuchSubscription),
            };
        };
        let mut changed = Subscription::clone(&known);
        match kind {
            Some(Kind::Put(settings))
                if settings.ordered_by_key != known.settings.ordered_by_key =>
            {
                return Err(Refusal::OrderChanged);
            }
            Some(Kind::Put(settings)) => changed.configure(settings.clone()),
            Some(Kind::Ensure(settings)) if change.replaces_tags => {
                let tags = settings.tags.clone();
                changed.configure(SubscriptionSettings { tags, ..(*known.settings).clone() });
            }
            Some(Kind::Ensure(_)) | None => return Ok(Applied::Done),
            Some(Kind::Reset(_)) => self.reset(&mut changed, change),
            Some(Kind::Redrive(_)) => self.redrive(&mut changed),
            Some(Kind::Delete(_)) => {
                self.subscriptions.delete(known.id);
                return Ok(Applied::Done);
            }
        }
        changed.revision = entry.0;
        self.subscriptions.change(known.id, |subscription| *subscription = changed);
        Ok(Applied::Done)
    }

    fn subscribe(
        &mut self,
        entry: LogIndex,
        change: &SubscriptionChange,
        settings: &SubscriptionSettings,
    ) -> Result<Applied, Refusal> {
        let id = self.subscriptions.last_id.checked_add(1);
        let id = id.filter(|_| self.subscriptions.by_id.len() < MAX_SUBSCRIPTIONS.get());
        let mut subscription = Subscription::from_stored(stored::Subscription {
            id: id.ok_or(Refusal::TooManySubscriptions)?,
            topic: change.topic.clone(),
            name: change.name.clone(),
            settings: Some(settings.clone()),
            revision: entry.0,
            owner: change.owner.clone(),
            ..stored::Subscription::default()
        });
        self.reset(&mut subscription, change);
        self.subscriptions.last_id = subscription.id;
        self.subscriptions.insert(subscription);
        Ok(Applied::Done)
    }

    fn reset(&self, subscription: &mut Subscription, change: &SubscriptionChange) {
        let mut starts = subscription.positions();
        starts
            .extend(change.starts.iter().map(|it| (PartitionId(it.partition), Offset(it.offset))));
        let redrives = BTreeSet::from_iter(
            subscription.cursors.iter().filter(|it| it.1.redrive_end.is_some()).map(|it| *it.0),
        );
        let unfinished = subscription.forget(|lane| redrives.contains(&lane));
        subscription.forget(|_| true);
        subscription.epoch = change.epoch;
        let counts = &mut subscription.counts;
        (counts.missed, counts.has_seen_erasure) = (0, false);
        // A redrive that was under way is undone, so that its dead letters can be redriven again.
        counts.dead_letters += unfinished + std::mem::take(&mut counts.redriven);
        for (id, start) in &starts {
            if let Some(lane) =
                subscription.cursors.get_mut(id).filter(|lane| lane.redrive_end.is_some())
            {
                *lane = PartitionCursor { next: *start, redrive_end: Some(*start) };
            }
        }
        for topic in self.partitions_named(&subscription.topic) {
            let start = starts.get(&topic.id).copied().unwrap_or_default();
            let lane =
                PartitionCursor { next: start.clamp(topic.first, topic.end), redrive_end: None };
            subscription.cursors.insert(topic.id, lane);
        }
    }

    fn redrive(&self, subscription: &mut Subscription) {
        for topic in subscription.cursors.clone().keys().filter_map(|id| self.topics.get(*id)) {
            let lane = &mut subscription.cursors[&topic.id];
            lane.redrive_end = lane.redrive_end.map(|_| topic.end);
        }
        let has_any = subscription.cursors.values().any(|it| it.redrive_end > Some(it.next));
        let counts = &mut subscription.counts;
        let dead_letters = std::mem::take(&mut counts.dead_letters);
        if has_any { counts.redriven += dead_letters } else { counts.missed += dead_letters }
    }

    /// A subscription is about to put dead letters at the end of this topic. A redrive must find them
    /// there, whatever its settings say by then.
    pub(crate) fn note_dead_letters(&mut self, subscription: u32, topic: &str) {
        let Some(topic) = self.topics.partition_named(topic) else { return };
        self.subscriptions.change(subscription, |subscription| {
            if topic.topic.name != subscription.topic {
                let lane = PartitionCursor { next: topic.end, redrive_end: Some(topic.end) };
                subscription.cursors.entry(topic.id).or_insert(lane);
            }
        });
    }

    /// From version 3 on, a choice that was made before the erasure no longer leases its records.
    pub(crate) fn note_erasure(&mut self, entry: LogIndex, topic: &str) {
        let outdates_choices = self.version >= Version::THIRD;
        for id in Vec::from_iter(self.subscriptions.of_topic(topic).map(|it| it.id)) {
            self.subscriptions.change(id, |subscription| {
                subscription.counts.has_seen_erasure = true;
                if outdates_choices {
                    subscription.revision = entry.0;
                }
            });
        }
    }

    pub(crate) fn drop_unsettled(&mut self, entry: LogIndex, removed: &stored::RemovedRecords) {
        let clock_ms = self.retention.clock_ms();
        let reason_bytes = self.subscriptions.load.reason_bytes;
        for of in &removed.subscriptions {
            self.subscriptions.change(of.subscription, |subscription| {
                for record in &of.records {
                    subscription
                        .drop_removed(RecordId::new(record.partition, record.offset), clock_ms);
                }
            });
        }
        // The snapshot of a boundary since the erasure has the reasons, so the cleaner must pass this too.
        if self.subscriptions.load.reason_bytes < reason_bytes && self.erasures.len() > 0 {
            self.cleaning.last_erasure = entry.0;
        }
    }

    /// Counts what the subscriptions lose with the partitions of a topic that is about to be deleted.
    pub(crate) fn close_cursors(&mut self, entry: LogIndex, deleted: &Topic) {
        let name = &*deleted.name;
        let affected = self.subscriptions.iter().filter(|it| {
            &*it.topic == name
                || it.settings.dead_letter_topic == name
                || it.cursors.keys().any(|lane| deleted.has_partition(*lane))
        });
        for id in Vec::from_iter(affected.map(|it| it.id)) {
            self.subscriptions.change(id, |subscription| {
                let mut missed = subscription.forget(|lane| deleted.has_partition(lane));
                for topic in self.topics.partitions_of(deleted) {
                    let lane = subscription.cursors.remove(&topic.id).unwrap_or_default();
                    if &*subscription.topic == name {
                        missed += topic.end.0.saturating_sub(lane.next.0);
                    } else if lane.redrive_end > Some(lane.next) {
                        missed += std::mem::take(&mut subscription.counts.redriven);
                    }
                }
                if subscription.settings.dead_letter_topic == name {
                    subscription.counts.dead_letters = 0;
                }
                subscription.counts.missed += missed;
                subscription.revision = entry.0;
            });
        }
        self.subscriptions.dead_letter_topics.remove(&deleted.id);
    }
}
