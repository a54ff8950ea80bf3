//! Reading records: one page, a partition as it grows, or the records of a key.
//!
//! Every node serves reads from its own copy of the log, so readers add no load to the leader. A
//! linearizable read first asks the leader how far the log is committed, and waits until this node
//! has applied that much. A local read skips the question, and may be behind. So only a
//! linearizable read can be sure that an offset does not exist yet.
//!
//! Records leave in *pages*. A front end supplies a [`PageFormat`], and each page is encoded in
//! that format as soon as it is built, within the node's budget of memory (`fetch.rs`). `poll.rs`
//! reads many partitions at once, `follow_many.rs` makes a stream of that, and `seek.rs` turns times and counts into offsets.

mod fetch;
mod follow_many;
mod poll;
mod poll_set;
mod seek;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use fetch::Fetched;
pub use fetch::PageFormat;
pub use follow_many::{FollowManyRequest, PartitionPage};
use futures_util::{Stream, stream};
pub use poll::{Poll, PollResult, Polled};
pub use poll_set::{PollSet, Wanted};
use raftlog_cluster::router::{Consistency, Router, Target};
use raftlog_cluster::{Node, Shutdown};
use raftlog_core::{Offset, PartitionId};
use raftlog_proto::limits;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::budgets::PagePermit;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_state::Partition;
use raftlog_store::read::page::{Limits, Page, Query, Scan};
use raftlog_store::{Subject, Watch};
pub use seek::Start;
pub(crate) use seek::resolve_retained_start;
use seek::resolve_start;

use crate::keys::check_key;
use crate::metadata::TopicPin;

/// How often a reader that follows an idle partition gets an empty page. The node then also checks
/// that it is not cut off.
const IDLE_PAGE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Reader {
    node: Arc<Node>,
    router: Router,
}

pub struct ReadRequest {
    pub partition: String,
    pub start: Start,
    /// Only records with one of these tags are read. With no tags, all are.
    pub tags: Vec<String>,
    pub limits: Limits,
    pub consistency: Consistency,
}

pub struct FindRequest {
    pub partition: String,
    pub key: Bytes,
    /// Only records below this offset are found.
    pub before: Option<Offset>,
    pub limits: Limits,
    pub consistency: Consistency,
}

