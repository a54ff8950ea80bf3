//! Gathers the records of one page: from offsets or a key, through the index, to entries.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use raftlog_core::{Batch, Error, LogIndex, Offset};

use crate::state::Topic;
use crate::state::batch::RecordView;
use crate::state::command::AppendCommand;
use crate::store::Store;

const DEFAULT_BYTES: usize = 1 << 20;
const MAX_BYTES: usize = 8 << 20;
const DEFAULT_RECORDS: usize = 10_000;
const MAX_RECORDS: usize = 100_000;
const BATCHES_PER_LOOKUP: usize = 256;

/// A filter that matches little ends its page after looking at this much.
const MAX_SCANNED_BYTES: usize = 32 << 20;
const LONG_SCAN_BYTES: usize = 256 << 10;
/// What finding a batch counts toward those.
const LOOKUP_BYTES: usize = 512;

/// A `ReadResponse` or a `FindByKeyResponse` on the wire,
/// with each record still encoded as its producer sent it.
#[derive(prost::Message)]
pub struct RawPage {
    #[prost(message, repeated, tag = 1)]
    pub records: Vec<RawRecord>,
    #[prost(uint64, tag = 2)]
    pub next_offset: u64,
    #[prost(uint64, tag = 3)]
    pub end_offset: u64,
}

#[derive(prost::Message)]
pub struct RawRecord {
    #[prost(uint64, tag = 1)]
    offset: u64,
    #[prost(int64, tag = 2)]
    timestamp_ms: i64,
    /// Optional, so that an empty record is still present.
    #[prost(bytes = "bytes", optional, tag = 3)]
    record: Option<Bytes>,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub records: usize,
    pub bytes: usize,
}

impl Limits {
    pub fn new(max_records: u32, max_bytes: u32) -> Self {
        let or = |asked: u32, default| if asked == 0 { default } else { asked as usize };
        let bytes = or(max_bytes, DEFAULT_BYTES).min(MAX_BYTES);
        Self { records: or(max_records, DEFAULT_RECORDS).min(MAX_RECORDS), bytes }
    }
}

#[derive(Clone)]
pub enum Query {
    /// From an offset on, the records with one of these tags. With none, all.
    Tagged(Arc<HashSet<String>>),
    /// Below an offset, the records with this key, newest first.
    Keyed(Bytes),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Cache,
    /// It blocks.
    Disk,
}

pub struct Builder {
    topics: Arc<Store>,
    topic: Topic,
    query: Query,
    limits: Limits,
    /// The next offset to look at or, for a key, the last one that was.
    cursor: Offset,
    scanned_bytes: usize,
    pub records: Vec<RawRecord>,
    pub bytes: usize,
    /// The entry that is being read, if it is not the index.
    pub reading: Option<LogIndex>,
}

impl Builder {
    pub fn new(
        topics: Arc<Store>,
        topic: Topic,
        cursor: Offset,
        query: Query,
        limits: Limits,
    ) -> Self {
        let records = Vec::new();
        Self {
            topics,
            topic,
            query,
            limits,
            cursor,
            scanned_bytes: 0,
            records,
            bytes: 0,
            reading: None,
        }
    }

    pub fn finish(self) -> RawPage {
        match self.query {
            Query::Tagged(_) => RawPage {
                records: self.records,
                next_offset: self.cursor.0,
                end_offset: self.topic.end.0,
            },
            Query::Keyed(_) => RawPage { records: self.records, ..RawPage::default() },
        }
    }

    /// Whether it has gone through much of the log, and has not just picked a few records.
    pub fn is_long_scan(&self) -> bool {
        self.scanned_bytes >= LONG_SCAN_BYTES && self.limits.records > 1
    }

    /// Returns whether the page is complete. If not, `source` lacks the next record.
    pub fn fill(&mut self, source: Source) -> Result<bool, Error> {
        match self.query.clone() {
            Query::Tagged(tags) => self.go_forward(&tags, source),
            Query::Keyed(key) if source == Source::Disk => self.go_back(&key).map(|()| true),
            Query::Keyed(_) => Ok(false),
        }
    }

    fn go_forward(&mut self, tags: &HashSet<String>, source: Source) -> Result<bool, Error> {
        let is_wanted = |record: &[u8]| tags.is_empty() || tags.contains(parsed(record).tag);
        while self.cursor < self.topic.end {
            let (index, limit) = (&self.topics.index, BATCHES_PER_LOOKUP.min(self.limits.records));
            let batches = match source {
                Source::Cache => {
                    index.find_cached(self.topic.id, self.cursor, limit).unwrap_or_default()
                }
                Source::Disk => index.find(self.topic.id, self.cursor, limit)?,
            };
            if batches.is_empty() {
                return Ok(false);
            }
            for batch in batches {
                if self.is_full()
                    || batch.first >= self.topic.end
                    || self.scanned_bytes > MAX_SCANNED_BYTES
                {
                    return Ok(true);
                }
                let Some(body) = self.body(&batch, source)? else { return Ok(false) };
                self.scanned_bytes += LOOKUP_BYTES + body.len();
                for record in
                    self.records_of(&batch, &body)?.skip((self.cursor.0 - batch.first.0) as usize)
                {
                    if is_wanted(record) && !self.add(self.cursor, &batch, body.slice_ref(record)) {
                        return Ok(true);
                    }
                    self.cursor = self.cursor.plus(1);
                }
            }
        }
        Ok(true)
    }

