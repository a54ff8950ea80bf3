//! `raftlog delayed`: lists the pending delayed batches, or cancels some.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use clap::Subcommand;
use jiff::Timestamp;
use raftlog_client::{Client, DelayedBatch};
use raftlog_runtime::format::{counted, listed};
use serde_json::{Value, json};

use crate::consent::Consent;
use crate::output::{print, say, table};

#[derive(Subcommand)]
pub enum Action {
    /// List the batches that are not due yet, soonest first
    List {
        /// Only those of this topic
        topic: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Drop batches, so that they are never delivered
    Cancel {
        topic: String,
        /// As `delayed list` shows them
        #[arg(value_name = "ID", required_unless_present = "all")]
        ids: Vec<u64>,
        /// All that the topic has now
        #[arg(long, conflicts_with = "ids")]
        all: bool,
        #[command(flatten)]
        consent: Consent,
    },
}

pub async fn run(client: Client, action: Action) -> Result<()> {
    match action {
        Action::List { topic, json: true } => {
            let as_json = |it: &DelayedBatch| json!({ "id": it.id, "topic": it.topic, "deliver_at_ms": it.deliver_at_ms, "records": it.records, "bytes": it.bytes });
            print(client.delayed(topic.as_deref()).await?.iter().map(as_json).collect::<Value>())?;
        }
        Action::List { topic, json: false } => {
            let rows = client.delayed(topic.as_deref()).await?.into_iter().map(|it| {
                let due = Timestamp::from_millisecond(it.deliver_at_ms).unwrap_or(Timestamp::MIN);
                let due = if it.deliver_at_ms == i64::MAX {
                    "when it is committed".to_owned()
                } else {
                    due.to_string()
                };
                [it.id.to_string(), it.topic, due, it.records.to_string(), it.bytes.to_string()]
            });
            print(table(["id", "topic", "due", "records", "bytes"], 3, rows))?;
        }
        Action::Cancel { topic, ids, all, consent } => {
            let mut wanted = BTreeSet::from_iter(ids);
            let mut batches = client.delayed(Some(&topic)).await?;
            batches.retain(|batch| all || wanted.contains(&batch.id));
            if !batches.is_empty() {
                let records =
                    counted(batches.iter().map(|it| u64::from(it.records)).sum(), "record");
                say!(
                    "This drops {} of {topic}, with {records}.",
                    counted(batches.len() as u64, "delayed batch")
                );
                consent.confirm().await?;
            }
            let ids = Vec::from_iter(batches.iter().map(|batch| batch.id));
            let cancelled = client.cancel_delayed(&topic, &ids).await?;
            if !cancelled.is_empty() {
                say!("cancelled {}", counted(cancelled.len() as u64, "delayed batch"));
            } else if all {
                say!("{topic} has no pending batch");
            }
            for id in &cancelled {
                wanted.remove(id);
            }
            let missing = Vec::from_iter(wanted.iter().map(u64::to_string));
            ensure!(
                missing.is_empty(),
                "{topic} has no pending batch {}: it may have been delivered",
                listed(&missing)
            );
        }
    }
    Ok(())
}
