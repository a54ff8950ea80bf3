//! `raftlog read`: prints a topic's records, or gives them to a command.
//!
//! Without `--follow`, the partitions are read one after another, each up to the end that it had
//! when its turn came. With `--follow`, they are all read at once, and partitions that are added
//! later join in.
//!
//! With `--group`, the rule is that no record is skipped: the group's position moves only past
//! records that the output's reader has taken. After `raftlog read orders --group billing | head
//! -3`, the next run begins with the fourth record, although a whole page had been fetched.

mod counting_writer;
mod group_output;

use std::cell::Cell;
use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use futures_util::stream::{self, FuturesUnordered};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use group_output::GroupOutput;
use raftlog_client::{Client, Consistency, Start, partition_name};
use raftlog_runtime::config::UsageError;
use raftlog_runtime::format::counted;
use tokio::sync::Mutex;

use crate::advice::tell_if_missing;
use crate::output::say;
use crate::partitions::partition_names;
use crate::record_format::{Format, Printed, print};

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
    #[arg(long, value_name = "TIME", group = "start", value_parser = crate::start::since)]
    since: Option<i64>,
    /// Begin so many records before the end of each partition, counted before --tag
    #[arg(long, value_name = "N", group = "start")]
    last: Option<u64>,
    /// Begin at this group's position, and move it past what the output's reader takes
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
    /// A program that gets the records on standard input. They are committed only if it exits 0
    #[arg(last = true, requires = "group", conflicts_with = "follow")]
    command: Vec<OsString>,
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    let client = if options.local { client.with_consistency(Consistency::Local) } else { client };
    let Options { topic, partition, from, since, last, .. } = &options;
    let names = partition_names(&client, topic, *partition).await?;
    if from.is_some() && names.len() > 1 {
        bail!(UsageError(format!("--from needs --partition, since {topic} has {}", names.len())));
    }
    let start = from.map(Start::Offset).or(since.map(Start::TimestampMs)).or(last.map(Start::Last));
    let group_output = match (&options.group, &options.command[..]) {
        (None, _) => None,
        (Some(_), []) => Some(GroupOutput::to_standard_output()?),
        (Some(_), command) => Some(GroupOutput::to_command(command)?),
    };
    let reader = Reader {
        client: &client,
        options: &options,
        wanted: options.count.unwrap_or(u64::MAX).into(),
        partitions: (names.len() as u32).into(),
        output: Mutex::new(group_output),
    };
    let read = read_all(&reader, names, start).await;
    match reader.output.into_inner() {
        Some(group_output) => group_output.finish(read).await,
        None => read,
    }
}

async fn read_all(reader: &Reader<'_>, names: Vec<String>, start: Option<Start>) -> Result<()> {
    let Reader { client, options, .. } = *reader;
    let Options { topic, partition, .. } = options;
    let reads = (0..).zip(names).map(|(number, name)| {
        reader.read(name, partition.unwrap_or(number), start.unwrap_or(Start::Oldest))
    });
    if !options.follow {
        return stream::iter(reads).then(|read| read).try_collect().await;
    }

    let mut reads = FuturesUnordered::from_iter(reads);
    let mut discovery = std::pin::pin!(reader.more_partitions());
    let mut notice = std::pin::pin!(tell_if_missing(client.clone(), topic));
    loop {
        tokio::select! {
            () = &mut notice => {}
            // With --follow, a read ends only when enough has been printed.
            Some(ended) = reads.next() => return ended,
            count = &mut discovery, if partition.is_none() => {
                let count = count?;
                let added = reader.partitions.replace(count)..count;
                for number in added {
                    reads.push(reader.read(partition_name(topic, number), number, Start::Oldest));
                }
                discovery.set(reader.more_partitions());
            }
        }
    }
}

/// What the readers of a topic's partitions share.
struct Reader<'a> {
    client: &'a Client,
    options: &'a Options,
    /// How many more records `--count` allows.
    wanted: Cell<u64>,
    partitions: Cell<u32>,
    /// Held from printing a page until the group's position is past it. `None` without `--group`.
    output: Mutex<Option<GroupOutput>>,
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

    async fn read(&self, name: String, partition: u32, mut start: Start) -> Result<()> {
        let client = self.client;
        let Options { group, tag: tags, follow, format, .. } = self.options;
        let mut committed = None;
        if let Some(group) = group {
            committed = client.fetch_offset(group, &name).await?;
            start = resume(client, group, &name, committed).await?;
        }

        // Without --follow, a first request says where to stop.
        let mut end = u64::MAX;
        if !follow && start == Start::Oldest {
            let bounds = client.describe_topic(&name).await?;
            if bounds.first_offset == bounds.end_offset {
                return Ok(());
            }
            end = bounds.end_offset;
        } else if !follow {
            let max_records = 1;
            let page = client.read(&name, start, max_records).await?;
            // Even with no record left, a group's position must move past the gap.
            let first = page.records.first().map_or(page.next_offset, |first| first.offset);
            if page.records.is_empty() && (group.is_none() || Some(first) == committed) {
                return Ok(());
            }
            start = Start::Offset(first);
            end = page.end_offset;
        }
        let mut consumer = client.consumer(&name, start).with_tags(tags);
        while self.wanted.get() > 0 {
            let mut records = consumer.poll().await?;
            let mut output = self.output.lock().await;
            records.retain(|record| record.offset < end);
            let wanted = self.wanted.get();
            let unwanted =
                records.split_off(records.len().min(wanted.try_into().unwrap_or(usize::MAX)));
            let first_unwanted = unwanted.first().map(|next| next.offset);
            let position = first_unwanted.or(consumer.position()).unwrap_or_default().min(end);
            let count = records.len() as u64;
            let has_partitions = self.partitions.get() > 1 || self.options.partition.is_some();
            let format = *format;
            let shown_partition = has_partitions.then_some(partition);
            if let Some((group, group_output)) = group.as_ref().zip(output.as_mut()) {
                let offsets = Vec::from_iter(records.iter().map(|record| record.offset));
                let commit_after = |taken: usize| {
                    let position = offsets.get(taken).copied().unwrap_or(position);
                    let has_moved = position > committed.unwrap_or(0) && (taken > 0 || count == 0);
                    has_moved.then(|| consumer.commit(group, position).boxed_local())
                };
                let format_page = move || Printed::of(records, format, shown_partition);
                group_output.write_page(partition, format_page, commit_after).await?;
                committed = committed.max(Some(position));
            } else {
                print(records, format, shown_partition).await?;
            }
            self.wanted.set(wanted - count);
            if position == end {
                break;
            }
        }
        Ok(())
    }
}

/// Where a group goes on. If retention has deleted the records at its position, the position is moved
/// to the oldest record, since the group could otherwise never read again.
async fn resume(
    client: &Client,
    group: &str,
    partition: &str,
    position: Option<u64>,
) -> Result<Start> {
    let Some(position) = position else { return Ok(Start::Oldest) };
    let first = client.describe_topic(partition).await?.first_offset;
    if first <= position {
        return Ok(Start::Offset(position));
    }
    say!(
        "warning: retention has deleted {} that the group had not read in {partition}",
        counted(first - position, "record")
    );
    client.commit_offset(group, partition, first).await?;
    Ok(Start::Oldest)
}
