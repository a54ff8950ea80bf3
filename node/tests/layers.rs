//! Imports run one way, and only `env` reaches the world outside the node.
//!
//! Each directory of `src` has a level, and may name only directories of a lower level. So there can
//! be no cycle between directories. Unit tests keep to the levels too, but may use any other crate.

use std::fs;
use std::path::Path;

const LEVELS: &[&[&str]] = &[
    &["env", "types"],
    &["config", "metrics", "state"],
    &["auth", "store"],
    &["transport"],
    &["repair"],
    &["raft"],
    &["shard"],
    &["cluster"],
    &["broker"],
    &["frontend/calls"],
    &["frontend/grpc", "frontend/http", "frontend/kafka", "frontend/peer", "frontend/rocketmq"],
    &["server"],
    &["cli", "simulation"],
];

/// Names from other crates, and the only directories that may use them.
const RESTRICTED: &[(&[&str], &[&str])] = &[
    (&["openraft::"], &["raft"]),
    (
        &["tonic::", "http::"],
        &["types", "config", "transport", "raft", "frontend", "server", "cli"],
    ),
    (
        &[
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
        &["env", "cli"],
    ),
];

/// The directory that `path` begins with, and its level. Slashes or double colons may part it.
fn layer_of(path: &str) -> Option<(&'static str, usize)> {
    let path = path.replace("::", "/");
    let begins_it = |name: &str| {
        path.strip_prefix(name).is_some_and(|rest| !rest.starts_with(char::is_alphanumeric))
    };
    let layers = LEVELS.iter().enumerate();
    let mut layers = layers.flat_map(|(level, names)| names.iter().map(move |&name| (name, level)));
    layers.find(|(name, _)| begins_it(name))
}

/// What is wrong with one file. `path` is below `src`.
fn violations(path: &str, source: &str) -> Vec<String> {
    let Some((own, own_level)) = layer_of(path) else {
        return vec![format!("{path} is in no layer")];
    };
    // How many times `super::` stays within the layer.
    let depth = path[own.len()..].matches('/').count() - usize::from(path.ends_with("/mod.rs"));
    let mut is_test = path.ends_with("/tests.rs");
    let mut is_in_test_module = false;
    let mut found = Vec::new();
    for (number, line) in (1..).zip(source.lines()) {
        is_in_test_module |= line == "mod tests {";
        is_test |= is_in_test_module;
        let code = line.split("//").next().unwrap_or_default();
        let mut report = |problem: String| found.push(format!("{path}:{number}: {problem}"));

        for imported in code.split("crate::").skip(1) {
            match layer_of(imported) {
                Some((other, level)) if other == own || level < own_level => {}
                Some((other, _)) => report(format!("{own} may not import {other}")),
                None => report("name one layer after each `crate::`".to_owned()),
            }
        }
        if code.contains(&"super::".repeat(depth + usize::from(is_in_test_module) + 1)) {
            report("leave a layer by `crate::`, and not by `super::`".to_owned());
        }
        for (names, allowed) in RESTRICTED {
            let is_allowed = is_test || allowed.iter().any(|directory| own.starts_with(directory));
            if let Some(name) = names.iter().find(|name| code.contains(**name) && !is_allowed) {
                report(format!("only {allowed:?} may use {name}"));
            }
        }
    }
    found
}

fn check_directory(root: &Path, directory: &Path, found: &mut Vec<String>) -> usize {
    let mut files = 0;
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.strip_prefix(root).unwrap().to_str().unwrap();
        let only_declares_modules = ["lib.rs", "main.rs", "frontend/mod.rs"].contains(&name);
        if path.is_dir() {
            files += check_directory(root, &path, found);
        } else if name.ends_with(".rs") && !only_declares_modules {
            found.extend(violations(name, &fs::read_to_string(&path).unwrap()));
            files += 1;
        }
    }
    files
}

#[test]
fn every_file_keeps_to_its_layer() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut found = Vec::new();
    assert!(check_directory(&root, &root, &mut found) > LEVELS.len());
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

#[test]
fn each_way_out_of_a_layer_is_caught() {
    for (path, line) in [
        ("store/mod.rs", "use crate::shard::Shard;"),
        ("store/mod.rs", "let access = crate::auth::Access::new();"),
        ("frontend/http/page.rs", "use crate::frontend::grpc::codec;"),
        ("store/mod.rs", "use crate::{shard, types};"),
        ("store/mod.rs", "use super::shard;"),
        ("shard/jobs/delays.rs", "use super::super::super::broker;"),
        ("broker/produce.rs", "use tonic::Status;"),
        ("shard/mod.rs", "tokio::spawn(task);"),
        ("newcomer.rs", ""),
    ] {
        assert_eq!(violations(path, line).len(), 1, "{path}: {line}");
    }
    assert_eq!(violations("shard/jobs/delays.rs", "use crate::store::Store;"), [""; 0]);
}
