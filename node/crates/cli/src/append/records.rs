//! Turns values into records, by their format and the flags.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use raftlog_client::{Header, Record};
use raftlog_proto::limits;
use raftlog_runtime::format::nearest;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::error::Category;
use serde_json::value::RawValue;

use crate::append::formats::{Format, NOT_UTF8, Syntax};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const JSON_HINT: &str = "For a JSON array, or values that take several lines, give --format json";

/// How an input becomes records, as the flags say.
#[derive(Default)]
pub struct RecordSpec {
    pub syntax: Syntax,
    /// The user has not said which format it is.
    pub is_format_assumed: bool,
    pub key: Option<Bytes>,
    pub key_field: Option<String>,
    pub tag: Option<String>,
    pub tag_field: Option<String>,
    pub allows_missing_fields: bool,
    pub headers: Vec<Header>,
    /// Chunks are as large as a batch may be, even if that means waiting for the input.
    pub fills_batches: bool,
}

impl RecordSpec {
    pub fn record(&self, mut value: Vec<u8>) -> Result<Record> {
        let format = self.syntax.format;
        // Files that were joined have a byte-order mark each, and no JSON begins with such a mark.
        if matches!(format, Format::Jsonl | Format::Records) && value.starts_with(BYTE_ORDER_MARK) {
            value.drain(..BYTE_ORDER_MARK.len());
        }
        let mut record = match format {
            Format::Records if value.trim_ascii_start().starts_with(b"[") => {
                bail!("it is a list, and not a record")
            }
            Format::Records => parse_json::<JsonRecord>(&value)?.into_record()?,
            Format::Jsonl | Format::Json | Format::Csv => {
                let root = parse_json::<&RawValue>(&value)?;
                let field_at = |path: &Option<String>| {
                    path.as_ref().map_or(Ok(String::new()), |path| self.field(root, path))
                };
                Record {
                    key: field_at(&self.key_field)?.into(),
                    tag: field_at(&self.tag_field)?,
                    value: value.into(),
                    headers: Vec::new(),
                }
            }
            _ => Record { value: value.into(), ..Record::default() },
        };
        record.key = self.key.clone().unwrap_or(record.key);
        record.tag = self.tag.clone().unwrap_or(record.tag);
        record.headers.extend_from_slice(&self.headers);
        let headers = record
            .headers
            .iter()
            .map(|header| limits::header_bytes(header.name.len(), header.value.len()));
        limits::check_record(
            record.value.len(),
            record.key.len(),
            record.tag.len(),
            headers.sum(),
        )?;
        Ok(record)
    }

    /// Why an input that begins with this value may not be what the user takes it for.
    pub fn format_warning(&self, first: &[u8], path: Option<&Path>) -> Option<String> {
        let name = path.and_then(Path::file_name).unwrap_or_default().to_ascii_lowercase();
        let name = name.to_string_lossy();
        let is_table = name.split('.').skip(1).any(|extension| ["csv", "tsv"].contains(&extension));
        let visible = first.iter().filter(|byte| !byte.is_ascii_whitespace());
        let start = Vec::from_iter(visible.take(2).copied());
        let is_unclosed =
            || serde_json::from_slice::<IgnoredAny>(first).is_err_and(|error| error.is_eof());
        let is_json =
            start == b"[{" || (matches!(start.first(), Some(b'[' | b'{')) && is_unclosed());
        let is_array =
            || start.starts_with(b"[") && name.contains(".json") && !name.contains(".jsonl");
        if self.syntax.format == Format::Lines && first.contains(&0) {
            Some("line 1 is not text. Only gzip and zstd are unpacked, and UTF-16 with no mark needs --encoding".into())
        } else if self.is_format_assumed && (is_json || is_array()) {
            Some(format!("each line becomes a record. {JSON_HINT}"))
        } else if self.is_format_assumed && is_table {
            Some(
                "each line becomes a record, the header too. For a table, give --format csv".into(),
            )
        } else {
            self.missing_column(first).map(|name| format!("the table has no column {name}"))
        }
    }

    /// The key or tag column that a table lacks. Every row has the same columns, so that is more likely a
    /// typo than a gap in the data.
    fn missing_column(&self, row: &[u8]) -> Option<&String> {
        let row =
            parse_json::<&RawValue>(row).ok().filter(|_| self.syntax.format == Format::Csv)?;
        let mut names = self.key_field.iter().chain(&self.tag_field);
        names.find(|name| descend(row, name).or_else(|| column(row, name)).is_none())
    }

