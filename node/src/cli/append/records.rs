//! Turns lines into records, by their format and the flags, and gathers them in chunks.

use std::collections::HashMap;
use std::io::Read;

use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use prost::Message;
use raftlog_client::{Header, Record};
use raftlog_proto::limits;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::input::{Format, Values};
use crate::cli::output::say;

const CHUNK_BYTES: usize = 256 << 10;
/// Leaves room for the rest of a request.
const FULL_BATCH_BYTES: usize = limits::BATCH_BYTES - 1024;

pub struct Recipe {
    pub format: Format,
    pub key: Option<Bytes>,
    pub key_field: Option<String>,
    pub tag: Option<String>,
    pub tag_field: Option<String>,
    pub headers: Vec<Header>,
    /// Chunks are as large as a batch may be, even if that means waiting for the input.
    pub fills_batches: bool,
    /// It is a named load from a pipe, whose writer may die in the middle of a line.
    pub may_be_cut: bool,
}

impl Recipe {
    /// Hands over all records before any bad line, for as long as `deliver` returns true. Returns
    /// the count of blank lines. Blocks.
    pub fn read(
        &self,
        input: impl Read + Send + 'static,
        mut deliver: impl FnMut(Vec<Record>) -> bool,
    ) -> Result<u64> {
        let mut values = Values::new(input, self.format).context("cannot read the input")?;
        let most_bytes = if self.fills_batches { FULL_BATCH_BYTES } else { CHUNK_BYTES };
        let (mut chunk, mut bytes) = (Vec::new(), 0);
        loop {
            let is_due =
                chunk.len() == limits::BATCH_RECORDS || !(self.fills_batches || values.is_ready());
            if is_due && !chunk.is_empty() && !deliver(std::mem::take(&mut chunk)) {
                return Ok(values.blank_lines);
            }
            let record = values.next().and_then(|line| {
                line.map(|line| self.record(line).with_context(|| format!("line {}", values.lines)))
                    .transpose()
            });
            let Ok(Some(record)) = record else {
                // A batch that was to be all or nothing stays out as a whole.
                if !chunk.is_empty() && (record.is_ok() || !self.fills_batches) {
                    deliver(chunk);
                }
                return record.map(|_| values.blank_lines);
            };
            if self.format == Format::Lines && values.lines == 1 && record.value.contains(&0) {
                say!(
                    "warning: line 1 is not text. If the input is compressed, UTF-32 or UTF-16 with no mark, convert it"
                );
            }
            if self.may_be_cut
                && values.is_cut_short
                && matches!(self.format, Format::Lines | Format::Exact)
            {
                say!(
                    "warning: line {} has no newline. If it was cut short, this load cannot be resumed",
                    values.lines
                );
            }
            let size = record.encoded_len() + 5;
            if !chunk.is_empty()
                && bytes + size > most_bytes
                && !deliver(std::mem::take(&mut chunk))
            {
                return Ok(values.blank_lines);
            }
            bytes = size + if chunk.is_empty() { 0 } else { bytes };
            chunk.push(record);
        }
    }

    fn record(&self, mut line: Vec<u8>) -> Result<Record> {
        // Files that were joined have a mark each, and no JSON begins with one.
        if matches!(self.format, Format::Jsonl | Format::Records)
            && line.starts_with("\u{feff}".as_bytes())
        {
            line.drain(..3);
        }
        let mut record = match self.format {
            Format::Records if line.trim_ascii_start().starts_with(b"[") => {
                bail!("it is a list, and not a record")
            }
            Format::Records => json::<Spelled>(&line)?.into_record()?,
            Format::Jsonl => {
                let root = json::<&RawValue>(&line)?;
                let at = |path: &Option<String>| {
                    path.as_ref().map_or(Ok(String::new()), |path| field(root, path))
                };
                Record {
                    key: at(&self.key_field)?.into(),
                    tag: at(&self.tag_field)?,
                    value: line.into(),
                    headers: Vec::new(),
                }
            }
            _ => Record { value: line.into(), ..Record::default() },
        };
        record.key = self.key.clone().unwrap_or(record.key);
        record.tag = self.tag.clone().unwrap_or(record.tag);
        record.headers.extend_from_slice(&self.headers);
        let headers =
            record.headers.iter().map(|it| limits::header_bytes(it.name.len(), it.value.len()));
        limits::check_record(
            record.value.len(),
            record.key.len(),
            record.tag.len(),
            headers.sum(),
        )?;
        Ok(record)
    }
}

