//! `raftlog subscription`: manages the subscriptions through which workers share a topic.

mod settings;

use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use raftlog_client::{Client, StuckKey, Subscription, SubscriptionDetails};
use raftlog_runtime::format::counted;
use serde_json::{Value, json};
use settings::Settings;

use crate::consent::Consent;
use crate::output::{TextColumns, print, say, table};
use crate::record_format::text_or_base64;
use crate::start::ResetTarget;

#[derive(Subcommand)]
pub enum Action {
    /// Create a subscription, or replace all its settings
    Create {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        consent: Consent,
    },
    /// Change the settings that are given
    Update {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        settings: Settings,
        /// Take records with any tag again
        #[arg(long, conflicts_with = "tags")]
        all_tags: bool,
        #[command(flatten)]
        consent: Consent,
    },
    /// List the subscriptions, with their backlogs
    List {
        /// Only those of this topic
        topic: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show a subscription's settings and progress, and the keys that hold records up
    Describe {
        #[command(flatten)]
        name: Name,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Set where a subscription goes on, and end all its leases and back-offs
    Reset {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        target: ResetTarget,
        #[command(flatten)]
        consent: Consent,
    },
    /// Give a subscription its dead letters again. No other gets them
    Redrive {
        #[command(flatten)]
        name: Name,
    },
    /// Remove a subscription, and stop its workers. Its dead letters stay
    Delete {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
pub struct Name {
    /// The topic, with all its partitions
    pub topic: String,
    /// The subscription's name
    pub subscription: String,
}

pub async fn run(client: Client, action: Action) -> Result<()> {
    match action {
        Action::Create { name, settings, consent } => {
            settings::create(&client, name, settings, consent).await?;
        }
        Action::Update { name, settings, all_tags, consent } => {
            settings::update(&client, name, settings, all_tags, consent).await?;
        }
        Action::List { topic, json } => {
            let all = client.subscriptions(topic.as_deref()).await?;
            print(if json {
                all.iter().map(as_json).collect::<Value>().to_string()
            } else {
                as_table(&all)
            })?;
        }
        Action::Describe { name, json } => {
            let details = client.describe_subscription(&name.topic, &name.subscription).await?;
            print(if json { in_full_json(&details).to_string() } else { in_full_text(&details) })?;
        }
        Action::Reset { name: Name { topic, subscription }, target, consent } => {
            let unsettled = unsettled(&client.describe_subscription(&topic, &subscription).await?);
            say!(
                "{subscription} has {unsettled}. This ends its leases, skips what is before the new place, and repeats what is after it."
            );
            consent.confirm().await?;
            client
                .reset_subscription(&topic, &subscription, target.partition, target.start())
                .await?;
            let backlog = client.describe_subscription(&topic, &subscription).await?.backlog;
            say!("{subscription} has a backlog of {}", counted(backlog, "record"));
        }
        Action::Redrive { name: Name { topic, subscription } } => {
            let records = client.redrive(&topic, &subscription).await?;
            if records == 0 {
                say!("{subscription} has no dead letter to redrive");
            } else {
                say!("{subscription} gets {} again", counted(records, "dead letter"));
            }
        }
        Action::Delete { name: Name { topic, subscription }, consent } => {
            let unsettled = unsettled(&client.describe_subscription(&topic, &subscription).await?);
            say!("This deletes subscription {subscription} of {topic}, which has {unsettled}.");
            consent.confirm().await?;
            client.delete_subscription(&topic, &subscription).await?;
            say!("deleted subscription {subscription}");
        }
    }
    Ok(())
}

fn unsettled(details: &SubscriptionDetails) -> String {
    format!(
        "{} to settle",
        counted(details.backlog + details.in_flight + details.retrying, "record")
    )
}

fn time(millis: u64) -> String {
    humantime::format_duration(Duration::from_millis(millis)).to_string()
}

/// Quoted, with all that a terminal would act on escaped.
fn quoted(bytes: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(bytes))
}

fn summary(settings: &Subscription) -> String {
    let pauses = Vec::from_iter(settings.backoff_ms.iter().map(|&ms| time(ms.into())));
    let backoff = match &pauses[..] {
        [first, _, _, _, .., last] => format!("{first} to {last}"),
        few => few.join(", "),
    };
    let facts = [
        settings.ordered_by_key.then(|| "ordered by key".to_owned()),
        (!settings.tags.is_empty()).then(|| format!("tags {:?}", settings.tags)),
        Some(format!("leases of {}", time(settings.lease_ms.into()))),
        Some(counted(settings.max_attempts.into(), "attempt")),
        Some(format!("back-off {backoff}")),
        Some(format!("dead letters to {}", settings.dead_letter_topic)),
    ];
    let facts = Vec::from_iter(facts.into_iter().flatten()).join("; ");
    format!("{} of {}: {facts}", settings.name, settings.topic)
}

pub fn as_table(all: &[SubscriptionDetails]) -> String {
    let row = |details: &SubscriptionDetails| {
        let Subscription { topic, name, .. } = details.settings.clone().unwrap_or_default();
        let [backlog, in_flight, retrying, dead, missed] = [
            details.backlog,
            details.in_flight,
            details.retrying,
            details.dead_letters,
            details.missed,
        ]
        .map(|count| count.to_string());
        let in_flight = if details.is_full { format!("{in_flight} (full)") } else { in_flight };
        let in_whole_seconds = |ms| time(ms / 1000 * 1000);
        let oldest = details.oldest_age_ms.map_or("-".to_owned(), in_whole_seconds);
        [topic, name, backlog, in_flight, retrying, oldest, dead, missed]
    };
    let header = [
        "topic",
        "subscription",
        "backlog",
        "in flight",
        "retrying",
        "oldest",
        "dead letters",
        "missed",
    ];
    table(header, TextColumns(2), all.iter().map(row))
}

pub fn as_json(details: &SubscriptionDetails) -> Value {
    let settings = details.settings.clone().unwrap_or_default();
    json!({
        "topic": settings.topic,
        "name": settings.name,
        "tags": settings.tags,
        "ordered_by_key": settings.ordered_by_key,
        "lease_ms": settings.lease_ms,
        "max_attempts": settings.max_attempts,
        "backoff_ms": settings.backoff_ms,
        "dead_letter_topic": settings.dead_letter_topic,
        "backlog": details.backlog,
        "in_flight": details.in_flight,
        "retrying": details.retrying,
        "oldest_age_ms": details.oldest_age_ms,
        "dead_letters": details.dead_letters,
        "missed": details.missed,
        "blocked_keys": details.blocked_keys,
        "is_full": details.is_full,
    })
}

fn stuck_key_as_json(stuck: &StuckKey) -> Value {
    let mut fields = json!({
        "partition": stuck.partition,
        "offset": stuck.offset,
        "attempts": stuck.attempts,
        "reason": stuck.reason,
        "waiting": stuck.waiting,
    });
    let (name, key) = text_or_base64("key", &stuck.key);
    fields[name] = key;
    fields
}

fn stuck_key_as_row(stuck: &StuckKey) -> [String; 6] {
    [
        quoted(&stuck.key),
        quoted(stuck.reason.as_bytes()),
        stuck.partition.to_string(),
        stuck.offset.to_string(),
        stuck.attempts.to_string(),
        stuck.waiting.to_string(),
    ]
}

fn in_full_json(details: &SubscriptionDetails) -> Value {
    let mut value = as_json(details);
    value["positions"] = details.positions.clone().into();
    value["stuck_keys"] = details.stuck_keys.iter().map(stuck_key_as_json).collect();
    value
}

fn in_full_text(details: &SubscriptionDetails) -> String {
    let mut parts = Vec::from_iter(details.settings.as_ref().map(summary));
    parts.push(as_table(std::slice::from_ref(details)));
    if details.is_full {
        parts.push("It has as many unsettled records as it may, and takes no new one until some are settled.".to_owned());
    }
    parts.push(if details.positions.is_empty() {
        "The topic does not exist yet.".to_owned()
    } else {
        let positions = details.positions.iter().enumerate();
        let rows = positions.map(|(number, offset)| [number.to_string(), offset.to_string()]);
        table(["partition", "settled below"], TextColumns(1), rows)
    });
    if !details.stuck_keys.is_empty() {
        let header = ["key", "last reason", "partition", "offset", "attempts", "waiting"];
        let keys = counted(details.blocked_keys, "key");
        let rows = details.stuck_keys.iter().map(stuck_key_as_row);
        parts.push(format!("Records wait behind {keys}:\n{}", table(header, TextColumns(2), rows)));
    }
    parts.join("\n\n")
}
