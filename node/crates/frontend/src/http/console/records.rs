//! How a record is shown. Its bytes stay text, and no record makes a page large.

use axum::extract::Query;
use axum::response::Response;
use bytesize::ByteSize;
use maud::{Markup, html};
use prost::Message;
use raftlog_broker::types::{Consistency, Limits, Page as RecordPage, StoredRecord};
use raftlog_broker::{PageFormat, ReadRequest, Start};
use raftlog_core::Offset;
use raftlog_proto::v1::Record;
use raftlog_proto::{Failure, Reason, TOMBSTONE_HEADER, dead_letter, partition_name};
use raftlog_runtime::budgets::PagePermit;
use raftlog_runtime::error::Error;
use raftlog_runtime::format::counted;
use raftlog_runtime::json;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::http::console::Visit;
use crate::http::console::layout::{Page, Section, command, commands, topic_link, topic_url, url};

/// How much of a value shows in a list, and on the record's own page.
const LISTED_BYTES: usize = 2 << 10;
const OPENED_BYTES: usize = 256 << 10;
/// A key or a header shows an eighth as much as a value.
const SHARE_OF_FIELDS: usize = 8;
/// A header costs a row of the page, however short it is, and so counts for at least this much.
const MIN_HEADER_BYTES: usize = 64;
const BYTES_PER_HEX_LINE: usize = 16;
const MAX_INDENTED_BYTES: usize = 256 << 10;

/// A record, cut to what is shown of it.
pub struct RecordPreview {
    pub offset: Offset,
    pub timestamp_ms: i64,
    pub tag: String,
    key: FieldPreview,
    value: FieldPreview,
    headers: Vec<(String, FieldPreview)>,
    hidden_headers: usize,
    is_tombstone: bool,
    dead_letter_info: Option<DeadLetterInfo>,
}

/// What a dead letter's headers say.
struct DeadLetterInfo {
    attempts: String,
    reason: String,
}

/// A key, a value or a header, cut to what is shown of it.
struct FieldPreview {
    text: String,
    /// The size of the whole field.
    bytes: usize,
    is_binary: bool,
    is_cut: bool,
}

fn as_text(bytes: &[u8]) -> Option<&str> {
    let is_unprintable =
        |letter: char| letter.is_control() && !matches!(letter, '\t' | '\n' | '\r' | '\x1b');
    str::from_utf8(bytes).ok().filter(|text| !text.contains(is_unprintable))
}

impl FieldPreview {
    fn of_field(bytes: &[u8], limit: usize) -> Self {
        match as_text(bytes) {
            Some(text) => Self::of_text(text, bytes.len(), limit),
            None => Self::of_binary(bytes, limit / 2, |shown| format!("0x{}", hex::encode(shown))),
        }
    }

    fn of_value(bytes: &[u8], limit: usize) -> Self {
        let is_json = |text: &str| {
            text.len() <= MAX_INDENTED_BYTES && serde_json::from_str::<IgnoredAny>(text).is_ok()
        };
        match as_text(bytes) {
            Some(text) if is_json(text) => Self::of_text(&json::indented(text), bytes.len(), limit),
            Some(text) => Self::of_text(text, bytes.len(), limit),
            None => Self::of_binary(bytes, limit / BYTES_PER_HEX_LINE, hex_dump),
        }
    }

    fn of_text(text: &str, bytes: usize, limit: usize) -> Self {
        let shown = &text[..text.floor_char_boundary(limit)];
        Self { text: shown.to_owned(), bytes, is_binary: false, is_cut: shown.len() < text.len() }
    }

    fn of_binary(bytes: &[u8], limit: usize, spell: fn(&[u8]) -> String) -> Self {
        let text = spell(&bytes[..bytes.len().min(limit)]);
        Self { text, bytes: bytes.len(), is_binary: true, is_cut: bytes.len() > limit }
    }

    fn render(&self) -> Markup {
        html! { (self.text) @if self.is_cut { "…" } }
    }
}

fn hex_dump(bytes: &[u8]) -> String {
    let line = |chunk: &[u8]| {
        let digits = String::from_iter(chunk.iter().map(|byte| format!("{byte:02x} ")));
        let letter = |&byte: &u8| if byte.is_ascii_graphic() { char::from(byte) } else { '.' };
        let letters = chunk.iter().map(letter);
        format!("{digits:0$} {1}\n", 3 * BYTES_PER_HEX_LINE, String::from_iter(letters))
    };
    bytes.chunks(BYTES_PER_HEX_LINE).map(line).collect()
}

impl RecordPreview {
    fn of(stored: StoredRecord, limit: usize) -> Self {
        // The leader has checked every record. A record that still does not parse shows as its bytes.
        let as_it_is = |_| Record { value: stored.encoded.clone(), ..Record::default() };
        let record = Record::decode(stored.encoded.clone()).unwrap_or_else(as_it_is);
        let field_limit = limit / SHARE_OF_FIELDS;
        let system_header = |name| {
            let header = record.headers.iter().rfind(|header| header.name == name);
            let header = header.filter(|_| stored.has_system_headers)?;
            Some(FieldPreview::of_field(&header.value, limit / 2).text)
        };
        let dead_letter_info =
            system_header(dead_letter::ATTEMPTS).zip(system_header(dead_letter::REASON));
        let is_tombstone = system_header(TOMBSTONE_HEADER).is_some();
        let mut room = limit;
        let headers = record.headers.iter().map_while(|header| {
            let value = FieldPreview::of_field(&header.value, field_limit);
            room =
                room.checked_sub((header.name.len() + value.text.len()).max(MIN_HEADER_BYTES))?;
            Some((header.name.clone(), value))
        });
        let headers = Vec::from_iter(headers);
        Self {
            offset: stored.offset,
            timestamp_ms: stored.timestamp_ms,
            key: FieldPreview::of_field(&record.key, field_limit),
            value: FieldPreview::of_value(&record.value, limit),
            hidden_headers: record.headers.len() - headers.len(),
            headers,
            is_tombstone,
            dead_letter_info: dead_letter_info
                .map(|(attempts, reason)| DeadLetterInfo { attempts, reason }),
            tag: record.tag,
        }
    }

