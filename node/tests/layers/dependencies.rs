//! A crate can use only what its manifest lists, so these tests guard the manifests.

use std::process::Command;

use crate::sources::workspace_root;

/// The crates that `package` is built from, down to `depth` steps away.
fn dependencies_of(package: &str, depth: u32) -> Vec<String> {
    let output = Command::new(env!("CARGO"))
        .current_dir(workspace_root())
        .args(["tree", "--frozen", "--edges=normal", "--prefix=none", "--package", package])
        .arg(format!("--depth={depth}"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tree = String::from_utf8(output.stdout).unwrap();
    let names = tree.lines().skip(1).filter_map(|line| line.split(' ').next());
    names.map(str::to_owned).collect()
}

#[test]
fn the_state_has_no_async_runtime() {
    let all = dependencies_of("raftlog-state", u32::MAX);
    assert!(all.iter().any(|name| name == "prost"), "{all:?}");
    assert!(!all.iter().any(|name| name == "tokio"), "{all:?}");
}

#[test]
fn the_front_ends_reach_no_layer_between_the_broker_and_the_runtime() {
    let depth = 1;
    let direct = dependencies_of("raftlog-frontend", depth);
    assert!(direct.iter().any(|name| name == "raftlog-broker"), "{direct:?}");
    for hidden in ["raftlog-cluster", "raftlog-shard", "raftlog-store", "raftlog-state"] {
        assert!(!direct.iter().any(|name| name == hidden), "{direct:?}");
    }
}
