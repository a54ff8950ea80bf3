//! One node's settings decide nothing for the cluster.

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, wait_until};

/// The node n1 has a setting of its own, and leads. Returns once the verdict names the setting.
async fn led_by_a_node_with(setting: &str) -> Cluster {
    let mut cluster = Cluster::of(3).set("leader.preferred=n1").build();
    cluster.nodes[0].settings.push(setting.into());
    cluster.start_all().await;
    wait_until("n1 to lead", async || cluster.leader().await == 0).await;
    let finding = format!("the setting {} differs", setting.split('=').next().unwrap());
    for node in &cluster.nodes {
        let verdict = async || node.client().status().await.unwrap().verdict;
        wait_until(&finding, async || verdict().await.contains(&finding)).await;
    }
    cluster
}

/// Returns once retention has looked at records that are older than this call.
async fn let_retention_run(cluster: &Cluster, probe: &str) {
    cluster.run(&format!("topic create {probe} --max-age 500ms"), "").await.ok();
    cluster.run(&format!("append {probe}"), "x").await.ok();
    let first = async || cluster.client().describe_topic(probe).await.unwrap().first_offset;
    wait_until("a trim", async || first().await == 1).await;
}

#[tokio::test]
async fn a_leaders_shorter_retention_deletes_nothing() {
    for setting in ["retention.max_age=100ms", "retention.max_size=64KiB"] {
        let mut cluster = led_by_a_node_with(setting).await;
        for _ in 0..3 {
            cluster.run("append t", "x".repeat(50_000)).await.ok();
        }
        let_retention_run(&cluster, "probe").await;
        assert_eq!(cluster.nodes[0].records("t").await.len(), 3);

        // Nor does it when n1 has never heard from one of the others.
        cluster.nodes[2].kill();
        cluster.nodes[0].kill();
        cluster.nodes[0].start();
        wait_until("n1 to lead", async || cluster.leader().await == 0).await;
        let_retention_run(&cluster, "later").await;
        assert_eq!(cluster.nodes[0].records("t").await.len(), 3);
    }
}

#[tokio::test]
async fn a_leader_that_alone_is_in_the_async_mode_still_flushes() {
    let cluster = led_by_a_node_with("flush.mode=async").await;
    assert!(append(&connect(&cluster.nodes[0]), batch("t", "x")).await.unwrap().flushed);
}

#[tokio::test]
async fn a_majoritys_retention_applies_under_a_leader_that_has_none() {
    let mut cluster = Cluster::of(3).set("leader.preferred=n1").start().await;
    wait_until("n1 to lead", async || cluster.leader().await == 0).await;
    cluster.run("append t", "x").await.ok();
    for node in &mut cluster.nodes[1..] {
        node.configure("retention.max_age = '100ms'").await;
    }
    let first = async || cluster.client().describe_topic("t").await.unwrap().first_offset;
    wait_until("a trim", async || first().await == 1).await;
}
