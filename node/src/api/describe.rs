//! The calls that tell of topics and producers.

use raftlog_proto::v1::{
    self, DescribeProducerRequest, DescribeProducerResponse, DescribeTopicRequest,
    DescribeTopicResponse, ListTopicsRequest, ListTopicsResponse,
};
use raftlog_proto::{Failure, limits};

use super::read::{existing, read_barrier, topics_at};
use crate::auth::{Access, Right};
use crate::server::Node;
use crate::state::Topic;

/// Of any listing.
pub fn page_size(asked: u32) -> usize {
    if asked == 0 { 1000 } else { asked.min(10_000) as usize }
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
    access: &Access,
    request: ListTopicsRequest,
) -> Result<ListTopicsResponse, Failure> {
    let state = read_barrier(node).await?.state();
    let mut later =
        state.topics_after(&request.page_token).filter(|it| access.allows(Right::See(&it.name)));
    let topics: Vec<v1::Topic> =
        later.by_ref().take(page_size(request.page_size)).map(describe).collect();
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
    let state = read_barrier(node).await?.state();
    let described = state.producer(&request.topic, &request.producer_id).map(|producer| {
        let (next_sequence, values_crc32c) = (producer.next_sequence(), producer.values_crc32c);
        DescribeProducerResponse { next_sequence, values_crc32c }
    });
    Ok(described.unwrap_or_default())
}
