//! Builds one page of a topic: from offsets through the index to entries, and on to the wire.
//!
//! A page near the end of the log comes from the heap, on the spot. Any other may have to wait for
//! the disk, so it is built on another thread, and only a few of those run at once.
//!
//! Pages that clients have not taken yet share one memory budget. When it is spent, pages become
//! small, so readers that have stopped slow the others down and do not stop them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use raftlog_core::{Batch, Entry, Error, LogIndex, Offset};
use raftlog_proto::v1::ReadRequest;
use raftlog_proto::{Failure, Reason};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::failures;
use super::framing::Framed;
use crate::blocking::blocking;
use crate::ledger::Topic;
use crate::ledger::command::AppendCommand;
use crate::server::Node;
use crate::topics::Topics;

const DEFAULT_BYTES: usize = 1 << 20;
const MOST_BYTES: usize = 8 << 20;
const DEFAULT_RECORDS: usize = 10_000;
const MOST_RECORDS: usize = 100_000;
const BATCHES_PER_LOOKUP: usize = 256;

/// A page of up to this size needs no share of the budget.
const SMALL_BYTES: usize = 32 << 10;
const LONGEST_WAIT: Duration = Duration::from_secs(5);

static DISK_READERS: Semaphore = Semaphore::const_new(8);
static BUDGET: Semaphore = Semaphore::const_new(64 << 20);

/// A `ReadResponse` on the wire, with each record still encoded as its producer sent it.
#[derive(prost::Message)]
struct RawPage {
    #[prost(message, repeated, tag = 1)]
    records: Vec<RawRecord>,
    #[prost(uint64, tag = 2)]
    next_offset: u64,
    #[prost(uint64, tag = 3)]
    end_offset: u64,
}

#[derive(prost::Message)]
struct RawRecord {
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
    records: usize,
    bytes: usize,
}

impl Limits {
    pub fn of(request: &ReadRequest) -> Self {
        let or = |asked: u32, default| if asked == 0 { default } else { asked as usize };
        let bytes = or(request.max_bytes, DEFAULT_BYTES).min(MOST_BYTES);
        Self { records: or(request.max_records, DEFAULT_RECORDS).min(MOST_RECORDS), bytes }
    }
}

pub struct Page {
    pub message: Framed,
    pub next: Offset,
}

impl Page {
    pub fn empty(next: Offset, end: Offset) -> Self {
        Self::of(RawPage { records: Vec::new(), next_offset: next.0, end_offset: end.0 })
    }

    fn of(raw: RawPage) -> Self {
        Self { message: Framed::new(&raw), next: Offset(raw.next_offset) }
    }
}

/// Reads from `from` on, and no further than `topic.end`.
pub async fn read(
    node: &Node,
    topics: &Arc<Topics>,
    topic: Topic,
    from: Offset,
    limits: Limits,
) -> Result<Page, Failure> {
    if from < topic.first {
        return Err(failures::out_of_range(from, &topic));
    }
    let mut may_repair = true;
    let mut share = BUDGET.try_acquire_many(limits.bytes as u32).ok();
    let mut limits = Limits { bytes: limits.bytes.min(allowance(&share)), ..limits };
    loop {
        match build(Builder::new(topics.clone(), topic.clone(), from, limits), share).await {
            Ok(page) if page.next > from || from >= topic.end => return Ok(page),
            // The log's beginning has moved past it meanwhile.
            Ok(_) => {
                return Err(failures::out_of_range(
                    from,
                    topics.ledger().topic(&topic.name).unwrap_or(&topic),
                ));
            }
            Err(Setback::Unreadable(error, None)) if error.is_damage() => {
                let failure =
                    Failure::new(Reason::StorageFailed, format!("{error}: rebuilding it"));
                if let Some(mender) = node.mender.get() {
                    mender.rebuild_index(topics.clone(), error).await;
                }
                return Err(failure);
            }
            Err(Setback::Unreadable(error, entry)) => {
                let is_cured = std::mem::take(&mut may_repair) && heal(node, &error, entry).await;
                if !is_cured {
                    return Err(failures::storage(&error));
                }
                share = BUDGET.try_acquire_many(limits.bytes as u32).ok();
                limits.bytes = limits.bytes.min(allowance(&share));
            }
            Err(Setback::LargeRecord { bytes }) => {
                let waited = tokio::time::timeout(LONGEST_WAIT, BUDGET.acquire_many(bytes as u32));
                let full =
                    |_| failures::overloaded("other readers have yet to take 64 MiB of pages");
                (share, limits) = (waited.await.map_err(full)?.ok(), Limits { records: 1, bytes });
            }
        }
    }
}

type Share = Option<SemaphorePermit<'static>>;

fn allowance(share: &Share) -> usize {
    share.as_ref().map_or(0, SemaphorePermit::num_permits).max(SMALL_BYTES)
}

