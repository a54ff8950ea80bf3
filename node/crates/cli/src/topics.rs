//! `raftlog topics`: lists the topics.

use anyhow::Result;
use clap::Args;
use raftlog_client::{Client, Topic};
use serde_json::{Value, json};

use crate::output::{print, table};

#[derive(Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    let topics = client.topics().await?.into_iter();
    if options.json {
        let as_json = |Topic { name, first_offset, end_offset }| json!({ "name": name, "first_offset": first_offset, "end_offset": end_offset });
        return Ok(print(topics.map(as_json).collect::<Value>())?);
    }
    let rows = topics.map(|Topic { name, first_offset: first, end_offset: end }| {
        [name, (end - first).to_string(), first.to_string(), end.to_string()]
    });
    Ok(print(table(["TOPIC", "RECORDS", "FIRST", "END"], 1, rows))?)
}