    /// The text of the field at `path`: a string, or a number or a boolean as it is written. Null is empty.
    fn field(&self, root: &RawValue, path: &str) -> Result<String> {
        let is_table = self.syntax.format == Format::Csv;
        let found = descend(root, path).or_else(|| column(root, path).filter(|_| is_table));
        let text = match found {
            Some(value) => value.get(),
            None if root.get().starts_with('[')
                && self.syntax.format == Format::Jsonl
                && !path.starts_with(char::is_numeric) =>
            {
                bail!("it is a list, and has no field {path}. {JSON_HINT}")
            }
            None if self.allows_missing_fields => "null",
            None => {
                let meant = nearest(path, children(root).unwrap_or_default().into_keys());
                let meant = meant.map(|name| format!(", but has {name}")).unwrap_or_default();
                let noun = if is_table { "column" } else { "field" };
                bail!(
                    "it has no {noun} {path}{meant}. --allow-missing-fields lets such records in, \
                     with no key or tag"
                )
            }
        };
        match text.as_bytes()[0] {
            b'"' => serde_json::from_str(text)
                .with_context(|| format!("its field {path} is not valid text")),
            b'{' | b'[' => bail!("its field {path} is an object or a list: name a single value"),
            b'n' => Ok(String::new()),
            _ => Ok(text.to_owned()),
        }
    }
}

fn parse_json<'a, T: Deserialize<'a>>(line: &'a [u8]) -> Result<T> {
    let text = str::from_utf8(line).ok().filter(|text| !text.contains('\0')).context(NOT_UTF8)?;
    serde_json::from_str(text).map_err(|error| {
        let cause = error.to_string().replace(" at line 1 column", " at column");
        let hint = match error.classify() {
            Category::Data => {
                return anyhow!("it is not a record as `read --format records` prints it: {cause}");
            }
            Category::Eof => JSON_HINT,
            _ if text.trim_start().starts_with(['{', '[']) => {
                "JSON has no comments, NaN or trailing commas"
            }
            _ => "For a table, give --format csv",
        };
        anyhow!("it is not one whole JSON value: {cause}. {hint}")
    })
}

/// An object's fields by name, or a list's elements by number.
fn children(value: &RawValue) -> Option<HashMap<String, &RawValue>> {
    serde_json::from_str(value.get()).ok().or_else(|| {
        let items: Vec<&RawValue> = serde_json::from_str(value.get()).ok()?;
        Some(items.into_iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect())
    })
}

/// The value at a dotted path. A name may itself hold dots, and a number picks from a list.
fn descend<'a>(value: &'a RawValue, path: &str) -> Option<&'a RawValue> {
    let children = children(value)?;
    let mut splits = path.match_indices('.').map(|(dot, _)| (&path[..dot], &path[dot + 1..]));
    children
        .get(path)
        .copied()
        .or_else(|| splits.find_map(|(name, rest)| descend(children.get(name)?, rest)))
}

/// The one cell whose column has this name, in any letter case.
fn column<'a>(row: &'a RawValue, name: &str) -> Option<&'a RawValue> {
    let mut cells = children(row)?;
    cells.retain(|column, _| column.to_lowercase() == name.to_lowercase());
    cells.values().next().copied().filter(|_| cells.len() == 1)
}

/// A record as `read --format records` prints it. An unknown field is refused, since it would be lost.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JsonRecord {
    #[serde(rename = "offset")]
    _offset: Option<IgnoredAny>,
    #[serde(rename = "timestamp_ms")]
    _timestamp_ms: Option<IgnoredAny>,
    #[serde(rename = "partition")]
    _partition: Option<IgnoredAny>,
    key: Option<String>,
    key_base64: Option<String>,
    tag: Option<String>,
    headers: Option<Vec<JsonHeader>>,
    value: Option<String>,
    value_base64: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JsonHeader {
    name: String,
    value: Option<String>,
    value_base64: Option<String>,
}

fn text_or_base64(
    name: &str,
    text: Option<String>,
    base64: Option<String>,
) -> Result<Option<Bytes>> {
    match (text, base64) {
        (Some(_), Some(_)) => bail!("it has both {name} and {name}_base64"),
        (_, Some(base64)) => {
            let bytes = BASE64_STANDARD
                .decode(base64)
                .with_context(|| format!("its {name}_base64 is not base64"))?;
            Ok(Some(bytes.into()))
        }
        (text, None) => Ok(text.map(Bytes::from)),
    }
}

