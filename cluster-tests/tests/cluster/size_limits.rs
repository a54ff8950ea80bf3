//! Only the live records of the topics that a size limit governs count toward it.

use std::time::Duration;

use cluster_tests::grpc::*;
use cluster_tests::queue::Queue;
use cluster_tests::{Cluster, TEST_TIMEOUT, wait_until};
use raftlog_proto::v1::AppendRequest;

/// With room for 3 MB, of which the topic `kept` takes one.
async fn start() -> Cluster {
    let cluster = Cluster::of(1).set("retention.max_size=3MB").start().await;
    cluster.run("topic create probe --max-size 64KiB", "").await.ok();
    grow(&cluster, "kept", "k", 10).await;
    cluster
}

/// Appends records of 100 kB, each in a batch of its own.
async fn grow(cluster: &Cluster, topic: &str, key: &str, count: usize) {
    let log = connect(&cluster.nodes[0]);
    for _ in 0..count {
        let records = vec![keyed(key, "x".repeat(100_000))];
        append(&log, AppendRequest { records, ..batch(topic, "") }).await.unwrap();
    }
}

async fn first(cluster: &Cluster, topic: &str) -> u64 {
    cluster.client().describe_topic(topic).await.unwrap().first_offset
}

/// The first offset of `kept`, once retention has looked at all that came before.
async fn lost(cluster: &Cluster) -> u64 {
    let before = first(cluster, "probe").await;
    grow(cluster, "probe", "k", 2).await;
    wait_until("a trim", async || first(cluster, "probe").await > before).await;
    first(cluster, "kept").await
}

#[tokio::test]
async fn the_oldest_records_of_all_governed_topics_go_first() {
    let cluster = start().await;
    grow(&cluster, "other", "k", 15).await;
    assert_eq!(lost(&cluster).await, 0);
    grow(&cluster, "kept", "k", 20).await;
    assert_eq!((lost(&cluster).await, first(&cluster, "other").await), (10, 6));
}

#[tokio::test]
async fn records_that_have_been_removed_push_no_other_out() {
    for removal in [
        "topic delete mistake --yes",
        "topic truncate mistake --before 15 --yes",
        "topic erase mistake --key slip --yes",
        "topic update mistake --max-age none",
    ] {
        let cluster = start().await;
        grow(&cluster, "mistake", "slip", 15).await;
        assert_eq!(lost(&cluster).await, 0);
        cluster.run(removal, "").await.ok();
        grow(&cluster, "kept", "k", 15).await;
        assert_eq!(lost(&cluster).await, 0, "{removal}");
    }
}

#[tokio::test]
async fn erased_records_do_not_count_toward_a_topics_own_limit() {
    let cluster = start().await;
    cluster.run("topic update kept --max-size 3MB --yes", "").await.ok();
    grow(&cluster, "kept", "slip", 15).await;
    cluster.run("topic erase kept --key slip --yes", "").await.ok();
    grow(&cluster, "kept", "k", 15).await;
    assert_eq!(lost(&cluster).await, 0);
}

#[tokio::test]
async fn refused_batches_are_cleaned_away_without_pushing_a_record_out() {
    let cluster = start().await;
    let records = vec![record(vec![1; 1 << 20])];
    let refused = AppendRequest { records, expected_offset: Some(0), ..batch("kept", "") };
    let log = connect(&cluster.nodes[0]);
    for _ in 0..60 {
        append(&log, refused.clone()).await.unwrap_err();
    }
    let log_bytes = async || cluster.nodes[0].metric("raftlog_log_bytes").await.unwrap();
    wait_until("the log to shrink", async || log_bytes().await < 40e6).await;
    assert_eq!(lost(&cluster).await, 0);
    assert_eq!(cluster.nodes[0].records("kept").await.len(), 10);
}

#[tokio::test]
async fn commits_push_no_record_out() {
    let cluster = Cluster::of(1).set("retention.max_size=64KiB").start().await;
    cluster.run("topic create probe --max-size 64KiB", "").await.ok();
    cluster.run("append kept", "a").await.ok();
    let client = cluster.client();
    let group = "g".repeat(250);
    let commits = (0..500).map(|_| client.commit_offset(&group, "kept", 1));
    futures_util::future::try_join_all(commits).await.unwrap();
    assert_eq!(lost(&cluster).await, 0);
}

#[tokio::test]
async fn a_topic_that_returns_to_the_nodes_retention_counts_at_once() {
    let cluster = start().await;
    cluster.run("topic create large --max-age none", "").await.ok();
    cluster.fill("large", 4).await;
    assert_eq!(lost(&cluster).await, 0);
    cluster.run("topic update large --node-retention --yes", "").await.ok();
    assert_eq!(lost(&cluster).await, 10);
}

#[tokio::test]
async fn a_subscription_that_leases_nothing_writes_no_entry_for_each_append() {
    const APPENDS: u64 = 100;
    for is_by_key in [false, true] {
        let cluster = Cluster::of(1).start().await;
        let queue = Queue::put(cluster.client(), |subscription| match is_by_key {
            true => subscription.ordered_by_key = true,
            false => subscription.tags = vec!["rare".into()],
        })
        .await;
        queue.append("a0").await;
        let held = queue.take(1).await;
        let entries = async || cluster.nodes[0].own_status().await.unwrap().applied_index.unwrap();
        let load = async {
            let before = entries().await;
            for number in 1..=APPENDS {
                queue.append(&format!("a{number}")).await;
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            let written = entries().await - before;
            assert!(written < APPENDS + APPENDS / 10, "{written}");
            let wanted = raftlog_client::Record { tag: "rare".into(), ..keyed("b", "wanted") };
            queue.append_records(vec![wanted]).await;
        };
        let (received, ()) = tokio::join!(queue.0.receive("t", "s", 1, TEST_TIMEOUT), load);
        assert_eq!(cluster_tests::queue::words(&received.unwrap()), "wanted");
        if is_by_key {
            queue.settle(&held, raftlog_client::Action::Ack).await;
            assert_eq!(cluster_tests::queue::words(&queue.next(5).await), "a1");
        }
    }
}

#[tokio::test]
async fn superseded_records_push_no_other_key_out() {
    let cluster = start().await;
    cluster.run("topic update kept --compact --max-size 1MB --yes", "").await.ok();
    grow(&cluster, "kept", "often", 30).await;
    assert_eq!(lost(&cluster).await, 0);
    for key in 0..12 {
        grow(&cluster, "kept", &key.to_string(), 1).await;
    }
    wait_until("the limit to be kept", async || first(&cluster, "kept").await == 42).await;
}

#[tokio::test]
async fn erased_records_that_retention_has_passed_make_no_more_room() {
    let cluster = start().await;
    cluster.run("topic update kept --max-size 3MB --yes", "").await.ok();
    grow(&cluster, "kept", "slip", 15).await;
    grow(&cluster, "kept", "k", 3).await;
    cluster.run("topic erase kept --key slip --yes", "").await.ok();
    grow(&cluster, "kept", "k", 28).await;
    wait_until("the limit to be kept", async || first(&cluster, "kept").await == 26).await;
}
