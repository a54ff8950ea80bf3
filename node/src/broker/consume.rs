//! Reading records: one page, a topic as it grows, or the records of a key.
//!
//! Every node serves these from its own copy.

use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, stream};
use raftlog_core::Offset;
use raftlog_proto::{Failure, limits};

use super::fetch::Fetched;
use super::{Broker, PageFormat, PagePermit};
use crate::auth::{Caller, Right};
use crate::cluster::Shutdown;
use crate::env::Instant;
use crate::shard::Shard;
use crate::state::Topic;
use crate::store::TopicWatch;
use crate::store::reader::{Limits, Page, Query, Scan};
use crate::types::error::Error;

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
    fn start_in(&self, topic: &Topic) -> Offset {
        if self.clamp_to_start { self.next.max(topic.first) } else { self.next }
    }

    async fn next_page<F: PageFormat>(
        &mut self,
        broker: &Broker,
        shard: &Shard,
        mut topic: Topic,
    ) -> Result<F::Encoded, Error> {
        loop {
            let from = self.start_in(&topic);
            let name = topic.name.clone();
            let scan = Scan {
                topic,
                from,
                query: self.query.clone(),
                limits: self.limits,
                size_of: F::size_of,
            };
            match broker.fetch::<F>(shard, scan).await {
                Ok(Fetched { encoded, next }) => {
                    self.next = next;
                    self.clamp_to_start = false;
                    return Ok(encoded);
                }
                Err(error) => {
                    topic = shard.topic(&name)?;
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
        let (shard, mut cursor) = self.open_cursor(caller, &request).await?;
        let topic = shard.topic(&request.topic)?;
        // A node that may be behind cannot say that the offset does not exist.
        if cursor.next > topic.end && request.consistency != Consistency::Local {
            return Err(topic.out_of_range(cursor.next));
        }
        cursor.next_page::<F>(self, &shard, topic).await
    }

    /// Pages without end. The topic need not exist yet.
    pub async fn follow<F: PageFormat>(
        self: &Arc<Self>,
        caller: Caller,
        request: ReadRequest,
    ) -> Result<impl Stream<Item = Result<F::Encoded, Error>> + use<F>, Error> {
        let (shard, cursor) = self.open_cursor(&caller, &request).await?;
        let watch = shard.watch_topic(&request.topic);
        let tail = TailStream {
            broker: self.clone(),
            shard: Arc::downgrade(&shard),
            request,
            cursor,
            watch,
            is_new: true,
        };
        Ok(stream::try_unfold(tail, move |mut tail| async move {
            let page = tail.next_page::<F>().await?;
            // A token may lose its rights while the stream is open.
            tail.broker.require(&caller, Right::Read(&tail.request.topic))?;
            Ok(Some((page, tail)))
        }))
    }

    /// The records of a key, newest first.
    pub async fn find<F: PageFormat>(
        &self,
        caller: &Caller,
        request: FindRequest,
    ) -> Result<F::Encoded, Error> {
        self.require(caller, Right::Read(&request.topic))?;
        limits::check_name("topic", &request.topic)?;
        limits::check_size("key", request.key.len(), limits::KEY_BYTES, "bytes")?;
        if request.key.is_empty() {
            return Err(Failure::invalid(
                "key",
                "is empty, and records without a key are not indexed",
            )
            .into());
        }
        let shard = self.shard_at(request.consistency).await?;
        let topic = shard.topic(&request.topic)?;
        let from = request.before.unwrap_or(topic.end).clamp(topic.first, topic.end);
        let scan = Scan {
            topic,
            from,
            query: Query::Keyed(request.key),
            limits: request.limits,
            size_of: F::size_of,
        };
        Ok(self.fetch::<F>(&shard, scan).await?.encoded)
    }

    async fn open_cursor(
        &self,
        caller: &Caller,
        request: &ReadRequest,
    ) -> Result<(Arc<Shard>, Cursor), Error> {
        self.require(caller, Right::Read(&request.topic))?;
        limits::check_name("topic", &request.topic)?;
        for tag in &request.tags {
            limits::check_size("tags", tag.len(), limits::TAG_BYTES, "bytes")?;
        }
        let shard = self.shard_at(request.consistency).await?;
        let next = match (request.start, shard.topic(&request.topic)) {
            (Start::Offset(offset), _) => offset,
            (Start::Last(count), Ok(topic)) => Offset(topic.end.0.saturating_sub(count)),
            (Start::TimestampMs(time), Ok(topic)) => self.offset_at(&shard, topic, time).await?,
            (Start::Earliest, _) | (_, Err(_)) => Offset(0),
        };
        let cursor = Cursor {
            next,
            clamp_to_start: !matches!(request.start, Start::Offset(_)),
            query: Query::Tagged(Arc::new(request.tags.iter().cloned().collect())),
            limits: request.limits,
        };
        Ok((shard, cursor))
    }
}

/// A reader that follows a topic as it grows.
struct TailStream {
    broker: Arc<Broker>,
    /// Weak, because a client may leave a page untaken for ever.
    shard: Weak<Shard>,
    request: ReadRequest,
    cursor: Cursor,
    watch: TopicWatch,
    /// The first page is sent at once, even if it is empty.
    is_new: bool,
}

impl TailStream {
    async fn next_page<F: PageFormat>(&mut self) -> Result<F::Encoded, Error> {
        let shard = self.shard.upgrade().ok_or(Error::Starting)?;
        let mut is_due = std::mem::take(&mut self.is_new);
        let idle_at = Instant::now() + IDLE_PAGE_INTERVAL;
        loop {
            if shard.has_ended() {
                return Err(Error::Starting);
            }
            let topic = shard.state().topic(&self.request.topic).cloned();
            let (next, end) = match topic {
                Some(topic) if self.cursor.start_in(&topic) < topic.end => {
                    return self.cursor.next_page::<F>(&self.broker, &shard, topic).await;
                }
                Some(topic) => (self.cursor.start_in(&topic), topic.end),
                None => (self.cursor.next, Offset(0)),
            };
            if is_due {
                self.broker.turns.quick().await;
                return Ok(F::encode(
                    Page { records: Vec::new(), next, end },
                    PagePermit::default(),
                ));
            }
            tokio::select! {
                biased;
                () = self.watch.grown() => {}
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
