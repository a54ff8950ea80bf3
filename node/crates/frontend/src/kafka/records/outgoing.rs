//! Encodes a page of the log's records as the batches that a consumer fetches.

use prost::encoding::{encode_varint, encoded_len_varint};
use raftlog_broker::PageFormat;
use raftlog_broker::types::kafka_batch::{
    ABSENT, APPEND_TIME_BIT, HEADER_BYTES, Header, stamp, zigzag,
};
use raftlog_broker::types::system_headers::{
    EMPTY_KEY_HEADER, NULL_PREFIX, SYSTEM_PREFIX, USER_PREFIX, time_in,
};
use raftlog_broker::types::{KafkaBatch, Page, RecordView, StoredRecord};
use raftlog_core::Offset;
use raftlog_proto::TOMBSTONE_HEADER;
use raftlog_runtime::budgets::PagePermit;

const TAG_HEADER: &str = "raftlog:tag";
const NO_ATTRIBUTES: i16 = 0;
/// The batch's one record is a marker, which clients do not pass to their applications.
const CONTROL_BIT: i16 = 0x20;
/// The most that a record grows by, other than by its own headers.
const RECORD_GROWTH_BYTES: usize = 40;

fn put_nullable(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    encode_varint(zigzag(bytes.map_or(-1, |bytes| bytes.len() as i64)), out);
    out.extend_from_slice(bytes.unwrap_or_default());
}

fn nullable_bytes(bytes: Option<&[u8]>) -> usize {
    bytes.map_or(1, |bytes| encoded_len_varint(zigzag(bytes.len() as i64)) + bytes.len())
}

/// A stored record as Kafka would have it.
struct Outgoing<'a> {
    time_ms: i64,
    has_event_time: bool,
    key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
    header_count: i64,
}

impl<'a> Outgoing<'a> {
    /// Replaces the contents of `headers` with the record's encoded headers.
    fn of(stored: &'a StoredRecord, headers: &mut Vec<u8>) -> Self {
        let mut event_time_ms = None;
        let mut is_tombstone = false;
        let mut has_empty_key = false;
        let mut header_count = 0;
        headers.clear();
        let mut add = |name: &str, value: Option<&[u8]>| {
            put_nullable(headers, Some(name.as_bytes()));
            put_nullable(headers, value);
            header_count += 1;
        };
        let parsed = RecordView::parse(&stored.encoded, |name, value| {
            if !stored.has_system_headers || !name.starts_with(SYSTEM_PREFIX) {
                add(name, Some(value));
            } else if let Some(time_ms) = time_in(name, value) {
                event_time_ms = Some(time_ms);
            } else if name == TOMBSTONE_HEADER {
                is_tombstone = true;
            } else if name == EMPTY_KEY_HEADER {
                has_empty_key = true;
            } else if let Some(name) = name.strip_prefix(NULL_PREFIX).filter(|_| value.is_empty()) {
                add(name, None);
            } else {
                add(name.strip_prefix(USER_PREFIX).unwrap_or(name), Some(value));
            }
        });
        let RecordView { value, key, tag } =
            parsed.expect("a record that has been applied has been parsed");
        if !tag.is_empty() {
            add(TAG_HEADER, Some(tag.as_bytes()));
        }
        let key = (has_empty_key || !key.is_empty()).then_some(key);
        Self {
            time_ms: event_time_ms.unwrap_or(stored.timestamp_ms),
            has_event_time: event_time_ms.is_some(),
            key,
            value: (!is_tombstone).then_some(value),
            header_count,
        }
    }
}

/// A marker that commits no transaction. Its key has a version and a type, and its value a version and an epoch.
const MARKER: Outgoing<'_> = Outgoing {
    time_ms: ABSENT,
    has_event_time: false,
    key: Some(&[0, 0, 0, 1]),
    value: Some(&[0; 6]),
    header_count: 0,
};
const MARKER_BYTES: usize = 17;

/// A batch whose records are being written.
struct OpenBatch {
    /// Where the batch begins in the output.
    start: usize,
    header: Header,
}

impl OpenBatch {
    fn begin(out: &mut Vec<u8>, base: i64, attributes: i16, base_time_ms: i64) -> Self {
        let start = out.len();
        out.resize(start + HEADER_BYTES, 0);
        Self { start, header: Header::new(base, attributes, base_time_ms) }
    }

    fn can_hold(&self, offset: i64, attributes: i16, time_ms: i64) -> bool {
        let header = &self.header;
        let shares_time = !header.has_append_time() || time_ms == header.base_time_ms;
        offset - header.base_offset <= i32::MAX.into()
            && attributes == header.attributes
            && shares_time
    }

    fn add(&mut self, out: &mut Vec<u8>, offset: i64, record: &Outgoing<'_>, headers: &[u8]) {
        let time_delta = zigzag(record.time_ms.wrapping_sub(self.header.base_time_ms));
        let offset_delta = zigzag(offset - self.header.base_offset);
        let header_count = zigzag(record.header_count);
        let numbers: usize =
            [time_delta, offset_delta, header_count].map(encoded_len_varint).iter().sum();
        let length =
            1 + numbers + nullable_bytes(record.key) + nullable_bytes(record.value) + headers.len();
        let attributes = 0;
        for number in [zigzag(length as i64), attributes, time_delta, offset_delta] {
            encode_varint(number, out);
        }
        put_nullable(out, record.key);
        put_nullable(out, record.value);
        encode_varint(header_count, out);
        out.extend_from_slice(headers);
        self.header.latest_time_ms = self.header.latest_time_ms.max(record.time_ms);
        self.header.record_count += 1;
    }

