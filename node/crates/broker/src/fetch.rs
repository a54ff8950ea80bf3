//! Builds one page of a topic, within the node's memory and through any damage.
//!
//! A small page near the end of the log comes from the cache, on the spot. Any other is built and
//! encoded on another thread, when its turn comes.
//!
//! Pages that clients have not taken yet share one memory budget. When it is spent, pages become
//! small, and the connections that have stopped taking theirs are closed. So readers that stall
//! slow the others down for a few seconds, and do not stop them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use raftlog_core::Offset;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_store::Store;
use raftlog_store::read::locate::Unreadable;
use raftlog_store::read::page::{Filled, Limits, Page, PageBuilder, Query, Scan, StoredRecord};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::Broker;
use crate::turns::Resource;

const BUDGET_BYTES: usize = 64 << 20;
/// A page of up to this size needs no share of the budget.
const SMALL_PAGE_BYTES: usize = 8 << 10;
const RECLAIM_INTERVAL: Duration = Duration::from_millis(500);
/// A page of many small batches could otherwise take a slow disk longer than any client waits.
pub(crate) const MAX_PAGE_TIME: Duration = Duration::from_secs(1);
const LARGE_RECORD_TIMEOUT: Duration = Duration::from_secs(5);

/// How a front end puts pages on its wire.
pub trait PageFormat: 'static {
    type Encoded: Send + 'static;

    /// What a page takes beyond its records, if its reader counts that.
    const PAGE_OVERHEAD_BYTES: usize = 0;

    /// What the record adds to an encoded page.
    fn size_of(record: &StoredRecord) -> usize;

    /// The result must keep `permit` until its last byte has gone to the socket.
    fn encode(page: Page, permit: PagePermit) -> Self::Encoded;
}

/// A page's share of the budget. Dropping it gives the share back.
#[derive(Default)]
pub struct PagePermit(Option<OwnedSemaphorePermit>);

impl PagePermit {
    fn allowed_bytes(&self) -> usize {
        self.0.as_ref().map_or(0, OwnedSemaphorePermit::num_permits).max(SMALL_PAGE_BYTES)
    }

    /// Gives back what a page of this size does not need.
    pub(crate) fn shrink_to(self, bytes: usize) -> Self {
        Self(self.0.and_then(|mut permit| permit.split(bytes)))
    }
}

pub(crate) struct ReaderBudget {
    bytes: Arc<Semaphore>,
    /// A reader has got less than it asked for, since this was last looked at.
    was_short: AtomicBool,
}

impl Default for ReaderBudget {
    fn default() -> Self {
        Self { bytes: Arc::new(Semaphore::new(BUDGET_BYTES)), was_short: AtomicBool::new(false) }
    }
}

impl ReaderBudget {
    /// Never waits. If the budget is spent, it lowers the limits to those of a small page.
    fn take(&self, limits: &mut Limits) -> PagePermit {
        let permit =
            PagePermit(self.bytes.clone().try_acquire_many_owned(limits.bytes as u32).ok());
        if limits.bytes > permit.allowed_bytes() {
            limits.bytes = permit.allowed_bytes();
            self.was_short.store(true, Ordering::Relaxed);
        }
        permit
    }

    /// The same for records that are no page. Returns how many bytes they may have.
    pub(crate) fn take_bytes(&self, bytes: usize) -> (PagePermit, usize) {
        let mut limits = Limits { records: 0, bytes };
        (self.take(&mut limits), limits.bytes)
    }

    async fn wait_for(&self, bytes: usize) -> Result<PagePermit, Error> {
        let mut permit = std::pin::pin!(self.bytes.clone().acquire_many_owned(bytes as u32));
        let began = Instant::now();
        while began.elapsed() < LARGE_RECORD_TIMEOUT {
            match tokio::time::timeout(RECLAIM_INTERVAL / 2, &mut permit).await {
                Ok(permit) => return Ok(PagePermit(permit.ok())),
                Err(_) => self.was_short.store(true, Ordering::Relaxed),
            }
        }
        Err(Error::Overloaded("other readers have yet to take 64 MiB of pages".into()))
    }
}

pub(crate) struct Fetched<F: PageFormat> {
    pub encoded: F::Encoded,
    pub next: Offset,
    pub is_empty: bool,
}

/// What to do if the first record is larger than the page's share of the budget.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LargeRecord {
    Wait,
    /// For a reader that holds other pages. If several of those waited, they would wait for each other.
    Refuse,
}

/// Why a page has to be built again.
enum FetchRetry {
    /// The scan read `bytes` from the disk while appends were flushing. Throttle, then retry.
    Throttle { bytes: u64 },
    /// The page's one record is larger than its share of the budget. Wait for a larger share.
    LargeRecord { bytes: usize },
    /// Have the damage repaired.
    Unreadable(Unreadable),
}

impl Broker {
    /// Reads from `scan.from` on or, for a key, back from there.
    pub(crate) async fn fetch<F: PageFormat>(
        &self,
        shard: &Shard,
        scan: Scan,
    ) -> Result<Fetched<F>, Error> {
        self.fetch_page(shard, scan, LargeRecord::Wait).await
    }

