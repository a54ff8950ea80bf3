//! Runs a whole cluster and its clients on one thread, in virtual time, through seeded faults.
//!
//! Some bugs need one rare order of messages, syncs and crashes. With real processes, that order
//! seldom comes, and a replay does not bring it back. Here the seed decides the order, so a failure
//! replays exactly: `simulate --seed 7 --timeline` shows the same run each time.
//!
//! The nodes, openraft, the commit log and the client crate are the real ones. Only clocks, random
//! numbers, the network, disks and the scheduling of threads are simulated, in [`world`]. Time
//! stands still while any process has work, and then jumps to the next thing that is due, so
//! waiting out a timeout costs almost nothing.
//!
//! The rule is that nothing but the seed may influence a run. A real clock or a free-running thread
//! would break the replay. So each seed of a [`Campaign`] gets a process of its own. A seed also
//! holds only for the same code: one more draw of a random number shifts all the draws after it.
//!
//! A seed first draws a [`plan`]: the cluster, its settings and its mix of faults. The [`run`] then
//! repeats three phases. Faults strike any node; then only a minority suffers, and the majority must
//! serve; then all faults end, and the replicas must become equal. At the end, the chaos runner's
//! validators check what the clients saw. A run that reaches none of the [`rare_paths`] fails too,
//! because it has shown nothing.

mod archive;
mod campaign;
mod cluster;
mod faults;
mod full_disks;
mod nemesis;
mod plan;
mod rare_paths;
mod report;
mod run;
mod world;

use std::process::ExitCode;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use campaign::Campaign;
use clap::Parser;
use faults::Fault;
use report::Report;
use world::timeline;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// If virtual time stands still for this much real time, some task or thread never waits.
const STANDSTILL: Duration = Duration::from_secs(30);
const STACK_BYTES: usize = 64 << 20;

/// Simulates raftlog clusters through seeded faults, and checks what their clients saw.
#[derive(Parser)]
struct Options {
    /// The first seed [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// Run this many seeds in a row, on all cores
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    runs: Option<u64>,
    /// Run seeds in a row for this long, on all cores
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    soak: Option<Duration>,
    /// Go on after a seed has failed, and print no timelines
    #[arg(long)]
    keep_going: bool,
    /// Draw no other faults than these, joined by commas. A run that they lead to no rare path fails
    #[arg(long, value_name = "FAULT", value_delimiter = ',')]
    only: Vec<Fault>,
    /// Print the timeline to standard error even if the seed passes
    #[arg(long, conflicts_with_all = ["runs", "soak"])]
    timeline: bool,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    let Options { seed, runs, soak, keep_going, only, timeline, json } = Options::parse();
    let seed = seed.unwrap_or_else(|| rand::random::<u32>().into());
    let report = if runs.is_some() || soak.is_some() {
        eprintln!("Seeds from {seed} on");
        let seeds = seed..seed.saturating_add(runs.unwrap_or(u64::MAX));
        Campaign { seeds, time: soak.unwrap_or(Duration::MAX), only, keeps_going: keep_going }.run()
    } else {
        let report = watch_over_run(seed, only);
        if timeline || !report.violations.is_empty() {
            eprint!("{}", timeline::text());
        }
        report
    };
    if json {
        println!("{}", serde_json::to_string(&report).unwrap());
    } else {
        println!("{report}");
    }
    ExitCode::from(u8::from(!report.violations.is_empty()))
}

/// The simulation gets a fresh thread. This one only reports it if that panics or hangs.
fn watch_over_run(seed: u64, only: Vec<Fault>) -> Report {
    let (sender, outcome) = mpsc::channel();
    let on_panic = sender.clone();
    // tokio would catch a task's panic, and let the run go on.
    std::panic::set_hook(Box::new(move |panic| {
        let backtrace = std::backtrace::Backtrace::capture();
        on_panic.send(Err(format!("{panic}\n{backtrace}"))).unwrap();
        loop {
            std::thread::park();
        }
    }));
    let simulation = std::thread::Builder::new().stack_size(STACK_BYTES);
    simulation.spawn(move || sender.send(Ok(run::run(seed, &only))).unwrap()).unwrap();

    let problem = loop {
        let before = world::clock::now();
        match outcome.recv_timeout(STANDSTILL) {
            Ok(Ok(report)) => return report,
            Ok(Err(panic)) => break panic,
            Err(RecvTimeoutError::Timeout) if world::clock::now() > before => {}
            Err(_) => break format!("time stands still at {before:?}"),
        }
    };
    Report { runs: 1, violations: vec![format!("seed {seed}: {problem}")], ..Report::default() }
}
