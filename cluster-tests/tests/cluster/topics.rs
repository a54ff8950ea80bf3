//! Creating, changing and deleting topics, their partitions, groups and delayed batches.

use std::collections::BTreeSet;

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, NO_LIMIT, Process, wait_until};
use raftlog_client::{Client, Reason, Start, partition_for_key};
use serde_json::{Value, json};

fn lines(numbers: std::ops::Range<u32>) -> String {
    numbers.map(|number| format!("{{\"id\":{number}}}\n")).collect()
}

/// The topic `t` has three records of the producer `p`, a position of the group `g`, and a delayed
/// batch. Returns a client of a follower too, and a connection to that node.
async fn with_a_used_topic() -> (Cluster, Client, Log) {
    let cluster = Cluster::of(2).start().await;
    let node = &cluster.nodes[cluster.follower().await];
    let client = node.client();
    let log = connect(node);
    append(&log, produced("p", 0, batch("t", "a b c"))).await.unwrap();
    client.commit_offset("g", "t", 1).await.unwrap();
    cluster.run("append t --delay 1h", "late").await.ok();
    (cluster, client, log)
}

#[tokio::test]
async fn a_deletion_says_what_it_would_destroy() {
    let (cluster, _, _) = with_a_used_topic().await;
    let declined = cluster.run("topic delete t", "no").await;
    assert!(declined.code == Some(1) && declined.stderr.contains("3 records"), "{declined:?}");
    assert!(declined.stderr.contains("1 delayed batch"));
}

#[tokio::test]
async fn a_deletion_ends_the_streams_that_follow_its_topic() {
    let (cluster, _, mut log) = with_a_used_topic().await;
    let mut pages = log.follow(from("t", 3)).await.unwrap().into_inner();
    cluster.run("topic delete t --yes", "").await.ok();
    let ending = loop {
        if let ending @ Err(_) = pages.message().await {
            break failure(ending);
        }
    };
    assert_eq!(ending.reason(), Reason::TopicNotFound);
}

#[tokio::test]
async fn a_topic_that_is_made_again_shares_nothing_with_the_old_one() {
    let (cluster, client, mut log) = with_a_used_topic().await;
    cluster.run("topic delete t --yes", "").await.ok();
    let again = append(&log, produced("p", 0, batch("t", "x"))).await.unwrap();
    assert_eq!((again.first_offset, again.duplicate), (Some(0), false));
    assert_eq!(failure(log.follow(from("t", 3)).await).reason(), Reason::OffsetOutOfRange);
    assert_eq!(client.fetch_offset("g", "t").await.unwrap(), None);
    assert_eq!(client.delayed(None).await.unwrap(), []);
}

#[tokio::test]
async fn a_consumer_never_goes_on_in_a_topic_that_is_made_again() {
    let cluster = Cluster::of(2).start().await;
    let client = cluster.nodes[cluster.follower().await].client();
    // It begins before the topic exists, and so must learn the topic's id later.
    let mut consumer = client.consumer("t", Start::Oldest);
    assert_eq!(consumer.poll().await.unwrap(), []);
    append(&connect(&cluster.nodes[0]), batch("t", "a b c")).await.unwrap();
    assert_eq!(words(&consumer.next_page().await.unwrap()), "a b c");

    cluster.run("topic delete t --yes", "").await.ok();
    cluster.run("append t", "x").await.ok();
    for _ in 0..2 {
        assert_eq!(consumer.next().await.unwrap_err().reason(), Some(Reason::TopicNotFound));
    }
    assert_eq!(consumer.commit("g", 1).await.unwrap_err().reason(), Some(Reason::TopicNotFound));
    assert_eq!(client.fetch_offset("g", "t").await.unwrap(), None);
}

#[tokio::test]
async fn without_auto_create_only_a_created_topic_takes_appends() {
    let cluster = Cluster::of(1).set("topics.auto_create=false").start().await;
    cluster.run("append t", "a").await.assert_failed(1, "topics.auto_create is off");
    cluster.run("topic create t", "").await.ok();
    cluster.run("append t", "a").await.ok();
}

