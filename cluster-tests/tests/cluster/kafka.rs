//! The Kafka port, request by request. `cluster-tests/clients` has the real clients.

mod large_requests;
mod meanings;

use std::time::Duration;

use bytes::{Buf, Bytes};
use cluster_tests::kafka::code::*;
use cluster_tests::kafka::*;
use cluster_tests::{Cluster, NO_LIMIT, grpc, wait_for};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Message, Request};
use kafka_protocol::records::Record;
use raftlog_client::{Header, Reason, Start};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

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

/// In each version that both the node and the library have.
async fn in_every_version<R: Request>(node: &mut Connection, request: R) {
    let served = node.call(3, &ApiVersionsRequest::default()).await.unwrap().api_keys;
    let served = served.iter().find(|api| api.api_key == R::KEY).unwrap();
    for version in served.min_version.max(<R as Message>::VERSIONS.min)..=served.max_version {
        node.call(version, &request)
            .await
            .unwrap_or_else(|error| panic!("API {} in {version}: {error}", R::KEY));
    }
}

#[tokio::test]
async fn every_answer_has_the_layout_of_its_version() {
    let (_cluster, mut node) = start(1).await;
    let (node, topic, group) = (&mut node, || TopicName(text("t")), || GroupId(text("g")));
    in_every_version(node, ApiVersionsRequest::default()).await;
    in_every_version(
        node,
        MetadataRequest::default().with_topics(Some(vec![
            metadata_request::MetadataRequestTopic::default().with_name(Some(topic())),
        ])),
    )
    .await;
    in_every_version(node, InitProducerIdRequest::default()).await;
    in_every_version(node, produce_request("t", words(NO_PRODUCER, "a"))).await;
    in_every_version(node, fetch_request("t", &[0, 0])).await;
    let listed = list_offsets_request::ListOffsetsTopic::default()
        .with_name(topic())
        .with_partitions(vec![Default::default()]);
    in_every_version(node, ListOffsetsRequest::default().with_topics(vec![listed])).await;
    in_every_version(node, FindCoordinatorRequest::default()).await;

    let (member, _) = node.join("g", text("")).await.unwrap().unwrap();
    in_every_version(node, DescribeGroupsRequest::default().with_groups(vec![group()])).await;
    in_every_version(node, join_request("g", member)).await;
    in_every_version(node, SyncGroupRequest::default().with_group_id(group())).await;
    in_every_version(node, HeartbeatRequest::default().with_group_id(group())).await;
    in_every_version(node, LeaveGroupRequest::default().with_group_id(group())).await;
    let committed = offset_commit_request::OffsetCommitRequestTopic::default()
        .with_name(topic())
        .with_partitions(vec![Default::default()]);
    in_every_version(
        node,
        OffsetCommitRequest::default().with_group_id(group()).with_topics(vec![committed]),
    )
    .await;
    let fetched = offset_fetch_request::OffsetFetchRequestTopic::default()
        .with_name(topic())
        .with_partition_indexes(vec![0]);
    in_every_version(
        node,
        OffsetFetchRequest::default().with_group_id(group()).with_topics(Some(vec![fetched])),
    )
    .await;
    in_every_version(node, ListGroupsRequest::default()).await;
    in_every_version(node, DeleteGroupsRequest::default().with_groups_names(vec![group()])).await;

    let described = describe_configs_request::DescribeConfigsResource::default()
        .with_resource_type(2)
        .with_resource_name(text("t"));
    in_every_version(node, DescribeConfigsRequest::default().with_resources(vec![described])).await;
    in_every_version(node, AlterConfigsRequest::default().with_resources(vec![Default::default()]))
        .await;
    in_every_version(
        node,
        IncrementalAlterConfigsRequest::default().with_resources(vec![Default::default()]),
    )
    .await;
    in_every_version(node, CreateTopicsRequest::default().with_topics(vec![Default::default()]))
        .await;
    in_every_version(
        node,
        CreatePartitionsRequest::default().with_topics(vec![Default::default()]),
    )
    .await;
    let truncated = delete_records_request::DeleteRecordsTopic::default()
        .with_name(topic())
        .with_partitions(vec![Default::default()]);
    in_every_version(node, DeleteRecordsRequest::default().with_topics(vec![truncated])).await;
    in_every_version(node, DeleteTopicsRequest::default().with_topic_names(vec![topic()])).await;
}

