//! Wall clocks that jump, or are wrong.

use std::time::Duration;

use cluster_tests::faults::Clock;
use cluster_tests::rocketmq::pb::Code;
use cluster_tests::rocketmq::pb::transaction_end::Resolution::Commit;
use cluster_tests::rocketmq::{RocketMq, in_transaction, message, next_check};
use cluster_tests::{Cluster, TEST_TIMEOUT};

/// Several rounds of retention.
const A_WHILE: Duration = Duration::from_millis(1500);

#[tokio::test]
async fn a_wall_clock_that_jumps_by_a_year_does_no_harm() {
    let mut cluster = Cluster::of(3).set("retention.max_age=1h").build();
    let clock = Clock::of(&mut cluster.nodes);
    cluster.start_all().await;
    let term = cluster.client().status().await.unwrap().term;
    for jump in ["+0", "+365d", "-365d"] {
        clock.shift(jump);
        // Each node holds on to the others' old time until it greets them again.
        tokio::time::sleep(A_WHILE).await;
        cluster.run("append t", jump).await.ok();
    }
    assert_eq!(cluster.client().status().await.unwrap().term, term);

    cluster.kill_all();
    clock.shift("+730d");
    cluster.start_all().await;
    tokio::time::sleep(A_WHILE).await;
    let times: Vec<i64> =
        cluster.nodes[0].records("t").await.iter().map(|record| record.timestamp_ms).collect();
    assert!(times[1] - times[0] >= 365 * 86_400_000 && times[2] == times[1], "{times:?}");
}

#[tokio::test]
async fn a_followers_clock_neither_delivers_early_nor_refuses_a_delay() {
    let mut cluster = Cluster::of(3).set("leader.preferred=n1").build();
    let clock = Clock::of(&mut cluster.nodes[1..2]);
    cluster.start_all().await;
    cluster_tests::wait_until("n1 to lead", async || cluster.leader().await == 0).await;
    for jump in ["-365d", "+365d"] {
        clock.shift(jump);
        cluster
            .run(&format!("append t --delay 1h --endpoints {}", cluster.nodes[1].address), "x")
            .await
            .ok();
    }
    tokio::time::sleep(A_WHILE).await;
    assert_eq!(cluster.nodes[1].records("t").await, []);
}

#[tokio::test]
async fn a_clock_that_is_far_from_its_peers_is_named_in_the_verdict_and_the_log() {
    let mut cluster = Cluster::of(3).build();
    let clock = Clock::of(&mut cluster.nodes[2..]);
    clock.shift("+600");
    cluster.start_all().await;
    let finding = "the clock of n3 is 10m ahead of the others";
    for node in &cluster.nodes {
        let verdict = async || node.client().status().await.unwrap().verdict;
        cluster_tests::wait_until(finding, async || verdict().await.contains(finding)).await;
        node.expect_warning(finding).await;
    }
}

#[tokio::test]
async fn a_delay_is_measured_on_the_clusters_clock_and_not_on_the_clients() {
    let mut cluster = Cluster::of(1).build();
    let clock = Clock::of(&mut cluster.nodes);
    clock.shift("+365d");
    cluster.start_all().await;
    cluster.run("append t --delay 1h", "later").await.ok();
    cluster.run("append t --delay 1s", "soon").await.ok();
    let delivered = cluster.nodes[0].local_records("t", 1).await;
    assert_eq!(cluster_tests::grpc::words(&delivered), "soon");
}

#[tokio::test]
async fn a_transaction_that_came_while_the_clock_was_ahead_is_still_asked_about() {
    let mut cluster = Cluster::of(1).with_rocketmq().build();
    let clock = Clock::of(&mut cluster.nodes);
    clock.shift("+365d");
    cluster.start_all().await;
    let port = RocketMq::connect(&cluster.nodes[0]);
    port.send(vec![message("t", "open", "x", in_transaction)]).await.unwrap();
    clock.shift("+0");
    let mut stream = port.telemetry(&["t"]).await.unwrap();
    let asked = tokio::time::timeout(TEST_TIMEOUT, next_check(&mut stream)).await.unwrap();
    assert_eq!(asked.unwrap().0, "open");
}

#[tokio::test]
async fn a_clock_that_jumps_ahead_ends_no_open_transaction() {
    let mut cluster = Cluster::of(1).with_rocketmq().build();
    let clock = Clock::of(&mut cluster.nodes);
    cluster.start_all().await;
    let port = RocketMq::connect(&cluster.nodes[0]);
    let sent = port.send(vec![message("t", "open", "x", in_transaction)]).await.unwrap();
    clock.shift("+365d");
    tokio::time::sleep(A_WHILE).await;
    let ended = port.end("t", "open", &sent.entries[0].transaction_id, Commit).await;
    assert_eq!(ended.unwrap(), Code::Ok);
}

#[tokio::test]
async fn a_leaders_clock_that_strays_neither_delivers_nor_stamps() {
    let mut cluster = Cluster::of(3).set("leader.preferred=n1").build();
    let clock = Clock::of(&mut cluster.nodes[..1]);
    cluster.start_all().await;
    cluster.run("append later --delay 1h", "x").await.ok();
    for (jump, is_restarted) in
        [("+365d", false), ("+730d", true), ("-365d", false), ("-730d", true)]
    {
        clock.shift(jump);
        if is_restarted {
            cluster.nodes[0].kill();
            cluster.nodes[0].start();
        }
        cluster_tests::wait_until("n1 to lead", async || cluster.leader().await == 0).await;
        let topic = format!("t{jump}");
        cluster.run(&format!("append {topic} --delay 100ms"), "soon").await.ok();
        cluster.run(&format!("append {topic}"), "now").await.ok();
        let now_ms = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
        for record in cluster.nodes[1].local_records(&topic, 2).await {
            assert!(record.timestamp_ms.abs_diff(now_ms) < 60_000, "{jump}: {record:?}");
        }
    }
    assert_eq!(cluster.nodes[1].records("later").await, []);
}
