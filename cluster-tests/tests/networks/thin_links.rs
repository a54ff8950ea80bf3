//! A record of the largest size crosses the thinnest supported link once, whatever carries it.

use std::time::Duration;

use cluster_tests::grpc::*;
use cluster_tests::namespace::{Namespace, Packets};
use cluster_tests::{Cluster, Finished, Process, wait_until, wait_up_to};

const THINNEST_KBIT: u32 = 550;
const LARGEST_VALUE_BYTES: usize = 4 << 20;
/// The record takes a little over a minute.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(180);

fn largest_line() -> Vec<u8> {
    (0..LARGEST_VALUE_BYTES).map(|_| rand::random_range(b'a'..=b'z')).collect()
}

async fn with_the_largest_record(size: usize) -> (Cluster, Vec<u8>) {
    let cluster = Cluster::of(size).start().await;
    let value = largest_line();
    append(&connect(&cluster.nodes[0]), batch_of("t", vec![value.clone().into()])).await.unwrap();
    (cluster, value)
}

/// With a timeout of a tenth of what the transfer takes.
async fn run_slowly(cluster: &Cluster, words: &str) -> Finished {
    let mut process = Process::spawn(&mut cluster.command(&format!("{words} --timeout 6s")));
    wait_up_to(TRANSFER_TIMEOUT, words, async || (!process.is_running()).then_some(())).await;
    process.finish().await
}

fn file_with(cluster: &Cluster, content: &[u8]) -> String {
    let path = cluster.root.path().join("input");
    std::fs::write(&path, content).unwrap();
    path.to_str().unwrap().to_owned()
}

#[track_caller]
fn assert_crossed_once(namespace: &Namespace, links: usize) {
    let times = namespace.carried_bytes() as f64 / (links * LARGEST_VALUE_BYTES) as f64;
    assert!((0.9..1.4).contains(&times), "the record crossed each link {times:.2} times");
}

#[tokio::test]
async fn a_read_is_not_timed_out() {
    let mut namespace = Namespace::enter().await;
    let (cluster, value) = with_the_largest_record(1).await;
    namespace.thin_link(Packets::From(&cluster.nodes[0].address), THINNEST_KBIT);
    assert!(run_slowly(&cluster, "read t").await.ok().trim_end().as_bytes() == value);
    assert_crossed_once(&namespace, 1);
}

#[tokio::test]
async fn a_backup_is_not_timed_out() {
    let mut namespace = Namespace::enter().await;
    let (cluster, _) = with_the_largest_record(1).await;
    namespace.thin_link(Packets::From(&cluster.nodes[0].address), THINNEST_KBIT);
    assert!(run_slowly(&cluster, "backup -").await.ok().len() > LARGEST_VALUE_BYTES);
    assert_crossed_once(&namespace, 1);
}

#[tokio::test]
async fn an_upload_is_not_timed_out() {
    let mut namespace = Namespace::enter().await;
    let cluster = Cluster::of(1).start().await;
    let value = largest_line();
    namespace.thin_link(Packets::To(&cluster.nodes[0].address), THINNEST_KBIT);
    run_slowly(&cluster, &format!("append t {}", file_with(&cluster, &value))).await.ok();
    assert_crossed_once(&namespace, 1);
    assert!(words(&cluster.nodes[0].records("t").await).as_bytes() == value);
}

#[tokio::test]
async fn uploads_to_many_partitions_that_share_the_link_are_not_timed_out() {
    let mut namespace = Namespace::enter().await;
    let cluster = Cluster::of(1).start().await;
    cluster.run("topic create t --partitions 32", "").await.ok();
    let mut lines = largest_line();
    lines.iter_mut().step_by(1000).for_each(|byte| *byte = b'\n');
    namespace.thin_link(Packets::To(&cluster.nodes[0].address), THINNEST_KBIT);
    run_slowly(&cluster, &format!("append t {}", file_with(&cluster, &lines))).await.ok();
    assert_crossed_once(&namespace, 1);
}

#[tokio::test]
async fn retries_do_not_log_a_record_again_while_it_is_replicated() {
    let mut namespace = Namespace::enter().await;
    let cluster = Cluster::of(3).start().await;
    let (leader, term) = cluster.leader_and_term().await;
    for follower in cluster.others(leader) {
        namespace.thin_link(Packets::To(&cluster.nodes[follower].peer_address), THINNEST_KBIT);
    }
    let input = file_with(&cluster, &largest_line());
    let mut load = Process::spawn(&mut cluster.command(&format!("append t {input} --timeout 3m")));
    wait_up_to(TRANSFER_TIMEOUT, "the load", async || (!load.is_running()).then_some(())).await;
    load.finish().await.ok();

    let node = &cluster.nodes[leader];
    assert!(node.metric("raftlog_refusals_total{reason=\"QUORUM_TIMEOUT\"}").await > Some(0.0));
    assert!(node.metric("raftlog_log_bytes").await.unwrap() < 1.1 * LARGEST_VALUE_BYTES as f64);
    assert_crossed_once(&namespace, 2);
    assert_eq!(cluster.leader_and_term().await, (leader, term));
}

#[tokio::test]
async fn a_follower_catches_up_while_the_verdict_says_that_it_is_behind() {
    let mut namespace = Namespace::enter().await;
    let mut cluster = Cluster::of(3).start().await;
    let (leader, term) = cluster.leader_and_term().await;
    let follower = cluster.others(leader)[0];
    cluster.nodes[follower].stop().await;
    let request = batch_of("t", vec![largest_line().into()]);
    append(&connect(&cluster.nodes[leader]), request).await.unwrap();
    namespace.thin_link(Packets::To(&cluster.nodes[follower].peer_address), THINNEST_KBIT);
    cluster.nodes[follower].start();

    let client = cluster.nodes[leader].client();
    let verdict = async || client.status().await.unwrap().verdict;
    wait_until("the follower to be named", async || verdict().await.contains("entries behind"))
        .await;
    wait_up_to(TRANSFER_TIMEOUT, "the follower to catch up", async || {
        tokio::time::sleep(Duration::from_secs(1)).await;
        verdict().await.starts_with("healthy").then_some(())
    })
    .await;
    assert_crossed_once(&namespace, 1);
    assert_eq!(cluster.nodes[follower].records("t").await.len(), 1);
    assert_eq!(cluster.leader_and_term().await, (leader, term));
}

#[tokio::test]
async fn the_verdict_names_a_follower_that_retention_has_overtaken() {
    let mut namespace = Namespace::enter().await;
    let mut cluster = Cluster::of(3).set("retention.max_size=1MB").start().await;
    let leader = cluster.leader().await;
    let follower = cluster.others(leader)[0];
    cluster.nodes[follower].stop().await;
    let first_segment = cluster.nodes[leader].files("commitlog", "seg").remove(0);
    for _ in 0..24 {
        let request = batch_of("t", vec![vec![1; 1 << 20].into()]);
        append(&connect(&cluster.nodes[leader]), request).await.unwrap();
    }
    wait_until("a purge", async || !first_segment.exists()).await;
    namespace.thin_link(Packets::To(&cluster.nodes[follower].peer_address), 4 * THINNEST_KBIT);
    cluster.nodes[follower].start();

    let client = cluster.nodes[leader].client();
    let expected = format!("{} is starting again from a snapshot", cluster.nodes[follower].name);
    wait_until(&expected, async || client.status().await.unwrap().verdict.contains(&expected))
        .await;
}
