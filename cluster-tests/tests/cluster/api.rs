//! The gRPC contract, as a user's own client meets it.

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Node, wait_for, wait_until};
use prost::Message;
use raftlog_proto::v1::*;
use raftlog_proto::{CLUSTER_ID_KEY, Failure, Outcome, Reason};
use tonic::Code;

#[tokio::test]
async fn an_append_through_any_node_gets_the_leaders_whole_answer() {
    let cluster = Cluster::of(2).start().await;
    let leader = &cluster.nodes[cluster.leader().await];
    for (number, node) in (0..).zip(&cluster.nodes) {
        let answer = append(&connect(node), produced("p", number, batch("t", "x"))).await.unwrap();
        assert_eq!(
            (answer.first_offset, answer.duplicate, answer.flushed),
            (Some(number), false, true)
        );
        assert_eq!(answer.leader, leader.address);
        let timings = answer.timings.unwrap();
        assert!(timings.queue_us > 0 && timings.flush_us > 0, "{timings:?}");
    }
}

#[tokio::test]
async fn an_answer_or_a_refusal_from_any_node_names_the_cluster() {
    let cluster = Cluster::of(2).start().await;
    let cluster_id = cluster.client().status().await.unwrap().cluster_id;
    for (number, node) in (0..).zip(&cluster.nodes) {
        let mut log = connect(node);
        let answer = log.append(produced("p", number, batch("t", "x"))).await.unwrap();
        assert_eq!(answer.metadata().get(CLUSTER_ID_KEY).unwrap(), &cluster_id);

        let refused = log.append(produced("p", 9, batch("t", "x"))).await.unwrap_err();
        assert_eq!(refused.metadata().get(CLUSTER_ID_KEY).unwrap(), &cluster_id);
        assert_eq!(failure::<()>(Err(refused)).reason(), Reason::SequenceMismatch);
    }
}

#[tokio::test]
async fn every_call_on_every_node_sees_what_another_acknowledged() {
    let cluster = Cluster::of(3).start().await;
    for (number, node) in (0..).zip(&cluster.nodes) {
        append(&connect(node), produced("p", number, batch("t", &node.name))).await.unwrap();

        let mut other = connect(&cluster.nodes[(number as usize + 1) % 3]);
        let page = other.read(from("t", number)).await.unwrap().into_inner();
        assert_eq!((words(&page.records), page.end_offset), (node.name.clone(), number + 1));
        let topic = Topic { name: "t".into(), first_offset: 0, end_offset: number + 1 };
        let request = DescribeTopicRequest { topic: "t".into(), ..Default::default() };
        let described = other.describe_topic(request).await.unwrap().into_inner();
        assert_eq!(described.topic, Some(topic.clone()));
        let listed = other.list_topics(ListTopicsRequest::default()).await.unwrap().into_inner();
        assert_eq!(listed.topics, [topic]);
        let request = DescribeProducerRequest { topic: "t".into(), producer_id: "p".into() };
        let producer = other.describe_producer(request).await.unwrap().into_inner();
        assert_eq!(producer.next_sequence, number + 1);
    }
}

#[tokio::test]
async fn a_stream_keeps_its_order_up_to_its_first_failure() {
    let cluster = Cluster::of(3).start().await;
    for node in &cluster.nodes {
        let (requests, mut answers) = append_stream(&connect(node)).await;
        let numbers: Vec<String> = (0..300).map(|number| number.to_string()).collect();
        for number in &numbers {
            requests.send(batch(&node.name, number)).await.unwrap();
        }
        requests.send(batch(&node.name, "")).await.unwrap();
        for offset in 0..300 {
            assert_eq!(answers.message().await.unwrap().unwrap().first_offset, Some(offset));
        }
        assert_eq!(failure(answers.message().await).reason(), Reason::InvalidRequest);
        assert_eq!(words(&node.records(&node.name).await), numbers.join(" "));
    }
}

