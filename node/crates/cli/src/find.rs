//! `raftlog find`: prints the records that have a key, newest first.

use std::ffi::OsString;

use anyhow::Result;
use clap::Args;
use raftlog_client::{Client, Consistency, partition_for_key};

use crate::output::say;
use crate::partitions::partition_names;
use crate::record_format::{Format, print};

const PAGE_RECORDS: u64 = 10_000;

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
    let mut wanted = count.unwrap_or(u64::MAX);
    let mut has_found = false;
    // Adding partitions moves keys, and a client may have picked any partition. So all partitions are
    // searched, beginning with the key's own.
    let names = partition_names(&client, &topic, None).await?;
    let own = partition_for_key(key.as_encoded_bytes(), names.len() as u32);
    let others = (0..names.len() as u32).filter(|&number| number != own);
    for number in std::iter::once(own).chain(others) {
        let name = &names[number as usize];
        let shown_partition = (names.len() > 1).then_some(number);
        let mut before = None;
        while wanted > 0 {
            let max_records = wanted.min(PAGE_RECORDS) as u32;
            let records = client.find(name, key.as_encoded_bytes(), before, max_records).await?;
            let Some(last) = records.last() else { break };
            wanted = wanted.saturating_sub(records.len() as u64);
            before = Some(last.offset);
            has_found = true;
            print(records, format, shown_partition).await?;
        }
    }
    if !has_found && wanted > 0 {
        say!("no record of {topic} has the key {key:?}");
    }
    Ok(())
}
