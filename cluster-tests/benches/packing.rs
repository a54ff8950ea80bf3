//! Measures what packed batches cost in disk, traffic and CPU, and what idle partitions cost a fetch session.
//!
//! Each figure is taken for this build, and for the binary that `--baseline` names.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bytes::Bytes;
use clap::Parser;
use cluster_tests::kafka::*;
use cluster_tests::{Cluster, Node, grpc};
use kafka_protocol::messages::{FetchRequest, ProduceRequest};
use kafka_protocol::records::Record;

const RECORDS: usize = 1_000_000;
/// About the 1 MB that a librdkafka producer fills.
const KAFKA_BATCH_RECORDS: usize = 1000;
const OWN_BATCH_RECORDS: usize = 100;
/// What Kafka's producers have in flight.
const IN_FLIGHT: usize = 5;
/// The records are fetched so often, since once takes too little time to measure.
const FETCH_ROUNDS: usize = 5;
const LONE_RECORDS_TIME: Duration = Duration::from_secs(5);

#[derive(Parser)]
struct Options {
    /// A file with a JSON object on each of at least 1,000 lines
    json: PathBuf,
    /// Another build's binary
    #[arg(long)]
    baseline: PathBuf,
}

async fn start(binary: Option<&Path>) -> Cluster {
    let mut cluster = Cluster::of(3).with_kafka().set("storage.segment_size=256MiB").build();
    cluster.nodes.iter_mut().for_each(|node| node.binary = binary.map(Path::to_owned));
    cluster.start_all().await;
    cluster
}

async fn to_leader(cluster: &Cluster) -> Connection {
    let mut connection = Connection::to(&cluster.nodes[cluster.leader().await]).await;
    connection.metadata("t").await.unwrap();
    connection
}

/// The time that these nodes have run, in user space and in the kernel.
fn cpu_us(nodes: &mut [Node]) -> f64 {
    const US_PER_TICK: f64 = 10_000.0;
    let ticks_of = |node: &mut Node| -> f64 {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", node.process().id())).unwrap();
        stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum()
    };
    nodes.iter_mut().map(ticks_of).sum::<f64>() * US_PER_TICK
}

/// What a node's files hold, without the zeros that are allocated ahead. Stopping it writes the index out.
async fn disk_bytes(node: &mut Node) -> f64 {
    node.stop().await;
    let written =
        |path| std::fs::read(path).unwrap().iter().rposition(|&byte| byte != 0).unwrap_or(0);
    node.all_files().into_iter().map(written).sum::<usize>() as f64
}

/// Returns how many bytes of batches were sent.
async fn produce(node: &mut Connection, batches: &[Bytes]) -> f64 {
    let count = RECORDS / KAFKA_BATCH_RECORDS;
    let mut sent_bytes = 0;
    for (number, batch) in batches.iter().cycle().take(count + IN_FLIGHT).enumerate() {
        if number >= IN_FLIGHT {
            produced(&node.receive::<ProduceRequest>(8).await.unwrap()).unwrap();
        }
        if number < count {
            node.send(8, &produce_request("t", batch.clone())).await.unwrap();
            sent_bytes += batch.len();
        }
    }
    sent_bytes as f64
}

/// Reads all the records, by their batches' headers alone. Returns how many bytes of batches came.
async fn fetch_all(node: &mut Connection) -> f64 {
    let mut fetched_bytes = 0;
    let mut next = 0;
    while next < RECORDS as i64 {
        let mut batches =
            &node.fetch(&fetch_request("t", &[next])).await.remove(0).records.unwrap()[..];
        fetched_bytes += batches.len();
        while !batches.is_empty() {
            let int_at =
                |position: usize| i32::from_be_bytes(*batches[position..].first_chunk().unwrap());
            let (length, last_offset_delta) = (int_at(8), int_at(23));
            next = i64::from_be_bytes(*batches.first_chunk().unwrap())
                + i64::from(last_offset_delta)
                + 1;
            batches = &batches[12 + length as usize..];
        }
    }
    fetched_bytes as f64
}

/// Bytes on disk and bytes fetched for each byte sent, and the cluster's CPU for a record produced and fetched.
async fn kafka_with_zstd(binary: Option<&Path>, lines: &[Bytes], has_keys: bool) -> [f64; 4] {
    let mut values = lines.iter().cycle().cloned();
    let mut next_record = |_| Record {
        key: has_keys.then(|| format!("us{:010x}", rand::random::<u64>() >> 24).into()),
        ..record(values.next().unwrap())
    };
    let next_batch = |_| {
        packed(&batch(NO_PRODUCER, (0..KAFKA_BATCH_RECORDS).map(&mut next_record)), Codec::Zstd)
    };
    let batches = Vec::from_iter((0..100).map(next_batch).map(Bytes::from));
    let mut cluster = start(binary).await;
    let mut node = to_leader(&cluster).await;

    let at_start = cpu_us(&mut cluster.nodes);
    let sent_bytes = produce(&mut node, &batches).await;
    cluster.settle().await;
    let after_producing = cpu_us(&mut cluster.nodes);
    let mut fetched_bytes = 0.0;
    for _ in 0..FETCH_ROUNDS {
        fetched_bytes = fetch_all(&mut node).await;
    }
    let after_fetching = cpu_us(&mut cluster.nodes);
    [
        disk_bytes(&mut cluster.nodes[0]).await / sent_bytes,
        fetched_bytes / sent_bytes,
        (after_producing - at_start) / RECORDS as f64,
        (after_fetching - after_producing) / (FETCH_ROUNDS * RECORDS) as f64,
    ]
}

