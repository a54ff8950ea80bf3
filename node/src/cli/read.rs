//! `raftlog read`: prints a topic's records.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{Args, ValueEnum};
use raftlog_client::{Client, Consistency, Record, Start, StoredRecord};
use serde_json::{Map, Value};

use super::output::say;
use crate::env::Env;
use crate::types::format::counted;

#[derive(Args)]
pub struct Options {
    topic: String,
    /// Begin at this offset, and not at the oldest record
    #[arg(long, value_name = "OFFSET", group = "start")]
    from: Option<u64>,
    /// Begin at this time: 2026-03-01T14:30:00Z, 2026-03-01 (UTC), or 15m ago
    #[arg(long, value_name = "TIME", group = "start", value_parser = super::since::parse)]
    since: Option<i64>,
    /// Begin so many records before the end, counted before --tag
    #[arg(long, value_name = "N", group = "start")]
    last: Option<u64>,
    /// Begin at this group's position, and move it past what is printed
    #[arg(long, value_name = "NAME", group = "start", conflicts_with = "local")]
    group: Option<String>,
    /// Print only the records with one of these tags
    #[arg(long)]
    tag: Vec<String>,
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
pub enum Format {
    /// Its value and a newline
    Lines,
    /// A JSON object with its offset, time, key, tag, headers and value
    Records,
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    let Options { topic, from, since, last, group, tag: tags, count, follow, local, format } =
        options;
    let client = if local { client.with_consistency(Consistency::Local) } else { client };
    let mut start = from
        .map(Start::Offset)
        .or(since.map(Start::TimestampMs))
        .or(last.map(Start::Last))
        .unwrap_or(Start::Oldest);
    let mut committed = None;
    if let Some(group) = &group {
        committed = client.fetch_offset(group, &topic).await?;
        start = resume(&client, group, &topic, committed).await?;
    }

    // Without --follow, a first look says where to stop.
    let (mut wanted, mut end) = (count.unwrap_or(u64::MAX), u64::MAX);
    if !follow && start == Start::Oldest {
        let bounds = client.describe_topic(&topic).await?;
        if bounds.first_offset == bounds.end_offset {
            return Ok(());
        }
        end = bounds.end_offset;
    } else if !follow {
        let page = client.read(&topic, start, 1).await?;
        let Some(first) = page.records.first() else { return Ok(()) };
        (start, end) = (Start::Offset(first.offset), page.end_offset);
    }
    let mut consumer = client.consumer(&topic, start).with_tags(tags);
    while wanted > 0 {
        let mut records = consumer.poll().await?;
        records.retain(|record| record.offset < end);
        let unwanted =
            records.split_off(records.len().min(wanted.try_into().unwrap_or(usize::MAX)));
        let position =
            unwanted.first().map(|next| next.offset).or(consumer.position()).unwrap_or(0).min(end);
        wanted -= records.len() as u64;
        print(records, format).await?;
        if let Some(group) = group.as_ref().filter(|_| position > committed.unwrap_or(0)) {
            client.commit_offset(group, &topic, position).await?;
            committed = Some(position);
        }
        if position == end {
            break;
        }
    }
    Ok(())
}

/// A group that retention has overtaken could otherwise never read again.
async fn resume(client: &Client, group: &str, topic: &str, position: Option<u64>) -> Result<Start> {
    let Some(position) = position else { return Ok(Start::Oldest) };
    let first = client.describe_topic(topic).await?.first_offset;
    if first <= position {
        return Ok(Start::Offset(position));
    }
    say!(
        "warning: retention has deleted {} that the group had not read",
        counted(first - position, "record")
    );
    client.commit_offset(group, topic, first).await?;
    Ok(Start::Oldest)
}

pub async fn print(records: Vec<StoredRecord>, format: Format) -> Result<()> {
    // A reader that is slow, such as a pager, must not keep the connection's pings unanswered.
    Env::os().blocking(move || print_all(records, format)).await.context("cannot write the output")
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
