//! Reading records: one page, a partition as it grows, or the records of a key.
//!
//! Every node serves these from its own copy. `fetch.rs` builds each page, in the format of the front end
//! that asks. `poll.rs` reads many partitions at once, and `seek.rs` turns times and counts into offsets.

mod fetch;
mod poll;
mod seek;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use fetch::Fetched;
pub use fetch::PageFormat;
use futures_util::{Stream, stream};
pub use poll::{FetchPartition, Poll, Polled};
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
pub(crate) use seek::resolve_start;

use crate::keys::check_key;
use crate::metadata::TopicPin;

/// How often an idle follower of a topic gets an empty page, and the node checks that it is not cut off.
const IDLE_PAGE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Reader {
    node: Arc<Node>,
    router: Router,
}

pub struct ReadRequest {
    pub partition: String,
    pub start: Start,
    /// Only records with one of these. With none, all.
    pub tags: Vec<String>,
    pub limits: Limits,
    pub consistency: Consistency,
}

pub struct FindRequest {
    pub partition: String,
    pub key: Bytes,
    pub before: Option<Offset>,
    pub limits: Limits,
    pub consistency: Consistency,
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
    fn start_in(&self, topic: &Partition) -> Offset {
        if self.clamp_to_start { self.next.max(topic.first) } else { self.next }
    }

    async fn next_page<F: PageFormat>(
        &mut self,
        reader: &Reader,
        shard: &Shard,
        mut topic: Partition,
    ) -> Result<F::Encoded, Error> {
        loop {
            let from = self.start_in(&topic);
            let scan = Scan {
                partition: topic.clone(),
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
                    topic = shard.refresh(&topic)?;
                    let start_has_moved = self.start_in(&topic) != from;
                    if !start_has_moved {
                        return Err(error);
                    }
                }
            }
        }
    }
}

