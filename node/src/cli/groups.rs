//! `raftlog groups`: lists each consumer group's position and lag.

use anyhow::Result;
use clap::Args;
use raftlog_client::{Client, GroupPosition};
use serde_json::{Value, json};

use super::output::{print, table};

#[derive(Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    let positions = client.groups().await?.into_iter();
    if options.json {
        let as_json = |it: GroupPosition| json!({ "group": it.group, "topic": it.topic, "offset": it.offset, "end_offset": it.end_offset, "lag": it.lag, "missed": missed(&it) });
        return Ok(print(positions.map(as_json).collect::<Value>())?);
    }
    let rows = positions.map(|it| {
        let [offset, end, lag, missed] =
            [it.offset, it.end_offset, it.lag, missed(&it)].map(|it| it.to_string());
        [it.group, it.topic, offset, end, lag, missed]
    });
    Ok(print(table(["GROUP", "TOPIC", "OFFSET", "END", "LAG", "MISSED"], 2, rows))?)
}

/// The records that were deleted before the group had read them. The lag counts only retained ones.
fn missed(position: &GroupPosition) -> u64 {
    position.end_offset.saturating_sub(position.offset + position.lag)
}
