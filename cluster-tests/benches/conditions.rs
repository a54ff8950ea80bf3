//! Measures raftlog against itself: beside readers, retention, delay, TLS and a busy host.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use cluster_tests::grpc::{self, Log};
use cluster_tests::load::{BULK, LONE, Load, MANY, SHORT_ELECTION_TIMEOUT, median, percentile_ms};
use cluster_tests::{Builder, Cluster, Network, WRITE_PATHS};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use raftlog_client::{Client, Start};
use rustix::fs::{Advice, fadvise, major, minor};
use tokio::time::sleep;

const LENGTH: Duration = Duration::from_secs(4);
const STEADY_LENGTH: Duration = Duration::from_secs(12);
const STEADY_ROUNDS: usize = 3;
/// Appends a second that leave the disk and the cores mostly free.
const LIGHT_RATE: f64 = 1000.0;
const COLD_READ_RATES: [&str; 2] = ["auto", "16MiB"];

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Readers,
    Steady,
    Cold,
    Paths,
    Network,
    Idle,
    /// It takes ten minutes, and runs only when it is named
    Saturated,
}

#[derive(Parser)]
struct Options {
    #[arg(value_delimiter = ',', default_value = "readers,steady,cold,paths,network,idle")]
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
    let append = async |values| grpc::append(&log, grpc::batch_of("t", values)).await;
    let times = load.run(LENGTH, append).await;
    load.rate(&times, LENGTH)
}

/// All that has been written to the device of the temporary folder, the file system's records too.
fn device_bytes() -> f64 {
    rustix::fs::sync();
    let device = std::env::temp_dir().metadata().unwrap().dev();
    let path = format!("/sys/dev/block/{}:{}/stat", major(device), minor(device));
    let counters = std::fs::read_to_string(path).expect("TMPDIR is on a block device");
    let sectors_written: f64 = counters.split_whitespace().nth(6).unwrap().parse().unwrap();
    512.0 * sectors_written
}