    pub(crate) async fn fetch_page<F: PageFormat>(
        &self,
        shard: &Shard,
        mut scan: Scan,
        large_record: LargeRecord,
    ) -> Result<Fetched<F>, Error> {
        if scan.from < scan.partition.first {
            return Err(Error::out_of_range(&scan.partition, scan.from));
        }
        // Each happens at most once for a page.
        let mut may_throttle = true;
        let mut may_repair = true;
        let mut reserved = None;
        loop {
            match self.build(shard, &scan, reserved.take(), may_throttle).await {
                Ok(fetched) => return check_progress(shard, &scan, fetched),
                Err(FetchRetry::Throttle { bytes }) => {
                    // It waits with no share of the budget, and then reads from the page cache.
                    self.wait_for_throttle(shard, bytes).await;
                    may_throttle = false;
                }
                Err(FetchRetry::LargeRecord { .. }) if large_record == LargeRecord::Refuse => {
                    return Err(Error::Overloaded(
                        "the page has no room for its first record".into(),
                    ));
                }
                Err(FetchRetry::LargeRecord { bytes }) => {
                    scan.limits = Limits { records: 1, bytes };
                    reserved = Some(self.readers.wait_for(bytes).await?);
                }
                Err(FetchRetry::Unreadable(unreadable)) if may_repair => {
                    shard.repair(unreadable).await?;
                    may_repair = false;
                }
                Err(FetchRetry::Unreadable(unreadable)) => return Err(unreadable.into()),
            }
        }
    }

    /// A reader takes its share of the budget only when its turn has come, unless one is `reserved`.
    async fn build<F: PageFormat>(
        &self,
        shard: &Shard,
        scan: &Scan,
        reserved: Option<PagePermit>,
        may_throttle: bool,
    ) -> Result<Fetched<F>, FetchRetry> {
        let begin = |reserved: Option<PagePermit>| {
            let mut scan = scan.clone();
            let permit = reserved.unwrap_or_else(|| self.readers.take(&mut scan.limits));
            (shard.begin_page(scan), permit)
        };
        self.turns.quick().await;
        let is_reserved = reserved.is_some();
        let (mut builder, permit) = begin(reserved);
        let resource = match builder.fill_from_cache() {
            Filled::Complete => return encode(builder, permit),
            Filled::TooLong => Resource::Core,
            Filled::NotCached => Resource::Disk,
        };
        drop(builder);
        let reserved = is_reserved.then_some(permit);
        let turn = self.turns.long(resource).await;

        let (mut builder, permit) = begin(reserved);
        builder.end_at(Instant::now() + MAX_PAGE_TIME);
        let is_throttled = may_throttle && self.is_throttle_in_force(shard);
        let abandoned = CancellationToken::new();
        let _cancelled_if_the_caller_goes = abandoned.clone().drop_guard();
        let env = self.env.clone();
        let built = self.env.blocking(move || {
            let _until_the_work_ends = turn;
            let read_before = env.device_bytes_read();
            builder.fill_from_disk(abandoned).map_err(FetchRetry::Unreadable)?;
            let bytes = env.device_bytes_read() - read_before;
            if is_throttled && bytes > 0 && builder.is_long_scan() {
                return Err(FetchRetry::Throttle { bytes });
            }
            encode(builder, permit)
        });
        built.await
    }

    /// Runs a search of the index or the log, when its turn comes.
    pub(crate) async fn search<T: Send + 'static>(
        &self,
        shard: &Shard,
        work: impl Fn(&Arc<Store>) -> Result<T, Unreadable> + Send + Sync + 'static,
    ) -> Result<T, Error> {
        let _turn = self.turns.long(Resource::Disk).await;
        shard.read_store(work).await
    }

    /// A reader that has stalled keeps its connection for as long as no other needs its pages' memory.
    pub(crate) async fn reclaim_stalled_pages(self: Arc<Self>) {
        loop {
            tokio::time::sleep(RECLAIM_INTERVAL).await;
            if self.readers.was_short.swap(false, Ordering::Relaxed) {
                self.memory.close_stalled();
            }
        }
    }
}

fn encode<F: PageFormat>(
    builder: PageBuilder,
    permit: PagePermit,
) -> Result<Fetched<F>, FetchRetry> {
    let bytes = builder.bytes();
    if bytes > permit.allowed_bytes() {
        return Err(FetchRetry::LargeRecord { bytes });
    }
    let page = builder.finish();
    Ok(Fetched {
        next: page.next,
        is_empty: page.records.is_empty(),
        encoded: F::encode(page, permit.shrink_to(bytes)),
    })
}

/// A forward scan that finds nothing where records were has been overtaken by retention.
fn check_progress<F: PageFormat>(
    shard: &Shard,
    scan: &Scan,
    fetched: Fetched<F>,
) -> Result<Fetched<F>, Error> {
    let has_records_ahead =
        matches!(scan.query, Query::Tagged(_)) && scan.from < scan.partition.end;
    if has_records_ahead && fetched.next <= scan.from {
        return Err(Error::out_of_range(&shard.refresh(&scan.partition)?, scan.from));
    }
    Ok(fetched)
}
