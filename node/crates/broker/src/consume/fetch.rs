//! Builds one page of a partition, within the node's memory and through any damage.
//!
//! Most readers are at the end of the log, so a small page comes from the cache, on the spot. Any
//! other page is built and encoded on another thread, when its turn comes. A reader takes its share
//! of the memory budget only then, so that readers who wait hold none.
//!
//! A reader of old records competes with appends for the disk. While the log is being flushed, the
//! node's [`Throttle`](raftlog_runtime::budgets::Throttle) slows such readers down.

use std::sync::Arc;
use std::time::Duration;

use raftlog_core::Offset;
use raftlog_runtime::budgets::{PagePermit, RateSample, Resource};
use raftlog_runtime::config::ColdReadRate;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_store::read::page::{Filled, Limits, Page, PageBuilder, Query, Scan, StoredRecord};
use raftlog_store::unreadable::Unreadable;
use tokio_util::sync::CancellationToken;

use crate::consume::Reader;

/// How long a page may take to build. A page of many small batches could otherwise take a slow disk
/// longer than any client waits.
pub(super) const MAX_PAGE_TIME: Duration = Duration::from_secs(1);
/// The log counts as busy for this long after each flush. That must outlast a short gap in the
/// appends. Otherwise the gap frees the readers, which take the cores and the disk, and cause the
/// next gap.
const BUSY_AFTER_FLUSH: Duration = Duration::from_millis(200);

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

pub(super) struct Fetched<F: PageFormat> {
    pub(super) encoded: F::Encoded,
    pub(super) next: Offset,
    pub(super) is_empty: bool,
}

/// What to do if the first record or batch is larger than the page may be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LargeRecord {
    /// The page has it anyway, once the budget has room.
    Wait,
    /// For a reader that holds other pages. If several such readers waited, they would wait for
    /// each other.
    Refuse,
}

/// How a page is to be built this time.
#[derive(Clone, Copy)]
struct Attempt {
    may_throttle: bool,
    waits_for_bucket: bool,
    large_record: LargeRecord,
}

/// Why a page has to be built again.
enum FetchRetry {
    /// The scan read `bytes` from the disk while appends were flushing. Throttle, then retry.
    Throttle { bytes: u64 },
    /// The page's one record is larger than its share of the budget. Wait for a larger share.
    LargeRecord { bytes: usize },
    /// The scan has met damage. Have it repaired, then retry.
    Unreadable(Unreadable),
}

impl Reader {
    /// Reads from `scan.from` on or, for a key, back from there.
    pub(super) async fn fetch<F: PageFormat>(
        &self,
        shard: &Arc<Shard>,
        scan: Scan,
    ) -> Result<Fetched<F>, Error> {
        self.fetch_page(shard, scan, LargeRecord::Wait).await
    }

    /// Like [`Self::fetch`], with a choice of what to do about a large record.
    pub(super) async fn fetch_page<F: PageFormat>(
        &self,
        shard: &Arc<Shard>,
        mut scan: Scan,
        large_record: LargeRecord,
    ) -> Result<Fetched<F>, Error> {
        if scan.from < scan.partition.first {
            return Err(Error::out_of_range(&scan.partition, scan.from));
        }
        // A page is throttled at most once, and has the log repaired at most once.
        let mut may_throttle = true;
        let mut may_repair = true;
        let mut waits_for_bucket = false;
        let mut reserved = None;
        loop {
            let attempt = Attempt { may_throttle, waits_for_bucket, large_record };
            match self.build(shard, &scan, reserved.take(), attempt).await {
                Ok(fetched) => return check_progress(shard, &scan, fetched),
                Err(FetchRetry::Throttle { bytes }) => {
                    // The reader waits with no share of the budget, and then reads from the page
                    // cache.
                    self.wait_for_throttle(shard, bytes).await;
                    may_throttle = false;
                }
                Err(FetchRetry::LargeRecord { .. }) if large_record == LargeRecord::Refuse => {
                    let problem = "the page has no room for its first record";
                    return Err(Error::Overloaded(problem.into()));
                }
                Err(FetchRetry::LargeRecord { bytes }) => {
                    scan.limits = Limits { records: 1, bytes };
                    reserved = Some(self.node.budgets().pages.wait_for(bytes).await?);
                }
                Err(FetchRetry::Unreadable(Unreadable::InBucket)) => waits_for_bucket = true,
                Err(FetchRetry::Unreadable(unreadable)) if may_repair => {
                    may_repair = unreadable.is_in_the_archive();
                    shard.repair(unreadable).await?;
                }
                Err(FetchRetry::Unreadable(unreadable)) => return Err(unreadable.into()),
            }
        }
    }

