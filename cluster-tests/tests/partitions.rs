//! One stable leader through partial and one-way partitions.

use std::time::{Duration, Instant};

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Network, wait_until};
use raftlog_proto::v1::{Consistency, ReadRequest};

/// Several election timeouts.
const A_WHILE: Duration = Duration::from_secs(4);

async fn start() -> (Cluster, Network, usize, u64) {
    let mut cluster = Cluster::of(3).build();
    let network = Network::between(&mut cluster).await;
    cluster.start_all().await;
    let (leader, term) = (cluster.leader().await, cluster.client().status().await.unwrap().term);
    (cluster, network, leader, term)
}

#[tokio::test]
async fn a_follower_that_is_cut_off_in_any_way_never_unseats_the_leader() {
    let (cluster, network, leader, term) = start().await;
    let (log, follower) = (connect(&cluster.nodes[leader]), cluster.others(leader)[0]);
    let cuts: [&dyn Fn(usize, usize) -> bool; 3] = [
        &|from, to| from == follower || to == follower,
        &|from, to| [(from, to), (to, from)].contains(&(leader, follower)),
        &|_, to| to == follower,
    ];
    for (number, is_cut) in cuts.into_iter().enumerate() {
        network.cut(is_cut);
        let began = Instant::now();
        // With no appends its log stays as long as any, so only the lease holds it back.
        while began.elapsed() < A_WHILE {
            cluster.nodes[leader].client().topics().await.unwrap();
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        assert_eq!(append(&log, batch("t", "x")).await.unwrap().first_offset, Some(number as u64));
        network.heal();
        assert_eq!(cluster.nodes[follower].records("t").await.len(), number + 1);
        assert_eq!(
            (cluster.leader().await, cluster.client().status().await.unwrap().term),
            (leader, term)
        );
    }
}

#[tokio::test]
async fn a_leader_that_can_send_but_not_hear_is_replaced_even_while_it_is_asked_to_read() {
    let (cluster, network, leader, _) = start().await;
    network.cut(|_, to| to == leader);
    let mut log = connect(&cluster.nodes[leader]);
    let _reads = tokio::spawn(async move { while log.read(from("t", 0)).await.is_err() {} });
    let follower = connect(&cluster.nodes[cluster.others(leader)[0]]);
    wait_until("a failover", async || append(&follower, batch("other", "x")).await.is_ok()).await;
    let (successor, term) = (cluster.leader().await, cluster.client().status().await.unwrap().term);
    assert_ne!(successor, leader);

    network.heal();
    cluster.nodes[leader].records("other").await;
    assert_eq!(
        (cluster.leader().await, cluster.client().status().await.unwrap().term),
        (successor, term)
    );
}

#[tokio::test]
async fn a_reader_on_an_isolated_leader_never_sees_what_is_discarded() {
    let (cluster, network, leader, _) = start().await;
    let mut log = connect(&cluster.nodes[leader]);
    let local = ReadRequest { consistency: Consistency::Local.into(), ..from("t", 0) };
    let mut pages = log.follow(local).await.unwrap().into_inner();
    network.isolate(leader);
    append(&log, batch("t", "discarded")).await.unwrap_err();
    cluster.nodes[cluster.others(leader)[0]]
        .client()
        .producer("t")
        .unwrap()
        .send(record("kept"))
        .await
        .unwrap()
        .await
        .unwrap();
    network.heal();
    let first = cluster_tests::wait_for("a record", async || {
        pages.message().await.unwrap().unwrap().records.pop()
    });
    assert_eq!(words(&[first.await]), "kept");
}
