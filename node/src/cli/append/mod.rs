//! `raftlog append`: sends a file or standard input to a topic.

mod input;
mod loader;
mod partitions;
mod records;

use std::fs::File;
use std::io::{IsTerminal, Read};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use futures_util::future::try_join_all;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use input::Format;
use loader::{Loader, Progress};
use partitions::Splitter;
use raftlog_client::{
    Ack, Appended, Client, Consistency, Error, Header, ProducerOptions, TOMBSTONE_HEADER,
};
use raftlog_proto::limits;
use records::Recipe;
use tokio::sync::oneshot;

use super::output::say;
use super::partition_names;
use crate::config::{UsageError, values};
use crate::types::format::counted;

/// An append that is over sooner shows no progress.
const PROGRESS_DELAY: Duration = Duration::from_millis(300);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const QUORUM_PATIENCE: Duration = Duration::from_millis(300);

#[derive(Args)]
pub struct Options {
    /// Created by its first append
    topic: String,
    /// The input. Without it, or with -, standard input
    file: Option<PathBuf>,
    /// What one record is [default: lines, or jsonl with a field]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// A name for this load. Run again, it adds only what is missing
    #[arg(long, value_name = "NAME")]
    producer: Option<String>,
    /// Send every record to this partition, and not to that of its key
    #[arg(long, value_name = "P")]
    partition: Option<u32>,
    /// Delete the records' keys from a compacted topic
    #[arg(long)]
    tombstone: bool,
    /// A key for every record
    #[arg(long)]
    key: Option<String>,
    /// Take each key from this field of the JSON, such as properties.net
    #[arg(long, value_name = "PATH", conflicts_with = "key")]
    key_field: Option<String>,
    /// A tag for every record
    #[arg(long)]
    tag: Option<String>,
    /// Take each tag from this field of the JSON
    #[arg(long, value_name = "PATH", conflicts_with = "tag")]
    tag_field: Option<String>,
    /// Append only if the first record gets this offset
    #[arg(long, value_name = "N")]
    expect_offset: Option<u64>,
    /// Store the records now, and let readers have them after this long
    #[arg(long, value_name = "DURATION", value_parser = delay, conflicts_with = "expect_offset")]
    delay: Option<Duration>,
    /// A header for every record
    #[arg(long, value_name = "NAME=VALUE", value_parser = header)]
    header: Vec<Header>,
    /// What each acknowledgement waits for
    #[arg(long, value_enum, default_value_t = Wait::Committed)]
    ack: Wait,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Wait {
    /// The leader and a majority
    Committed,
    /// Only the leader's page cache. A failover may lose or repeat records
    PageCache,
}

fn header(text: &str) -> Result<Header, &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE")?;
    Ok(Header { name: name.to_owned(), value: value.to_owned().into() })
}

