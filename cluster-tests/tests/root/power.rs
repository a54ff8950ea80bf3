//! Power cuts: what each flush mode keeps, and that replicas end up equal in both.

use cluster_tests::faults::Volume;
use cluster_tests::grpc::*;
use cluster_tests::{Builder, Cluster, WRITE_PATHS};

use crate::on_volumes;

fn cut(volumes: &[Volume], cluster: &mut Cluster, nodes: &[usize]) {
    nodes.iter().for_each(|&node| volumes[node].cut_power());
    nodes.iter().for_each(|&node| volumes[node].restore_power(&mut cluster.nodes[node]));
}

fn never_flushing(write_path: &str) -> Builder {
    Cluster::of(3).set(write_path).set("flush.mode=async").set("flush.interval=1h")
}

/// Appends, and waits until every node has applied it.
async fn append_everywhere(cluster: &Cluster, value: &str) {
    cluster.run("append t", value).await.ok();
    for node in &cluster.nodes {
        node.records("t").await;
    }
}

async fn assert_all_hold(cluster: &Cluster, expected: &str) {
    for node in &cluster.nodes {
        assert_eq!(words(&node.records("t").await), expected, "on {}", node.name);
    }
}

#[tokio::test]
async fn in_the_sync_mode_cutting_every_nodes_power_loses_nothing() {
    for write_path in WRITE_PATHS {
        let (volumes, mut cluster) = on_volumes(Cluster::of(3).set(write_path)).await;
        cluster.run("append t", "a\nb").await.ok();
        cut(&volumes, &mut cluster, &[0, 1, 2]);
        cluster.start_all().await;
        assert_all_hold(&cluster, "a b").await;
    }
}

#[tokio::test]
async fn in_the_async_mode_followers_that_lost_their_tails_get_them_again() {
    for write_path in WRITE_PATHS {
        let (volumes, mut cluster) = on_volumes(never_flushing(write_path)).await;
        let leader = cluster.leader().await;
        append_everywhere(&cluster, "unflushed").await;
        let follower = cluster.others(leader)[0];
        cut(&volumes, &mut cluster, &[follower]);
        cluster.start_all().await;
        append_everywhere(&cluster, "later").await;
        assert_all_hold(&cluster, "unflushed later").await;
        cluster.nodes[leader].expect_warning("has lost its unflushed tail").await;
    }
}

#[tokio::test]
async fn in_the_async_mode_a_node_drops_what_the_majority_lost() {
    for write_path in WRITE_PATHS {
        let (volumes, mut cluster) = on_volumes(never_flushing(write_path)).await;
        append_everywhere(&cluster, "lost\ntoo").await;
        append_everywhere(&cluster, "and-this").await;
        cluster.nodes[2].pause();
        cut(&volumes, &mut cluster, &[0, 1]);
        cluster.nodes[..2].iter_mut().for_each(|node| node.start());
        cluster.run("append t", "kept").await.ok();
        cluster.nodes[2].resume();
        append_everywhere(&cluster, "later").await;
        assert_all_hold(&cluster, "kept later").await;
        assert_eq!(cluster.nodes[2].count("reopens").await, 1);
    }
}
