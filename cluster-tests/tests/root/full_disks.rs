//! Whatever clients do on full disks, reads go on and deleting data makes room.

use cluster_tests::grpc::*;
use cluster_tests::{Builder, Cluster, wait_for, wait_until};
use raftlog_proto::v1::AppendRequest;
use raftlog_proto::{Failure, Reason};

use crate::on_volumes_of;

/// Three nodes, with four segments as `storage.min_free`.
fn with_a_reserve() -> Builder {
    Cluster::of(3).set("storage.min_free=64MiB")
}

fn megabyte(topic: &str) -> AppendRequest {
    batch_of(topic, vec![vec![1; 1 << 20].into()])
}

fn is_disk_full(status: &tonic::Status) -> bool {
    Failure::from_status(status).is_some_and(|failure| failure.reason() == Reason::DiskFull)
}

async fn fill(cluster: &Cluster, topic: &str) {
    let log = connect(&cluster.nodes[0]);
    wait_until("full disks", async || {
        let verdict = async || cluster.verdict().await;
        append(&log, megabyte(topic)).await.is_err_and(|status| is_disk_full(&status))
            && verdict().await.starts_with("full: ")
    })
    .await;
}

async fn wait_for_room(cluster: &Cluster) {
    let log = connect(&cluster.nodes[0]);
    wait_until("room", async || append(&log, batch("new", "x")).await.is_ok()).await;
}

/// Commits ever more positions, until that is refused too.
async fn commit_until_refused(cluster: &Cluster, topic: &str) {
    let client = cluster.client().with_timeout(std::time::Duration::from_secs(2));
    let mut groups = (0..).map(|number| format!("{number:0250}"));
    let refusal = wait_for("a refusal", async || {
        let commit =
            |all: raftlog_client::Transaction, group: String| all.commit_offset(&group, topic, 0);
        let many = groups.by_ref().take(5000).fold(Default::default(), commit);
        client.transact(many).await.err()
    });
    assert_eq!(refusal.await.reason(), Some(Reason::DiskFull));
}

#[tokio::test]
async fn commits_leave_room_to_read_restart_and_delete() {
    let (_volumes, mut cluster) = on_volumes_of(with_a_reserve(), [200; 3]).await;
    cluster.run("append kept", "first").await.ok();
    fill(&cluster, "junk").await;
    commit_until_refused(&cluster, "junk").await;
    cluster.kill_all();
    cluster.start_all().await;
    assert_eq!(cluster.run("read kept", "").await.ok(), "first\n");

    cluster.run("topic delete junk --yes", "").await.ok();
    wait_for_room(&cluster).await;
    assert_eq!(cluster.run("read kept", "").await.ok(), "first\n");
}

#[tokio::test]
async fn a_deletion_makes_room_behind_more_live_data_than_is_free() {
    let (_volumes, cluster) = on_volumes_of(with_a_reserve(), [260; 3]).await;
    let log = connect(&cluster.nodes[0]);
    for _ in 0..100 {
        append(&log, megabyte("kept")).await.unwrap();
    }
    fill(&cluster, "junk").await;
    cluster.run("topic delete junk --yes", "").await.ok();
    wait_for_room(&cluster).await;
    assert_eq!(cluster.nodes[1].records("kept").await.len(), 100);
}

#[tokio::test]
async fn a_follower_with_a_smaller_disk_catches_up_once_data_is_deleted() {
    let (_volumes, cluster) = on_volumes_of(with_a_reserve(), [300, 300, 130]).await;
    cluster.run("leader transfer n1", "").await.ok();
    fill(&cluster, "junk").await;
    cluster.run("topic delete junk --yes", "").await.ok();
    wait_for_room(&cluster).await;
    assert_eq!(words(&cluster.nodes[2].local_records("new", 1).await), "x");
}
