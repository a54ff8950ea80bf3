//! Tests that need root. Run them one at a time, since some are about where time goes:
//!
//! `cargo test --workspace --test root -- --test-threads=1`

mod bad_disks;
mod browser;
mod clocks;
mod disks;
mod full_disks;
mod memory;
mod monitoring;
mod power;
mod readers;
mod sectors;
mod stalls;

use cluster_tests::faults::Volume;
use cluster_tests::{Builder, Cluster};

/// Starts a cluster with each node on a volume of its own. Bind the result in this order, so that
/// the nodes are dead before their volumes go.
async fn on_volumes(builder: Builder) -> (Vec<Volume>, Cluster) {
    on_volumes_of(builder, std::iter::repeat(512)).await
}

/// Starts a cluster on volumes of these sizes, one for each node.
async fn on_volumes_of(
    builder: Builder,
    megabytes: impl IntoIterator<Item = u64>,
) -> (Vec<Volume>, Cluster) {
    let mut volumes = Vec::new();
    let mut cluster = builder.build();
    for (node, size) in cluster.nodes.iter_mut().zip(megabytes) {
        volumes.push_mut(Volume::new(size)).host(node);
    }
    cluster.start_all().await;
    (volumes, cluster)
}
