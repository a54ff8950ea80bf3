//! The simulation finds no violation in some fixed seeds, replays, and is no part of what is
//! shipped.

use std::process::{Command, Stdio};

use cluster_tests::build_example;
use serde_json::Value;

/// The seeds together must have met each of these.
const MIXED_WORK: [&str; 8] = [
    "logged appends without headers",
    "logged entries that appends share",
    "logged plain batches",
    "logged packed API batches",
    "logged packed Kafka batches",
    "repacked Kafka batches",
    "archived batches",
    "incremental fetches",
];

#[test]
fn a_seed_alone_decides_the_history() {
    let simulation = build_example("simulate");
    let start = |seed| {
        let mut command = Command::new(&simulation);
        command.args(["--seed", seed, "--json"]).stdout(Stdio::piped()).spawn().unwrap()
    };
    let [first, first_again, second, third] = ["7", "7", "8", "9"].map(start).map(|run| {
        let output = run.wait_with_output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(output.status.success(), "{report}");
        assert!(report["faults"].as_u64().unwrap() > 0);
        report
    });
    assert_eq!(first, first_again);
    assert_ne!(first["history_digest"], second["history_digest"]);
    for kind in MIXED_WORK {
        let has_it = |report: &Value| report["work"][kind].as_u64().unwrap() > 0;
        assert!([&first, &second, &third].into_iter().any(has_it), "there were no {kind}");
    }
}

#[test]
fn the_shipped_binary_is_built_without_the_seams() {
    let has_seams = |package| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["tree", "--offline", "--format={p} {f}", "--package", package]);
        let edges = if package == "raftlog-node" { "normal" } else { "normal,dev" };
        let output = cargo.args(["--edges", edges]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().contains("unstable-simulation")
    };
    assert!(has_seams("cluster-tests"));
    assert!(!has_seams("raftlog-node"));
}