#[tokio::test]
async fn a_stream_that_its_client_closes_is_answered_before_it_ends() {
    let cluster = Cluster::of(2).start().await;
    for (offset, node) in (0..).zip(&cluster.nodes) {
        let (requests, mut answers) = append_stream(&connect(node)).await;
        requests.send(batch("t", "last")).await.unwrap();
        drop(requests);
        assert_eq!(answers.message().await.unwrap().unwrap().first_offset, Some(offset));
        assert_eq!(answers.message().await.unwrap(), None);
    }
}

#[tokio::test]
async fn records_come_back_whole_up_to_every_limit() {
    let cluster = Cluster::of(3).start().await;
    let follower = &cluster.nodes[cluster.follower().await];
    let largest = Record {
        value: vec![7; 4 << 20].into(),
        key: vec![0xff; 1024].into(),
        tag: "é".repeat(127) + "x",
        headers: vec![Header { name: "n".into(), value: vec![0; (64 << 10) - 1].into() }],
    };
    let topic = "../".repeat(85);
    let mut full =
        AppendRequest { records: vec![largest, record(vec![1; 3 << 20])], ..batch(&topic, "") };
    full.records[1] = record(vec![1; (3 << 20) + (8 << 20) - full.encoded_len()]);
    assert_eq!(full.encoded_len(), 8 << 20);
    let empties = AppendRequest { records: vec![Record::default(); 10_000], ..batch(&topic, "") };

    let mut expected = Vec::new();
    for request in [full.clone(), empties, full.clone(), full] {
        expected.extend(request.records.clone());
        append(&connect(follower), request).await.unwrap();
    }
    for node in &cluster.nodes {
        let records = node.records(&topic).await.into_iter().map(|stored| stored.record.unwrap());
        assert!(records.eq(expected.iter().cloned()));
    }
}

#[tokio::test]
async fn a_bad_append_is_refused_before_it_is_logged() {
    let cluster = Cluster::of(1).start().await;
    let log = connect(&cluster.nodes[0]);
    let written = async || cluster.client().status().await.unwrap().nodes[0].written_index;
    let before = written().await;
    let with = |records| AppendRequest { records, ..batch("t", "") };
    let one = |record| with(vec![Record::default(), record]);
    let bytes = |count| bytes::Bytes::from(vec![0; count]);
    let headers = vec![Header { name: "n".into(), value: bytes(32 << 10) }; 2];
    for (request, field, limit) in [
        (batch("", "x"), "topic", None),
        (batch("a\tb", "x"), "topic", None),
        (batch("t", ""), "records", None),
        (produced("", 0, batch("t", "x")), "producer.id", None),
        (AppendRequest { ack: 9, ..batch("t", "x") }, "ack", None),
        (
            AppendRequest { expected_offset: Some(0), ack: 2, ..batch("t", "x") },
            "expected_offset",
            None,
        ),
        (
            AppendRequest { expected_offset: Some(0), deliver_at_ms: Some(0), ..batch("t", "x") },
            "expected_offset",
            None,
        ),
        (
            AppendRequest { deliver_at_ms: Some(i64::MAX), ..batch("t", "x") },
            "deliver_at_ms",
            Some(30 * 86_400_000_u64),
        ),
        (batch(&"t".repeat(256), "x"), "topic", Some(255)),
        (one(record(bytes((4 << 20) + 1))), "value", Some(4 << 20)),
        (one(Record { key: bytes(1025), ..Record::default() }), "key", Some(1024)),
        (one(Record { tag: "t".repeat(256), ..Record::default() }), "tag", Some(255)),
        (one(Record { headers, ..Record::default() }), "headers", Some(64 << 10)),
        (with(vec![Record::default(); 10_001]), "records", Some(10_000)),
        (with(vec![record(bytes(3 << 20)); 3]), "batch", Some(8 << 20)),
    ] {
        let refusal = failure(append(&log, request).await);
        let reason = if limit.is_some() { Reason::TooLarge } else { Reason::InvalidRequest };
        assert_eq!((refusal.reason(), refusal.get("field")), (reason, Some(field)));
        assert_eq!(refusal.outcome(), Outcome::NotWritten);
        let limit = limit.map(|limit| limit.to_string());
        assert_eq!(refusal.get("limit"), limit.as_deref());
        assert!(refusal.to_string().contains(&limit.unwrap_or_default()), "{refusal}");
    }
    let past_the_transport = append(&log, with(vec![record(bytes(3 << 20)); 6])).await.unwrap_err();
    assert_eq!(past_the_transport.code(), Code::ResourceExhausted);
    assert_eq!(written().await, before);
    assert_eq!(append(&log, batch("t", "good")).await.unwrap().first_offset, Some(0));
}

