//! Measures raftlog against itself: beside readers, retention, delay, TLS and a busy host.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use cluster_tests::grpc::{self, Log};
use cluster_tests::load::{BULK, LONE, Load, MANY, percentile_ms};
use cluster_tests::{Builder, Cluster, Network, WRITE_PATHS};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use raftlog_client::{Client, Start};
use rustix::fs::{major, minor};
use tokio::time::sleep;

const LENGTH: Duration = Duration::from_secs(4);
const STEADY_LENGTH: Duration = Duration::from_secs(12);
const STEADY_ROUNDS: usize = 3;

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Readers,
    Steady,
    Paths,
    Network,
    Idle,
    /// It takes ten minutes, and runs only when it is named
    Saturated,
}

#[derive(Parser)]
struct Options {
    #[arg(value_delimiter = ',', default_value = "readers,steady,paths,network,idle")]
    parts: Vec<Part>,
}

fn three() -> Builder {
    rustix::fs::sync();
    Cluster::of(3).set("storage.segment_size=256MiB")
}

async fn to_leader(cluster: &Cluster) -> Log {
    grpc::connect(&cluster.nodes[cluster.leader().await])
}

async fn rate(cluster: &Cluster, load: Load) -> f64 {
    let log = to_leader(cluster).await;
    load.rate(
        &load
            .run(LENGTH, async |values| grpc::append(&log, grpc::batch_of("t", values)).await)
            .await,
        LENGTH,
    )
}

/// All that has been written to the device of the temporary folder, the file system's records too.
fn device_bytes() -> f64 {
    rustix::fs::sync();
    let device = std::env::temp_dir().metadata().unwrap().dev();
    let path = format!("/sys/dev/block/{}:{}/stat", major(device), minor(device));
    let counters = std::fs::read_to_string(path).expect("TMPDIR is on a block device");
    512.0 * counters.split_whitespace().nth(6).unwrap().parse::<f64>().unwrap()
}

async fn readers() {
    let cluster = three().start().await;
    let (appended, client) =
        (rate(&cluster, BULK).await, cluster.nodes[cluster.leader().await].client());
    let (end, mut replayed) = (client.describe_topic("t").await.unwrap().end_offset, 0.0);
    for _cold_and_then_warm in 0..2 {
        let (mut consumer, began) = (client.consumer("t", Start::Oldest), Instant::now());
        while consumer.position() != Some(end) {
            consumer.next_page().await.unwrap();
        }
        replayed = end as f64 / began.elapsed().as_secs_f64();
    }
    println!("replay: {replayed:.0} records/s, {:.2} times bulk", replayed / appended);

    let (log, mut consumer, mut lags) =
        (to_leader(&cluster).await, client.consumer("live", Start::Oldest), Vec::new());
    for _ in 0..2000 {
        let append = async {
            grpc::append(&log, grpc::batch_of("live", LONE.values())).await.map(|_| Instant::now())
        };
        let (answered, read) =
            tokio::join!(append, async { consumer.next().await.map(|_| Instant::now()) });
        lags.push(read.unwrap().saturating_duration_since(answered.unwrap()));
    }
    println!(
        "a following reader: {:.2} ms after the answer, at the median",
        percentile_ms(&mut lags, 0.5)
    );
}

/// The p99 and p99.9 at a fixed rate, timed from when each request was due.
async fn at_fixed_rate(cluster: &Cluster, per_second: f64) -> [f64; 2] {
    let (log, start) = (&to_leader(cluster).await, tokio::time::Instant::now());
    let (mut in_flight, mut times, mut due) = (FuturesUnordered::new(), Vec::new(), start);
    while due < start + STEADY_LENGTH || !in_flight.is_empty() {
        tokio::select! {
            Some(time) = in_flight.next() => times.push(time),
            () = tokio::time::sleep_until(due), if due < start + STEADY_LENGTH => {
                in_flight.push(async move {
                    grpc::append(log, grpc::batch_of("live", LONE.values())).await.unwrap();
                    due.elapsed()
                });
                due += Duration::from_secs_f64(1.0 / per_second);
            }
        }
    }
    [0.99, 0.999].map(|share| percentile_ms(&mut times, share))
}

/// A device goes on working for a while after gigabytes have been written or deleted.
async fn rest() {
    rustix::fs::sync();
    sleep(Duration::from_secs(15)).await;
}

async fn steady() {
    let half = rate(&three().start().await, MANY).await / 2.0;
    let (mut quiet, mut rolling, mut beside) = (Vec::new(), Vec::new(), Vec::new());
    rest().await;
    for _ in 0..STEADY_ROUNDS {
        quiet.push(at_fixed_rate(&three().start().await, half).await);
        let small = three().set("storage.segment_size=16MiB").set("retention.max_size=16MiB");
        rolling.push(at_fixed_rate(&small.start().await, half).await);
    }
    // These come last, since the gigabytes that they leave behind would slow a quiet run.
    for _ in 0..STEADY_ROUNDS {
        beside.push(beside_cold_readers(half).await);
    }
    println!("by round: quiet {quiet:.1?}, rolling {rolling:.1?}, beside readers {beside:.1?}");
    let [[p99, p999], [_, rolling], [beside, read_mb_per_s]] =
        [quiet, rolling, beside].map(|rounds| {
            [0, 1].map(|at| cluster_tests::load::median(rounds.iter().map(|round| round[at])))
        });
    println!(
        "at {half:.0}/s, p99.9: {p999:.1} ms quiet, {:.2} times that with rolls and retention",
        rolling / p999
    );
    println!(
        "at {half:.0}/s, p99: {p99:.1} ms quiet, {:.2} times that beside eight cold readers, \
         who got {read_mb_per_s:.0} MB/s",
        beside / p99
    );
}

