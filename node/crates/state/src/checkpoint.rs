//! The state as a checkpoint stores it.
//!
//! A checkpoint has the form of the *active* version, and not of the newest. Until an upgrade is finished,
//! the binary of the release before may come back and open it. So before version 3, producers and positions
//! go into the fields that version 2 knows.
//!
//! Indexes and totals that follow from the rest are not stored. Each table builds them again as it loads.

use std::sync::Arc;

use crate::archive::Archive;
use crate::dedup::Messages;
use crate::delays::Schedule;
use crate::erasures::Erasures;
use crate::groups::positions::Positions;
use crate::producers::Producers;
use crate::retention::clock::RetentionClock;
use crate::retention::deadlines::Deadlines;
use crate::subscriptions::Subscriptions;
use crate::topics::Topics;
use crate::v2::RetainedBytes;
use crate::version::Version;
use crate::{ShardState, stored, v1};

impl ShardState {
    pub fn to_stored(&self) -> stored::ShardState {
        let (partitions, catalog) = self.topics.to_stored();
        let (sent_messages, ended_batches) = self.messages.to_stored();
        let (producers, topic_producers) = self.producers.to_stored();
        let generations = self.generations.values().map(|generation| (**generation).clone());
        let mut stored = stored::ShardState {
            version: self.version.to_field(),
            partitions,
            catalog: Some(catalog),
            producers,
            topic_producers,
            sent_messages,
            ended_batches,
            retention: Some(self.retention.0.clone()),
            schedule: Some(self.schedule.to_stored()),
            cleaning: Some(self.cleaning),
            erasures: self.erasures.to_stored(),
            retained_bytes: (self.version == Version::SECOND)
                .then(|| self.retained_bytes.0.clone()),
            generations: generations.collect(),
            subscriptions: self.subscriptions.to_stored(),
            ..stored::ShardState::default()
        };
        if self.version >= Version::THIRD {
            stored.limits = Some(self.limits);
            stored.groups = self.positions.to_stored();
            stored.archive = Some(self.archive.to_stored());
            stored.deadlines = Some(self.deadlines.0.clone());
        } else {
            stored.positions = self.positions.to_stored_before_v3(&self.topics);
        }
        v1::strip_later_fields(self.version, &mut stored);
        stored
    }

    pub fn from_stored(stored: stored::ShardState) -> Self {
        let topics = Topics::from_stored(stored.partitions, stored.catalog.unwrap_or_default());
        let producers = match stored.limits {
            Some(_) => Producers::from_stored(stored.topic_producers),
            None => Producers::from_stored_before_v3(stored.producers),
        };
        let mut positions = Positions::from_stored(stored.groups);
        positions.load_stored_before_v3(stored.positions, &topics);
        let by_group =
            |generation: stored::Generation| (generation.group.clone(), Arc::new(generation));
        Self {
            topics,
            producers,
            positions,
            limits: stored.limits.unwrap_or_default(),
            version: Version::from_field(stored.version),
            retention: RetentionClock(stored.retention.unwrap_or_default()),
            schedule: Schedule::from_stored(stored.schedule.unwrap_or_default()),
            cleaning: stored.cleaning.unwrap_or_default(),
            erasures: Erasures::from_stored(stored.erasures),
            deadlines: Deadlines(stored.deadlines.unwrap_or_default()),
            archive: Archive::from_stored(stored.archive.unwrap_or_default()),
            retained_bytes: RetainedBytes(stored.retained_bytes.unwrap_or_default()),
            generations: stored.generations.into_iter().map(by_group).collect(),
            messages: Messages::from_stored(stored.sent_messages, stored.ended_batches),
            subscriptions: Subscriptions::from_stored(stored.subscriptions.unwrap_or_default()),
        }
    }
}
