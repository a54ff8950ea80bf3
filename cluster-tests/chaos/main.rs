//! Replays one seed of the chaos runner, or soaks for a given time.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use cluster_tests::chaos::{self, Fault, Report};

/// Runs real raftlog nodes through seeded faults, and checks what their clients saw.
#[derive(Parser)]
struct Options {
    /// The first seed [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// Go on with the following seeds for this long
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    soak: Option<Duration>,
    /// Episodes of faults in each run
    #[arg(long, default_value_t = 30)]
    episodes: u32,
    /// Also cut power, fail and slow syncs, fill and freeze disks, and wear sectors out. It needs root
    #[arg(long)]
    root: bool,
    /// Begin each episode with one of these faults
    #[arg(long, value_name = "FAULT", value_delimiter = ',')]
    only: Vec<Fault>,
}

#[tokio::main(flavor = "multi_thread", worker_threads = 1)]
async fn main() -> ExitCode {
    let Options { seed, soak, episodes, root, only } = Options::parse();
    let began = Instant::now();
    let mut total = Report::default();
    for seed in seed.unwrap_or_else(|| rand::random::<u32>().into()).. {
        total.add(chaos::run(seed, episodes, root, &only).await);
        if !total.violations.is_empty() || began.elapsed() >= soak.unwrap_or_default() {
            break;
        }
    }
    println!("\nIn {} s: {total}", began.elapsed().as_secs());
    ExitCode::from(u8::from(!total.is_clean()))
}
