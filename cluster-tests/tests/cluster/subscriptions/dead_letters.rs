//! Records that a subscription has given up on, and their way back.

use std::time::Duration;

use cluster_tests::grpc::{self};
use cluster_tests::queue::{Queue, settlement, subscription, words};
use cluster_tests::{Cluster, wait_until};
use raftlog_client::Action::{Ack, Extend, Reject, Retry};
use raftlog_client::{Delivery, Start};

use super::{HOUR_MS, start};

/// The subscriptions `s` and `other` share a dead-letter topic. The first has given up on the
/// record `failing`, and the second has rejected both records. Also returns the first deliveries of
/// `s`.
async fn with_shared_dead_letters() -> (Cluster, Queue, Vec<Delivery>) {
    let (cluster, queue) = start(1, |settings| settings.max_attempts = 2).await;
    let other = subscription(|settings| {
        settings.name = "other".into();
        settings.dead_letter_topic = "t.s.dead".into();
    });
    queue.0.put_subscription(other).await.unwrap();
    queue.append("fine failing").await;
    let first = queue.take(2).await;
    queue.settle(&first[..1], Ack).await;
    queue.settle(&first[1..], Retry).await;
    queue.fail(&queue.take(1).await[0], Retry, "no stock").await;
    queue.settle(&queue.0.receive("t", "other", 2, Duration::ZERO).await.unwrap(), Reject).await;

    (cluster, queue, first)
}

#[tokio::test]
async fn a_dead_letter_names_its_origin() {
    let (cluster, _queue, _) = with_shared_dead_letters().await;
    let dead = cluster.nodes[0].records("t.s.dead").await;
    assert_eq!(grpc::words(&dead), "failing fine failing");
    let headers = dead[0].record.iter().flat_map(|record| &record.headers);
    let headers = Vec::from_iter(headers.map(|header| {
        let name = header.name.trim_start_matches("raftlog:dead-");
        format!("{name}={}", String::from_utf8_lossy(&header.value))
    }));
    assert_eq!(
        headers,
        ["topic=t", "partition=0", "offset=1", "subscription=s", "attempts=2", "reason=no stock"]
    );
}

#[tokio::test]
async fn a_subscriptions_metric_counts_only_its_own_dead_letters() {
    let (cluster, _queue, _) = with_shared_dead_letters().await;
    let gauge = r#"raftlog_subscription_dead_letters{subscription="s",topic="t"}"#;
    assert_eq!(cluster.nodes[0].metric(gauge).await, Some(1.0));
}

#[tokio::test]
async fn only_the_record_that_kills_its_workers_becomes_a_dead_letter() {
    let (cluster, queue) = start(1, |settings| {
        settings.lease_ms = 100;
        settings.max_attempts = 1;
    })
    .await;
    queue.append("a poison b").await;
    assert_eq!(queue.take(10).await.len(), 3);
    let with_long_leases = subscription(|settings| {
        settings.lease_ms = HOUR_MS;
        settings.max_attempts = 1;
    });
    queue.0.put_subscription(with_long_leases).await.unwrap();
    for expected in ["a", "poison", "b"] {
        let held = queue.next(10).await;
        assert_eq!((words(&held), held[0].is_suspect), (expected.into(), true));
        let mut settlement = settlement(&held[0], if expected == "poison" { Extend } else { Ack });
        settlement.duration_ms = Some(100);
        queue.0.settle(vec![settlement]).await.unwrap();
    }
    wait_until("the dead letter", async || queue.details().await.dead_letters == 1).await;
    assert_eq!(grpc::words(&cluster.nodes[0].records("t.s.dead").await), "poison");
}

#[tokio::test]
async fn a_redrive_returns_a_dead_letter_once_to_its_own_subscription() {
    let (_cluster, queue, first) = with_shared_dead_letters().await;
    assert_eq!(queue.0.redrive("t", "s").await.unwrap(), 1);
    let again = queue.take(10).await;
    let stored = again[0].record.clone().unwrap();
    assert_eq!((again.len(), again[0].attempt, stored.offset), (1, 1, 1));
    assert_eq!(stored.record, first[1].record.clone().unwrap().record);
    assert_eq!(queue.0.redrive("t", "s").await.unwrap(), 0);
    assert_eq!(queue.take(10).await, []);
    assert_eq!(queue.0.receive("t", "other", 2, Duration::ZERO).await.unwrap(), []);
    assert_eq!(queue.0.describe_topic("t").await.unwrap().end_offset, 2);
}

/// The subscription has rejected the records `a` and `b`, and has then got another dead-letter
/// topic.
async fn with_dead_letters_in_a_former_topic() -> (Cluster, Queue) {
    let (cluster, queue) = start(1, |_| {}).await;
    queue.append("a b").await;
    queue.settle(&queue.take(2).await, Reject).await;
    (cluster, Queue::put(queue.0, |settings| settings.dead_letter_topic = "elsewhere".into()).await)
}

#[tokio::test]
async fn a_redrive_finds_dead_letters_in_a_former_topic() {
    let (_cluster, queue) = with_dead_letters_in_a_former_topic().await;
    assert_eq!(queue.0.redrive("t", "s").await.unwrap(), 2);
    assert_eq!(words(&queue.take(1).await), "a");
}

#[tokio::test]
async fn a_reset_undoes_a_redrive() {
    let (_cluster, queue) = with_dead_letters_in_a_former_topic().await;
    for _ in 0..2 {
        assert_eq!(queue.0.redrive("t", "s").await.unwrap(), 2);
        assert_eq!(words(&queue.take(1).await), "a");
        queue.0.reset_subscription("t", "s", None, Start::Last(0)).await.unwrap();
        assert_eq!((queue.take(9).await, queue.details().await.dead_letters), (vec![], 2));
    }
}

#[tokio::test]
async fn a_redrive_names_a_subscription_that_does_not_exist() {
    let (cluster, _) = start(1, |_| {}).await;
    cluster
        .run("subscription redrive t absent", "")
        .await
        .assert_failed(1, "no subscription \"absent\"");
}
