//! A node whose folder was wiped or put back from a copy returns under a new id.

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, wait_until};

#[tokio::test]
async fn every_node_in_turn_comes_back_from_a_wiped_folder() {
    let mut cluster = Cluster::of(3).start().await;
    let expected = cluster.fill_segments().await;
    let cluster_id = cluster.client().status().await.unwrap().cluster_id;
    for node in 0..3 {
        cluster.nodes[node].wipe();
        cluster.nodes[node].start();
        cluster.nodes[node].wait_until_it_votes().await;
        assert!(cluster.nodes[node].records("t").await == expected);
    }
    let status = cluster.client().status().await.unwrap();
    assert_eq!((status.cluster_id, status.nodes.len()), (cluster_id, 3));
    cluster.nodes[0].kill();
    cluster.run("append t", "two new nodes are a majority").await.ok();
}

#[tokio::test]
async fn a_wiped_node_does_not_help_to_elect_one_that_lacks_a_record() {
    let mut cluster = Cluster::of(3).start().await;
    let leader = cluster.leader().await;
    let [wiped, behind] = cluster.others(leader)[..] else { unreachable!() };
    cluster.nodes[behind].kill();
    cluster.run("append t", "precious").await.ok();
    cluster.nodes[leader].kill();
    cluster.nodes[wiped].wipe();
    [wiped, behind].iter().for_each(|&node| cluster.nodes[node].start());
    cluster.nodes[wiped].expect_warning("waiting for a leader").await;
    cluster.run("append t --timeout 3s", "usurper").await.assert_failed(1, "gave up");
    cluster.start_all().await;
    assert_eq!(words(&cluster.nodes[wiped].records("t").await), "precious");
}

#[tokio::test]
async fn an_outdated_copy_rejoins_under_a_new_id_even_if_its_id_was_replaced_long_ago() {
    let mut cluster = Cluster::of(3).start().await;
    let leader = cluster.leader().await;
    let term = cluster.client().status().await.unwrap().term;
    let follower = cluster.others(leader)[0];
    let node = &mut cluster.nodes[follower];
    let first_copy = node.copy_folder().await;
    node.start();
    node.client().topics().await.unwrap();
    let copies = [first_copy, node.copy_folder().await];
    node.start();
    for (round, copy) in (1..).zip(copies) {
        cluster.run("append t", "x").await.ok();
        let node = &mut cluster.nodes[follower];
        node.records("t").await;
        wait_until("the leader to know", async || {
            let lag = format!(
                r#"raftlog_follower_lag_entries{{follower="{}"}}"#,
                cluster.nodes[follower].name
            );
            cluster.nodes[leader].metric(&lag).await == Some(0.0)
        })
        .await;
        let node = &mut cluster.nodes[follower];
        node.put_back(copy);
        node.start();
        node.wait_for_count("reopens", 1).await;
        node.wait_until_it_votes().await;
        assert_eq!(node.records("t").await.len(), round);
    }
    assert_eq!(cluster.client().status().await.unwrap().term, term);
    assert!(cluster.nodes[leader].log().lines().count() < 60, "the leader spun");
}

#[tokio::test]
async fn an_outdated_copy_stops_voting_even_if_its_leader_has_no_majority_without_it() {
    let mut cluster = Cluster::of(3).start().await;
    let leader = cluster.leader().await;
    let [outdated, behind] = cluster.others(leader)[..] else { unreachable!() };
    let copy = cluster.nodes[outdated].copy_folder().await;
    cluster.start_all().await;
    cluster.nodes[behind].kill();
    cluster.run("append t", "precious").await.ok();
    cluster.nodes[outdated].put_back(copy);
    cluster.nodes[outdated].start();
    cluster.nodes[outdated].wait_for_count("reopens", 1).await;

    cluster.nodes[leader].kill();
    cluster.nodes[behind].start();
    cluster.run("append t --timeout 3s", "usurper").await.assert_failed(1, "gave up");
    cluster.start_all().await;
    assert_eq!(words(&cluster.nodes[outdated].records("t").await), "precious");
}
