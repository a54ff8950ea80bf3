//! `raftlog group`: moves a consumer group's position, or deletes the group.

use anyhow::Result;
use clap::Subcommand;
use raftlog_client::{Client, GroupPosition, Reason, Start};
use raftlog_runtime::format::{counted, nearest};

use crate::consent::Consent;
use crate::output::say;
use crate::partitions::partition_names;
use crate::start::ResetTarget;

#[derive(Subcommand)]
pub enum Action {
    /// Set where a group reads next. Stop its readers first
    Reset {
        group: String,
        topic: String,
        #[command(flatten)]
        target: ResetTarget,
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
        Action::Reset { group, topic, target, consent } => {
            reset(&client, &group, &topic, &target, consent).await
        }
        Action::Delete { group, consent } => delete(&client, &group, consent).await,
    }
}

async fn reset(
    client: &Client,
    group: &str,
    topic: &str,
    target: &ResetTarget,
    consent: Consent,
) -> Result<()> {
    let to = target.start();
    let positions = client.group(group).await?;
    let partitions = partition_names(client, topic, target.partition).await?;
    let is_moved = |position: &&GroupPosition| partitions.contains(&position.topic);
    let old_positions = Vec::from_iter(positions.iter().filter(is_moved));
    // The cluster refuses an offset for several partitions, and says why.
    if partitions.len() == 1 || !matches!(to, Start::Offset(_)) {
        let skipped = unread_before(client, &old_positions, to).await?;
        if skipped > 0 {
            say!("This skips {} that {group} has not read.", counted(skipped, "record"));
            consent.confirm().await?;
        }
    }
    for (partition, offset) in client.reset_group(group, topic, target.partition, to).await? {
        let old = old_positions.iter().find(|position| position.topic == partition);
        match old.map(|position| position.offset) {
            Some(before) if before == offset => {
                say!("{group} is at offset {offset} of {partition} already");
            }
            Some(before) => {
                say!("{group} is at offset {offset} of {partition}, and was at {before}")
            }
            None => say!("{group} is at offset {offset} of {partition}"),
        }
    }
    if positions.is_empty() {
        let all_positions = client.groups().await?;
        let others =
            all_positions.iter().map(|position| &position.group).filter(|name| *name != group);
        let meant = nearest(group, others);
        let question = meant.map(|name| format!(". Did you mean {name}?")).unwrap_or_default();
        say!("{group} is a new group{question}");
    }
    Ok(())
}

async fn delete(client: &Client, group: &str, consent: Consent) -> Result<()> {
    let positions = client.group(group).await?.len();
    // The cluster refuses to delete a group that has no position, and says why.
    if positions > 0 {
        say!("This deletes group {group} with {}.", counted(positions as u64, "position"));
        consent.confirm().await?;
    }
    client.delete_group(group).await?;
    say!("deleted group {group}");
    Ok(())
}

/// How many retained records the group would skip if these positions moved to `to`.
async fn unread_before(client: &Client, positions: &[&GroupPosition], to: Start) -> Result<u64> {
    let max_records = 1;
    let mut unread = 0;
    for position in positions.iter().filter(|position| position.lag > 0) {
        let new_offset = match to {
            Start::Oldest => continue,
            Start::Offset(offset) if offset > position.end_offset => continue,
            Start::Offset(offset) => offset,
            Start::TimestampMs(_) => match client.read(&position.topic, to, max_records).await {
                // An administrator need not be allowed to read.
                Err(error) if error.reason() == Some(Reason::PermissionDenied) => {
                    position.end_offset
                }
                page => page?.records.first().map_or(position.end_offset, |first| first.offset),
            },
            _ => position.end_offset,
        };
        let first_unread = position.end_offset - position.lag;
        unread += new_offset.saturating_sub(first_unread);
    }
    Ok(unread)
}
