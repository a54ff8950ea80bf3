//! `Transact`: all or none, and once.

use std::time::Duration;

use bytes::Bytes;
use cluster_tests::grpc::{self, batch, failure, produced, record};
use cluster_tests::queue::{Queue, words};
use cluster_tests::{Cluster, wait_until};
use raftlog_client::{Action, Reason, Transaction};
use raftlog_proto::v1::subscription_service_client::SubscriptionServiceClient;
use raftlog_proto::v1::{AppendRequest, TransactRequest, TransactResponse};

/// The subscription is used through a follower, and its one record is out for the second time.
/// Returns the lease of the first delivery too, and then that of the second.
async fn with_a_stale_and_a_good_lease() -> (Cluster, Queue, [Bytes; 2]) {
    let cluster = Cluster::of(2).start().await;
    let follower = &cluster.nodes[cluster.follower().await];
    let queue = Queue::put(follower.client(), |settings| settings.backoff_ms = vec![0]).await;
    queue.append("a").await;
    let first = queue.take(1).await;
    queue.settle(&first, Action::Retry).await;
    let second = queue.take(1).await;
    (cluster, queue, [first[0].lease.clone(), second[0].lease.clone()])
}

fn three_appends() -> Transaction {
    Transaction::new()
        .append("x", vec![record("1")])
        .append("y", vec![record("2")])
        .append("x", vec![record("3")])
}

#[tokio::test]
async fn a_transaction_with_one_bad_part_does_nothing() {
    let (_cluster, queue, [stale, lease]) = with_a_stale_and_a_good_lease().await;
    for (transaction, reason) in [
        (three_appends().ack(stale), Reason::LeaseLost),
        (three_appends().ack("made up".into()), Reason::LeaseLost),
        (three_appends().ack(lease.clone()).ack(lease.clone()), Reason::LeaseLost),
        (three_appends().ack(lease.clone()).commit_offset("g", "t", 2), Reason::OffsetOutOfRange),
    ] {
        assert_eq!(queue.0.transact(transaction).await.unwrap_err().reason(), Some(reason));
    }
    assert_eq!((queue.0.topics().await.unwrap().len(), queue.details().await.in_flight), (1, 1));
    queue.0.transact(three_appends().ack(lease)).await.expect("the lease is still good");
}

#[tokio::test]
async fn a_good_transaction_does_all_its_parts_once() {
    let (cluster, queue, [_, lease]) = with_a_stale_and_a_good_lease().await;
    let good = three_appends().ack(lease).commit_offset("g", "t", 1);
    let appended = queue.0.transact(good.clone()).await.unwrap();
    assert_eq!(Vec::from_iter(appended.iter().map(|batch| batch.offset.unwrap())), [0, 0, 1]);
    assert_eq!(queue.0.transact(good).await.unwrap_err().reason(), Some(Reason::LeaseLost));
    assert_eq!(grpc::words(&cluster.nodes[cluster.follower().await].records("x").await), "1 3");
    assert_eq!(queue.0.fetch_offset("g", "t").await.unwrap(), Some(1));
    assert_eq!(queue.details().await.in_flight, 0);
}

/// A transaction that has not been sent. It acknowledges the record `a` of `t`, and appends `1` to
/// `t`, `2` to `x`, and `3` to `later` with a delay that is over.
async fn with_a_request() -> (Cluster, Queue, TransactRequest) {
    let cluster = Cluster::of(1).start().await;
    let queue = Queue::put(cluster.client(), |_| {}).await;
    queue.append("a").await;
    let lease = queue.take(1).await[0].lease.clone();
    let delayed = AppendRequest { deliver_at_ms: Some(1), ..batch("later", "3") };
    let appends = [batch("t", "1"), batch("x", "2"), delayed].map(|batch| produced("p", 0, batch));
    let request =
        TransactRequest { appends: appends.into(), acks: vec![lease], ..Default::default() };
    (cluster, queue, request)
}

async fn transact(
    cluster: &Cluster,
    request: TransactRequest,
) -> Result<TransactResponse, tonic::Status> {
    let mut service = SubscriptionServiceClient::new(grpc::channel(&cluster.nodes[0]));
    service.transact(request).await.map(tonic::Response::into_inner)
}

#[tokio::test]
async fn a_retry_of_a_transaction_gets_the_original_offsets() {
    let (cluster, _queue, request) = with_a_request().await;
    for is_repeated in [false, true] {
        let answers = transact(&cluster, request.clone()).await.unwrap().appends;
        let answers =
            Vec::from_iter(answers.iter().map(|answer| (answer.first_offset, answer.duplicate)));
        assert_eq!(answers, [Some(1), Some(0), None].map(|offset| (offset, is_repeated)));
    }
}

#[tokio::test]
async fn a_transaction_that_would_not_wait_for_a_flush_is_refused() {
    let (cluster, _queue, mut request) = with_a_request().await;
    request.appends[0].ack = raftlog_client::Ack::PageCache.into();
    assert_eq!(failure(transact(&cluster, request).await).reason(), Reason::InvalidRequest);
}

#[tokio::test]
async fn what_a_retried_transaction_did_outlives_a_cleaning_and_a_restart() {
    let (mut cluster, queue, request) = with_a_request().await;
    for _ in 0..2 {
        transact(&cluster, request.clone()).await.unwrap();
    }
    wait_until("the delayed batch", async || {
        queue.0.describe_topic("later").await.unwrap().end_offset == 1
    })
    .await;
    cluster.run("clean", "").await.ok();
    cluster.nodes[0].kill();
    cluster.start_all().await;
    for (topic, expected) in [("t", "a 1"), ("x", "2"), ("later", "3")] {
        assert_eq!(grpc::words(&cluster.nodes[0].records(topic).await), expected);
    }
    assert_eq!(words(&queue.0.receive("t", "s", 9, Duration::ZERO).await.unwrap()), "1");
}
