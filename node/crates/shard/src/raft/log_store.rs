//! The commit log as openraft's log store.
//!
//! openraft awaits these calls in its core loop, where a delay costs an election. So `append` only
//! queues, reads near the end come from the cache, and all that touches the disk runs elsewhere.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds, RangeInclusive};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::{Stream, TryStreamExt, stream};
use openraft::storage::{IOFlushed, LogState, RaftLogStorage};
use openraft::{EntryPayload, RaftLogReader};
use parking_lot::Mutex;
use raftlog_core as core;
use raftlog_core::{CommitLog, Flush, LogIndex, Observer, WriteReport};
use raftlog_runtime::env::Instant;
use raftlog_state::entry::kind::is_boundary;
use raftlog_state::size::Size;
use raftlog_store::Storage;

use crate::raft::convert::{self, id_from_core, id_to_core};
use crate::raft::tracker::{Abort, ProposalTracker};
use crate::raft::types::{Entry, LogId, Types, Vote};
use crate::repair::Repairer;

/// openraft limits a replication message by its count of entries alone.
const CHUNK_BYTES: Size = Size::new("replication chunk", 1 << 20, 500);
const QUEUE_FULL_BACKOFF: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub(super) struct LogStore {
    storage: Arc<Storage>,
    repairer: Arc<Repairer>,
    /// Appends that must be flushed before openraft hears of them, and are not yet.
    unflushed_urgent: Arc<AtomicUsize>,
    /// How long the last storing of the vote took.
    pub vote_store_time: Arc<Mutex<Duration>>,
}

impl LogStore {
    pub fn new(storage: Arc<Storage>, repairer: Arc<Repairer>) -> Self {
        Self {
            storage,
            repairer,
            unflushed_urgent: Arc::default(),
            vote_store_time: Arc::default(),
        }
    }

    async fn read(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Entry>> {
        let range = LogIndex(range.start)..LogIndex(range.end);
        let entries = match self.storage.log.read_cached(range.clone(), max_bytes) {
            Some(entries) => entries,
            None => self.repairer.read(range, max_bytes).await.map_err(io::Error::other)?,
        };
        let entry =
            |core::Entry { id, body }| convert::entry_from_body(id_from_core(id), body, Flush::Now);
        entries.into_iter().map(entry).collect()
    }

    async fn id_of(&self, index: u64) -> io::Result<LogId> {
        if let Ok(Some(id)) = self.on_disk(move |log| log.id_of(LogIndex(index))).await {
            return Ok(id_from_core(id));
        }
        // Reading the entry has it repaired, or fails with the reason.
        let entry = self.read(index..index + 1, usize::MAX).await?.pop();
        let gone = || io::Error::other(format!("entry {index} is gone"));
        Ok(entry.ok_or_else(gone)?.log_id)
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&CommitLog) -> core::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.storage.blocking(move |storage| work(&storage.log)).await.map_err(io::Error::other)
    }
}

