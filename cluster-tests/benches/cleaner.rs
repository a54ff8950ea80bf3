//! Measures what the cleaner costs: disk, copying, the rate of appends beside it, and compaction.

use std::time::{Duration, Instant};

use cluster_tests::Cluster;
use cluster_tests::grpc::{self, append, batch_of, connect};
use cluster_tests::load::{BULK, median};
use raftlog_client::Record;
use tokio::time::sleep;

const MIB: f64 = (1 << 20) as f64;
const ROUNDS: usize = 3;

async fn copied_mib(cluster: &Cluster) -> f64 {
    let mut bytes = 0;
    for node in &cluster.nodes {
        bytes += node.count("cleaner_copied_bytes").await;
    }
    bytes as f64 / MIB
}

async fn clean(cluster: &Cluster) {
    let client = cluster.client();
    let goal = client.start_cleaning().await.unwrap();
    while client.describe_cleaning(Some(goal)).await.unwrap().remaining_bytes > 0 {
        sleep(Duration::from_millis(20)).await;
    }
}

/// Appends 2,000 MiB, of which one batch in `one_in` goes to a topic that is kept for ever.
async fn disk(one_in: u64) {
    let cluster = Cluster::of(3).set("retention.max_size=32MiB").start().await;
    cluster.run("topic create kept --max-age none", "").await.ok();
    let node = &cluster.nodes[cluster.leader().await];
    let log = connect(node);
    let mut kept_mib = 0.0;
    for number in 1..=20_480 {
        let topic = if number % one_in == 0 { "kept" } else { "debug" };
        append(&log, batch_of(topic, BULK.values())).await.unwrap();
        kept_mib += if topic == "kept" { 102_400.0 / MIB } else { 0.0 };
    }
    let folder_mib = || {
        let sizes =
            node.all_files().into_iter().filter_map(|file| Some(file.metadata().ok()?.len()));
        sizes.sum::<u64>() as f64 / MIB
    };
    let at_the_end = folder_mib();
    // The cleaner is at rest once it has copied nothing for a while.
    let mut copied = copied_mib(&cluster).await;
    loop {
        sleep(Duration::from_secs(3)).await;
        let before = std::mem::replace(&mut copied, copied_mib(&cluster).await);
        if copied == before {
            break;
        }
    }
    let live_mib = kept_mib + 32.0;
    println!(
        "{live_mib:.0} MiB live: the folder has {at_the_end:.0} MiB at the last append and {:.0} MiB at rest; {copied:.0} MiB were copied",
        folder_mib()
    );
}

/// The rate of bulk appends while the cleaner copies, against the rate alone.
async fn bulk() {
    let cluster = Cluster::of(3).set("storage.segment_size=256MiB").start().await;
    let log = connect(&cluster.nodes[cluster.leader().await]);
    let client = cluster.client();
    let length = Duration::from_secs(2);
    let rate = async || {
        let times =
            BULK.run(length, async |values| append(&log, batch_of("t", values)).await).await;
        BULK.rate(&times, length)
    };
    let mut ratios = Vec::new();
    let mut copy_rates = Vec::new();
    rate().await;
    for _ in 0..ROUNDS {
        let alone = rate().await;
        let goal = client.start_cleaning().await.unwrap();
        let before = copied_mib(&cluster).await;
        ratios.push(rate().await / alone);
        copy_rates.push((copied_mib(&cluster).await - before) / length.as_secs_f64());
        let remaining = client.describe_cleaning(Some(goal)).await.unwrap().remaining_bytes;
        assert!(remaining > 0, "the cleaner did not run to the end of the round");
        client.delete_topic("t").await.unwrap();
        clean(&cluster).await;
        rate().await;
    }
    println!(
        "bulk keeps {:.2} of its rate {ratios:.2?}, beside {:.0} MiB/s of copying",
        median(ratios.clone()),
        median(copy_rates)
    );
}

/// Each key has two records. Compaction is turned on afterwards, so that all of it is timed.
async fn compaction(keys: u64) {
    let mut cluster = Cluster::of(3).set("storage.segment_size=256MiB").start().await;
    let client = cluster.client();
    let producer = client.producer("t").unwrap();
    for number in (0..keys).chain(0..keys) {
        let record = Record {
            key: format!("customer-{number}").into(),
            ..grpc::record("a value of some thirty-two bytes")
        };
        producer.send(record).await.unwrap();
    }
    producer.flush().await.unwrap();
    cluster.run("topic update t --compact --yes", "").await.ok();
    let began = Instant::now();
    let mut peak = 0;
    let goal = client.start_cleaning().await.unwrap();
    while client.describe_cleaning(Some(goal)).await.unwrap().remaining_bytes > 0 {
        peak = peak.max(cluster.heap_mib());
        sleep(Duration::from_millis(50)).await;
    }
    let took = began.elapsed();
    assert_eq!(client.measure_topic("t", Default::default()).await.unwrap().records, keys);
    println!("{keys} keys are compacted in {took:.1?}, with a heap of at most {peak} MiB");
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    for one_in in [u64::MAX, 100, 5, 2] {
        disk(one_in).await;
    }
    bulk().await;
    for keys in [1_000_000, 10_000_000] {
        compaction(keys).await;
    }
}
