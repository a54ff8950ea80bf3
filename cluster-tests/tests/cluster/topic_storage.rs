//! Setting a topic's compaction deadline and local age, and showing where its bytes are.

use cluster_tests::bucket::Minio;
use cluster_tests::bucket_relay::BucketRelay;
use cluster_tests::{Cluster, wait_until};
use serde_json::{Value, json};

use crate::numbers;

async fn times(cluster: &Cluster) -> Value {
    let topic = cluster.run("topic describe t --json", "").await.json();
    json!([topic["compact_within_ms"], topic["local_age_ms"]])
}

async fn first_partition(cluster: &Cluster) -> Value {
    cluster.run("topic describe t --json", "").await.json()["partitions"][0].clone()
}

#[tokio::test]
async fn each_time_lasts_until_it_is_changed_or_has_no_more_meaning() {
    let cluster = Cluster::of(1).start().await;
    for (command, expected) in [
        ("create t --compact --compact-within 1m --local-age 2s", json!([60_000, 2000])),
        ("update t --max-age 7d", json!([60_000, 2000])),
        ("update t --compact-within none", json!([null, 2000])),
        ("update t --compact-within 1s --local-age forever", json!([1000, i64::MAX])),
        ("update t --node-retention", json!([null, i64::MAX])),
        ("update t --local-age none", json!([null, null])),
    ] {
        cluster.run(&format!("topic {command}"), "").await.ok();
        assert_eq!(times(&cluster).await, expected, "{command}");
    }
}

#[tokio::test]
async fn a_deadline_that_cannot_hold_is_refused() {
    let cluster = Cluster::of(1).start().await;
    for (flags, expected) in [
        ("--compact-within 1h", "only for a compacted topic"),
        ("--compact --compact-within 10ms", "at least 1000"),
    ] {
        cluster.run(&format!("topic create t {flags}"), "").await.assert_failed(1, expected);
    }
}

#[tokio::test]
async fn a_local_age_without_a_bucket_is_taken_with_a_note() {
    let cluster = Cluster::of(1).start().await;
    let creation = cluster.run("topic create t --local-age 1h", "").await;
    creation.ok();
    assert!(creation.stderr.contains("no effect until bucket.url is set"), "{}", creation.stderr);
}

#[tokio::test]
async fn the_table_and_the_console_show_both_times_and_both_sizes() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("topic create t --compact --compact-within 1m --local-age 2h", "").await.ok();
    cluster.run("append t --key k", "x\n").await.ok();
    let local_bytes = first_partition(&cluster).await["local_bytes"].as_u64().unwrap();
    assert!(local_bytes > 0);
    let table = cluster.run("topic describe t", "").await.ok();
    let page = cluster.nodes[0].http("/topics/t").await;
    for shown in [&table, &page] {
        assert!(shown.contains("superseded records gone within 1m, local for 2h"), "{shown}");
    }
    let total = format!("{local_bytes} B on each node's disk and 0 B in the bucket");
    assert!(table.contains(&total), "{table}");
    assert!(page.contains(&format!("<td>{local_bytes} B</td><td>0 B</td></tr>")), "{page}");
}

#[tokio::test]
async fn a_topic_is_described_and_deleted_while_its_bucket_does_not_answer() {
    let minio = Minio::start().await;
    let relay = BucketRelay::before(&minio).await;
    let mut cluster = Cluster::of(1).with_bucket(&relay.access).start().await;
    cluster.run("topic create t --local-age 1ms", "").await.ok();
    cluster.run("append t", numbers(0..100)).await.ok();
    wait_until("the upload", async || first_partition(&cluster).await["local_bytes"] == 0).await;
    assert!(first_partition(&cluster).await["bucket_bytes"].as_u64().unwrap() > 0);

    // The truncation cuts the file, so a count must look into it. The restart empties the caches.
    cluster.client().truncate_topic("t", None, 10).await.unwrap();
    let counted = first_partition(&cluster).await;
    assert_eq!((&counted["records"], &counted["is_estimate"]), (&json!(90), &json!(false)));
    relay.hang();
    cluster.kill_all();
    cluster.start_all().await;

    let estimated = first_partition(&cluster).await;
    assert_eq!((&estimated["records"], &estimated["is_estimate"]), (&json!(90), &json!(true)));
    assert!(cluster.run("topic describe t", "").await.ok().contains("~90"));
    assert_eq!(cluster.run("topics --json", "").await.json()[0]["first_offset"], 10);
    assert!(cluster.nodes[0].http("/topics").await.contains("<td>about 90</td>"));
    let deletion = cluster.run("topic delete t --yes", "").await;
    deletion.ok();
    assert!(deletion.stderr.contains("about 90 records"), "{}", deletion.stderr);
}
