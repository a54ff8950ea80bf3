//! The Kafka port, request by request. `cluster-tests/clients` has the real clients.

mod conversion;
mod fetching;
mod large_requests;
mod layouts;
mod meanings;
mod packing;
mod producing;
mod sessions;

use bytes::Bytes;
use cluster_tests::kafka::code::*;
use cluster_tests::kafka::*;
use cluster_tests::{Cluster, wait_for};
use kafka_protocol::messages::*;
use tokio::io::AsyncWriteExt;

/// The times with which ListOffsets asks for the ends of a partition.
const LATEST: i64 = -1;
const EARLIEST: i64 = -2;

/// With a topic `t`, and a connection to a follower if there is one.
async fn start(size: usize) -> (Cluster, Connection) {
    let cluster = Cluster::of(size).with_kafka().start().await;
    let mut node = Connection::to(&cluster.nodes[(cluster.leader().await + 1) % size]).await;
    assert_eq!(node.metadata("t").await.unwrap().topics[0].partitions.len(), 1);
    (cluster, node)
}

fn words(producer: Producer, words: &str) -> Bytes {
    batch(producer, words.split(' ').map(|word| record(word.to_owned())))
}

async fn offset_at(node: &mut Connection, time_ms: i64) -> (i64, i64) {
    let partition = list_offsets_request::ListOffsetsPartition::default().with_timestamp(time_ms);
    let topic = list_offsets_request::ListOffsetsTopic::default()
        .with_name(text("t").into())
        .with_partitions(vec![partition]);
    let found =
        node.call(5, &ListOffsetsRequest::default().with_topics(vec![topic])).await.unwrap();
    let found = &found.topics[0].partitions[0];
    (found.offset, found.timestamp)
}

#[tokio::test]
async fn a_group_goes_on_in_the_same_generation_after_a_failover() {
    let (mut cluster, mut node) = start(3).await;
    let member = node.join("g", text("")).await.unwrap().unwrap();
    assert_eq!(node.commit("g", &member, "t", 5).await.unwrap(), NONE);
    let leader = cluster.leader().await;
    cluster.nodes[leader].kill();
    cluster.leader().await;

    assert_eq!(node.committed("g", "t").await.unwrap(), Ok(5));
    assert_eq!(node.commit("g", &member, "t", 6).await.unwrap(), NONE);
    let (member_id, generation) = member;
    let outdated = (member_id, generation - 1);
    assert_eq!(node.commit("g", &outdated, "t", 7).await.unwrap(), ILLEGAL_GENERATION);
    assert_eq!(node.commit("g", &no_member(), "t", 8).await.unwrap(), UNKNOWN_MEMBER_ID);
    assert_eq!(cluster.run("groups --json", "").await.json()[0]["offset"], 6);
}

#[tokio::test]
async fn the_metadata_names_the_successor_of_a_dead_leader() {
    let (mut cluster, mut node) = start(3).await;
    let leader = cluster.leader().await;
    cluster.nodes[leader].kill();
    let successor = cluster.leader().await;
    let metadata = wait_for("the dead node to go", async || {
        Some(node.metadata("t").await.unwrap()).filter(|metadata| metadata.brokers.len() == 2)
    })
    .await;
    let leader_id = metadata.topics[0].partitions[0].leader_id;
    let named = metadata.brokers.iter().find(|broker| broker.node_id == leader_id).unwrap();
    assert_eq!(
        Some(format!("{}:{}", named.host, named.port)),
        cluster.nodes[successor].kafka_address
    );
}

#[tokio::test]
async fn one_node_with_the_port_serves_whoever_leads() {
    let mut cluster = Cluster::of(3).with_kafka().set("leader.preferred=n1").build();
    cluster.nodes[..2].iter_mut().for_each(|node| node.kafka_address = None);
    cluster.start_all().await;
    cluster.run("leader transfer n1", "").await.ok();
    let mut node = Connection::to(&cluster.nodes[2]).await;
    let metadata = node.metadata("t").await.unwrap();
    assert_eq!(
        Vec::from_iter(metadata.brokers.iter().map(|broker| broker.node_id)),
        [metadata.topics[0].partitions[0].leader_id]
    );
    assert_eq!(node.produce("t", words((1, 0, 0), "a")).await, Ok(0));
    node.join("g", text("")).await.unwrap().unwrap();
    assert_eq!(node.call(2, &ListGroupsRequest::default()).await.unwrap().groups.len(), 1);
}

#[tokio::test]
async fn a_bad_request_costs_only_its_own_connection() {
    let (cluster, mut bystander) = start(1).await;
    let metadata_header = [0, 3, 0, 1, 0, 0, 0, 0, 0xff, 0xff];
    let with_length = |frame: &[u8]| [&(frame.len() as u32).to_be_bytes(), frame].concat();
    let requests = [
        with_length(&[&metadata_header[..], &i32::MAX.to_be_bytes()].concat()),
        with_length(&metadata_header),
        with_length(&[0, 99, 0, 0, 0, 0, 0, 0, 0, 0]),
        with_length(&[]),
        // A Produce that ends before its one topic.
        with_length(b"\0\0\0\0\0\0\0\0\xff\xff\0\x01\0\0\0\0\0\0\0\x01"),
        vec![0xff; 4],
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
    ];
    for request in &requests {
        let mut node = Connection::to(&cluster.nodes[0]).await;
        node.0.write_all(request).await.unwrap();
        assert!(node.is_closed().await, "{request:?}");
    }
    cluster.nodes[0].wait_for_count("kafka_closed_connections", requests.len() as u64).await;
    assert_eq!(bystander.produce("t", words(NO_PRODUCER, "a")).await, Ok(0));
}
