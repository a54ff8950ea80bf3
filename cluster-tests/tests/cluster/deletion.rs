//! Files that are deleted or replaced under a running node.

use std::fs;
use std::path::{Path, PathBuf};

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Node, WRITE_PATHS, wait_for, wait_until};

const CURE: &str = "move this data folder aside";

async fn node_with_a_record(write_path: &str) -> Cluster {
    let cluster = Cluster::of(1).set(write_path).start().await;
    cluster.run("append t", "before").await.ok();
    cluster
}

fn open_segment(node: &Node) -> PathBuf {
    node.files("commitlog", "seg").pop().unwrap()
}

async fn assert_stops_for(node: &mut Node, file: &Path) {
    let ending = node.process().finish().await;
    ending.assert_failed(1, &file.display().to_string());
    ending.assert_failed(1, CURE);
}

#[tokio::test]
async fn a_node_stops_with_the_name_of_a_file_that_it_cannot_do_without() {
    for name in ["identity", "commitlog/manifest", "commitlog/vote"] {
        let mut cluster = node_with_a_record(WRITE_PATHS[0]).await;
        let file = cluster.nodes[0].data_dir.join(name);
        fs::remove_file(&file).unwrap();
        assert_stops_for(&mut cluster.nodes[0], &file).await;
    }
}

#[tokio::test]
async fn a_node_stops_when_an_earlier_manifest_is_put_back() {
    let mut cluster = node_with_a_record(WRITE_PATHS[0]).await;
    let manifest = cluster.nodes[0].data_dir.join("commitlog/manifest");
    let earlier = fs::read(&manifest).unwrap();
    cluster.roll().await;
    fs::write(&manifest, earlier).unwrap();
    assert_stops_for(&mut cluster.nodes[0], &manifest).await;
}

#[tokio::test]
async fn a_node_whose_lock_is_deleted_needs_only_a_restart() {
    let mut cluster = node_with_a_record(WRITE_PATHS[0]).await;
    fs::remove_file(cluster.nodes[0].data_dir.join("lock")).unwrap();
    cluster.nodes[0].process().finish().await.assert_failed(1, "then restart");
    cluster.start_all().await;
    assert_eq!(words(&cluster.nodes[0].records("t").await), "before");
}

#[tokio::test]
async fn a_node_goes_on_without_its_caches_and_its_spare_segment() {
    let mut cluster = node_with_a_record(WRITE_PATHS[0]).await;
    cluster.roll().await;
    let node = &cluster.nodes[0];
    let spare = wait_for("a spare", async || node.files("commitlog", "spare").pop()).await;
    wait_until("a checkpoint", async || !node.files("checkpoints", "ckpt").is_empty()).await;
    fs::remove_file(spare).unwrap();
    for cache in ["index", "checkpoints"] {
        fs::remove_dir_all(node.data_dir.join(cache)).unwrap();
    }
    wait_until("a new spare", async || !node.files("commitlog", "spare").is_empty()).await;
    cluster.roll().await;

    cluster.nodes[0].stop().await;
    cluster.start_all().await;
    assert_eq!(cluster.nodes[0].records("bench").await.len(), 400);
}

#[tokio::test]
async fn a_node_stops_when_its_open_segment_is_deleted_or_swapped_for_a_copy() {
    for (write_path, is_swapped) in WRITE_PATHS.into_iter().zip([true, false]) {
        let mut cluster = node_with_a_record(write_path).await;
        let segment = open_segment(&cluster.nodes[0]);
        let copy = cluster.root.path().join("copy");
        if is_swapped {
            fs::copy(&segment, &copy).and_then(|_| fs::rename(copy, &segment)).unwrap();
        } else {
            fs::remove_file(&segment).unwrap();
        }
        assert_stops_for(&mut cluster.nodes[0], &segment).await;
    }
}

#[tokio::test]
async fn a_sealed_segment_is_written_again_even_with_no_other_node() {
    let mut cluster = node_with_a_record(WRITE_PATHS[0]).await;
    cluster.roll().await;
    let sealed = cluster.nodes[0].files("commitlog", "seg").remove(0);
    fs::remove_file(&sealed).unwrap();
    wait_until("the segment to be written again", async || sealed.exists()).await;
    let empty = cluster.root.path().join("empty");
    fs::write(&empty, "").and_then(|()| fs::rename(empty, &sealed)).unwrap();
    wait_until("the segment to be whole again", async || sealed.metadata().unwrap().len() > 0)
        .await;

    cluster.nodes[0].kill();
    cluster.start_all().await;
    assert_eq!(words(&cluster.nodes[0].records("t").await), "before");
}

#[tokio::test]
async fn emptying_the_leaders_folder_loses_no_record() {
    let mut cluster = Cluster::of(3).start().await;
    cluster.run("append t", "before").await.ok();
    let leader = cluster.leader().await;
    let node = &mut cluster.nodes[leader];
    node.pause();
    fs::remove_dir_all(&node.data_dir).and_then(|()| fs::create_dir(&node.data_dir)).unwrap();
    node.resume();
    let folder = node.data_dir.clone();
    assert_stops_for(node, &folder).await;

    cluster.run("append t", "after").await.ok();
    cluster.nodes[leader].wipe();
    cluster.start_all().await;
    assert_eq!(words(&cluster.nodes[leader].records("t").await), "before after");
}
