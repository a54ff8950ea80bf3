//! This release's clients with the last release's nodes.

use std::collections::BTreeSet;

use cluster_tests::Cluster;
use cluster_tests::grpc::{append, batch, connect};
use raftlog_client::Start;

use crate::old_binary;

async fn old_node() -> Cluster {
    let mut cluster = Cluster::of(1).build();
    cluster.nodes[0].binary = Some(old_binary());
    cluster.start_all().await;
    cluster
}

#[tokio::test]
async fn a_partitioned_consumer_reads_all_partitions_of_an_old_node() {
    let cluster = old_node().await;
    let log = connect(&cluster.nodes[0]);
    cluster.run("topic create t --partitions 3", "").await.ok();
    for partition in ["t", "t#1", "t#2"] {
        append(&log, batch(partition, "a")).await.unwrap();
    }
    let mut consumer = cluster.client().partitioned_consumer("t", Start::Oldest);
    let mut read = BTreeSet::new();
    while read.len() < 3 {
        assert!(read.insert(consumer.next_page().await.unwrap().0));
    }

    cluster.run("topic update t --partitions 4", "").await.ok();
    append(&log, batch("t#3", "a")).await.unwrap();
    assert_eq!(consumer.next_page().await.unwrap().0, 3);
}

#[tokio::test]
async fn a_compression_that_an_old_node_would_ignore_changes_nothing() {
    let cluster = old_node().await;
    cluster.run("topic create t --compression lz4", "").await.assert_failed(1, "cluster version 3");
    cluster.run("topic create t --compression producer", "").await.ok();
    let update = cluster.run("topic update t --partitions 2 --compression zstd", "").await;
    update.assert_failed(1, "cluster version 3");
    assert_eq!(cluster.client().partition_count("t").await.unwrap(), 1);
}

#[tokio::test]
async fn a_time_that_an_old_node_would_ignore_changes_nothing() {
    let cluster = old_node().await;
    for flags in ["--local-age 1h", "--compact --compact-within 1h"] {
        let creation = cluster.run(&format!("topic create t {flags}"), "").await;
        creation.assert_failed(1, "cluster version 3");
    }
    cluster.run("topic create t --local-age none", "").await.ok();
}
