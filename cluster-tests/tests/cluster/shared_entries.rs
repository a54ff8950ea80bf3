//! Batches that share an entry have nothing else to do with each other.

use std::time::{Duration, SystemTime};

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, NO_LIMIT, wait_until};
use futures_util::future::join_all;
use raftlog_client::{Reason, Transaction};
use raftlog_proto::v1::AppendRequest;

#[tokio::test]
async fn appends_that_wait_together_each_get_their_own_answer() {
    const APPENDS: u64 = 300;
    let cluster = Cluster::of(1).start().await;
    let node = &cluster.nodes[0];
    let log = connect(node);
    append(&log, batch("t", "first")).await.unwrap();
    let entries = async || node.own_status().await.unwrap().applied_index.unwrap();
    let is_refused = |number: u64| number.is_multiple_of(10);
    let request = |number: u64| AppendRequest {
        expected_offset: is_refused(number).then_some(0),
        ..batch("t", &number.to_string())
    };

    let before = entries().await;
    let answers = join_all((0..APPENDS).map(|number| append(&log, request(number)))).await;
    let written = entries().await - before;
    assert!(written < APPENDS, "no two of the appends shared an entry");
    let stored = node.records("t").await;
    assert_eq!(stored.len(), 1 + 270);
    for (number, answer) in (0..).zip(answers) {
        if is_refused(number) {
            assert_eq!(failure(answer).reason(), Reason::OffsetMismatch);
            continue;
        }
        let answer = answer.unwrap();
        let offset = answer.first_offset.unwrap() as usize;
        assert_eq!(words(&stored[offset..=offset]), number.to_string());
        assert_ne!(answer.timings.unwrap(), Default::default());
    }
}

#[tokio::test]
async fn a_transactions_packed_delays_outlive_an_erasure_a_cleaning_and_a_restart() {
    let mut cluster = Cluster::of(1).start().await;
    cluster.run("topic create t --compression zstd", "").await.ok();
    let value = |number: usize| format!("{number} {}", "again ".repeat(50));
    let later = SystemTime::now() + Duration::from_secs(3);
    let add = |transaction: Transaction, number| {
        transaction.append_at(
            "t",
            later,
            vec![keyed("ann", value(number)), keyed("bo", value(number))],
        )
    };
    cluster.client().transact((0..20).fold(Transaction::new(), add)).await.unwrap();
    cluster.run("topic erase t --key ann --yes", "").await.ok();
    cluster.run("clean", "").await.ok();
    cluster.kill_all();
    cluster.start_all().await;

    let client = cluster.client();
    wait_until("the deliveries", async || client.delayed(None).await.unwrap().is_empty()).await;
    let delivered =
        cluster.nodes[0].records("t").await.into_iter().filter_map(|stored| stored.record);
    assert_eq!(
        Vec::from_iter(delivered),
        Vec::from_iter((0..20).map(|number| keyed("bo", value(number))))
    );
    assert_eq!(client.find("t", "bo", None, NO_LIMIT).await.unwrap().len(), 20);
}
