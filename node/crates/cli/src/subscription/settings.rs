//! `subscription create` and `subscription update`.
//!
//! The cluster has one call for both, which replaces all of a subscription's settings. `create`
//! starts from the defaults and `update` from the current settings, and each applies the flags that
//! were given.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use raftlog_client::{Client, Reason, Subscription, SubscriptionDetails, SubscriptionStart};
use raftlog_runtime::config::UsageError;
use raftlog_runtime::config::values::duration;
use raftlog_runtime::format::{counted, listed};
use raftlog_state::default_dead_letter_topic;
use raftlog_state::subscription_defaults::{
    DEFAULT_ATTEMPTS, DEFAULT_BACKOFF_MS, DEFAULT_LEASE_MS,
};

use crate::consent::Consent;
use crate::output::say;
use crate::subscription::{Name, summary};

#[derive(Args, Default, PartialEq)]
pub struct Settings {
    /// Lease each key's records one at a time, in order. It cannot be changed later
    #[arg(long, visible_alias = "ordered")]
    ordered_by_key: bool,
    /// Only records with one of these tags
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<String>,
    /// How long a worker that has gone silent keeps a record [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| millis(text).map(|ms| ms.max(1)))]
    lease: Option<u32>,
    /// After so many deliveries, a record is a dead letter [default: 17]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_attempts: Option<u32>,
    /// The pauses before each retry, of which the last repeats [default: from 1s to 2h]
    #[arg(long, value_name = "DURATION,...", value_delimiter = ',', value_parser = millis)]
    backoff: Vec<u32>,
    /// Where dead letters go [default: TOPIC.SUBSCRIPTION.dead]
    #[arg(long, value_name = "TOPIC")]
    dead_letter_topic: Option<String>,
    /// Begin with the next record that is appended, and not with the oldest
    #[arg(long, conflicts_with = "since")]
    latest: bool,
    /// Begin at this time: 2026-03-01T14:30:00Z, 2026-03-01 (UTC), or 15m ago
    #[arg(long, value_name = "TIME", value_parser = crate::start::since)]
    since: Option<i64>,
}

fn millis(text: &str) -> Result<u32, String> {
    let text = text.trim();
    let is_zero = humantime::parse_duration(text).is_ok_and(|time| time.is_zero());
    let time = if is_zero { Duration::ZERO } else { duration(text)? };
    time.as_millis().try_into().map_err(|_| "it is too long".to_owned())
}

impl Settings {
    /// Changes the settings that are given.
    fn apply_to(&self, subscription: &mut Subscription) {
        subscription.ordered_by_key |= self.ordered_by_key;
        subscription.lease_ms = self.lease.unwrap_or(subscription.lease_ms);
        subscription.max_attempts = self.max_attempts.unwrap_or(subscription.max_attempts);
        if !self.tags.is_empty() {
            subscription.tags = self.tags.clone();
        }
        if !self.backoff.is_empty() {
            subscription.backoff_ms = self.backoff.clone();
        }
        if let Some(topic) = &self.dead_letter_topic {
            subscription.dead_letter_topic = topic.clone();
        }
    }

    fn start(&self) -> Option<SubscriptionStart> {
        let latest = self.latest.then_some(SubscriptionStart::StartAtLatest(true));
        latest.or(self.since.map(SubscriptionStart::StartAtTimeMs))
    }

    /// The flags that are not given, and whose settings `old` has at other values than the defaults.
    fn dropped_from(&self, old: &Subscription) -> Vec<&'static str> {
        let is_own_topic =
            old.dead_letter_topic != default_dead_letter_topic(&old.topic, &old.name);
        let flags = [
            ("--tag", self.tags.is_empty() && !old.tags.is_empty()),
            ("--lease", self.lease.is_none() && old.lease_ms != DEFAULT_LEASE_MS),
            ("--max-attempts", self.max_attempts.is_none() && old.max_attempts != DEFAULT_ATTEMPTS),
            ("--backoff", self.backoff.is_empty() && old.backoff_ms != DEFAULT_BACKOFF_MS),
            ("--dead-letter-topic", self.dead_letter_topic.is_none() && is_own_topic),
        ];
        flags.into_iter().filter(|(_, is_dropped)| *is_dropped).map(|(flag, _)| flag).collect()
    }
}

pub async fn create(
    client: &Client,
    name: Name,
    settings: Settings,
    consent: Consent,
) -> Result<()> {
    let old = match client.describe_subscription(&name.topic, &name.subscription).await {
        Err(error) if error.reason() == Some(Reason::SubscriptionNotFound) => None,
        details => Some(details?),
    };
    let mut new = Subscription {
        topic: name.topic,
        name: name.subscription,
        start: settings.start(),
        ..Subscription::default()
    };
    settings.apply_to(&mut new);
    let Some(details) = old else {
        say!("created {}", summary(&client.put_subscription(new).await?));
        return Ok(());
    };
    let old = details.settings.clone().unwrap_or_default();
    if new.start.is_some() {
        say!("It exists, and stays where it is: `raftlog subscription reset` moves it.");
    }
    let dropped = settings.dropped_from(&old);
    if !dropped.is_empty() {
        say!("There is a subscription {}", summary(&old));
        say!(
            "This puts its {} back to the default. `raftlog subscription update` changes only what you name.",
            listed(&dropped)
        );
    }
    if may_miss_records(&details, &new) || !dropped.is_empty() {
        consent.confirm().await?;
    }
    replace(client, &old, new).await
}

pub async fn update(
    client: &Client,
    name: Name,
    settings: Settings,
    all_tags: bool,
    consent: Consent,
) -> Result<()> {
    if settings.start().is_some() {
        bail!(UsageError(
            "--latest and --since are for a new one: `raftlog subscription reset` moves it".into()
        ));
    } else if settings == Settings::default() && !all_tags {
        bail!(UsageError(
            "give a setting to change: see `raftlog subscription update --help`".into()
        ));
    }
    let details = client.describe_subscription(&name.topic, &name.subscription).await?;
    let old = details.settings.clone().unwrap_or_default();
    let mut new = old.clone();
    if all_tags {
        new.tags.clear();
    }
    settings.apply_to(&mut new);
    if may_miss_records(&details, &new) {
        consent.confirm().await?;
    }
    replace(client, &old, new).await
}

/// Whether the change drops a tag while records wait behind their keys. If so, it tells the user.
fn may_miss_records(details: &SubscriptionDetails, new: &Subscription) -> bool {
    let old_tags = details.settings.as_ref().map_or(&[][..], |old| &old.tags);
    let drops_a_tag = !new.tags.is_empty()
        && (old_tags.is_empty() || old_tags.iter().any(|tag| !new.tags.contains(tag)));
    let may_miss = drops_a_tag && details.blocked_keys > 0;
    if may_miss {
        let keys = counted(details.blocked_keys, "key");
        say!("Records wait behind {keys}. Those that lack the new tags will never be delivered.");
    }
    may_miss
}

async fn replace(client: &Client, old: &Subscription, new: Subscription) -> Result<()> {
    let mut stored = client.put_subscription(new).await?;
    stored.start = old.start;
    say!("{} {}", if stored == *old { "no change to" } else { "updated" }, summary(&stored));
    Ok(())
}
