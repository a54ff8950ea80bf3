//! `raftlog append`: sends files or standard input to a topic.
//!
//! A *load* is some input on its way to the topic under one producer. It passes through these steps:
//!
//! ```text
//! bytes -formats-> values -records-> records -chunks-> chunks -partitions-> a loader for each partition
//! ```
//!
//! The same input and flags always give each partition the same records in the same order, and that
//! is what lets a load with `--producer` resume. The cluster keeps a count and a checksum of each
//! producer's values. If a first run has stored 700 of 1,000 lines, the second run reads all 1,000
//! again, checks the first 700 against that checksum, and sends the other 300. Nothing is kept on
//! this machine.
//!
//! With `--follow`, each file that a log is rotated through is a load of its own: see
//! [`follow`](mod@follow).

mod chunks;
mod follow;
mod formats;
mod input;
mod load;
mod loader;
mod options;
mod partitions;
mod records;

use std::fs::File;
use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use follow::{Follower, Log};
use formats::Format;
use futures_util::future::try_join_all;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use input::{Input, LeftOut, OnBadValue, cannot_open};
use load::Target;
use loader::{AckRange, Progress};
pub use options::Options;
use options::Wait;
use raftlog_client::{Ack, Client, Consistency, Error, ProducerOptions, Reason, TopicLayout};
use raftlog_runtime::config::UsageError;
use raftlog_runtime::format::counted;
use tokio_util::sync::CancellationToken;
use twox_hash::XxHash3_64;

use crate::output::say;
use crate::partitions::names_among;
use crate::signals::{second_stop_signal, stop_signal};

/// An append that is over sooner shows no progress.
const PROGRESS_DELAY: Duration = Duration::from_millis(300);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// How long to wait for a quorum to count the partitions, before one node's count is taken.
const QUORUM_TIMEOUT: Duration = Duration::from_millis(300);
const STANDARD_INPUT: &str = "-";

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
struct Interrupted;

pub async fn run(client: Client, mut options: Options) -> Result<()> {
    let spec = Arc::new(options.record_spec()?);
    if options.files.is_empty() {
        options.files.push(STANDARD_INPUT.into());
    }
    resolve_partition_zero(&client, &mut options).await?;
    let Options { topic, delay, ack, .. } = &options;
    let client =
        client.with_ack(if *ack == Wait::PageCache { Ack::PageCache } else { Ack::Committed });
    let bar = progress_bar(if options.follow { None } else { total_bytes(&options.files)? })?;
    let began = Instant::now();
    let mut interrupted = pin!(stop_signal()?);
    let layout = tokio::select! {
        layout = layout(&client, &options) => layout.context("stopped after appending 0 records")?,
        () = &mut interrupted => bail!(Interrupted),
    };
    let partitions = names_among(layout.partitions, topic, options.partition)?;
    if options.expect_offset.is_some() && partitions.len() > 1 {
        bail!(UsageError(format!(
            "--expect-offset needs --partition, since {topic} has {}",
            partitions.len()
        )));
    }
    let mut producer_options = ProducerOptions::default();
    producer_options.expected_offset = options.expect_offset;
    producer_options.delay = *delay;
    producer_options.topic_id = layout.topic_id;
    producer_options.learns_topic_id = true;
    let target = Target {
        client,
        partitions,
        spec,
        producer_options,
        progress: Progress::default(),
        left_out: Arc::default(),
    };

    let stopping = CancellationToken::new();
    let given_up = async {
        interrupted.await;
        // A signal is the normal end of --follow, so what has been read is sent first.
        if options.follow {
            stopping.cancel();
            second_stop_signal().await?;
        }
        bail!(Interrupted)
    };
    let outcome = tokio::select! {
        loaded = load(&target, &options, &bar), if !options.follow => loaded,
        followed = follow(&target, &options, &stopping), if options.follow => followed.map(|()| Vec::new()),
        given_up = given_up => given_up,
        () = show_progress(&bar, &target.progress, &options) => unreachable!("it never ends"),
    };
    bar.finish_and_clear();

    let records = counted(target.progress.appended(), "record");
    let skipped = target.progress.skipped.get();
    // A shipper passes over its own records each time that it looks at a file again.
    if skipped > 0 && !options.follow {
        say!("skipped {} that an earlier run had appended", counted(skipped, "record"));
    }
    let ranges = outcome.map_err(|error| {
        let is_unsure = error.is::<Interrupted>()
            || error.downcast_ref().is_some_and(|cause| !matches!(cause, Error::Refused(_)));
        let caveat = if is_unsure { ", and the next ones may have gone in too" } else { "" };
        error.context(format!("stopped after appending {records}{caveat}"))
    })?;
    let place = describe_place(&ranges, &target, &options);
    let is_unflushed = ranges.iter().any(|range| !range.last.flushed);
    let caveat = if is_unflushed { ", without waiting for a flush" } else { "" };
    let name = &target.partitions[0];
    say!("appended {records} to {name}{place} in {:.2} s{caveat}", began.elapsed().as_secs_f64());
    report_left_out(&target);
    if options.tombstone && !is_compacted(&target.client, name).await? {
        say!(
            "warning: {name} is not compacted, so no key is deleted. `raftlog topic erase` does that"
        );
    }
    Ok(())
}

