//! What is derived from a record lasts no longer than the record may.

use cluster_tests::queue::{Queue, words};
use cluster_tests::{Cluster, wait_for, wait_until};
use raftlog_client::{Action, Delivery};

const HOUR_MS: u32 = 3_600_000;
const QUOTED: &str = "cannot charge ann@example.com";

/// Ordered by key, and slow to retry. The record `a1` is out to a worker.
async fn with_a_lease(size: usize) -> (Cluster, Queue, Delivery) {
    let cluster = Cluster::of(size).start().await;
    let queue = Queue::put(cluster.client(), |subscription| {
        subscription.ordered_by_key = true;
        subscription.lease_ms = HOUR_MS;
        subscription.backoff_ms = vec![HOUR_MS];
    })
    .await;
    queue.append("a1").await;
    let delivery = queue.next(1).await.remove(0);
    (cluster, queue, delivery)
}

async fn assert_nowhere(cluster: &Cluster, text: &str) {
    assert!(cluster.nodes.iter().all(|node| !node.holds(text)));
    let backup = cluster.run("backup -", "").await;
    assert_eq!(backup.code, Some(0));
    assert_eq!(memchr::memmem::find(&backup.stdout, text.as_bytes()), None);
}

#[tokio::test]
async fn an_erasure_takes_the_reason_for_a_failure_off_the_disks() {
    for action in [Action::Retry, Action::Reject] {
        let (cluster, queue, delivery) = with_a_lease(3).await;
        queue.fail(&delivery, action, QUOTED).await;
        queue.append("b1").await;
        queue.fail(&queue.next(1).await[0], Action::Retry, "another's reason").await;
        cluster.run("topic erase t --key a --yes", "").await.ok();
        cluster.run("clean", "").await.ok();
        assert_nowhere(&cluster, QUOTED).await;
        assert!(cluster.nodes.iter().all(|node| node.holds("another's reason")));
    }
}

#[tokio::test]
async fn a_reason_that_comes_after_the_erasure_is_never_stored() {
    let (cluster, queue, delivery) = with_a_lease(1).await;
    cluster.run("topic erase t --key a --yes", "").await.ok();
    cluster.run("clean", "").await.ok();
    queue.append("a2").await;
    assert_eq!(queue.take(1).await, [], "the worker still has the key");
    queue.fail(&delivery, Action::Retry, QUOTED).await;
    assert_nowhere(&cluster, QUOTED).await;
    assert_eq!(words(&queue.next(1).await), "a2");
}

#[tokio::test]
async fn a_removed_record_holds_its_key_back_no_longer() {
    for removal in ["topic erase t --key a --yes", "topic truncate t --before 1 --yes"] {
        let (cluster, queue, delivery) = with_a_lease(1).await;
        queue.fail(&delivery, Action::Retry, QUOTED).await;
        cluster.run(removal, "").await.ok();
        queue.append("a2").await;
        assert_eq!(words(&queue.next(1).await), "a2");
        assert_eq!(queue.details().await.missed, 1);
    }
}

#[tokio::test]
async fn a_default_dead_letter_topic_follows_its_source_until_it_gets_limits_of_its_own() {
    let (cluster, queue, delivery) = with_a_lease(1).await;
    cluster.run("topic update t --max-age 1h --yes", "").await.ok();
    queue.fail(&delivery, Action::Reject, "").await;
    let age_ms = async || Some(queue.0.topic_details("t.s.dead").await.ok()?.settings?.max_age_ms);
    assert_eq!(wait_for("a dead letter", age_ms).await, Some(HOUR_MS.into()));

    cluster.run("topic update t --max-age 200ms --yes", "").await.ok();
    wait_until("the records to expire", async || {
        cluster.run("read t.s.dead", "").await.ok().is_empty()
    })
    .await;

    cluster.run("topic update t.s.dead --max-age 5s --yes", "").await.ok();
    cluster.run("topic update t --max-age 1h --yes", "").await.ok();
    assert_eq!(age_ms().await, Some(Some(5000)));
}

#[tokio::test]
async fn a_dead_letter_topic_cannot_be_made_compacted() {
    let (cluster, queue, delivery) = with_a_lease(1).await;
    cluster.run("topic create t.s.dead --compact", "").await.assert_failed(1, "dead-letter topic");
    queue.fail(&delivery, Action::Reject, "").await;
    wait_until("a dead letter", async || queue.0.describe_topic("t.s.dead").await.is_ok()).await;
    cluster.run("subscription delete t s --yes", "").await.ok();
    let updated = cluster.run("topic update t.s.dead --compact --yes", "").await;
    updated.assert_failed(1, "dead-letter topic");
}
