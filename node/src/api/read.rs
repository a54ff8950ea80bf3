//! The calls that only read. Every node serves them from its own copy.
//!
//! For a linearizable one, the node first learns from the leader how far the log is committed, and
//! waits until it has applied that much.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use raftlog_core::Offset;
use raftlog_proto::v1::read_request::Start;
use raftlog_proto::v1::{
    self, Consistency, DescribeProducerRequest, DescribeProducerResponse, DescribeTopicRequest,
    DescribeTopicResponse, ListTopicsRequest, ListTopicsResponse, ReadRequest,
};
use raftlog_proto::{Failure, Reason, limits};
use tokio::time::timeout;
use tonic::Status;

use super::append::LEADER_WAIT;
use super::failures;
use super::framing::Framed;
use super::page::{self, Limits, Page};
use crate::ledger::Topic;
use crate::server::Node;
use crate::topics::{Subscription, Topics};

/// How often an idle `Follow` gets an empty page, and checks that the node is not cut off.
const IDLE_PAGE_INTERVAL: Duration = Duration::from_secs(2);
const DEFAULT_TOPICS_PER_PAGE: usize = 1000;
const MOST_TOPICS_PER_PAGE: usize = 10_000;

/// Waits until this node shows everything that was acknowledged before the call.
pub async fn catch_up(node: &Node) -> Result<&Arc<Topics>, Failure> {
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

async fn topics_at(node: &Node, consistency: i32) -> Result<&Arc<Topics>, Failure> {
    if node.stopping.initialized() {
        return Err(failures::stopping());
    }
    match Consistency::try_from(consistency) {
        Ok(Consistency::Unspecified | Consistency::Linearizable) => catch_up(node).await,
        Ok(Consistency::Local) => match timeout(LEADER_WAIT, node.replica.wait()).await {
            Ok(replica) => Ok(&replica.topics),
            Err(_) => Err(Failure::new(Reason::NoLeader, "this node is still starting")),
        },
        Err(_) => Err(failures::unsupported("consistency")),
    }
}

fn existing(topics: &Topics, name: &str) -> Result<Topic, Failure> {
    topics.ledger().topic(name).cloned().ok_or_else(|| failures::topic_not_found(name))
}

/// Checks a request, and returns its offset. `None` stands for the oldest record.
fn checked_start(request: &ReadRequest) -> Result<Option<Offset>, Failure> {
    limits::check_name("topic", &request.topic)?;
    if !request.tags.is_empty() {
        return Err(failures::unsupported("tags"));
    }
    match request.start {
        None => Ok(None),
        Some(Start::Offset(offset)) => Ok(Some(Offset(offset))),
        Some(Start::TimestampMs(_)) => Err(failures::unsupported("timestamp_ms")),
        Some(Start::Last(_)) => Err(failures::unsupported("last")),
    }
}

pub async fn read(node: &Node, request: ReadRequest) -> Result<Framed, Failure> {
    let start = checked_start(&request)?;
    let topics = topics_at(node, request.consistency).await?;
    loop {
        let topic = existing(topics, &request.topic)?;
        let from = start.unwrap_or(topic.first);
        // A node that may be behind cannot say that the offset does not exist.
        if from > topic.end && request.consistency() != Consistency::Local {
            return Err(failures::out_of_range(from, &topic));
        }
        match page::read(node, topics, topic, from, Limits::of(&request)).await {
            Err(failure) if start.is_none() && is_overtaken(&failure, from) => {}
            page => return Ok(page?.message),
        }
    }
}

/// Whether retention has passed `from`. A reader that named no offset then just looks again.
fn is_overtaken(failure: &Failure, from: Offset) -> bool {
    failure.get("first_offset").and_then(|first| first.parse().ok()) > Some(from.0)
}

pub async fn follow(
    node: &Arc<Node>,
    request: ReadRequest,
) -> Result<BoxStream<'static, Result<Framed, Status>>, Failure> {
    let next = checked_start(&request)?;
    let topics = topics_at(node, request.consistency).await?.clone();
    let subscription = topics.subscribe(&request.topic);
    let follower =
        Follower { node: node.clone(), topics, subscription, request, next, is_new: true };
    let pages = stream::try_unfold(follower, |mut follower| async {
        Ok(Some((follower.next_page().await?, follower)))
    });
    Ok(pages.boxed())
}

struct Follower {
    node: Arc<Node>,
    topics: Arc<Topics>,
    subscription: Subscription,
    request: ReadRequest,
    next: Option<Offset>,
    /// The first page is sent at once, even if it is empty.
    is_new: bool,
}

impl Follower {
    async fn next_page(&mut self) -> Result<Framed, Failure> {
        let mut is_due = std::mem::take(&mut self.is_new);
        let idle_at = tokio::time::Instant::now() + IDLE_PAGE_INTERVAL;
        loop {
            let topic = self.topics.ledger().topic(&self.request.topic).cloned();
            let from = self.next.or(topic.as_ref().map(|topic| topic.first)).unwrap_or_default();
            let end = topic.as_ref().map_or(Offset(0), |topic| topic.end);
            if let Some(topic) = topic.filter(|topic| from < topic.end) {
                let page = match page::read(
                    &self.node,
                    &self.topics,
                    topic,
                    from,
                    Limits::of(&self.request),
                )
                .await
                {
                    Err(failure) if self.next.is_none() && is_overtaken(&failure, from) => continue,
                    page => page?,
                };
                self.next = Some(page.next);
                return Ok(page.message);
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

fn describe(topic: &Topic) -> v1::Topic {
    v1::Topic { name: topic.name.to_string(), first_offset: topic.first.0, end_offset: topic.end.0 }
}

pub async fn describe_topic(
    node: &Node,
    request: DescribeTopicRequest,
) -> Result<DescribeTopicResponse, Failure> {
    limits::check_name("topic", &request.topic)?;
    let topic = existing(topics_at(node, request.consistency).await?, &request.topic)?;
    Ok(DescribeTopicResponse { topic: Some(describe(&topic)) })
}

/// A page's token is the last name on it.
pub async fn list_topics(
    node: &Node,
    request: ListTopicsRequest,
) -> Result<ListTopicsResponse, Failure> {
    let size = match request.page_size {
        0 => DEFAULT_TOPICS_PER_PAGE,
        size => MOST_TOPICS_PER_PAGE.min(size as usize),
    };
    let ledger = catch_up(node).await?.ledger();
    let mut later = ledger.topics_after(&request.page_token);
    let topics: Vec<v1::Topic> = later.by_ref().take(size).map(describe).collect();
    let last = later.next().and(topics.last());
    let next_page_token = last.map(|topic| topic.name.clone()).unwrap_or_default();
    Ok(ListTopicsResponse { topics, next_page_token })
}

pub async fn describe_producer(
    node: &Node,
    request: DescribeProducerRequest,
) -> Result<DescribeProducerResponse, Failure> {
    limits::check_name("topic", &request.topic)?;
    limits::check_name("producer_id", &request.producer_id)?;
    let ledger = catch_up(node).await?.ledger();
    let described = ledger.producer(&request.topic, &request.producer_id).map(|producer| {
        let (next_sequence, values_crc32c) = (producer.next_sequence(), producer.values_crc32c);
        DescribeProducerResponse { next_sequence, values_crc32c }
    });
    Ok(described.unwrap_or_default())
}
