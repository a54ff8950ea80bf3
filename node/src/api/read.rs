//! The calls that only read. Every node serves them from its own copy.
//!
//! For a linearizable one, the node first learns from the leader how far the log is committed, and
//! waits until it has applied that much.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use raftlog_core::Offset;
use raftlog_proto::v1::read_request::Start;
use raftlog_proto::v1::{Consistency, FindByKeyRequest, ReadRequest};
use raftlog_proto::{Failure, Reason, limits};
use tokio::time::timeout;
use tonic::Status;

use super::append::LEADER_WAIT;
use super::failures;
use super::fetch::{self, Page};
use super::framing::Framed;
use super::reader::{Limits, Query};
use crate::server::Node;
use crate::state::Topic;
use crate::store::{Store, Subscription};

/// How often an idle `Follow` gets an empty page, and checks that the node is not cut off.
const IDLE_PAGE_INTERVAL: Duration = Duration::from_secs(2);

/// Waits until this node shows everything that was acknowledged before the call.
pub async fn read_barrier(node: &Node) -> Result<&Arc<Store>, Failure> {
    let confirmed = timeout(LEADER_WAIT, async {
        let replica = node.replica.wait().await;
        (replica, replica.read_index().await)
    });
    let (replica, index) = confirmed.await.map_err(|_| failures::no_leader())?;
    let mut applied = replica.topics.applied.subscribe();
    let caught_up = timeout(LEADER_WAIT, applied.wait_for(|applied| *applied >= Some(index))).await;
    match caught_up {
        Ok(Ok(_)) => Ok(&replica.topics),
        _ => Err(Failure::new(Reason::NoLeader, "this node is still catching up: use another")),
    }
}

pub async fn topics_at(node: &Node, consistency: i32) -> Result<&Arc<Store>, Failure> {
    if node.stopping.initialized() {
        return Err(failures::stopping());
    }
    match Consistency::try_from(consistency) {
        Ok(Consistency::Unspecified | Consistency::Linearizable) => read_barrier(node).await,
        Ok(Consistency::Local) => match timeout(LEADER_WAIT, node.replica.wait()).await {
            Ok(replica) => Ok(&replica.topics),
            Err(_) => Err(Failure::new(Reason::NoLeader, "this node is still starting")),
        },
        Err(_) => Err(failures::unsupported("consistency")),
    }
}

pub fn existing(topics: &Store, name: &str) -> Result<Topic, Failure> {
    topics.state().topic(name).cloned().ok_or_else(|| failures::topic_not_found(name))
}

/// Where a reader is, and what it wants.
struct Cursor {
    next: Offset,
    /// It has not named `next`, and has not been sent anything. So if retention has passed that
    /// offset, it just begins later.
    clamp_to_start: bool,
    query: Query,
    limits: Limits,
}

impl Cursor {
    async fn open<'a>(
        node: &'a Node,
        request: &ReadRequest,
    ) -> Result<(&'a Arc<Store>, Self), Failure> {
        limits::check_name("topic", &request.topic)?;
        request.tags.iter().try_for_each(|tag| {
            limits::check_size("tags", tag.len(), limits::TAG_BYTES, "bytes")
        })?;
        let topics = topics_at(node, request.consistency).await?;
        let next = match (request.start, existing(topics, &request.topic)) {
            (Some(Start::Offset(offset)), _) => Offset(offset),
            (Some(Start::Last(count)), Ok(topic)) => Offset(topic.end.0.saturating_sub(count)),
            (Some(Start::TimestampMs(time)), Ok(topic)) => {
                fetch::offset_at(node, topics, topic, time).await?
            }
            _ => Offset(0),
        };
        let clamp_to_start = !matches!(request.start, Some(Start::Offset(_)));
        let query = Query::Tagged(Arc::new(request.tags.iter().cloned().collect()));
        Ok((
            topics,
            Self {
                next,
                clamp_to_start,
                query,
                limits: Limits::new(request.max_records, request.max_bytes),
            },
        ))
    }

    fn start_in(&self, topic: &Topic) -> Offset {
        if self.clamp_to_start { self.next.max(topic.first) } else { self.next }
    }

    async fn page(
        &mut self,
        node: &Node,
        topics: &Arc<Store>,
        mut topic: Topic,
    ) -> Result<Framed, Failure> {
        loop {
            let (from, name) = (self.start_in(&topic), topic.name.clone());
            let page = fetch::read(node, topics, topic, from, &self.query, self.limits).await;
            topic = existing(topics, &name)?;
            if page.is_ok() || self.start_in(&topic) == from {
                let Page { message, next } = page?;
                (self.next, self.clamp_to_start) = (next, false);
                return Ok(message);
            }
        }
    }
}

