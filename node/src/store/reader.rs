//! Gathers one page of a topic's records: from an offset or a key, through the index, to entries.
//!
//! A page holds slices of the log's entries. Nothing is decoded or copied until a front end encodes
//! the page for its own protocol.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use raftlog_core::{Batch, Error, LogIndex, Offset};
use tokio_util::sync::CancellationToken;

use super::Store;
use crate::state::Topic;
use crate::state::batch::RecordView;
use crate::state::command::AppendCommand;
use crate::types::size::Size;

const DEFAULT_BYTES: Size = Size::new("page", 1 << 20, 1000);
const MAX_BYTES: usize = 8 << 20;
const DEFAULT_RECORDS: usize = 10_000;
const MAX_RECORDS: usize = 100_000;
const BATCHES_PER_LOOKUP: Size = Size::new("index look-up", 256, 2);

/// A filter that matches little ends its page after looking at this much.
const MAX_SCANNED_BYTES: Size = Size::new("scan", 32 << 20, 2000);
/// The same for a key, whose records may each be in a large batch of their own.
const MAX_KEYED_SCANNED_BYTES: usize = 8 << 20;
/// A page that takes looking at more is not built on a thread that serves calls.
const QUICK_SCAN_BYTES: Size = Size::new("quick scan", 64 << 10, 300);
const LONG_SCAN_BYTES: usize = 256 << 10;
/// What finding a batch counts toward those.
const LOOKUP_BYTES: usize = 512;

pub struct Page {
    pub records: Vec<StoredRecord>,
    /// Where the next page begins. For a key, the last offset that was looked at.
    pub next: Offset,
    /// The topic's end.
    pub end: Offset,
}

pub struct StoredRecord {
    pub offset: Offset,
    pub timestamp_ms: i64,
    /// A `raftlog.v1.Record`, exactly as its producer sent it.
    pub encoded: Bytes,
}

/// A page could not be read.
pub struct Unreadable {
    pub error: Error,
    /// The entry that was being read. `None` if it was the index that failed.
    pub entry: Option<LogIndex>,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub records: usize,
    pub bytes: usize,
}

impl Limits {
    /// Zero asks for the default.
    pub fn new(max_records: u32, max_bytes: u32) -> Self {
        let or = |asked: u32, default| if asked == 0 { default } else { asked as usize };
        let bytes = or(max_bytes, DEFAULT_BYTES.get()).min(MAX_BYTES);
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

/// How far a page has got without blocking.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Filled {
    Complete,
    /// Its next entry is in the cache, but would take too long to go through.
    TooLong,
    NotCached,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    /// Only as far as takes next to no time.
    Cache,
    /// It blocks.
    Disk,
}

/// What a reader asks for.
#[derive(Clone)]
pub struct Scan {
    /// As it was when the read began. The page goes no further than its end.
    pub topic: Topic,
    pub from: Offset,
    pub query: Query,
    pub limits: Limits,
    /// What a record counts toward `limits.bytes`, which depends on the reader's protocol.
    pub size_of: fn(&StoredRecord) -> usize,
}

pub struct PageBuilder {
    store: Arc<Store>,
    topic: Topic,
    query: Query,
    limits: Limits,
    size_of: fn(&StoredRecord) -> usize,
    /// The next offset to look at or, for a key, the last one that was.
    cursor: Offset,
    scanned_bytes: usize,
    /// Counted apart, because look-ups are never throttled.
    keyed_bytes: usize,
    abandoned: Option<CancellationToken>,
    records: Vec<StoredRecord>,
    bytes: usize,
    /// The entry that is being read, if it is not the index.
    reading: Option<LogIndex>,
}

impl PageBuilder {
    pub fn new(store: Arc<Store>, Scan { topic, from, query, limits, size_of }: Scan) -> Self {
        Self {
            store,
            topic,
            query,
            limits,
            size_of,
            cursor: from,
            scanned_bytes: 0,
            keyed_bytes: 0,
            abandoned: None,
            records: Vec::new(),
            bytes: 0,
            reading: None,
        }
    }

    pub fn finish(self) -> Page {
        Page { records: self.records, next: self.cursor, end: self.topic.end }
    }

    /// The size of the records so far.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes what the caches hold, if that is quickly done. Never blocks.
    pub fn fill_from_cache(&mut self) -> Filled {
        // An error comes up again when the page is read from the disk.
        self.fill(Source::Cache).unwrap_or(Filled::NotCached)
    }

    /// Completes the page, or stops early once nobody wants it. Blocks.
    pub fn fill_from_disk(&mut self, abandoned: CancellationToken) -> Result<(), Unreadable> {
        self.abandoned = Some(abandoned);
        match self.fill(Source::Disk) {
            Err(error) if self.records.is_empty() => Err(Unreadable { error, entry: self.reading }),
            // The records before a damaged one are good. The next page begins with the error.
            _ => Ok(()),
        }
    }

    /// Whether it has gone through much of the log, and has not just picked a few records.
    pub fn is_long_scan(&self) -> bool {
        self.scanned_bytes >= LONG_SCAN_BYTES && self.limits.records > 1
    }

    fn fill(&mut self, source: Source) -> Result<Filled, Error> {
        match self.query.clone() {
            Query::Tagged(tags) => self.go_forward(&tags, source),
            Query::Keyed(key) if source == Source::Disk => {
                self.go_back(&key).map(|()| Filled::Complete)
            }
            Query::Keyed(_) => Ok(Filled::NotCached),
        }
    }

