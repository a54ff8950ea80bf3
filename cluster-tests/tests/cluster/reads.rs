//! Finding records by key, time and tag, on any node.

use std::collections::HashMap;

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, NO_LIMIT, Node, wait_until};
use raftlog_client::Start;
use raftlog_proto::v1::{AppendRequest, ReadRequest, read_request};

#[tokio::test]
async fn a_key_is_found_newest_first_despite_a_collision_a_rejoin_and_retention() {
    let mut seen = HashMap::new();
    let mut names = (0..).map(|_| format!("{:x}", rand::random::<u64>()));
    let collides =
        |name: String| Some((seen.insert(crc32c::crc32c(name.as_bytes()), name.clone())?, name));
    let (key, twin) = names.find_map(collides).unwrap();

    let mut cluster = Cluster::of(3).start().await;
    let log = connect(&cluster.nodes[0]);
    for round in 0..3 {
        cluster.roll().await;
        let mut records = vec![keyed(&key, round), keyed("", "keyless")];
        records.extend(vec![keyed(&twin, "twin"); 300]);
        for topic in ["t", "other"] {
            append(&log, AppendRequest { records: records.clone(), ..batch(topic, "") })
                .await
                .unwrap();
        }
    }
    cluster.nodes[1].wipe();
    cluster.start_all().await;
    for client in cluster.nodes.iter().map(Node::client) {
        assert_eq!(words(&client.find("t", &key, None, NO_LIMIT).await.unwrap()), "2 1 0");
        assert_eq!(words(&client.find("t", &key, Some(604), 1).await.unwrap()), "1");
        assert_eq!(client.find("t", &twin, None, NO_LIMIT).await.unwrap().len(), 900);
        assert_eq!(client.find("t", "absent", None, NO_LIMIT).await.unwrap(), []);
    }
    for node in &mut cluster.nodes {
        node.configure("retention.max_size = '30MB'").await;
    }
    wait_until("the oldest to expire", async || {
        cluster.run(&format!("find t {key}"), "").await.ok() == "2\n1\n"
    })
    .await;
}

#[tokio::test]
async fn a_read_starts_at_a_time_or_from_the_end_across_segments() {
    let cluster = Cluster::of(1).start().await;
    let client = cluster.client();
    for words in ["a b", "c", "d e"] {
        cluster.run("append t --tag x", words.replace(' ', "\n")).await.ok();
        cluster.roll().await;
    }
    let time = cluster.nodes[0].records("t").await[2].timestamp_ms;
    for (start, expected, next) in [
        (Start::TimestampMs(i64::MIN), "a b c d e", 5),
        (Start::TimestampMs(time), "c d e", 5),
        (Start::TimestampMs(time + 1), "d e", 5),
        (Start::TimestampMs(i64::MAX), "", 5),
        (Start::Last(0), "", 5),
        (Start::Last(2), "d e", 5),
        (Start::Last(u64::MAX), "a b c d e", 5),
    ] {
        let page = client.read("t", start, NO_LIMIT).await.unwrap();
        assert_eq!(
            (words(&page.records), page.next_offset),
            (expected.to_owned(), next),
            "{start:?}"
        );
    }

    assert_eq!(cluster.run("read t --last 3 --count 2", "").await.ok(), "c\nd\n");
    assert_eq!(cluster.run("read t --since 1h --tag x", "").await.ok(), "a\nb\nc\nd\ne\n");
    assert_eq!(cluster.run("read t --since 2999-01-01", "").await.ok(), "");
}

#[tokio::test]
async fn a_read_for_a_rare_tag_makes_progress_through_pages_with_no_record() {
    let cluster = Cluster::of(1).start().await;
    let mut log = connect(&cluster.nodes[0]);
    cluster.fill("bench", 60).await;
    cluster.run("append bench --tag rare", "needle").await.ok();
    let rare = ReadRequest { tags: vec!["rare".into(), "x".into()], ..from("bench", 0) };
    let page = log.read(rare.clone()).await.unwrap().into_inner();
    assert!(page.records.is_empty() && (1..600).contains(&page.next_offset), "{page:?}");
    let rest = ReadRequest { start: Some(read_request::Start::Offset(page.next_offset)), ..rare };
    assert_eq!(words(&log.read(rest).await.unwrap().into_inner().records), "needle");
    assert_eq!(cluster.run("read bench --tag rare", "").await.ok(), "needle\n");
    assert_eq!(cluster.run("read bench --tag absent", "").await.ok(), "");
}

#[tokio::test]
async fn a_key_in_many_large_batches_is_found_in_several_pages() {
    let cluster = Cluster::of(1).start().await;
    let client = cluster.client();
    let producer = client.producer("t").unwrap();
    for _ in 0..12 {
        producer.send_batch(vec![keyed("k", "x"), record(vec![0; 1 << 20])]).await.unwrap();
    }
    producer.flush().await.unwrap();
    let first = client.find("t", "k", None, NO_LIMIT).await.unwrap();
    let rest = client.find("t", "k", Some(first.last().unwrap().offset), NO_LIMIT).await.unwrap();
    assert_eq!((first.len(), rest.len()), (8, 4));
}