    /// `partition` is `None` if the topic has only one partition.
    pub fn render(&self, topic: &str, partition: Option<u32>) -> Markup {
        let Self { offset, key, tag, value, .. } = self;
        let partition_name = partition_name(topic, partition.unwrap_or_default());
        let own_page =
            url("/record", &[("topic", &partition_name), ("offset", &offset.to_string())]);
        let time = jiff::Timestamp::from_millisecond(self.timestamp_ms).unwrap_or_default();
        html! {
            article {
                div class="about" {
                    a href=(own_page) { @if let Some(number) = partition { "partition " (number) ", " } "offset " (offset) }
                    time { (format!("{time:.3}")) }
                    @if key.bytes > 0 {
                        span { "key "
                            @if key.is_binary || key.is_cut { bdi { (key.render()) } }
                            @else { a href=(url(&topic_url(topic), &[("key", &key.text)])) { bdi { (key.text) } } }
                        }
                    }
                    @if !tag.is_empty() {
                        span { "tag " a href=(url(&topic_url(topic), &[("tag", tag)])) { bdi { (tag) } } }
                    }
                    span {
                        (ByteSize(value.bytes as u64))
                        @if value.is_binary { ", binary" }
                        @if value.is_cut { ", shown in part" }
                        @if self.is_tombstone { ", a tombstone" }
                    }
                }
                @if let Some(DeadLetterInfo { attempts, reason }) = &self.dead_letter_info {
                    p class="problem" {
                        "Given up after attempt " (attempts) ": "
                        @if reason.is_empty() { "no reason was given" } @else { bdi { (reason) } }
                    }
                }
                @if value.bytes > 0 { pre { "\n" (value.render()) } }
                @if !self.headers.is_empty() || self.hidden_headers > 0 {
                    details {
                        summary { (counted((self.headers.len() + self.hidden_headers) as u64, "header")) }
                        dl { @for (name, value) in &self.headers { dt { (name) } dd { (value.render()) } } }
                        @if self.hidden_headers > 0 { p { "and " (self.hidden_headers) " more" } }
                    }
                }
            }
        }
    }
}

pub struct Previews {
    pub records: Vec<RecordPreview>,
    pub next: Offset,
}

/// The previews are copies of a bounded size, so they need no share of the readers' budget.
pub struct AsPreviews<const LIMIT: usize = LISTED_BYTES>;

impl<const LIMIT: usize> PageFormat for AsPreviews<LIMIT> {
    type Encoded = Previews;

    fn size_of(record: &StoredRecord) -> usize {
        record.encoded.len()
    }

    fn encode(page: RecordPage, _: PagePermit) -> Previews {
        let records = page.records.into_iter().map(|stored| RecordPreview::of(stored, LIMIT));
        Previews { records: records.collect(), next: page.next }
    }
}

#[derive(Deserialize)]
pub struct Place {
    /// The partition's name, such as `orders#3`.
    #[serde(rename = "topic")]
    partition: String,
    offset: u64,
}

pub async fn page(visit: Visit, Query(place): Query<Place>) -> Response {
    visit.answer(render_page(&visit, place).await)
}

async fn render_page(visit: &Visit, Place { partition, offset }: Place) -> Result<Page, Error> {
    let Visit { broker, caller, .. } = visit;
    let partitions =
        broker.topics.partitions(caller, &partition, Consistency::Linearizable).await?;
    let number = partitions.iter().position(|candidate| *candidate.name == partition);
    let number = number.filter(|_| partitions.len() > 1);
    let topic = &*partitions[0].name;
    let max_records = 1;
    let default_bytes = 0;
    let request = ReadRequest {
        partition: partition.clone(),
        start: Start::Offset(Offset(offset)),
        tags: Vec::new(),
        limits: Limits::new(max_records, default_bytes),
        consistency: Consistency::Local,
    };
    let found = broker.reader.read::<AsPreviews<OPENED_BYTES>>(caller, request).await?.records;
    let Some(record) = found.first().filter(|record| record.offset.0 == offset) else {
        let problem = format!(
            "topic {partition:?} has no record at offset {offset}: it is yet to come, or has been \
             erased or superseded"
        );
        return Err(Failure::new(Reason::OffsetOutOfRange, problem).into());
    };
    let partition_flag = number.map(|number| format!("--partition {number} ")).unwrap_or_default();
    let flags = format!("{partition_flag}--from {offset} --count 1 --format records");
    let body = html! {
        h1 { "A record of " (topic_link(topic)) }
        div class="opened" { (record.render(topic, number.map(|number| number as u32))) }
        (commands(&[("Print all of it", command("read", &[topic], &flags))]))
    };
    Ok(Page::new(Section::Topics, &format!("{partition} at {offset}"), body))
}
