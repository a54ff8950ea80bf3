//! `raftlog append`: sends a file or standard input to a topic.

use std::fs::File;
use std::io::{IsTerminal, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use futures_util::future::OptionFuture;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use raftlog_client::{Ack, Client, Error, Header, Producer, Receipt, Record};

use super::input::{Format, Values};
use super::output::say;
use crate::blocking::blocking;
use crate::words::counted;

/// An append that is over sooner shows no progress.
const PROGRESS_DELAY: Duration = Duration::from_millis(300);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Options {
    /// Created by its first append
    topic: String,
    /// The input. Without it, or with -, standard input
    file: Option<PathBuf>,
    /// What one record is
    #[arg(long, value_enum, default_value_t = Format::Lines)]
    format: Format,
    /// A key for every record
    #[arg(long)]
    key: Option<String>,
    /// A tag for every record
    #[arg(long)]
    tag: Option<String>,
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

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
struct Interrupted;

#[derive(Default)]
struct Sent {
    first: Option<Receipt>,
    /// `None` if there is only one.
    last: Option<Receipt>,
    blank_lines: u64,
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    let Options { topic, file, format, key, tag, header: headers, ack } = options;
    let client =
        client.with_ack(if ack == Wait::PageCache { Ack::PageCache } else { Ack::Committed });
    let producer = Arc::new(client.producer(&topic)?);
    let (input, progress) = open(file)?;
    let (key, tag) = (key.unwrap_or_default().into(), tag.unwrap_or_default());
    let template = Record { key, tag, headers, ..Record::default() };

    // The input is read on a thread of its own, since it may be a pipe that is silent for hours.
    let (runtime, sender, began) =
        (tokio::runtime::Handle::current(), producer.clone(), Instant::now());
    let reading = blocking(move || runtime.block_on(send_all(input, format, &template, &sender)));
    let sending = async {
        let sent = reading.await;
        // What came before a bad line still goes in.
        producer.flush().await?;
        sent
    };
    let interrupted = super::stop_signal()?;
    let sent = tokio::select! {
        sent = sending => sent,
        error = producer.failed() => Err(error.into()),
        () = interrupted => Err(Interrupted.into()),
        never = show(&progress, &producer) => never,
    };
    progress.finish_and_clear();

    let records = counted(producer.acknowledged(), "record");
    let Sent { first, last, blank_lines } = sent.map_err(|error| {
        let is_unsure = error.is::<Interrupted>()
            || error.downcast_ref().is_some_and(|it| !matches!(it, Error::Refused(_)));
        let caveat = if is_unsure { ", and the next ones may have gone in too" } else { "" };
        error.context(format!("stopped after appending {records}{caveat}"))
    })?;
    let (first, last) =
        (OptionFuture::from(first).await.transpose()?, OptionFuture::from(last).await.transpose()?);
    let offsets = match [&first, &last].map(|appended| appended.as_ref().and_then(|it| it.offset)) {
        [Some(first), Some(last)] => format!(" at offsets {first} to {last}"),
        [Some(only), None] => format!(" at offset {only}"),
        _ => String::new(),
    };
    let caveat = if last.or(first).is_some_and(|it| !it.flushed) {
        ", without waiting for a flush"
    } else {
        ""
    };
    say!(
        "appended {records} to {topic}{offsets} in {:.2} s{caveat}",
        began.elapsed().as_secs_f64()
    );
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

async fn show(progress: &ProgressBar, producer: &Producer) -> Result<Sent> {
    tokio::time::sleep(PROGRESS_DELAY).await;
    if progress.position() > 0 || !std::io::stdin().is_terminal() {
        // This target draws only on a terminal.
        progress.set_draw_target(ProgressDrawTarget::stderr());
    }
    loop {
        progress
            .set_message(format!("{} acknowledged", counted(producer.acknowledged(), "record")));
        progress.tick();
        tokio::time::sleep(PROGRESS_INTERVAL).await;
    }
}

async fn send_all(
    input: Box<dyn Read + Send>,
    format: Format,
    template: &Record,
    producer: &Producer,
) -> Result<Sent> {
    let mut values = Values::new(input, format).context("cannot read the input")?;
    let mut sent = Sent::default();
    while let Some(value) = values.next()? {
        let receipt = producer.send(Record { value: value.into(), ..template.clone() }).await?;
        *if sent.first.is_none() { &mut sent.first } else { &mut sent.last } = Some(receipt);
    }
    Ok(Sent { blank_lines: values.blank_lines, ..sent })
}
