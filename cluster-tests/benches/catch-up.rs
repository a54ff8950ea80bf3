//! Measures the heap that a wiped node and its leader need while it catches up.

use std::time::{Duration, Instant};

use clap::Parser;
use cluster_tests::Cluster;
use raftlog_proto::v1::{NodeStatus, Role};

/// Fills a log, wipes a follower, and prints each node's peak of anonymous memory until it votes.
#[derive(Parser)]
struct Options {
    /// How much to append before the wipe
    #[arg(long, default_value_t = 3000)]
    megabytes: u64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let bytes = Options::parse().megabytes * 1_000_000;
    // The largest batches, ordinary batches, and entries so small that their number is the load.
    for (batch, size, records) in
        [(2, 4_190_000, bytes / 4_190_000), (100, 1024, bytes / 1024), (1, 16, bytes / 10_000)]
    {
        let mut cluster = Cluster::of(3).set("storage.segment_size=256MiB").start().await;
        let writers = (20_000_000 / (batch * size)).clamp(2, 64);
        let mut load = cluster.command(&format!(
            "bench --writers {writers} --batch {batch} --size {size} --records {records}"
        ));
        assert!(load.output().unwrap().status.success());
        let leader = cluster.leader().await;
        let wiped = cluster.others(leader)[0];
        cluster.nodes[wiped].wipe();
        cluster.nodes[wiped].start();

        let began = Instant::now();
        let mut leader_peak = 0;
        let mut learner_peak = 0;
        let name = cluster.nodes[wiped].name.clone();
        let client = cluster.nodes[wiped].client();
        let votes = |node: &NodeStatus| node.name == name && node.role() == Role::Follower;
        while !client.status().await.is_ok_and(|status| status.nodes.iter().any(votes)) {
            leader_peak = leader_peak.max(cluster.nodes[leader].heap_mib());
            learner_peak = learner_peak.max(cluster.nodes[wiped].heap_mib());
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let seconds = began.elapsed().as_secs_f64();
        println!(
            "{records} records of {size} B, {batch} a batch: {seconds:.1} s, leader {leader_peak} MiB, learner {learner_peak} MiB"
        );
    }
}