/// Takes `orders#0` for partition 0 of `orders`, unless a topic has that very name. Only the other
/// partitions have such names in the cluster.
async fn resolve_partition_zero(client: &Client, options: &mut Options) -> Result<()> {
    if let Some(topic) = options.topic.strip_suffix("#0")
        && client.layout(&options.topic).await?.topic_id.is_none()
        && client.layout(topic).await?.topic_id.is_some()
    {
        options.topic = topic.to_owned();
        options.partition = Some(0);
    }
    Ok(())
}

/// The words that follow "appended 3 records to orders", such as " at offsets 0 to 2".
fn describe_place(ranges: &[AckRange], target: &Target, options: &Options) -> String {
    if let Some(delay) = options.delay
        && !ranges.is_empty()
    {
        return format!(", to be delivered after {},", humantime::format_duration(delay));
    }
    if target.partitions.len() > 1 {
        // With several loads, the ranges do not count the partitions.
        if options.has_a_load_for_each_file() {
            return String::new();
        }
        return format!(" in {}", counted(ranges.len() as u64, "partition"));
    }
    let first = ranges.first().and_then(|range| range.first.offset);
    let last = ranges.last().and_then(|range| range.last.offset);
    match first.zip(last) {
        Some((first, last)) if first == last => format!(" at offset {first}"),
        Some((first, last)) => format!(" at offsets {first} to {last}"),
        None => String::new(),
    }
}

fn report_left_out(target: &Target) {
    let LeftOut { blanks, bad_values } = *target.left_out.lock();
    let is_csv = target.spec.syntax.format == Format::Csv;
    if blanks > 0 {
        say!("skipped {}", counted(blanks, if is_csv { "empty row" } else { "blank line" }));
    }
    if bad_values > 0 {
        let bad = counted(bad_values, if is_csv { "bad row" } else { "bad line" });
        say!("warning: left out {bad}, each of which is named above");
    }
}

async fn is_compacted(client: &Client, topic: &str) -> Result<bool> {
    match client.clone().with_consistency(Consistency::Local).topic_details(topic).await {
        Err(error) if error.reason() == Some(Reason::TopicNotFound) => Ok(false),
        details => Ok(details?.settings.is_some_and(|settings| settings.compact())),
    }
}

/// Records that may go to any partition do not wait long for a quorum to count the partitions. An
/// append's own error then names the stage that is stuck, and `--ack page-cache` needs no quorum.
async fn layout(client: &Client, options: &Options) -> Result<TopicLayout, Error> {
    let from_one_node = async {
        tokio::time::sleep(QUORUM_TIMEOUT).await;
        client.clone().with_consistency(Consistency::Local).layout(&options.topic).await
    };
    tokio::select! {
        layout = client.layout(&options.topic) => layout,
        layout = from_one_node, if options.may_go_anywhere() => layout,
    }
}

/// Returns a range for each load and each partition that has got records from that load.
async fn load(target: &Target, options: &Options, bar: &ProgressBar) -> Result<Vec<AckRange>> {
    let Options { files, producer, .. } = options;
    let is_named = files.len() > 1;
    let is_growing = options.growing;
    let is_resumable = producer.is_some();
    let files_per_load = if options.has_a_load_for_each_file() { 1 } else { files.len() };
    let mut ranges = Vec::new();
    for files in files.chunks(files_per_load) {
        let name = match producer {
            Some(name) => {
                let name = name_for(name, &files[0], options)?;
                Some(follow::producer_to_resume(target, name).await?)
            }
            None => None,
        };
        let bar = bar.clone();
        let inputs = Vec::from(files).into_iter().map(move |path| {
            Ok(Input {
                reader: Box::new(bar.wrap_read(open(&path)?)),
                may_be_cut: is_resumable && !path.is_file(),
                path: Some(path).filter(|path| path != STANDARD_INPUT),
                is_named,
                is_growing: Arc::new(is_growing.into()),
                on_bad_value: OnBadValue::Stop,
            })
        });
        ranges.extend(target.load(target.read(inputs)?, name).await?);
    }
    Ok(ranges)
}

