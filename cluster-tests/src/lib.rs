//! A harness that runs raftlog as its users do: real processes, real sockets, real files.
//!
//! A test describes a [`Cluster`], starts it, and then acts on it from outside. It talks to the
//! nodes through the client crate, the command line, or a bare protocol ([`grpc`], [`kafka`],
//! [`rocketmq`], [`http`]). It harms them with signals, with a [`Network`] that cuts links, or with
//! the disk faults in [`faults`]. No hook inside a node helps, so what passes here holds for the
//! binary that is shipped.
//!
//! ```text
//! let mut cluster = cluster_tests::Cluster::of(3).start().await;
//! cluster.run("append t", "hello").await.ok();
//! let leader = cluster.leader().await;
//! cluster.nodes[leader].kill();
//! assert_eq!(cluster.run("read t", "").await.ok(), "hello\n");
//! ```
//!
//! Two rules let many tests share a busy machine. Each cluster has loopback addresses and a
//! temporary folder of its own, and every process is killed when its owner is dropped. And a test
//! waits for a condition with [`wait_until`], not for a fixed time, so a slow machine makes the
//! test slower and not wrong.
//!
//! Helpers panic on failure, since they are only for tests.
#![allow(missing_docs)]

mod binary;
pub mod bucket;
pub mod bucket_relay;
pub mod cgroup;
#[path = "../chaos/mod.rs"]
pub mod chaos;
mod cluster;
pub mod faults;
pub mod grpc;
pub mod http;
pub mod kafka;
pub mod load;
pub mod namespace;
mod node;
mod panics;
mod process;
pub mod queue;
mod relay;
pub mod rocketmq;

use std::time::{Duration, Instant};

pub use binary::{build_example, raftlog, raftlog_at};
pub use cluster::{Builder, Cluster};
pub use node::Node;
pub use process::{Finished, Process, run};
pub use relay::Network;

/// How long a test waits for something that should take a moment. It only bounds a failure.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(30);

/// As the most records of a read or a search, it leaves the size of the page to the node.
pub const NO_LIMIT: u32 = 0;

/// A setting for each way in which a node can write its log.
pub const WRITE_PATHS: [&str; 2] = ["storage.write_path=pwrite", "storage.write_path=mmap"];

/// Polls until `check` gives a value.
pub async fn wait_for<T>(what: &str, check: impl AsyncFnMut() -> Option<T>) -> T {
    wait_up_to(TEST_TIMEOUT, what, check).await
}

/// Polls until `check` gives a value, for something that may take longer than [`TEST_TIMEOUT`].
pub async fn wait_up_to<T>(
    timeout: Duration,
    what: &str,
    mut check: impl AsyncFnMut() -> Option<T>,
) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check().await {
            return value;
        }
        assert!(start.elapsed() < timeout, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Polls until `check` holds.
pub async fn wait_until(what: &str, mut check: impl AsyncFnMut() -> bool) {
    wait_for(what, async || check().await.then_some(())).await;
}

/// The seed of a random test: `SEED` if that is set. It is printed, so a failure can be replayed.
pub fn seed() -> u64 {
    let seed = std::env::var("SEED").map_or_else(|_| rand::random(), |seed| seed.parse().unwrap());
    println!("replay with SEED={seed}");
    seed
}

/// Runs a documentation example against a cluster of one, given its endpoints.
pub fn run_example(
    example: impl AsyncFnOnce(Vec<String>) -> Result<(), Box<dyn std::error::Error>>,
) {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let cluster = Cluster::of(1).start().await;
        example(cluster.endpoints()).await.unwrap();
    });
}