impl Reader {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self { router: Router::new(node.clone()), node }
    }

    pub async fn read<F: PageFormat>(
        &self,
        caller: &Caller,
        request: ReadRequest,
    ) -> Result<F::Encoded, Error> {
        let (shard, topic, mut cursor) = self.open_cursor(caller, &request).await?;
        let topic = topic.ok_or_else(|| Error::TopicNotFound(request.partition.clone()))?;
        // A node that may be behind cannot say that the offset does not exist.
        if cursor.next > topic.end && request.consistency != Consistency::Local {
            return Err(Error::out_of_range(&topic, cursor.next));
        }
        cursor.next_page::<F>(self, &shard, topic).await
    }

    /// Pages until the topic is deleted, and the topic's id. The topic need not exist yet.
    pub async fn follow<F: PageFormat>(
        &self,
        caller: Caller,
        request: ReadRequest,
        pin: TopicPin,
    ) -> Result<(Option<PartitionId>, impl Stream<Item = Result<F::Encoded, Error>> + use<F>), Error>
    {
        let (shard, topic, cursor) = self.open_cursor(&caller, &request).await?;
        let id = topic.as_ref().map(|topic| topic.id);
        let is_current = request.consistency == Consistency::Linearizable;
        match (pin, &topic) {
            (TopicPin::Id(wanted), _) if id != Some(wanted) => {
                // A node that is behind may not know of it yet.
                let is_known = is_current || shard.state().topics.has_given_out(wanted);
                return Err(if is_known {
                    Error::TopicDeleted(request.partition)
                } else {
                    Error::CatchingUp
                });
            }
            (TopicPin::Id(_), _) => {}
            // Such an offset is most likely one of the topic that was deleted.
            (_, Some(topic)) if is_current && topic.is_remade && cursor.next > topic.end => {
                return Err(Error::out_of_range(&topic, cursor.next));
            }
            (_, None)
                if is_current
                    && cursor.next.0 > 0
                    && shard.state().topics.was_deleted(&request.partition) =>
            {
                return Err(Error::TopicDeleted(request.partition));
            }
            _ => {}
        }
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
        let shard = self
            .router
            .for_read(Target::Partition(&request.partition), request.consistency)
            .await?;
        let mut topic = shard.partition(&request.partition)?;
        loop {
            let scan = Scan {
                partition: topic.clone(),
                from: request.before.unwrap_or(topic.end).clamp(topic.first, topic.end),
                query: Query::Keyed(request.key.clone()),
                limits: request.limits,
                size_of: F::size_of,
            };
            let moves_end = shard.state().cleaning.moves_end;
            let fetched = self.fetch::<F>(&shard, scan).await?;
            // A record that has come since may have superseded all that were there.
            let before = std::mem::replace(&mut topic, shard.partition(&request.partition)?);
            let may_be_superseded = topic.topic.is_compacted()
                && topic.end > before.end
                && shard.state().cleaning.moves_end != moves_end;
            if !(fetched.is_empty && may_be_superseded) {
                return Ok(fetched.encoded);
            }
        }
    }

    /// The wait of every long poll. Returns false if the deadline comes first.
    async fn wait_for_change(
        &self,
        shard: &Shard,
        watch: &mut Watch,
        deadline: Instant,
    ) -> Result<bool, Error> {
        if Instant::now() >= deadline {
            return Ok(false);
        }
        tokio::select! {
            biased;
            () = watch.changed() => Ok(true),
            () = self.node.reaches(Shutdown::Draining) => Err(Error::Stopping),
            () = shard.ended() => Err(Error::Starting),
            () = tokio::time::sleep_until(deadline) => Ok(false),
        }
    }

    async fn open_cursor(
        &self,
        caller: &Caller,
        request: &ReadRequest,
    ) -> Result<(Arc<Shard>, Option<Partition>, Cursor), Error> {
        self.node.require(caller, Right::Read(&request.partition))?;
        limits::check_name("topic", &request.partition)?;
        for tag in &request.tags {
            limits::check_size("tags", tag.len(), limits::TAG_BYTES, "bytes")?;
        }
        let shard = self
            .router
            .for_read(Target::Partition(&request.partition), request.consistency)
            .await?;
        let topic = shard.state().partition(&request.partition).cloned();
        let next = match (&topic, request.start) {
            (Some(topic), start) => resolve_start(&shard, topic, start).await?,
            (None, Start::Offset(offset)) => offset,
            (None, _) => Offset(0),
        };
        let cursor = Cursor {
            next,
            clamp_to_start: !matches!(request.start, Start::Offset(_)),
            query: Query::Tagged(Arc::new(request.tags.iter().cloned().collect())),
            limits: request.limits,
        };
        Ok((shard, topic, cursor))
    }
}

/// A reader that follows a topic as it grows.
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
    async fn next_page<F: PageFormat>(&mut self) -> Result<Option<F::Encoded>, Error> {
        let shard = self.shard.upgrade().ok_or(Error::Starting)?;
        let mut is_due = std::mem::take(&mut self.is_new);
        let idle_at = Instant::now() + IDLE_PAGE_INTERVAL;
        loop {
            if shard.has_ended() {
                return Err(Error::Starting);
            }
            let topic = shard.state().partition(&self.request.partition).cloned();
            match (self.pin, topic.as_ref().map(|topic| topic.id)) {
                (TopicPin::Id(wanted), id) if id != Some(wanted) => {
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
            let (next, end) = match topic {
                Some(topic) if self.cursor.start_in(&topic) < topic.end => {
                    return self.cursor.next_page::<F>(&self.reader, &shard, topic).await.map(Some);
                }
                Some(topic) => (self.cursor.start_in(&topic), topic.end),
                None => (self.cursor.next, Offset(0)),
            };
            if is_due {
                self.reader.node.budgets().work.quick().await;
                let page = Page { records: Vec::new(), next, end };
                return Ok(Some(F::encode(page, PagePermit::default())));
            }

            if !self.reader.wait_for_change(&shard, &mut self.watch, idle_at).await? {
                let target = Target::Partition(&self.request.partition);
                self.reader.router.for_read(target, self.request.consistency).await?;
                is_due = true;
            }
        }
    }
}
