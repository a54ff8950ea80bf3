//! Find, filter, resume, fence and schedule, through gRPC and on any node.

use std::collections::HashMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Node, wait_until};
use futures_util::future::join_all;
use raftlog_client::{Reason, Record, Start};
use raftlog_proto::v1::{AppendRequest, ReadRequest, read_request};

fn keyed(key: &str, value: impl ToString) -> Record {
    Record { key: key.to_owned().into(), ..record(value.to_string()) }
}

/// About 20 MB in another topic, which ends a segment and a run of the index.
async fn roll(cluster: &Cluster) {
    cluster.run("bench --writers 2 --batch 4 --size 100000 --records 200", "").await.ok();
}

fn now_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64
}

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
        roll(&cluster).await;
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
        assert_eq!(words(&client.find("t", &key, None, 0).await.unwrap()), "2 1 0");
        assert_eq!(words(&client.find("t", &key, Some(604), 1).await.unwrap()), "1");
        assert_eq!(client.find("t", &twin, None, 0).await.unwrap().len(), 900);
        assert_eq!(client.find("t", "absent", None, 0).await.unwrap(), []);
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
async fn reading_starts_at_a_time_or_from_the_end_and_a_rare_tag_makes_progress() {
    let cluster = Cluster::of(1).start().await;
    let (client, mut log) = (cluster.client(), connect(&cluster.nodes[0]));
    for words in ["a b", "c", "d e"] {
        cluster.run("append t --tag x", words.replace(' ', "\n")).await.ok();
        roll(&cluster).await;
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
        let page = client.read("t", start, 0).await.unwrap();
        assert_eq!(
            (words(&page.records), page.next_offset),
            (expected.to_owned(), next),
            "{start:?}"
        );
    }

    cluster.run("append bench --tag rare", "needle").await.ok();
    let rare = ReadRequest { tags: vec!["rare".into(), "x".into()], ..from("bench", 0) };
    let page = log.read(rare.clone()).await.unwrap().into_inner();
    assert!(page.records.is_empty() && (1..600).contains(&page.next_offset), "{page:?}");
    let rest = ReadRequest { start: Some(read_request::Start::Offset(page.next_offset)), ..rare };
    assert_eq!(words(&log.read(rest).await.unwrap().into_inner().records), "needle");
    assert_eq!(cluster.run("read bench --tag rare", "").await.ok(), "needle\n");
    assert_eq!(cluster.run("read bench --tag absent", "").await.ok(), "");
    assert_eq!(cluster.run("read t --last 3 --count 2", "").await.ok(), "c\nd\n");
    assert_eq!(cluster.run("read t --since 1h --tag x", "").await.ok(), "a\nb\nc\nd\ne\n");
    assert_eq!(cluster.run("read t --since 2999-01-01", "").await.ok(), "");
}