enum Setback {
    /// The page's one record is larger than its share of the budget.
    LargeRecord { bytes: usize },
    /// With the entry that was being read, unless it was the index that failed.
    Unreadable(Error, Option<LogIndex>),
}

async fn build(mut builder: Builder, share: Share) -> Result<Page, Setback> {
    if let Ok(true) = builder.fill(Source::Heap) {
        return builder.finish(share);
    }
    let _turn = DISK_READERS.acquire().await;
    let built = blocking(move || match builder.fill(Source::Disk) {
        // The records before a damaged one are good. The next page will begin with the error.
        Err(error) if builder.page.records.is_empty() => {
            Err(Setback::Unreadable(error, builder.reading))
        }
        _ => builder.finish(share),
    });
    built.await
}

/// Sets a repair going, and returns whether it was over soon enough to wait for.
async fn heal(node: &Node, error: &Error, entry: Option<LogIndex>) -> bool {
    let Some((mender, entry)) = node.mender.get().zip(entry).filter(|_| error.is_damage()) else {
        tracing::error!(%error, "cannot read");
        return false;
    };
    matches!(tokio::time::timeout(LONGEST_WAIT, mender.repair(entry)).await, Ok(Ok(())))
}

#[derive(Clone, Copy)]
enum Source {
    Heap,
    Disk,
}

struct Builder {
    topics: Arc<Topics>,
    topic: Topic,
    limits: Limits,
    page: RawPage,
    bytes: usize,
    /// The entry that is being read, if it is not the index.
    reading: Option<LogIndex>,
}

impl Builder {
    fn new(topics: Arc<Topics>, topic: Topic, from: Offset, limits: Limits) -> Self {
        let page = RawPage { records: Vec::new(), next_offset: from.0, end_offset: topic.end.0 };
        Self { topics, topic, limits, page, bytes: 0, reading: None }
    }

    fn finish(self, share: Share) -> Result<Page, Setback> {
        if self.bytes > allowance(&share) {
            return Err(Setback::LargeRecord { bytes: self.bytes });
        }
        let used = share.and_then(|mut share| share.split(self.bytes));
        let Page { message, next } = Page::of(self.page);
        Ok(Page { message: message.holding(used), next })
    }

    /// Returns whether the page is complete. If not, `source` lacks the next record.
    fn fill(&mut self, source: Source) -> Result<bool, Error> {
        while self.page.next_offset < self.page.end_offset {
            self.reading = None;
            let batches = self.batches(source)?;
            if batches.is_empty() {
                return Ok(false);
            }
            for batch in batches {
                let is_full = self.page.records.len() == self.limits.records;
                if is_full || batch.first >= self.topic.end {
                    return Ok(true);
                }
                self.reading = Some(batch.entry);
                let Some(entry) = self.entry(&batch, source)? else { return Ok(false) };
                self.reading = None;
                if !self.add(&batch, &entry.body)? {
                    return Ok(true);
                }
            }
        }
        Ok(true)
    }

    fn batches(&self, source: Source) -> Result<Vec<Batch>, Error> {
        let (index, offset) = (&self.topics.index, Offset(self.page.next_offset));
        let limit = BATCHES_PER_LOOKUP.min(self.limits.records);
        match source {
            Source::Heap => Ok(index.find_cached(self.topic.id, offset, limit).unwrap_or_default()),
            Source::Disk => index.find(self.topic.id, offset, limit),
        }
    }

    fn entry(&self, batch: &Batch, source: Source) -> Result<Option<Entry>, Error> {
        let (log, only) = (&self.topics.log, batch.entry..batch.entry.next());
        Ok(match source {
            Source::Heap => log.read_cached(only, 0).unwrap_or_default().pop(),
            Source::Disk => log.read(only, 0)?.pop(),
        })
    }

    /// Returns whether all the rest of the batch fitted.
    fn add(&mut self, batch: &Batch, body: &Bytes) -> Result<bool, Error> {
        let expected = (&*self.topic.name, batch.records as usize);
        let request = AppendCommand::parse(body).ok().map(|command| command.request);
        let Some(request) = request.filter(|it| (it.topic, it.record_count) == expected) else {
            let problem = format!("entry {} is not the batch that it names", batch.entry);
            return Err(Error::damaged("index".as_ref(), 0, problem));
        };
        let already_read = (self.page.next_offset - batch.first.0) as usize;
        for record in request.records().skip(already_read) {
            let (offset, timestamp_ms) = (self.page.next_offset, batch.timestamp_ms);
            let record = RawRecord { offset, timestamp_ms, record: Some(body.slice_ref(record)) };
            let length = prost::Message::encoded_len(&record);
            let bytes = self.bytes + 1 + prost::length_delimiter_len(length) + length;
            let count = self.page.records.len();
            if count == self.limits.records || (bytes > self.limits.bytes && count > 0) {
                return Ok(false);
            }
            self.page.records.push(record);
            self.page.next_offset += 1;
            self.bytes = bytes;
        }
        Ok(true)
    }
}
