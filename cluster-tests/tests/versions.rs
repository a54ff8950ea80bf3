//! What an earlier version stored opens whole, and what a newer one sends or stores is refused.
//!
//! The files in `fixtures` are never regenerated. `fixtures/README.md` says what they hold.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, run};
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::Channel;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

async fn on_the_fixture() -> Cluster {
    let cluster = Cluster::of(1).build();
    run(Command::new("cp").arg("-rT").arg(fixture("v1")).arg(&cluster.nodes[0].data_dir), b"")
        .await
        .ok();
    cluster
}

async fn assert_whole(mut cluster: Cluster) {
    cluster.nodes[0].inspect().await.ok();
    cluster.start_all().await;
    let expected = fs::read_to_string(fixture("v1.records")).unwrap();
    assert_eq!(cluster.run("read orders --format records", "").await.ok(), expected);
    let topics = cluster.client().topics().await.unwrap();
    let ranges = topics
        .iter()
        .filter(|it| it.name != "later")
        .map(|it| (&*it.name, it.first_offset, it.end_offset));
    assert_eq!(ranges.collect::<Vec<_>>(), [("expired", 3, 3), ("orders", 0, 5)]);
    assert_eq!(cluster.client().fetch_offset("billing", "orders").await.unwrap(), Some(2));
    assert_eq!(cluster.run("find orders ann", "").await.ok().lines().count(), 2);
    assert_eq!(cluster.run("read later --follow --count 1", "").await.ok(), "carried\n");
    let answer =
        append(&connect(&cluster.nodes[0]), produced("loader", 3, batch("expired", "x"))).await;
    assert_eq!(answer.unwrap().first_offset, Some(3));
}

#[tokio::test]
async fn a_folder_of_version_1_opens_whole_with_and_without_its_caches() {
    assert_whole(on_the_fixture().await).await;
    let cluster = on_the_fixture().await;
    for cache in ["index", "checkpoints"] {
        fs::remove_dir_all(cluster.nodes[0].data_dir.join(cache)).unwrap();
    }
    assert_whole(cluster).await;
}

#[tokio::test]
async fn a_backup_of_version_1_restores_whole() {
    let cluster = Cluster::of(1).build();
    let mut restore = cluster.command("restore");
    run(restore.arg(fixture("v1.backup")).arg("--data-dir").arg(&cluster.nodes[0].data_dir), b"")
        .await
        .ok();
    assert_whole(cluster).await;
}

#[tokio::test]
async fn a_file_of_a_newer_version_is_refused_by_name() {
    for file in ["identity", "snapshot", "commitlog/manifest", "commitlog/vote", "a segment"] {
        let mut cluster = on_the_fixture().await;
        let node = &mut cluster.nodes[0];
        let is_segment = file == "a segment";
        let path = if is_segment {
            node.files("commitlog", "seg").remove(0)
        } else {
            node.data_dir.join(file)
        };
        let mut bytes = fs::read(&path).unwrap();
        bytes[8] = 3;
        let payload = &bytes[16..if is_segment { 32 } else { bytes.len() }];
        let checksum = crc32c::crc32c_append(crc32c::crc32c(&bytes[..12]), payload);
        bytes[12..16].copy_from_slice(&checksum.to_le_bytes());
        fs::write(&path, &bytes).unwrap();
        node.start();
        node.process()
            .finish()
            .await
            .assert_failed(1, &format!("{} has format version 3", path.display()));
        assert!(fs::read(path).unwrap() == bytes);
    }
}

#[tokio::test]
async fn a_peer_of_a_newer_version_is_refused_by_every_service() {
    let cluster = Cluster::of(1).start().await;
    let channel = Channel::from_shared(format!("http://{}", cluster.nodes[0].peer_address));
    let mut peer = tonic::client::Grpc::new(channel.unwrap().connect_lazy());
    for path in [
        "/raftlog.peer.Discovery/Hello",
        "/raftlog.peer.Consensus/Vote",
        "/raftlog.peer.Relay/Describe",
    ] {
        let mut request = tonic::Request::new(());
        request.metadata_mut().insert("raftlog-peer-version", 3.into());
        peer.ready().await.unwrap();
        let codec = tonic_prost::ProstCodec::<(), ()>::default();
        let refusal =
            peer.unary(request, PathAndQuery::from_static(path), codec).await.unwrap_err();
        assert!(refusal.message().contains("peer protocol version 3"), "{refusal}");
    }
}
