//! `raftlog read`: prints a topic's records, or gives them to a command.
//!
//! Without `--follow`, the partitions are read one after another, each up to the end that it had
//! when its turn came. With `--follow`, they are all read at once over two streams, and partitions
//! that are added later join in.
//!
//! With `--group`, the rule is that no record is skipped: the group's position moves only past
//! records that the output's reader has taken. After `raftlog read orders --group billing | head
//! -3`, the next run begins with the fourth record, although a whole page had been fetched.

mod counting_writer;
mod group_output;

use std::collections::BTreeMap;
use std::ffi::OsString;

use anyhow::{Result, bail};
use clap::Args;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use group_output::{CONCURRENT_CALLS, Commit, GroupOutput};
use raftlog_client::{Client, Consistency, Start, StoredRecord};
use raftlog_runtime::config::UsageError;
use raftlog_runtime::format::counted;

use crate::advice::tell_if_missing;
use crate::output::say;
use crate::partitions::partition_names;
use crate::record_format::{Format, Printed, print};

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
    let mut reader = Reader {
        client: &client,
        options: &options,
        start: start.unwrap_or(Start::Oldest),
        wanted: options.count.unwrap_or(u64::MAX),
        shows_partitions: names.len() > 1 || partition.is_some(),
        committed: BTreeMap::new(),
        output: group_output,
    };
    let read = if options.follow {
        tokio::select! {
            read = reader.read_all(names) => read,
            () = tell_if_missing(client.clone(), topic) => Ok(()),
        }
    } else {
        reader.read_all(names).await
    };
    match reader.output {
        Some(group_output) => group_output.finish(read).await,
        None => read,
    }
}

struct Reader<'a> {
    client: &'a Client,
    options: &'a Options,
    /// Where each partition begins, unless there is a group.
    start: Start,
    /// How many more records `--count` allows.
    wanted: u64,
    shows_partitions: bool,
    /// The group's positions, by partition.
    committed: BTreeMap<u32, u64>,
    /// `None` without `--group`.
    output: Option<GroupOutput>,
}

/// Records of one partition.
struct Page {
    partition: u32,
    records: Vec<StoredRecord>,
    /// The position once they have all been taken.
    next: u64,
}

impl Reader<'_> {
    async fn read_all(&mut self, names: Vec<String>) -> Result<()> {
        let Options { follow, partition, .. } = *self.options;
        if follow && partition.is_none() {
            return self.follow_topic(names).await;
        }
        for (number, name) in (0..).zip(names) {
            self.read_partition(&name, partition.unwrap_or(number)).await?;
        }
        Ok(())
    }

    /// Ends only when enough has been printed.
    async fn follow_topic(&mut self, names: Vec<String>) -> Result<()> {
        let lookups = stream::iter(&names).map(|name| self.start_in(name));
        let found: Vec<_> = lookups.buffered(CONCURRENT_CALLS).try_collect().await?;
        let mut starts = Vec::new();
        for (partition, (start, committed)) in (0..).zip(found) {
            starts.push((partition, start));
            self.committed.extend(committed.map(|position| (partition, position)));
        }
        let Options { topic, tag: tags, .. } = self.options;
        let mut consumer = self
            .client
            .partitioned_consumer(topic, Start::Oldest)
            .with_starts(starts)
            .with_tags(tags);
        while self.wanted > 0 {
            let (partition, records) = consumer.poll().await?;
            self.shows_partitions |= consumer.partition_count() > 1;
            let page =
                Page { partition, records, next: consumer.position(partition).unwrap_or_default() };
            self.write(page, |group, position| {
                consumer.commit(group, partition, position).boxed_local()
            })
            .await?;
        }
        Ok(())
    }

    async fn read_partition(&mut self, name: &str, partition: u32) -> Result<()> {
        let client = self.client;
        let Options { group, tag: tags, follow, .. } = self.options;
        let (mut start, committed) = self.start_in(name).await?;
        self.committed.extend(committed.map(|position| (partition, position)));

        // Without --follow, a first request says where to stop.
        let mut end = u64::MAX;
        if !follow && start == Start::Oldest {
            let bounds = client.describe_topic(name).await?;
            if bounds.first_offset == bounds.end_offset {
                return Ok(());
            }
            end = bounds.end_offset;
        } else if !follow {
            let max_records = 1;
            let page = client.read(name, start, max_records).await?;
            // Even with no record left, a group's position must move past the gap.
            let first = page.records.first().map_or(page.next_offset, |first| first.offset);
            if page.records.is_empty() && (group.is_none() || Some(first) == committed) {
                return Ok(());
            }
            start = Start::Offset(first);
            end = page.end_offset;
        }
        let mut consumer = client.consumer(name, start).with_tags(tags);
        while self.wanted > 0 {
            let mut records = consumer.poll().await?;
            records.retain(|record| record.offset < end);
            let next = consumer.position().unwrap_or_default().min(end);
            let page = Page { partition, records, next };
            self.write(page, |group, position| consumer.commit(group, position).boxed_local())
                .await?;
            if next == end {
                break;
            }
        }
        Ok(())
    }

    /// Where to begin in a partition, and the group's position there.
    async fn start_in(&self, name: &str) -> Result<(Start, Option<u64>)> {
        let Some(group) = &self.options.group else { return Ok((self.start, None)) };
        let committed = self.client.fetch_offset(group, name).await?;
        Ok((resume(self.client, group, name, committed).await?, committed))
    }

    /// Writes as much of the page as `--count` allows. `commit` gets a group and its new position.
    async fn write(&mut self, page: Page, commit: impl FnOnce(&str, u64) -> Commit) -> Result<()> {
        let Page { partition, mut records, next } = page;
        let unwanted =
            records.split_off(records.len().min(self.wanted.try_into().unwrap_or(usize::MAX)));
        let position = unwanted.first().map_or(next, |first| first.offset);
        let committed = self.committed.get(&partition).copied().unwrap_or(0);
        let count = records.len() as u64;
        if count == 0 && (self.output.is_none() || position <= committed) {
            return Ok(());
        }
        let format = self.options.format;
        let shown_partition = self.shows_partitions.then_some(partition);
        if let Some((group, output)) = self.options.group.as_ref().zip(self.output.as_mut()) {
            let offsets = Vec::from_iter(records.iter().map(|record| record.offset));
            let commit_after = |taken: usize| {
                let position = offsets.get(taken).copied().unwrap_or(position);
                let has_moved = position > committed && (taken > 0 || count == 0);
                has_moved.then(|| commit(group, position))
            };
            let format_page = move || Printed::of(records, format, shown_partition);
            output.write_page(partition, format_page, commit_after).await?;
            self.committed.insert(partition, committed.max(position));
        } else {
            print(records, format, shown_partition).await?;
        }
        self.wanted -= count;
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
