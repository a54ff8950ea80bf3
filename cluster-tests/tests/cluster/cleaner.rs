//! The cleaner frees the disk, and what it copies stays what it was.

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, NO_LIMIT, Node, Process, raftlog, run, wait_until};
use raftlog_client::{Start, StoredRecord, TopicSettings};

async fn log_megabytes(node: &Node) -> f64 {
    node.metric("raftlog_log_bytes").await.unwrap() / 1e6
}

async fn page(node: &Node, topic: &str) -> Vec<StoredRecord> {
    node.client().read(topic, Start::Oldest, NO_LIMIT).await.unwrap().records
}

#[tokio::test]
async fn a_small_topic_that_is_kept_for_ever_does_not_pin_its_neighbours_bytes() {
    let mut cluster = Cluster::of(3).set("retention.max_size=10MB").start().await;
    cluster.run("topic create audit --max-age none", "").await.ok();
    cluster.run("topic create debug --max-size 2MB", "").await.ok();
    cluster.run("append plain", "retained").await.ok();
    let log = connect(&cluster.nodes[0]);
    append(&log, produced("p", 0, batch("audit", "a b"))).await.unwrap();
    cluster.run("append audit --key k", "c").await.ok();
    let audit = page(&cluster.nodes[0], "audit").await;
    cluster.fill("debug", 80).await;
    for node in &cluster.nodes {
        wait_until("the disk to be freed", async || log_megabytes(node).await < 40.0).await;
    }

    cluster.kill_all();
    cluster.start_all().await;
    cluster.grow(0).await;
    for node in &cluster.nodes {
        assert_eq!(page(node, "audit").await, audit);
        assert_eq!(node.client().find("audit", "k", None, NO_LIMIT).await.unwrap(), audit[2..]);
        assert_eq!(words(&page(node, "plain").await), "retained");
    }
    let since =
        cluster.client().read("audit", Start::TimestampMs(audit[2].timestamp_ms), NO_LIMIT).await;
    assert_eq!(since.unwrap().records, audit[2..]);
    let retry = append(&connect(&cluster.nodes[3]), produced("p", 0, batch("audit", "a b"))).await;
    assert!(retry.unwrap().duplicate);
    wait_until("the last trim", async || {
        let debug = cluster.client().describe_topic("debug").await.unwrap();
        debug.end_offset - debug.first_offset == 20
    })
    .await;
}

#[tokio::test]
async fn an_archived_record_keeps_its_age() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("topic create t --max-age 1h", "").await.ok();
    cluster.run("append t", "old").await.ok();
    cluster.run("clean", "").await.ok();
    assert_eq!(cluster.run("read t", "").await.ok(), "old\n");
    cluster.run("topic update t --max-age 200ms --yes", "").await.ok();
    let node = &cluster.nodes[0];
    wait_until("the file to go", async || node.files("archive", "arc").is_empty()).await;
    assert_eq!(cluster.run("read t", "").await.ok(), "");
}

#[tokio::test]
async fn with_one_retention_nothing_is_copied() {
    let cluster = Cluster::of(1).set("retention.max_size=10MB").start().await;
    tokio::join!(cluster.fill("a", 30), cluster.fill("b", 30));
    wait_until("the disk to be freed", async || log_megabytes(&cluster.nodes[0]).await < 28.0)
        .await;
    assert_eq!(cluster.nodes[0].count("cleaner_copied_bytes").await, 0);
}

#[tokio::test]
async fn pending_delays_push_no_record_out() {
    let cluster = Cluster::of(1).set("retention.max_size=5MB").start().await;
    cluster.run("append now", "kept").await.ok();
    cluster.run("append later --delay 1h", ("x".repeat(100_000) + "\n").repeat(100)).await.ok();
    cluster.run("clean", "").await.ok();
    assert_eq!(cluster.run("read now", "").await.ok(), "kept\n");
    let pending = cluster.client().delayed(Some("later")).await.unwrap();
    assert_eq!(pending.iter().map(|batch| batch.records).sum::<u32>(), 100);
}

