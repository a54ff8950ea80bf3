//! Batches that are delivered later.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, wait_until};
use raftlog_client::Start;
use raftlog_proto::v1::AppendRequest;

fn now_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64
}

#[tokio::test]
async fn a_delayed_batch_is_acknowledged_without_an_offset_even_on_a_retry() {
    let cluster = Cluster::of(1).start().await;
    let log = connect(&cluster.nodes[0]);
    let delayed = AppendRequest { deliver_at_ms: Some(now_ms() + 60_000), ..batch("t", "x") };
    for is_retry in [false, true] {
        let answer = append(&log, produced("p", 0, delayed.clone())).await.unwrap();
        assert_eq!((answer.first_offset, answer.duplicate, answer.flushed), (None, is_retry, true));
    }
}

#[tokio::test]
async fn delayed_batches_are_delivered_once_at_their_times_through_a_restart() {
    let mut cluster = Cluster::of(3).start().await;
    let log = connect(&cluster.nodes[0]);
    let due = now_ms() + 3000;
    let delayed = |words, at| AppendRequest { deliver_at_ms: Some(at), ..batch("t", words) };
    // The retry must not be delivered too.
    for _ in 0..2 {
        append(&log, produced("p", 0, delayed("third", due + 1))).await.unwrap();
    }
    for (words, at) in [("first", due), ("second", due), ("past", 0), ("never", due + 86_400_000)] {
        append(&log, delayed(words, at)).await.unwrap();
    }
    cluster.kill_all();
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
    // On a slow machine the batch is delivered early in the test, and must not expire then.
    cluster.run("topic create t --max-age none", "").await.ok();
    let time = SystemTime::now() + Duration::from_secs(12);
    cluster.client().append_at("t", time, vec![keyed("k", "delayed")]).await.unwrap();
    cluster.nodes[0].client().topics().await.unwrap();
    wait_until("a segment", async || !cluster.nodes[0].files("commitlog", "seg").is_empty()).await;
    let oldest = cluster.nodes[0].files("commitlog", "seg").remove(0);
    cluster.roll().await;
    cluster.roll().await;
    wait_until("the segment to go", async || !oldest.exists()).await;
    cluster.nodes[1].wipe();
    cluster.start_all().await;
    cluster.settle().await;
    cluster.run("leader transfer n2", "").await.ok();
    assert_eq!(cluster.run("read t --follow --count 1", "").await.ok(), "delayed\n");
    assert_eq!(cluster.run("find t k", "").await.ok(), "delayed\n");
}
