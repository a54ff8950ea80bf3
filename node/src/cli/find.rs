//! `raftlog find`: prints the records that have a key, newest first.

use std::ffi::OsString;

use anyhow::Result;
use clap::Args;
use raftlog_client::{Client, Consistency};

use super::output::say;
use super::read::{Format, print};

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
    let (mut wanted, mut before) = (count.unwrap_or(u64::MAX), None);
    while wanted > 0 {
        let records =
            client.find(&topic, key.as_encoded_bytes(), before, wanted.min(10_000) as u32).await?;
        let Some(last) = records.last() else {
            if before.is_none() {
                say!("no record of {topic} has the key {key:?}");
            }
            break;
        };
        (wanted, before) = (wanted.saturating_sub(records.len() as u64), Some(last.offset));
        print(records, format).await?;
    }
    Ok(())
}
