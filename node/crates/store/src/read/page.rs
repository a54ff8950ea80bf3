//! Gathers one page of a partition's records: from an offset or a key, through the index, to entries.
//!
//! A page holds slices of the log's entries, or of the batches that were unpacked for it. Nothing is decoded or
//! copied until a front end encodes the page for its own protocol. A Kafka consumer's page holds Kafka's batches
//! unopened, unless they have records that it must not see.
//!
//! Most readers are near the end of the log, where the index and the entries are on the heap. So a page
//! is first filled from the caches, on the thread that serves the call. If that would block or take
//! long, the caller has it filled from the disk on another thread.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use raftlog_core::{Batch, LogIndex, Offset, Placement};
use raftlog_proto::KEY_HEADER;
use raftlog_runtime::env::Instant;
use raftlog_state::Partition;
use raftlog_state::entry::batch::kafka;
use raftlog_state::erasures::Erased;
use raftlog_state::size::Size;
use raftlog_state::stored::Codec;
use tokio_util::sync::CancellationToken;

use crate::Store;
use crate::read::batch::{BatchReader, StoredBatch};
use crate::read::locate::{BATCHES_PER_LOOKUP, is_erased, parse_record};
use crate::unreadable::Unreadable;

const DEFAULT_BYTES: Size = Size::new("page", 1 << 20, 1000);
const MAX_BYTES: usize = 8 << 20;
const DEFAULT_RECORDS: usize = 10_000;
const MAX_RECORDS: usize = 100_000;

/// A filter that matches little ends its page after looking at this much.
const MAX_SCANNED_BYTES: Size = Size::new("scan", 32 << 20, 2000);
/// The same for a key, whose records may each be in a large batch of their own.
const MAX_KEYED_SCANNED_BYTES: usize = 8 << 20;
/// A page that takes looking at more is not built on a thread that serves calls.
const QUICK_SCAN_BYTES: Size = Size::new("quick scan", 64 << 10, 300);
const LONG_SCAN_BYTES: usize = 256 << 10;
/// What finding a batch counts toward those.
const LOOKUP_BYTES: usize = 512;

#[derive(Default)]
pub struct Page {
    pub records: Vec<StoredRecord>,
    /// Only for [`Query::Kafka`]. They lie among the records, by their offsets.
    pub batches: Vec<KafkaBatch>,
    /// Where the next page begins. For a key, the last offset that was looked at.
    pub next: Offset,
    /// The partition's end.
    pub end: Offset,
}

impl Page {
    pub fn is_empty(&self) -> bool {
        self.records.is_empty() && self.batches.is_empty()
    }
}

/// A batch as a Kafka producer packed it. It may begin before the offset that was asked for.
pub struct KafkaBatch {
    pub batch: Batch,
    /// Its header has yet to get the batch's offset.
    pub encoded: Bytes,
}

#[derive(Clone)]
pub struct StoredRecord {
    pub offset: Offset,
    pub timestamp_ms: i64,
    /// A `raftlog.v1.Record`, exactly as its producer sent it.
    pub encoded: Bytes,
    /// Whether its headers that begin with `raftlog:` have a meaning.
    pub has_system_headers: bool,
}

impl StoredRecord {
    /// A record of the batch at `placement`. `system_headers_from` is the state's.
    pub(crate) fn new(
        offset: Offset,
        encoded: Bytes,
        placement: &Placement,
        system_headers_from: LogIndex,
    ) -> Self {
        let has_system_headers = placement.origin >= system_headers_from;
        Self { offset, timestamp_ms: placement.batch.timestamp_ms, encoded, has_system_headers }
    }

    /// Gives the record bytes of its own. A slice would keep its whole batch in memory.
    pub(crate) fn detach(&mut self) {
        self.encoded = Bytes::copy_from_slice(&self.encoded);
    }
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub records: usize,
    pub bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { records: DEFAULT_RECORDS, bytes: DEFAULT_BYTES.get() }
    }
}

impl Limits {
    /// Zero asks for the default.
    pub fn new(max_records: u32, max_bytes: u32) -> Self {
        let default = Self::default();
        let or_default = |asked: u32, default| if asked == 0 { default } else { asked as usize };
        Self {
            records: or_default(max_records, default.records).min(MAX_RECORDS),
            bytes: or_default(max_bytes, default.bytes).min(MAX_BYTES),
        }
    }
}