/// The p99 at a fixed rate, and how many megabytes a second the readers got together.
async fn beside_cold_readers(per_second: f64) -> [f64; 2] {
    // Pages that were only written have been given back, so the readers go to the disk.
    let cluster = three().set("storage.keep_cached=16MiB").start().await;
    let mut fill = cluster.command("bench --topic t --writers 32 --batch 100 --records 2000000");
    assert!(fill.output().unwrap().status.success());
    rest().await;
    let clients: Vec<_> = cluster.nodes.iter().map(|node| node.address.clone()).collect();
    // On a thread of their own, so that the producer does not wait while they decode.
    let readers = std::thread::spawn(move || read_eight_parts(&clients));
    let p99 = at_fixed_rate(&cluster, per_second).await[0];
    [p99, readers.join().unwrap() as f64 * 1024e-6 / STEADY_LENGTH.as_secs_f64()]
}

/// Returns how many records were read within the steady run.
#[tokio::main(flavor = "current_thread")]
async fn read_eight_parts(addresses: &[String]) -> u64 {
    const PART: u64 = 250_000;
    // They begin just after the appends.
    let end = tokio::time::Instant::now() + STEADY_LENGTH;
    sleep(Duration::from_millis(100)).await;
    let read = async |part: u64| {
        let client = Client::new([&addresses[part as usize % 3]]).unwrap();
        let (mut consumer, mut records) = (client.consumer("t", Start::Offset(part * PART)), 0);
        while records < PART
            && let Ok(page) = tokio::time::timeout_at(end, consumer.next_page()).await
        {
            records += page.unwrap().len() as u64;
        }
        records
    };
    futures_util::future::join_all((0..8).map(read)).await.into_iter().sum()
}

async fn paths() {
    for path in WRITE_PATHS {
        for (name, load) in [("bulk", BULK), ("lone", LONE)] {
            let cluster = three().set(path).start().await;
            let before = device_bytes();
            let rate = rate(&cluster, load).await;
            let payload = cluster.client().describe_topic("t").await.unwrap().end_offset as f64
                * load.size as f64;
            let device = (device_bytes() - before) / 3.0;
            println!(
                "{path}, {name}: {rate:.0} records/s, {:.2} device bytes per payload byte",
                device / payload
            );
        }
    }
}

/// Through `raftlog bench`, which can do TLS.
async fn bench(cluster: &mut Cluster) -> f64 {
    cluster.start_all().await;
    let report = cluster.run("bench --writers 32 --batch 100 --json", "").await.json();
    cluster.nodes.iter_mut().for_each(|node| node.kill());
    report["records_per_s"].as_f64().unwrap()
}

async fn network() {
    let (plain, mut secured) = (bench(&mut three().build()).await, three().build());
    secured.secure().await;
    println!("with TLS and tokens: {:.2} of bulk", bench(&mut secured).await / plain);

    let mut rates = Vec::new();
    for delay_ms in [0, 5] {
        let mut cluster = three().build();
        let network = Network::between(&mut cluster).await;
        network.delay(|_, _| true, Duration::from_millis(delay_ms));
        rates.push(bench(&mut cluster).await);
    }
    println!(
        "with 5 ms each way between peers: {:.2} of bulk through the same relays, {:.2} of bulk without",
        rates[1] / rates[0],
        rates[1] / plain
    );
}

async fn idle() {
    let mut cluster = three().start().await;
    let leader = cluster.leader().await;
    let pid = cluster.nodes[leader].process().id();
    let used = || -> f64 {
        let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        let ran_ns = |text: String| text.split(' ').next().unwrap().parse::<f64>().unwrap();
        threads
            .filter_map(|it| std::fs::read_to_string(it.unwrap().path().join("schedstat")).ok())
            .map(ran_ns)
            .sum()
    };
    // Threads that the start has left over end by themselves.
    sleep(Duration::from_secs(12)).await;
    let before = used();
    sleep(Duration::from_secs(10)).await;
    println!(
        "an idle leader: {:.2}% of a core, {} MiB of heap",
        (used() - before) / 1e8,
        cluster.heap_mib()
    );
}

async fn saturated() {
    static IS_OVER: AtomicBool = AtomicBool::new(false);
    let cluster = three().set("retention.max_size=1GiB").start().await;
    let term = cluster.client().status().await.unwrap().term;
    for _ in 0..std::thread::available_parallelism().unwrap().get() {
        std::thread::spawn(|| {
            while !IS_OVER.load(Ordering::Relaxed) {
                std::hint::spin_loop()
            }
        });
    }
    let log = to_leader(&cluster).await;
    let appends = MANY
        .run(Duration::from_secs(600), async |values| {
            grpc::append(&log, grpc::batch_of("t", values)).await
        })
        .await
        .len();
    IS_OVER.store(true, Ordering::Relaxed);
    println!(
        "ten minutes with every core busy: {appends} appends, {} elections",
        cluster.client().status().await.unwrap().term - term
    );
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    for part in Options::parse().parts {
        match part {
            Part::Readers => readers().await,
            Part::Steady => steady().await,
            Part::Paths => paths().await,
            Part::Network => network().await,
            Part::Idle => idle().await,
            Part::Saturated => saturated().await,
        }
    }
}
