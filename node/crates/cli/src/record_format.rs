//! How a record is printed.

use std::io::{self, Write};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::ValueEnum;
use raftlog_client::{Record, StoredRecord};
use raftlog_runtime::env::Env;
use serde_json::{Map, Value};

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    /// Its value and a newline
    Lines,
    /// A JSON object with its offset, time, key, tag, headers and value
    Records,
}

/// Some records as they are printed.
#[derive(Default)]
pub struct Printed {
    pub bytes: Vec<u8>,
    /// Where each record ends in `bytes`.
    pub ends: Vec<usize>,
}

impl Printed {
    pub fn of(
        records: Vec<StoredRecord>,
        format: Format,
        partition: Option<u32>,
    ) -> io::Result<Self> {
        let mut printed = Self::default();
        for stored in records {
            match format {
                Format::Lines => {
                    printed.bytes.extend_from_slice(&stored.record.unwrap_or_default().value)
                }
                Format::Records => {
                    let mut fields = as_json(stored);
                    fields.extend(partition.map(|number| ("partition".into(), number.into())));
                    serde_json::to_writer(&mut printed.bytes, &fields)?;
                }
            }
            printed.bytes.push(b'\n');
            printed.ends.push(printed.bytes.len());
        }
        Ok(printed)
    }
}

/// Prints to standard output. With a `partition`, the format `records` shows its number.
pub async fn print(
    records: Vec<StoredRecord>,
    format: Format,
    partition: Option<u32>,
) -> Result<()> {
    if records.is_empty() {
        return Ok(());
    }
    let print = move || {
        let mut output = io::stdout().lock();
        output.write_all(&Printed::of(records, format, partition)?.bytes)?;
        output.flush()
    };
    // A reader that is slow, such as a pager, must not keep the connection's pings unanswered.
    Env::os().blocking(print).await.context("cannot write the output")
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

/// A JSON field: `name` if the bytes are UTF-8, or else `name_base64`.
pub fn text_or_base64(name: &str, bytes: &[u8]) -> (String, Value) {
    match str::from_utf8(bytes) {
        Ok(text) => (name.to_owned(), text.into()),
        Err(_) => (format!("{name}_base64"), BASE64_STANDARD.encode(bytes).into()),
    }
}
