//! Leases, order by key, and managing subscriptions.

mod dead_letters;

use cluster_tests::grpc::{self, keyed};
use cluster_tests::queue::{Queue, settlement, words};
use cluster_tests::{Cluster, NO_LIMIT, TEST_TIMEOUT};
use raftlog_client::Action::{Ack, Extend, Reject, Retry, Unspecified};
use raftlog_client::{
    Delivery, Header, ORDER_KEY_HEADER, Reason, Record, Start, Subscription, SubscriptionStart,
};

const HOUR_MS: u32 = 3_600_000;

async fn start(size: usize, configure: impl FnOnce(&mut Subscription)) -> (Cluster, Queue) {
    let cluster = Cluster::of(size).start().await;
    let with_long_leases = |settings: &mut Subscription| {
        settings.lease_ms = HOUR_MS;
        settings.backoff_ms = vec![0];
        configure(settings);
    };
    let queue = Queue::put(cluster.client(), with_long_leases).await;
    (cluster, queue)
}

#[tokio::test]
async fn workers_on_all_nodes_share_a_topic_that_did_not_exist() {
    let cluster = Cluster::of(3).start().await;
    let receive = async |node: usize| {
        cluster.nodes[node].client().receive("t", "s", 2, TEST_TIMEOUT).await.unwrap()
    };
    let queue = Queue(cluster.client());
    let (first, second, third, ()) =
        tokio::join!(receive(0), receive(1), receive(2), queue.append("0 1 2 3 4 5"));
    let mut shares = [words(&first), words(&second), words(&third)];
    shares.sort();
    assert_eq!(shares, ["0 1", "2 3", "4 5"]);
    assert_eq!(
        Queue(cluster.nodes[1].client()).settle(&[first, third].concat(), Ack).await,
        [true; 4]
    );
    let details = queue.details().await;
    assert_eq!(
        (details.backlog, details.in_flight, details.settings.unwrap().max_attempts),
        (0, 2, 17)
    );
}

#[tokio::test]
async fn the_state_of_each_record_outlives_a_failover_and_a_restart() {
    let (mut cluster, queue) = start(3, |_| {}).await;
    queue.append("done held retried fresh").await;
    let first = queue.take(3).await;
    queue.settle(&first[..1], Ack).await;
    queue.settle(&first[2..], Retry).await;
    let leader = cluster.leader().await;
    cluster.nodes[leader].kill();
    let second = queue.take(1).await;
    assert_eq!((words(&second), second[0].attempt), ("retried".into(), 2));

    cluster.kill_all();
    cluster.start_all().await;
    assert_eq!(words(&queue.take(10).await), "fresh");
    assert_eq!(queue.settle(&first, Extend).await, [false, true, false]);
}

#[tokio::test]
async fn a_keys_records_go_out_one_at_a_time_through_retries_and_a_failover() {
    let (mut cluster, queue) = start(3, |settings| settings.ordered_by_key = true).await;
    queue.append("a1 a2 b1 1 2 b2").await;
    let first = queue.take(10).await;
    assert_eq!(words(&first), "a1 b1 1 2");
    queue.settle(&first[..1], Retry).await;
    queue.settle(&first[1..], Ack).await;
    queue.append(&Vec::from_iter((3..30).map(|number| format!("a{number}"))).join(" ")).await;
    let mut held = queue.take(10).await;
    assert_eq!(words(&held), "a1 b2");

    for number in 2..30 {
        if number == 15 {
            let leader = cluster.leader().await;
            cluster.nodes[leader].kill();
        }
        queue.settle(&held, Ack).await;
        held = queue.take(10).await;
        assert_eq!(words(&held), format!("a{number}"));
    }
}

/// The key `stuck` has `batches` of 10,000 records, of which the first has failed and waits for an
/// hour. After them comes `b1`.
async fn with_a_stuck_key(batches: usize) -> (Cluster, Queue) {
    let (cluster, queue) = start(1, |settings| {
        settings.ordered_by_key = true;
        settings.backoff_ms = vec![HOUR_MS];
    })
    .await;
    for _ in 0..batches {
        queue.append_records(vec![keyed("stuck", "x".repeat(200)); 10_000]).await;
    }
    queue.append("b1").await;
    queue.fail(&queue.take(1).await[0], Retry, "no \x1b[31mfunds").await;
    (cluster, queue)
}

#[tokio::test]
async fn a_stuck_key_blocks_only_its_own_records() {
    let (_cluster, queue) = with_a_stuck_key(10).await;
    assert_eq!(words(&queue.next(10).await), "b1");
    let details = queue.details().await;
    assert_eq!((details.stuck_keys[0].waiting, details.backlog), (99_999, 99_999));
}

