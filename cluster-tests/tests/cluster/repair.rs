//! Damage is found, repaired from another node, and never served.

use std::fs;

use cluster_tests::faults::flip;
use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Node, wait_for, wait_until};
use tokio::io::AsyncWriteExt;

/// Flips a bit in the middle of the oldest run of the index, once there is one.
async fn damage_the_index(node: &Node) {
    let oldest_run = async || node.files("index", "idx").into_iter().next();
    let run = wait_for("a run of the index", oldest_run).await;
    flip(&run, fs::metadata(&run).unwrap().len() / 2);
}

/// Flips a bit in the value `text`, wherever it is stored. Returns the file's name.
fn damage(node: &Node, text: &str) -> String {
    for path in node.files("commitlog", "seg") {
        if let Some(at) = fs::read(&path)
            .unwrap()
            .windows(text.len())
            .position(|window| window == text.as_bytes())
        {
            flip(&path, at as u64);
            return path.file_name().unwrap().to_string_lossy().into_owned();
        }
    }
    panic!("{text} is not stored");
}

#[tokio::test]
async fn the_scrub_repairs_a_running_leader_before_any_reader_comes() {
    let mut cluster =
        Cluster::of(3).set("scrub.interval=100ms").set("scrub.rate=64MiB").start().await;
    let expected = cluster.fill_segments().await;
    let leader = cluster.leader().await;
    let node = &mut cluster.nodes[leader];
    let segments = node.files("commitlog", "seg");
    let stranger = node.data_dir.join("commitlog/notes.seg");
    fs::write(&stranger, "mine").unwrap();
    flip(&segments[0], 5_000_000);
    fs::remove_file(&segments[1]).unwrap();
    node.wait_for_count("repairs", 2).await;
    assert!(
        node.log().contains("fails its checksum")
            && node.log().contains("is missing: it holds entries")
    );

    // The open segment is sealed first.
    flip(&segments[2], 100_000);
    node.wait_for_count("repairs", 3).await;
    assert!(node.records("t").await == expected);
    node.stop().await;
    node.inspect().await.ok();
    assert_eq!(fs::read(stranger).unwrap(), b"mine");
}

#[tokio::test]
async fn a_reader_that_meets_damage_gets_the_good_records_though_every_node_has_some() {
    let mut cluster = Cluster::of(3).set("scrub.rate=1KiB").start().await;
    let expected = cluster.fill_segments().await;
    for (number, node) in (1..).zip(&mut cluster.nodes) {
        node.stop().await;
        flip(&node.files("commitlog", "seg")[0], number * 4_000_000);
        let inspection = node.inspect().await;
        inspection.assert_failed(1, "is damaged");
        assert_eq!(inspection.json()["segments"][0]["damaged_entries"], 1);
    }
    cluster.start_all().await;
    for node in &cluster.nodes {
        assert!(node.records("t").await == expected);
        node.wait_for_count("repairs", 1).await;
    }
}

#[tokio::test]
async fn with_the_only_good_copy_down_the_others_wait_for_it() {
    let mut cluster = Cluster::of(3).start().await;
    let good = cluster.leader().await;
    let [damaged, behind] = cluster.others(good)[..] else { unreachable!() };
    cluster.nodes[behind].kill();
    cluster.run("append t", "precious").await.ok();
    cluster.nodes[damaged].stop().await;
    cluster.nodes[good].kill();
    let file = damage(&cluster.nodes[damaged], "precious");

    [damaged, behind].iter().for_each(|&node| cluster.nodes[node].start());
    let waiting = format!("Waiting for a good copy from {}", cluster.nodes[good].name);
    cluster.nodes[damaged].expect_warning(&waiting).await;
    cluster.nodes[damaged].expect_warning(&format!("{file} is damaged at byte")).await;
    assert_eq!(cluster.run("append t --timeout 3s", "usurper").await.code, Some(1));
    cluster.start_all().await;
    for node in &cluster.nodes {
        assert!(words(&node.records("t").await).starts_with("precious"));
    }
}

