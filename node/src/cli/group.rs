//! `raftlog group`: moves a consumer group's position, or deletes the group.

use anyhow::Result;
use clap::{Args, Subcommand};
use raftlog_client::{Client, Start};

use super::output::{confirm_online, say};
use super::topic::Consent;
use crate::types::format::{counted, nearest};

#[derive(Subcommand)]
pub enum Action {
    /// Set where a group reads next. Stop its readers first
    Reset {
        group: String,
        topic: String,
        #[command(flatten)]
        place: Place,
        /// Only this partition. Required with an offset, if the topic has more than one
        #[arg(long, value_name = "P")]
        partition: Option<u32>,
    },
    /// Forget all of a group's positions
    Delete {
        group: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Place {
    /// An offset, earliest or latest
    #[arg(long, value_name = "OFFSET", value_parser = place)]
    to: Option<Start>,
    /// The first record of this time or later: 2026-03-01T14:30:00Z, 2026-03-01 (UTC), or 15m ago
    #[arg(long, value_name = "TIME", value_parser = super::since)]
    since: Option<i64>,
}

impl Place {
    pub fn start(&self) -> Start {
        self.to.or(self.since.map(Start::TimestampMs)).unwrap_or(Start::Oldest)
    }
}

fn place(text: &str) -> Result<Start, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "earliest" => Ok(Start::Oldest),
        "latest" => Ok(Start::Last(0)),
        offset => {
            offset.parse().map(Start::Offset).map_err(|_| "write an offset, earliest or latest")
        }
    }
}

pub async fn run(client: Client, action: Action) -> Result<()> {
    match action {
        Action::Reset { group, topic, place, partition } => {
            let (to, known) = (place.start(), client.groups().await?);
            for (partition, offset) in client.reset_group(&group, &topic, partition, to).await? {
                say!("{group} is at offset {offset} of {partition}");
            }
            if known.iter().all(|it| it.group != group) {
                let meant = nearest(&group, known.iter().map(|it| &it.group));
                let meant = meant.map(|name| format!(". Did you mean {name}?")).unwrap_or_default();
                say!("{group} is a new group{meant}");
            }
        }
        Action::Delete { group, consent } => {
            let positions = client.groups().await?.iter().filter(|it| it.group == group).count();
            // With none, the cluster's refusal says why.
            if positions > 0 {
                say!("This deletes group {group} with {}.", counted(positions as u64, "position"));
                confirm_online(consent.yes).await?;
            }
            client.delete_group(&group).await?;
            say!("deleted group {group}");
        }
    }
    Ok(())
}
