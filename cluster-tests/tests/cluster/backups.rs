//! Backups, restores, and the survivor of a lost majority.

use std::fs;
use std::path::Path;

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Finished, Node, raftlog, run, wait_until};
use raftlog_client::Role;

async fn restore(file: &Path, node: &Node) -> Finished {
    run(raftlog().arg("restore").arg(file).arg("--data-dir").arg(&node.data_dir), b"").await
}

#[tokio::test]
async fn a_backup_of_a_trimmed_log_restores_as_a_whole_cluster() {
    let cluster = Cluster::of(3).set("retention.max_size=10MB").start().await;
    append(&connect(&cluster.nodes[0]), produced("p", 0, batch("early", "a b"))).await.unwrap();
    cluster.client().commit_offset("g", "early", 1).await.unwrap();
    cluster.fill("t", 50).await;
    let is_trimmed = |node: &Node| node.data_dir.join("snapshot").exists();
    // With their frames the last 100 records are just over the limit, so a further trim follows.
    wait_until("the last trim", async || {
        cluster.nodes.iter().all(is_trimmed)
            && cluster.client().describe_topic("t").await.unwrap().first_offset > 400
    })
    .await;
    let file = cluster.root.path().join("backup");
    cluster.run(&format!("backup {}", file.display()), "").await.ok();

    let mut restored = Cluster::of(1).build();
    restore(&file, &restored.nodes[0]).await.ok();
    restored.nodes[0].name = "phoenix".into();
    restored.nodes[0].founders = String::new();
    restored.start_all().await;
    restored.grow(0).await;
    let old = cluster.client();
    let new = restored.client();
    assert_ne!(new.status().await.unwrap().cluster_id, old.status().await.unwrap().cluster_id);
    assert_eq!(new.topics().await.unwrap(), old.topics().await.unwrap());
    assert!(restored.nodes[1].records("t").await == cluster.nodes[0].records("t").await);
    let retry = append(&connect(&restored.nodes[1]), produced("p", 0, batch("early", "a b"))).await;
    assert!(retry.unwrap().duplicate);
    assert_eq!(new.fetch_offset("g", "early").await.unwrap(), Some(1));
    assert_eq!(new.members().await.unwrap().len(), 2);
}

/// A cluster of one with a record, and a backup of that cluster.
async fn with_a_backup() -> (Cluster, Vec<u8>) {
    let cluster = Cluster::of(1).start().await;
    cluster.run("append t", "precious").await.ok();
    let backup = cluster.run("backup -", "").await.stdout;
    (cluster, backup)
}

#[tokio::test]
async fn a_file_that_is_no_whole_backup_restores_nothing() {
    let (cluster, good) = with_a_backup().await;
    let file = cluster.root.path().join("backup");
    let mut flipped = good.clone();
    flipped[good.len() - 20] ^= 1;

    let target = Cluster::of(1).build();
    for (bad, expected) in [
        (&flipped[..], "is damaged"),
        (&good[..good.len() - 10], "is cut off"),
        (b"some other file", "is not a raftlog backup"),
    ] {
        fs::write(&file, bad).unwrap();
        restore(&file, &target.nodes[0]).await.assert_failed(1, expected);
    }
    // The failures have left nothing in the folder that would stand in the way.
    fs::write(&file, &good).unwrap();
    restore(&file, &target.nodes[0]).await.ok();
}

#[tokio::test]
async fn a_restore_refuses_a_folder_that_holds_data() {
    let (cluster, backup) = with_a_backup().await;
    let file = cluster.root.path().join("backup");
    fs::write(&file, backup).unwrap();
    let target = Cluster::of(1).build();
    restore(&file, &target.nodes[0]).await.ok();
    restore(&file, &target.nodes[0]).await.assert_failed(1, "holds a node's data already");
}

#[tokio::test]
async fn a_backup_that_fails_leaves_the_earlier_file_as_it_was() {
    let (mut cluster, earlier) = with_a_backup().await;
    let file = cluster.root.path().join("backup");
    fs::write(&file, &earlier).unwrap();
    cluster.nodes[0].kill();
    let failed = cluster.run(&format!("backup {} --timeout 200ms", file.display()), "").await;
    failed.assert_failed(1, "was not written");
    assert!(fs::read(file).unwrap() == earlier);
}