impl Reader {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self { router: Router::new(node.clone()), node }
    }

    /// One page.
    pub async fn read<F: PageFormat>(
        &self,
        caller: &Caller,
        request: ReadRequest,
    ) -> Result<F::Encoded, Error> {
        let (shard, partition, mut cursor) = self.open_cursor(caller, &request).await?;
        let partition = partition.ok_or_else(|| Error::TopicNotFound(request.partition.clone()))?;
        // A node that may be behind cannot say that the offset does not exist.
        if cursor.next > partition.end && request.consistency != Consistency::Local {
            return Err(Error::out_of_range(&partition, cursor.next));
        }
        cursor.next_page::<F>(self, &shard, partition).await
    }

    /// Returns the partition's id, and its pages until its topic is deleted. The partition need not
    /// exist yet.
    pub async fn follow<F: PageFormat>(
        &self,
        caller: Caller,
        request: ReadRequest,
        pin: TopicPin,
    ) -> Result<(Option<PartitionId>, impl Stream<Item = Result<F::Encoded, Error>> + use<F>), Error>
    {
        let (shard, partition, cursor) = self.open_cursor(&caller, &request).await?;
        check_is_same_topic(
            &shard,
            &request.partition,
            request.consistency,
            pin,
            partition.as_ref(),
            cursor.next,
        )?;
        let id = partition.as_ref().map(|partition| partition.id);
        let creation = || Subject::Creation(request.partition.as_str().into());
        let watch = shard.watch([id.map_or_else(creation, Subject::Partition)]);
        let tail = TailStream {
            reader: self.clone(),
            shard: Arc::downgrade(&shard),
            request,
            pin: id.map_or(pin, TopicPin::Id),
            cursor,
            watch,
            is_new: true,
        };
        let pages = stream::try_unfold(tail, move |mut tail| async move {
            let Some(page) = tail.next_page::<F>().await? else { return Ok(None) };
            // A token may lose its rights while the stream is open.
            tail.reader.node.require(&caller, Right::Read(&tail.request.partition))?;
            Ok(Some((page, tail)))
        });
        Ok((id, pages))
    }

    /// The records of a key, newest first.
    pub async fn find<F: PageFormat>(
        &self,
        caller: &Caller,
        request: FindRequest,
    ) -> Result<F::Encoded, Error> {
        self.node.require(caller, Right::Read(&request.partition))?;
        limits::check_name("topic", &request.partition)?;
        check_key(&request.key, limits::KEY_BYTES)?;
        let target = Target::Partition(&request.partition);
        let shard = self.router.for_read(target, request.consistency).await?;
        let mut partition = shard.partition(&request.partition)?;
        loop {
            let scan = Scan {
                partition: partition.clone(),
                from: request.before.unwrap_or(partition.end).clamp(partition.first, partition.end),
                query: Query::Keyed(request.key.clone()),
                limits: request.limits,
                size_of: F::size_of,
            };
            let moves_end = shard.state().cleaning.moves_end;
            let fetched = self.fetch::<F>(&shard, scan).await?;
            // A record that has come since the scan began may have superseded all of the key's
            // others. If compaction has removed those meanwhile, the empty page is wrong, and the
            // scan is repeated.
            let scanned = std::mem::replace(&mut partition, shard.partition(&request.partition)?);
            let may_be_superseded = partition.topic.is_compacted()
                && partition.end > scanned.end
                && shard.state().cleaning.moves_end != moves_end;
            if !(fetched.is_empty && may_be_superseded) {
                return Ok(fetched.encoded);
            }
        }
    }

    /// The wait of every long poll. Returns what has changed, or `None` if the deadline comes first.
    async fn wait_for_change(
        &self,
        shard: &Arc<Shard>,
        watch: &mut Watch,
        deadline: Instant,
    ) -> Result<Option<BTreeSet<Subject>>, Error> {
        if Instant::now() >= deadline {
            return Ok(None);
        }
        tokio::select! {
            biased;
            changed = watch.changed() => Ok(Some(changed)),
            () = self.node.reaches(Shutdown::Draining) => Err(Error::Stopping),
            () = shard.ended() => Err(Error::Starting),
            () = tokio::time::sleep_until(deadline) => Ok(None),
        }
    }

    /// Checks a request, and finds where it begins. The partition is `None` if it does not exist.
    async fn open_cursor(
        &self,
        caller: &Caller,
        request: &ReadRequest,
    ) -> Result<(Arc<Shard>, Option<Partition>, Cursor), Error> {
        self.node.require(caller, Right::Read(&request.partition))?;
        limits::check_name("topic", &request.partition)?;
        let query = tag_filter(&request.tags)?;
        let target = Target::Partition(&request.partition);
        let shard = self.router.for_read(target, request.consistency).await?;
        let partition = shard.state().partition(&request.partition).cloned();
        let next = match (&partition, request.start) {
            (Some(partition), start) => resolve_start(&shard, partition, start).await?,
            (None, Start::Offset(offset)) => offset,
            (None, _) => Offset(0),
        };
        let cursor = Cursor {
            next,
            clamp_to_start: request.start.offset().is_none(),
            query,
            limits: request.limits,
        };
        Ok((shard, partition, cursor))
    }
}

fn tag_filter(tags: &[String]) -> Result<Query, Error> {
    for tag in tags {
        limits::check_size("tags", tag.len(), limits::TAG_BYTES, "bytes")?;
    }
    Ok(Query::Tagged(Arc::new(tags.iter().cloned().collect())))
}

/// Fails if a reader that is to follow `partition` from `start` means an earlier topic of that
/// name.
fn check_is_same_topic(
    shard: &Arc<Shard>,
    name: &str,
    consistency: Consistency,
    pin: TopicPin,
    partition: Option<&Partition>,
    start: Offset,
) -> Result<(), Error> {
    let is_up_to_date = consistency == Consistency::Linearizable;
    let deleted = || Error::TopicDeleted(name.to_owned());
    match (pin, partition) {
        (TopicPin::Id(pinned), Some(partition)) if partition.id == pinned => Ok(()),
        (TopicPin::Id(pinned), _) => {
            // A node that is behind may not know of the pinned partition yet.
            let is_known = is_up_to_date || shard.state().topics.has_given_out(pinned);
            Err(if is_known { deleted() } else { Error::CatchingUp })
        }
        // Without an id there is only the offset to go by, and a node that is behind cannot judge
        // that.
        _ if !is_up_to_date => Ok(()),
        (_, Some(partition)) if partition.is_remade && start > partition.end => {
            Err(Error::out_of_range(partition, start))
        }
        (_, None) if start > Offset(0) && shard.state().topics.was_deleted(name) => Err(deleted()),
        _ => Ok(()),
    }
}

