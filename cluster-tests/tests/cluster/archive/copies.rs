//! Every node comes to have every file, and keeps it whole.

use cluster_tests::faults::flip;
use cluster_tests::{Cluster, NO_LIMIT, wait_until};
use raftlog_client::{Start, StoredRecord};

use super::{append_numbered, files};

/// A cluster whose topic `t` is in one file, and the topic's records.
async fn with_a_file(cluster: cluster_tests::Builder) -> (Cluster, Vec<StoredRecord>) {
    let cluster = cluster.start().await;
    append_numbered(&cluster, "t", 0..50, 1000).await;
    let records = cluster.nodes[0].records("t").await;
    cluster.run("clean", "").await.ok();
    wait_until("the copies", async || cluster.nodes.iter().all(|node| files(node).len() == 1))
        .await;
    (cluster, records)
}

#[tokio::test]
async fn a_reader_that_meets_a_damaged_or_deleted_file_gets_the_records() {
    let (cluster, records) = with_a_file(Cluster::of(3)).await;
    let good = std::fs::read(&files(&cluster.nodes[0])[0]).unwrap();
    flip(&files(&cluster.nodes[1])[0], 20_000);
    std::fs::remove_file(&files(&cluster.nodes[2])[0]).unwrap();
    for node in &cluster.nodes[1..] {
        assert_eq!(node.records("t").await, records);
        assert!(std::fs::read(&files(node)[0]).unwrap() == good);
    }
}

#[tokio::test]
async fn the_scrub_repairs_a_file_that_nobody_reads() {
    let (cluster, _) = with_a_file(Cluster::of(3).set("scrub.interval=200ms")).await;
    let file = &files(&cluster.nodes[1])[0];
    let good = std::fs::read(file).unwrap();
    flip(file, good.len() as u64 - 3);
    wait_until("the repair", async || std::fs::read(file).unwrap() == good).await;
}

#[tokio::test]
async fn a_file_that_no_node_has_is_an_error_and_never_a_gap() {
    let (cluster, _) = with_a_file(Cluster::of(1)).await;
    cluster.run("append t", "later").await.ok();
    let file = &files(&cluster.nodes[0])[0];
    let good = std::fs::read(file).unwrap();
    std::fs::remove_file(file).unwrap();
    let error = cluster.client().read("t", Start::Oldest, NO_LIMIT).await.unwrap_err().to_string();
    assert!(error.contains(file.file_name().unwrap().to_str().unwrap()), "{error}");
    assert_eq!(cluster.run("read t --last 1", "").await.ok(), "later\n");

    std::fs::write(file, good).unwrap();
    wait_until("the verdict", async || cluster.verdict().await.starts_with("healthy")).await;
    assert_eq!(cluster.nodes[0].records("t").await.len(), 51);
}

#[tokio::test]
async fn a_wiped_node_has_every_file_by_the_time_it_votes() {
    let (mut cluster, records) = with_a_file(Cluster::of(3)).await;
    let wiped = cluster.follower().await;
    cluster.nodes[wiped].wipe();
    cluster.nodes[wiped].start();
    cluster.nodes[wiped].wait_until_it_votes().await;
    assert_eq!(files(&cluster.nodes[wiped]).len(), 1);
    let found = cluster.nodes[wiped].client().find("t", "k3", None, NO_LIMIT).await.unwrap();
    assert_eq!(found, Vec::from_iter(records.into_iter().skip(3).step_by(10).rev()));
}

#[tokio::test]
async fn a_voter_is_not_removed_while_the_rest_lack_a_file() {
    let (mut cluster, _) = with_a_file(Cluster::of(3)).await;
    let leader = cluster.leader().await;
    cluster.nodes.iter().for_each(|node| std::fs::remove_file(&files(node)[0]).unwrap());
    wait_until("the loss to be noticed", async || {
        let status = cluster.client().status().await.unwrap();
        status
            .nodes
            .iter()
            .all(|node| node.archive.as_ref().is_some_and(|archive| !archive.lost_files.is_empty()))
    })
    .await;
    let other = cluster.others(leader)[0];
    let name = cluster.nodes[other].name.clone();
    cluster
        .run(&format!("member remove {name}"), "")
        .await
        .assert_failed(1, "every file of the archive");
    assert!(cluster.nodes[other].is_running());
}