fn recover_command(node: &Node) -> String {
    format!("recover --data-dir {}", node.data_dir.display())
}

/// Three nodes that have been killed. The first one is known to have the record `before`.
async fn after_the_loss_of_all_nodes() -> Cluster {
    let mut cluster = Cluster::of(3).start().await;
    cluster.run("append t", "before").await.ok();
    cluster.nodes[0].records("t").await;
    cluster.kill_all();
    cluster
}

#[tokio::test]
async fn recover_refuses_the_folder_of_a_running_node() {
    let cluster = Cluster::of(1).start().await;
    let refused = cluster.run(&recover_command(&cluster.nodes[0]), "yes").await;
    refused.assert_failed(1, "in use by another process");
}

#[tokio::test]
async fn recover_asks_before_it_gives_up_what_only_the_others_had() {
    let cluster = after_the_loss_of_all_nodes().await;
    let declined = cluster.run(&recover_command(&cluster.nodes[0]), "").await;
    declined.assert_failed(1, "not confirmed");
    assert!(declined.stderr.contains("only n2 and n3 had will be LOST"), "{}", declined.stderr);
}

#[tokio::test]
async fn a_survivor_becomes_a_cluster_of_one_that_the_old_members_cannot_disturb() {
    let mut cluster = after_the_loss_of_all_nodes().await;
    cluster.run(&format!("{} --yes", recover_command(&cluster.nodes[0])), "").await.ok();
    // All three start with their old flags, and two of them go on as the old cluster.
    cluster.start_all().await;
    append(&connect(&cluster.nodes[1]), batch("t", "old")).await.unwrap();
    cluster.nodes[0].stop().await;
    cluster.start_all().await;
    append(&connect(&cluster.nodes[0]), batch("t", "new")).await.unwrap();
    assert_eq!(words(&cluster.nodes[0].records("t").await), "before new");
    let members = cluster.nodes[0].client().members().await.unwrap();
    assert_eq!(
        members.iter().map(|member| (&*member.name, member.role())).collect::<Vec<_>>(),
        [("n1", Role::Leader)]
    );
}

#[tokio::test]
async fn an_old_member_returns_to_a_survivor_only_by_joining_with_an_empty_folder() {
    let mut cluster = after_the_loss_of_all_nodes().await;
    cluster.run(&format!("{} --yes", recover_command(&cluster.nodes[0])), "").await.ok();
    cluster.nodes[0].start();
    cluster.run("append t", "new").await.ok();

    cluster.nodes[2].join = Some(cluster.nodes[0].peer_address.clone());
    cluster.nodes[2].start();
    cluster.nodes[2].process().finish().await.assert_failed(1, "use an empty folder");
    cluster.nodes[1..].iter_mut().for_each(Node::wipe);
    cluster.nodes[1].start();
    cluster.nodes[1].process().finish().await.assert_failed(1, "has no member n2");
    cluster.nodes[1].join = Some(cluster.nodes[0].peer_address.clone());
    cluster.nodes[1].start();
    assert_eq!(words(&cluster.nodes[1].records("t").await), "before new");
}

#[tokio::test]
async fn one_backup_on_two_nodes_does_not_become_two_clusters() {
    let source = Cluster::of(1).start().await;
    let file = source.root.path().join("backup");
    let mut cluster = Cluster::of(2).build();
    source.run(&format!("backup {}", file.display()), "").await.ok();
    for node in &mut cluster.nodes {
        restore(&file, node).await.ok();
    }
    cluster.nodes[0].start();
    cluster.nodes[0].client().topics().await.unwrap();
    cluster.nodes[1].start();
    cluster.nodes[1].process().finish().await.assert_failed(1, "beside that of n1");
}

#[tokio::test]
async fn recover_names_the_damage_that_it_would_make_final() {
    let mut cluster = Cluster::of(1).start().await;
    cluster.run("append t", "x".repeat(1000)).await.ok();
    cluster.nodes[0].stop().await;
    cluster_tests::faults::flip(&cluster.nodes[0].files("commitlog", "seg")[0], 800);
    let said = cluster.run(&recover_command(&cluster.nodes[0]), "no").await.stderr;
    assert!(
        said.contains("- DAMAGE: ") && said.contains("It ends in term 1, at entry 3"),
        "{said}"
    );
}
