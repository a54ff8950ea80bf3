//! Some names of other crates belong to one layer. The simulation depends on that: it can replace
//! the clock, the sockets and the threads only because all code gets them from an `Env`.

use crate::sources::{Source, sources_in};

struct Rule {
    names: &'static [&'static str],
    /// The folders that may use the names, as paths below `node`.
    only_in: &'static [&'static str],
}

const RULES: &[Rule] = &[
    Rule { names: &["openraft::"], only_in: &["crates/shard/src/raft/"] },
    Rule {
        names: &[
            "use std::time::Instant",
            "use std::time::{Duration, Instant",
            "std::time::Instant::now",
            "SystemTime",
            "rand::",
            "tokio::net",
            "TcpStream",
            "TcpListener",
            "tokio::spawn",
            "spawn_blocking",
            "std::thread",
            "DataDir::open",
        ],
        only_in: &["crates/runtime/src/env/", "crates/load/", "crates/cli/"],
    },
];

fn misplaced_names(source: &Source) -> Vec<String> {
    let is_in = |folder: &&str| source.path.starts_with(&format!("node/{folder}"));
    let rules = RULES.iter().filter(|rule| !rule.only_in.iter().any(is_in));
    let used = rules.flat_map(|rule| rule.names).filter(|name| source.code.contains(*name));
    used.map(|name| format!("{} may not use {name}", source.path)).collect()
}

#[test]
fn each_restricted_name_stays_in_its_layer() {
    let misplaced = Vec::from_iter(sources_in("node").iter().flat_map(misplaced_names));
    assert!(misplaced.is_empty(), "\n{}", misplaced.join("\n"));
}

#[test]
fn a_restricted_name_in_another_layer_is_caught() {
    let in_file = |path| misplaced_names(&Source::new(path, "tokio::spawn(task);")).len();
    assert_eq!(in_file("node/crates/shard/src/lib.rs"), 1);
    assert_eq!(in_file("node/crates/runtime/src/env/os.rs"), 0);
}
