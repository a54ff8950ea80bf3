//! Reading records: one page, a topic as it grows, or the records of a key.
//!
//! Every node serves these from its own copy.

use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, stream};
use raftlog_cluster::Shutdown;
use raftlog_core::{Offset, PartitionId};
use raftlog_proto::{Failure, limits};
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_state::Partition;
use raftlog_store::PartitionWatch;
use raftlog_store::read::page::{Limits, Page, Query, Scan};
use raftlog_store::read::seek;

use crate::fetch::Fetched;
use crate::{Broker, PageFormat, PagePermit};

/// How often an idle follower of a topic gets an empty page, and the node checks that it is not cut off.
const IDLE_PAGE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Consistency {
    /// The read sees everything that was acknowledged before it began.
    Linearizable,
    /// It sees what this node has applied, and needs no leader.
    Local,
}

#[derive(Clone, Copy)]
pub enum Start {
    Earliest,
    Offset(Offset),
    /// So many records before the end.
    Last(u64),
    TimestampMs(i64),
}

pub struct ReadRequest {
    pub topic: String,
    pub start: Start,
    /// Only records with one of these. With none, all.
    pub tags: Vec<String>,
    pub limits: Limits,
    pub consistency: Consistency,
}

/// Which topic of its name a reader wants to follow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TopicPin {
    /// The first that it meets.
    Any,
    /// The one that exists now. Otherwise the stream ends once there is one, so that the reader can
    /// learn its id.
    Present,
    Id(PartitionId),
}

pub struct FindRequest {
    pub topic: String,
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
        broker: &Broker,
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
            match broker.fetch::<F>(shard, scan).await {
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

impl Broker {
    pub async fn read<F: PageFormat>(
        &self,
        caller: &Caller,
        request: ReadRequest,
    ) -> Result<F::Encoded, Error> {
        let (shard, topic, mut cursor) = self.open_cursor(caller, &request).await?;
        let topic = topic.ok_or_else(|| Error::TopicNotFound(request.topic.clone()))?;
        // A node that may be behind cannot say that the offset does not exist.
        if cursor.next > topic.end && request.consistency != Consistency::Local {
            return Err(Error::out_of_range(&topic, cursor.next));
        }
        cursor.next_page::<F>(self, &shard, topic).await
    }

    /// Pages until the topic is deleted, and the topic's id. The topic need not exist yet.
    pub async fn follow<F: PageFormat>(
        self: &Arc<Self>,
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
                    Error::TopicDeleted(request.topic)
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
                    && shard.state().topics.was_deleted(&request.topic) =>
            {
                return Err(Error::TopicDeleted(request.topic));
            }
            _ => {}
        }
        let watch = shard.watch_partition(&request.topic);
        let tail = TailStream {
            broker: self.clone(),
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
            tail.broker.require(&caller, Right::Read(&tail.request.topic))?;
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
        self.require(caller, Right::Read(&request.topic))?;
        limits::check_name("topic", &request.topic)?;
        check_key(&request.key, limits::KEY_BYTES)?;
        let shard = self.shard_at(request.consistency).await?;
        let mut topic = shard.partition(&request.topic)?;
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
            let before = std::mem::replace(&mut topic, shard.partition(&request.topic)?);
            let may_be_superseded = topic.topic.is_compacted()
                && topic.end > before.end
                && shard.state().cleaning.moves_end != moves_end;
            if !(fetched.is_empty && may_be_superseded) {
                return Ok(fetched.encoded);
            }
        }
    }

    /// Where a reader of the topic begins. It may be below the first offset, or past the end.
    pub(crate) async fn resolve(
        &self,
        shard: &Shard,
        topic: &Partition,
        start: Start,
    ) -> Result<Offset, Error> {
        let topic = topic.clone();
        match start {
            Start::Earliest => Ok(topic.first),
            Start::Offset(offset) => Ok(offset),
            Start::Last(count) if !topic.has_gaps => Ok(Offset(topic.end.0.saturating_sub(count))),
            Start::Last(count) => {
                self.search(shard, move |store| seek::offset_of_last(store, &topic, count)).await
            }
            Start::TimestampMs(time) => {
                self.search(shard, move |store| seek::offset_at(store, &topic, time)).await
            }
        }
    }

    async fn open_cursor(
        &self,
        caller: &Caller,
        request: &ReadRequest,
    ) -> Result<(Arc<Shard>, Option<Partition>, Cursor), Error> {
        self.require(caller, Right::Read(&request.topic))?;
        limits::check_name("topic", &request.topic)?;
        for tag in &request.tags {
            limits::check_size("tags", tag.len(), limits::TAG_BYTES, "bytes")?;
        }
        let shard = self.shard_at(request.consistency).await?;
        let topic = shard.state().partition(&request.topic).cloned();
        let next = match (&topic, request.start) {
            (Some(topic), start) => self.resolve(&shard, topic, start).await?,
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

pub(crate) fn check_key(key: &[u8], limit: usize) -> Result<(), Failure> {
    if key.is_empty() {
        return Err(Failure::invalid("key", "is empty, and records without a key are not indexed"));
    }
    limits::check_size("key", key.len(), limit, "bytes")
}

/// A reader that follows a topic as it grows.
struct TailStream {
    broker: Arc<Broker>,
    /// Weak, because a client may leave a page untaken for ever.
    shard: Weak<Shard>,
    request: ReadRequest,
    pin: TopicPin,
    cursor: Cursor,
    watch: PartitionWatch,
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
            let topic = shard.state().partition(&self.request.topic).cloned();
            match (self.pin, topic.as_ref().map(|topic| topic.id)) {
                (TopicPin::Id(wanted), id) if id != Some(wanted) => {
                    return Err(Error::TopicDeleted(self.request.topic.clone()));
                }
                (TopicPin::Present, Some(_)) => return Ok(None),
                (_, Some(id)) => self.pin = TopicPin::Id(id),
                (_, None) => {}
            }
            let (next, end) = match topic {
                Some(topic) if self.cursor.start_in(&topic) < topic.end => {
                    return self.cursor.next_page::<F>(&self.broker, &shard, topic).await.map(Some);
                }
                Some(topic) => (self.cursor.start_in(&topic), topic.end),
                None => (self.cursor.next, Offset(0)),
            };
            if is_due {
                self.broker.turns.quick().await;
                let page = Page { records: Vec::new(), next, end };
                return Ok(Some(F::encode(page, PagePermit::default())));
            }
            tokio::select! {
                biased;
                () = self.watch.changed() => {}
                () = self.broker.node.reaches(Shutdown::Draining) => return Err(Error::Stopping),
                () = shard.ended() => {}
                () = tokio::time::sleep_until(idle_at) => {
                    self.broker.shard_at(self.request.consistency).await?;
                    is_due = true;
                }
            }
        }
    }
}
