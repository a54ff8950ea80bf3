//! Disks that fail or fill up, a clock that jumps, and the chaos runner with all its faults.

use cluster_tests::faults::Syncs;
use cluster_tests::grpc::*;
use cluster_tests::{Cluster, WRITE_PATHS, chaos, seed, wait_for, wait_until};
use raftlog_proto::v1::AppendRequest;
use raftlog_proto::{Outcome, Reason};

use crate::on_volumes;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn no_guarantee_breaks_under_one_of_each_fault_on_either_size_and_write_path() {
    let seed = seed() & !7;
    for seed in [seed + 1, seed + 2] {
        chaos::run(seed, 17, true).await.assert_clean();
    }
}

#[tokio::test]
async fn a_failed_sync_is_never_acknowledged_and_stops_the_node_which_then_comes_back() {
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
async fn a_full_disk_refuses_appends_serves_reads_and_recovers_with_no_restart() {
    // With no reserve to keep, it is the next segment that cannot be had.
    for (write_path, min_free, on_leader) in [
        (WRITE_PATHS[0], "20MiB", true),
        (WRITE_PATHS[1], "0", true),
        (WRITE_PATHS[0], "20MiB", false),
    ] {
        let builder = Cluster::of(3).set(write_path).set(&format!("storage.min_free={min_free}"));
        let (volumes, cluster) = on_volumes(builder).await;
        let (leader, term) =
            (cluster.leader().await, cluster.client().status().await.unwrap().term);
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
        assert!(cluster.client().status().await.unwrap().verdict.starts_with("full: "));

        drop(fillers);
        let answer = wait_for("room", async || append(&log, batch("t", "x")).await.ok()).await;
        assert_eq!(answer.first_offset, Some(acknowledged));
        assert_eq!(cluster.client().status().await.unwrap().term, term);
    }
}

#[tokio::test]
async fn a_node_starts_on_a_disk_with_no_byte_free_and_serves_reads() {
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
async fn a_clock_that_jumps_by_a_year_causes_no_election_and_no_step_back_in_time() {
    let mut cluster = Cluster::of(3).build();
    let library =
        format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
    let shift = cluster.root.path().join("shift");
    std::fs::write(&shift, "+0").unwrap();
    let variables = [
        ("LD_PRELOAD", library.as_str()),
        ("FAKETIME_TIMESTAMP_FILE", shift.to_str().unwrap()),
        ("FAKETIME_NO_CACHE", "1"),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
    ];
    cluster
        .nodes
        .iter_mut()
        .for_each(|node| node.variables = variables.map(|(a, b)| (a.into(), b.into())).into());
    cluster.start_all().await;
    let term = cluster.client().status().await.unwrap().term;
    for jump in ["+0", "+365d", "-365d"] {
        let draft = shift.with_extension("draft");
        std::fs::write(&draft, jump).and_then(|()| std::fs::rename(draft, &shift)).unwrap();
        cluster.run("append t", jump).await.ok();
    }
    let times: Vec<i64> =
        cluster.nodes[0].records("t").await.iter().map(|it| it.timestamp_ms).collect();
    assert!(times[1] - times[0] >= 365 * 86_400_000 && times[2] == times[1], "{times:?}");
    assert_eq!(cluster.client().status().await.unwrap().term, term);
}
