//! A cluster that begins at version 2, so that its log gets the old entries before the new ones.
//!
//! This build founds every cluster at its newest version. So the first node is restored from a
//! fixture's backup, and the others join it.

use std::path::Path;

use crate::{Cluster, raftlog, run};

/// No node may have been started yet.
pub(super) async fn start_at_version_2(cluster: &mut Cluster) {
    let founders =
        Vec::from_iter(cluster.nodes.iter_mut().map(|node| std::mem::take(&mut node.founders)));
    let (first, others) = cluster.nodes.split_first_mut().unwrap();
    let backup = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/v1-raised.backup");
    let mut restore = raftlog();
    run(restore.arg("restore").arg(backup).arg("--data-dir").arg(&first.data_dir), b"").await.ok();
    first.start();
    // The validators expect no group but those of the run's own clients.
    first.client().delete_group("billing").await.unwrap();
    for node in others {
        node.join = Some(first.peer_address.clone());
        node.start();
        node.wait_until_it_votes().await;
    }

    // The lists of founders are what leads each node through its relays.
    for (node, founders) in cluster.nodes.iter_mut().zip(founders) {
        node.kill();
        node.join = None;
        node.founders = founders;
    }
    cluster.start_all().await;
}
