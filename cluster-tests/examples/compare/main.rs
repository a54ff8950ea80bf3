//! The same workloads on raftlog, etcd, NATS JetStream and the bare disk, in turn, from one thread.

mod chart;
mod queues;
mod systems;

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use cluster_tests::load::{self, Load, percentile_ms};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::process::Signal;
use systems::{Running, System};
use tokio::time::{sleep, timeout};

/// A writer gives up on a node after this long, and goes to the next after a pause.
const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_OUTAGE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Workload {
    Lone,
    Many,
    Bulk,
    Small,
    Crash,
    Hang,
}

/// Prints the median of each figure, and raftlog's ratio to it.
#[derive(Parser)]
struct Options {
    #[arg(long, value_delimiter = ',', default_value = "raftlog,crate,kafka,etcd,nats,disk")]
    systems: Vec<System>,
    #[arg(long, value_delimiter = ',', default_value = "lone,many,bulk,small,crash,hang")]
    workloads: Vec<Workload>,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    #[arg(long, default_value_t = 4)]
    seconds: u64,
    /// Also draw the rates, as an SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Compare work queues with NATS, in place of appends
    #[arg(long, conflicts_with_all = ["systems", "workloads", "seconds", "chart"])]
    queues: bool,
}

type Figures = Vec<(&'static str, f64)>;

fn figures(rate: f64, mut times: Vec<Duration>) -> Figures {
    vec![
        ("records/s", rate),
        ("p50 ms", percentile_ms(&mut times, 0.5)),
        ("p99 ms", percentile_ms(&mut times, 0.99)),
    ]
}

fn disk_alone(load: Load, length: Duration) -> Figures {
    let block = Load { batch: load.writers * load.batch, ..load }.values().concat();
    let write = || {
        let (mut file, mut times) = (tempfile::tempfile().unwrap(), Vec::new());
        fallocate(&file, FallocateFlags::empty(), 0, 1 << 30).unwrap();
        let start = Instant::now();
        while start.elapsed() < length {
            let began = Instant::now();
            file.write_all(&block).and_then(|()| file.sync_data()).unwrap();
            times.push(began.elapsed());
        }
        times
    };
    let mut runs = std::thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(write)).map(|it| it.join().unwrap())
    });
    runs.sort_by_key(Vec::len);
    figures(load.rate(&runs[1], length) * load.writers as f64, runs[1].clone())
}

/// The longest wait for an acknowledgement, when the leader gets `signal` after a second.
async fn pause(running: Running, signal: Signal) -> Figures {
    let Running { processes, writers, leader, .. } = &mut { running };
    // Making the first values takes longer than a failover.
    let values = load::LONE.values();
    let write = async {
        let (mut node, mut longest, began) = (*leader, Duration::ZERO, Instant::now());
        let (mut answered, mut failed) = (began, None::<Instant>);
        while began.elapsed() < LONGEST_OUTAGE
            && failed.is_none_or(|at| answered < at + Duration::from_secs(1))
        {
            if let Ok(Ok(())) = timeout(ATTEMPT_TIMEOUT, writers[node].append(values.clone())).await
            {
                (longest, answered) = (longest.max(answered.elapsed()), Instant::now());
            } else {
                (failed, node) = (Some(Instant::now()), (node + 1) % 3);
                sleep(RETRY_PAUSE).await;
            }
        }
        longest.max(answered.elapsed())
    };
    let strike = async {
        sleep(Duration::from_secs(1)).await;
        processes[*leader].signal(signal);
    };
    vec![("pause ms", tokio::join!(write, strike).0.as_secs_f64() * 1e3)]
}

async fn measure(system: System, workload: Workload, length: Duration) -> Figures {
    rustix::fs::sync();
    let load = match workload {
        Workload::Lone => load::LONE,
        Workload::Many => load::MANY,
        Workload::Bulk => load::BULK,
        Workload::Small => load::SMALL,
        // A client that retries by itself would double what the loop of `pause` sends again.
        _ if system == System::Disk || system.has_smart_client() => return Vec::new(),
        Workload::Crash => return pause(system.start().await, Signal::KILL).await,
        Workload::Hang => return pause(system.start().await, Signal::STOP).await,
    };
    if system == System::Disk {
        return disk_alone(load, length);
    }
    let running = system.start().await;
    let times =
        load.run(length, async |values| running.writers[running.leader].append(values).await).await;
    figures(load.rate(&times, length), times)
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let Options { systems, workloads, rounds, seconds, chart, queues } = Options::parse();
    if queues {
        return queues::run(rounds).await;
    }
    let mut rates = Vec::new();
    for workload in workloads {
        let mut runs = vec![Vec::new(); systems.len()];
        for _ in 0..rounds {
            for (system, runs) in systems.iter().zip(&mut runs) {
                runs.push(measure(*system, workload, Duration::from_secs(seconds)).await);
            }
        }
        let medians = |runs: &Vec<Figures>| -> Figures {
            let median =
                |at: usize| (runs[0][at].0, load::median(runs.iter().map(|run| run[at].1)));
            (0..runs[0].len()).map(median).collect()
        };
        let rows: Vec<(System, Figures)> =
            systems.iter().copied().zip(runs.iter().map(medians)).collect();
        let ours =
            rows.iter().find(|(system, _)| *system == System::Raftlog).map(|(_, figures)| figures);
        for (system, figures) in rows.iter().filter(|(_, figures)| !figures.is_empty()) {
            let cells = figures.iter().enumerate().map(|(at, (name, value))| {
                let ratio =
                    ours.map(|ours| format!(" ({:5.2}x)", ours[at].1 / value)).unwrap_or_default();
                format!("  {name} {value:10.2}{ratio}")
            });
            println!(
                "{}{}",
                format!("{:6}{:9}", format!("{workload:?}"), format!("{system:?}")).to_lowercase(),
                cells.collect::<String>()
            );
        }
        if matches!(workload, Workload::Many | Workload::Bulk | Workload::Small) {
            rates.push((
                format!("{workload:?}").to_lowercase(),
                rows.iter().map(|(system, it)| (*system, it[0].1)).collect(),
            ));
        }
    }
    chart.into_iter().for_each(|path| std::fs::write(path, chart::draw(&rates)).unwrap());
}
