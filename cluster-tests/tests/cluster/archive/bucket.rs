//! With a bucket, old records are kept only there.

use std::time::Duration;

use cluster_tests::bucket::Minio;
use cluster_tests::bucket_relay::BucketRelay;
use cluster_tests::kafka::{Connection, fetch_request, records};
use cluster_tests::queue::Queue;
use cluster_tests::{Builder, Cluster, NO_LIMIT, wait_until};
use raftlog_client::{Start, StoredRecord};

use super::{append_numbered, files};

fn cluster_of(size: usize) -> Builder {
    Cluster::of(size).set("bucket.local_age=1s")
}

/// Waits until no running node holds a record any more.
async fn wait_until_only_in_the_bucket(cluster: &Cluster, text: &str) {
    wait_until("the record to leave the disks", async || {
        cluster.nodes.iter().all(|node| !node.holds(text))
    })
    .await;
}

/// Appends to the topic `t`, and returns its records once they are only in the bucket.
async fn upload(cluster: &Cluster, count: usize, bytes: usize) -> Vec<StoredRecord> {
    append_numbered(cluster, "t", 0..count, bytes).await;
    let records = cluster.nodes[0].records("t").await;
    wait_until_only_in_the_bucket(cluster, &format!("t.{}.", count - 1)).await;
    records
}

async fn archive_objects(minio: &Minio) -> Vec<String> {
    let names = minio.objects().await.into_iter().map(|object| object.name);
    names.filter(|name| name.ends_with(".arc")).collect()
}

#[tokio::test]
async fn every_kind_of_reader_reaches_the_bucket_and_a_wiped_node_copies_none_of_it() {
    let minio = Minio::start().await;
    let mut cluster = cluster_of(3).with_kafka().with_bucket(&minio.access).start().await;
    let written = upload(&cluster, 120, 100_000).await;
    let wiped = cluster.follower().await;
    cluster.nodes[wiped].wipe();
    cluster.nodes[wiped].start();
    let node = &cluster.nodes[wiped];
    node.wait_until_it_votes().await;
    assert_eq!((files(node).len(), node.count("bucket_downloaded_bytes").await), (0, 0));

    assert!(node.records("t").await == written);
    let found = node.client().find("t", "k7", None, 2).await.unwrap();
    assert!(found == [written[117].clone(), written[107].clone()]);
    let time_ms = written[100].timestamp_ms;
    let since = node.client().read("t", Start::TimestampMs(time_ms), 1).await.unwrap().records;
    assert!(since[0] == *written.iter().find(|record| record.timestamp_ms >= time_ms).unwrap());
    let fetched = Connection::to(node).await.fetch(&fetch_request("t", &[55])).await;
    let first = records(&fetched[0]).into_iter().find(|record| record.offset == 55).unwrap();
    assert!(first.value.unwrap().starts_with(b"t.55."));
    let queue = Queue::put(cluster.client(), |_| ()).await;
    assert_eq!(queue.next(1).await.len(), 1);
}

#[tokio::test]
async fn erasure_compaction_and_retention_reach_the_bucket() {
    let minio = Minio::start().await;
    let cluster =
        cluster_of(1).set("cleaner.erase_within=3s").with_bucket(&minio.access).start().await;
    append_numbered(&cluster, "table", 0..20, 0).await;
    append_numbered(&cluster, "expired", 0..10, 0).await;
    upload(&cluster, 10, 0).await;
    cluster.client().erase_key("t", "k4").await.unwrap();
    cluster.run("topic update table --compact --yes", "").await.ok();
    cluster.run("topic update expired --max-age 1s --yes", "").await.ok();
    for text in ["t.4.", "table.9.", "expired.9."] {
        wait_until(&format!("{text} to leave the bucket"), async || !minio.holds(text).await).await;
    }
    assert!(minio.holds("t.5.").await && minio.holds("table.10.").await);
    assert_eq!(cluster.nodes[0].records("t").await.len(), 9);
}

#[tokio::test]
async fn a_bucket_that_is_down_stops_no_append_and_no_local_deadline() {
    let mut minio = Minio::start().await;
    let cluster =
        cluster_of(1).set("cleaner.erase_within=2s").with_bucket(&minio.access).start().await;
    let written = upload(&cluster, 10, 0).await;
    minio.stop();
    append_numbered(&cluster, "new", 0..10, 0).await;
    wait_until("the verdict", async || cluster.verdict().await.contains("bucket")).await;
    assert!(!cluster.verdict().await.starts_with("healthy"));
    cluster.run("topic truncate new --before 1 --yes", "").await.ok();
    wait_until("the truncated record to go", async || !cluster.nodes[0].holds("new.0.")).await;

    minio.start_again().await;
    wait_until_only_in_the_bucket(&cluster, "new.9.").await;
    assert_eq!(cluster.nodes[0].records("new").await.len(), 9);
    assert_eq!(cluster.nodes[0].records("t").await, written);
}

#[tokio::test]
async fn readers_of_a_hung_bucket_hold_up_no_reader_of_the_disk() {
    let minio = Minio::start().await;
    let relay = BucketRelay::before(&minio).await;
    let cluster = cluster_of(1).with_bucket(&relay.access).start().await;
    cluster.run("topic create local --local-age 1h", "").await.ok();
    let written = upload(&cluster, 10, 0).await;
    append_numbered(&cluster, "local", 0..10, 0).await;
    relay.hang();
    relay.take_requests();
    let read = |client: raftlog_client::Client| async move {
        client.read("t", Start::Oldest, NO_LIMIT).await
    };
    let readers = Vec::from_iter((0..30).map(|_| tokio::spawn(read(cluster.client()))));
    wait_until("a request", async || {
        relay.take_requests().iter().any(|request| request.method == "GET")
    })
    .await;
    assert_eq!(cluster.client().find("local", "k3", None, NO_LIMIT).await.unwrap().len(), 1);
    assert!(readers.iter().all(|reader| !reader.is_finished()));
    relay.heal();
    for reader in readers {
        assert_eq!(reader.await.unwrap().unwrap().records, written);
    }
}