#[tokio::test]
async fn a_version_of_api_versions_that_is_too_new_is_refused_in_the_oldest_layout() {
    let (_cluster, mut node) = start(1).await;
    node.send(4, &ApiVersionsRequest::default()).await.unwrap();
    assert_eq!(
        node.receive::<ApiVersionsRequest>(0).await.unwrap().error_code,
        UNSUPPORTED_VERSION
    );
}

#[tokio::test]
async fn a_producers_sequence_wraps_around() {
    let (cluster, mut node) = start(2).await;
    let before_the_wrap = words((7, 0, i32::MAX), "a");
    assert_eq!(node.produce("t", before_the_wrap.clone()).await, Ok(0));
    assert_eq!(node.produce("t", words((7, 0, 0), "b c")).await, Ok(1));
    assert_eq!(node.produce("t", before_the_wrap).await, Ok(0));
    assert_eq!(cluster.run("read t", "").await.ok(), "a\nb\nc\n");
}

#[tokio::test]
async fn a_batch_that_skips_a_sequence_is_refused_even_in_a_new_epoch() {
    let (cluster, mut node) = start(2).await;
    assert_eq!(node.produce("t", words((7, 0, 0), "a b")).await, Ok(0));
    assert_eq!(
        node.produce("t", words((7, 0, 3), "skips")).await,
        Err(OUT_OF_ORDER_SEQUENCE_NUMBER)
    );
    assert_eq!(
        node.produce("t", words((7, 1, 2), "not at 0")).await,
        Err(OUT_OF_ORDER_SEQUENCE_NUMBER)
    );
    assert_eq!(cluster.run("read t", "").await.ok(), "a\nb\n");
}

#[tokio::test]
async fn a_new_epoch_fences_the_old_one_through_a_cleaning_and_a_restart() {
    let (mut cluster, mut node) = start(3).await;
    assert_eq!(node.produce("t", words((7, 0, 0), "a b")).await, Ok(0));
    assert_eq!(node.produce("t", words((7, 1, 0), "c")).await, Ok(2));

    cluster.run("clean", "").await.ok();
    cluster.kill_all();
    cluster.start_all().await;
    let mut node = Connection::to(&cluster.nodes[0]).await;
    assert_eq!(node.produce("t", words((7, 0, 2), "fenced")).await, Err(INVALID_PRODUCER_EPOCH));
    assert_eq!(node.produce("t", words((7, 1, 0), "c")).await, Ok(2));
    assert_eq!(cluster.run("read t", "").await.ok(), "a\nb\nc\n");
}

#[tokio::test]
async fn a_retry_that_is_too_old_to_recognise_ends_its_producers_epoch() {
    let (_cluster, mut node) = start(1).await;
    for sequence in 0..=raftlog_proto::limits::PRODUCER_BATCHES as i32 {
        node.produce("t", words((7, 0, sequence), "a")).await.unwrap();
    }
    assert_eq!(node.produce("t", words((7, 0, 0), "a")).await, Err(UNKNOWN_SERVER_ERROR));
    assert_eq!(
        node.produce("t", words((7, 0, 0), "the next batch")).await,
        Err(OUT_OF_ORDER_SEQUENCE_NUMBER)
    );
}

#[tokio::test]
async fn no_batch_overtakes_a_new_producers_first_one() {
    let (cluster, mut node) = start(1).await;
    let mut mangled = words((7, 0, 0), "a").to_vec();
    *mangled.last_mut().unwrap() ^= 1;
    assert_eq!(node.produce("t", mangled.into()).await, Err(CORRUPT_MESSAGE));
    assert_eq!(node.produce("t", words((7, 0, 1), "b")).await, Err(OUT_OF_ORDER_SEQUENCE_NUMBER));
    assert_eq!(node.produce("t", words((7, 0, 0), "a")).await, Ok(0));
    assert_eq!(node.produce("t", words((7, 0, 1), "b")).await, Ok(1));
    assert_eq!(cluster.nodes[0].metric("raftlog_append_seconds_count").await, Some(2.0));
}

