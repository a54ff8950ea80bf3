//! Serves one page of a topic, within the node's memory and through any damage.
//!
//! A page near the end of the log comes from the cache, on the spot. Any other may have to wait for
//! the disk, so it is built on another thread, and only a few of those run at once.
//!
//! Pages that clients have not taken yet share one memory budget. When it is spent, pages become
//! small, so readers that have stopped slow the others down and do not stop them.

use std::sync::Arc;
use std::time::Duration;

use raftlog_core::{Error, LogIndex, Offset};
use raftlog_proto::{Failure, Reason};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::framing::Framed;
use super::reader::{self, Builder, Limits, Query, RawPage, Source};
use super::{failures, throttle};
use crate::blocking::blocking;
use crate::server::Node;
use crate::state::Topic;
use crate::store::Store;

/// A page of up to this size needs no share of the budget.
const SMALL_BYTES: usize = 32 << 10;
const MAX_WAIT: Duration = Duration::from_secs(5);

static DISK_READERS: Semaphore = Semaphore::const_new(8);
static BUDGET: Semaphore = Semaphore::const_new(64 << 20);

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

/// Reads from `from` on and no further than `topic.end` or, for a key, back from there.
pub async fn read(
    node: &Node,
    topics: &Arc<Store>,
    topic: Topic,
    from: Offset,
    query: &Query,
    limits: Limits,
) -> Result<Page, Failure> {
    if from < topic.first {
        return Err(failures::out_of_range(from, &topic));
    }
    let (mut may_repair, mut is_paced) = (true, throttle::is_in_force(node));
    let (mut share, mut limits) = take_share(limits);
    loop {
        let builder = Builder::new(topics.clone(), topic.clone(), from, query.clone(), limits);
        match build(builder, share, is_paced).await {
            Ok(page)
                if page.next > from || from >= topic.end || matches!(query, Query::Keyed(_)) =>
            {
                return Ok(page);
            }
            // The log's beginning has moved past it meanwhile.
            Ok(_) => {
                return Err(failures::out_of_range(
                    from,
                    topics.state().topic(&topic.name).unwrap_or(&topic),
                ));
            }
            Err(FetchRetry::Unreadable(error, None)) if error.is_damage() => {
                return Err(rebuild_index(node, topics, error).await);
            }
            Err(FetchRetry::Unreadable(error, entry)) => {
                let is_cured = std::mem::take(&mut may_repair) && heal(node, &error, entry).await;
                if !is_cured {
                    return Err(failures::storage(&error));
                }
                (share, limits) = take_share(limits);
            }
            // It waits with no share of the budget, and is then built again from the page cache.
            Err(FetchRetry::Cold { bytes }) => {
                throttle::make_way(node, bytes).await;
                ((share, limits), is_paced) = (take_share(limits), false);
            }
            Err(FetchRetry::LargeRecord { bytes }) => {
                let waited = tokio::time::timeout(MAX_WAIT, BUDGET.acquire_many(bytes as u32));
                let full =
                    |_| failures::overloaded("other readers have yet to take 64 MiB of pages");
                (share, limits) = (waited.await.map_err(full)?.ok(), Limits { records: 1, bytes });
            }
        }
    }
}

type Share = Option<SemaphorePermit<'static>>;

/// Returns the limits that the share leaves room for.
fn take_share(limits: Limits) -> (Share, Limits) {
    let share = BUDGET.try_acquire_many(limits.bytes as u32).ok();
    let bytes = limits.bytes.min(allowance(&share));
    (share, Limits { bytes, ..limits })
}

fn allowance(share: &Share) -> usize {
    share.as_ref().map_or(0, SemaphorePermit::num_permits).max(SMALL_BYTES)
}

enum FetchRetry {
    /// It has had so much read from the device, while appends needed that.
    Cold { bytes: u64 },
    /// The page's one record is larger than its share of the budget.
    LargeRecord { bytes: usize },
    /// With the entry that was being read, unless it was the index that failed.
    Unreadable(Error, Option<LogIndex>),
}

async fn build(mut builder: Builder, share: Share, is_paced: bool) -> Result<Page, FetchRetry> {
    if let Ok(true) = builder.fill(Source::Cache) {
        return finish(builder, share);
    }
    let _turn = DISK_READERS.acquire().await;
    let built = blocking(move || match throttle::metered(|| builder.fill(Source::Disk)) {
        // The records before a damaged one are good. The next page will begin with the error.
        (Err(error), _) if builder.records.is_empty() => {
            Err(FetchRetry::Unreadable(error, builder.reading))
        }
        (_, bytes @ 1..) if is_paced && builder.is_long_scan() => Err(FetchRetry::Cold { bytes }),
        _ => finish(builder, share),
    });
    built.await
}

/// Sets a repair going, and returns whether it was over soon enough to wait for.
async fn heal(node: &Node, error: &Error, entry: Option<LogIndex>) -> bool {
    let Some((repairer, entry)) = node.repairer.get().zip(entry).filter(|_| error.is_damage())
    else {
        tracing::error!(%error, "cannot read");
        return false;
    };
    matches!(tokio::time::timeout(MAX_WAIT, repairer.repair(entry)).await, Ok(Ok(())))
}

fn finish(builder: Builder, share: Share) -> Result<Page, FetchRetry> {
    if builder.bytes > allowance(&share) {
        return Err(FetchRetry::LargeRecord { bytes: builder.bytes });
    }
    let used = share.and_then(|mut share| share.split(builder.bytes));
    let Page { message, next } = Page::of(builder.finish());
    Ok(Page { message: message.holding(used), next })
}

/// The first record at or after a time, or else the end.
pub async fn offset_at(
    node: &Node,
    topics: &Arc<Store>,
    topic: Topic,
    time_ms: i64,
) -> Result<Offset, Failure> {
    let (_turn, searched) = (DISK_READERS.acquire().await, topics.clone());
    match blocking(move || reader::offset_at(&searched, &topic, time_ms)).await {
        Ok(offset) => Ok(offset),
        Err(error) => Err(rebuild_index(node, topics, error).await),
    }
}

async fn rebuild_index(node: &Node, topics: &Arc<Store>, error: Error) -> Failure {
    let failure = Failure::new(Reason::StorageFailed, format!("{error}: rebuilding it"));
    if let Some(repairer) = node.repairer.get() {
        repairer.rebuild_index(topics.clone(), error).await;
    }
    failure
}
