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
        let as_json = |GroupPosition { group, topic, offset, end_offset, lag }| json!({ "group": group, "topic": topic, "offset": offset, "end_offset": end_offset, "lag": lag });
        return Ok(print(positions.map(as_json).collect::<Value>())?);
    }
    let rows = positions.map(|it| {
        [it.group, it.topic, it.offset.to_string(), it.end_offset.to_string(), it.lag.to_string()]
    });
    Ok(print(table(["GROUP", "TOPIC", "OFFSET", "END", "LAG"], 2, rows))?)
}