#[tokio::test]
async fn a_stuck_key_is_named_with_its_reason_made_safe_for_a_terminal() {
    let (cluster, queue) = with_a_stuck_key(1).await;
    queue.next(10).await;
    let described = cluster.run("subscription describe t s --json", "").await.json();
    let stuck = serde_json::json!([{
        "key": "stuck", "partition": 0, "offset": 0, "attempts": 1,
        "reason": "no \x1b[31mfunds", "waiting": 9_999,
    }]);
    assert_eq!((&described["stuck_keys"], &described["backlog"]), (&stuck, &9_999.into()));
    let text = cluster.run("subscription describe t s", "").await.ok();
    assert!(text.contains("\"stuck\"") && !text.contains('\x1b'), "{text}");
}

#[tokio::test]
async fn a_topic_gets_no_further_partition_while_a_key_has_records_in_order() {
    let (cluster, _queue) = with_a_stuck_key(1).await;
    cluster.run("topic update t --partitions 2", "").await.assert_failed(1, "ordered by key");
}

#[tokio::test]
async fn a_header_orders_the_records_that_a_subscriptions_tags_select() {
    let (_cluster, queue) =
        start(1, |settings| settings.tags = vec!["paid".into(), "new".into()]).await;
    let order = Header { name: ORDER_KEY_HEADER.into(), value: "k".into() };
    let record = |value, tag: &str| Record {
        tag: tag.into(),
        headers: vec![order.clone()],
        ..grpc::record(value)
    };
    queue.append_records(vec![record("1", "new"), record("2", "other"), record("3", "paid")]).await;
    for expected in ["1", "3", ""] {
        let held = queue.take(10).await;
        assert_eq!(words(&held), expected);
        queue.settle(&held, Ack).await;
    }
}

/// Of the records `a` and `b`, the first is out to a worker.
async fn with_a_lease() -> (Cluster, Queue, Vec<Delivery>) {
    let (cluster, queue) = start(1, |_| {}).await;
    queue.append("a b").await;
    let held = queue.take(1).await;
    (cluster, queue, held)
}

#[tokio::test]
async fn a_lease_that_is_made_up_settles_nothing() {
    let (_cluster, queue, held) = with_a_lease().await;
    let mut forged = Vec::new();
    for at in 0..=held[0].lease.len() {
        let mut lease = held[0].lease.to_vec();
        lease.get_mut(at).map(|byte| *byte ^= 1).unwrap_or_else(|| lease.clear());
        forged.push_mut(held[0].clone()).lease = lease.into();
    }
    assert!(!queue.settle(&forged, Ack).await.contains(&true));
}

#[tokio::test]
async fn a_settlement_without_an_action_is_refused() {
    let (_cluster, queue, held) = with_a_lease().await;
    let refusal = queue.0.settle(vec![settlement(&held[0], Unspecified)]).await.unwrap_err();
    assert_eq!(refusal.reason(), Some(Reason::InvalidRequest));
}

#[tokio::test]
async fn a_reset_of_a_subscription_needs_a_confirmation() {
    let (cluster, _queue, _) = with_a_lease().await;
    cluster
        .run("subscription reset t s --to earliest", "no")
        .await
        .assert_failed(1, "not confirmed");
}

#[tokio::test]
async fn a_lease_from_before_a_reset_settles_nothing() {
    let (cluster, queue, held) = with_a_lease().await;
    cluster.run("subscription reset t s --to earliest --yes", "").await.ok();
    assert_eq!(words(&queue.take(1).await), "a");
    assert_eq!(queue.settle(&held, Ack).await, [false]);
    assert_eq!(queue.details().await.in_flight, 1);
}

#[tokio::test]
async fn a_deleted_subscription_stops_the_workers_that_wait() {
    let (cluster, queue) = start(3, |_| {}).await;
    queue.append("a").await;
    queue.take(1).await;
    let (waited, deleted) = tokio::join!(
        queue.0.receive("t", "s", 1, TEST_TIMEOUT),
        cluster.run("subscription delete t s --yes", "")
    );
    deleted.ok();
    assert_eq!(waited.unwrap_err().reason(), Some(Reason::SubscriptionNotFound));
    assert_eq!(cluster.run("subscription list --json", "").await.json(), serde_json::json!([]));
}

#[tokio::test]
async fn a_subscription_that_is_put_again_knows_no_lease_of_the_deleted_one() {
    let (cluster, queue) = start(1, |_| {}).await;
    queue.append("a").await;
    let held = queue.take(1).await;
    cluster.run("subscription delete t s --yes", "").await.ok();
    let queue = Queue::put(queue.0, |settings| {
        settings.start = Some(SubscriptionStart::StartAtLatest(true))
    })
    .await;
    queue.append("b").await;
    assert_eq!(
        (queue.settle(&held, Ack).await, words(&queue.take(9).await)),
        (vec![false], "b".into())
    );
}