    fn go_forward(&mut self, tags: &HashSet<String>, source: Source) -> Result<Filled, Error> {
        while self.cursor < self.topic.end {
            let index = &self.store.index;
            let limit = BATCHES_PER_LOOKUP.get().min(self.limits.records);
            let batches = match source {
                Source::Cache => {
                    index.find_cached(self.topic.id, self.cursor, limit).unwrap_or_default()
                }
                Source::Disk => index.find(self.topic.id, self.cursor, limit)?,
            };
            if batches.is_empty() {
                return Ok(Filled::NotCached);
            }
            for batch in batches {
                if self.is_full()
                    || batch.first >= self.topic.end
                    || self.scanned_bytes > MAX_SCANNED_BYTES.get()
                    || self.is_abandoned()
                {
                    return Ok(Filled::Complete);
                }
                let Some(body) = self.body(&batch, source)? else { return Ok(Filled::NotCached) };
                self.scanned_bytes += LOOKUP_BYTES + body.len();
                if source == Source::Cache && self.scanned_bytes > QUICK_SCAN_BYTES.get() {
                    return Ok(Filled::TooLong);
                }
                let already_read = (self.cursor.0 - batch.first.0) as usize;
                for record in self.records_of(&batch, &body)?.skip(already_read) {
                    let is_wanted =
                        tags.is_empty() || tags.contains(self.parse(&batch, record)?.tag);
                    if is_wanted && !self.add(self.cursor, &batch, body.slice_ref(record)) {
                        return Ok(Filled::Complete);
                    }
                    self.cursor = self.cursor.plus(1);
                }
            }
        }
        Ok(Filled::Complete)
    }

    /// The index knows only hashes, so each record is compared with the key.
    fn go_back(&mut self, key: &[u8]) -> Result<(), Error> {
        let mut held: Option<(Batch, Vec<Bytes>)> = None;
        while !self.is_full() {
            let limit = BATCHES_PER_LOOKUP.get().min(self.limits.records);
            let candidates = self.store.index.find_key(self.topic.id, key, self.cursor, limit)?;
            for &offset in &candidates {
                if held.as_ref().is_none_or(|(batch, _)| offset < batch.first) {
                    // An empty page would mean that there are no more.
                    let has_done_enough =
                        self.keyed_bytes >= MAX_KEYED_SCANNED_BYTES && !self.records.is_empty();
                    if has_done_enough || self.is_abandoned() {
                        return Ok(());
                    }
                    held = self.batch_at(offset)?;
                }
                // Retention has deleted it, and so all before it.
                let Some((batch, records)) = held.as_ref().filter(|_| offset >= self.topic.first)
                else {
                    return Ok(());
                };
                let record = records[(offset.0 - batch.first.0) as usize].clone();
                if self.parse(batch, &record)?.key == key && !self.add(offset, batch, record) {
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
        let found = self.store.index.find(self.topic.id, offset, 1)?.pop();
        let Some(batch) = found.filter(|_| offset >= self.topic.first) else { return Ok(None) };
        let Some(body) = self.body(&batch, Source::Disk)? else { return Ok(None) };
        self.keyed_bytes += LOOKUP_BYTES + body.len();
        Ok(Some((
            batch,
            self.records_of(&batch, &body)?.map(|record| body.slice_ref(record)).collect(),
        )))
    }

    fn is_abandoned(&self) -> bool {
        self.abandoned.as_ref().is_some_and(CancellationToken::is_cancelled)
    }

    fn is_full(&self) -> bool {
        self.records.len() == self.limits.records
    }

    fn body(&mut self, batch: &Batch, source: Source) -> Result<Option<Bytes>, Error> {
        self.reading = Some(batch.entry);
        let entry = match source {
            Source::Cache => self.store.storage.cached_entry(batch.entry),
            Source::Disk => self.store.storage.entry(batch.entry)?,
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

    fn parse<'a>(&mut self, batch: &Batch, record: &'a [u8]) -> Result<RecordView<'a>, Error> {
        RecordView::parse(record, |_, _| ()).map_err(|problem| {
            self.reading = Some(batch.entry);
            Error::damaged("commitlog".as_ref(), 0, format!("in entry {}, {problem}", batch.entry))
        })
    }

    /// Returns whether the record fitted. The first one always does.
    fn add(&mut self, offset: Offset, batch: &Batch, encoded: Bytes) -> bool {
        let record = StoredRecord { offset, timestamp_ms: batch.timestamp_ms, encoded };
        let bytes = self.bytes + (self.size_of)(&record);
        let fits = !self.is_full() && (bytes <= self.limits.bytes || self.records.is_empty());
        if fits {
            self.records.push(record);
            self.bytes = bytes;
        }
        fits
    }
}

/// The first record at or after a time, or else the end. Blocks.
pub fn offset_at(store: &Store, topic: &Topic, time_ms: i64) -> Result<Offset, Error> {
    let (mut low, mut high) = (topic.first, topic.end);
    while low < high {
        let middle = Offset(low.0.midpoint(high.0));
        match store.index.find(topic.id, middle, 1)?.pop() {
            Some(batch) if batch.timestamp_ms >= time_ms => high = batch.first.max(low),
            Some(batch) => low = batch.end(),
            // Retention has deleted it meanwhile.
            None => low = middle.plus(1),
        }
    }
    Ok(low)
}
