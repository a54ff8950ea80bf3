//! `raftlog group`: moves a consumer group's position, or deletes the group.

use anyhow::Result;
use clap::Subcommand;
use raftlog_client::{Client, GroupPosition, Reason, Start};
use raftlog_runtime::format::{counted, nearest};

use crate::consent::Consent;
use crate::output::say;
use crate::partitions::partition_names;
use crate::start::Place;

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
        #[command(flatten)]
        consent: Consent,
    },
    /// Forget all of a group's positions
    Delete {
        group: String,
        #[command(flatten)]
        consent: Consent,
    },
}

pub async fn run(client: Client, action: Action) -> Result<()> {
    match action {
        Action::Reset { group, topic, place, partition, consent } => {
            let (to, known) = (place.start(), client.groups().await?);
            let names = partition_names(&client, &topic, partition).await?;
            let own =
                known.iter().filter(|known| known.group == group && names.contains(&known.topic));
            let own = Vec::from_iter(own);
            // The cluster refuses an offset for several partitions, and says why.
            if names.len() == 1 || !matches!(to, Start::Offset(_)) {
                let skipped = unread_before(&client, &own, to).await?;
                if skipped > 0 {
                    say!("This skips {} that {group} has not read.", counted(skipped, "record"));
                    consent.confirm().await?;
                }
            }
            for (partition, offset) in client.reset_group(&group, &topic, partition, to).await? {
                match own.iter().find(|own| own.topic == partition).map(|own| own.offset) {
                    Some(before) if before == offset => {
                        say!("{group} is at offset {offset} of {partition} already");
                    }
                    Some(before) => {
                        say!("{group} is at offset {offset} of {partition}, and was at {before}")
                    }
                    None => say!("{group} is at offset {offset} of {partition}"),
                }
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
                consent.confirm().await?;
            }
            client.delete_group(&group).await?;
            say!("deleted group {group}");
        }
    }
    Ok(())
}

/// How many retained records lie between some positions and a place that is ahead of them.
async fn unread_before(client: &Client, positions: &[&GroupPosition], to: Start) -> Result<u64> {
    let mut unread = 0;
    for position in positions.iter().filter(|position| position.lag > 0) {
        let place = match to {
            Start::Oldest => continue,
            Start::Offset(offset) if offset > position.end_offset => continue,
            Start::Offset(offset) => offset,
            Start::TimestampMs(_) => match client.read(&position.topic, to, 1).await {
                // An administrator need not be allowed to read.
                Err(error) if error.reason() == Some(Reason::PermissionDenied) => {
                    position.end_offset
                }
                page => page?.records.first().map_or(position.end_offset, |first| first.offset),
            },
            _ => position.end_offset,
        };
        unread += place.saturating_sub(position.end_offset - position.lag);
    }
    Ok(unread)
}
