//! One client's work, or its failure to take it, does not stop another's.

use std::time::Duration;

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, wait_until};
use futures_util::future::join_all;

#[tokio::test]
async fn readers_that_stall_do_not_keep_another_from_a_record_of_the_largest_size() {
    let cluster = Cluster::of(1).start().await;
    let node = &cluster.nodes[0];
    for _ in 0..4 {
        append(&connect(node), batch_of("t", vec![vec![1; 4 << 20].into()])).await.unwrap();
    }
    let _stalled = stalled_readers(node, "t", 100).await;
    let held_bytes = async || node.metric("raftlog_client_memory_bytes").await.unwrap();
    wait_until("the readers to hold the budget", async || held_bytes().await > 56e6).await;
    assert_eq!(node.records("t").await.len(), 4);
    assert!(node.count("connections_closed_for_memory").await > 0);
}

#[tokio::test]
async fn calls_that_time_out_leave_the_others_on_their_connection_alone() {
    let cluster = Cluster::of(1).start().await;
    let mut log = connect(&cluster.nodes[0]);
    append(&log, batch_of("large", vec![vec![1; 100 << 10].into()])).await.unwrap();
    let mut pages = log.follow(from("t", 0)).await.unwrap().into_inner();
    let mut given_up = 0;
    for round in 0..10 {
        let give_up = async |_| {
            let mut log = log.clone();
            tokio::time::timeout(Duration::from_millis(round), log.read(from("large", 0))).await
        };
        given_up +=
            join_all((0..500).map(give_up)).await.iter().filter(|outcome| outcome.is_err()).count();
    }
    assert!(given_up > 1024, "only {given_up} calls timed out");
    append(&log, batch("t", "x")).await.unwrap();
    while pages.message().await.unwrap().unwrap().records.is_empty() {}
}

#[tokio::test]
async fn readers_that_together_unpack_more_than_the_budget_all_get_their_records() {
    const BATCHES: u64 = 30;
    let cluster = Cluster::of(1).start().await;
    cluster.run("topic create t --compression zstd", "").await.ok();
    let log = connect(&cluster.nodes[0]);
    for _ in 0..BATCHES {
        append(&log, batch_of("t", vec![vec![0; 500_000].into(); 8])).await.unwrap();
    }
    let read =
        async |number| log.clone().read(from("t", 8 * number + 7)).await.unwrap().into_inner();
    for (number, page) in (0..).zip(join_all((0..BATCHES).map(read)).await) {
        let first = page.records.into_iter().next().unwrap();
        assert_eq!((first.offset, first.record.unwrap().value.len()), (8 * number + 7, 500_000));
    }
}