/// Where a reader is, and what it wants.
struct Cursor {
    next: Offset,
    /// The client gave no explicit offset and has no page yet. If retention passes the start, move
    /// to the first retained offset instead of failing.
    clamp_to_start: bool,
    query: Query,
    limits: Limits,
}

impl Cursor {
    fn start_in(&self, partition: &Partition) -> Offset {
        if self.clamp_to_start { self.next.max(partition.first) } else { self.next }
    }

    async fn next_page<F: PageFormat>(
        &mut self,
        reader: &Reader,
        shard: &Arc<Shard>,
        mut partition: Partition,
    ) -> Result<F::Encoded, Error> {
        loop {
            let from = self.start_in(&partition);
            let scan = Scan {
                partition: partition.clone(),
                from,
                query: self.query.clone(),
                limits: self.limits,
                size_of: F::size_of,
            };
            match reader.fetch::<F>(shard, scan).await {
                Ok(Fetched { encoded, next, .. }) => {
                    self.next = next;
                    self.clamp_to_start = false;
                    return Ok(encoded);
                }
                Err(error) => {
                    partition = shard.refresh(&partition)?;
                    let start_has_moved = self.start_in(&partition) != from;
                    if !start_has_moved {
                        return Err(error);
                    }
                }
            }
        }
    }
}

/// A reader that follows a partition as it grows.
struct TailStream {
    reader: Reader,
    /// Weak, because a client may leave a page untaken for ever.
    shard: Weak<Shard>,
    request: ReadRequest,
    pin: TopicPin,
    cursor: Cursor,
    watch: Watch,
    /// The first page is sent at once, even if it is empty.
    is_new: bool,
}

impl TailStream {
    /// `None` ends the stream: the topic that a [`TopicPin::Present`] waited for has been created.
    async fn next_page<F: PageFormat>(&mut self) -> Result<Option<F::Encoded>, Error> {
        let shard = self.shard.upgrade().ok_or(Error::Starting)?;
        let mut is_page_due = std::mem::take(&mut self.is_new);
        let idle_at = Instant::now() + IDLE_PAGE_INTERVAL;
        loop {
            if shard.has_ended() {
                return Err(Error::Starting);
            }
            let partition = shard.state().partition(&self.request.partition).cloned();
            match (self.pin, partition.as_ref().map(|partition| partition.id)) {
                (TopicPin::Id(pinned), id) if id != Some(pinned) => {
                    return Err(Error::TopicDeleted(self.request.partition.clone()));
                }
                (TopicPin::Present, Some(_)) => return Ok(None),
                (TopicPin::Any, Some(id)) => {
                    self.pin = TopicPin::Id(id);
                    self.watch = shard.watch([Subject::Partition(id)]);
                    continue;
                }
                _ => {}
            }
            let next = match &partition {
                Some(partition) => self.cursor.start_in(partition),
                None => self.cursor.next,
            };
            let end = partition.as_ref().map_or(Offset(0), |partition| partition.end);
            if let Some(partition) = partition.filter(|_| next < end) {
                return self.cursor.next_page::<F>(&self.reader, &shard, partition).await.map(Some);
            }
            if is_page_due {
                self.reader.node.budgets().work.pace().await;
                let page = Page { next, end, ..Page::default() };
                return Ok(Some(F::encode(page, PagePermit::default())));
            }

            if self.reader.wait_for_change(&shard, &mut self.watch, idle_at).await?.is_none() {
                let target = Target::Partition(&self.request.partition);
                self.reader.router.for_read(target, self.request.consistency).await?;
                is_page_due = true;
            }
        }
    }
}
