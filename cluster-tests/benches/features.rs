//! Measures look-ups by key, the punctuality of delayed batches, and the heap that both take.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use cluster_tests::Cluster;
use cluster_tests::grpc::{self, append_stream, connect};
use cluster_tests::load::percentile_ms;
use raftlog_client::{Record, Start};
use raftlog_proto::v1::AppendRequest;

const KEYS: u64 = 10_000_000;
const PENDING: u64 = 1_000_000;
const DEFAULT_PAGE_SIZE: u32 = 0;

fn percentiles(mut times: Vec<Duration>) -> String {
    let [p50, p99, worst] = [0.5, 0.99, 1.0].map(|share| percentile_ms(&mut times, share));
    format!("p50 {p50:.2} ms, p99 {p99:.2} ms, worst {worst:.2} ms")
}

async fn start() -> Cluster {
    Cluster::of(3).set("storage.segment_size=256MiB").start().await
}

async fn find_by_key() {
    let mut cluster = start().await;
    let client = cluster.client();
    let key = |number: u64| format!("customer-{number}");
    let producer = client.producer("t").unwrap();
    for number in 0..KEYS {
        let record =
            Record { key: key(number).into(), ..grpc::record("a value of some thirty-two bytes") };
        producer.send(record).await.unwrap();
    }
    producer.flush().await.unwrap();
    let numbers: Vec<u64> = (0..2000).map(|_| rand::random_range(0..KEYS)).collect();
    // Each key is looked up twice, and only the second, warm look-up counts.
    let mut times = Vec::new();
    for &number in numbers.iter().chain(&numbers) {
        let began = Instant::now();
        assert_eq!(
            client.find("t", key(number), None, DEFAULT_PAGE_SIZE).await.unwrap()[0].offset,
            number
        );
        times.push(began.elapsed());
    }
    let warm = percentiles(times.split_off(numbers.len()));
    println!("a look-up among {KEYS} keys: {warm}; heap {} MiB", cluster.heap_mib());
}

async fn delays() {
    let mut cluster = start().await;
    let (requests, mut answers) =
        append_stream(&connect(&cluster.nodes[cluster.leader().await])).await;
    let tomorrow =
        SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64 + 86_400_000;
    tokio::spawn(async move {
        for number in 0..PENDING as i64 - 1 {
            let request = AppendRequest {
                deliver_at_ms: Some(tomorrow + number),
                ..grpc::batch("later", "x")
            };
            requests.send(request).await.unwrap();
        }
    });
    let mut peak = 0;
    for number in 1..PENDING {
        answers.message().await.unwrap().unwrap();
        if number % 500 == 0 {
            peak = peak.max(cluster.heap_mib());
        }
    }

    let client = cluster.client();
    let mut consumer = client.consumer("soon", Start::Oldest);
    let mut lateness = Vec::new();
    for _ in 0..200 {
        let time = SystemTime::now() + Duration::from_millis(30);
        client.append_at("soon", time, vec![grpc::record("x")]).await.unwrap();
        consumer.next().await.unwrap();
        lateness.push(time.elapsed().expect("it is not early"));
    }
    println!(
        "beside {PENDING} pending batches, one reaches a reader late by {}; heap at most {peak} MiB",
        percentiles(lateness)
    );
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    find_by_key().await;
    delays().await;
}
