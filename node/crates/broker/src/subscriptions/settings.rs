//! A subscription's settings: their defaults and their limits.

use std::collections::BTreeSet;

use raftlog_proto::{Failure, limits};
use raftlog_state::stored::SubscriptionSettings;
use raftlog_state::subscription_defaults::{
    DEFAULT_ATTEMPTS, DEFAULT_BACKOFF_MS, DEFAULT_LEASE_MS,
};
use raftlog_state::subscriptions::Subscription;
use raftlog_state::{ShardState, default_dead_letter_topic};

use crate::consume::Start;
use crate::metadata::check_names_the_topic;

const MIN_LEASE_MS: u32 = 100;
const MAX_LEASE_MS: u32 = 12 * 3600 * 1000;
const MAX_BACKOFF_STEPS: usize = 100;
const MAX_TAGS: usize = 100;

/// A subscription as a caller asks for it.
#[derive(Clone)]
pub struct SubscriptionPlan {
    pub topic: String,
    pub name: String,
    /// Zero and empty ask for the defaults.
    pub settings: SubscriptionSettings,
    /// Where the subscription begins if it is new.
    pub start: Start,
    /// The dead-letter topic is the one that the caller's protocol prescribes, so the caller needs
    /// no right to it.
    pub is_conventional: bool,
    /// In a worker's plan: the tags replace those of a subscription that exists.
    pub replaces_tags: bool,
}

impl SubscriptionPlan {
    pub fn new(topic: &str, name: &str) -> Self {
        Self {
            topic: topic.to_owned(),
            name: name.to_owned(),
            settings: SubscriptionSettings::default(),
            start: Start::Earliest,
            is_conventional: false,
            replaces_tags: false,
        }
    }

    /// Whether a worker can use the subscription as it is.
    pub(super) fn is_met_by(&self, subscription: &Subscription) -> bool {
        // A subscription's tags are sorted, and have no repeats.
        let has_same_tags =
            || BTreeSet::from_iter(&self.settings.tags).into_iter().eq(&subscription.settings.tags);
        !self.replaces_tags || has_same_tags()
    }

    /// Checks the plan by itself, and fills in the defaults.
    pub(super) fn complete(&mut self) -> Result<(), Failure> {
        let Self { topic, name, settings, .. } = self;
        limits::check_name("topic", topic)?;
        limits::check_name("name", name)?;
        limits::check_size("tags", settings.tags.len(), MAX_TAGS, "tags")?;
        for tag in &settings.tags {
            limits::check_size("tags", tag.len(), limits::TAG_BYTES, "bytes")?;
        }
        check_lease("lease_ms", settings.lease_ms)?;
        limits::check_size("backoff_ms", settings.backoff_ms.len(), MAX_BACKOFF_STEPS, "steps")?;
        settings.backoff_ms.iter().try_for_each(|&ms| check_pause("backoff_ms", ms))?;

        settings.tags.sort_unstable();
        settings.tags.dedup();
        if settings.lease_ms == 0 {
            settings.lease_ms = DEFAULT_LEASE_MS;
        }
        if settings.max_attempts == 0 {
            settings.max_attempts = DEFAULT_ATTEMPTS;
        }
        if settings.backoff_ms.is_empty() {
            settings.backoff_ms = DEFAULT_BACKOFF_MS.into();
        }
        if settings.dead_letter_topic.is_empty() {
            settings.dead_letter_topic = default_dead_letter_topic(topic, name);
            if settings.dead_letter_topic.len() > limits::NAME_BYTES {
                let problem = "is needed, since TOPIC.NAME.dead would be too long a name";
                return Err(Failure::invalid("dead_letter_topic", problem));
            }
        }
        limits::check_name("dead_letter_topic", &settings.dead_letter_topic)
    }

    /// Checks a complete plan against the topics and subscriptions that exist.
    pub(super) fn check_against(&self, state: &ShardState) -> Result<(), Failure> {
        let dead_letter_topic = self.settings.dead_letter_topic.as_str();
        for (field, name) in
            [("topic", self.topic.as_str()), ("dead_letter_topic", dead_letter_topic)]
        {
            if let Some(partition) = state.partition(name) {
                check_names_the_topic(field, name, &partition.topic)?;
            }
        }
        if state
            .partition(dead_letter_topic)
            .is_some_and(|partition| partition.topic.is_compacted())
        {
            let problem = "is compacted, and would keep only each key's last dead letter";
            return Err(Failure::invalid("dead_letter_topic", problem));
        }
        self.check_no_dead_letter_cycle(state)
    }

    /// A dead-letter topic may have subscriptions with dead-letter topics of their own. No such
    /// chain may lead back to this plan's topic.
    fn check_no_dead_letter_cycle(&self, state: &ShardState) -> Result<(), Failure> {
        let mut seen = BTreeSet::new();
        let mut unvisited = vec![self.settings.dead_letter_topic.as_str()];
        while let Some(topic) = unvisited.pop() {
            // A name such as `orders#3` may become a partition of `orders` later.
            let may_become_own_partition =
                topic.rsplit_once('#').is_some_and(|(prefix, number)| {
                    prefix == self.topic && number.parse::<u32>().is_ok()
                });
            if topic == self.topic || may_become_own_partition {
                let problem = format!(
                    "would bring dead letters back to {topic:?}, where they would fail for ever"
                );
                return Err(Failure::invalid("dead_letter_topic", problem));
            }
            if seen.insert(topic) {
                for subscription in state.subscriptions.of_topic(topic) {
                    unvisited.push(&subscription.settings.dead_letter_topic);
                }
            }
        }
        Ok(())
    }
}

/// Zero asks for the default.
pub(super) fn check_lease(field: &str, ms: u32) -> Result<(), Failure> {
    if ms == 0 || (MIN_LEASE_MS..=MAX_LEASE_MS).contains(&ms) {
        return Ok(());
    }
    Err(Failure::invalid(field, format!("is {ms} ms, and a lease lasts from 100 ms to 12 h")))
}

pub(super) fn check_pause(field: &str, ms: u32) -> Result<(), Failure> {
    limits::check_size(field, ms as usize, limits::DELAY_MS, "ms")
}