#[derive(Clone)]
pub enum Query {
    /// From an offset on, the records with one of these tags. With none, all.
    Tagged(Arc<HashSet<String>>),
    /// From an offset on, all records, and whole batches wherever those can be passed on as they are.
    Kafka { reads_zstd: bool },
    /// Below an offset, the records with this key, newest first.
    Keyed(Bytes),
}

/// How far a page has got without blocking.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Filled {
    Complete,
    /// The next entry is in the cache, but would take too long to go through.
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
    /// The partition as it was when the read began. The page goes no further than its end.
    pub partition: Partition,
    pub from: Offset,
    pub query: Query,
    pub limits: Limits,
    /// What a record counts toward `limits.bytes`, which depends on the reader's protocol.
    pub size_of: fn(&StoredRecord) -> usize,
}

/// The batch that a look-up by key has got to.
struct CurrentBatch {
    placement: Placement,
    records: Vec<(Offset, Bytes)>,
}

pub struct PageBuilder {
    store: Arc<Store>,
    partition: Partition,
    query: Query,
    limits: Limits,
    size_of: fn(&StoredRecord) -> usize,
    /// The next offset to look at or, for a key, the last one that was.
    cursor: Offset,
    /// What has been looked up and unpacked, beyond what `reader` has read.
    worked_bytes: usize,
    abandoned: Option<CancellationToken>,
    deadline: Option<Instant>,
    page: Page,
    bytes: usize,
    erased: Erased,
    system_headers_from: LogIndex,
    reader: BatchReader,
}

impl PageBuilder {
    pub fn new(store: Arc<Store>, Scan { partition, from, query, limits, size_of }: Scan) -> Self {
        let state = store.state();
        let erased = state.erased_in(&partition.topic);
        let system_headers_from = state.system_headers_from();
        drop(state);
        Self {
            store,
            partition,
            query,
            limits,
            size_of,
            cursor: from,
            worked_bytes: 0,
            abandoned: None,
            deadline: None,
            page: Page::default(),
            bytes: 0,
            erased,
            system_headers_from,
            reader: BatchReader::default(),
        }
    }

    pub fn finish(self) -> Page {
        Page { next: self.cursor, end: self.partition.end, ..self.page }
    }