#[tokio::test]
async fn a_batch_creates_no_topic() {
    let (cluster, mut node) = start(1).await;
    assert_eq!(
        node.produce("absent", words(NO_PRODUCER, "a")).await,
        Err(UNKNOWN_TOPIC_OR_PARTITION)
    );
    assert_eq!(cluster.client().topics().await.unwrap().len(), 1);
}

#[tokio::test]
async fn with_acks_0_a_batch_is_stored_with_no_answer() {
    let (_cluster, mut node) = start(1).await;
    node.send(8, &produce_request("t", words(NO_PRODUCER, "a")).with_acks(0)).await.unwrap();
    assert_eq!(offset_at(&mut node, LATEST).await.0, 1);
}

#[tokio::test]
async fn with_acks_0_an_error_closes_the_connection() {
    let (cluster, mut node) = start(1).await;
    node.send(8, &produce_request("absent", words(NO_PRODUCER, "a")).with_acks(0)).await.unwrap();
    assert!(node.is_closed().await);
    assert_eq!(cluster.client().topics().await.unwrap().len(), 1);
}

/// A record with its own time, a header that has a reserved name, and a header with no value.
fn odd_record() -> Record {
    let headers = [(text("raftlog:tombstone"), Some("mine".into())), (text("null"), None)].into();
    Record { key: Some("k".into()), timestamp: 42, headers, ..record("from Kafka") }
}