fn json<'a, T: Deserialize<'a>>(line: &'a [u8]) -> Result<T> {
    if line.starts_with(b"\x1f\x8b") {
        bail!("the input is compressed with gzip: unpack it");
    }
    let text = str::from_utf8(line).ok().filter(|text| !text.contains('\0'));
    let text = text.context(
        "it is not UTF-8 text: save the file as UTF-8, or as UTF-16 with its byte-order mark",
    )?;
    serde_json::from_str(text).map_err(|error| {
        let cause = error.to_string().replace(" at line 1 column", " at column");
        match error.classify() {
            serde_json::error::Category::Data => anyhow!("it is not a record as `read --format records` prints it: {cause}"),
            serde_json::error::Category::Eof => {
                let filter = if text.trim_start().starts_with('[') { ".[]" } else { "." };
                anyhow!("it is not one whole JSON value: {cause}. `jq -c '{filter}'` puts each on a line of its own")
            }
            _ => anyhow!("it is not one whole JSON value: {cause}. JSON has no comments, NaN or trailing commas"),
        }
    })
}

/// A string, or a number or a boolean as it is written. Null is empty.
fn field(root: &RawValue, path: &str) -> Result<String> {
    let text = descend(root, path).with_context(|| format!("it has no field {path}"))?.get();
    match text.as_bytes()[0] {
        b'"' => serde_json::from_str(text)
            .with_context(|| format!("its field {path} is not valid text")),
        b'{' | b'[' => bail!("its field {path} is an object or a list: name a single value"),
        b'n' => Ok(String::new()),
        _ => Ok(text.to_owned()),
    }
}

/// A name may itself hold dots, and a number picks from a list.
fn descend<'a>(value: &'a RawValue, path: &str) -> Option<&'a RawValue> {
    let children: HashMap<String, &RawValue> =
        serde_json::from_str(value.get()).ok().or_else(|| {
            let items: Vec<&RawValue> = serde_json::from_str(value.get()).ok()?;
            Some(items.into_iter().enumerate().map(|(at, item)| (at.to_string(), item)).collect())
        })?;
    let mut splits = path.match_indices('.').map(|(at, _)| (&path[..at], &path[at + 1..]));
    children
        .get(path)
        .copied()
        .or_else(|| splits.find_map(|(name, rest)| descend(children.get(name)?, rest)))
}

/// A record in JSON. An unknown field is refused, since it would be lost.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Spelled {
    #[serde(rename = "offset")]
    _offset: Option<IgnoredAny>,
    #[serde(rename = "timestamp_ms")]
    _timestamp_ms: Option<IgnoredAny>,
    #[serde(rename = "partition")]
    _partition: Option<IgnoredAny>,
    key: Option<String>,
    key_base64: Option<String>,
    tag: Option<String>,
    headers: Option<Vec<SpelledHeader>>,
    value: Option<String>,
    value_base64: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SpelledHeader {
    name: String,
    value: Option<String>,
    value_base64: Option<String>,
}

fn either(name: &str, text: Option<String>, base64: Option<String>) -> Result<Option<Bytes>> {
    match (text, base64) {
        (Some(_), Some(_)) => bail!("it has both {name} and {name}_base64"),
        (_, Some(base64)) => Ok(Some(
            BASE64_STANDARD
                .decode(base64)
                .with_context(|| format!("its {name}_base64 is not base64"))?
                .into(),
        )),
        (text, None) => Ok(text.map(Bytes::from)),
    }
}