    /// A reader goes on at `next`, so it skips a gap after the last record.
    fn end(self, out: &mut [u8], next: i64) {
        let last_offset_delta = (next - 1 - self.header.base_offset).try_into().unwrap_or(i32::MAX);
        Header { last_offset_delta, ..self.header }.write(&mut out[self.start..]);
    }
}

/// Writes a page's batches, in the order of their offsets.
struct PageWriter {
    out: Vec<u8>,
    open: Option<OpenBatch>,
    /// The attributes of the batches whose records have no event time.
    without_event_time: i16,
    /// The encoded headers of the latest record.
    headers: Vec<u8>,
}

impl PageWriter {
    fn add_record(&mut self, stored: &StoredRecord) {
        let offset = stored.offset.0 as i64;
        let record = Outgoing::of(stored, &mut self.headers);
        let attributes =
            if record.has_event_time { NO_ATTRIBUTES } else { self.without_event_time };
        if self
            .open
            .as_ref()
            .is_some_and(|batch| !batch.can_hold(offset, attributes, record.time_ms))
        {
            self.end_open_batch(stored.offset);
        }
        let begin = || OpenBatch::begin(&mut self.out, offset, attributes, record.time_ms);
        self.open.get_or_insert_with(begin).add(&mut self.out, offset, &record, &self.headers);
    }

    fn add_stored_batch(&mut self, KafkaBatch { batch, encoded }: &KafkaBatch) {
        self.end_open_batch(batch.first);
        let start = self.out.len();
        self.out.extend_from_slice(encoded);
        stamp(&mut self.out[start..], batch.first.0 as i64, batch.timestamp_ms);
    }

    fn end_open_batch(&mut self, next: Offset) {
        if let Some(open) = self.open.take() {
            open.end(&mut self.out, next.0 as i64);
        }
    }
}

/// A page as Kafka's batches: the stored ones as they are, and all other records uncompressed.
///
/// Kafka never removes a partition's newest records, so clients mishandle an answer that has no record
/// although the end is ahead. A page with no record is therefore a marker at the last offset of the gap,
/// like the marker that ends a transaction in Kafka.
pub struct Batches {
    bytes: Vec<u8>,
    /// For a page with no record, the offset after the gap.
    gap_end: Option<i64>,
    _permit: PagePermit,
}

/// A batch that holds a marker at `offset`, and has its reader go on at `next`.
fn marker(offset: i64, next: i64) -> Vec<u8> {
    let mut out = Vec::with_capacity(HEADER_BYTES + MARKER_BYTES);
    let mut batch = OpenBatch::begin(&mut out, offset, CONTROL_BIT, MARKER.time_ms);
    batch.add(&mut out, offset, &MARKER, &[]);
    batch.end(&mut out, next);
    out
}

impl Batches {
    /// `records_bytes` is the most that the page's records take, without its stored batches.
    fn of(page: Page, permit: PagePermit, records_bytes: usize, without_event_time: i16) -> Self {
        if page.is_empty() {
            let next = page.next.0 as i64;
            return Self { bytes: marker(next - 1, next), gap_end: Some(next), _permit: permit };
        }
        let stored_bytes: usize =
            page.batches.iter().map(|stored| stored.encoded.len() + HEADER_BYTES).sum();
        let out = Vec::with_capacity(HEADER_BYTES + records_bytes + stored_bytes);
        let mut writer = PageWriter { out, open: None, without_event_time, headers: Vec::new() };
        let mut batches = page.batches.iter().peekable();
        for record in &page.records {
            while let Some(stored) = batches.next_if(|stored| stored.batch.first < record.offset) {
                writer.add_stored_batch(stored);
            }
            writer.add_record(record);
        }
        batches.for_each(|stored| writer.add_stored_batch(stored));
        writer.end_open_batch(page.next);
        Self { bytes: writer.out, gap_end: None, _permit: permit }
    }

    /// Moves a marker to just before `from`, for a client that would take it for a record. Every client
    /// drops what is before the offset that it asked for. The marker's batch still covers the gap.
    pub fn hide_marker(&mut self, from: Offset) {
        if let Some(gap_end) = self.gap_end {
            self.bytes = marker(from.0 as i64 - 1, gap_end);
        }
    }
}

impl AsRef<[u8]> for Batches {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl PageFormat for Batches {
    type Encoded = Self;

    const PAGE_OVERHEAD_BYTES: usize = HEADER_BYTES + MARKER_BYTES;

    fn size_of(record: &StoredRecord) -> usize {
        record.encoded.len() + RECORD_GROWTH_BYTES
    }

    fn encode(page: Page, permit: PagePermit) -> Self {
        let records_bytes = page.records.iter().map(Self::size_of).sum();
        Self::of(page, permit, records_bytes, NO_ATTRIBUTES)
    }
}

/// The format of a topic with `LogAppendTime`. There a batch has one time, so each record may need its own batch.
pub struct AppendTimeBatches;

impl PageFormat for AppendTimeBatches {
    type Encoded = Batches;

    const PAGE_OVERHEAD_BYTES: usize = Batches::PAGE_OVERHEAD_BYTES;

    fn size_of(record: &StoredRecord) -> usize {
        HEADER_BYTES + Batches::size_of(record)
    }

    fn encode(page: Page, permit: PagePermit) -> Batches {
        let records_bytes = page.records.iter().map(Self::size_of).sum();
        Batches::of(page, permit, records_bytes, APPEND_TIME_BIT)
    }
}