/// Bytes on disk for each byte of JSON, and the cluster's CPU for a record that is appended, and read.
async fn own_client(binary: Option<&Path>, lines: &[Bytes], flags: &str) -> [f64; 3] {
    let mut cluster = start(binary).await;
    cluster.run(&format!("topic create t{flags}"), "").await.ok();
    let log = grpc::connect(&cluster.nodes[cluster.leader().await]);
    let values = Vec::from_iter(lines.iter().cycle().take(RECORDS / 2).cloned());

    let at_start = cpu_us(&mut cluster.nodes);
    for together in values.chunks(IN_FLIGHT * OWN_BATCH_RECORDS) {
        let append = |values: &[Bytes]| grpc::append(&log, grpc::batch_of("t", values.to_vec()));
        futures_util::future::try_join_all(together.chunks(OWN_BATCH_RECORDS).map(append))
            .await
            .unwrap();
    }
    cluster.settle().await;
    let after_appending = cpu_us(&mut cluster.nodes);
    assert_eq!(cluster.nodes[0].records("t").await.len(), values.len());
    let after_reading = cpu_us(&mut cluster.nodes);
    [
        disk_bytes(&mut cluster.nodes[0]).await
            / values.iter().map(Bytes::len).sum::<usize>() as f64,
        (after_appending - at_start) / values.len() as f64,
        (after_reading - after_appending) / values.len() as f64,
    ]
}

/// The leader's CPU to take a record and pass it to a waiting consumer, which uses a session if it is given one.
async fn lone_record_us(binary: Option<&Path>, idle_topics: usize) -> f64 {
    let mut cluster = start(binary).await;
    let (mut producer, mut consumer) = (to_leader(&cluster).await, to_leader(&cluster).await);
    let mut idle = Vec::new();
    for topic in (0..idle_topics).map(|number| format!("idle{number}")) {
        cluster.run(&format!("topic create {topic} --partitions 1000"), "").await.ok();
        idle.extend(fetch_request(&topic, &[0; 1000]).topics);
    }
    let full_request = |offset| {
        let mut request = fetch_request("t", &[offset]);
        request.topics.extend(idle.iter().cloned());
        request
    };
    let session_id =
        consumer.call(11, &full_request(0).with_session_epoch(0)).await.unwrap().session_id;
    let mut offset = 0;
    let leader = cluster.leader().await;

    let at_start = cpu_us(&mut cluster.nodes[leader..=leader]);
    let began = Instant::now();
    while began.elapsed() < LONE_RECORDS_TIME {
        let request = match session_id {
            0 => full_request(offset),
            id => fetch_request("t", &[offset])
                .with_session_id(id)
                .with_session_epoch(offset as i32 + 1),
        };
        consumer.send(11, &request.with_min_bytes(1).with_max_wait_ms(10_000)).await.unwrap();
        producer.produce("t", batch(NO_PRODUCER, [record("lone")])).await.unwrap();
        let fetched = consumer.receive::<FetchRequest>(11).await.unwrap();
        assert_eq!(records(&fetched.responses[0].partitions[0]).len(), 1);
        offset += 1;
    }
    (cpu_us(&mut cluster.nodes[leader..=leader]) - at_start) / offset as f64
}

fn print_rows<const N: usize>(title: &str, names: [&str; N], own: [f64; N], baseline: [f64; N]) {
    for ((name, own), baseline) in names.into_iter().zip(own).zip(baseline) {
        println!("| {title}: {name} | {own:.3} | {baseline:.3} | {:.2} |", own / baseline);
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let Options { json, baseline } = Options::parse();
    let (own, baseline) = (None, Some(baseline.as_path()));
    let json = std::fs::read_to_string(json).unwrap();
    let lines = Vec::from_iter(json.lines().map(|line| Bytes::from(line.to_owned())));
    assert!(
        lines.len() >= KAFKA_BATCH_RECORDS,
        "a line that comes twice in a batch would flatter the codec"
    );

    println!("| What | This build | Baseline | Ratio |\n| --- | --- | --- | --- |");
    for (title, has_keys) in [("Kafka, zstd", false), ("The same with keys", true)] {
        let names = ["disk per byte sent", "fetched per byte sent", "us to produce", "us to fetch"];
        let figures = kafka_with_zstd(own, &lines, has_keys).await;
        print_rows(title, names, figures, kafka_with_zstd(baseline, &lines, has_keys).await);
    }
    let plain = own_client(baseline, &lines, "").await;
    for codec in ["producer", "lz4", "zstd"] {
        let figures = own_client(own, &lines, &format!(" --compression {codec}")).await;
        print_rows(
            &format!("gRPC, {codec}"),
            ["disk per byte", "us to append", "us to read"],
            figures,
            plain,
        );
    }
    let names = ["us with one partition", "us with 5,000 more"];
    let lone = async |binary| [lone_record_us(binary, 0).await, lone_record_us(binary, 5).await];
    print_rows("A lone record", names, lone(own).await, lone(baseline).await);
}
