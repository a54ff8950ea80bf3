//! A large state keeps few checkpoints, and retention frees each segment all the same.

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, wait_until};
use futures_util::{StreamExt, stream};

#[tokio::test]
async fn a_snapshot_that_was_worked_out_from_the_log_starts_a_node_that_agrees_with_the_others() {
    let mut cluster = Cluster::of(3).start().await;
    let leader = cluster.leader().await;
    let log = connect(&cluster.nodes[leader]);
    // About 4 MB of state, so that one checkpoint is kept for every four segments.
    let name = |number: u32| format!("{number:0255}");
    let create = async |number| {
        append(&log, produced(&name(number), 0, batch(&name(number), "x"))).await.unwrap();
    };
    stream::iter(0..5000).for_each_concurrent(500, create).await;
    for _ in 0..28 {
        append(&log, batch_of("t", vec![vec![1; 4_000_000].into()])).await.unwrap();
    }
    let count = |cluster: &Cluster, folder, kind| cluster.nodes[leader].files(folder, kind).len();
    assert_eq!(count(&cluster, "commitlog", "seg"), 8);
    wait_until("the thinning", async || count(&cluster, "checkpoints", "ckpt") <= 4).await;

    // The new start of the log is the end of a segment whose checkpoint is gone.
    for node in &mut cluster.nodes {
        node.configure("retention.max_size = '76MB'").await;
    }
    wait_until("two segments to go", async || count(&cluster, "commitlog", "seg") == 6).await;

    let follower = cluster.others(leader)[0];
    cluster.nodes[follower].wipe();
    cluster.start_all().await;
    let [original, copy] = [leader, follower].map(|node| &cluster.nodes[node]);
    assert!(copy.records("t").await == original.records("t").await);
    assert_eq!(copy.client().topics().await.unwrap(), original.client().topics().await.unwrap());
    let retry = produced(&name(7), 0, batch(&name(7), "x"));
    cluster.client().transfer_leader(&copy.name).await.unwrap();
    assert!(append(&connect(copy), retry).await.unwrap().duplicate);
    assert!(cluster.nodes.iter().all(|node| !node.log().contains("the replicas differ")));
}