#[tokio::test]
async fn with_no_good_copy_a_node_stops_rather_than_cut_the_entry() {
    let mut cluster = Cluster::of(1).start().await;
    cluster.run("append t", "precious").await.ok();
    let node = &mut cluster.nodes[0];
    node.stop().await;
    let file = damage(node, "precious");
    let segment = node.files("commitlog", "seg").remove(0);
    let before = fs::read(&segment).unwrap();
    node.start();
    node.process().finish().await.assert_failed(1, &format!("{file} is damaged at byte"));
    assert!(fs::read(segment).unwrap() == before);
}

#[tokio::test]
async fn a_damaged_or_missing_tail_that_was_never_committed_does_not_keep_its_node_down() {
    for is_missing in [false, true] {
        let mut cluster = Cluster::of(3).set("timeouts.quorum=300ms").start().await;
        cluster.run("append t", "committed").await.ok();
        let leader = cluster.leader().await;
        cluster.others(leader).iter().for_each(|&node| cluster.nodes[node].kill());
        let node = &mut cluster.nodes[leader];
        append(&connect(node), batch("t", "doomed")).await.unwrap_err();
        node.stop().await;
        match is_missing {
            true => fs::remove_file(node.files("commitlog", "seg").remove(0)).unwrap(),
            false => drop(damage(node, "doomed")),
        }
        // The old leader looks for a copy before the others have replaced the entry.
        cluster.start_all().await;
        cluster.settle().await;
        assert_eq!(words(&cluster.nodes[leader].records("t").await), "committed");
    }
}

#[tokio::test]
async fn damage_that_cannot_be_repaired_shows_in_the_verdict() {
    let cluster = Cluster::of(1).set("scrub.interval=100ms").set("scrub.rate=256MiB").start().await;
    cluster.fill_segments().await;
    let segment = cluster.nodes[0].files("commitlog", "seg").remove(0);
    for verdict in ["damaged: n1 has", "healthy"] {
        flip(&segment, 5_000_000);
        wait_until(verdict, async || cluster.verdict().await.starts_with(verdict)).await;
    }
}

