//! Finds the programs under test.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

/// `CLUSTER_TESTS_BINARY` if that is set. Otherwise cargo builds the binary, so it is never stale.
static BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
    std::env::var_os("CLUSTER_TESTS_BINARY").map_or_else(build_node, PathBuf::from)
});

fn build_node() -> PathBuf {
    build("bin", "raftlog", "raftlog-node")
}

/// Builds an example, such as the simulation, and returns its path.
pub fn build_example(name: &str) -> PathBuf {
    build("example", name, "cluster-tests")
}

fn build(kind: &str, target: &str, package: &str) -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", &format!("--{kind}={target}"), "--message-format=json"]);
    if cfg!(debug_assertions) {
        // With a test among the targets, features resolve as for `cargo test --workspace`, which
        // has then built all of this already.
        cargo.args(["--workspace", "--test=usage"]);
    } else {
        // Benchmarks get just what `cargo build --release` gives a user.
        cargo.args(["--release", "--package", package]);
    }
    // Build scripts that watch these would take them for a change.
    for (name, _) in std::env::vars_os() {
        let name = name.to_string_lossy();
        if name.starts_with("CARGO_PKG_")
            || name.starts_with("CARGO_MANIFEST_")
            || name == "OUT_DIR"
        {
            cargo.env_remove(&*name);
        }
    }
    let output = cargo.current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let mut messages = messages.map(Result::<serde_json::Value, _>::unwrap);
    let built = messages
        .find(|message| message["target"]["name"] == target && message["executable"].is_string());
    built.expect("cargo names the binary")["executable"].as_str().unwrap().into()
}

/// The `raftlog` command, untouched by the caller's `RAFTLOG_*` and `AWS_*` variables.
pub fn raftlog() -> Command {
    raftlog_at(&BINARY)
}

/// The `raftlog` command of another build, untouched by the caller's `RAFTLOG_*` and `AWS_*` variables.
pub fn raftlog_at(binary: &Path) -> Command {
    let mut command = Command::new(binary);
    for (name, _) in std::env::vars_os() {
        let bytes = name.as_encoded_bytes();
        if bytes.starts_with(b"RAFTLOG_") || bytes.starts_with(b"AWS_") {
            command.env_remove(name);
        }
    }
    command.stdin(Stdio::null());
    command
}
