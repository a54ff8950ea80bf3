//! `raftlog groups`: lists each consumer group's position and lag.

use anyhow::Result;
use clap::Args;
use raftlog_client::{Client, GroupPosition};
use raftlog_runtime::format::counted;
use serde_json::{Value, json};

use crate::output::{TextColumns, print, say, table};

#[derive(Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    let positions = client.groups().await?;
    if options.json {
        return Ok(print(positions.iter().map(as_json).collect::<Value>())?);
    }
    print(table(
        ["GROUP", "TOPIC", "OFFSET", "END", "LAG"],
        TextColumns(2),
        positions.iter().map(as_row),
    ))?;
    for position in positions.iter().filter(|position| missed(position) > 0) {
        let GroupPosition { group, topic, .. } = position;
        let records = counted(missed(position), "record");
        say!("warning: retention has deleted {records} that {group} had not read in {topic}");
    }
    Ok(())
}

fn as_json(position: &GroupPosition) -> Value {
    let mut fields = json!({
        "group": position.group,
        "topic": position.topic,
        "offset": position.offset,
        "end_offset": position.end_offset,
        "lag": position.lag,
    });
    if missed(position) > 0 {
        fields["missed"] = missed(position).into();
    }
    fields
}

fn as_row(position: &GroupPosition) -> [String; 5] {
    [
        position.group.clone(),
        position.topic.clone(),
        position.offset.to_string(),
        position.end_offset.to_string(),
        position.lag.to_string(),
    ]
}

/// The records that were deleted before the group had read them. The lag counts only retained records.
fn missed(position: &GroupPosition) -> u64 {
    position.end_offset.saturating_sub(position.offset + position.lag)
}
