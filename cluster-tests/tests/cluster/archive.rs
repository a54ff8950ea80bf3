//! Old records leave the log for files, on the disks or in a bucket, and stay what they were.

mod bucket;
mod copies;
mod deadlines;
mod operator;

use std::path::PathBuf;

use cluster_tests::grpc::{append, batch, connect, keyed};
use cluster_tests::{Cluster, Node};
use raftlog_proto::v1::AppendRequest;

/// The node's files of the archive, sorted.
fn files(node: &Node) -> Vec<PathBuf> {
    if node.data_dir.join("archive").exists() { node.files("archive", "arc") } else { Vec::new() }
}

/// Appends batches of five records of about `bytes` each. Record `n` has the key `k{n % 10}`, and a value that
/// begins with `{topic}.{n}.`.
async fn append_numbered(
    cluster: &Cluster,
    topic: &str,
    numbers: std::ops::Range<usize>,
    bytes: usize,
) {
    let log = connect(&cluster.nodes[cluster.leader().await]);
    for numbers in Vec::from_iter(numbers).chunks(5) {
        let record = |n: &usize| {
            keyed(&format!("k{}", n % 10), format!("{topic}.{n}.{}", "x".repeat(bytes)))
        };
        let records = numbers.iter().map(record).collect();
        append(&log, AppendRequest { records, ..batch(topic, "") }).await.unwrap();
    }
}
