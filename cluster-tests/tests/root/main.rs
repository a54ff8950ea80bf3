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

/// Starts a cluster with each node on a volume of its own. Bind the result in this order.
async fn on_volumes(builder: Builder) -> (Vec<Volume>, Cluster) {
    let mut cluster = builder.build();
    let volumes: Vec<Volume> = cluster.nodes.iter().map(|_| Volume::new(512)).collect();
    volumes.iter().zip(&mut cluster.nodes).for_each(|(volume, node)| volume.host(node));
    cluster.start_all().await;
    (volumes, cluster)
}
