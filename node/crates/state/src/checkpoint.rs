//! The state's stored form.

use std::sync::Arc;

use crate::dedup::Messages;
use crate::delays::Schedule;
use crate::erasures::Erasures;
use crate::groups::Positions;
use crate::producers::Producers;
use crate::retention::clock::RetentionClock;
use crate::subscriptions::Subscriptions;
use crate::topics::Topics;
use crate::v2::RetainedBytes;
use crate::version::Version;
use crate::{ShardState, stored, v1};

impl ShardState {
    pub fn to_stored(&self) -> stored::ShardState {
        let (topics, catalog) = self.topics.to_stored();
        let (sent_messages, ended_batches) = self.messages.to_stored();
        let (producers, topic_producers) = self.producers.to_stored();
        let has_limits = self.version >= Version::THIRD;
        let mut stored = stored::ShardState {
            limits: has_limits.then_some(self.limits),
            topic_producers,
            groups: if has_limits { self.positions.to_stored() } else { Vec::new() },
            sent_messages,
            ended_batches,
            partitions: topics,
            producers,
            retention: Some(self.retention.0.clone()),
            positions: if has_limits { Vec::new() } else { self.positions_of_version_2() },
            schedule: Some(self.schedule.to_stored()),
            version: self.version.to_field(),
            catalog: Some(catalog),
            cleaning: Some(self.cleaning),
            erasures: self.erasures.to_stored(),
            retained_bytes: (self.version == Version::SECOND)
                .then(|| self.retained_bytes.0.clone()),
            generations: self.generations.values().map(|it| (**it).clone()).collect(),
            subscriptions: self.subscriptions.to_stored(),
        };
        v1::strip_later_fields(self.version, &mut stored);
        stored
    }

    pub fn from_stored(stored: stored::ShardState) -> Self {
        let mut state = Self {
            topics: Topics::from_stored(stored.partitions, stored.catalog.unwrap_or_default()),
            producers: match stored.limits {
                Some(_) => Producers::from_stored(stored.topic_producers),
                None => Producers::of_version_2(stored.producers),
            },
            positions: Positions::from_stored(stored.groups),
            limits: stored.limits.unwrap_or_default(),
            version: Version::from_field(stored.version),
            retention: RetentionClock(stored.retention.unwrap_or_default()),
            schedule: Schedule::from_stored(stored.schedule.unwrap_or_default()),
            cleaning: stored.cleaning.unwrap_or_default(),
            erasures: Erasures::from_stored(stored.erasures),
            retained_bytes: RetainedBytes(stored.retained_bytes.unwrap_or_default()),
            generations: stored
                .generations
                .into_iter()
                .map(|it| (it.group.clone(), Arc::new(it)))
                .collect(),
            messages: Messages::from_stored(stored.sent_messages, stored.ended_batches),
            subscriptions: Subscriptions::from_stored(stored.subscriptions.unwrap_or_default()),
        };
        state.load_positions_of_version_2(stored.positions);
        state
    }
}
