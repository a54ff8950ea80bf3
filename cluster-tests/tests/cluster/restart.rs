//! What a data folder holds across stops, crashes and damage.

use std::fs;
use std::path::PathBuf;

use cluster_tests::faults::flip;
use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Node, wait_until};
use raftlog_client::{Reason, StoredRecord};

/// Appends 40 MB to the topics `a` and `b`, which fills two segments. Returns topic `a`.
async fn fill(cluster: &Cluster) -> Vec<StoredRecord> {
    let producers = ["a", "b"].map(|topic| cluster.client().producer(topic).unwrap());
    for number in 0..400 {
        let value = format!("{number:<1000}").repeat(100);
        producers[number % 2].send(record(value)).await.unwrap();
    }
    for producer in &producers {
        producer.flush().await.unwrap();
    }
    let node = &cluster.nodes[0];
    wait_until("two checkpoints", async || node.files("checkpoints", "ckpt").len() >= 2).await;
    node.records("a").await
}

#[tokio::test]
async fn what_was_stored_survives_clean_stops_crashes_and_another_segment_size() {
    let mut cluster = Cluster::of(3).start().await;
    let request = produced("p", 0, batch("early", "x"));
    append(&connect(&cluster.nodes[0]), request.clone()).await.unwrap();
    let expected = fill(&cluster).await;
    for clean in [true, false, true] {
        for node in &mut cluster.nodes {
            if clean {
                node.stop().await
            } else {
                node.kill()
            }
            node.settings.push(format!("storage.segment_size={}MiB", 17 + node.settings.len()));
        }
        cluster.start_all().await;
        for node in &cluster.nodes {
            assert!(node.records("a").await == expected, "{} differs", node.name);
        }
        assert!(append(&connect(&cluster.nodes[0]), request.clone()).await.unwrap().duplicate);
    }
}

#[tokio::test]
async fn each_payload_is_stored_once() {
    let mut cluster = Cluster::of(1).start().await;
    fill(&cluster).await;
    cluster.nodes[0].stop().await;
    let folders = ["", "commitlog", "index", "checkpoints"];
    let entries = folders
        .iter()
        .flat_map(|folder| fs::read_dir(cluster.nodes[0].data_dir.join(folder)).unwrap());
    let paths = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    let copies = |path: PathBuf| {
        fs::read(path).unwrap().windows(5).filter(|window| window == b"123  ").count()
    };
    assert_eq!(paths.map(copies).sum::<usize>(), 100, "the value repeats its number 100 times");
}

#[tokio::test]
async fn a_node_that_restarts_alone_serves_local_reads_of_what_it_knew_committed() {
    let mut cluster = Cluster::of(3).start().await;
    append(&connect(&cluster.nodes[0]), batch("t", "a b")).await.unwrap();
    cluster.nodes[1].records("t").await;
    for node in &mut cluster.nodes {
        node.stop().await;
    }
    cluster.nodes[1].start();
    assert_eq!(words(&cluster.nodes[1].local_records("t", 2).await), "a b");
}

#[tokio::test]
async fn a_follower_that_was_away_for_several_segments_catches_up() {
    let mut cluster = Cluster::of(3).start().await;
    cluster.nodes[2].kill();
    let expected = fill(&cluster).await;
    cluster.nodes[2].start();
    assert!(cluster.nodes[2].records("a").await == expected);
}

#[tokio::test]
async fn lost_or_damaged_indexes_and_checkpoints_are_rebuilt() {
    let mut cluster = Cluster::of(1).start().await;
    let expected = fill(&cluster).await;
    let spoilers: [fn(&Node); 5] = [
        |node| flip(&node.files("index", "idx")[0], 100),
        |node| flip(node.files("checkpoints", "ckpt").last().unwrap(), 30),
        |node| flip(&node.files("index", "idx")[0], 20),
        |node| fs::remove_dir_all(node.data_dir.join("checkpoints")).unwrap(),
        |node| fs::remove_dir_all(node.data_dir.join("index")).unwrap(),
    ];
    for spoil in spoilers {
        cluster.nodes[0].kill();
        spoil(&cluster.nodes[0]);
        cluster.start_all().await;
        let node = &cluster.nodes[0];
        assert!(node.records("a").await == expected);
        wait_until("new checkpoints", async || node.files("checkpoints", "ckpt").len() >= 2).await;
    }
}

#[tokio::test]
async fn a_checkpoint_that_is_ahead_of_the_log_does_not_purge_the_log() {
    let mut cluster = Cluster::of(1).start().await;
    append(&connect(&cluster.nodes[0]), batch("t", "early")).await.unwrap();
    cluster.nodes[0].stop().await;
    let log = cluster.nodes[0].data_dir.join("commitlog");
    let copy = cluster.root.path().join("copy");
    assert!(
        std::process::Command::new("cp").arg("-r").args([&log, &copy]).status().unwrap().success()
    );
    cluster.start_all().await;
    fill(&cluster).await;
    cluster.nodes[0].stop().await;

    fs::remove_dir_all(&log).unwrap();
    fs::rename(&copy, &log).unwrap();
    cluster.start_all().await;
    assert_eq!(words(&cluster.nodes[0].records("t").await), "early");
    assert_eq!(cluster.client().topics().await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_damaged_record_is_never_served() {
    let mut cluster = Cluster::of(1).start().await;
    fill(&cluster).await;
    cluster.nodes[0].stop().await;
    let segment = cluster.nodes[0].files("commitlog", "seg").remove(0);
    let position =
        fs::read(&segment).unwrap().windows(4).position(|window| window == b" 20 ").unwrap();
    flip(&segment, position as u64);
    cluster.start_all().await;

    let mut log = connect(&cluster.nodes[0]);
    let page = log.read(from("a", 0)).await.unwrap().into_inner();
    let refusal = failure(log.read(from("a", 10)).await);
    assert!(page.next_offset <= 10);
    assert_eq!(refusal.reason(), Reason::DataDamaged);
    assert_eq!(refusal.get("segment"), segment.file_name().unwrap().to_str());
}
