//! Wall clocks that jump.

use std::time::Duration;

use cluster_tests::Cluster;
use cluster_tests::faults::Clock;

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
        cluster.run("append t", jump).await.ok();
        tokio::time::sleep(A_WHILE).await;
    }
    assert_eq!(cluster.client().status().await.unwrap().term, term);

    cluster.nodes.iter_mut().for_each(|node| node.kill());
    clock.shift("+730d");
    cluster.start_all().await;
    tokio::time::sleep(A_WHILE).await;
    let times: Vec<i64> =
        cluster.nodes[0].records("t").await.iter().map(|it| it.timestamp_ms).collect();
    assert!(times[1] - times[0] >= 365 * 86_400_000 && times[2] == times[1], "{times:?}");
}

#[tokio::test]
async fn a_followers_clock_neither_delivers_early_nor_refuses_a_delay() {
    let mut cluster = Cluster::of(3).set("leader.preferred=n1").build();
    let clock = Clock::of(&mut cluster.nodes[1..]);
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
