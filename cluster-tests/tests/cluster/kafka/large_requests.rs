//! Requests as large as Kafka's defaults allow.

use bytes::Bytes;
use cluster_tests::kafka::code::{MESSAGE_TOO_LARGE, NONE};
use cluster_tests::kafka::*;
use futures_util::future::join_all;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use tokio::io::AsyncWriteExt;

use super::{start, words};

/// One batch for each of the first partitions of `t`.
fn request_of(batches: impl IntoIterator<Item = Bytes>) -> ProduceRequest {
    let partitions = (0..).zip(batches).map(|(number, batch)| {
        PartitionProduceData::default().with_index(number).with_records(Some(batch))
    });
    let topic = TopicProduceData::default()
        .with_name(text("t").into())
        .with_partition_data(partitions.collect());
    ProduceRequest::default().with_acks(-1).with_topic_data(vec![topic])
}

async fn codes(node: &mut Connection, request: &ProduceRequest) -> Vec<i16> {
    let response = node.call(8, request).await.unwrap();
    response.responses[0].partition_responses.iter().map(|answer| answer.error_code).collect()
}

#[tokio::test]
async fn producers_whose_requests_together_pass_the_memory_bound_are_all_served() {
    let (cluster, _) = start(1).await;
    cluster.run("topic update t --partitions 100", "").await.ok();
    let request = request_of(vec![batch(NO_PRODUCER, [record(vec![7; 1_000_000])]); 100]);
    let produce = async |_| codes(&mut Connection::to(&cluster.nodes[0]).await, &request).await;
    assert_eq!(join_all((0..3).map(produce)).await, [[NONE; 100]; 3]);
}

#[tokio::test]
async fn a_batch_that_is_too_large_costs_the_others_of_its_request_nothing() {
    let (cluster, mut node) = start(1).await;
    cluster.run("topic update t --partitions 3", "").await.ok();
    let too_large = batch(NO_PRODUCER, [record(vec![0; 9 << 20])]);
    let request = request_of([words(NO_PRODUCER, "a"), too_large, words(NO_PRODUCER, "b")]);
    assert_eq!(codes(&mut node, &request).await, [NONE, MESSAGE_TOO_LARGE, NONE]);
    assert_eq!(cluster.run("read t --partition 2", "").await.ok(), "b\n");
}

#[tokio::test]
async fn senders_that_stall_in_a_large_request_lose_their_turns() {
    let (cluster, mut node) = start(1).await;
    let start_of_request = [
        &(50_u32 << 20).to_be_bytes()[..],
        // Produce 0, with acks=1, and one batch of 1 MiB for partition 0 of `t`.
        b"\0\0\0\0\0\0\0\0\xff\xff\0\x01\0\0\0\0",
        b"\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\0\0\x10\0\0",
        &[0; 100_000],
    ]
    .concat();
    let mut stalled = Vec::new();
    for _ in 0..10 {
        let mut connection = Connection::to(&cluster.nodes[0]).await;
        connection.0.write_all(&start_of_request).await.unwrap();
        stalled.push(connection);
    }
    assert_eq!(node.produce("t", batch(NO_PRODUCER, [record(vec![0; 2 << 20])])).await, Ok(0));
    assert_eq!(cluster.nodes[0].count("kafka_closed_connections").await, 0);
}

#[tokio::test]
async fn a_fetch_may_name_as_many_partitions_as_a_cluster_can_have() {
    let (_cluster, mut node) = start(1).await;
    assert_eq!(node.fetch(&fetch_request("t", &vec![0; 100_000])).await.len(), 100_000);
}

#[tokio::test]
async fn a_commit_that_is_larger_than_an_entry_is_stored() {
    let (cluster, mut node) = start(1).await;
    let partition = |offset: i64| {
        OffsetCommitRequestPartition::default()
            .with_committed_offset(offset)
            .with_committed_metadata(Some(text(&"m".repeat(4000))))
    };
    let topic = OffsetCommitRequestTopic::default()
        .with_name(text("t").into())
        .with_partitions((1..=2500).map(partition).collect());
    let request =
        OffsetCommitRequest::default().with_group_id(text("g").into()).with_topics(vec![topic]);
    let answers = node.call(7, &request).await.unwrap().topics.remove(0).partitions;
    assert!(answers.iter().all(|answer| answer.error_code == NONE));
    assert_eq!(cluster.run("groups --json", "").await.json()[0]["offset"], 2500);
}