fn delay(text: &str) -> Result<Duration, String> {
    let delay = humantime::parse_duration(text).or_else(|_| values::duration(text))?;
    if delay.as_millis() > limits::DELAY_MS as u128 {
        Err("the limit is 30 days".into())
    } else {
        Ok(delay)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
struct Interrupted;

impl Options {
    /// Records that may go to any partition do not wait for a quorum to say how many there are. An
    /// append's own error then names the stage that is stuck, and `--ack page-cache` needs no quorum.
    async fn partitions(&self, client: &Client) -> Result<Vec<String>> {
        let may_go_anywhere =
            [&self.key, &self.key_field, &self.producer].iter().all(|it| it.is_none())
                && self.format != Some(Format::Records)
                && self.partition.is_none()
                && self.expect_offset.is_none();
        let as_one_node_has_them = async {
            tokio::time::sleep(QUORUM_PATIENCE).await;
            partition_names(&client.clone().with_consistency(Consistency::Local), &self.topic, None)
                .await
        };
        tokio::select! {
            names = partition_names(client, &self.topic, self.partition) => names,
            names = as_one_node_has_them, if may_go_anywhere => names,
        }
    }

    fn recipe(&self) -> Result<Recipe> {
        let has_field = self.key_field.is_some() || self.tag_field.is_some();
        let format = self.format.unwrap_or(if has_field { Format::Jsonl } else { Format::Lines });
        if has_field && format != Format::Jsonl {
            bail!(UsageError("--key-field and --tag-field need --format jsonl".into()));
        } else if self.ack == Wait::PageCache
            && (self.producer.is_some() || self.expect_offset.is_some())
        {
            bail!(UsageError(
                "--producer and --expect-offset cannot go with --ack page-cache".into()
            ));
        }
        if self.tombstone
            && self.key.is_none()
            && self.key_field.is_none()
            && format != Format::Records
        {
            bail!(UsageError("--tombstone deletes a key: give --key or --key-field".into()));
        }
        let tombstone =
            self.tombstone.then(|| Header { name: TOMBSTONE_HEADER.into(), ..Header::default() });
        Ok(Recipe {
            format,
            key: self.key.clone().map(Into::into),
            key_field: self.key_field.clone(),
            tag: self.tag.clone(),
            tag_field: self.tag_field.clone(),
            headers: self.header.iter().cloned().chain(tombstone).collect(),
            fills_batches: self.expect_offset.is_some(),
            may_be_cut: self.producer.is_some()
                && self.file.as_ref().is_none_or(|file| !file.is_file()),
        })
    }
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    let (recipe, Options { topic, file, delay, ack, .. }) = (options.recipe()?, &options);
    let client =
        client.with_ack(if *ack == Wait::PageCache { Ack::PageCache } else { Ack::Committed });
    let mut wanted = ProducerOptions::default();
    (wanted.name, wanted.expected_offset, wanted.delay) =
        (options.producer.clone(), options.expect_offset, *delay);
    let ((input, bar), began) = (open(file.clone())?, Instant::now());
    let interrupted = super::stop_signal()?;
    let mut interrupted = std::pin::pin!(interrupted);
    let names = tokio::select! {
        names = options.partitions(&client) => names.context("stopped after appending 0 records")?,
        () = &mut interrupted => bail!(Interrupted),
    };
    if options.expect_offset.is_some() && names.len() > 1 {
        bail!(UsageError(format!(
            "--expect-offset needs --partition, since {topic} has {}",
            names.len()
        )));
    }

    // The input is read on a thread of its own, since it may be a pipe that is silent for hours.
    let ((mut splitter, shares), (ending, mut ended)) =
        (Splitter::new(names.len()), oneshot::channel());
    std::thread::Builder::new().spawn(move || {
        // Nobody listens any more if the load has failed.
        ending.send(recipe.read(input, |chunk| splitter.send(chunk))).ok();
        drop(splitter);
    })?;
    let progress = Vec::from_iter(names.iter().map(|_| Progress::default()));
    let loaders = names.iter().zip(&progress).zip(shares).map(|((name, progress), share)| {
        Loader::new(&client, name, wanted.clone(), progress, share).run()
    });
    let loaded = tokio::select! {
        loaded = try_join_all(loaders) => loaded,
        () = interrupted => Err(Interrupted.into()),
        () = show(&bar, &progress) => unreachable!("it never ends"),
    };
    bar.finish_and_clear();

    // What came before a bad line has gone in.
    let read = ended.try_recv().unwrap_or(Ok(0));
    let outcome = match (loaded, read) {
        (Err(error), _) if error.is::<Error>() || error.is::<Interrupted>() => Err(error),
        (loaded, read) => read.and_then(|blank_lines| Ok((loaded?, blank_lines))),
    };
    let records = counted(progress.iter().map(Progress::appended).sum(), "record");
    let skipped = progress.iter().map(|it| it.skipped.get()).sum();
    if skipped > 0 {
        say!("skipped {} that an earlier run had appended", counted(skipped, "record"));
    }
    let (ends, blank_lines) = outcome.map_err(|error| {
        let is_unsure = error.is::<Interrupted>()
            || error.downcast_ref().is_some_and(|it| !matches!(it, Error::Refused(_)));
        let caveat = if is_unsure { ", and the next ones may have gone in too" } else { "" };
        error.context(format!("stopped after appending {records}{caveat}"))
    })?;
    let used = ends.iter().flatten().count() as u64;
    let ends = ends.into_iter().flatten().next();
    let place = match (ends.as_ref().map(|ends| ends.each_ref().map(|it| it.offset)), delay) {
        (Some(_), Some(delay)) => {
            format!(", to be delivered after {},", humantime::format_duration(*delay))
        }
        _ if names.len() > 1 => format!(" in {}", counted(used, "partition")),
        (Some([Some(first), Some(last)]), _) if first == last => format!(" at offset {first}"),
        (Some([Some(first), Some(last)]), _) => format!(" at offsets {first} to {last}"),
        _ => String::new(),
    };
    let is_unflushed = ends.is_some_and(|[_, Appended { flushed, .. }]| !flushed);
    let caveat = if is_unflushed { ", without waiting for a flush" } else { "" };
    let topic = &names[0];
    say!("appended {records} to {topic}{place} in {:.2} s{caveat}", began.elapsed().as_secs_f64());
    if blank_lines > 0 {
        say!("skipped {}", counted(blank_lines, "blank line"));
    }
    Ok(())
}

/// The input, and a bar that follows how much of it has been read.
fn open(file: Option<PathBuf>) -> Result<(Box<dyn Read + Send>, ProgressBar)> {
    let (input, length): (Box<dyn Read + Send>, _) =
        match file.filter(|path| path.as_os_str() != "-") {
            Some(path) => {
                let file =
                    File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
                let metadata = file.metadata()?;
                ensure!(!metadata.is_dir(), "{} is a folder: give a file", path.display());
                (Box::new(file), metadata.is_file().then_some(metadata.len()))
            }
            // A bar would get in the way of someone who is typing.
            None if std::io::stdin().is_terminal() => {
                say!("reading records from the terminal; end with Ctrl-D");
                return Ok((Box::new(std::io::stdin()), ProgressBar::hidden()));
            }
            None => (Box::new(std::io::stdin()), None),
        };
    let template = match length {
        Some(_) => "{bar:30} {bytes}/{total_bytes}, {bytes_per_sec}, {msg}, {eta} left",
        None => "{spinner} {bytes}, {bytes_per_sec}, {msg}",
    };
    let progress = ProgressBar::with_draw_target(length, ProgressDrawTarget::hidden());
    progress.set_style(ProgressStyle::with_template(template)?);
    Ok((Box::new(progress.wrap_read(input)), progress))
}

async fn show(bar: &ProgressBar, progress: &[Progress]) {
    tokio::time::sleep(PROGRESS_DELAY).await;
    if bar.position() > 0 || !std::io::stdin().is_terminal() {
        // This target draws only on a terminal.
        bar.set_draw_target(ProgressDrawTarget::stderr());
    }
    loop {
        let appended = progress.iter().map(Progress::appended).sum();
        bar.set_message(format!("{} acknowledged", counted(appended, "record")));
        bar.tick();
        tokio::time::sleep(PROGRESS_INTERVAL).await;
    }
}
