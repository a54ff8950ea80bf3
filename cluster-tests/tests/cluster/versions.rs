//! What an earlier version stored opens whole, and what a newer one sends or stores is refused.
//!
//! The files in `fixtures` are never regenerated. `fixtures/README.md` says what they hold.

mod checks;
mod v2;
mod v3;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Node, raftlog, run, wait_until};
use serde_json::json;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::Channel;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

/// The cluster version of this build.
const NEWEST: u32 = 3;
/// The fixtures that hold version 1's records, each with its cluster version.
const BEGUN_AT_VERSION_1: [(&str, u32); 2] = [("v1", 1), ("v1-raised", 2)];

fn cluster_of_one() -> Cluster {
    Cluster::of(1).with_kafka().with_rocketmq().build()
}

async fn on_the_fixture(name: &str) -> Cluster {
    let cluster = cluster_of_one();
    let folder = fixture(name);
    run(Command::new("cp").arg("-rT").arg(folder).arg(&cluster.nodes[0].data_dir), b"").await.ok();
    cluster
}

fn delete_caches(node: &Node) {
    for cache in ["index", "checkpoints"] {
        fs::remove_dir_all(node.data_dir.join(cache)).unwrap();
    }
}

async fn restored_from(backup: &Path) -> Cluster {
    let cluster = cluster_of_one();
    let mut restore = cluster.command("restore");
    run(restore.arg(backup).arg("--data-dir").arg(&cluster.nodes[0].data_dir), b"").await.ok();
    cluster
}

async fn cluster_version(cluster: &Cluster) -> u32 {
    cluster.client().describe_cluster().await.unwrap().cluster_version
}

/// Checks the version of a stopped node's folder, starts the node, and checks that it has all that
/// the fixture of version 1 holds. By then it has raised itself to version 2.
async fn assert_whole(mut cluster: Cluster, version: u32) {
    assert_eq!(cluster.nodes[0].inspect().await.json()["format_version"], version);
    cluster.nodes[0].inspect().await.ok();
    cluster.start_all().await;
    let expected = fs::read_to_string(fixture("v1.records")).unwrap();
    assert_eq!(cluster.run("read orders --format records", "").await.ok(), expected);
    let topics = cluster.client().topics().await.unwrap();
    let ranges = topics
        .iter()
        .filter(|topic| topic.name != "later")
        .map(|topic| (&*topic.name, topic.first_offset, topic.end_offset));
    assert_eq!(ranges.collect::<Vec<_>>(), [("expired", 3, 3), ("orders", 0, 5)]);
    assert_eq!(cluster.client().fetch_offset("billing", "orders").await.unwrap(), Some(2));
    assert_eq!(cluster.run("find orders ann", "").await.ok().lines().count(), 2);
    assert_eq!(cluster.run("read later --follow --count 1", "").await.ok(), "carried\n");
    let answer =
        append(&connect(&cluster.nodes[0]), produced("loader", 3, batch("expired", "x"))).await;
    assert_eq!(answer.unwrap().first_offset, Some(3));
    assert_eq!(cluster_version(&cluster).await, 2);
}

#[tokio::test]
async fn a_folder_begun_at_version_1_opens_whole_with_and_without_its_caches() {
    for (name, version) in BEGUN_AT_VERSION_1 {
        assert_whole(on_the_fixture(name).await, version).await;
        let cluster = on_the_fixture(name).await;
        delete_caches(&cluster.nodes[0]);
        assert_whole(cluster, version).await;
    }
}

#[tokio::test]
async fn a_backup_begun_at_version_1_restores_whole() {
    for (name, version) in BEGUN_AT_VERSION_1 {
        assert_whole(restored_from(&fixture(&format!("{name}.backup"))).await, version).await;
    }
}

/// Three nodes at version 2. The first began on the folder of version 1, and the others joined it.
async fn grown_from_version_1() -> Cluster {
    let mut cluster = on_the_fixture("v1").await;
    cluster.start_all().await;
    cluster.grow(0).await;
    cluster.grow(0).await;
    cluster
}

#[tokio::test]
async fn a_cluster_that_grows_from_a_folder_of_version_1_is_at_version_2_on_every_node() {
    let mut cluster = grown_from_version_1().await;
    let expected = cluster.nodes[0].records("orders").await;
    assert_eq!(expected.len(), 5);
    for node in &cluster.nodes {
        assert_eq!(node.records("orders").await, expected, "on {}", node.name);
        assert_eq!(node.metric("raftlog_cluster_version").await, Some(2.0), "on {}", node.name);
    }
    cluster.kill_all();
    for node in &cluster.nodes {
        assert_eq!(node.inspect().await.json()["format_version"], 2, "on {}", node.name);
    }
}

#[tokio::test]
async fn finish_waits_for_every_member() {
    let mut cluster = grown_from_version_1().await;
    cluster.nodes[2].kill();
    cluster.run("upgrade finish", "").await.assert_failed(1, "there is no answer from n3");

    cluster.start_all().await;
    let follower = &cluster.nodes[cluster.follower().await];
    let finished = follower.client().finish_upgrade().await.unwrap();
    assert_eq!((finished.previous_version, finished.cluster_version), (2, NEWEST));
}

#[tokio::test]
async fn the_status_of_an_upgrade_names_each_members_versions_or_its_silence() {
    let mut cluster = grown_from_version_1().await;
    cluster.nodes[2].kill();
    assert!(cluster.run("upgrade status", "").await.ok().contains("There is no answer from n3"));
    let member = |(name, min, max)| json!({ "name": name, "min_version": min, "max_version": max });
    let members =
        [("n1", Some(2), Some(NEWEST)), ("n2", Some(2), Some(NEWEST)), ("n3", None, None)];
    assert_eq!(
        cluster.run("upgrade status --json", "").await.json(),
        json!({ "cluster_version": 2, "members": members.map(member) })
    );
}