async fn readers() {
    let cluster = three().start().await;
    let appended = rate(&cluster, BULK).await;
    let client = cluster.nodes[cluster.leader().await].client();
    let end = client.describe_topic("t").await.unwrap().end_offset;
    let mut replayed = 0.0;
    for _cold_and_then_warm in 0..2 {
        let mut consumer = client.consumer("t", Start::Oldest);
        let began = Instant::now();
        while consumer.position() != Some(end) {
            consumer.next_page().await.unwrap();
        }
        replayed = end as f64 / began.elapsed().as_secs_f64();
    }
    println!("replay: {replayed:.0} records/s, {:.2} times bulk", replayed / appended);

    let log = to_leader(&cluster).await;
    let mut consumer = client.consumer("live", Start::Oldest);
    let mut lags = Vec::new();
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
    let log = &to_leader(cluster).await;
    let start = tokio::time::Instant::now();
    let mut in_flight = FuturesUnordered::new();
    let mut times = Vec::new();
    let mut due = start;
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

/// The median over the rounds of each of two figures.
fn medians(rounds: &[[f64; 2]]) -> [f64; 2] {
    [0, 1].map(|figure| median(rounds.iter().map(|round| round[figure])))
}

async fn half_of_many() -> f64 {
    let half = rate(&three().start().await, MANY).await / 2.0;
    rest().await;
    half
}

async fn steady() {
    let half = half_of_many().await;
    let mut quiet = Vec::new();
    let mut rolling = Vec::new();
    for _ in 0..STEADY_ROUNDS {
        quiet.push(at_fixed_rate(&three().start().await, half).await);
        let small = three().set("storage.segment_size=16MiB").set("retention.max_size=16MiB");
        rolling.push(at_fixed_rate(&small.start().await, half).await);
    }
    let [_, quiet] = medians(&quiet);
    let [_, rolling] = medians(&rolling);
    println!(
        "at {half:.0}/s, p99.9: {quiet:.1} ms quiet, {:.2} times that with rolls and retention",
        rolling / quiet
    );
}

/// The p99 beside eight readers of old records, under the default throttle and under a fixed rate.
async fn cold() {
    let half = half_of_many().await;
    // A scrub would bring the old records back into the page cache.
    let mut cluster = three().set("scrub.rate=1KiB").start().await;
    let mut fill = cluster.command("bench --topic t --writers 32 --batch 100 --records 2000000");
    assert!(fill.output().unwrap().status.success());
    rest().await;
    for per_second in [LIGHT_RATE, half] {
        let mut quiet = Vec::new();
        let mut beside = COLD_READ_RATES.map(|_| Vec::new());
        for _ in 0..STEADY_ROUNDS {
            restart_cold(&mut cluster, "").await;
            quiet.push(at_fixed_rate(&cluster, per_second).await);
            for (setting, rounds) in COLD_READ_RATES.iter().zip(&mut beside) {
                restart_cold(&mut cluster, &format!("storage.cold_read_rate = '{setting}'")).await;
                rounds.push(beside_cold_readers(&cluster, per_second).await);
            }
        }
        println!("at {per_second:.0}/s, p99: {:.1} ms quiet", medians(&quiet)[0]);
        for (setting, rounds) in COLD_READ_RATES.iter().zip(beside) {
            let [p99, read] = medians(&rounds);
            println!("  {setting}: {p99:.1} ms beside readers who got {read:.0} MB/s {rounds:.1?}");
        }
    }
}

/// The kernel drops no page that a process has mapped, so the nodes must stop before their segments
/// can leave the page cache.
async fn restart_cold(cluster: &mut Cluster, toml: &str) {
    for node in &mut cluster.nodes {
        node.stop().await;
        node.configure(toml).await;
        for segment in node.files("commitlog", "seg") {
            let from_the_start = 0;
            fadvise(File::open(segment).unwrap(), from_the_start, None, Advice::DontNeed).unwrap();
        }
    }
    cluster.start_all().await;
}

/// The p99 at a fixed rate, and how many megabytes a second the readers got together.
async fn beside_cold_readers(cluster: &Cluster, per_second: f64) -> [f64; 2] {
    let addresses = cluster.endpoints();
    // The readers have a thread of their own, so that the producer does not wait while they decode.
    let readers = std::thread::spawn(move || read_eight_parts(&addresses));
    let p99 = at_fixed_rate(cluster, per_second).await[0];
    [p99, readers.join().unwrap()]
}

/// Reads until the steady run ends, or the records do. Returns the megabytes a second.
#[tokio::main(flavor = "current_thread")]
async fn read_eight_parts(addresses: &[String]) -> f64 {
    const PART: u64 = 250_000;
    // The readers begin just after the appends.
    let began = tokio::time::Instant::now();
    let end = began + STEADY_LENGTH;
    sleep(Duration::from_millis(100)).await;
    let read = async |part: u64| {
        let client = Client::new([&addresses[part as usize % 3]]).unwrap();
        let mut consumer = client.consumer("t", Start::Offset(part * PART));
        let mut records = 0;
        while records < PART
            && let Ok(page) = tokio::time::timeout_at(end, consumer.next_page()).await
        {
            records += page.unwrap().len() as u64;
        }
        records
    };
    let records: u64 = futures_util::future::join_all((0..8).map(read)).await.into_iter().sum();
    records as f64 * 1024e-6 / began.elapsed().as_secs_f64()
}

async fn paths() {
    for path in WRITE_PATHS {
        for (name, load) in [("bulk", BULK), ("lone", LONE)] {
            let cluster = three().set(path).start().await;
            let before = device_bytes();
            let rate = rate(&cluster, load).await;
            let records = cluster.client().describe_topic("t").await.unwrap().end_offset;
            let payload = records as f64 * load.size as f64;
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
    let plain = bench(&mut three().build()).await;
    let mut secured = three().build();
    secured.secure().await;
    println!("with TLS and tokens: {:.2} of bulk", bench(&mut secured).await / plain);

    let mut rates = Vec::new();
    for delay_ms in [0, 5] {
        let mut cluster = three().build();
        let network = Network::between(&mut cluster).await;
        let every_link = |_, _| true;
        network.delay(every_link, Duration::from_millis(delay_ms));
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
    let cpu_ns = || -> f64 {
        let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        let ran_ns = |text: String| text.split(' ').next().unwrap().parse::<f64>().unwrap();
        threads
            .filter_map(|thread| {
                std::fs::read_to_string(thread.unwrap().path().join("schedstat")).ok()
            })
            .map(ran_ns)
            .sum()
    };
    // Threads that the start has left over end by themselves.
    sleep(Duration::from_secs(12)).await;
    let before = cpu_ns();
    sleep(Duration::from_secs(10)).await;
    println!(
        "an idle leader: {:.2}% of a core, {} MiB of heap",
        (cpu_ns() - before) / 1e8,
        cluster.heap_mib()
    );
    for (name, load) in [("many", MANY), ("bulk", BULK)] {
        rate(&cluster, load).await;
        sleep(Duration::from_secs(15)).await;
        println!("15 s after {name}: {} MiB of heap", cluster.heap_mib());
    }
}

async fn saturated() {
    static IS_OVER: AtomicBool = AtomicBool::new(false);
    let cluster = three().set("retention.max_size=1GiB").set(SHORT_ELECTION_TIMEOUT).start().await;
    let term = cluster.client().status().await.unwrap().term;
    for _ in 0..std::thread::available_parallelism().unwrap().get() {
        std::thread::spawn(|| {
            while !IS_OVER.load(Ordering::Relaxed) {
                std::hint::spin_loop()
            }
        });
    }
    let log = to_leader(&cluster).await;
    let append = async |values| grpc::append(&log, grpc::batch_of("t", values)).await;
    let appends = MANY.run(Duration::from_secs(600), append).await.len();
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
            Part::Cold => cold().await,
            Part::Paths => paths().await,
            Part::Network => network().await,
            Part::Idle => idle().await,
            Part::Saturated => saturated().await,
        }
    }
}