#[tokio::test]
async fn a_field_from_a_newer_api_is_refused() {
    #[derive(Clone, Message)]
    struct Newer {
        #[prost(string, tag = 1)]
        topic: String,
        #[prost(message, repeated, tag = 2)]
        records: Vec<Record>,
        #[prost(bool, tag = 99)]
        novelty: bool,
    }
    let cluster = Cluster::of(1).start().await;
    let mut grpc = tonic::client::Grpc::new(channel(&cluster.nodes[0]));
    grpc.ready().await.unwrap();
    let request = Newer { topic: "t".into(), records: vec![record("x")], novelty: true };
    let path = "/raftlog.v1.LogService/Append".parse().unwrap();
    let codec = tonic_prost::ProstCodec::<Newer, AppendResponse>::default();
    let refusal = failure(grpc.unary(tonic::Request::new(request), path, codec).await);
    assert!(refusal.to_string().contains("field 99"), "{refusal}");
}

#[tokio::test]
async fn a_producers_retry_is_told_from_its_mistakes() {
    let cluster = Cluster::of(1).start().await;
    let log = connect(&cluster.nodes[0]);
    append(&log, batch("t", "other")).await.unwrap();
    let first = produced("p", 0, batch("t", "a b"));
    append(&log, first.clone()).await.unwrap();
    let retried = append(&log, first.clone()).await.unwrap();
    assert_eq!((retried.first_offset, retried.duplicate), (Some(1), true));

    let mut other_tag = first;
    other_tag.records[1].tag = "x".into();
    for (request, reason, outcome, next) in [
        (other_tag, Reason::SequenceMismatch, Outcome::NotWritten, "2"),
        (produced("p", 0, batch("t", "ab")), Reason::SequenceMismatch, Outcome::NotWritten, "2"),
        (produced("p", 3, batch("t", "c")), Reason::SequenceMismatch, Outcome::NotWritten, "2"),
        (produced("q", 1, batch("t", "c")), Reason::SequenceTooOld, Outcome::Unknown, "0"),
    ] {
        let refusal = failure(append(&log, request).await);
        assert_eq!((refusal.reason(), refusal.outcome()), (reason, outcome));
        assert_eq!(refusal.get("next_sequence"), Some(next));
    }
    assert_eq!(words(&cluster.nodes[0].records("t").await), "other a b");
}

#[tokio::test]
async fn a_producer_is_described_by_its_next_sequence_with_the_checksum_of_its_values() {
    let cluster = Cluster::of(1).start().await;
    let mut log = connect(&cluster.nodes[0]);
    append(&log, batch("t", "other")).await.unwrap();
    append(&log, produced("p", 0, batch("t", "a b"))).await.unwrap();
    let request = DescribeProducerRequest { topic: "t".into(), producer_id: "p".into() };
    let values_crc32c = crc32c::crc32c(b"\x01\0\0\0a\x01\0\0\0b");
    let described = log.describe_producer(request).await.unwrap().into_inner();
    assert_eq!(described, DescribeProducerResponse { next_sequence: 2, values_crc32c });
}