/// Of the records `a1 a2 b1 b2 c1 c2 d1`, which are ordered by key, `a1` and `b1` wait for a retry
/// and `c1` is a dead letter. Then `a1` is truncated away, and the keys `b` and `c` are erased.
async fn with_removed_records() -> (Cluster, Queue) {
    let (cluster, queue) = start(1, |settings| settings.ordered_by_key = true).await;
    queue.append("a1 a2 b1 b2 c1 c2 d1").await;
    let held = queue.take(3).await;
    assert_eq!(words(&held), "a1 b1 c1");
    queue.settle(&held[..2], Retry).await;
    queue.settle(&held[2..], Reject).await;
    queue.0.truncate_topic("t", None, 1).await.unwrap();
    for key in ["b", "c"] {
        queue.0.erase_key("t", key).await.unwrap();
    }
    (cluster, queue)
}

#[tokio::test]
async fn an_erasure_reaches_the_dead_letters() {
    let (_cluster, queue) = with_removed_records().await;
    assert_eq!(queue.0.read("t.s.dead", Start::Oldest, NO_LIMIT).await.unwrap().records, []);
}

#[tokio::test]
async fn records_that_are_removed_unsettled_are_passed_over_as_missed() {
    let (_cluster, queue) = with_removed_records().await;
    let rest = [queue.take(10).await, queue.take(10).await].concat();
    assert_eq!((words(&rest), queue.details().await.missed), ("a2 d1".into(), 4));

    queue.0.delete_topic("t").await.unwrap();
    queue.append("a3").await;
    assert_eq!((words(&queue.take(10).await), queue.details().await.missed), ("a3".into(), 6));
}

#[tokio::test]
async fn the_status_names_a_subscription_that_has_missed_records() {
    let (cluster, queue) = with_removed_records().await;
    for _ in 0..2 {
        queue.take(10).await;
    }
    let status = cluster.run("status", "").await.ok();
    assert!(status.contains("removed before 1 subscription had settled"), "{status}");
    assert!(status.contains("IN FLIGHT"), "{status}");
}

#[tokio::test]
async fn a_subscription_is_full_until_some_of_its_records_are_settled() {
    let (cluster, queue) = start(1, |_| {}).await;
    let mut last = Vec::new();
    for _ in 0..10 {
        queue.append_records(vec![Record::default(); 10_000]).await;
        for _ in 0..10 {
            last = queue.take(u32::MAX).await;
            assert_eq!(last.len(), 1000);
        }
    }
    queue.append("a b").await;
    assert!(queue.take(10).await.is_empty() && queue.details().await.is_full);
    assert!(cluster.verdict().await.contains("limit of unsettled records"));
    queue.settle(&last[..1], Ack).await;
    assert_eq!(words(&queue.take(10).await), "a");
}

#[tokio::test]
async fn bad_settings_are_refused_with_their_cause() {
    let (cluster, _) = start(1, |_| {}).await;
    cluster
        .run("subscription create t.s.dead back --dead-letter-topic t", "")
        .await
        .assert_failed(1, "fail for ever");
    for (flags, cause) in [
        ("--lease 99ms", "from 100 ms to 12 h"),
        ("--backoff 1s,31d", "backoff_ms"),
        ("--dead-letter-topic t", "fail for ever"),
        ("--dead-letter-topic t#1", "fail for ever"),
        ("--ordered-by-key", "cannot be changed"),
    ] {
        for command in ["create t s --yes", "update t s"] {
            cluster
                .run(&format!("subscription {command} {flags}"), "")
                .await
                .assert_failed(1, cause);
        }
    }
}

/// A cluster that is restored from a backup in which `a1` is acknowledged, `b1` waits for a retry,
/// and `c1` is out to a worker. Also returns the delivery of `c1`.
async fn restored_in_the_midst_of_work() -> (Cluster, Queue, Delivery) {
    let (cluster, queue) = start(1, |settings| settings.ordered_by_key = true).await;
    queue.append("a1 b1 c1 b2 d1").await;
    let mut held = queue.take(3).await;
    queue.settle(&held[..1], Ack).await;
    queue.settle(&held[1..2], Retry).await;
    let backup = cluster.run("backup -", "").await.stdout;

    let restored = Cluster::of(1).restore(&backup).await;
    let queue = Queue(restored.client());
    (restored, queue, held.remove(2))
}

#[tokio::test]
async fn a_restored_cluster_knows_no_old_lease() {
    let (_cluster, queue, held) = restored_in_the_midst_of_work().await;
    assert_eq!(queue.settle(&[held], Ack).await, [false]);
}

#[tokio::test]
async fn a_restored_subscription_goes_on_where_the_backup_was() {
    let (_cluster, queue, _) = restored_in_the_midst_of_work().await;
    let again = queue.take(10).await;
    assert_eq!((words(&again), again[0].attempt), ("b1 d1".into(), 2));
}