    /// Tries the cache, and then builds the page on another thread. A `reserved` share of the
    /// budget is kept for both. Any other share is given back while the reader waits for its turn.
    async fn build<F: PageFormat>(
        &self,
        shard: &Arc<Shard>,
        scan: &Scan,
        reserved: Option<PagePermit>,
        Attempt { may_throttle, waits_for_bucket, large_record }: Attempt,
    ) -> Result<Fetched<F>, FetchRetry> {
        let max_bytes =
            if large_record == LargeRecord::Refuse { scan.limits.bytes } else { usize::MAX };
        let begin = |reserved: Option<PagePermit>| {
            let mut scan = scan.clone();
            let permit = reserved.unwrap_or_else(|| {
                let (permit, allowed_bytes) = self.node.budgets().pages.take(scan.limits.bytes);
                scan.limits.bytes = allowed_bytes;
                permit
            });
            (shard.begin_page(scan, waits_for_bucket), permit)
        };
        self.node.budgets().work.pace().await;
        let is_reserved = reserved.is_some();
        let (mut builder, permit) = begin(reserved);
        let resource = match builder.fill_from_cache() {
            Filled::Complete => return encode(builder, permit, max_bytes),
            _ if waits_for_bucket => Resource::Bucket,
            Filled::TooLong => Resource::Core,
            Filled::NotCached => Resource::Disk,
        };
        drop(builder);
        let reserved = is_reserved.then_some(permit);
        let turn = self.node.budgets().work.acquire_slot(resource).await;

        let (mut builder, permit) = begin(reserved);
        builder.end_at(Instant::now() + MAX_PAGE_TIME);
        let is_throttled = may_throttle && self.sample_rate(shard).is_some();
        let abandoned = CancellationToken::new();
        let _cancelled_if_the_caller_goes = abandoned.clone().drop_guard();
        let env = self.node.client_env().clone();
        let built = self.node.client_env().blocking(move || {
            let _until_the_work_ends = turn;
            let read_before = env.device_bytes_read();
            builder.fill_from_disk(abandoned).map_err(FetchRetry::Unreadable)?;
            let bytes = env.device_bytes_read() - read_before;
            if is_throttled && bytes > 0 && builder.is_long_scan() {
                return Err(FetchRetry::Throttle { bytes });
            }
            encode(builder, permit, max_bytes)
        });
        built.await
    }
}

/// Throttling.
impl Reader {
    /// The rate to which readers of the disk are held. `None` if they are not throttled now.
    fn sample_rate(&self, shard: &Shard) -> Option<RateSample> {
        let setting = self.node.dynamic().cold_read_rate?;
        let disk = self.node.disk_health();
        let bytes_per_second = match setting {
            ColdReadRate::Auto => disk.spare_rate(),
            ColdReadRate::BytesPerSecond(rate) => rate,
        };
        // A slow disk finishes few flushes, and needs the readers out of its way the most.
        let is_busy = disk.has_flushed_within(BUSY_AFTER_FLUSH)
            || shard.log_progress().syncing_since.is_some();
        is_busy.then(|| RateSample {
            at: Instant::now(),
            bytes_per_second,
            flushed_bytes: disk.flushed_bytes(),
        })
    }

    /// Waits for the turn of a reader that has just read `bytes` from the device.
    async fn wait_for_throttle(&self, shard: &Shard, bytes: u64) {
        let on_pause = |pause: Duration| {
            if self.node.dynamic().cold_read_rate == Some(ColdReadRate::Auto) {
                self.node.disk_health().note_waiting_reader();
            }
            self.node.metrics().counters.read_pauses.inc_by(pause.as_secs_f64());
        };
        self.node.budgets().cold_reads.wait(bytes, || self.sample_rate(shard), on_pause).await;
    }
}

fn encode<F: PageFormat>(
    builder: PageBuilder,
    permit: PagePermit,
    max_bytes: usize,
) -> Result<Fetched<F>, FetchRetry> {
    let bytes = builder.bytes();
    if bytes > permit.allowed_bytes().min(max_bytes) {
        return Err(FetchRetry::LargeRecord { bytes });
    }
    let page = builder.finish();
    Ok(Fetched {
        next: page.next,
        is_empty: page.is_empty(),
        encoded: F::encode(page, permit.shrink_to(bytes)),
    })
}

/// A forward scan that finds nothing where records were has been overtaken by retention.
fn check_progress<F: PageFormat>(
    shard: &Arc<Shard>,
    scan: &Scan,
    fetched: Fetched<F>,
) -> Result<Fetched<F>, Error> {
    let has_records_ahead =
        !matches!(scan.query, Query::Keyed(_)) && scan.from < scan.partition.end;
    if has_records_ahead && fetched.next <= scan.from {
        return Err(Error::out_of_range(&shard.refresh(&scan.partition)?, scan.from));
    }
    Ok(fetched)
}
