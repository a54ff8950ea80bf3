//! Measures what the archive costs: a second erasure, a replay from a distant bucket, and a bucket's size.
//!
//! The arguments choose among `erasure`, `replay` and `size`. With none, all run.

use std::time::{Duration, Instant};

use cluster_tests::bucket::Minio;
use cluster_tests::bucket_relay::BucketRelay;
use cluster_tests::grpc::{append, batch_of, connect};
use cluster_tests::load::{BULK, median};
use cluster_tests::{Cluster, Node, wait_up_to};
use futures_util::{StreamExt, stream};
use raftlog_client::Start;

const MIB: f64 = (1 << 20) as f64;
const LONG: Duration = Duration::from_secs(1200);
const LATENCY: Duration = Duration::from_millis(50);
const ROUNDS: usize = 3;

/// Appends about so many megabytes, in batches of 100 records of 1 KiB.
async fn fill(cluster: &Cluster, topic: &str, megabytes: u64) {
    let log = connect(&cluster.nodes[cluster.leader().await]);
    let appends =
        stream::iter(0..megabytes * 10).map(|_| append(&log, batch_of(topic, BULK.values())));
    appends.buffer_unordered(4).for_each(async |appended| _ = appended.unwrap()).await;
}

async fn clean(cluster: &Cluster) {
    let client = cluster.client();
    let goal = client.start_cleaning().await.unwrap();
    wait_up_to(LONG, "the cleaning", async || {
        tokio::time::sleep(Duration::from_millis(50)).await;
        let members = client.describe_cleaning(Some(goal)).await.unwrap().members;
        members.iter().all(|member| member.deleted_before >= Some(goal)).then_some(())
    })
    .await;
}

/// All that the process has handed to the kernel for its disk.
fn written_bytes(node: &mut Node) -> u64 {
    let counts = std::fs::read_to_string(format!("/proc/{}/io", node.process().id())).unwrap();
    counts.lines().find_map(|line| line.strip_prefix("write_bytes: ")).unwrap().parse().unwrap()
}

async fn erasure(kept_megabytes: u64) {
    let mut cluster = Cluster::of(1).set("storage.segment_size=256MiB").start().await;
    let people = String::from_iter((0..10_000).map(|number| format!("{{\"who\":\"{number}\"}}\n")));
    cluster.run("append people --key-field who", people).await.ok();
    fill(&cluster, "kept", kept_megabytes).await;
    for (which, key) in [("first", "1"), ("second", "2")] {
        let before = written_bytes(&mut cluster.nodes[0]);
        let began = Instant::now();
        cluster.client().erase_key("people", key).await.unwrap();
        clean(&cluster).await;
        let written = (written_bytes(&mut cluster.nodes[0]) - before) as f64;
        let share = written / (kept_megabytes as f64 * 1e6);
        println!(
            "the {which} erasure beside {kept_megabytes} MB writes {:.1} MiB, or {share:.4} of that, in {:.1?}",
            written / MIB,
            began.elapsed()
        );
    }
}

fn cluster_of(size: usize) -> cluster_tests::Builder {
    Cluster::of(size).set("storage.segment_size=256MiB").set("bucket.local_age=1s")
}

async fn wait_until_uploaded(cluster: &Cluster) {
    wait_up_to(LONG, "the uploads", async || {
        tokio::time::sleep(Duration::from_millis(200)).await;
        let log_bytes =
            cluster.nodes[cluster.leader().await].metric("raftlog_log_bytes").await.unwrap();
        let status = cluster.client().status().await.unwrap();
        let has_local_files =
            status.nodes.iter().any(|node| node.archive.as_ref().unwrap().local_bytes > 0);
        (log_bytes < MIB && !has_local_files).then_some(())
    })
    .await;
}

async fn replay() {
    let minio = Minio::start().await;
    let relay = BucketRelay::before(&minio).await;
    let mut cluster = cluster_of(1).with_bucket(&relay.access).start().await;
    fill(&cluster, "t", 1000).await;
    wait_until_uploaded(&cluster).await;
    clean(&cluster).await;
    tokio::time::sleep(Duration::from_secs(6)).await;
    relay.delay(LATENCY);
    let end = cluster.client().describe_topic("t").await.unwrap().end_offset;
    let objects = Vec::from_iter(
        minio.objects().await.into_iter().filter(|object| object.name.ends_with(".arc")),
    );
    let mib = objects.iter().map(|object| object.bytes).sum::<u64>() as f64 / MIB;
    let plain = relay.access.open();
    let download = async |at_once| {
        let began = Instant::now();
        let downloads =
            stream::iter(&objects).map(|object| plain.get(&object.name, 0..object.bytes));
        downloads.buffer_unordered(at_once).for_each(async |content| _ = content.unwrap()).await;
        mib / began.elapsed().as_secs_f64()
    };
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        // A restart empties the node's cache.
        cluster.nodes[0].stop().await;
        cluster.start_all().await;
        relay.take_requests();
        cluster.client().read("t", Start::Offset(end / 2), 1).await.unwrap();
        let requests =
            relay.take_requests().iter().filter(|request| request.target.ends_with(".arc")).count();
        let began = Instant::now();
        let mut consumer = cluster.client().consumer("t", Start::Oldest);
        while consumer.next_page().await.unwrap().last().is_none_or(|last| last.offset + 1 < end) {}
        let rate = mib / began.elapsed().as_secs_f64();
        rounds.push([rate, rate / download(1).await, rate / download(4).await, requests as f64]);
    }
    let [rate, of_one, of_four, requests] =
        [0, 1, 2, 3].map(|column| median(rounds.iter().map(|round| round[column])));
    println!(
        "a replay reads {rate:.0} MiB/s: {of_one:.2} of downloading one object at a time, and {of_four:.2} of four \
         at a time; the first record takes {requests} requests"
    );
}

async fn size() {
    let minio = Minio::start().await;
    let mut cluster = cluster_of(3).with_bucket(&minio.access).start().await;
    let mut total = 0;
    for megabytes in [300, 2700] {
        fill(&cluster, "t", megabytes).await;
        total += megabytes;
        wait_until_uploaded(&cluster).await;
        let place = cluster.follower().await;
        let node = &mut cluster.nodes[place];
        node.stop().await;
        let began = Instant::now();
        node.start();
        node.wait_until_it_votes().await;
        let restart = began.elapsed();
        let heap = node.heap_mib();
        node.wipe();
        let began = Instant::now();
        node.start();
        node.wait_until_it_votes().await;
        println!(
            "with {total} MB in the bucket, a node restarts in {restart:.0?} with a heap of {heap} MiB, and a new \
             one votes after {:.0?}",
            began.elapsed()
        );
    }
}

#[tokio::main]
async fn main() {
    let chosen = Vec::from_iter(std::env::args().skip(1));
    let is_chosen = |name: &str| chosen.is_empty() || chosen.iter().any(|chosen| chosen == name);
    if is_chosen("erasure") {
        erasure(10_000).await;
    }
    if is_chosen("replay") {
        replay().await;
    }
    if is_chosen("size") {
        size().await;
    }
}