impl Spelled {
    fn into_record(self) -> Result<Record> {
        let header = |SpelledHeader { name, value, value_base64 }| {
            Ok(Header { name, value: either("value", value, value_base64)?.unwrap_or_default() })
        };
        Ok(Record {
            value: either("value", self.value, self.value_base64)?.context("it has no value")?,
            key: either("key", self.key, self.key_base64)?.unwrap_or_default(),
            tag: self.tag.unwrap_or_default(),
            headers: self.headers.into_iter().flatten().map(header).collect::<Result<_>>()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each record's key, and then any error.
    fn keys(format: Format, key_field: Option<&str>, input: impl Into<Vec<u8>>) -> Vec<String> {
        let key_field = key_field.map(str::to_owned);
        let recipe = Recipe {
            format,
            key: None,
            key_field,
            tag: None,
            tag_field: None,
            headers: Vec::new(),
            fills_batches: false,
            may_be_cut: false,
        };
        let mut keys = Vec::new();
        let outcome = recipe.read(std::io::Cursor::new(input.into()), |chunk| {
            keys.extend(
                chunk.iter().map(|record| String::from_utf8_lossy(&record.key).into_owned()),
            );
            true
        });
        keys.extend(outcome.err().map(|error| format!("{error:#}")));
        keys
    }

    #[test]
    fn a_field_is_taken_as_it_is_written_however_the_file_was_saved() {
        let lines = [
            r#"{"a": {"b": "\u00e9"}}"#,
            r#" {"a.b": 12345678901234567890.10} "#,
            r#"{"a": {"b": null}}"#,
        ];
        let expected = ["é", "12345678901234567890.10", ""];
        for saved in [
            lines.join("\n") + "\n\n",
            lines.join("\r\n \r\n"),
            lines.join("\n\u{feff}"),
            format!("\u{feff}{}", lines.join("\r")),
        ] {
            assert_eq!(keys(Format::Jsonl, Some("a.b"), saved), expected);
        }
        let utf16: Vec<u8> = format!("\u{feff}{}", lines.join("\r\n"))
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        assert_eq!(keys(Format::Jsonl, Some("a.b"), utf16), expected);
        assert_eq!(keys(Format::Jsonl, Some("a.1"), r#"{"a": [0, true]}"#), ["true"]);
    }

    #[test]
    fn a_bad_line_is_named_with_its_cause_after_the_good_ones_are_handed_over() {
        let long = format!(r#"{{"key": "{}", "value": ""}}"#, "x".repeat(1025));
        for (format, bad, cause) in [
            (Format::Jsonl, &br#"{"key": 1"#[..], "not one whole JSON value"),
            (Format::Jsonl, br#"{"key": 1}{"key": 2}"#, "trailing characters at column 11"),
            (Format::Jsonl, br#"{"key": NaN}"#, "no comments, NaN"),
            (Format::Jsonl, b"[", "jq -c '.[]'"),
            (Format::Records, br#"[1,2,null,null,"t",null,"v",null]"#, "is a list"),
            (Format::Jsonl, b"{\"key\": \"caf\xe9\"}", "not UTF-8"),
            (Format::Jsonl, b"{\0}\0", "UTF-16 with its byte-order mark"),
            (Format::Jsonl, b"\x1f\x8b\x08", "gzip"),
            (Format::Jsonl, br#"{"Key": 1}"#, "no field key"),
            (Format::Jsonl, br#"{"key": [1]}"#, "name a single value"),
            (Format::Jsonl, long.as_bytes(), "key is too large"),
            (Format::Records, br#"{"key": "k"}"#, "has no value"),
            (Format::Records, br#"{"value": "", "colour": 1}"#, "unknown field `colour`"),
            (Format::Records, br#"{"value_base64": "!"}"#, "not base64"),
        ] {
            let found = keys(
                format,
                Some("key"),
                [br#"{"key": "good", "value": ""}"#, &b"\n\n"[..], bad].concat(),
            );
            assert!(
                found.len() == 2
                    && found[0] == "good"
                    && found[1].starts_with("line 3: ")
                    && found[1].contains(cause),
                "{found:?}"
            );
        }
    }
}
