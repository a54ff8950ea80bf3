//! What one run or many came to.

use std::collections::BTreeMap;
use std::fmt;

use cluster_tests::chaos::add_counts;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    pub runs: u64,
    /// Of all that the clients saw, all that the nodes logged, and every segment on the network.
    /// It is empty for `--runs` and `--soak`.
    pub history_digest: String,
    pub faults: u64,
    pub faults_by_kind: BTreeMap<String, u64>,
    pub work: BTreeMap<String, u64>,
    pub rare_paths: BTreeMap<String, u64>,
    pub simulated_ms: u64,
    /// The longest that a healthy majority took to serve.
    pub longest_outage_ms: u64,
    pub longest_outage_seed: u64,
    pub violations: Vec<String>,
}

impl Report {
    pub fn add(&mut self, other: Self) {
        self.runs += other.runs;
        self.faults += other.faults;
        add_counts(&mut self.faults_by_kind, other.faults_by_kind);
        add_counts(&mut self.work, other.work);
        add_counts(&mut self.rare_paths, other.rare_paths);
        self.simulated_ms += other.simulated_ms;
        if other.longest_outage_ms > self.longest_outage_ms {
            self.longest_outage_ms = other.longest_outage_ms;
            self.longest_outage_seed = other.longest_outage_seed;
        }
        self.violations.extend(other.violations);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tables = [
            ("Faults", &self.faults_by_kind),
            ("Work", &self.work),
            ("Rare paths", &self.rare_paths),
        ];
        for (title, counts) in tables {
            writeln!(f, "{title}")?;
            counts.iter().try_for_each(|(kind, count)| writeln!(f, "{count:>10} {kind}"))?;
        }
        let Self { runs, faults, longest_outage_ms, history_digest, violations, .. } = self;
        writeln!(f, "{runs} runs, {faults} faults, {} s simulated", self.simulated_ms / 1000)?;
        writeln!(
            f,
            "A healthy majority served within {longest_outage_ms} ms (seed {})",
            self.longest_outage_seed
        )?;
        if !history_digest.is_empty() {
            writeln!(f, "History digest {history_digest}")?;
        }
        violations.iter().try_for_each(|violation| writeln!(f, "VIOLATED: {violation}"))?;
        write!(f, "{} violations", violations.len())
    }
}
