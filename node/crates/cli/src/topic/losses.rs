//! What a change of a topic's retention would delete.
//!
//! Scripts set retention as a matter of course, so they need `--yes` only for a change that would
//! delete records now or within hours. A person is also asked about a change that would delete them
//! later.

use std::time::Duration;

use anyhow::Result;
use raftlog_client::{Client, Reason, Selection, Start, Topic, TopicDetails, TopicSettings};
use raftlog_state::default_dead_letter_topic;

use crate::consent::Consent;
use crate::output::say;
use crate::topic::{records, selection};

/// A record that would expire within this time counts as deleted by the change.
const SOON: Duration = Duration::from_hours(12);

/// What a change makes stricter than it was.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Tightening {
    max_age_ms: Option<u64>,
    max_bytes: Option<u64>,
    /// The nodes' limits come to apply, and a client does not know them.
    takes_nodes_limits: bool,
    /// The change turns compaction on, or keeps tombstones for less long.
    compacts: bool,
}

impl Tightening {
    fn of(old: &TopicSettings, new: &TopicSettings) -> Self {
        let limit = |limit: Option<u64>| limit.filter(|&limit| limit > 0).unwrap_or(u64::MAX);
        let lower = |old, new: Option<u64>| new.filter(|_| limit(new) < limit(old));
        Self {
            max_age_ms: lower(old.max_age_ms, new.max_age_ms),
            max_bytes: lower(old.max_bytes, new.max_bytes),
            takes_nodes_limits: new.node_retention && !old.node_retention,
            compacts: (new.compact() && !old.compact())
                || (old.compact()
                    && lower(old.keep_tombstones_ms, new.keep_tombstones_ms).is_some()),
        }
    }
}

/// Says what the change would delete, and asks for consent if that is worth a question.
pub async fn confirm(
    client: &Client,
    topic: &TopicDetails,
    new: &TopicSettings,
    consent: Consent,
) -> Result<()> {
    let old = topic.settings.unwrap_or_default();
    let tightening = Tightening::of(&old, new);
    if tightening == Tightening::default() {
        return Ok(());
    }
    let mut must_ask = describe(client, topic, tightening).await?;
    // A default dead-letter topic has one partition for the dead letters of all.
    let partitions = topic.partitions.len() as u64;
    let max_bytes = tightening.max_bytes.map(|bytes| bytes.saturating_mul(partitions));
    for dead_letter_topic in dead_letter_topics_that_follow(client, topic).await? {
        let tightening = Tightening { max_bytes, compacts: false, ..tightening };
        must_ask |= describe(client, &dead_letter_topic, tightening).await?;
    }
    if must_ask && new.compact() && !old.compact() && partitions > 1 {
        say!(
            "If partitions were added, a key's older records are in another one, where no tombstone reaches them."
        );
    }
    if must_ask { consent.confirm().await } else { Ok(()) }
}

/// Says what the change would delete in one topic, and returns whether that is worth a question.
async fn describe(client: &Client, topic: &TopicDetails, tightening: Tightening) -> Result<bool> {
    let name = &topic.name;
    let amount = client.measure_topic(name, Selection::default()).await?;
    if amount.records == 0 || tightening == Tightening::default() {
        return Ok(false);
    }
    if !tightening.takes_nodes_limits && !tightening.compacts {
        let lost = records_past_limits(client, topic, tightening).await?;
        if lost > 0 {
            say!(
                "This deletes about {lost} of the {} in {name}, now or within hours.",
                records(&amount)
            );
            return Ok(true);
        } else if !Consent::can_ask() {
            return Ok(false);
        }
    }
    say!("This applies to the {} in {name} too, and may delete any of them.", records(&amount));
    Ok(true)
}

/// Estimates how many records the new limits delete within [`SOON`].
async fn records_past_limits(
    client: &Client,
    topic: &TopicDetails,
    limits: Tightening,
) -> Result<u64> {
    let soon_ms = jiff::Timestamp::now().as_millisecond() + SOON.as_millis() as i64;
    let mut lost = 0;
    for (number, partition) in (0..).zip(&topic.partitions) {
        let measure = |before| client.measure_topic(&topic.name, selection(Some(number), before));
        let all = measure(None).await?;
        let excess_bytes = limits.max_bytes.map_or(0, |limit| all.bytes.saturating_sub(limit));
        let too_many =
            oldest_records_within(client, &topic.name, number, partition, excess_bytes).await?;
        let Some(max_age_ms) = limits.max_age_ms.filter(|_| all.records > 0) else {
            lost += too_many;
            continue;
        };
        let oldest_kept = Start::TimestampMs(soon_ms.saturating_sub_unsigned(max_age_ms));
        let max_records = 1;
        let too_old = match client.read(&partition.name, oldest_kept, max_records).await {
            // An administrator need not be allowed to read.
            Err(error) if error.reason() == Some(Reason::PermissionDenied) => all.records,
            page => match page?.records.first() {
                Some(first) => measure(Some(first.offset)).await?.records,
                None => all.records,
            },
        };
        lost += too_many.max(too_old);
    }
    Ok(lost)
}

/// How many of a partition's oldest records take no more than `bytes`. An average would not do, since packed
/// records are many times smaller than plain ones.
async fn oldest_records_within(
    client: &Client,
    topic: &str,
    number: u32,
    partition: &Topic,
    bytes: u64,
) -> Result<u64> {
    let mut records = 0;
    let mut candidates = partition.first_offset + 1..partition.end_offset;
    while bytes > 0 && !candidates.is_empty() {
        let before = candidates.start.midpoint(candidates.end);
        let amount = client.measure_topic(topic, selection(Some(number), Some(before))).await?;
        if amount.bytes <= bytes {
            records = amount.records;
            candidates.start = before + 1;
        } else {
            candidates.end = before;
        }
    }
    Ok(records)
}

/// The dead-letter topics whose retention changes with that of `source`. A topic whose `max_age` differs
/// from its source's has been given limits of its own, and does not follow.
async fn dead_letter_topics_that_follow(
    client: &Client,
    source: &TopicDetails,
) -> Result<Vec<TopicDetails>> {
    let max_age = |topic: &TopicDetails| topic.settings.and_then(|settings| settings.max_age_ms);
    let mut following = Vec::new();
    for details in client.subscriptions(Some(&source.name)).await? {
        let subscription = details.settings.unwrap_or_default();
        let name = subscription.dead_letter_topic;
        if name == default_dead_letter_topic(&source.name, &subscription.name)
            || name.starts_with(raftlog_state::ROCKETMQ_DEAD_LETTER_PREFIX)
        {
            match client.topic_details(&name).await {
                Err(error) if error.reason() == Some(Reason::TopicNotFound) => {}
                topic => following.push(topic?),
            }
        }
    }
    following.retain(|topic| max_age(topic) == max_age(source));
    Ok(following)
}
