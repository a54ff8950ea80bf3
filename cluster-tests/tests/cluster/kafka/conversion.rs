//! A record keeps all its parts between Kafka's format and raftlog's.

use cluster_tests::kafka::*;
use cluster_tests::{Cluster, NO_LIMIT, grpc};
use kafka_protocol::records::Record;
use raftlog_client::{Header, Reason, Start};

use super::start;

/// A record with an event time, a header that has a reserved name, and a header with no value.
fn odd_record() -> Record {
    let headers = [(text("raftlog:tombstone"), Some("mine".into())), (text("null"), None)].into();
    Record { key: Some("k".into()), timestamp: 42, headers, ..record("from Kafka") }
}

#[tokio::test]
async fn a_kafka_record_comes_back_with_its_event_time_and_headers() {
    let (_cluster, mut node) = start(1).await;
    node.produce("t", batch(NO_PRODUCER, [odd_record()])).await.unwrap();
    let fetched = records(&node.fetch(&fetch_request("t", &[0])).await[0]);
    assert_eq!((&fetched[0].headers, fetched[0].timestamp), (&odd_record().headers, 42));
}

#[tokio::test]
async fn a_grpc_client_reads_a_kafka_record_with_escaped_headers() {
    let (cluster, mut node) = start(1).await;
    node.produce("t", batch(NO_PRODUCER, [odd_record()])).await.unwrap();
    let found =
        cluster.client().find("t", "k", None, NO_LIMIT).await.unwrap().remove(0).record.unwrap();
    let header =
        |name: &str, value: &'static str| Header { name: name.into(), value: value.into() };
    let escaped = [
        header("raftlog:user:raftlog:tombstone", "mine"),
        header("raftlog:null:null", ""),
        header("raftlog:time", "42"),
    ];
    assert_eq!((&found.value[..], &found.headers[..]), (&b"from Kafka"[..], &escaped[..]));
}

#[tokio::test]
async fn a_kafka_client_reads_a_grpc_record_with_its_tag_as_a_header() {
    let (cluster, mut node) = start(1).await;
    cluster.run("append t --tag blue --header h=v", "from gRPC").await.ok();
    let fetched = records(&node.fetch(&fetch_request("t", &[0])).await[0]);
    let stored = cluster.client().read("t", Start::Offset(0), 1).await.unwrap().records.remove(0);
    assert_eq!((&fetched[0].key, fetched[0].timestamp), (&None, stored.timestamp_ms));
    assert_eq!(
        Vec::from_iter(fetched[0].headers.clone()),
        [(text("h"), Some("v".into())), (text("raftlog:tag"), Some("blue".into()))]
    );
}

/// The topic `t` has one record, whose key is returned.
async fn with_a_key_that_is_too_long_for_grpc() -> (Cluster, Connection, String) {
    let (cluster, mut node) = start(1).await;
    let key = "k".repeat(5000);
    let record = Record { key: Some(key.clone().into()), ..record("a") };
    node.produce("t", batch(NO_PRODUCER, [record])).await.unwrap();
    (cluster, node, key)
}

#[tokio::test]
async fn a_key_that_is_too_long_for_grpc_comes_back() {
    let (_cluster, mut node, key) = with_a_key_that_is_too_long_for_grpc().await;
    let fetched = records(&node.fetch(&fetch_request("t", &[0])).await[0]);
    assert_eq!(fetched[0].key, Some(key.into()));
}

#[tokio::test]
async fn a_key_that_is_too_long_for_grpc_can_be_erased() {
    let (cluster, _, key) = with_a_key_that_is_too_long_for_grpc().await;
    cluster.run(&format!("topic erase t --yes --key {key}"), "").await.ok();
    assert_eq!(cluster.run("read t", "").await.ok(), "");
}

#[tokio::test]
async fn a_grpc_client_cannot_send_what_only_a_node_may_add_to_a_batch() {
    let cluster = Cluster::of(1).start().await;
    #[derive(prost::Message)]
    struct Extended {
        #[prost(string, tag = 1)]
        topic: String,
        #[prost(message, repeated, tag = 2)]
        records: Vec<raftlog_client::Record>,
        #[prost(uint32, tag = 100)]
        topic_id: u32,
    }
    let mut client = tonic::client::Grpc::new(grpc::channel(&cluster.nodes[0]));
    client.ready().await.unwrap();
    let request = tonic::Request::new(Extended {
        topic: "t".into(),
        records: vec![grpc::record("a")],
        topic_id: 1,
    });
    let codec = tonic_prost::ProstCodec::<_, ()>::default();
    let answer =
        client.unary(request, "/raftlog.v1.LogService/Append".parse().unwrap(), codec).await;
    assert_eq!(grpc::failure(answer).reason(), Reason::InvalidRequest);
}