impl JsonRecord {
    fn into_record(self) -> Result<Record> {
        let header = |JsonHeader { name, value, value_base64 }| {
            Ok(Header {
                name,
                value: text_or_base64("value", value, value_base64)?.unwrap_or_default(),
            })
        };
        Ok(Record {
            value: text_or_base64("value", self.value, self.value_base64)?
                .context("it has no value")?,
            key: text_or_base64("key", self.key, self.key_base64)?.unwrap_or_default(),
            tag: self.tag.unwrap_or_default(),
            headers: self.headers.into_iter().flatten().map(header).collect::<Result<_>>()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::append::input::{Input, OnBadValue, read_all};

    fn spec(format: Format, key_field: Option<&str>) -> RecordSpec {
        let syntax = Syntax { format, ..Syntax::default() };
        RecordSpec { syntax, key_field: key_field.map(str::to_owned), ..RecordSpec::default() }
    }

    /// Each record's key, and then any error.
    fn keys(spec: &RecordSpec, input: impl Into<Vec<u8>>) -> Vec<String> {
        let input = Input {
            reader: Box::new(std::io::Cursor::new(input.into())),
            path: None,
            is_named: false,
            is_growing: Default::default(),
            may_be_cut: false,
            on_bad_value: OnBadValue::Stop,
        };
        let mut keys = Vec::new();
        let mut deliver = |chunk: Vec<Record>| {
            keys.extend(
                chunk.iter().map(|record| String::from_utf8_lossy(&record.key).into_owned()),
            );
            true
        };
        let outcome = read_all([Ok(input)], spec, &mut deliver, &drop);
        keys.extend(outcome.err().map(|error| format!("{error:#}")));
        keys
    }

    #[test]
    fn a_record_without_the_field_goes_in_only_with_the_flag_that_its_error_names() {
        let lines = r#"{"id": 1} {"Id": 2} {"id": 3}"#;
        let strict = spec(Format::Json, Some("id"));
        assert!(
            keys(&strict, lines)[1].contains("no field id, but has Id. --allow-missing-fields")
        );
        assert_eq!(
            keys(&RecordSpec { allows_missing_fields: true, ..strict }, lines),
            ["1", "", "3"]
        );
    }

    #[test]
    fn a_column_is_found_in_any_letter_case_unless_two_have_the_name() {
        let by_id = spec(Format::Csv, Some("id"));
        assert_eq!(keys(&by_id, "n;ID\n1;007\n2;\n"), ["007", ""]);
        assert!(keys(&by_id, "Id;ID\n1;2\n")[0].contains("no column id"));
    }

    #[test]
    fn a_table_that_lacks_the_key_column_gets_a_warning() {
        let by_id = spec(Format::Csv, Some("id"));
        assert_eq!(by_id.format_warning(br#"{"ID":"1"}"#, None), None);
        assert_eq!(
            by_id.format_warning(br#"{"n":"1"}"#, None).unwrap(),
            "the table has no column id"
        );
    }

    #[test]
    fn json_or_a_table_that_is_read_as_lines_gets_a_hint() {
        let assumed = RecordSpec { is_format_assumed: true, ..RecordSpec::default() };
        for (first, file, hint) in [
            ("[", "a", Some("--format json")),
            ("{", "a", Some("--format json")),
            (r#"[ {"a": 1}]"#, "a", Some("--format json")),
            ("[1, 2]", "a.json", Some("--format json")),
            ("id;name", "A.CSV.gz", Some("--format csv")),
            ("[INFO] up", "a", None),
            (r#"{"a": 1}"#, "a.json", None),
        ] {
            let format_warning = assumed.format_warning(first.as_bytes(), Some(Path::new(file)));
            assert_eq!(format_warning.is_some(), hint.is_some(), "{first}");
            assert!(format_warning.unwrap_or_default().contains(hint.unwrap_or_default()));
        }
    }

    #[test]
    fn a_format_that_was_given_gets_no_hint() {
        assert_eq!(RecordSpec::default().format_warning(b"[", None), None);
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
            assert_eq!(keys(&spec(Format::Jsonl, Some("a.b")), saved), expected);
        }
        let utf16: Vec<u8> = format!("\u{feff}{}", lines.join("\r\n"))
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        assert_eq!(keys(&spec(Format::Jsonl, Some("a.b")), utf16), expected);
    }

    #[test]
    fn a_number_in_a_path_picks_from_a_list() {
        assert_eq!(keys(&spec(Format::Jsonl, Some("a.1")), r#"{"a": [0, true]}"#), ["true"]);
    }

    #[test]
    fn a_bad_line_is_named_with_its_cause_after_the_good_lines_are_delivered() {
        let long = format!(r#"{{"key": "{}", "value": ""}}"#, "x".repeat(1025));
        for (format, bad, cause) in [
            (Format::Jsonl, &br#"{"key": 1"#[..], "not one whole JSON value"),
            (Format::Jsonl, br#"{"key": 1}{"key": 2}"#, "trailing characters at column 11"),
            (Format::Jsonl, br#"{"key": NaN}"#, "no comments, NaN"),
            (Format::Jsonl, b"[", "--format json"),
            (Format::Records, br#"[1,2,null,null,"t",null,"v",null]"#, "is a list"),
            (Format::Jsonl, b"{\"key\": \"caf\xe9\"}", "not UTF-8"),
            (Format::Jsonl, b"{\0}\0", "UTF-16 with its byte-order mark"),
            (Format::Jsonl, b"id;name", "--format csv"),
            (Format::Jsonl, br#"{"Key": 1}"#, "no field key"),
            (Format::Jsonl, br#"{"key": [1]}"#, "name a single value"),
            (Format::Jsonl, long.as_bytes(), "key is too large"),
            (Format::Records, br#"{"key": "k"}"#, "has no value"),
            (Format::Records, br#"{"value": "", "colour": 1}"#, "unknown field `colour`"),
            (Format::Records, br#"{"value_base64": "!"}"#, "not base64"),
        ] {
            let found = keys(
                &spec(format, Some("key")),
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