pub async fn read(node: &Node, request: ReadRequest) -> Result<Framed, Failure> {
    let (topics, mut cursor) = Cursor::open(node, &request).await?;
    let topic = existing(topics, &request.topic)?;
    // A node that may be behind cannot say that the offset does not exist.
    if cursor.next > topic.end && request.consistency() != Consistency::Local {
        return Err(failures::out_of_range(cursor.next, &topic));
    }
    cursor.page(node, topics, topic).await
}

pub async fn find(node: &Node, request: FindByKeyRequest) -> Result<Framed, Failure> {
    limits::check_name("topic", &request.topic)?;
    limits::check_size("key", request.key.len(), limits::KEY_BYTES, "bytes")?;
    if request.key.is_empty() {
        return Err(Failure::invalid("key", "is empty, and records without a key are not indexed"));
    }
    let topics = topics_at(node, request.consistency).await?;
    let topic = existing(topics, &request.topic)?;
    let before = request.before_offset.map_or(topic.end, Offset).clamp(topic.first, topic.end);
    let (query, limits) = (Query::Keyed(request.key), Limits::new(request.max_records, 0));
    Ok(fetch::read(node, topics, topic, before, &query, limits).await?.message)
}

pub async fn follow(
    node: &Arc<Node>,
    request: ReadRequest,
) -> Result<BoxStream<'static, Result<Framed, Status>>, Failure> {
    let (topics, cursor) = Cursor::open(node, &request).await?;
    let topics = topics.clone();
    let subscription = topics.subscribe(&request.topic);
    let follower =
        TailStream { node: node.clone(), topics, subscription, request, cursor, is_new: true };
    let pages = stream::try_unfold(follower, |mut follower| async {
        Ok(Some((follower.next_page().await?, follower)))
    });
    Ok(pages.boxed())
}

struct TailStream {
    node: Arc<Node>,
    topics: Arc<Store>,
    subscription: Subscription,
    request: ReadRequest,
    cursor: Cursor,
    /// The first page is sent at once, even if it is empty.
    is_new: bool,
}

impl TailStream {
    async fn next_page(&mut self) -> Result<Framed, Failure> {
        let mut is_due = std::mem::take(&mut self.is_new);
        let idle_at = tokio::time::Instant::now() + IDLE_PAGE_INTERVAL;
        loop {
            let topic = self.topics.state().topic(&self.request.topic).cloned();
            let (from, end) = topic
                .as_ref()
                .map_or((self.cursor.next, Offset(0)), |it| (self.cursor.start_in(it), it.end));
            if let Some(topic) = topic.filter(|topic| from < topic.end) {
                return self.cursor.page(&self.node, &self.topics, topic).await;
            } else if is_due {
                return Ok(Page::empty(from, end).message);
            }
            tokio::select! {
                biased;
                () = self.subscription.grown() => {}
                _ = self.node.stopping.wait() => return Err(failures::stopping()),
                () = tokio::time::sleep_until(idle_at) => {
                    topics_at(&self.node, self.request.consistency).await?;
                    is_due = true;
                }
            }
        }
    }
}