/// The topic `t` has the records `a` to `e`, in two batches with another topic's between them.
async fn with_five_records() -> (Cluster, Log) {
    let cluster = Cluster::of(1).start().await;
    let log = connect(&cluster.nodes[0]);
    append(&log, batch("t", "a b c")).await.unwrap();
    append(&log, batch("between", "x")).await.unwrap();
    append(&log, batch("t", "d e")).await.unwrap();
    (cluster, log)
}

#[tokio::test]
async fn a_page_keeps_to_the_start_and_the_limits_of_its_request() {
    let (_cluster, mut log) = with_five_records().await;

    let local = Consistency::Local.into();
    for (request, expected, next) in [
        (ReadRequest { start: None, ..from("t", 0) }, "a b c d e", 5),
        (ReadRequest { max_records: 3, ..from("t", 1) }, "b c d", 4),
        (ReadRequest { max_bytes: 1, ..from("t", 2) }, "c", 3),
        (ReadRequest { max_bytes: u32::MAX, ..from("t", 4) }, "e", 5),
        (from("t", 5), "", 5),
        (ReadRequest { consistency: local, ..from("t", 9) }, "", 9),
    ] {
        let page = log.read(request).await.unwrap().into_inner();
        assert_eq!(
            (words(&page.records).as_str(), page.next_offset, page.end_offset),
            (expected, next, 5)
        );
    }
}

#[tokio::test]
async fn a_read_of_a_topic_that_does_not_exist_is_refused() {
    let cluster = Cluster::of(1).start().await;
    let refusal = failure(connect(&cluster.nodes[0]).read(from("t", 0)).await);
    assert_eq!(refusal.reason(), Reason::TopicNotFound);
}

#[tokio::test]
async fn a_read_past_the_end_is_refused_with_the_topics_range() {
    let (_cluster, mut log) = with_five_records().await;
    let past = failure(log.read(from("t", 6)).await);
    assert_eq!(past.reason(), Reason::OffsetOutOfRange);
    assert_eq!((past.get("first_offset"), past.get("end_offset")), (Some("0"), Some("5")));
}

#[tokio::test]
async fn a_bad_read_is_refused_with_the_name_of_its_field() {
    let (_cluster, mut log) = with_five_records().await;
    for (request, field) in [
        (from("", 0), "topic"),
        (ReadRequest { consistency: 9, ..from("t", 0) }, "consistency"),
        (ReadRequest { tags: vec!["x".repeat(256)], ..from("t", 0) }, "tags"),
    ] {
        assert_eq!(failure(log.read(request).await).get("field"), Some(field));
    }
}

#[tokio::test]
async fn an_idle_follow_shows_life_with_empty_pages() {
    let cluster = Cluster::of(1).start().await;
    let mut log = connect(&cluster.nodes[0]);
    let mut pages = log.follow(from("t", 2)).await.unwrap().into_inner();
    for _ in 0..2 {
        let idle = pages.message().await.unwrap().unwrap();
        assert_eq!((idle.records.len(), idle.next_offset), (0, 2));
    }
}

#[tokio::test]
async fn a_follow_waits_until_its_topic_has_its_offset() {
    let cluster = Cluster::of(1).start().await;
    let mut log = connect(&cluster.nodes[0]);
    let mut pages = log.follow(from("t", 2)).await.unwrap().into_inner();
    append(&log, batch("t", "a")).await.unwrap();
    append(&log, batch("t", "b c d")).await.unwrap();
    let page = loop {
        match pages.message().await.unwrap().unwrap() {
            page if page.records.is_empty() => {}
            page => break page,
        }
    };
    assert_eq!((words(&page.records).as_str(), page.next_offset), ("c d", 4));
}

