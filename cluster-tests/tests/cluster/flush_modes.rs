//! The ways to wait for less than a flush, and changing them on a running node.

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Node, WRITE_PATHS, wait_until};
use raftlog_proto::v1::{Ack, AppendRequest};

async fn is_all_flushed(node: &Node) -> bool {
    node.metric("raftlog_dirty_bytes").await == Some(0.0)
}

#[tokio::test]
async fn a_reload_on_the_leader_switches_the_mode_of_every_node() {
    for write_path in WRITE_PATHS {
        let mut cluster = Cluster::of(3).set(write_path).start().await;
        let leader = cluster.leader().await;
        let log = connect(&cluster.nodes[leader]);
        let follower = cluster.others(leader)[0];
        let flushed = async || append(&log, batch("t", "x")).await.unwrap().flushed;
        cluster.nodes[follower].configure("flush.mode = 'async'").await;
        assert!(flushed().await);

        cluster.nodes[leader].configure("[flush]\nmode = 'async'\ninterval = '1h'").await;
        wait_until("the async mode", async || !flushed().await).await;
        for node in &cluster.nodes {
            // An append that follows a synced one closely is synced with it.
            wait_until("unflushed bytes", async || !flushed().await && !is_all_flushed(node).await)
                .await;
        }

        cluster.nodes[leader].configure("").await;
        wait_until("the sync mode", async || flushed().await).await;
        for node in &cluster.nodes {
            wait_until("everything flushed", async || is_all_flushed(node).await).await;
        }
    }
}

#[tokio::test]
async fn a_reload_of_a_file_with_a_mistake_keeps_the_mode() {
    let mut cluster = Cluster::of(1).start().await;
    let node = &mut cluster.nodes[0];
    let log = connect(node);
    let flushed = async || append(&log, batch("t", "x")).await.unwrap().flushed;
    node.configure("[flush]\nmode = 'async'\ninterval = '1h'").await;
    wait_until("the async mode", async || !flushed().await).await;

    node.configure("flush.mod = 'sync'").await;
    node.expect_warning("did you mean flush.mode?").await;
    assert!(!flushed().await, "a bad file changed the mode");
}

/// A node in the async mode with a few unflushed bytes. It flushes at 64 KiB, or after an hour.
async fn with_unflushed_bytes() -> (Cluster, Log) {
    let mut cluster = Cluster::of(1).set("flush.mode=async").set("flush.interval=5ms").build();
    cluster.nodes[0].configure("[flush]\nmin_size = '64KiB'\nmax_delay = '1h'").await;
    cluster.start_all().await;
    let node = &cluster.nodes[0];
    let log = connect(node);
    let is_dirty =
        async || append(&log, batch("t", "x")).await.is_ok() && !is_all_flushed(node).await;
    wait_until("unflushed bytes", is_dirty).await;
    (cluster, log)
}

#[tokio::test]
async fn the_async_mode_flushes_by_size() {
    let (cluster, log) = with_unflushed_bytes().await;
    append(&log, batch("t", &"x".repeat(64 << 10))).await.unwrap();
    wait_until("a flush by size", async || is_all_flushed(&cluster.nodes[0]).await).await;
}

#[tokio::test]
async fn the_async_mode_flushes_by_age() {
    let (mut cluster, log) = with_unflushed_bytes().await;
    let node = &mut cluster.nodes[0];
    node.configure("[flush]\nmin_size = '1GiB'\nmax_delay = '50ms'").await;
    append(&log, batch("t", "x")).await.unwrap();
    wait_until("a flush by age", async || is_all_flushed(node).await).await;
}

#[tokio::test]
async fn the_async_mode_loses_nothing_at_a_stop() {
    let (mut cluster, _log) = with_unflushed_bytes().await;
    let node = &mut cluster.nodes[0];
    let expected = node.records("t").await;
    node.stop().await;
    node.start();
    assert_eq!(node.records("t").await, expected);
}

#[tokio::test]
async fn ack_page_cache_answers_before_the_records_have_offsets() {
    let cluster = Cluster::of(3).start().await;
    for node in &cluster.nodes {
        let request = AppendRequest { ack: Ack::PageCache.into(), ..batch("t", &node.name) };
        let answer = append(&connect(node), request).await.unwrap();
        let timings = answer.timings.unwrap();
        assert_eq!((answer.first_offset, answer.flushed), (None, false));
        assert_eq!((timings.flush_us, timings.quorum_us, timings.apply_us), (0, 0, 0));
    }
    let appended = cluster.run("append t --ack page-cache", "a\nb").await;
    assert!(appended.stderr.ends_with("without waiting for a flush\n"), "{appended:?}");
    assert_eq!(words(&cluster.nodes[0].local_records("t", 5).await), "n1 n2 n3 a b");
}

#[tokio::test]
async fn storage_in_memory_reports_no_flush() {
    let cluster = Cluster::of(1).set("storage.kind=memory").start().await;
    let answer = append(&connect(&cluster.nodes[0]), batch("t", "a")).await.unwrap();
    assert_eq!((answer.first_offset, answer.flushed), (Some(0), false));
}

#[tokio::test]
async fn storage_in_memory_survives_its_leader_without_touching_a_folder() {
    let mut cluster = Cluster::of(3).set("storage.kind=memory").start().await;
    let leader = cluster.leader().await;
    append(&connect(&cluster.nodes[leader]), batch("t", "a")).await.unwrap();
    cluster.run("bench --size 1MiB --records 40", "").await.ok();
    cluster.nodes[leader].kill();
    assert_eq!(cluster.run("read t", "").await.ok(), "a\n");
    cluster.start_all().await;
    assert_eq!(words(&cluster.nodes[leader].records("t").await), "a");
    assert!(cluster.nodes.iter().all(|node| !node.data_dir.exists()));
}
