//! The flags of `raftlog append`, and which of them go together.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use encoding_rs::Encoding;
use raftlog_client::{Header, TOMBSTONE_HEADER};
use raftlog_proto::limits;
use raftlog_runtime::config::{UsageError, values};

use crate::append::follow::is_rotated_from;
use crate::append::formats::{Format, Quotes, Syntax};
use crate::append::records::RecordSpec;

#[derive(Args)]
pub struct Options {
    /// Created by its first append
    pub(super) topic: String,
    /// The inputs, in order. They may be packed with gzip or zstd. With none, or with -, standard input
    #[arg(value_name = "FILE")]
    pub(super) files: Vec<PathBuf>,
    /// What one record is [default: lines, or jsonl with a field]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// What parts the cells of a table [default: whichever of , ; tab and | fits]
    #[arg(long, value_name = "CHAR", value_parser = delimiter)]
    delimiter: Option<u8>,
    /// What the quotes in a table mean [default: csv, or with tabs whichever the rows show]
    #[arg(long, value_enum)]
    quotes: Option<Quotes>,
    /// Convert text from this encoding, such as windows-1252, unless it has a byte-order mark
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    encoding: Option<&'static Encoding>,
    /// The file is still being written: leave a last line with no newline for the next run
    #[arg(long)]
    pub(super) growing: bool,
    /// As --growing, and wait for more, through rotation. With --producer, it resumes after a restart
    #[arg(long, conflicts_with = "expect_offset")]
    pub(super) follow: bool,
    /// A name for this load. Run again, it adds only what is missing
    #[arg(long, value_name = "NAME")]
    pub(super) producer: Option<String>,
    /// Send every record to this partition, and not to that of its key
    #[arg(long, value_name = "P")]
    pub(super) partition: Option<u32>,
    /// Delete the records' keys from a compacted topic
    #[arg(long)]
    pub(super) tombstone: bool,
    /// A key for every record
    #[arg(long)]
    key: Option<String>,
    /// Take each key from this column, or this field of the JSON, such as properties.net
    #[arg(long, value_name = "PATH", conflicts_with = "key")]
    key_field: Option<String>,
    /// A tag for every record
    #[arg(long)]
    tag: Option<String>,
    /// Take each tag from this column or field
    #[arg(long, value_name = "PATH", conflicts_with = "tag")]
    tag_field: Option<String>,
    /// Let records that lack the key or tag field in, without one
    #[arg(long)]
    allow_missing_fields: bool,
    /// Append only if the first record gets this offset
    #[arg(long, value_name = "N")]
    pub(super) expect_offset: Option<u64>,
    /// Store the records now, and let readers have them after this long
    #[arg(long, value_name = "DURATION", value_parser = delay, conflicts_with = "expect_offset")]
    pub(super) delay: Option<Duration>,
    /// A header for every record
    #[arg(long, value_name = "NAME=VALUE", value_parser = header)]
    header: Vec<Header>,
    /// What each acknowledgement waits for
    #[arg(long, value_enum, default_value_t = Wait::Committed)]
    pub(super) ack: Wait,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Wait {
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

fn encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or("write a name such as windows-1252, utf-16le or shift_jis")
}

fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
        _ => Err("write one ASCII character, or tab"),
    }
}

impl Options {
    fn has_field(&self) -> bool {
        self.key_field.is_some() || self.tag_field.is_some()
    }

    fn format(&self) -> Format {
        self.format.unwrap_or(if self.has_field() { Format::Jsonl } else { Format::Lines })
    }

    /// Whether it makes no difference which partitions the records go to.
    pub(super) fn may_go_anywhere(&self) -> bool {
        [&self.key, &self.key_field, &self.producer].iter().all(|flag| flag.is_none())
            && self.format() != Format::Records
            && self.partition.is_none()
            && self.expect_offset.is_none()
            && !self.follow
    }

    /// Files that grow cannot share a load, since each new line of one file would shift the records of
    /// the files after it.
    pub(super) fn has_a_load_for_each_file(&self) -> bool {
        self.follow || (self.growing && self.files.len() > 1)
    }

    /// The first rule about the flags that these break.
    fn mistake(&self) -> Option<&'static str> {
        let format = self.format();
        let is_growing = self.growing || self.follow;
        let needs_producer = self.producer.is_some() || self.expect_offset.is_some() || self.follow;
        let has_key = self.key.is_some() || self.key_field.is_some() || format == Format::Records;
        let is_stream =
            |file: &PathBuf| file.as_os_str() == "-" || (file.exists() && !file.is_file());
        let has_rotated_file_listed =
            |log: &PathBuf| self.files.iter().any(|file| is_rotated_from(log, file));
        let mistakes = [
            (
                self.has_field() && !matches!(format, Format::Jsonl | Format::Json | Format::Csv),
                "--key-field and --tag-field need --format jsonl, json or csv",
            ),
            (
                self.allow_missing_fields && !self.has_field(),
                "--allow-missing-fields needs --key-field or --tag-field",
            ),
            (self.delimiter.is_some() && format != Format::Csv, "--delimiter needs --format csv"),
            (self.quotes.is_some() && format != Format::Csv, "--quotes needs --format csv"),
            (
                self.encoding.is_some() && !format.is_text(),
                "--format exact and whole change no byte: leave --encoding out",
            ),
            (
                is_growing && format == Format::Whole,
                "--growing and --follow cannot go with --format whole",
            ),
            (
                is_growing && self.files.len() > 1 && self.expect_offset.is_some(),
                "--expect-offset cannot go with several files that grow",
            ),
            (
                self.follow && (self.files.is_empty() || self.files.iter().any(is_stream)),
                "--follow needs a file. A pipe is read as it comes without it",
            ),
            (
                self.follow && self.files.iter().any(has_rotated_file_listed),
                "--follow finds a log's rotated files by itself: name only the newest",
            ),
            (
                self.ack == Wait::PageCache && needs_producer,
                "--producer, --expect-offset and --follow cannot go with --ack page-cache",
            ),
            (self.tombstone && !has_key, "--tombstone deletes a key: give --key or --key-field"),
        ];
        mistakes.into_iter().find_map(|(is_made, mistake)| is_made.then_some(mistake))
    }

    pub(super) fn record_spec(&self) -> Result<RecordSpec> {
        if let Some(mistake) = self.mistake() {
            bail!(UsageError(mistake.into()));
        }
        let tombstone =
            self.tombstone.then(|| Header { name: TOMBSTONE_HEADER.into(), ..Header::default() });
        Ok(RecordSpec {
            syntax: Syntax {
                format: self.format(),
                encoding: self.encoding,
                delimiter: self.delimiter,
                quotes: self.quotes,
                is_followed: self.follow,
            },
            is_format_assumed: self.format.is_none(),
            key: self.key.clone().map(Into::into),
            key_field: self.key_field.clone(),
            tag: self.tag.clone(),
            tag_field: self.tag_field.clone(),
            allows_missing_fields: self.allow_missing_fields,
            headers: self.header.iter().cloned().chain(tombstone).collect(),
            fills_batches: self.expect_offset.is_some(),
        })
    }
}