/// A compacted topic `t`, and its five records. The first two have been superseded, and the last
/// is a tombstone.
async fn with_superseded_records() -> (Cluster, Vec<StoredRecord>) {
    let cluster = Cluster::of(1).start().await;
    cluster.run("topic create t --compact", "").await.ok();
    for (flags, value) in [
        ("--key a", "a1"),
        ("--key b", "b1"),
        ("", "keyless"),
        ("--key a", "a2"),
        ("--key b --tombstone", "gone"),
    ] {
        cluster.run(format!("append t {flags}").trim_end(), value).await.ok();
    }
    let records = page(&cluster.nodes[0], "t").await;
    (cluster, records)
}

#[tokio::test]
async fn compaction_keeps_each_keys_last_record_at_its_offset() {
    let (cluster, before) = with_superseded_records().await;
    for _ in 0..2 {
        cluster.run("clean", "").await.ok();
        assert_eq!(page(&cluster.nodes[0], "t").await, before[2..]);
    }
    let first_page = cluster.client().read("t", Start::Offset(0), 1).await.unwrap();
    assert_eq!(first_page.records, before[2..3]);
    cluster.run("append t --expect-offset 5 --key c", "c1").await.ok();
}

#[tokio::test]
async fn a_tombstone_goes_once_its_time_is_over() {
    let (cluster, _) = with_superseded_records().await;
    cluster.run("clean", "").await.ok();
    cluster.run("append t --key c", "c1").await.ok();
    cluster.run("topic update t --keep-tombstones 1ms --yes", "").await.ok();
    cluster.run("clean", "").await.ok();
    assert_eq!(cluster.run("read t", "").await.ok(), "keyless\na2\nc1\n");
    assert_eq!(cluster.run("read t --last 2", "").await.ok(), "a2\nc1\n");
}

#[tokio::test]
async fn toggling_compaction_during_a_cleaning_brings_back_no_deleted_key() {
    let cluster = Cluster::of(1).start().await;
    let client = cluster.client();
    cluster.run("topic create t --compact --keep-tombstones 1ms", "").await.ok();
    let log = connect(&cluster.nodes[0]);
    for flags in ["", " --tombstone"] {
        for key in 0..8 {
            cluster.run(&format!("append t --key {key}{flags}"), "value").await.ok();
            append(&log, batch_of("between", vec![vec![0; 1 << 20].into()])).await.unwrap();
        }
    }
    let set_compaction = async |is_on: bool| {
        let settings = TopicSettings {
            compact: Some(is_on),
            keep_tombstones_ms: is_on.then_some(1),
            ..Default::default()
        };
        client.update_topic("t", settings).await.unwrap();
    };
    let goal = client.start_cleaning().await.unwrap();
    while client.describe_cleaning(Some(goal)).await.unwrap().remaining_bytes > 0 {
        for is_on in [false, true] {
            set_compaction(is_on).await;
        }
    }
    for _ in 0..3 {
        cluster.run("clean", "").await.ok();
    }
    assert_eq!(page(&cluster.nodes[0], "t").await, []);
}

#[tokio::test]
async fn a_topics_size_counts_each_record_of_a_batch_as_it_is() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("topic create t --max-size 64KiB", "").await.ok();
    let lines = "x".repeat(900_000) + &format!("\n{}", "y".repeat(1000)).repeat(100);
    cluster.run("append t --expect-offset 0", lines).await.ok();
    let first = async || cluster.client().describe_topic("t").await.unwrap().first_offset;
    wait_until("the trim", async || first().await > 0).await;
    // It takes 66 of the small records to reach the limit.
    assert_eq!(first().await, 35);
}

