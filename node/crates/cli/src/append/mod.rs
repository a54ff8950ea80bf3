//! `raftlog append`: sends files or standard input to a topic.
//!
//! `formats` cuts an input into values, `records` makes records of those, and `input` gathers them in
//! `chunks`. A `load` shares the chunks out among `partitions`, each of which has a `loader`.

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
use loader::Progress;
pub use options::Options;
use options::Wait;
use raftlog_client::{
    Ack, Appended, Client, Consistency, Error, ProducerOptions, Reason, TopicLayout,
};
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
    if let Some(topic) = options.topic.strip_suffix("#0")
        && client.layout(&options.topic).await?.topic_id.is_none()
        && client.layout(topic).await?.topic_id.is_some()
    {
        (options.topic, options.partition) = (topic.to_owned(), Some(0));
    }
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
        // That is how following ends, so what has been read is sent first.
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
    let ends = outcome.map_err(|error| {
        let is_unsure = error.is::<Interrupted>()
            || error.downcast_ref().is_some_and(|it| !matches!(it, Error::Refused(_)));
        let caveat = if is_unsure { ", and the next ones may have gone in too" } else { "" };
        error.context(format!("stopped after appending {records}{caveat}"))
    })?;
    let offsets =
        ends.first().zip(ends.last()).map(|([first, _], [_, last])| [first.offset, last.offset]);
    let place = match (offsets, delay) {
        (Some(_), Some(delay)) => {
            format!(", to be delivered after {},", humantime::format_duration(*delay))
        }
        _ if target.partitions.len() > 1 && !options.has_a_load_for_each_file() => {
            format!(" in {}", counted(ends.len() as u64, "partition"))
        }
        _ if target.partitions.len() > 1 => String::new(),
        (Some([Some(first), Some(last)]), _) if first == last => format!(" at offset {first}"),
        (Some([Some(first), Some(last)]), _) => format!(" at offsets {first} to {last}"),
        _ => String::new(),
    };
    let is_unflushed = ends.iter().any(|[_, last]| !last.flushed);
    let caveat = if is_unflushed { ", without waiting for a flush" } else { "" };
    let topic = &target.partitions[0];
    say!("appended {records} to {topic}{place} in {:.2} s{caveat}", began.elapsed().as_secs_f64());
    let LeftOut { blanks, bad_values } = *target.left_out.lock();
    let is_csv = target.spec.syntax.format == Format::Csv;
    if blanks > 0 {
        say!("skipped {}", counted(blanks, if is_csv { "empty row" } else { "blank line" }));
    }
    if bad_values > 0 {
        let bad = counted(bad_values, if is_csv { "bad row" } else { "bad line" });
        say!("warning: left out {bad}, each of which is named above");
    }
    if options.tombstone && !is_compacted(&target.client, topic).await? {
        say!(
            "warning: {topic} is not compacted, so no key is deleted. `raftlog topic erase` does that"
        );
    }
    Ok(())
}

async fn is_compacted(client: &Client, topic: &str) -> Result<bool> {
    match client.clone().with_consistency(Consistency::Local).topic_details(topic).await {
        Err(error) if error.reason() == Some(Reason::TopicNotFound) => Ok(false),
        details => Ok(details?.settings.is_some_and(|settings| settings.compact())),
    }
}

/// Records that may go to any partition do not wait for a quorum to say how many there are. An
/// append's own error then names the stage that is stuck, and `--ack page-cache` needs no quorum.
async fn layout(client: &Client, options: &Options) -> Result<TopicLayout, Error> {
    let as_one_node_has_it = async {
        tokio::time::sleep(QUORUM_TIMEOUT).await;
        client.clone().with_consistency(Consistency::Local).layout(&options.topic).await
    };
    tokio::select! {
        layout = client.layout(&options.topic) => layout,
        layout = as_one_node_has_it, if options.may_go_anywhere() => layout,
    }
}

/// Returns the first and last acknowledgement of each load in each partition.
async fn load(target: &Target, options: &Options, bar: &ProgressBar) -> Result<Vec<[Appended; 2]>> {
    let Options { files, producer, growing, .. } = options;
    let (is_named, is_growing, is_resumable) = (files.len() > 1, *growing, producer.is_some());
    let mut ends = Vec::new();
    for files in files.chunks(if options.has_a_load_for_each_file() { 1 } else { files.len() }) {
        let name = match producer {
            Some(name) => {
                Some(follow::producer_to_resume(target, name_for(name, &files[0], options)?).await?)
            }
            None => None,
        };
        let bar = bar.clone();
        let inputs = Vec::from(files).into_iter().map(move |path| {
            Ok(Input {
                reader: Box::new(bar.wrap_read(open(&path)?)),
                may_be_cut: is_resumable && !path.is_file(),
                path: Some(path).filter(|it| it != STANDARD_INPUT),
                is_named,
                is_growing: Arc::new(is_growing.into()),
                on_bad_value: OnBadValue::Stop,
            })
        });
        ends.extend(target.load(target.read(inputs)?, name).await?);
    }
    Ok(ends)
}

async fn follow(target: &Target, options: &Options, stopping: &CancellationToken) -> Result<()> {
    let name =
        options.producer.clone().unwrap_or_else(|| format!("{:032x}", rand::random::<u128>()));
    let mut followers = Vec::new();
    for log in &options.files {
        let mut names = [name.clone(), name_among_others(&name, log)?];
        if options.files.len() > 1 {
            names.reverse();
        }
        let others = options.files.iter().filter(|other| *other != log).cloned().collect();
        let followed = Log { path: log.clone(), others };
        let [follower, earlier] =
            names.map(|name| Follower::new(target, followed.clone(), name, stopping.clone()));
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

/// `None` if one of them is a pipe. A slip in the last name is found before the first file is loaded.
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

async fn show_progress(bar: &ProgressBar, progress: &Progress, options: &Options) {
    tokio::time::sleep(PROGRESS_DELAY).await;
    // A bar would get in the way of someone who is typing.
    if !(std::io::stdin().is_terminal() && options.files.iter().any(|it| it == STANDARD_INPUT)) {
        // This target draws only on a terminal.
        bar.set_draw_target(ProgressDrawTarget::stderr());
    }
    loop {
        bar.set_message(format!("{} acknowledged", counted(progress.appended(), "record")));
        bar.tick();
        tokio::time::sleep(PROGRESS_INTERVAL).await;
    }
}