    /// The index knows only hashes, so each record is compared with the key.
    fn go_back(&mut self, key: &[u8]) -> Result<(), Error> {
        let mut held: Option<(Batch, Vec<Bytes>)> = None;
        while !self.is_full() {
            let limit = BATCHES_PER_LOOKUP.min(self.limits.records);
            let candidates = self.topics.index.find_key(self.topic.id, key, self.cursor, limit)?;
            for &offset in &candidates {
                if held.as_ref().is_none_or(|(batch, _)| offset < batch.first) {
                    held = self.batch_at(offset)?;
                }
                // Retention has deleted it, and so all before it.
                let Some((batch, records)) = held.as_ref().filter(|_| offset >= self.topic.first)
                else {
                    return Ok(());
                };
                let record = records[(offset.0 - batch.first.0) as usize].clone();
                if parsed(&record).key == key && !self.add(offset, batch, record) {
                    return Ok(());
                }
                self.cursor = offset;
            }
            if candidates.len() < limit {
                break;
            }
        }
        Ok(())
    }

    fn batch_at(&mut self, offset: Offset) -> Result<Option<(Batch, Vec<Bytes>)>, Error> {
        let found = self.topics.index.find(self.topic.id, offset, 1)?.pop();
        let Some(batch) = found.filter(|_| offset >= self.topic.first) else { return Ok(None) };
        let Some(body) = self.body(&batch, Source::Disk)? else { return Ok(None) };
        Ok(Some((
            batch,
            self.records_of(&batch, &body)?.map(|record| body.slice_ref(record)).collect(),
        )))
    }

    fn is_full(&self) -> bool {
        self.records.len() == self.limits.records
    }

    fn body(&mut self, batch: &Batch, source: Source) -> Result<Option<Bytes>, Error> {
        let (log, only) = (&self.topics.log, batch.entry..batch.entry.next());
        self.reading = Some(batch.entry);
        let entry = match source {
            Source::Cache => log.read_cached(only, 0).unwrap_or_default().pop(),
            Source::Disk => log.read(only, 0)?.pop(),
        };
        self.reading = None;
        Ok(entry.map(|entry| entry.body))
    }

    fn records_of<'a>(
        &self,
        batch: &Batch,
        body: &'a [u8],
    ) -> Result<impl Iterator<Item = &'a [u8]> + use<'a>, Error> {
        let expected = (&*self.topic.name, batch.records as usize);
        let request = AppendCommand::parse(body).ok().map(|command| command.request);
        let request = request.filter(|it| (it.topic, it.record_count) == expected);
        let problem = || format!("entry {} is not the batch that it names", batch.entry);
        Ok(request.ok_or_else(|| Error::damaged("index".as_ref(), 0, problem()))?.records())
    }

    /// Returns whether it fitted.
    fn add(&mut self, offset: Offset, batch: &Batch, record: Bytes) -> bool {
        let record =
            RawRecord { offset: offset.0, timestamp_ms: batch.timestamp_ms, record: Some(record) };
        let length = prost::Message::encoded_len(&record);
        let bytes = self.bytes + 1 + prost::length_delimiter_len(length) + length;
        let fits = !self.is_full() && (bytes <= self.limits.bytes || self.records.is_empty());
        if fits {
            self.records.push(record);
            self.bytes = bytes;
        }
        fits
    }
}

/// The leader checked that every record parses.
fn parsed(record: &[u8]) -> RecordView<'_> {
    RecordView::parse(record, |_, _| ()).unwrap_or_default()
}

/// The first record at or after a time, or else the end. It blocks.
pub fn offset_at(topics: &Store, topic: &Topic, time_ms: i64) -> Result<Offset, Error> {
    let (mut low, mut high) = (topic.first, topic.end);
    while low < high {
        let middle = Offset(low.0.midpoint(high.0));
        match topics.index.find(topic.id, middle, 1)?.pop() {
            Some(batch) if batch.timestamp_ms >= time_ms => high = batch.first.max(low),
            Some(batch) => low = batch.end(),
            // Retention has deleted it meanwhile.
            None => low = middle.plus(1),
        }
    }
    Ok(low)
}
