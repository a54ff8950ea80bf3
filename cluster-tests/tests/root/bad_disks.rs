//! One disk that is full, frozen or slow costs the other nodes nothing. If all are slow, they still
//! elect.

use std::time::Duration;

use cluster_tests::faults::Syncs;
use cluster_tests::grpc::*;
use cluster_tests::{Cluster, wait_until};

use crate::on_volumes;

#[tokio::test]
async fn retention_goes_on_beside_a_follower_that_is_full_frozen_or_slow() {
    let (volumes, mut cluster) = on_volumes(Cluster::of(3).set("retention.max_size=10MB")).await;
    let (leader, term) = cluster.leader_and_term().await;
    let [faulty, healthy] = cluster.others(leader)[..] else { unreachable!() };
    let log = connect(&cluster.nodes[leader]);
    for condition in ["full", "frozen", "slow"] {
        let fault: Box<dyn Send> = match condition {
            "full" => Box::new(volumes[faulty].fill()),
            "frozen" => Box::new(volumes[faulty].freeze()),
            _ => Box::new(Syncs::delay(&mut cluster.nodes[faulty], Duration::from_secs(5)).await),
        };
        for _ in 0..150 {
            append(&log, batch_of("t", vec![vec![1; 1 << 20].into()])).await.unwrap();
        }
        for node in [leader, healthy] {
            let segments = || cluster.nodes[node].files("commitlog", "seg").len();
            wait_until(&format!("purges beside a {condition} disk"), async || segments() <= 3)
                .await;
        }
        drop(fault);

        append(&log, batch("after", condition)).await.unwrap();
        assert_eq!(words(&cluster.nodes[faulty].records("after").await), condition);
        assert_eq!(cluster.leader_and_term().await, (leader, term));
    }
}

#[tokio::test]
async fn a_leader_whose_disk_alone_is_full_hands_over() {
    let (volumes, cluster) = on_volumes(Cluster::of(3)).await;
    let leader = cluster.leader().await;
    let _filler = volumes[leader].fill();
    wait_until("another leader", async || cluster.leader().await != leader).await;
    let answer = append(&connect(&cluster.nodes[leader]), batch("t", "x")).await.unwrap();
    assert_eq!((answer.first_offset, answer.flushed), (Some(0), true));
}

#[tokio::test]
async fn nodes_whose_every_sync_takes_half_a_second_elect_a_leader() {
    let mut cluster = Cluster::of(3).start().await;
    let leader = cluster.leader().await;
    let mut slow_syncs = Vec::new();
    for follower in cluster.others(leader) {
        let delay = Duration::from_millis(500);
        slow_syncs.push(Syncs::delay(&mut cluster.nodes[follower], delay).await);
    }
    cluster.nodes[leader].kill();
    let survivor = connect(&cluster.nodes[cluster.others(leader)[0]]);
    wait_until("a failover", async || append(&survivor, batch("t", "x")).await.is_ok()).await;
}