#[tokio::test]
async fn a_repeated_finish_says_that_nothing_is_left_to_do() {
    let mut cluster = on_the_fixture("v1").await;
    cluster.start_all().await;
    cluster.run("upgrade finish", "").await.ok();
    let repeated = cluster.run("upgrade finish", "").await;
    assert!(repeated.stderr.contains(&format!("at version {NEWEST} already")));
}

/// Finishes the upgrade, and waits until the entry that raised the version is purged everywhere.
/// From then on, only a snapshot tells the version.
async fn finish_and_purge(cluster: &mut Cluster) {
    cluster.run("upgrade finish", "").await.ok();
    for node in &mut cluster.nodes {
        node.configure("retention.max_age = '100ms'").await;
    }
    for node in &cluster.nodes {
        wait_until("a purge", async || node.files("commitlog", "seg").is_empty()).await;
    }
}

/// A cluster of one whose upgrade is finished and purged.
async fn upgraded_long_ago() -> Cluster {
    let mut cluster = on_the_fixture("v1").await;
    cluster.start_all().await;
    finish_and_purge(&mut cluster).await;
    cluster
}

#[tokio::test]
async fn the_new_version_reaches_the_folder_of_every_member_even_of_one_that_joins_later() {
    let mut cluster = grown_from_version_1().await;
    finish_and_purge(&mut cluster).await;
    cluster.grow(0).await;
    cluster.kill_all();
    for node in &cluster.nodes {
        assert_eq!(node.inspect().await.json()["format_version"], NEWEST, "on {}", node.name);
    }
}

#[tokio::test]
async fn a_backup_keeps_the_new_version() {
    let cluster = upgraded_long_ago().await;
    let backup = cluster.root.path().join("backup");
    cluster.run(&format!("backup {}", backup.display()), "").await.ok();
    let mut restored = restored_from(&backup).await;
    restored.start_all().await;
    assert_eq!(cluster_version(&restored).await, NEWEST);
}

#[tokio::test]
async fn a_survivor_keeps_the_new_version_that_it_learnt_from_a_snapshot() {
    let mut cluster = upgraded_long_ago().await;
    cluster.grow(0).await;
    cluster.kill_all();
    let survivor = &mut cluster.nodes[1];
    run(raftlog().args(["recover", "--yes", "--data-dir"]).arg(&survivor.data_dir), b"").await.ok();
    survivor.start();
    survivor.client().topics().await.unwrap();
    assert_eq!(survivor.metric("raftlog_cluster_version").await, Some(NEWEST.into()));
}

#[tokio::test]
async fn a_new_cluster_begins_at_the_newest_version() {
    let cluster = Cluster::of(3).start().await;
    let status = cluster.run("upgrade status", "").await.ok();
    assert!(status.starts_with(&format!("cluster version {NEWEST}")), "{status}");
    assert!(status.contains("nothing to upgrade"), "{status}");
}

#[tokio::test]
async fn a_file_of_a_newer_version_is_refused_by_name() {
    for file in ["identity", "snapshot", "commitlog/manifest", "commitlog/vote", "a segment"] {
        let mut cluster = on_the_fixture("v1").await;
        let node = &mut cluster.nodes[0];
        let is_segment = file == "a segment";
        let path = if is_segment {
            node.files("commitlog", "seg").remove(0)
        } else {
            node.data_dir.join(file)
        };
        let mut bytes = fs::read(&path).unwrap();
        bytes[8] = NEWEST as u8 + 1;
        let payload = &bytes[16..if is_segment { 32 } else { bytes.len() }];
        let checksum = crc32c::crc32c_append(crc32c::crc32c(&bytes[..12]), payload);
        bytes[12..16].copy_from_slice(&checksum.to_le_bytes());
        fs::write(&path, &bytes).unwrap();
        node.start();
        node.process()
            .finish()
            .await
            .assert_failed(1, &format!("{} has format version {}", path.display(), NEWEST + 1));
        assert!(fs::read(path).unwrap() == bytes);
    }
}

/// Calls each service of the peer port as a node at `version` that names no newest version. Each
/// must refuse the call with a message that contains `expected`.
async fn assert_every_peer_service_refuses(version: u32, expected: &str) {
    let cluster = Cluster::of(1).start().await;
    let channel = Channel::from_shared(format!("http://{}", cluster.nodes[0].peer_address));
    let mut peer = tonic::client::Grpc::new(channel.unwrap().connect_lazy());
    for path in [
        "/raftlog.peer.Discovery/Hello",
        "/raftlog.peer.Consensus/Vote",
        "/raftlog.peer.Relay/Describe",
    ] {
        let mut request = tonic::Request::new(());
        request.metadata_mut().insert("raftlog-peer-version", version.into());
        peer.ready().await.unwrap();
        let codec = tonic_prost::ProstCodec::<(), ()>::default();
        let refusal =
            peer.unary(request, PathAndQuery::from_static(path), codec).await.unwrap_err();
        assert!(refusal.message().contains(expected), "{path}: {refusal}");
    }
}

#[tokio::test]
async fn a_peer_of_a_newer_version_is_refused_by_every_service() {
    let newer = NEWEST + 1;
    assert_every_peer_service_refuses(newer, &format!("peer protocol version {newer}")).await;
}

#[tokio::test]
async fn a_peer_of_version_1_is_refused_with_the_upgrade_step() {
    assert_every_peer_service_refuses(1, "stop all nodes, and start them with the new binary")
        .await;
}
