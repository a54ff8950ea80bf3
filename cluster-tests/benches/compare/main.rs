//! The same workloads on raftlog, etcd, NATS JetStream and the bare disk, in turn, from one thread.

mod bars;
mod curve;
mod failover;
mod queues;
mod readers;
mod systems;

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use cluster_tests::load::{self, Load, SHORT_ELECTION_TIMEOUT, percentile_ms};
use raftlog_load::chart;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::process::Signal;
use systems::System;

/// raftlog's failovers are measured at least so often, since the longest counts.
const FAILOVER_ROUNDS: u8 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Workload {
    Lone,
    Many,
    Bulk,
    Small,
    Replay,
    FanOut,
    Crash,
    Hang,
    /// The same, with raftlog's election timeout set for one data centre
    TunedHang,
    /// Latency against the offered rate, always of the crate and NATS
    Curve,
    /// Work queues, always of the crate and NATS
    Queues,
}

/// Prints the median of each figure. In brackets is the first system's figure divided by it.
#[derive(Parser)]
struct Options {
    #[arg(long, value_delimiter = ',', default_value = "crate,unary,etcd,nats,disk")]
    systems: Vec<System>,
    /// All, unless some are named
    #[arg(long, value_delimiter = ',')]
    workloads: Vec<Workload>,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    #[arg(long, default_value_t = 3)]
    seconds: u64,
    /// Also draw rates.svg and latency.svg in this folder
    #[arg(long, value_name = "FOLDER")]
    charts: Option<PathBuf>,
}

fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().unwrap().get_name().to_owned()
}

type Figures = Vec<(&'static str, f64)>;

fn figures(rate: f64, mut times: Vec<Duration>) -> Figures {
    vec![
        ("records/s", rate),
        ("p50 ms", percentile_ms(&mut times, 0.5)),
        ("p99 ms", percentile_ms(&mut times, 0.99)),
    ]
}

/// Three threads, one for each replica, write and sync all that `load` has in flight. The figures are
/// those of the middle thread, as a majority would have them.
fn disk_alone(load: Load, length: Duration) -> Figures {
    let block = Load { batch: load.writers * load.batch, ..load }.values().concat();
    let write = || {
        let mut file = tempfile::tempfile().unwrap();
        let mut times = Vec::new();
        let from_the_start = 0;
        fallocate(&file, FallocateFlags::empty(), from_the_start, 1 << 30).unwrap();
        let start = Instant::now();
        while start.elapsed() < length {
            let began = Instant::now();
            file.write_all(&block).and_then(|()| file.sync_data()).unwrap();
            times.push(began.elapsed());
        }
        times
    };
    let mut runs = std::thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(write)).map(|thread| thread.join().unwrap())
    });
    runs.sort_by_key(Vec::len);
    let middle = &runs[1];
    figures(load.rate(middle, length) * load.writers as f64, middle.clone())
}

async fn appends(system: System, load: Load, length: Duration) -> Figures {
    if system == System::Disk {
        return disk_alone(load, length);
    }
    let running = system.start(&[]).await;
    let times = load.run(length, async |values| running.writer().append(values).await).await;
    figures(load.rate(&times, length), times)
}

/// Empty if the workload is not for this system.
async fn measure(system: System, workload: Workload, length: Duration) -> Figures {
    rustix::fs::sync();
    let reads = matches!(system, System::Crate | System::BaselineCrate | System::Nats);
    // librdkafka retries by itself, and would double what the failover's own loop sends again.
    let fails_over = !matches!(system, System::Disk | System::Kafka | System::Plain);
    let pause = async |settings, signal| {
        vec![("pause ms", failover::pause_ms(system.start(settings).await, signal).await)]
    };
    match workload {
        Workload::Lone => appends(system, load::LONE, length).await,
        Workload::Many => appends(system, load::MANY, length).await,
        Workload::Bulk => appends(system, load::BULK, length).await,
        Workload::Small => appends(system, load::SMALL, length).await,
        Workload::Replay if reads => {
            vec![("records/s", readers::replay(system.start(&[]).await).await)]
        }
        Workload::FanOut if reads => {
            vec![("records/s", readers::fan_out(system.start(&[]).await).await)]
        }
        Workload::Crash if fails_over => pause(&[], Signal::KILL).await,
        Workload::Hang if fails_over => pause(&[], Signal::STOP).await,
        Workload::TunedHang if fails_over && system != System::Nats => {
            pause(&[SHORT_ELECTION_TIMEOUT], Signal::STOP).await
        }
        _ => Vec::new(),
    }
}

/// The medians of each system that the workload is for. The systems take turns.
async fn compare(options: &Options, workload: Workload) -> Vec<(System, Figures)> {
    let is_failover = matches!(workload, Workload::Crash | Workload::Hang | Workload::TunedHang);
    let rounds_of = |system| match system {
        System::Unary | System::Crate if is_failover => options.rounds.max(FAILOVER_ROUNDS),
        _ => options.rounds,
    };
    let mut runs = Vec::from_iter(options.systems.iter().map(|&system| (system, Vec::new())));
    for round in 0..rounds_of(System::Unary) {
        for (system, runs) in runs.iter_mut().filter(|(system, _)| round < rounds_of(*system)) {
            runs.push(measure(*system, workload, Duration::from_secs(options.seconds)).await);
        }
    }
    runs.retain(|(_, runs)| !runs[0].is_empty());
    let summary = |(system, runs): (System, Vec<Figures>)| {
        let column = |index: usize| runs.iter().map(move |run| run[index].1);
        let medians =
            (0..runs[0].len()).map(|index| (runs[0][index].0, load::median(column(index))));
        let longest = is_failover.then(|| ("longest", column(0).fold(0.0, f64::max)));
        (system, medians.chain(longest).collect())
    };
    runs.into_iter().map(summary).collect()
}

fn print(workload: Workload, rows: &[(System, Figures)]) {
    for (system, figures) in rows {
        let cells = figures.iter().zip(&rows[0].1).map(|((name, value), (_, first))| {
            format!("  {name} {value:10.2} ({:5.3}x)", first / value)
        });
        println!("{:11}{:15}{}", name(&workload), name(system), cells.collect::<String>());
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let options = Options::parse();
    let save = |name, svg: String| {
        options.charts.iter().for_each(|folder| std::fs::write(folder.join(name), &svg).unwrap());
    };
    let is_wanted =
        |workload: &&Workload| options.workloads.is_empty() || options.workloads.contains(workload);
    let mut rates = Vec::new();
    for &workload in Workload::value_variants().iter().filter(is_wanted) {
        if workload == Workload::Queues {
            queues::run(options.rounds).await;
        } else if workload == Workload::Curve {
            let curves = curve::run(options.rounds, Duration::from_secs(options.seconds)).await;
            save("latency.svg", chart::draw(&curves).unwrap());
        } else {
            let rows = compare(&options, workload).await;
            print(workload, &rows);
            if matches!(workload, Workload::Many | Workload::Bulk | Workload::Small) {
                let bars = rows.iter().map(|(system, figures)| (*system, figures[0].1));
                rates.push((name(&workload), bars.collect()));
                save("rates.svg", bars::draw(&rates));
            }
        }
    }
}
