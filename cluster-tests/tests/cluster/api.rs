//! The gRPC contract, as a user's own client meets it.

use cluster_tests::Cluster;
use cluster_tests::grpc::*;
use prost::Message;
use raftlog_proto::v1::*;
use raftlog_proto::{CLUSTER_ID_KEY, Outcome, Reason};
use tonic::Code;

#[tokio::test]
async fn every_call_on_every_node_sees_what_another_acknowledged() {
    let cluster = Cluster::of(3).start().await;
    let leader = &cluster.nodes[cluster.leader().await];
    let cluster_id = cluster.client().status().await.unwrap().cluster_id;
    for (number, node) in (0..).zip(&cluster.nodes) {
        let answer =
            connect(node).append(produced("p", number, batch("t", &node.name))).await.unwrap();
        assert_eq!(answer.metadata().get(CLUSTER_ID_KEY).unwrap(), &cluster_id);
        let answer = answer.into_inner();
        assert_eq!(
            (answer.first_offset, answer.duplicate, answer.flushed),
            (Some(number), false, true)
        );
        assert_eq!(answer.leader, leader.address);
        let timings = answer.timings.unwrap();
        assert!(timings.queue_us > 0 && timings.flush_us > 0, "{timings:?}");

        let mut other = connect(&cluster.nodes[(number as usize + 1) % 3]);
        let page = other.read(from("t", number)).await.unwrap().into_inner();
        assert_eq!((words(&page.records), page.end_offset), (node.name.clone(), number + 1));
        let topic = Topic { name: "t".into(), first_offset: 0, end_offset: number + 1 };
        let request = DescribeTopicRequest { topic: "t".into(), ..Default::default() };
        assert_eq!(
            other.describe_topic(request).await.unwrap().into_inner().topic,
            Some(topic.clone())
        );
        let listed = other.list_topics(ListTopicsRequest::default()).await.unwrap().into_inner();
        assert_eq!(listed.topics, [topic]);
        let request = DescribeProducerRequest { topic: "t".into(), producer_id: "p".into() };
        assert_eq!(
            other.describe_producer(request).await.unwrap().get_ref().next_sequence,
            number + 1
        );

        let refused = other.append(produced("p", 9, batch("t", "x"))).await.unwrap_err();
        assert_eq!(refused.metadata().get(CLUSTER_ID_KEY).unwrap(), &cluster_id);
        assert_eq!(failure::<()>(Err(refused)).reason(), Reason::SequenceMismatch);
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

        let (requests, mut answers) = append_stream(&connect(node)).await;
        requests.send(batch(&node.name, "last")).await.unwrap();
        drop(requests);
        assert_eq!(answers.message().await.unwrap().unwrap().first_offset, Some(300));
        assert_eq!(answers.message().await.unwrap(), None);
    }
}

#[tokio::test]
async fn records_come_back_whole_up_to_every_limit() {
    let cluster = Cluster::of(3).start().await;
    let follower = &cluster.nodes[cluster.others(cluster.leader().await)[0]];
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
    let mut log = connect(&cluster.nodes[0]);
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

    let request = DescribeProducerRequest { topic: "t".into(), producer_id: "p".into() };
    let values_crc32c = crc32c::crc32c(b"\x01\0\0\0a\x01\0\0\0b");
    let described = log.describe_producer(request).await.unwrap().into_inner();
    assert_eq!(described, DescribeProducerResponse { next_sequence: 2, values_crc32c });
}

#[tokio::test]
async fn a_page_keeps_its_limits_and_the_edges_of_a_topic_are_as_the_contract_says() {
    let cluster = Cluster::of(1).start().await;
    let log = connect(&cluster.nodes[0]);
    let read = async |request| log.clone().read(request).await.map(tonic::Response::into_inner);
    assert_eq!(failure(read(from("t", 0)).await).reason(), Reason::TopicNotFound);
    append(&log, batch("t", "a b c")).await.unwrap();
    append(&log, batch("between", "x")).await.unwrap();
    append(&log, batch("t", "d e")).await.unwrap();

    let local = Consistency::Local.into();
    for (request, expected, next) in [
        (ReadRequest { start: None, ..from("t", 0) }, "a b c d e", 5),
        (ReadRequest { max_records: 3, ..from("t", 1) }, "b c d", 4),
        (ReadRequest { max_bytes: 1, ..from("t", 2) }, "c", 3),
        (ReadRequest { max_bytes: u32::MAX, ..from("t", 4) }, "e", 5),
        (from("t", 5), "", 5),
        (ReadRequest { consistency: local, ..from("t", 9) }, "", 9),
    ] {
        let page = read(request).await.unwrap();
        assert_eq!(
            (words(&page.records).as_str(), page.next_offset, page.end_offset),
            (expected, next, 5)
        );
    }
    let past = failure(read(from("t", 6)).await);
    assert_eq!(past.reason(), Reason::OffsetOutOfRange);
    assert_eq!((past.get("first_offset"), past.get("end_offset")), (Some("0"), Some("5")));

    for (request, field) in [
        (from("", 0), "topic"),
        (ReadRequest { consistency: 9, ..from("t", 0) }, "consistency"),
        (ReadRequest { tags: vec!["x".repeat(256)], ..from("t", 0) }, "tags"),
    ] {
        assert_eq!(failure(read(request).await).get("field"), Some(field));
    }
}

#[tokio::test]
async fn follow_waits_for_its_topic_and_its_offset_and_shows_life_while_idle() {
    let cluster = Cluster::of(1).start().await;
    let mut log = connect(&cluster.nodes[0]);
    let mut pages = log.follow(from("t", 2)).await.unwrap().into_inner();
    for _ in 0..2 {
        let idle = pages.message().await.unwrap().unwrap();
        assert_eq!((idle.records.len(), idle.next_offset), (0, 2));
    }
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

#[tokio::test]
async fn past_the_bytes_in_flight_a_unary_call_is_refused_and_a_stream_is_slowed() {
    let mut cluster = Cluster::of(1).start().await;
    let leader = cluster.leader().await;
    let log = connect(&cluster.nodes[leader]);
    // Requests that have begun and do not end hold the whole budget.
    let mut stalled = Vec::new();
    for _ in 0..16 {
        stalled.push(begin_append(&cluster.nodes[leader], (4 << 20) - 2048).await);
    }
    let refusal = cluster_tests::wait_for("the budget to be spent", async || {
        append(&log, batch("probe", "x")).await.err()
    });
    let refusal = failure::<()>(Err(refusal.await));
    assert_eq!((refusal.reason(), refusal.outcome()), (Reason::Overloaded, Outcome::NotWritten));

    let (requests, mut answers) = append_stream(&log).await;
    requests.send(batch("t", "patient")).await.unwrap();
    assert_eq!(failure(log.clone().read(from("t", 0)).await).reason(), Reason::TopicNotFound);
    drop(stalled);
    assert_eq!(answers.message().await.unwrap().unwrap().first_offset, Some(0));
    cluster.nodes[leader].stop().await;
}

#[tokio::test]
async fn readers_that_take_nothing_stop_nobody() {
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
    cluster_tests::wait_until("small pages", async || (7000..8500).contains(&page_size().await))
        .await;
    drop(stopped);
    cluster_tests::wait_until("large pages", async || page_size().await > 8_000_000).await;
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
