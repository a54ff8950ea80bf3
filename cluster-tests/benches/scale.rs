//! Measures what must not grow with the log, or with the number of topics.

use std::time::{Duration, Instant};

use clap::Parser;
use cluster_tests::grpc::{self, Log};
use cluster_tests::load::percentile_ms;
use cluster_tests::{Cluster, Process, wait_until};
use futures_util::future::join_all;
use raftlog_proto::v1::{AppendRequest, Consistency, ReadRequest};

/// Fills a three-node cluster to each size in turn, and prints a row of figures for it.
#[derive(Parser)]
struct Options {
    /// Each node needs the last on its disk
    #[arg(long, value_delimiter = ',', default_value = "1,10")]
    gigabytes: Vec<u64>,
}

/// About a gigabyte. Each whole step leaves the open segment about equally full, which matters because
/// a start reads that segment.
const RECORDS_PER_STEP: u64 = 1_041_000;

/// Returns the highest heap of any node meanwhile.
async fn fill(cluster: &mut Cluster, records: u64) -> u64 {
    let mut load = Process::spawn(
        &mut cluster.command(&format!("bench --writers 32 --batch 100 --records {records}")),
    );
    let mut peak = 0;
    while load.is_running() {
        peak = peak.max(cluster.heap_mib());
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    load.finish().await.ok();
    peak
}

/// Each offset is read twice, and timed the second time.
async fn random_read_ms(log: &mut Log, end: u64) -> f64 {
    let offsets: Vec<u64> = (0..2000).map(|_| rand::random_range(0..end)).collect();
    let mut times = Vec::new();
    for &offset in offsets.iter().chain(&offsets) {
        let consistency = Consistency::Local.into();
        let began = Instant::now();
        log.read(ReadRequest { max_records: 1, consistency, ..grpc::from("bench", offset) })
            .await
            .unwrap();
        times.push(began.elapsed());
    }
    percentile_ms(&mut times[offsets.len()..], 0.5)
}

/// From `kill -9` until that node answers a linearizable read.
async fn restart_ms(cluster: &mut Cluster, node: usize) -> f64 {
    let node = &mut cluster.nodes[node];
    let began = Instant::now();
    node.kill();
    node.start();
    let first_offset = 0;
    let read = async || {
        grpc::connect(node)
            .read(ReadRequest { max_records: 1, ..grpc::from("bench", first_offset) })
            .await
    };
    wait_until("it to serve", async || read().await.is_ok()).await;
    began.elapsed().as_secs_f64() * 1e3
}

async fn by_size(gigabytes: Vec<u64>) {
    let mut cluster = Cluster::of(3).set("storage.segment_size=256MiB").start().await;
    let mut records = 0;
    for size in gigabytes {
        let loaded = fill(&mut cluster, size * RECORDS_PER_STEP - 50_000 - records).await;
        records = size * RECORDS_PER_STEP - 50_000;
        tokio::time::sleep(Duration::from_secs(15)).await;
        let idle = cluster.heap_mib();
        let read = random_read_ms(&mut grpc::connect(&cluster.nodes[0]), records).await;
        let mut restarts = Vec::new();
        for node in 0..3 {
            restarts.push(restart_ms(&mut cluster, node).await.round());
        }
        println!(
            "{size} GB: restarts {restarts:?} ms, heap {loaded} MiB loaded and {idle} MiB idle, random read {read:.3} ms"
        );
    }
}

async fn by_topics(topics: u64) {
    let mut cluster = Cluster::of(3).set("storage.segment_size=256MiB").start().await;
    let leader = cluster.leader().await;
    let log = grpc::connect(&cluster.nodes[leader]);
    let began = Instant::now();
    let write = async |writer: u64| {
        let mut count = 0;
        while began.elapsed() < Duration::from_secs(10) {
            let batch = grpc::batch(&format!("topic-{}", (count * 64 + writer) % topics), "");
            let records = vec![grpc::record(vec![1; 1024]); 10];
            grpc::append(&log, AppendRequest { records, ..batch }).await.unwrap();
            count += 1;
        }
        count * 10
    };
    let records: u64 = join_all((0..64).map(write)).await.iter().sum();
    let rate = records as f64 / began.elapsed().as_secs_f64();
    let pid = cluster.nodes[leader].process().id();
    let files = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    let topics = cluster.client().topics().await.unwrap().len();
    println!("{topics} topics: {rate:.0} records/s, {files} open files on the leader");
}

/// The longest wait of a lone writer while each node, when it leads, is stopped and started.
async fn rolling_restart() {
    let mut cluster = Cluster::of(3).start().await;
    let producer = cluster.client().producer("t").unwrap();
    let mut longest = Duration::ZERO;
    let write = async {
        loop {
            let began = Instant::now();
            producer.send(grpc::record("x")).await.unwrap().await.unwrap();
            longest = longest.max(began.elapsed());
        }
    };
    let restart = async {
        for _ in 0..10 {
            let leader = cluster.leader().await;
            cluster.nodes[leader].stop().await;
            cluster.start_all().await;
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
    };
    tokio::select! { () = write => {}, () = restart => {} }
    println!("10 restarts of the leader: writes paused for at most {} ms", longest.as_millis());
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let Options { gigabytes } = Options::parse();
    rolling_restart().await;
    by_topics(1).await;
    by_topics(10_000).await;
    by_size(gigabytes).await;
}
