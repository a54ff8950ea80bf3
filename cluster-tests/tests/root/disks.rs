//! Disks that fail or fill up, and the chaos runner with all its faults.

use cluster_tests::faults::Syncs;
use cluster_tests::grpc::*;
use cluster_tests::{Cluster, WRITE_PATHS, chaos, seed, wait_for, wait_until};
use raftlog_proto::v1::AppendRequest;
use raftlog_proto::{Outcome, Reason};

use crate::on_volumes;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn no_guarantee_breaks_under_one_of_each_fault_on_either_size_and_write_path() {
    let seed = seed() & !7;
    let episodes = 27;
    let as_root = true;
    for seed in [seed + 1, seed + 2] {
        chaos::run(seed, episodes, as_root, &[]).await.assert_clean();
    }
}

#[tokio::test]
async fn a_failed_sync_is_never_acknowledged() {
    for (size, write_path) in [(1, WRITE_PATHS[0]), (3, WRITE_PATHS[1])] {
        let mut cluster = Cluster::of(size).set(write_path).start().await;
        let leader = cluster.leader().await;
        let node = &mut cluster.nodes[leader];
        append(&connect(node), batch("t", "before")).await.unwrap();
        let fault = Syncs::fail(node).await;
        append(&connect(node), produced("p", 0, batch("t", "during"))).await.unwrap_err();
        node.process().finish().await.assert_failed(1, "cannot sync");
        drop(fault);

        cluster.start_all().await;
        let retried =
            append(&connect(&cluster.nodes[leader]), produced("p", 0, batch("t", "during"))).await;
        assert_eq!(retried.unwrap().first_offset, Some(1));
        assert_eq!(words(&cluster.nodes[leader].records("t").await), "before during");
    }
}

#[tokio::test]
async fn a_full_disk_stops_only_appends_until_there_is_room() {
    // With no reserve to keep, it is the next segment that cannot be had.
    for (write_path, min_free, on_leader) in [
        (WRITE_PATHS[0], "20MiB", true),
        (WRITE_PATHS[1], "0", true),
        (WRITE_PATHS[0], "20MiB", false),
    ] {
        let builder = Cluster::of(3).set(write_path).set(&format!("storage.min_free={min_free}"));
        // Otherwise a leader that is full would soon hand over.
        let builder = builder.set("leader.slow_disk=1h");
        let (volumes, cluster) = on_volumes(builder).await;
        let leader = cluster.leader().await;
        let term = cluster.client().status().await.unwrap().term;
        let log = connect(&cluster.nodes[leader]);
        let large = AppendRequest { records: vec![record(vec![1; 1 << 20])], ..batch("t", "") };
        append(&log, large.clone()).await.unwrap();
        let full = if on_leader { vec![leader] } else { cluster.others(leader) };
        let fillers: Vec<_> = full.iter().map(|&node| volumes[node].fill()).collect();

        let mut acknowledged = 1;
        let refusal = wait_for("a refusal", async || {
            append(&log, large.clone()).await.map(|_| acknowledged += 1).err()
        });
        let refusal = failure::<()>(Err(refusal.await));
        assert_eq!((refusal.reason(), refusal.outcome()), (Reason::DiskFull, Outcome::NotWritten));
        assert_eq!(cluster.nodes[full[0]].records("t").await.len() as u64, acknowledged);
        assert!(cluster.verdict().await.starts_with("full: "));

        drop(fillers);
        let answer = wait_for("room", async || append(&log, batch("t", "x")).await.ok()).await;
        assert_eq!(answer.first_offset, Some(acknowledged));
        assert_eq!(cluster.client().status().await.unwrap().term, term);
    }
}

#[tokio::test]
async fn a_node_started_on_a_disk_with_no_byte_free_serves_reads() {
    let (volumes, mut cluster) = on_volumes(Cluster::of(3)).await;
    cluster.run("append t", "before").await.ok();
    cluster.nodes[0].records("t").await;
    cluster.nodes[0].stop().await;
    let filler = volumes[0].fill();
    cluster.nodes[0].start();
    assert_eq!(words(&cluster.nodes[0].records("t").await), "before");
    drop(filler);
    wait_until("appends to work", async || cluster.run("append t", "after").await.code == Some(0))
        .await;
    assert_eq!(words(&cluster.nodes[0].records("t").await), "before after");
}

#[tokio::test]
async fn retention_frees_a_disk_that_is_below_its_reserve() {
    let (_volumes, mut cluster) = on_volumes(Cluster::of(3).set("storage.min_free=380MiB")).await;
    let log = connect(&cluster.nodes[cluster.leader().await]);
    let large = AppendRequest { records: vec![record(vec![1; 4 << 20])], ..batch("t", "") };
    let refusal = wait_for("a refusal", async || append(&log, large.clone()).await.err()).await;
    assert_eq!(failure::<()>(Err(refusal)).reason(), Reason::DiskFull);
    for node in &mut cluster.nodes {
        node.configure("retention.max_size = '8MiB'").await;
    }
    wait_until("room", async || append(&log, batch("t", "x")).await.is_ok()).await;
}

#[tokio::test]
async fn a_failed_sync_during_a_repair_stops_the_node() {
    let mut cluster =
        Cluster::of(3).set("scrub.interval=100ms").set("scrub.rate=256MiB").start().await;
    cluster.fill("t", 20).await;
    let node = &mut cluster.nodes[0];
    node.stop().await;
    node.start();
    node.client().topics().await.unwrap();
    let _fault = Syncs::fail(node).await;
    cluster_tests::faults::flip(&node.files("commitlog", "seg")[0], 5_000_000);
    node.process().finish().await.assert_failed(1, "cannot sync");
}

#[tokio::test]
async fn clean_is_refused_without_loss_until_there_is_room() {
    let (volumes, cluster) =
        on_volumes(Cluster::of(3).set("leader.slow_disk=1h").set("storage.min_free=0")).await;
    cluster.run("append t", "kept").await.ok();
    let leader = cluster.leader().await;
    let filler = volumes[leader].fill();
    // The rest of the open segment and the next one would do, so they are used up too.
    let log = connect(&cluster.nodes[leader]);
    let large = AppendRequest { records: vec![record(vec![1; 1 << 20])], ..batch("other", "") };
    wait_until("a refusal", async || append(&log, large.clone()).await.is_err()).await;
    let is_short = async || cluster.nodes[leader].metric("raftlog_cleaner_short_of_room").await;
    wait_until("the leader to notice", async || is_short().await == Some(1.0)).await;
    let refused = cluster.run("clean", "").await;
    assert!(refused.code == Some(1) && refused.stderr.contains("too little room"), "{refused:?}");

    drop(filler);
    wait_until("room", async || is_short().await == Some(0.0)).await;
    cluster.run("clean", "").await.ok();
    assert_eq!(cluster.run("read t", "").await.ok(), "kept\n");
}
