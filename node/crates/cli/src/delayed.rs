//! `raftlog delayed`: lists the pending delayed batches, or cancels some.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use clap::Subcommand;
use jiff::Timestamp;
use raftlog_client::{Client, DelayedBatch};
use raftlog_runtime::format::{counted, listed};
use serde_json::{Value, json};

use crate::consent::Consent;
use crate::output::{TextColumns, print, say, table};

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
        Action::List { topic, json } => {
            let batches = client.delayed(topic.as_deref()).await?;
            if json {
                print(batches.iter().map(as_json).collect::<Value>())?;
            } else {
                let rows = batches.into_iter().map(as_row);
                print(table(["id", "topic", "due", "records", "bytes"], TextColumns(3), rows))?;
            }
            Ok(())
        }
        Action::Cancel { topic, ids, all, consent } => {
            cancel(&client, &topic, ids, all, consent).await
        }
    }
}

fn as_json(batch: &DelayedBatch) -> Value {
    json!({
        "id": batch.id,
        "topic": batch.topic,
        "deliver_at_ms": batch.deliver_at_ms,
        "records": batch.records,
        "bytes": batch.bytes,
    })
}

fn as_row(batch: DelayedBatch) -> [String; 5] {
    let due = match batch.deliver_at_ms {
        i64::MAX => "when it is committed".to_owned(),
        time_ms => Timestamp::from_millisecond(time_ms).unwrap_or(Timestamp::MIN).to_string(),
    };
    [batch.id.to_string(), batch.topic, due, batch.records.to_string(), batch.bytes.to_string()]
}

async fn cancel(
    client: &Client,
    topic: &str,
    ids: Vec<u64>,
    all: bool,
    consent: Consent,
) -> Result<()> {
    let mut wanted = BTreeSet::from_iter(ids);
    let mut batches = client.delayed(Some(topic)).await?;
    batches.retain(|batch| all || wanted.contains(&batch.id));
    if !batches.is_empty() {
        let records = counted(batches.iter().map(|batch| u64::from(batch.records)).sum(), "record");
        let dropped = counted(batches.len() as u64, "delayed batch");
        say!("This drops {dropped} of {topic}, with {records}.");
        consent.confirm().await?;
    }
    let ids = Vec::from_iter(batches.iter().map(|batch| batch.id));
    let cancelled = client.cancel_delayed(topic, &ids).await?;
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
    Ok(())
}
