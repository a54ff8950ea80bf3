//! The subscriptions, through which workers share a topic's records.
//!
//! A worker gets a record under a *lease*, and then *settles* it: it acknowledges the record, asks for a
//! retry, or rejects it. If the lease runs out first, the record goes to another worker. After its last
//! attempt the record is copied to a dead-letter topic.
//!
//! Leases go through the log, and **a record goes out only once its lease is committed**. So attempts, order
//! and leases survive a change of leader, and a deposed leader leases nothing.
//!
//! A subscription belongs to a topic's name. It may be older than the topic, and outlives the topic.

mod changes;
pub(crate) mod dead_letter_topics;
pub(crate) mod lease_batch;
mod records;
mod subscription;
#[cfg(test)]
mod tests;

use std::ops::Bound;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use raftlog_core::{Offset, PartitionId};
pub use records::{Blocked, OrderKey, RecordId, Unsettled};
use subscription::Load;
pub use subscription::{PartitionCursor, Subscription};
use twox_hash::XxHash3_64;

use crate::ShardState;
use crate::entry::append::AppendCommand;
use crate::limits::{
    MAX_DELETED_SUBSCRIPTIONS, MAX_UNSETTLED, MAX_UNSETTLED_IN_ALL, MIN_UNSETTLED,
};
use crate::recent::DeletedNames;
use crate::stored::{self, LatestBatch};
use crate::topics::{Partition, TopicId};

/// A topic's name, and a subscription's.
type Name = (Arc<str>, Arc<str>);

#[derive(Clone, Default)]
pub struct Subscriptions {
    by_id: OrdMap<u32, Arc<Subscription>>,
    by_name: OrdMap<Name, u32>,
    last_id: u32,
    deleted: DeletedNames<MAX_DELETED_SUBSCRIPTIONS>,
    latest_batch: Option<LatestBatch>,
    /// The topics that have been given dead letters.
    pub(crate) dead_letter_topics: OrdSet<TopicId>,
    /// The dead-letter topics that follow another topic's retention, each with that topic's name.
    dead_letter_sources: OrdSet<(TopicId, Arc<str>)>,
    /// Of all subscriptions together.
    load: Load,
}

fn hash_name(topic: &str, name: &str) -> u64 {
    XxHash3_64::oneshot(format!("{topic}\n{name}").as_bytes())
}

impl LatestBatch {
    pub fn new(partition: PartitionId, first: Offset, batch: &AppendCommand<'_>) -> Self {
        Self { partition: partition.0, first_offset: first.0, hash: batch.identity() }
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

    /// The subscriptions whose topic and name sort after these, in order.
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
        self.after(topic, "").take_while(move |subscription| &*subscription.topic == topic)
    }

    pub(crate) fn any_is_ordered_by_key(&self, topic: &str) -> bool {
        self.of_topic(topic).any(|subscription| subscription.settings.ordered_by_key)
    }

    pub fn was_deleted(&self, topic: &str, name: &str) -> bool {
        self.deleted.contains(hash_name(topic, name))
    }

    pub fn has_unsettled(&self) -> bool {
        self.load.items > 0
    }

    /// How many more records a subscription may lease from its cursors, or keys it may block.
    pub fn room_of(&self, subscription: &Subscription) -> usize {
        let own = subscription.load().items;
        let shared_room = MAX_UNSETTLED_IN_ALL.saturating_sub(self.load.items);
        let own_room = MAX_UNSETTLED.get().saturating_sub(own);
        let guaranteed_room = MIN_UNSETTLED.saturating_sub(own);
        own_room.min(shared_room).max(guaranteed_room)
    }

    /// Every change to a subscription goes through here, which keeps the total load right.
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
        self.change(id, Subscription::forget_all);
        let Some(gone) = self.by_id.remove(&id) else { return };
        self.by_name.remove(&(gone.topic.clone(), gone.name.clone()));
        self.deleted.insert(hash_name(&gone.topic, &gone.name));
    }

    pub(crate) fn to_stored(&self) -> Option<stored::Subscriptions> {
        let stored_link = |(id, source): &(TopicId, Arc<str>)| stored::DeadLetterSource {
            dead_letter_topic: id.0,
            source: source.to_string(),
        };
        (self.last_id > 0).then(|| stored::Subscriptions {
            last_id: self.last_id,
            all: self.iter().map(|subscription| subscription.to_stored()).collect(),
            deleted: self.deleted.to_stored(),
            latest_batch: self.latest_batch,
            dead_letter_topics: self.dead_letter_topics.iter().map(|id| id.0).collect(),
            dead_letter_sources: self.dead_letter_sources.iter().map(stored_link).collect(),
        })
    }

    pub(crate) fn from_stored(stored: stored::Subscriptions) -> Self {
        let links = stored.dead_letter_sources.into_iter();
        let links =
            links.map(|link| (TopicId(link.dead_letter_topic), Arc::<str>::from(link.source)));
        let mut subscriptions = Self {
            last_id: stored.last_id,
            deleted: DeletedNames::from_stored(stored.deleted),
            latest_batch: stored.latest_batch,
            dead_letter_topics: stored.dead_letter_topics.into_iter().map(TopicId).collect(),
            dead_letter_sources: links.collect(),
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

    /// Each partition that a subscription reads, with the offset at which it must stop there.
    pub fn cursors_of<'a>(
        &'a self,
        subscription: &'a Subscription,
    ) -> impl Iterator<Item = (&'a Partition, Offset)> {
        let own =
            self.partitions_named(&subscription.topic).map(|partition| (partition, partition.end));
        let redrives = subscription.cursors.iter().filter_map(|(id, cursor)| {
            let end = cursor.redrive_end?;
            Some((self.topics.get(*id)?, end))
        });
        own.chain(redrives)
    }

    /// The name of the topic that a partition belongs to, if that topic has a subscription.
    pub fn subscribed_name(&self, partition: PartitionId) -> Option<&Arc<str>> {
        if self.subscriptions.by_id.is_empty() {
            return None;
        }
        let name = &self.topics.get(partition)?.topic.name;
        self.subscriptions.of_topic(name).next().map(|_| name)
    }

    /// The leader may choose leases for a batch that is not applied yet. This lets the state check the guess.
    pub(crate) fn note_latest_batch(
        &mut self,
        partition: PartitionId,
        first: Offset,
        batch: &AppendCommand<'_>,
    ) {
        if self.subscribed_name(partition).is_some() {
            self.subscriptions.latest_batch = Some(LatestBatch::new(partition, first, batch));
        }
    }
}