#[tokio::test]
async fn a_change_that_cannot_be_made_is_refused_with_its_cause() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("topic create t --partitions 2 --compact --max-age 7d", "").await.ok();
    cluster.run("append u#1", "a").await.ok();
    for (command, code, expected) in [
        ("create t", 1, "exists already"),
        ("create u --partitions 2", 1, "needs the name \"u#1\""),
        ("update t --partitions 1", 1, "partitions cannot be removed"),
        ("update t --partitions 3", 1, "cannot be added to a compacted topic"),
        ("update t", 2, "give a setting"),
        ("truncate t --before 0 --yes", 1, "partition is needed"),
        ("truncate t --before 1 --partition 1 --yes", 1, "not to 1"),
        ("delete t#1 --yes", 1, "is a partition of"),
        ("erase nothing --key k --yes", 1, "there is no topic"),
    ] {
        cluster.run(&format!("topic {command}"), "").await.assert_failed(code, expected);
    }
}

#[tokio::test]
async fn an_update_of_a_topic_changes_only_what_it_names() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("topic create t --partitions 2 --compact --max-age 7d", "").await.ok();
    cluster.run("topic update t --max-size 1MiB --max-age none", "").await.ok();
    let topic = cluster.run("topic describe t --json", "").await.json();
    let settings = ["max_age_ms", "max_size_bytes", "compact"].map(|name| topic[name].clone());
    assert_eq!(settings, [Value::Null, json!(1 << 20), json!(true)]);
}

async fn with_three_partitions() -> Cluster {
    let cluster = Cluster::of(1).start().await;
    cluster.run("topic create t --partitions 3", "").await.ok();
    cluster
}

/// Loads 300 records with keys, of which a first run of the load gets 200 in.
async fn load_in_two_runs(cluster: &Cluster) {
    for end in [200, 300] {
        cluster.run("append t --key-field id --producer load", lines(0..end)).await.ok();
    }
}

#[tokio::test]
async fn a_load_puts_each_record_once_into_its_keys_partition() {
    let cluster = with_three_partitions().await;
    load_in_two_runs(&cluster).await;
    let printed = cluster.run("read t --format records", "").await.ok();
    assert_eq!(printed.lines().count(), 300);
    for line in printed.lines() {
        let record: Value = serde_json::from_str(line).unwrap();
        let key = record["key"].as_str().unwrap();
        assert_eq!(record["partition"], partition_for_key(key.as_bytes(), 3));
    }
}

#[tokio::test]
async fn a_group_reads_every_partition_once() {
    let cluster = with_three_partitions().await;
    load_in_two_runs(&cluster).await;
    assert_eq!(cluster.run("read t --group g", "").await.ok().lines().count(), 300);
    assert_eq!(cluster.run("read t --group g", "").await.ok(), "");
}

#[tokio::test]
async fn a_read_from_an_offset_needs_a_partition_if_there_are_several() {
    let cluster = with_three_partitions().await;
    cluster.run("read t --from 5", "").await.assert_failed(2, "--partition");
}

#[tokio::test]
async fn a_key_is_found_after_partitions_have_been_added() {
    let cluster = with_three_partitions().await;
    load_in_two_runs(&cluster).await;
    cluster.run("topic update t --partitions 5", "").await.ok();
    assert_eq!(cluster.run("find t 7", "").await.ok(), lines(7..8));
}

#[tokio::test]
async fn a_following_reader_gets_each_record_once_from_partitions_that_are_added_later() {
    let cluster = with_three_partitions().await;
    let reader = Process::spawn(&mut cluster.command("read t --follow"));
    load_in_two_runs(&cluster).await;
    cluster.run("topic update t --partitions 5", "").await.ok();
    cluster.run("append t --key-field id", lines(300..400)).await.ok();
    let all = lines(0..400);
    wait_until("the reader to have all", async || {
        BTreeSet::from_iter(reader.stdout().lines()) == all.lines().collect()
    })
    .await;
    assert_eq!(reader.stdout().len(), all.len());
}

