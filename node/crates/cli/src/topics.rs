//! `raftlog topics`: lists the topics.

use anyhow::Result;
use clap::Args;
use raftlog_client::{Client, Topic};
use serde_json::{Value, json};

use crate::output::{TextColumns, print, table};

#[derive(Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    let topics = client.topics().await?.into_iter();
    if options.json {
        return Ok(print(topics.map(as_json).collect::<Value>())?);
    }
    Ok(print(table(["TOPIC", "RECORDS", "FIRST", "END"], TextColumns(1), topics.map(as_row)))?)
}

fn as_json(Topic { name, first_offset, end_offset }: Topic) -> Value {
    json!({ "name": name, "first_offset": first_offset, "end_offset": end_offset })
}

fn as_row(Topic { name, first_offset, end_offset }: Topic) -> [String; 4] {
    let records = end_offset - first_offset;
    [name, records.to_string(), first_offset.to_string(), end_offset.to_string()]
}