fn half_open(range: impl RangeBounds<u64>) -> Range<u64> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => u64::MAX,
    };
    start..end
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.read(half_open(range), usize::MAX).await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end, CHUNK_BYTES.get()).await
    }

    /// Apply asks for its whole range at once, and after a long absence that is most of the log.
    async fn entries_stream<R>(&mut self, range: R) -> impl Stream<Item = io::Result<Entry>> + Send
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let store = &*self;
        let chunks = stream::try_unfold(half_open(range), move |range| async move {
            let chunk = store.read(range.clone(), CHUNK_BYTES.get()).await?;
            let rest = chunk.last().map(|last| last.log_id.index + 1..range.end);
            io::Result::Ok(rest.map(|rest| (stream::iter(chunk.into_iter().map(Ok)), rest)))
        });
        chunks.try_flatten()
    }

    /// The last entry of each leader. openraft's own search reads whole entries, so damage to any
    /// old record that it happened to land on would keep the node from starting.
    async fn get_key_log_ids(&mut self, range: RangeInclusive<LogId>) -> io::Result<Vec<LogId>> {
        let (mut known, last) = range.into_inner();
        let mut keys = Vec::new();
        while known.leader_id != last.leader_id {
            let mut later = last;
            while known.index + 1 < later.index {
                let middle = self.id_of(known.index.midpoint(later.index)).await?;
                if middle.leader_id == known.leader_id {
                    known = middle;
                } else {
                    later = middle;
                }
            }
            keys.push(std::mem::replace(&mut known, later));
        }
        keys.push(last);
        Ok(keys)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.storage.log.vote().map(convert::vote_from_core))
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let last_purged_log_id = self.storage.log.purged().map(id_from_core);
        Ok(LogState { last_purged_log_id, last_log_id: self.storage.log.last().map(id_from_core) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    /// openraft takes a saved vote to mean that every earlier append is flushed too, and
    /// acknowledges them. The commit log makes that so.
    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let vote = convert::vote_to_core(*vote);
        // Not timed, since a backlog of entries says little of how long the others' votes will take.
        self.storage.flush_or_reopen().await.map_err(io::Error::other)?;
        let began = Instant::now();
        self.on_disk(move |log| log.save_vote(vote)).await?;
        *self.vote_store_time.lock() = began.elapsed();
        Ok(())
    }

    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        if let Some(id) = committed {
            self.storage.log.set_committed(LogIndex(id.index));
        }
        Ok(())
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        let Some(LogIndex(index)) = self.storage.log.committed() else { return Ok(None) };
        Ok(self.read(index..index + 1, usize::MAX).await?.first().map(|entry| entry.log_id))
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let mut trackers = Vec::new();
        // The last entry's mode counts for the whole append.
        let mut flush = Flush::Now;
        let mut is_urgent = false;
        let entries = entries.into_iter().map(|mut entry| {
            flush = Flush::Now;
            if let EntryPayload::Normal(proposal) = &mut entry.payload {
                trackers.extend_from_slice(proposal.trackers.take().as_deref().unwrap_or_default());
                flush = proposal.flush;
                if is_boundary(&proposal.body) {
                    self.storage.log.begin_segment_at(LogIndex(entry.log_id.index));
                }
            }
            is_urgent |= flush == Flush::Now;
            core::Entry { id: id_to_core(entry.log_id), body: convert::body_of(entry) }
        });
        let entries = entries.collect();
        // Admission and the replication window keep the queue far shorter. This is the last bound.
        while self.storage.log.progress().queued_bytes >= CommitLog::QUEUE_BYTES {
            self.storage.log.check().map_err(io::Error::other)?;
            tokio::time::sleep(QUEUE_FULL_BACKOFF).await;
        }
        // To openraft, news of one append covers all before it. So a lazy append that follows an
        // urgent one cannot be reported early, and is flushed with the urgent one.
        let unflushed = &self.unflushed_urgent;
        let follows_urgent = unflushed.fetch_add(is_urgent.into(), Ordering::AcqRel) > 0;
        if follows_urgent || is_urgent {
            flush = Flush::Now;
        }
        let observer = Box::new(Appended {
            callback: Some(callback),
            trackers,
            is_lazy: flush != Flush::Now,
            urgent: is_urgent.then(|| unflushed.clone()),
        });
        self.storage.log.append(entries, flush, observer).map_err(io::Error::other)
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let from = last.map_or(LogIndex(0), |last| LogIndex(last.index).next());
        tracing::debug!(%from, "truncating entries that the leader has replaced");
        self.on_disk(move |log| log.truncate(from)).await
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        tracing::debug!(last = last.index, "purging the log");
        self.on_disk(move |log| log.purge(id_to_core(last))).await
    }
}

/// Passes the commit log's news of one append on to openraft and to the waiting clients.
struct Appended {
    /// `None` once openraft has been told.
    callback: Option<IOFlushed<Types>>,
    trackers: Vec<Arc<ProposalTracker>>,
    /// In the async flush mode, the append counts as flushed once it is written.
    is_lazy: bool,
    /// The log store's count of urgent appends, if this append is urgent.
    urgent: Option<Arc<AtomicUsize>>,
}

impl Appended {
    fn complete(&mut self, result: Result<Instant, &core::Error>) {
        for tracker in std::mem::take(&mut self.trackers) {
            match result {
                Ok(at) => tracker.flushed(at),
                Err(error) => tracker.abort(Abort::StorageFailed(error.clone())),
            }
        }
        if let Some(callback) = self.callback.take() {
            let result = result.map(drop).map_err(|error| io::Error::other(error.clone()));
            callback.io_completed(result);
        }
    }
}

impl Observer for Appended {
    fn write_began(&mut self, at: std::time::Instant) {
        for tracker in &self.trackers {
            tracker.write_began(at.into());
        }
    }

    fn written(&mut self, report: &WriteReport) {
        for tracker in &self.trackers {
            tracker.written(report);
        }
        if self.is_lazy {
            self.complete(Ok(report.at.into()));
        }
    }

    fn flushed(mut self: Box<Self>, result: Result<std::time::Instant, &core::Error>) {
        self.complete(result.map(Instant::from_std));
        if let Some(unflushed) = &self.urgent {
            unflushed.fetch_sub(1, Ordering::AcqRel);
        }
    }
}