#[tokio::test]
async fn a_groups_position_moves_past_what_was_printed_and_outlives_failover_and_records() {
    let mut cluster = Cluster::of(3).start().await;
    cluster.run("append t", "a\nb\nc\nd\ne\n").await.ok();
    assert_eq!(cluster.run("read t --group g --count 2", "").await.ok(), "a\nb\n");
    let mut unwritable = cluster.command("read t --group g");
    let status = unwritable.stdout(std::fs::File::create("/dev/full").unwrap()).status().unwrap();
    assert_eq!(status.code(), Some(1));

    let leader = cluster.leader().await;
    cluster.nodes[leader].kill();
    assert_eq!(cluster.run("read t --group g --count 1", "").await.ok(), "c\n");
    let listed =
        serde_json::json!([{ "group": "g", "topic": "t", "offset": 3, "end_offset": 5, "lag": 2 }]);
    assert_eq!(cluster.run("groups --json", "").await.json(), listed);
    cluster.start_all().await;
    assert_eq!(
        cluster.nodes[leader].metric(r#"raftlog_group_lag_records{group="g",topic="t"}"#).await,
        Some(2.0)
    );

    let client = cluster.nodes[leader].client();
    for (topic, offset, reason) in
        [("t", 6, Reason::OffsetOutOfRange), ("absent", 0, Reason::TopicNotFound)]
    {
        assert_eq!(
            client.commit_offset("g", topic, offset).await.unwrap_err().reason(),
            Some(reason)
        );
    }
    client.commit_offset("g", "t", 1).await.unwrap();
    assert_eq!(client.fetch_offset("other", "t").await.unwrap(), None);

    roll(&cluster).await;
    for node in &mut cluster.nodes {
        node.configure("retention.max_size = '1MB'").await;
    }
    wait_until("a trim", async || client.describe_topic("t").await.unwrap().first_offset == 5)
        .await;
    cluster.run("append t", "f").await.ok();
    assert_eq!(client.fetch_offset("g", "t").await.unwrap(), Some(1));
    let overtaken = cluster.run("read t --group g", "").await;
    assert!(
        overtaken.ok() == "f\n" && overtaken.stderr.contains("deleted 4 records"),
        "{overtaken:?}"
    );
}

#[tokio::test]
async fn of_many_racing_writers_exactly_one_wins_and_its_retry_is_recognised() {
    let cluster = Cluster::of(3).start().await;
    let logs: Vec<Log> = cluster.nodes.iter().map(connect).collect();
    for round in 0..10 {
        let request = |writer: usize| {
            produced(
                &format!("{round}-{writer}"),
                0,
                AppendRequest { expected_offset: Some(round * 2), ..batch("t", "a b") },
            )
        };
        let answers =
            join_all((0..30).map(|writer| append(&logs[writer % 3], request(writer)))).await;
        let (won, lost): (Vec<_>, Vec<_>) =
            answers.into_iter().enumerate().partition(|(_, it)| it.is_ok());
        assert_eq!(won.len(), 1);
        for refusal in lost.into_iter().map(|(_, answer)| failure(answer)) {
            assert_eq!(
                (refusal.reason(), refusal.get("end_offset")),
                (Reason::OffsetMismatch, Some(&*(round * 2 + 2).to_string()))
            );
        }
        assert_eq!(
            append(&logs[0], request(won[0].0)).await.unwrap().first_offset,
            Some(round * 2)
        );
    }
    cluster.run("append t --expect-offset 19", "").await.assert_failed(1, "is 20, and not 19");
    cluster.run("append t --expect-offset 19", "x").await.assert_failed(1, "OFFSET_MISMATCH");
    cluster.run("append t --expect-offset 20", "x\n".repeat(25_000)).await.ok();
    assert_eq!(cluster.client().describe_topic("t").await.unwrap().end_offset, 25_020);
}

#[tokio::test]
async fn delayed_batches_come_once_in_order_and_never_early_through_a_restart() {
    let mut cluster = Cluster::of(3).start().await;
    let (log, due) = (connect(&cluster.nodes[0]), now_ms() + 3000);
    let delayed = |words, at| AppendRequest { deliver_at_ms: Some(at), ..batch("t", words) };
    for is_retry in [false, true] {
        let answer = append(&log, produced("p", 0, delayed("third", due + 1))).await.unwrap();
        assert_eq!((answer.first_offset, answer.duplicate, answer.flushed), (None, is_retry, true));
    }
    for (words, at) in [("first", due), ("second", due), ("past", 0), ("never", due + 86_400_000)] {
        append(&log, delayed(words, at)).await.unwrap();
    }
    cluster.nodes.iter_mut().for_each(Node::kill);
    cluster.start_all().await;
    let mut consumer = cluster.client().consumer("t", Start::Oldest);
    for (expected, at) in [("past", 0), ("first", due), ("second", due), ("third", due + 1)] {
        let stored = consumer.next().await.unwrap();
        assert!(now_ms() >= stored.timestamp_ms && stored.timestamp_ms >= at);
        assert_eq!(words(&[stored]), expected);
    }
    assert_eq!(cluster.nodes[0].records("t").await.len(), 4);
    assert_eq!(cluster.nodes[0].metric("raftlog_delayed_batches").await, Some(1.0));
}

#[tokio::test]
async fn retention_passes_a_pending_batch_without_dropping_it() {
    let mut cluster = Cluster::of(3).set("retention.max_size=1MB").start().await;
    let time = SystemTime::now() + Duration::from_secs(12);
    cluster.client().append_at("t", time, vec![keyed("k", "patient")]).await.unwrap();
    cluster.nodes[0].client().topics().await.unwrap();
    wait_until("a segment", async || !cluster.nodes[0].files("commitlog", "seg").is_empty()).await;
    let oldest = cluster.nodes[0].files("commitlog", "seg").remove(0);
    roll(&cluster).await;
    roll(&cluster).await;
    wait_until("its segment to go", async || !oldest.exists()).await;
    cluster.nodes[1].wipe();
    cluster.start_all().await;
    cluster.settle().await;
    cluster.run("leader transfer n2", "").await.ok();
    assert_eq!(cluster.run("read t --follow --count 1", "").await.ok(), "patient\n");
    assert_eq!(cluster.run("find t k", "").await.ok(), "patient\n");
}
