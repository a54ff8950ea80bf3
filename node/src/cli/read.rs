//! `raftlog read`: prints a topic's records.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{Args, ValueEnum};
use raftlog_client::{Client, Consistency, Record, Start, StoredRecord};
use serde_json::{Map, Value};

use crate::blocking::blocking;

#[derive(Args)]
pub struct Options {
    topic: String,
    /// Begin at this offset, and not at the oldest record
    #[arg(long, value_name = "OFFSET")]
    from: Option<u64>,
    /// Stop after this many records
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Wait for new records, and for the topic if it does not exist yet
    #[arg(long)]
    follow: bool,
    /// Read what one node has. It may be behind, and works without a quorum
    #[arg(long)]
    local: bool,
    /// How to print a record
    #[arg(long, value_enum, default_value_t = Format::Lines)]
    format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// Its value and a newline
    Lines,
    /// A JSON object with its offset, time, key, tag, headers and value
    Records,
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    let Options { topic, from, count, follow, local, format } = options;
    let client = if local { client.with_consistency(Consistency::Local) } else { client };
    let start = from.map_or(Start::Oldest, Start::Offset);
    let mut wanted = count.unwrap_or(u64::MAX);

    // Without --follow, the first page says where to stop. The rest is streamed.
    let (mut records, mut resume) = (Vec::new(), start);
    if !follow {
        let page = client.read(&topic, start, wanted.clamp(1, 10_000) as u32).await?;
        let remaining = page.end_offset.saturating_sub(page.next_offset);
        wanted = wanted.min(page.records.len() as u64 + remaining);
        (records, resume) = (page.records, Start::Offset(page.next_offset));
    }
    let mut consumer = client.consumer(&topic, resume);
    loop {
        records.truncate(wanted.try_into().unwrap_or(usize::MAX));
        wanted -= records.len() as u64;
        // A reader that is slow, such as a pager, must not keep the connection's pings unanswered.
        blocking(move || print_all(records, format)).await.context("cannot write the output")?;
        if wanted == 0 {
            return Ok(());
        }
        records = consumer.next_page().await?;
    }
}

fn print_all(records: Vec<StoredRecord>, format: Format) -> io::Result<()> {
    let mut output = BufWriter::with_capacity(256 << 10, io::stdout().lock());
    for stored in records {
        match format {
            Format::Lines => output.write_all(&stored.record.unwrap_or_default().value)?,
            Format::Records => serde_json::to_writer(&mut output, &as_json(stored))?,
        }
        output.write_all(b"\n")?;
    }
    output.flush()
}

fn as_json(StoredRecord { offset, timestamp_ms, record }: StoredRecord) -> Map<String, Value> {
    let Record { value, key, tag, headers } = record.unwrap_or_default();
    let headers = headers.into_iter().map(|header| {
        let fields = [("name".into(), header.name.into()), text_or_base64("value", &header.value)];
        Value::Object(Map::from_iter(fields))
    });
    Map::from_iter([
        ("offset".into(), offset.into()),
        ("timestamp_ms".into(), timestamp_ms.into()),
        text_or_base64("key", &key),
        ("tag".into(), tag.into()),
        ("headers".into(), headers.collect()),
        text_or_base64("value", &value),
    ])
}

fn text_or_base64(name: &str, bytes: &[u8]) -> (String, Value) {
    match str::from_utf8(bytes) {
        Ok(text) => (name.to_owned(), text.into()),
        Err(_) => (format!("{name}_base64"), BASE64_STANDARD.encode(bytes).into()),
    }
}
