//! `Transact`: all or none, and once.

use std::time::Duration;

use cluster_tests::grpc::{self, batch, failure, produced, record};
use cluster_tests::queue::{Queue, words};
use cluster_tests::{Cluster, wait_until};
use raftlog_client::{Action, Reason, Transaction};
use raftlog_proto::message;
use raftlog_proto::v1::subscription_service_client::SubscriptionServiceClient;
use raftlog_proto::v1::{AppendRequest, TransactRequest};

#[tokio::test]
async fn a_transaction_with_one_bad_part_does_nothing() {
    let cluster = Cluster::of(3).start().await;
    let follower = &cluster.nodes[cluster.others(cluster.leader().await)[0]];
    let queue = Queue::put(follower.client(), |it| it.backoff_ms = vec![0]).await;
    queue.append("a").await;
    let stale = queue.take(1).await;
    queue.settle(&stale, Action::Retry).await;
    let lease = queue.take(1).await[0].lease.clone();

    let appends = || {
        Transaction::new()
            .append("x", vec![record("1")])
            .append("y", vec![record("2")])
            .append("x", vec![record("3")])
    };
    for (transaction, reason) in [
        (appends().ack(stale[0].lease.clone()), Reason::LeaseLost),
        (appends().ack("made up".into()), Reason::LeaseLost),
        (appends().ack(lease.clone()).ack(lease.clone()), Reason::LeaseLost),
        (appends().ack(lease.clone()).commit_offset("g", "t", 2), Reason::OffsetOutOfRange),
    ] {
        assert_eq!(queue.0.transact(transaction).await.unwrap_err().reason(), Some(reason));
    }
    assert_eq!((queue.0.topics().await.unwrap().len(), queue.details().await.in_flight), (1, 1));

    let good = appends().ack(lease).commit_offset("g", "t", 1);
    let appended = queue.0.transact(good.clone()).await.unwrap();
    assert_eq!(Vec::from_iter(appended.iter().map(|it| it.offset.unwrap())), [0, 0, 1]);
    assert_eq!(queue.0.transact(good).await.unwrap_err().reason(), Some(Reason::LeaseLost));
    assert_eq!(grpc::words(&follower.records("x").await), "1 3");
    assert_eq!(
        (queue.0.fetch_offset("g", "t").await.unwrap(), queue.details().await.in_flight),
        (Some(1), 0)
    );
}

#[tokio::test]
async fn a_retry_gets_its_offsets_and_the_records_outlive_a_cleaning_and_a_restart() {
    let mut cluster = Cluster::of(1).start().await;
    let queue = Queue::put(cluster.client(), |_| {}).await;
    queue.append("a").await;
    let lease = queue.take(1).await[0].lease.clone();
    let request = message(|it: &mut TransactRequest| {
        let delayed = AppendRequest { deliver_at_ms: Some(1), ..batch("later", "3") };
        it.appends =
            [batch("t", "1"), batch("x", "2"), delayed].map(|it| produced("p", 0, it)).into();
        it.acks = vec![lease];
    });
    let mut service = SubscriptionServiceClient::new(grpc::channel(&cluster.nodes[0]));
    for is_repeated in [false, true] {
        let answers = service.transact(request.clone()).await.unwrap().into_inner().appends;
        let answers = Vec::from_iter(answers.iter().map(|it| (it.first_offset, it.duplicate)));
        assert_eq!(answers, [Some(1), Some(0), None].map(|offset| (offset, is_repeated)));
    }
    let mut hasty = request.clone();
    hasty.appends[0].ack = raftlog_client::Ack::PageCache.into();
    assert_eq!(failure(service.transact(hasty).await).reason(), Reason::InvalidRequest);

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
