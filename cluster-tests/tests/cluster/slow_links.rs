//! Far peers and short pauses make a cluster slower, and cause no election.

use std::time::Duration;

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Network, wait_until};
use tokio::time::sleep;

async fn with_round_trip(
    builder: cluster_tests::Builder,
    round_trip: Duration,
) -> (Cluster, Network) {
    let mut cluster = builder.build();
    let network = Network::between(&mut cluster).await;
    cluster.start_all().await;
    network.delay(|_, _| true, round_trip / 2);
    (cluster, network)
}

async fn terms(cluster: &Cluster) -> Vec<Option<f64>> {
    futures_util::future::join_all(cluster.nodes.iter().map(|node| node.metric("raftlog_term")))
        .await
}

#[tokio::test]
async fn a_cluster_whose_peers_are_300_ms_apart_serves_on_every_node_in_one_term() {
    let (cluster, _network) = with_round_trip(Cluster::of(3), Duration::from_millis(300)).await;
    let before = terms(&cluster).await;
    for (offset, node) in (0..).zip(&cluster.nodes) {
        // Long enough for an election, were the heartbeats' answers too late to count.
        sleep(Duration::from_secs(2)).await;
        let mut log = connect(node);
        assert_eq!(append(&log, batch("t", "x")).await.unwrap().first_offset, Some(offset));
        assert_eq!(log.read(from("t", 0)).await.unwrap().get_ref().end_offset, offset + 1);
    }
    assert_eq!(terms(&cluster).await, before);
}

#[tokio::test]
async fn peers_that_are_300_ms_apart_replace_a_frozen_leader() {
    let (mut cluster, _network) = with_round_trip(Cluster::of(3), Duration::from_millis(300)).await;
    let leader = cluster.leader().await;
    cluster.nodes[leader].pause();
    let survivor = connect(&cluster.nodes[cluster.others(leader)[0]]);
    wait_until("a failover", async || append(&survivor, batch("t", "x")).await.is_ok()).await;
}

#[tokio::test]
async fn a_leader_that_alone_is_far_away_is_replaced() {
    let (cluster, network) = with_round_trip(Cluster::of(3), Duration::ZERO).await;
    let leader = cluster.leader().await;
    append(&connect(&cluster.nodes[leader]), batch("t", "x")).await.unwrap();
    network
        .delay(|caller, callee| caller == leader || callee == leader, Duration::from_millis(600));
    let near = connect(&cluster.nodes[cluster.others(leader)[0]]);
    wait_until("a new leader", async || {
        let is_leader = async |node: usize| cluster.nodes[node].metric("raftlog_is_leader").await;
        let others =
            futures_util::future::join_all(cluster.others(leader).into_iter().map(is_leader));
        others.await.contains(&Some(1.0))
    })
    .await;
    assert_eq!(near.clone().read(from("t", 0)).await.unwrap().get_ref().end_offset, 1);
}

#[tokio::test]
async fn a_leader_stays_where_every_link_is_as_slow() {
    let (cluster, _network) = with_round_trip(Cluster::of(3), Duration::from_millis(1200)).await;
    let before = terms(&cluster).await;
    // Long enough for the followers to give the leader up, and to stand twice. A shorter election
    // timeout would not shorten this, since it does not shorten the wait for a far leader's answer.
    sleep(Duration::from_secs(8)).await;
    assert_eq!(terms(&cluster).await, before);
}

#[tokio::test]
async fn a_pause_shorter_than_the_election_timeout_costs_no_election() {
    let mut cluster = Cluster::of(3).set("raft.election_timeout=3s").start().await;
    let (leader, term) = cluster.leader_and_term().await;
    for paused in [vec![leader], cluster.others(leader)] {
        paused.iter().for_each(|&node| cluster.nodes[node].pause());
        sleep(Duration::from_millis(2400)).await;
        paused.iter().for_each(|&node| cluster.nodes[node].resume());
        append(&connect(&cluster.nodes[leader]), batch("t", "x")).await.unwrap();
        // A leader that had fallen silent would be replaced within this time.
        sleep(Duration::from_secs(4)).await;
        assert_eq!(cluster.leader_and_term().await, (leader, term));
    }
}

#[tokio::test]
async fn the_status_outwaits_a_long_election_timeout() {
    let mut cluster = Cluster::of(3).set("raft.election_timeout=3s").start().await;
    let leader = cluster.leader().await;
    let follower = cluster.others(leader)[0];
    cluster.nodes[follower].pause();
    let status = cluster.run("status --json", "").await.json();
    assert_eq!(status["leader"], cluster.nodes[leader].name);
}

#[tokio::test]
async fn a_large_append_gets_no_extra_time_from_a_leader_without_a_majority() {
    let mut cluster = Cluster::of(3).start().await;
    let leader = cluster.leader().await;
    cluster.others(leader).iter().for_each(|&node| cluster.nodes[node].kill());
    // The append's way to a quorum would be given a minute, which is more than `run` waits.
    let failed = cluster.run("append t --timeout 4s", vec![b'x'; 4_000_000]).await;
    assert_eq!(failed.code, Some(1), "{failed:?}");
}

#[tokio::test]
async fn a_node_that_the_leader_cannot_reach_is_not_ready() {
    let (cluster, network) = with_round_trip(Cluster::of(3), Duration::ZERO).await;
    let leader = cluster.leader().await;
    let follower = cluster.others(leader)[0];
    let readiness = async || {
        let stream = tokio::net::TcpStream::connect(&cluster.nodes[follower].http_address).await;
        cluster_tests::http::get(stream.unwrap(), "/readyz").await
    };
    network.refuse(|_, callee| callee == follower);
    wait_until("the node to say so", async || {
        readiness().await.contains("the leader cannot reach this node")
    })
    .await;
    network.heal();
    wait_until("the node to be ready", async || readiness().await.starts_with("HTTP/1.0 200"))
        .await;
}

#[tokio::test]
async fn a_leader_without_a_majority_stops_counting_as_a_leader_in_the_metrics() {
    let mut cluster = Cluster::of(3).start().await;
    let leader = cluster.leader().await;
    assert_eq!(cluster.nodes[leader].metric("raftlog_is_leader").await, Some(1.0));
    cluster.others(leader).iter().for_each(|&node| cluster.nodes[node].pause());
    wait_until("the leader to notice", async || {
        cluster.nodes[leader].metric("raftlog_is_leader").await == Some(0.0)
    })
    .await;
}