#[tokio::test]
async fn replicas_that_differ_raise_an_alarm() {
    let mut cluster = Cluster::of(3).start().await;
    cluster.run("append needle", "x").await.ok();
    cluster.fill_segments().await;
    let leader = cluster.leader().await;
    let follower = cluster.others(leader)[0];
    let node = &mut cluster.nodes[follower];
    node.stop().await;
    // A wrong state under a right checksum, as a bug would leave it.
    let path = node.files("checkpoints", "ckpt").pop().unwrap();
    let mut bytes = fs::read(&path).unwrap();
    let name = bytes.windows(6).position(|window| window == b"needle").unwrap();
    bytes[name] = b'N';
    let checksum = crc32c::crc32c_append(crc32c::crc32c(&bytes[..12]), &bytes[16..]);
    bytes[12..16].copy_from_slice(&checksum.to_le_bytes());
    fs::write(path, bytes).unwrap();
    node.start();

    cluster.run("append needle", "y").await.ok();
    let node = &cluster.nodes[leader];
    let name = &cluster.nodes[follower].name;
    let differs = format!(r#"raftlog_follower_differs{{follower="{name}"}}"#);
    wait_until("the leader to notice", async || node.metric(&differs).await == Some(1.0)).await;
    assert!(cluster.verdict().await.starts_with(&format!("diverged: {name} ")));
}

/// A node with one record, which has been killed.
async fn after_a_crash() -> Cluster {
    let mut cluster = Cluster::of(1).start().await;
    cluster.run("append t", "x").await.ok();
    cluster.nodes[0].kill();
    cluster
}

#[tokio::test]
async fn inspect_describes_a_torn_tail_without_cutting_it() {
    let cluster = after_a_crash().await;
    let node = &cluster.nodes[0];
    let segment = node.files("commitlog", "seg").remove(0);
    flip(&segment, 1 << 20);
    let before = fs::read(&segment).unwrap();
    let inspection = node.inspect().await;
    inspection.ok();
    let report = inspection.json();
    assert_eq!(report["name"], "n1");
    assert_eq!(report["stopped_cleanly"], false);
    assert_eq!(report["torn_tail"], true);
    assert_eq!(report["segments"][0]["first_index"], 0);
    assert_eq!(report["segments"][0]["last_index"], 3);
    assert!(fs::read(segment).unwrap() == before);
}

#[tokio::test]
async fn inspect_names_a_damaged_vote() {
    let cluster = after_a_crash().await;
    let node = &cluster.nodes[0];
    flip(&node.data_dir.join("commitlog/vote"), 20);
    let report = node.inspect().await.json();
    assert!(report["problems"][0].as_str().unwrap().contains("vote is damaged"));
}

#[tokio::test]
async fn inspect_refuses_what_is_not_the_folder_of_a_stopped_node() {
    let cluster = Cluster::of(1).start().await;
    cluster.nodes[0].inspect().await.assert_failed(1, "is in use by another process");
    let parent = cluster.run(&format!("inspect {}", cluster.root.path().display()), "").await;
    parent.assert_failed(1, "is not a node's data folder");
}

#[tokio::test]
async fn a_damaged_index_is_rebuilt_without_ending_the_process_or_its_connections() {
    let mut cluster =
        Cluster::of(3).set("scrub.interval=100ms").set("scrub.rate=256MiB").start().await;
    let expected = cluster.fill_segments().await;
    let leader = cluster.leader().await;
    let node = &mut cluster.nodes[leader];
    let mut connection = tokio::net::TcpStream::connect(&node.address).await.unwrap();
    connection.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await.unwrap();
    let threads = format!("/proc/{}/task", node.process().id());
    let log_threads = || {
        let names = fs::read_dir(&threads)
            .unwrap()
            .flatten()
            .map(|thread| fs::read(thread.path().join("comm")));
        names.flatten().filter(|name| name.starts_with(b"log-")).count()
    };

    for round in 1..=2 {
        damage_the_index(node).await;
        node.wait_for_count("reopens", round).await;
        assert!(node.records("t").await == expected);
        assert_eq!(log_threads(), 3);
    }
    // The server's own first frames, and then no end of the stream.
    while let Ok(count) = connection.try_read(&mut [0; 1024]) {
        assert_ne!(count, 0, "the connection was closed");
    }
}

#[tokio::test]
async fn a_reader_that_has_stalled_keeps_no_file_of_a_reopened_log() {
    let mut cluster =
        Cluster::of(1).set("scrub.interval=100ms").set("scrub.rate=256MiB").start().await;
    cluster.fill_segments().await;
    let node = &mut cluster.nodes[0];
    let mut pages = connect(node).follow(from("t", 0)).await.unwrap().into_inner();
    pages.message().await.unwrap();
    damage_the_index(node).await;
    node.wait_for_count("reopens", 1).await;

    let first_segment = node.files("commitlog", "seg").remove(0);
    node.configure("retention.max_size = '1MiB'").await;
    let maps = format!("/proc/{}/maps", node.process().id());
    wait_until("the deleted segment to be unmapped", async || {
        !first_segment.exists() && !fs::read_to_string(&maps).unwrap().contains(".seg (deleted)")
    })
    .await;
}

#[tokio::test]
async fn a_leader_hands_over_before_it_reopens_its_log() {
    let cluster = Cluster::of(3).set("scrub.interval=100ms").set("scrub.rate=256MiB").start().await;
    cluster.fill_segments().await;
    let (leader, term) = cluster.leader_and_term().await;
    let node = &cluster.nodes[leader];
    damage_the_index(node).await;
    node.wait_for_count("reopens", 1).await;
    // The reopening is counted after the hand-over, which ends when the successor leads.
    let terms =
        cluster.others(leader).into_iter().map(|other| cluster.nodes[other].metric("raftlog_term"));
    assert!(futures_util::future::join_all(terms).await.contains(&Some(term as f64 + 1.0)));
}
