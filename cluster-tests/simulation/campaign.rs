//! Many seeds, each in a process of its own, on all cores.

use std::ops::Range;
use std::process::Command;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::faults::Fault;
use crate::report::Report;

/// So many faults of all kinds are expected to reach every rare path.
const FAULTS_FOR_ALL_PATHS: u64 = 30_000;

pub struct Campaign {
    pub seeds: Range<u64>,
    pub time: Duration,
    pub only: Vec<Fault>,
    pub keeps_going: bool,
}

impl Campaign {
    pub fn run(&self) -> Report {
        let began = Instant::now();
        let seeds = Mutex::new(self.seeds.clone());
        let total = Mutex::new(Report::default());
        let next_seed = || {
            let goes_on = self.keeps_going || total.lock().violations.is_empty();
            seeds.lock().next().filter(|_| goes_on && began.elapsed() < self.time)
        };
        std::thread::scope(|scope| {
            for _ in 0..std::thread::available_parallelism().unwrap().get() {
                scope.spawn(|| {
                    while let Some(seed) = next_seed() {
                        let report = self.run_seed(seed, began);
                        total.lock().add(report);
                    }
                });
            }
        });

        let mut total = total.into_inner();
        total.violations.extend((total.runs == 0).then(|| "no seed was run".to_owned()));
        if self.only.is_empty() && total.faults >= FAULTS_FOR_ALL_PATHS {
            let unreached =
                total.rare_paths.iter().chain(&total.work).filter(|(_, count)| **count == 0);
            total.violations.extend(unreached.map(|(path, _)| format!("never reached: {path}")));
        }
        total
    }

    fn run_seed(&self, seed: u64, began: Instant) -> Report {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--json", "--seed", &seed.to_string()]);
        for fault in &self.only {
            command.args(["--only", &fault.name()]);
        }
        let output = command.output().unwrap();
        let report = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| Report {
            runs: 1,
            violations: vec![format!("seed {seed}: its process ended with {}", output.status)],
            ..Report::default()
        });
        if !self.keeps_going {
            eprint!("{}", String::from_utf8_lossy(&output.stderr));
        }
        for violation in &report.violations {
            eprintln!("After {:.1?}: {violation}", began.elapsed());
        }
        report
    }
}