/// A single log is shipped under the producer's name itself, and each of several logs under a name of
/// its own. Going from one form to the other would send a log again, so that is refused.
async fn follow(target: &Target, options: &Options, stopping: &CancellationToken) -> Result<()> {
    let name =
        options.producer.clone().unwrap_or_else(|| format!("{:032x}", rand::random::<u128>()));
    let mut followers = Vec::new();
    for log in &options.files {
        let mut own_name = name.clone();
        let mut other_form = name_among_others(&name, log)?;
        if options.files.len() > 1 {
            std::mem::swap(&mut own_name, &mut other_form);
        }
        let others = options.files.iter().filter(|other| *other != log).cloned().collect();
        let followed = Log { path: log.clone(), others };
        let follower = Follower::new(target, followed.clone(), own_name, stopping.clone());
        let earlier = Follower::new(target, followed, other_form, stopping.clone());
        if !follower.has_begun().await? && earlier.can_resume().await? {
            bail!(
                "--producer {name} has shipped {} {}, and would now send it all again. Keep that \
                 command as it was, and ship new logs under another name",
                log.display(),
                if options.files.len() > 1 { "as its only file" } else { "among other files" },
            );
        }
        followers.push(follower.run());
    }
    try_join_all(followers).await.map(drop)
}

/// The producer of the load that begins with this file.
fn name_for(name: &str, file: &Path, options: &Options) -> Result<String> {
    if options.files.len() == 1 || !options.has_a_load_for_each_file() {
        return Ok(name.to_owned());
    }
    name_among_others(name, file)
}

fn name_among_others(name: &str, file: &Path) -> Result<String> {
    let hash = XxHash3_64::oneshot(std::path::absolute(file)?.as_os_str().as_encoded_bytes());
    Ok(format!("{name}/{hash:016x}"))
}

fn open(path: &Path) -> Result<Box<dyn Read + Send>> {
    if path != STANDARD_INPUT {
        return Ok(Box::new(File::open(path).with_context(|| cannot_open(path))?));
    }
    if std::io::stdin().is_terminal() {
        say!("reading records from the terminal; end with Ctrl-D");
    }
    Ok(Box::new(std::io::stdin()))
}

/// `None` if one of the inputs is a pipe. Each file is opened, so that a typo in the last name is found
/// before the first file is loaded.
fn total_bytes(files: &[PathBuf]) -> Result<Option<u64>> {
    let mut total = Some(0);
    for path in files {
        let mut length = None;
        if path != STANDARD_INPUT {
            let metadata = path.metadata().with_context(|| cannot_open(path))?;
            ensure!(!metadata.is_dir(), "{} is a folder: give the files in it", path.display());
            if metadata.is_file() {
                open(path)?;
                length = Some(metadata.len());
            }
        }
        total = total.zip(length).map(|(total, length)| total + length);
    }
    Ok(total)
}

fn progress_bar(length: Option<u64>) -> Result<ProgressBar> {
    let template = match length {
        Some(_) => "{bar:30} {bytes}/{total_bytes}, {bytes_per_sec}, {msg}, {eta} left",
        None => "{spinner} {msg}",
    };
    let bar = ProgressBar::with_draw_target(length, ProgressDrawTarget::hidden());
    Ok(bar.with_style(ProgressStyle::with_template(template)?))
}

/// Never returns.
async fn show_progress(bar: &ProgressBar, progress: &Progress, options: &Options) {
    tokio::time::sleep(PROGRESS_DELAY).await;
    let is_typed =
        std::io::stdin().is_terminal() && options.files.iter().any(|path| path == STANDARD_INPUT);
    // A bar would get in the way of someone who is typing.
    if !is_typed {
        // This target draws only on a terminal.
        bar.set_draw_target(ProgressDrawTarget::stderr());
    }
    loop {
        bar.set_message(format!("{} acknowledged", counted(progress.appended(), "record")));
        bar.tick();
        tokio::time::sleep(PROGRESS_INTERVAL).await;
    }
}