    /// The size of the records so far.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// From then on, the page ends as soon as it has got anywhere.
    pub fn end_at(&mut self, deadline: Instant) {
        self.deadline = Some(deadline);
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
            Err(unreadable) if self.page.is_empty() => Err(unreadable),
            // The records before a damaged one are good. The next page begins with the error.
            _ => Ok(()),
        }
    }

    /// Whether it has gone through much of the log, and has not just picked a few records.
    pub fn is_long_scan(&self) -> bool {
        let is_look_up = matches!(self.query, Query::Keyed(_)) || self.limits.records == 1;
        self.scanned_bytes() >= LONG_SCAN_BYTES && !is_look_up
    }

    fn scanned_bytes(&self) -> usize {
        self.reader.read_bytes + self.worked_bytes
    }

    fn fill(&mut self, source: Source) -> Result<Filled, Unreadable> {
        match self.query.clone() {
            Query::Tagged(tags) => self.go_forward(&tags, source),
            Query::Kafka { .. } => self.go_forward(&HashSet::new(), source),
            Query::Keyed(key) if source == Source::Disk => {
                self.go_back(&key).map(|()| Filled::Complete)
            }
            Query::Keyed(_) => Ok(Filled::NotCached),
        }
    }

    fn go_forward(&mut self, tags: &HashSet<String>, source: Source) -> Result<Filled, Unreadable> {
        while self.cursor < self.partition.end {
            let id = self.partition.id;
            let limit = self.batches_per_lookup();
            let found = match source {
                Source::Cache => self.store.locate_cached(id, self.cursor, limit),
                Source::Disk => self.store.locate(id, self.cursor, limit)?,
            };
            let Some(found) = found else { return Ok(Filled::NotCached) };
            if found.is_empty() {
                self.cursor = self.partition.end;
            }
            for placement @ Placement { batch, .. } in &found {
                self.cursor = self.cursor.max(batch.first).min(self.partition.end);
                // A client may take an empty page of an unfiltered read for the end.
                let may_end = !(tags.is_empty() && self.page.is_empty());
                let has_done_enough = self.scanned_bytes() > MAX_SCANNED_BYTES.get()
                    || (self.scanned_bytes() > 0 && self.is_late());
                if self.is_full()
                    || self.cursor == self.partition.end
                    || (may_end && has_done_enough)
                    || self.is_abandoned()
                {
                    return Ok(Filled::Complete);
                }
                let stored = match source {
                    Source::Cache => {
                        self.reader.read_cached(&self.store, &self.partition, placement)
                    }
                    Source::Disk => self.reader.read(&self.store, &self.partition, placement)?,
                };
                let stored = match stored {
                    Some(stored) => stored,
                    None if source == Source::Cache => return Ok(Filled::NotCached),
                    None => break,
                };
                let is_passed_on = self.may_pass_on(placement, &stored);
                self.worked_bytes +=
                    LOOKUP_BYTES + if is_passed_on { 0 } else { stored.bytes_to_open() };
                if source == Source::Cache && self.scanned_bytes() > QUICK_SCAN_BYTES.get() {
                    return Ok(Filled::TooLong);
                }
                let has_fitted = match is_passed_on {
                    true => self.add_whole(*batch, stored.payload),
                    false => self.add_records(tags, placement, &stored)?,
                };
                if !has_fitted {
                    return Ok(Filled::Complete);
                }
                self.cursor = batch.end();
            }
        }
        Ok(Filled::Complete)
    }

    /// Whether the reader can be given the batch unopened. It drops the records before its offset itself.
    fn may_pass_on(
        &self,
        Placement { batch, records_left, .. }: &Placement,
        stored: &StoredBatch,
    ) -> bool {
        let (Query::Kafka { reads_zstd }, Some(summary)) = (&self.query, &stored.summary) else {
            return false;
        };
        // Clients mishandle an answer that has no record for them.
        let has_next_record = self.cursor == batch.first || *records_left == batch.records;
        summary.is_kafka
            && (*reads_zstd || summary.codec() != Codec::Zstd)
            && has_next_record
            && batch.first >= self.partition.first
            && !stored.may_have_erased(&self.erased)
    }

    /// Returns whether the batch fitted.
    fn add_whole(&mut self, batch: Batch, encoded: Bytes) -> bool {
        // Records that follow need a batch of their own.
        let fits = self.take_room(encoded.len() + kafka::HEADER_BYTES);
        if fits {
            self.page.batches.push(KafkaBatch { batch, encoded });
        }
        fits
    }

    /// Adds a batch's wanted records from the cursor on. Returns whether they all fitted.
    fn add_records(
        &mut self,
        tags: &HashSet<String>,
        placement: &Placement,
        stored: &StoredBatch,
    ) -> Result<bool, Unreadable> {
        let from = self.cursor;
        let store = self.store.clone();
        let open = stored.open(&store)?;
        let may_be_erased = stored.may_have_erased(&self.erased);
        let records_before = self.page.records.len();
        let mut has_fitted = true;
        for (offset, record) in open.records().skip_while(|(offset, _)| *offset < from) {
            self.cursor = offset;
            let has_tag = tags.is_empty()
                || tags.contains(parse_record(placement.batch.entry, record, |_, _| ())?.tag);
            let is_wanted =
                has_tag && !(may_be_erased && is_erased(&self.erased, placement, record)?);
            if is_wanted && !self.add(self.stored(offset, open.slice(record), placement)) {
                has_fitted = false;
                break;
            }
        }
        let added = &mut self.page.records[records_before..];
        // A few records must not keep all that was unpacked in memory.
        if stored.bytes_to_open() > 0
            && 2 * added.iter().map(|record| record.encoded.len()).sum::<usize>() < open.bytes()
        {
            added.iter_mut().for_each(StoredRecord::detach);
        }
        Ok(has_fitted)
    }

    /// The index knows only hashes, so each record is compared with the key.
    fn go_back(&mut self, key: &[u8]) -> Result<(), Unreadable> {
        let mut current: Option<CurrentBatch> = None;
        while !self.is_full() {
            let limit = self.batches_per_lookup();
            let candidates = self.store.locate_key(self.partition.id, key, self.cursor, limit)?;
            if candidates.is_empty() {
                return Ok(());
            }
            for offset in candidates {
                if current.as_ref().is_none_or(|current| offset < current.placement.batch.first) {
                    // An empty page would mean that there are no more.
                    let has_done_enough = (self.scanned_bytes() >= MAX_KEYED_SCANNED_BYTES
                        || self.is_late())
                        && !self.page.is_empty();
                    if has_done_enough || self.is_abandoned() {
                        return Ok(());
                    }
                    drop(current);
                    current = self.batch_at(offset)?;
                }
                // Retention has deleted this record, and so all before it.
                let Some(CurrentBatch { placement, records }) =
                    current.as_ref().filter(|_| offset >= self.partition.first)
                else {
                    return Ok(());
                };
                if let Ok(slot) = records.binary_search_by_key(&offset, |(offset, _)| *offset) {
                    let (_, encoded) = &records[slot];
                    let mut record = self.stored(offset, encoded.clone(), placement);
                    record.detach();
                    let is_wanted = has_key(&record, placement.batch.entry, key)?
                        && !is_erased(&self.erased, placement, encoded)?;
                    if is_wanted && !self.add(record) {
                        return Ok(());
                    }
                }
                self.cursor = offset;
            }
        }
        Ok(())
    }

    /// If the offset is in a gap, the batch has no record for it.
    fn batch_at(&mut self, offset: Offset) -> Result<Option<CurrentBatch>, Unreadable> {
        loop {
            let Some(found) = self.store.locate_one(self.partition.id, offset)? else {
                return Ok(None);
            };
            let Some(placement) = found.filter(|placement| placement.batch.first <= offset) else {
                let gap = Batch { first: offset, records: 0, timestamp_ms: 0, entry: LogIndex(0) };
                return Ok(Some(CurrentBatch { placement: gap.into(), records: Vec::new() }));
            };
            let Some(stored) = self.reader.read(&self.store, &self.partition, &placement)? else {
                continue;
            };
            self.worked_bytes += LOOKUP_BYTES + stored.bytes_to_open();
            let open = stored.open(&self.store)?;
            let records =
                open.records().map(|(offset, record)| (offset, open.slice(record))).collect();
            return Ok(Some(CurrentBatch { placement, records }));
        }
    }

    fn batches_per_lookup(&self) -> usize {
        BATCHES_PER_LOOKUP.get().min(self.limits.records)
    }

    fn stored(&self, offset: Offset, encoded: Bytes, placement: &Placement) -> StoredRecord {
        StoredRecord::new(offset, encoded, placement, self.system_headers_from)
    }

    fn is_abandoned(&self) -> bool {
        self.abandoned.as_ref().is_some_and(CancellationToken::is_cancelled)
    }

    fn is_late(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    fn is_full(&self) -> bool {
        self.page.records.len() + self.page.batches.len() == self.limits.records
    }

    /// Returns whether the record fitted.
    fn add(&mut self, record: StoredRecord) -> bool {
        let fits = self.take_room((self.size_of)(&record));
        if fits {
            self.page.records.push(record);
        }
        fits
    }

    /// Returns whether there was room for a record or a batch. For the first there always is.
    fn take_room(&mut self, bytes: usize) -> bool {
        let fits =
            !self.is_full() && (self.bytes + bytes <= self.limits.bytes || self.page.is_empty());
        self.bytes += if fits { bytes } else { 0 };
        fits
    }
}

/// Whether `key` is the record's own key, or one of the further keys in its headers.
fn has_key(record: &StoredRecord, entry: LogIndex, key: &[u8]) -> Result<bool, Unreadable> {
    let mut is_in_header = false;
    let view = parse_record(entry, &record.encoded, |name, value| {
        is_in_header |= record.has_system_headers && name == KEY_HEADER && value == key;
    })?;
    Ok(is_in_header || view.key == key)
}
