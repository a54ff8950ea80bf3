//! Sectors that the device cannot read.

use std::fs;

use cluster_tests::faults::WornFile;
use cluster_tests::{Cluster, WRITE_PATHS, wait_until};

/// Fills two segments and a half, and stops the first node.
async fn filled(write_path: &str) -> Cluster {
    let mut cluster = Cluster::of(3).set(write_path).set("scrub.rate=1KiB").start().await;
    cluster.fill("t", 40).await;
    cluster.nodes[0].records("t").await;
    cluster.nodes[0].stop().await;
    cluster
}

#[tokio::test]
async fn a_reader_that_meets_a_bad_sector_has_it_repaired() {
    for write_path in WRITE_PATHS {
        let mut cluster = filled(write_path).await;
        let expected = cluster.nodes[1].records("t").await;
        let node = &mut cluster.nodes[0];
        let segment = node.files("commitlog", "seg").remove(0);
        let worn = WornFile::in_place_of(&segment);
        node.start();
        node.client().topics().await.unwrap();
        worn.wear_out(12 << 20);

        assert!(node.records("t").await == expected);
        node.expect_warning("cannot be read").await;
        assert!(!segment.is_symlink());
        node.stop().await;
        node.inspect().await.ok();
    }
}

#[tokio::test]
async fn a_node_starts_on_bad_sectors_in_every_kind_of_file_that_can_be_had_again() {
    let mut cluster = filled(WRITE_PATHS[0]).await;
    let expected = cluster.nodes[1].records("t").await;
    let node = &mut cluster.nodes[0];
    let segments = node.files("commitlog", "seg");
    let mut files = vec![segments[0].clone(), segments.last().unwrap().clone()];
    files.push(node.files("commitlog", "pos").remove(1));
    files.push(node.files("index", "idx").remove(0));
    files.push(node.files("checkpoints", "ckpt").pop().unwrap());
    let worn: Vec<_> = files.iter().map(|file| WornFile::in_place_of(file)).collect();
    worn.iter().for_each(|file| file.wear_out(0));
    node.inspect().await.assert_failed(1, "is damaged");

    node.start();
    assert!(node.records("t").await == expected);
    wait_until("the repairs", async || segments.iter().all(|segment| !segment.is_symlink())).await;
    node.stop().await;
    node.inspect().await.ok();
}

#[tokio::test]
async fn a_node_names_a_vote_identity_or_manifest_that_it_cannot_read_with_the_cure() {
    for name in ["identity", "commitlog/vote", "commitlog/manifest"] {
        let mut cluster = Cluster::of(3).start().await;
        cluster.run("append t", "before").await.ok();
        let node = &mut cluster.nodes[0];
        node.stop().await;
        let file = node.data_dir.join(name);
        let worn = WornFile::in_place_of(&file);
        worn.wear_out(0);
        node.start();
        let ending = node.process().finish().await;
        ending.assert_failed(1, &file.display().to_string());
        ending.assert_failed(1, "move this data folder aside");

        fs::rename(&node.data_dir, node.data_dir.with_extension("aside")).unwrap();
        node.start();
        assert_eq!(node.records("t").await.len(), 1);
    }
}
