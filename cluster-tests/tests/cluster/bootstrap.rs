//! Nodes become one cluster, and a folder is never taken for another.

use std::fs;
use std::path::Path;
use std::time::Duration;

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Process, seed};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// Every file below `dir`, with its content.
fn contents(dir: &Path) -> Vec<(std::path::PathBuf, Vec<u8>)> {
    let mut paths: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    let read = |path: std::path::PathBuf| match path.is_dir() {
        true => contents(&path),
        false => vec![(path.clone(), fs::read(path).unwrap())],
    };
    paths.into_iter().flat_map(read).collect()
}

#[tokio::test]
async fn a_cluster_is_founded_only_once_every_founder_is_there() {
    let mut cluster = Cluster::of(3).build();
    cluster.nodes[..2].iter_mut().for_each(|node| node.start());
    cluster.nodes[0].expect_warning("n3 does not answer").await;
    let status = cluster.run("status --json", "").await;
    status.assert_failed(1, "2 of 3 nodes answer, and founding a cluster takes all");
    assert!(status.json()["leader"].is_null());
    cluster.start_all().await;
    assert_eq!(
        append(&connect(&cluster.nodes[2]), batch("t", "x")).await.unwrap().first_offset,
        Some(0)
    );
}

#[tokio::test]
async fn crashes_at_any_point_of_founding_end_in_one_cluster() {
    let mut rng = StdRng::seed_from_u64(seed());
    for _ in 0..6 {
        let mut cluster = Cluster::of(3).build();
        cluster.nodes.iter_mut().for_each(|node| node.start());
        for _ in 0..6 {
            // This is the moment of the fault, and not a wait for anything.
            tokio::time::sleep(Duration::from_millis(rng.random_range(0..40))).await;
            let node = &mut cluster.nodes[rng.random_range(0..4) % 3];
            node.kill();
            node.start();
        }
        cluster.start_all().await;
        let status = cluster.client().status().await.unwrap();
        for node in &cluster.nodes {
            assert_eq!(node.client().status().await.unwrap().cluster_id, status.cluster_id);
        }
        cluster.client().producer("t").unwrap().send(record("x")).await.unwrap().await.unwrap();
    }
}

#[tokio::test]
async fn a_new_folder_cannot_take_a_live_name_an_unknown_one_or_another_kind_of_storage() {
    let running = Cluster::of(3).start().await;
    let mut other = Cluster::of(1).build();
    let intruder = &mut other.nodes[0];
    for (name, kind, expected) in [
        ("n1", "file", "has a live member n1"),
        ("n9", "file", "has no member n9"),
        ("n1", "memory", "give every node the same"),
    ] {
        let listed = running.nodes[0].founders.split_once(',').unwrap().1;
        intruder.founders = format!(
            "{name}={},{listed},n0={}",
            intruder.peer_address, running.nodes[0].peer_address
        );
        intruder.name = name.into();
        intruder.settings = vec![format!("storage.kind={kind}")];
        intruder.data_dir = other.root.path().join(name);
        intruder.start();
        intruder.process().finish().await.assert_failed(1, expected);
    }
}

#[tokio::test]
async fn a_folder_of_another_cluster_or_node_is_refused_untouched() {
    let mut ours = Cluster::of(3).start().await;
    let mut theirs = Cluster::of(3).start().await;
    theirs.kill_all();
    ours.nodes[2].kill();
    for (folder, expected) in
        [(2, "most of the listed nodes are of cluster"), (1, "is n2's, not n3's")]
    {
        let folder = &theirs.nodes[folder].data_dir;
        let before = contents(folder);
        ours.nodes[2].data_dir = folder.clone();
        ours.nodes[2].start();
        ours.nodes[2].process().finish().await.assert_failed(1, expected);
        assert!(contents(folder) == before);
    }
}

#[tokio::test]
async fn a_node_that_lost_just_its_log_does_not_start_with_an_empty_one() {
    let mut cluster = Cluster::of(1).start().await;
    cluster.nodes[0].kill();
    fs::remove_dir_all(cluster.nodes[0].data_dir.join("commitlog")).unwrap();
    cluster.nodes[0].start();
    cluster.nodes[0].process().finish().await.assert_failed(1, "manifest is missing");
}

#[tokio::test]
async fn a_port_in_use_is_one_clear_error() {
    let running = Cluster::of(1).start().await;
    let same_ports = Process::spawn(&mut running.nodes[0].command()).finish().await;
    same_ports.assert_failed(1, "is already in use: stop what listens there, or change --listen");
}

#[tokio::test]
async fn a_folder_in_use_is_one_clear_error() {
    let running = Cluster::of(1).start().await;
    let mut other = Cluster::of(1).build();
    other.nodes[0].data_dir = running.nodes[0].data_dir.clone();
    other.nodes[0].start();
    other.nodes[0].process().finish().await.assert_failed(1, "is in use by another process");
}