#[tokio::test]
async fn a_kafka_record_comes_back_with_its_own_time_and_headers() {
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

#[tokio::test]
async fn a_time_finds_the_first_retained_record_whose_event_time_is_no_earlier() {
    let (cluster, mut node) = start(1).await;
    let far_ahead = 1 << 50;
    for times in [vec![100; 20_000], vec![300, 200], vec![far_ahead], vec![400]] {
        let records = times.into_iter().map(|timestamp| Record { timestamp, ..record("") });
        node.produce("t", batch(NO_PRODUCER, records)).await.unwrap();
    }
    cluster.run("clean", "").await.ok();
    for (time_ms, found) in
        [(0, (0, 100)), (101, (20_000, 300)), (301, (20_002, far_ahead)), (far_ahead + 1, (-1, -1))]
    {
        assert_eq!(offset_at(&mut node, time_ms).await, found, "at {time_ms}");
    }
    cluster.run("topic truncate t --before 20003 --yes", "").await.ok();
    assert_eq!(offset_at(&mut node, 301).await, (20_003, 400));
}

#[tokio::test]
async fn a_truncation_moves_the_earliest_offset_that_can_be_fetched() {
    let (cluster, mut node) = start(1).await;
    node.produce("t", words(NO_PRODUCER, "a b c")).await.unwrap();
    cluster.run("topic truncate t --before 2 --yes", "").await.ok();
    assert_eq!(offset_at(&mut node, EARLIEST).await.0, 2);
    assert_eq!(node.fetch(&fetch_request("t", &[0])).await[0].error_code, OFFSET_OUT_OF_RANGE);
}

#[tokio::test]
async fn a_fetch_waits_for_enough_in_any_partition() {
    let (cluster, mut node) = start(3).await;
    cluster.run("topic update t --partitions 2", "").await.ok();
    let request = fetch_request("t", &[0, 0]).with_min_bytes(1000).with_max_wait_ms(30_000);
    node.send(11, &request).await.unwrap();
    cluster.run("append t --partition 1 --key kept", "little").await.ok();
    cluster.run("append t --partition 1 --key erased", "x".repeat(1000)).await.ok();
    let fetched =
        timeout(Duration::from_secs(20), node.receive::<FetchRequest>(11)).await.unwrap().unwrap();
    assert_eq!(
        Vec::from_iter(fetched.responses[0].partitions.iter().map(|it| records(it).len())),
        [0, 2]
    );
}

/// The topic `t` has records at the offsets 0 and 1, and then a gap up to its end at 5.
async fn with_a_gap_at_the_end() -> (Cluster, Connection) {
    let (cluster, node) = start(1).await;
    cluster.run("append t --key kept", "a\nb").await.ok();
    cluster.run("append t --key erased", "c\nd\ne").await.ok();
    cluster.run("topic erase t --key erased --yes", "").await.ok();
    (cluster, node)
}

#[tokio::test]
async fn a_fetch_in_a_gap_at_the_end_gets_a_marker_that_its_client_does_not_deliver() {
    let (_cluster, mut node) = with_a_gap_at_the_end().await;
    // kafka-go's reader sends version 10, and delivers markers unless they are before its offset.
    for (version, offset) in [(11, 4), (10, 1)] {
        let mut response = node.call(version, &fetch_request("t", &[2])).await.unwrap();
        let gap = response.responses.remove(0).partitions.remove(0);
        let found =
            Vec::from_iter(records(&gap).iter().map(|marker| (marker.control, marker.offset)));
        assert_eq!(found, [(true, offset)]);
        let last_offset_delta = (&gap.records.unwrap()[23..]).get_i32();
        assert_eq!(offset + i64::from(last_offset_delta) + 1, gap.high_watermark);
    }
}

/// kafka-python 2.0 sends version 4, and delivers any marker.
#[tokio::test]
async fn a_fetch_of_version_4_in_a_gap_at_the_end_waits_for_the_next_record() {
    let (cluster, mut node) = with_a_gap_at_the_end().await;
    let waiting = fetch_request("t", &[2]).with_min_bytes(1).with_max_wait_ms(60_000);
    let (response, appended) = tokio::join!(node.call(4, &waiting), cluster.run("append t", "f"));
    appended.ok();
    let after_the_gap = records(&response.unwrap().responses[0].partitions[0]);
    assert_eq!(Vec::from_iter(after_the_gap.iter().map(|record| record.offset)), [5]);
}

#[tokio::test]
async fn partitions_take_turns_when_only_one_record_fits() {
    let (cluster, mut node) = start(1).await;
    cluster.run("topic update t --partitions 2", "").await.ok();
    for partition in 0..2 {
        cluster.run(&format!("append t --partition {partition}"), "a\nb").await.ok();
    }
    let mut served = Vec::new();
    for _ in 0..2 {
        let fetched = node.fetch(&fetch_request("t", &[0, 0]).with_max_bytes(1)).await;
        served.push(Vec::from_iter(fetched.iter().map(|it| records(it).len())));
    }
    served.sort();
    assert_eq!(served, [[0, 1], [1, 0]]);
}

#[tokio::test]
async fn consumers_that_together_want_more_than_the_readers_budget_all_get_records() {
    let (cluster, _) = start(1).await;
    cluster.run("topic update t --partitions 16", "").await.ok();
    for partition in 0..16 {
        cluster.run(&format!("append t --partition {partition}"), "x".repeat(900_000)).await.ok();
    }
    let consume = async |_| {
        let fetched =
            Connection::to(&cluster.nodes[0]).await.fetch(&fetch_request("t", &[0; 16])).await;
        assert!(fetched.iter().all(|partition| partition.error_code == NONE));
        assert!(fetched.iter().any(|partition| !records(partition).is_empty()));
    };
    futures_util::future::join_all((0..12).map(consume)).await;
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
        Vec::from_iter(metadata.brokers.iter().map(|it| it.node_id)),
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

#[tokio::test]
async fn a_batch_that_can_never_be_stored_is_refused_without_stopping_its_producer() {
    let (_cluster, mut node) = start(1).await;
    let long_key = Record { key: Some(vec![0; 40_000].into()), ..record("a") };
    let transactional = Record { transactional: true, ..record("a") };
    for (bad, code) in [
        (batch((2, 0, 0), [long_key]), INVALID_RECORD),
        (batch(NO_PRODUCER, [record(vec![0; 5 << 20])]), MESSAGE_TOO_LARGE),
        (batch((1, 0, 0), [transactional]), TRANSACTIONAL_ID_AUTHORIZATION_FAILED),
    ] {
        assert_eq!(node.produce("t", bad).await, Err(code));
    }
    assert_eq!(node.produce("t", words((2, 0, 1), "a")).await, Ok(0));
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