#[tokio::test]
async fn after_a_clean_an_erased_record_is_in_no_file_and_no_backup() {
    let mut cluster = Cluster::of(3).start().await;
    let people = "{\"who\":\"ann.secret\"}\n{\"who\":\"bo.public\"}\n";
    cluster.run("append t --key-field who", people).await.ok();
    cluster.run("append t --key-field who --delay 1h", people).await.ok();
    cluster.fill("other", 40).await;
    cluster.run("topic erase t --key ann.secret --yes", "").await.ok();
    assert!(cluster.nodes.iter().all(|node| node.holds("ann.secret")));

    let leader = cluster.leader().await;
    let mut clean = Process::spawn(&mut cluster.command("clean"));
    wait_until("a first file", async || {
        cluster.nodes[leader].count("cleaner_copied_bytes").await > 0
    })
    .await;
    cluster.nodes[leader].kill();
    let cleaned = clean.finish().await;
    cleaned.ok();
    for node in cluster.others(leader).into_iter().map(|node| &cluster.nodes[node]) {
        assert!(!node.holds("ann.secret") && node.holds("bo.public"), "{cleaned:?}");
    }
    cluster.nodes[leader].start();
    wait_until("the node to catch up", async || !cluster.nodes[leader].holds("ann.secret")).await;

    let backup = cluster.run("backup -", "").await.stdout;
    let mut restored = Cluster::of(1).build();
    let data_dir = &restored.nodes[0].data_dir;
    let restoring =
        run(raftlog().args(["restore", "-", "--data-dir"]).arg(data_dir), &backup).await;
    assert!(restoring.code == Some(0) && !restoring.stderr.contains("LOST"), "{restoring:?}");
    restored.nodes[0].founders = String::new();
    restored.start_all().await;
    assert!(!restored.nodes[0].holds("ann.secret"));
    assert_eq!(page(&restored.nodes[0], "t").await, page(&cluster.nodes[leader], "t").await);
    assert_eq!(restored.nodes[0].records("other").await.len(), 400);
    assert_eq!(restored.client().delayed(None).await.unwrap()[0].records, 1);
}

#[tokio::test]
async fn clean_names_a_member_that_is_down() {
    let mut cluster = Cluster::of(3).start().await;
    let down = cluster.follower().await;
    cluster.nodes[down].kill();
    let cleaned = cluster.run("clean", "").await;
    let warning = format!("caught up: {}\n", cluster.nodes[down].name);
    assert!(cleaned.code == Some(0) && cleaned.stderr.contains(&warning), "{cleaned:?}");
}

#[tokio::test]
async fn an_erased_record_leaves_the_disk_unasked() {
    let cluster = Cluster::of(1).set("cleaner.erase_within=1s").start().await;
    cluster.run("append t --key bo", "bo.public").await.ok();
    cluster.run("append t --key ann", "ann.secret").await.ok();
    cluster.client().erase_key("t", "ann").await.unwrap();
    wait_until("the record to go", async || !cluster.nodes[0].holds("ann.secret")).await;
    assert_eq!(cluster.run("read t", "").await.ok(), "bo.public\n");
}

#[tokio::test]
async fn recover_names_the_offsets_whose_files_the_survivor_has_not_heard_of() {
    let mut cluster = Cluster::of(1).start().await;
    cluster.run("append t", "a\nb\n").await.ok();
    // It stays in the log, so that the snapshot is from before the records were archived.
    cluster.run("append later --delay 1h", "pending").await.ok();
    cluster.run("clean", "").await.ok();
    let node = &mut cluster.nodes[0];
    node.stop().await;
    // As a node has it that has installed a snapshot, and got no entry yet.
    let dir = raftlog_core::DataDir::open(&node.data_dir).unwrap();
    let log = raftlog_core::CommitLog::open(&dir, Default::default()).unwrap();
    log.forget_committed();
    log.truncate(log.purged().unwrap().index.next()).unwrap();
    log.close().unwrap();
    drop((log, dir));

    let recovered =
        run(raftlog().args(["recover", "--yes", "--data-dir"]).arg(&node.data_dir), b"").await;
    assert!(recovered.stderr.contains("offsets 0 to 1 of topic \"t\""), "{recovered:?}");
    cluster.start_all().await;
    cluster.run("append t --expect-offset 2", "c").await.ok();
    assert_eq!(cluster.run("read t", "").await.ok(), "c\n");
}
