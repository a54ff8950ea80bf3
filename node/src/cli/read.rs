//! `raftlog read`: prints a topic's records.

use std::cell::Cell;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{Args, ValueEnum};
use futures_util::stream::{self, FuturesUnordered};
use futures_util::{StreamExt, TryStreamExt};
use raftlog_client::{Client, Consistency, Record, Start, StoredRecord, partition_name};
use serde_json::{Map, Value};
use tokio::sync::Mutex;

use super::output::say;
use super::partition_names;
use crate::config::UsageError;
use crate::env::Env;
use crate::types::format::counted;

/// How often `--follow` looks for partitions that have been added.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Options {
    topic: String,
    /// Read only this partition. Required with --from, if the topic has more than one
    #[arg(long, value_name = "P")]
    partition: Option<u32>,
    /// Begin at this offset, and not at the oldest record
    #[arg(long, value_name = "OFFSET", group = "start")]
    from: Option<u64>,
    /// Begin at this time: 2026-03-01T14:30:00Z, 2026-03-01 (UTC), or 15m ago
    #[arg(long, value_name = "TIME", group = "start", value_parser = super::since)]
    since: Option<i64>,
    /// Begin so many records before the end of each partition, counted before --tag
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
    let client = if options.local { client.with_consistency(Consistency::Local) } else { client };
    let Options { topic, partition, from, since, last, .. } = &options;
    let names = partition_names(&client, topic, *partition).await?;
    if from.is_some() && names.len() > 1 {
        bail!(UsageError(format!("--from needs --partition, since {topic} has {}", names.len())));
    }
    let start = from.map(Start::Offset).or(since.map(Start::TimestampMs)).or(last.map(Start::Last));
    let reader = Reader {
        client: &client,
        options: &options,
        wanted: options.count.unwrap_or(u64::MAX).into(),
        partitions: (names.len() as u32).into(),
        output: Mutex::default(),
    };
    let reads = (0..).zip(names).map(|(number, name)| {
        reader.read(name, partition.unwrap_or(number), start.unwrap_or(Start::Oldest))
    });
    if !options.follow {
        return stream::iter(reads).then(|read| read).try_collect().await;
    }

    let mut reads = FuturesUnordered::from_iter(reads);
    let mut discovery = std::pin::pin!(reader.more_partitions());
    let mut notice = std::pin::pin!(super::advice::tell_if_missing(client.clone(), topic));
    loop {
        tokio::select! {
            () = &mut notice => {}
            // One that follows ends only when enough has been printed.
            Some(ended) = reads.next() => return ended,
            count = &mut discovery, if partition.is_none() => {
                let count = count?;
                let added = reader.partitions.replace(count)..count;
                reads.extend(added.map(|number| reader.read(partition_name(topic, number), number, Start::Oldest)));
                discovery.set(reader.more_partitions());
            }
        }
    }
}

/// What the readers of a topic's partitions share.
struct Reader<'a> {
    client: &'a Client,
    options: &'a Options,
    wanted: Cell<u64>,
    partitions: Cell<u32>,
    /// Held from printing a page until the group's position is past it.
    output: Mutex<()>,
}

impl Reader<'_> {
    /// Returns the count once partitions have been added.
    async fn more_partitions(&self) -> Result<u32> {
        loop {
            tokio::time::sleep(DISCOVERY_INTERVAL).await;
            let count = self.client.partition_count(&self.options.topic).await?;
            if count > self.partitions.get() {
                return Ok(count);
            }
        }
    }

    async fn read(&self, topic: String, partition: u32, mut start: Start) -> Result<()> {
        let (client, Options { group, tag: tags, follow, format, .. }) =
            (self.client, self.options);
        let mut committed = None;
        if let Some(group) = group {
            committed = client.fetch_offset(group, &topic).await?;
            start = resume(client, group, &topic, committed).await?;
        }

        // Without --follow, a first look says where to stop.
        let mut end = u64::MAX;
        if !follow && start == Start::Oldest {
            let bounds = client.describe_topic(&topic).await?;
            if bounds.first_offset == bounds.end_offset {
                return Ok(());
            }
            end = bounds.end_offset;
        } else if !follow {
            let page = client.read(&topic, start, 1).await?;
            // Even with no record left, a group's position must move past the gap.
            let first = page.records.first().map_or(page.next_offset, |first| first.offset);
            if page.records.is_empty() && (group.is_none() || Some(first) == committed) {
                return Ok(());
            }
            (start, end) = (Start::Offset(first), page.end_offset);
        }
        let mut consumer = client.consumer(&topic, start).with_tags(tags);
        while self.wanted.get() > 0 {
            let mut records = consumer.poll().await?;
            let _alone = self.output.lock().await;
            records.retain(|record| record.offset < end);
            let wanted = self.wanted.get();
            let unwanted =
                records.split_off(records.len().min(wanted.try_into().unwrap_or(usize::MAX)));
            let position = unwanted
                .first()
                .map(|next| next.offset)
                .or(consumer.position())
                .unwrap_or(0)
                .min(end);
            let count = records.len() as u64;
            let has_partitions = self.partitions.get() > 1 || self.options.partition.is_some();
            print(records, *format, has_partitions.then_some(partition)).await?;
            if let Some(group) = group.as_ref().filter(|_| position > committed.unwrap_or(0)) {
                consumer.commit(group, position).await?;
                committed = Some(position);
            }
            self.wanted.set(wanted - count);
            if position == end {
                break;
            }
        }
        Ok(())
    }
}

/// A group that retention has overtaken could otherwise never read again.
async fn resume(client: &Client, group: &str, topic: &str, position: Option<u64>) -> Result<Start> {
    let Some(position) = position else { return Ok(Start::Oldest) };
    let first = client.describe_topic(topic).await?.first_offset;
    if first <= position {
        return Ok(Start::Offset(position));
    }
    say!(
        "warning: retention has deleted {} that the group had not read in {topic}",
        counted(first - position, "record")
    );
    client.commit_offset(group, topic, first).await?;
    Ok(Start::Oldest)
}

pub async fn print(
    records: Vec<StoredRecord>,
    format: Format,
    partition: Option<u32>,
) -> Result<()> {
    if records.is_empty() {
        return Ok(());
    }
    // A reader that is slow, such as a pager, must not keep the connection's pings unanswered.
    Env::os()
        .blocking(move || print_all(records, format, partition))
        .await
        .context("cannot write the output")
}

fn print_all(records: Vec<StoredRecord>, format: Format, partition: Option<u32>) -> io::Result<()> {
    let mut output = BufWriter::with_capacity(256 << 10, io::stdout().lock());
    for stored in records {
        match format {
            Format::Lines => output.write_all(&stored.record.unwrap_or_default().value)?,
            Format::Records => {
                let mut fields = as_json(stored);
                fields.extend(partition.map(|number| ("partition".into(), number.into())));
                serde_json::to_writer(&mut output, &fields)?;
            }
        }
        output.write_all(b"\n")?;
    }
    output.flush()
}

pub fn as_json(StoredRecord { offset, timestamp_ms, record }: StoredRecord) -> Map<String, Value> {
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

pub fn text_or_base64(name: &str, bytes: &[u8]) -> (String, Value) {
    match str::from_utf8(bytes) {
        Ok(text) => (name.to_owned(), text.into()),
        Err(_) => (format!("{name}_base64"), BASE64_STANDARD.encode(bytes).into()),
    }
}
