//! What changes a subscription other than its leases: an operator's request, or the loss of records.
//!
//! Whatever the subscription can no longer deliver is added to its count of *missed* records. Most changes
//! also make a new revision, so that the state ignores leases that the leader chose before the change.

use std::collections::BTreeSet;

use raftlog_core::{LogIndex, Offset, PartitionId};

use crate::ShardState;
use crate::limits::MAX_SUBSCRIPTIONS;
use crate::outcome::Refusal;
use crate::stored::subscription_change::Kind;
use crate::stored::{self, SubscriptionChange, SubscriptionSettings};
use crate::subscriptions::records::RecordId;
use crate::subscriptions::subscription::{PartitionCursor, Subscription};
use crate::topics::Topic;
use crate::version::Version;

/// An operator's requests.
impl ShardState {
    pub(crate) fn change_subscription(
        &mut self,
        entry: LogIndex,
        change: &SubscriptionChange,
    ) -> Result<(), Refusal> {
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
            Some(Kind::Put(settings)) => {
                if settings.ordered_by_key != known.settings.ordered_by_key {
                    return Err(Refusal::OrderChanged);
                }
                changed.configure(settings.clone());
            }
            Some(Kind::Ensure(settings)) if change.replaces_tags => {
                let tags = settings.tags.clone();
                changed.configure(SubscriptionSettings { tags, ..(*known.settings).clone() });
            }
            Some(Kind::Ensure(_)) | None => return Ok(()),
            Some(Kind::Reset(_)) => self.reset(&mut changed, change),
            Some(Kind::Redrive(_)) => self.redrive(&mut changed),
            Some(Kind::Delete(_)) => {
                self.subscriptions.delete(known.id);
                return Ok(());
            }
        }
        changed.revision = entry.0;
        self.subscriptions.change(known.id, |subscription| *subscription = changed);
        Ok(())
    }

    fn subscribe(
        &mut self,
        entry: LogIndex,
        change: &SubscriptionChange,
        settings: &SubscriptionSettings,
    ) -> Result<(), Refusal> {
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
        Ok(())
    }

    /// Ends all leases. Each cursor goes to where the change says, or else to its oldest record that is not
    /// settled.
    fn reset(&self, subscription: &mut Subscription, change: &SubscriptionChange) {
        let mut starts = subscription.positions();
        for start in &change.starts {
            starts.insert(PartitionId(start.partition), Offset(start.offset));
        }
        let redrives = subscription.cursors.iter().filter(|(_, cursor)| cursor.is_for_redrives());
        let redrives = BTreeSet::from_iter(redrives.map(|(partition, _)| *partition));
        let unfinished = subscription.forget(|partition| redrives.contains(&partition));
        subscription.forget_all();
        subscription.epoch = change.epoch;
        let counts = &mut subscription.counts;
        counts.missed = 0;
        counts.has_seen_erasure = false;
        // A redrive that was under way is undone, so that its dead letters can be redriven again.
        counts.dead_letters += unfinished + std::mem::take(&mut counts.redriven);
        for (partition, start) in &starts {
            if let Some(cursor) = subscription.cursors.get_mut(partition)
                && cursor.is_for_redrives()
            {
                *cursor = PartitionCursor::awaiting_redrive(*start);
            }
        }
        for partition in self.partitions_named(&subscription.topic) {
            let start = starts.get(&partition.id).copied().unwrap_or_default();
            let next = start.clamp(partition.first, partition.end);
            subscription.cursors.insert(partition.id, PartitionCursor { next, redrive_end: None });
        }
    }

    /// Lets the cursors in the dead-letter topics go on to those topics' present ends.
    fn redrive(&self, subscription: &mut Subscription) {
        for partition in subscription.cursors.clone().keys().filter_map(|id| self.topics.get(*id)) {
            let cursor = &mut subscription.cursors[&partition.id];
            if cursor.is_for_redrives() {
                cursor.redrive_end = Some(partition.end);
            }
        }
        let dead_letters = std::mem::take(&mut subscription.counts.dead_letters);
        if subscription.is_redriving() {
            subscription.counts.redriven += dead_letters;
        } else {
            subscription.counts.missed += dead_letters;
        }
    }
}

/// What follows from changes in a subscription's topics.
impl ShardState {
    /// A subscription is about to put dead letters at the end of this partition. A redrive must find them
    /// there, whatever the subscription's settings say by then.
    pub(crate) fn note_dead_letters(&mut self, subscription: u32, partition: &str) {
        let Some(partition) = self.topics.partition_named(partition) else { return };
        self.subscriptions.change(subscription, |subscription| {
            if partition.topic.name != subscription.topic {
                let cursor = PartitionCursor::awaiting_redrive(partition.end);
                subscription.cursors.entry(partition.id).or_insert(cursor);
            }
        });
    }

    /// From version 3 on, a choice that was made before the erasure no longer leases its records.
    pub(crate) fn tell_subscriptions_of_erasure(&mut self, entry: LogIndex, topic: &str) {
        let outdates_choices = self.version >= Version::THIRD;
        let affected = self.subscriptions.of_topic(topic);
        for id in Vec::from_iter(affected.map(|subscription| subscription.id)) {
            self.subscriptions.change(id, |subscription| {
                subscription.counts.has_seen_erasure = true;
                if outdates_choices {
                    subscription.revision = entry.0;
                }
            });
        }
    }

    pub(crate) fn drop_unsettled(&mut self, entry: LogIndex, removed: &stored::RemovedRecords) {
        // The log may have passed the erasure already, and its snapshot have the reasons that go now.
        if !self.erasures.is_empty() {
            self.start_deadline(entry);
        }
        let clock_ms = self.retention.clock_ms();
        let reason_bytes_before = self.subscriptions.load.reason_bytes;
        for of_subscription in &removed.subscriptions {
            self.subscriptions.change(of_subscription.subscription, |subscription| {
                for record in &of_subscription.records {
                    subscription
                        .drop_removed(RecordId::new(record.partition, record.offset), clock_ms);
                }
            });
        }
        // A worker's reason may quote an erased record, and the snapshot at a boundary since the erasure
        // still has the reason. So the cleaner must pass this entry too.
        let has_dropped_reasons = self.subscriptions.load.reason_bytes < reason_bytes_before;
        if has_dropped_reasons && !self.erasures.is_empty() {
            self.cleaning.last_erasure = entry.0;
        }
    }

    /// Counts what the subscriptions lose with the partitions of a topic that is about to be deleted.
    pub(crate) fn close_cursors(&mut self, entry: LogIndex, deleted: &Topic) {
        let name = &*deleted.name;
        let affected = self.subscriptions.iter().filter(|subscription| {
            &*subscription.topic == name
                || subscription.settings.dead_letter_topic == name
                || subscription.cursors.keys().any(|partition| deleted.has_partition(*partition))
        });
        for id in Vec::from_iter(affected.map(|subscription| subscription.id)) {
            self.subscriptions.change(id, |subscription| {
                let mut missed = subscription.forget(|partition| deleted.has_partition(partition));
                for partition in self.topics.partitions_of(deleted) {
                    let cursor = subscription.cursors.remove(&partition.id).unwrap_or_default();
                    if &*subscription.topic == name {
                        missed += partition.end.0.saturating_sub(cursor.next.0);
                    } else if cursor.is_redriving() {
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
