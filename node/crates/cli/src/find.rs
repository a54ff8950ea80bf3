//! `raftlog find`: prints the records that have a key, newest first.

use std::ffi::OsString;

use anyhow::Result;
use clap::Args;
use raftlog_client::{Client, Consistency, partition_for_key};

use crate::output::say;
use crate::partitions::partition_names;
use crate::record_format::{Format, print};

#[derive(Args)]
pub struct Options {
    topic: String,
    key: OsString,
    /// Stop after this many records
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Search what one node has. It may be behind, and works without a quorum
    #[arg(long)]
    local: bool,
    /// How to print a record
    #[arg(long, value_enum, default_value_t = Format::Lines)]
    format: Format,
}

pub async fn run(
    client: Client,
    Options { topic, key, count, local, format }: Options,
) -> Result<()> {
    let client = if local { client.with_consistency(Consistency::Local) } else { client };
    let (mut wanted, mut has_found) = (count.unwrap_or(u64::MAX), false);
    // Adding partitions moves keys, and any client may have chosen another, so all are searched,
    // the key's own first.
    let names = partition_names(&client, &topic, None).await?;
    let own = partition_for_key(key.as_encoded_bytes(), names.len() as u32);
    for number in std::iter::once(own).chain((0..names.len() as u32).filter(|&it| it != own)) {
        let name = &names[number as usize];
        let mut before = None;
        while wanted > 0 {
            let records = client
                .find(name, key.as_encoded_bytes(), before, wanted.min(10_000) as u32)
                .await?;
            let Some(last) = records.last() else { break };
            (wanted, before) = (wanted.saturating_sub(records.len() as u64), Some(last.offset));
            has_found = true;
            print(records, format, (names.len() > 1).then_some(number)).await?;
        }
    }
    if !has_found && wanted > 0 {
        say!("no record of {topic} has the key {key:?}");
    }
    Ok(())
}
