//! One stable leader through partial and one-way partitions.

use std::time::{Duration, Instant};

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Network, wait_until};
use raftlog_proto::v1::{Consistency, ReadRequest};
use tokio::time::sleep;

/// Several election timeouts.
const A_WHILE: Duration = Duration::from_secs(4);

async fn start() -> (Cluster, Network, usize, u64) {
    let mut cluster = Cluster::of(3).build();
    let network = Network::between(&mut cluster).await;
    cluster.start_all().await;
    let (leader, term) = cluster.leader_and_term().await;
    (cluster, network, leader, term)
}

#[tokio::test]
async fn a_follower_that_is_cut_off_in_any_way_never_deposes_the_leader() {
    let (cluster, network, leader, term) = start().await;
    let log = connect(&cluster.nodes[leader]);
    let follower = cluster.others(leader)[0];
    let cuts: [&dyn Fn(usize, usize) -> bool; 3] = [
        &|from, to| from == follower || to == follower,
        &|from, to| [(from, to), (to, from)].contains(&(leader, follower)),
        &|_, to| to == follower,
    ];
    for (number, is_cut) in cuts.into_iter().enumerate() {
        network.cut(is_cut);
        let began = Instant::now();
        // With no appends the follower's log stays as long as any, so only the lease holds it back.
        while began.elapsed() < A_WHILE {
            cluster.nodes[leader].client().topics().await.unwrap();
            sleep(Duration::from_millis(20)).await;
        }
        assert_eq!(append(&log, batch("t", "x")).await.unwrap().first_offset, Some(number as u64));
        network.heal();
        assert_eq!(cluster.nodes[follower].records("t").await.len(), number + 1);
        assert_eq!(cluster.leader_and_term().await, (leader, term));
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
    let (successor, term) = cluster.leader_and_term().await;
    assert_ne!(successor, leader);

    network.heal();
    cluster.nodes[leader].records("other").await;
    assert_eq!(cluster.leader_and_term().await, (successor, term));
}

#[tokio::test]
async fn a_reader_on_an_isolated_leader_never_sees_what_is_discarded() {
    let (cluster, network, leader, _) = start().await;
    let mut log = connect(&cluster.nodes[leader]);
    let local = ReadRequest { consistency: Consistency::Local.into(), ..from("t", 0) };
    let mut pages = log.follow(local).await.unwrap().into_inner();
    network.isolate(leader);
    append(&log, batch("t", "discarded")).await.unwrap_err();
    let producer = cluster.nodes[cluster.others(leader)[0]].client().producer("t").unwrap();
    producer.send(record("kept")).await.unwrap().await.unwrap();
    network.heal();
    let first = cluster_tests::wait_for("a record", async || {
        pages.message().await.unwrap().unwrap().records.pop()
    });
    assert_eq!(words(&[first.await]), "kept");
}

#[tokio::test]
async fn after_a_false_alarm_a_follower_that_is_cut_off_still_never_deposes_the_leader() {
    let (cluster, network, leader, term) = start().await;
    let [alarmed, other] = cluster.others(leader)[..] else { unreachable!() };
    let between = |node| move |from, to| [(from, to), (to, from)].contains(&(leader, node));
    for (number, cut_off) in [other, alarmed].into_iter().enumerate() {
        network.refuse(between(alarmed));
        cluster.nodes[alarmed].wait_for_count("fast_failovers", number as u64 + 1).await;
        network.heal();
        cluster.run("append t", "x").await.ok();
        cluster.nodes[alarmed].records("t").await;
        sleep(Duration::from_secs(1)).await;

        network.cut(between(cut_off));
        sleep(A_WHILE).await;
        network.heal();
        // This follower must hear the leader again before the other is cut off. Otherwise a
        // majority would have lost the leader.
        cluster.run("append t", "x").await.ok();
        cluster.nodes[cut_off].records("t").await;
        assert_eq!(cluster.leader_and_term().await, (leader, term));
    }
}

#[tokio::test]
async fn answers_from_before_a_read_never_confirm_it_on_a_deposed_leader() {
    let (cluster, network, leader, _) = start().await;
    let followers = cluster.others(leader);
    let old = connect(&cluster.nodes[leader]);
    let other = connect(&cluster.nodes[followers[0]]);
    append(&other, batch("t", "first")).await.unwrap();
    sleep(Duration::from_millis(500)).await;

    network.hold_answers(|caller, _| caller == leader);
    let unanswered = append(&old, batch("other", "x"));
    let depose_and_read = async {
        sleep(Duration::from_millis(40)).await;
        network.refuse(|caller, callee| caller == leader || callee == leader);
        let second = produced("p", 0, batch("t", "second"));
        wait_until("a failover", async || append(&other, second.clone()).await.is_ok()).await;

        let release_the_answers = async {
            for &follower in &followers {
                sleep(Duration::from_millis(20)).await;
                network.delay_answers(|_, callee| callee == follower, Duration::ZERO);
            }
            sleep(Duration::from_millis(200)).await;
            network.heal();
        };
        let mut old = old.clone();
        tokio::join!(old.read(from("t", 0)), release_the_answers).0
    };
    let (_, page) = tokio::join!(unanswered, depose_and_read);
    assert_eq!(words(&page.unwrap().into_inner().records), "first second");
}