#[tokio::test]
async fn an_erasure_at_once_hides_every_earlier_record_of_its_key_on_every_node() {
    let cluster = Cluster::of(3).start().await;
    cluster.run("append t --key-field id", lines(1..4) + &lines(3..4)).await.ok();
    cluster.run("append t --key-field id --delay 3s", lines(3..5)).await.ok();
    let erased = cluster.run("topic erase t --key 3 --yes", "").await;
    assert!(erased.stderr.contains("This erases 2 records"), "{erased:?}");
    for node in &cluster.nodes {
        let page = connect(node).read(from("t", 2)).await.unwrap().into_inner();
        assert!(
            page.records.iter().all(|record| record.offset == 4)
                && page.next_offset == page.end_offset
        );
        assert_eq!(node.client().find("t", "3", None, NO_LIMIT).await.unwrap(), []);
    }
    assert_eq!(cluster.run("read t --from 2 --follow --count 1", "").await.ok(), lines(4..5));
    assert_eq!(cluster.run("read t --last 2", "").await.ok(), lines(2..3) + &lines(4..5));
    cluster.run("append t --key-field id", lines(3..4)).await.ok();
    assert_eq!(cluster.run("find t 3", "").await.ok(), lines(3..4));
}

#[tokio::test]
async fn a_group_that_was_overtaken_is_reported_until_it_reads_again() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("append t", lines(0..10)).await.ok();
    cluster.run("group reset g t --to 2", "").await.ok();
    cluster.run("topic truncate t --before 6 --yes", "").await.ok();

    let verdict = cluster.verdict().await;
    assert!(
        verdict.ends_with("retention has deleted records that 1 group had not read"),
        "{verdict}"
    );
    let series = "raftlog_group_missed_records{group=\"g\",topic=\"t\"}";
    assert_eq!(cluster.nodes[0].metric(series).await, Some(4.0));
    assert_eq!(cluster.run("groups --json", "").await.json()[0]["missed"], 4);
    let read = cluster.run("read t --group g", "").await;
    assert!(read.stderr.contains("has deleted 4 records") && read.ok() == lines(6..10));
    assert_eq!(cluster.nodes[0].metric(series).await, None);
}

#[tokio::test]
async fn a_group_is_reset_in_all_partitions_unless_one_is_named() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("topic create t --partitions 2", "").await.ok();
    cluster.run("append t", lines(0..150)).await.ok();
    for (to, offsets) in
        [("--to latest", [100, 50]), ("--to 7 --partition 1", [100, 7]), ("--since 1h", [0, 0])]
    {
        cluster.run(&format!("group reset g t {to}"), "").await.ok();
        let positions = cluster.client().groups().await.unwrap();
        assert_eq!(Vec::from_iter(positions.iter().map(|position| position.offset)), offsets);
    }
    cluster.run("group reset g t --to 7", "").await.assert_failed(1, "partition is needed");
}

#[tokio::test]
async fn a_deleted_group_is_gone_from_all_partitions() {
    let cluster = with_three_partitions().await;
    cluster.run("group reset g t --to latest", "").await.ok();
    cluster.run("group delete g --yes", "").await.ok();
    cluster.run("group delete g --yes", "").await.assert_failed(1, "there is no group");
}

#[tokio::test]
async fn a_cancelled_batch_is_never_delivered() {
    let cluster = Cluster::of(1).start().await;
    for value in ["cancelled", "kept"] {
        cluster.run("append t --delay 3s", value).await.ok();
    }
    let id = &cluster.run("delayed list t --json", "").await.json()[0]["id"];
    cluster.run(&format!("delayed cancel t {id} --yes"), "").await.ok();
    assert_eq!(cluster.run("read t --follow --count 1", "").await.ok(), "kept\n");
    let again = cluster.run(&format!("delayed cancel t {id} --yes"), "").await;
    assert!(again.code == Some(1) && again.stderr.contains("has no pending batch"), "{again:?}");
}
