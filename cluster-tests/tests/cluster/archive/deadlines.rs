//! Hidden records leave the disks in time, at a cost that does not depend on their neighbours.

use cluster_tests::{Cluster, wait_until};

use super::{append_numbered, files};

/// A cluster with a deadline of two seconds, and a topic `kept` that keeps everything.
async fn beside_a_kept_topic() -> Cluster {
    let cluster = Cluster::of(1).set("cleaner.erase_within=2s").start().await;
    append_numbered(&cluster, "kept", 0..20, 1000).await;
    cluster
}

async fn wait_until_gone(cluster: &Cluster, text: &str) {
    wait_until(&format!("{text} to leave the disk"), async || !cluster.nodes[0].holds(text)).await;
}

#[tokio::test]
async fn expired_truncated_and_deleted_records_leave_the_log_unasked() {
    let cluster = beside_a_kept_topic().await;
    cluster.run("topic create expired --max-age 300ms", "").await.ok();
    for topic in ["expired", "truncated", "deleted"] {
        append_numbered(&cluster, topic, 0..10, 0).await;
    }
    cluster.run("topic truncate truncated --before 3 --yes", "").await.ok();
    cluster.run("topic delete deleted --yes", "").await.ok();
    for text in ["expired.9.", "truncated.2.", "deleted.9."] {
        wait_until_gone(&cluster, text).await;
    }
    assert_eq!(cluster.nodes[0].records("kept").await.len(), 20);
    assert_eq!(cluster.nodes[0].records("truncated").await[0].offset, 3);
}

#[tokio::test]
async fn they_leave_the_files_too() {
    let cluster = beside_a_kept_topic().await;
    for topic in ["expired", "truncated", "deleted", "erased"] {
        append_numbered(&cluster, topic, 0..10, 0).await;
    }
    cluster.run("clean", "").await.ok();
    assert_eq!(files(&cluster.nodes[0]).len(), 5);
    cluster.run("topic update expired --max-age 300ms --yes", "").await.ok();
    cluster.run("topic truncate truncated --before 3 --yes", "").await.ok();
    cluster.run("topic delete deleted --yes", "").await.ok();
    cluster.client().erase_key("erased", "k4").await.unwrap();
    for text in ["expired.9.", "truncated.2.", "deleted.9.", "erased.4."] {
        wait_until_gone(&cluster, text).await;
    }
    assert_eq!(cluster.nodes[0].records("truncated").await.len(), 7);
    assert_eq!(cluster.nodes[0].records("erased").await.len(), 9);
}

#[tokio::test]
async fn a_superseded_record_leaves_within_its_topics_own_deadline() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("topic create table --compact --compact-within 1s", "").await.ok();
    append_numbered(&cluster, "kept", 0..20, 1000).await;
    append_numbered(&cluster, "table", 0..10, 0).await;
    cluster.run("clean", "").await.ok();
    append_numbered(&cluster, "table", 10..25, 0).await;
    // One was in a file, and the other in the log.
    wait_until_gone(&cluster, "table.9.").await;
    wait_until_gone(&cluster, "table.14.").await;
    let records = cluster.nodes[0].records("table").await;
    assert_eq!(Vec::from_iter(records.iter().map(|record| record.offset)), Vec::from_iter(15..25));
}

#[tokio::test]
async fn a_second_erasure_writes_only_the_file_with_the_key() {
    let cluster = Cluster::of(1).start().await;
    let node = &cluster.nodes[0];
    append_numbered(&cluster, "people", 0..10, 0).await;
    cluster.fill("kept", 20).await;
    cluster.client().erase_key("people", "k1").await.unwrap();
    cluster.run("clean", "").await.ok();
    let copied = node.count("cleaner_copied_bytes").await;
    assert!((20_000_000..20_100_000).contains(&copied), "{copied}");

    cluster.client().erase_key("people", "k2").await.unwrap();
    cluster.client().erase_key("kept", "a key that it never had").await.unwrap();
    cluster.run("clean", "").await.ok();
    assert!(!node.holds("people.2.") && node.holds("people.3."));
    assert!(node.count("cleaner_copied_bytes").await - copied < 1000);
}

#[tokio::test]
async fn with_one_age_for_all_topics_the_deadline_copies_nothing() {
    let cluster = Cluster::of(1).set("cleaner.erase_within=8s").start().await;
    for topic in ["a", "b"] {
        cluster.run(&format!("topic create {topic} --max-age 500ms"), "").await.ok();
    }
    append_numbered(&cluster, "a", 0..1, 0).await;
    wait_until("the first record to leave the disk", async || {
        append_numbered(&cluster, "a", 1..2, 0).await;
        append_numbered(&cluster, "b", 1..2, 0).await;
        !cluster.nodes[0].holds("a.0.")
    })
    .await;
    assert_eq!(cluster.nodes[0].count("cleaner_copied_bytes").await, 0);
}

#[tokio::test]
async fn a_slow_partition_does_not_gather_tiny_files() {
    let cluster = Cluster::of(1).start().await;
    for round in 0..3 {
        append_numbered(&cluster, "t", round..round + 1, 0).await;
        cluster.run("clean", "").await.ok();
    }
    assert_eq!(files(&cluster.nodes[0]).len(), 1);
    assert_eq!(cluster.run("read t", "").await.ok(), "t.0.\nt.1.\nt.2.\n");
}

#[tokio::test]
async fn a_new_compacted_topic_has_its_whole_deadline_before_it() {
    let cluster = beside_a_kept_topic().await;
    cluster.run("topic create clock --max-age 3s", "").await.ok();
    cluster.run("append clock", "tick").await.ok();
    wait_until("the cluster to be old", async || {
        cluster.run("read clock", "").await.ok().is_empty()
    })
    .await;
    cluster.run("topic create table --compact --compact-within 5s", "").await.ok();
    let began = std::time::Instant::now();
    append_numbered(&cluster, "table", 0..11, 0).await;
    wait_until("the compaction", async || cluster.nodes[0].records("table").await.len() == 10)
        .await;
    assert!(began.elapsed().as_secs() >= 1);
}