#[tokio::test]
async fn the_first_record_takes_two_requests() {
    let minio = Minio::start().await;
    let relay = BucketRelay::before(&minio).await;
    let cluster = cluster_of(1).with_bucket(&relay.access).start().await;
    let written = upload(&cluster, 100, 100_000).await;
    relay.delay(Duration::from_millis(20));
    relay.take_requests();
    assert!(
        cluster.client().read("t", Start::Offset(31), 1).await.unwrap().records == written[31..32]
    );
    let reads = relay.take_requests().into_iter().filter(|request| request.method == "GET");
    assert_eq!(reads.filter(|request| request.target.ends_with(".arc")).count(), 2);
}

#[tokio::test]
async fn a_damaged_or_missing_object_is_named_and_never_a_gap() {
    let minio = Minio::start().await;
    let cluster = cluster_of(1).with_bucket(&minio.access).start().await;
    let written = upload(&cluster, 10, 1000).await;
    let [name] = &archive_objects(&minio).await[..] else { panic!("there is one object") };
    let good = minio.read(name).await.unwrap();
    let fails = async || {
        let error =
            cluster.client().read("t", Start::Oldest, NO_LIMIT).await.unwrap_err().to_string();
        assert!(error.contains(name.rsplit('/').next().unwrap()), "{error}");
    };
    minio.delete(name).await;
    fails().await;
    minio.write(name, good.slice(..100)).await;
    fails().await;
    let mut flipped = good.to_vec();
    flipped[500] ^= 1;
    minio.write(name, flipped).await;
    fails().await;
    minio.write(name, good).await;
    assert_eq!(cluster.nodes[0].records("t").await, written);
}

#[tokio::test]
async fn a_restored_copy_on_the_same_prefix_and_its_original_leave_each_other_alone() {
    let minio = Minio::start().await;
    let builder = || cluster_of(1).set("cleaner.erase_within=2s").with_bucket(&minio.access);
    let original = builder().start().await;
    append_numbered(&original, "u", 0..10, 0).await;
    let written = upload(&original, 10, 0).await;
    let copy = builder().restore(&original.run("backup -", "").await.stdout).await;
    original.run("topic delete t --yes", "").await.ok();
    copy.run("topic delete u --yes", "").await.ok();
    wait_until_only_in_the_bucket(&copy, "t.9.").await;
    wait_until("both sweeps", async || archive_objects(&minio).await.len() == 2).await;
    assert_eq!(copy.nodes[0].records("t").await, written);
    assert_eq!(original.nodes[0].records("u").await.len(), 10);
}

#[tokio::test]
async fn a_backup_restores_the_buckets_records_without_the_bucket() {
    let minio = Minio::start().await;
    let original = cluster_of(1).with_bucket(&minio.access).start().await;
    let written = upload(&original, 10, 0).await;
    let mut restored = Cluster::of(1).restore(&original.run("backup -", "").await.stdout).await;
    restored.grow(0).await;
    assert_eq!(restored.nodes[1].records("t").await, written);
}

#[tokio::test]
async fn a_folder_that_is_not_shared_gets_no_record() {
    let mut cluster = cluster_of(3).build();
    for node in &mut cluster.nodes {
        let folder = node.data_dir.with_extension("bucket");
        std::fs::create_dir(&folder).unwrap();
        node.settings.push(format!("bucket.url=file://{}", folder.display()));
    }
    cluster.start_all().await;
    append_numbered(&cluster, "t", 0..10, 0).await;
    wait_until("the verdict", async || {
        cluster.verdict().await.contains("give all nodes the same bucket")
    })
    .await;
    assert!(cluster.nodes.iter().all(|node| node.holds("t.9.")));
}

#[tokio::test]
async fn a_key_is_hidden_and_leaves_the_disks_while_the_bucket_is_down() {
    let mut minio = Minio::start().await;
    let mut cluster =
        cluster_of(1).set("cleaner.erase_within=2s").with_bucket(&minio.access).start().await;
    cluster.run("topic create t --max-size 1GB", "").await.ok();
    upload(&cluster, 10, 0).await;
    let queue = Queue::put(cluster.client(), |_| ()).await;
    assert_eq!(queue.next(1).await.len(), 1);
    minio.stop();
    // A restart empties the cache of the bucket.
    cluster.nodes[0].stop().await;
    cluster.start_all().await;
    append_numbered(&cluster, "t", 10..20, 0).await;
    cluster.run("topic erase t --key k3 --yes --timeout 5s", "").await.ok();
    wait_until("the first record to go", async || !cluster.nodes[0].holds("t.13.")).await;
    // By now the others are in a local file.
    cluster.client().erase_key("t", "k4").await.unwrap();
    wait_until("the second record to go", async || !cluster.nodes[0].holds("t.14.")).await;
    minio.start_again().await;
    wait_until("the bucket to follow", async || {
        !minio.holds("t.3.").await && !minio.holds("t.4.").await
    })
    .await;
    assert_eq!(cluster.nodes[0].records("t").await.len(), 16);
}