#[tokio::test]
async fn topics_are_listed_in_pages_by_name() {
    let cluster = Cluster::of(1).start().await;
    let mut log = connect(&cluster.nodes[0]);
    for topic in ["d", "b", "a", "c"] {
        append(&log, batch(topic, "x")).await.unwrap();
    }
    let mut request = ListTopicsRequest { page_size: 2, page_token: String::new() };
    for (expected, is_last) in [(["a", "b"], false), (["c", "d"], true)] {
        let page = log.list_topics(request.clone()).await.unwrap().into_inner();
        assert!(page.topics.iter().map(|topic| &topic.name).eq(expected));
        assert_eq!(page.next_page_token.is_empty(), is_last);
        request.page_token = page.next_page_token;
    }
}

/// Begins requests that never end, until they hold the whole budget of bytes in flight. Returns
/// those requests, and the refusal of an append that came after them.
async fn spend_the_budget(node: &Node) -> (Vec<impl Sized + use<>>, Failure) {
    let log = connect(node);
    let mut stalled = Vec::new();
    for _ in 0..16 {
        stalled.push(begin_append(node, (4 << 20) - 2048).await);
    }
    let probe = async || append(&log, batch("probe", "x")).await.err();
    let refusal = wait_for("the budget to be spent", probe).await;
    (stalled, failure::<()>(Err(refusal)))
}

#[tokio::test]
async fn past_the_bytes_in_flight_a_unary_call_is_refused() {
    let cluster = Cluster::of(1).start().await;
    let (_stalled, refusal) = spend_the_budget(&cluster.nodes[0]).await;
    assert_eq!((refusal.reason(), refusal.outcome()), (Reason::Overloaded, Outcome::NotWritten));
}

#[tokio::test]
async fn past_the_bytes_in_flight_a_stream_waits_for_room() {
    let mut cluster = Cluster::of(1).start().await;
    let mut log = connect(&cluster.nodes[0]);
    let (stalled, _) = spend_the_budget(&cluster.nodes[0]).await;
    let (requests, mut answers) = append_stream(&log).await;
    requests.send(batch("t", "waiting")).await.unwrap();
    assert_eq!(failure(log.read(from("t", 0)).await).reason(), Reason::TopicNotFound);
    drop(stalled);
    assert_eq!(answers.message().await.unwrap().unwrap().first_offset, Some(0));
    cluster.nodes[0].stop().await;
}

#[tokio::test]
async fn pages_shrink_only_while_readers_that_take_nothing_hold_the_budget() {
    let cluster = Cluster::of(1).start().await;
    let mut log = connect(&cluster.nodes[0]);
    for _ in 0..5 {
        let records = vec![record(vec![0; 1000]); 4000];
        append(&log, AppendRequest { records, ..batch("t", "") }).await.unwrap();
    }
    let large = ReadRequest { max_bytes: 8 << 20, ..from("t", 0) };
    let mut page_size = async || log.read(large.clone()).await.unwrap().get_ref().encoded_len();
    assert!(page_size().await > 8_000_000);
    let mut stopped = Vec::new();
    for _ in 0..12 {
        stopped.push(connect(&cluster.nodes[0]).follow(large.clone()).await.unwrap());
    }
    wait_until("small pages", async || (7000..8500).contains(&page_size().await)).await;
    drop(stopped);
    wait_until("large pages", async || page_size().await > 8_000_000).await;
}

#[tokio::test]
async fn an_unknown_call_is_unimplemented_whatever_its_body() {
    let cluster = Cluster::of(1).start().await;
    let mut grpc = tonic::client::Grpc::new(channel(&cluster.nodes[0]));
    for (messages, bytes) in [(0, 0), (1, 1), (2, 1), (1, 1 << 20)] {
        grpc.ready().await.unwrap();
        let request = tonic::Request::new(tokio_stream::iter(vec![vec![0_u8; bytes]; messages]));
        let path = "/raftlog.v1.LogService/Later".parse().unwrap();
        let answer =
            grpc.client_streaming(request, path, tonic_prost::ProstCodec::<_, ()>::default());
        assert_eq!(answer.await.unwrap_err().code(), tonic::Code::Unimplemented);
    }
}
