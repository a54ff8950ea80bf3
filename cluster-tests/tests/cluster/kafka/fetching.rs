//! Fetch and ListOffsets: where a consumer begins, and how long it waits.

use std::time::Duration;

use bytes::Buf;
use cluster_tests::Cluster;
use cluster_tests::kafka::code::*;
use cluster_tests::kafka::*;
use kafka_protocol::messages::*;
use kafka_protocol::records::Record;
use tokio::time::timeout;

use super::{EARLIEST, offset_at, start, words};

#[tokio::test]
async fn a_time_finds_the_first_retained_record_whose_event_time_is_no_earlier() {
    let (cluster, mut node) = start(1).await;
    let far_ahead = 1 << 50;
    for times in [vec![100; 20_000], vec![300, 200], vec![far_ahead], vec![400]] {
        let records = times.into_iter().map(|timestamp| Record { timestamp, ..record("") });
        node.produce("t", batch(NO_PRODUCER, records)).await.unwrap();
    }
    cluster.run("clean", "").await.ok();
    for (time_ms, found) in
        [(0, (0, 100)), (101, (20_000, 300)), (301, (20_002, far_ahead)), (far_ahead + 1, (-1, -1))]
    {
        assert_eq!(offset_at(&mut node, time_ms).await, found, "at {time_ms}");
    }
    cluster.run("topic truncate t --before 20003 --yes", "").await.ok();
    assert_eq!(offset_at(&mut node, 301).await, (20_003, 400));
}

#[tokio::test]
async fn a_truncation_moves_the_earliest_offset_that_can_be_fetched() {
    let (cluster, mut node) = start(1).await;
    node.produce("t", words(NO_PRODUCER, "a b c")).await.unwrap();
    cluster.run("topic truncate t --before 2 --yes", "").await.ok();
    assert_eq!(offset_at(&mut node, EARLIEST).await.0, 2);
    assert_eq!(node.fetch(&fetch_request("t", &[0])).await[0].error_code, OFFSET_OUT_OF_RANGE);
}

#[tokio::test]
async fn a_fetch_waits_for_enough_in_any_partition() {
    let (cluster, mut node) = start(3).await;
    cluster.run("topic update t --partitions 2", "").await.ok();
    let request = fetch_request("t", &[0, 0]).with_min_bytes(1000).with_max_wait_ms(30_000);
    node.send(11, &request).await.unwrap();
    cluster.run("append t --partition 1 --key kept", "little").await.ok();
    cluster.run("append t --partition 1 --key erased", "x".repeat(1000)).await.ok();
    let fetched =
        timeout(Duration::from_secs(20), node.receive::<FetchRequest>(11)).await.unwrap().unwrap();
    assert_eq!(
        Vec::from_iter(
            fetched.responses[0].partitions.iter().map(|partition| records(partition).len())
        ),
        [0, 2]
    );
}

/// The topic `t` has records at the offsets 0 and 1, and then a gap up to its end at 5.
async fn with_a_gap_at_the_end() -> (Cluster, Connection) {
    let (cluster, node) = start(1).await;
    cluster.run("append t --key kept", "a\nb").await.ok();
    cluster.run("append t --key erased", "c\nd\ne").await.ok();
    cluster.run("topic erase t --key erased --yes", "").await.ok();
    (cluster, node)
}

#[tokio::test]
async fn a_fetch_in_a_gap_at_the_end_gets_a_marker_that_its_client_does_not_deliver() {
    let (_cluster, mut node) = with_a_gap_at_the_end().await;
    // kafka-go's reader sends version 10, and delivers markers unless they are before its offset.
    for (version, offset) in [(11, 4), (10, 1)] {
        let mut response = node.call(version, &fetch_request("t", &[2])).await.unwrap();
        let gap = response.responses.remove(0).partitions.remove(0);
        let found =
            Vec::from_iter(records(&gap).iter().map(|marker| (marker.control, marker.offset)));
        assert_eq!(found, [(true, offset)]);
        let last_offset_delta = (&gap.records.unwrap()[23..]).get_i32();
        assert_eq!(offset + i64::from(last_offset_delta) + 1, gap.high_watermark);
    }
}

/// kafka-python 2.0 sends version 4, and delivers any marker.
#[tokio::test]
async fn a_fetch_of_version_4_in_a_gap_at_the_end_waits_for_the_next_record() {
    let (cluster, mut node) = with_a_gap_at_the_end().await;
    let waiting = fetch_request("t", &[2]).with_min_bytes(1).with_max_wait_ms(60_000);
    let (response, appended) = tokio::join!(node.call(4, &waiting), cluster.run("append t", "f"));
    appended.ok();
    let after_the_gap = records(&response.unwrap().responses[0].partitions[0]);
    assert_eq!(Vec::from_iter(after_the_gap.iter().map(|record| record.offset)), [5]);
}

#[tokio::test]
async fn partitions_take_turns_when_only_one_record_fits() {
    let (cluster, mut node) = start(1).await;
    cluster.run("topic update t --partitions 2", "").await.ok();
    for partition in 0..2 {
        cluster.run(&format!("append t --partition {partition}"), "a\nb").await.ok();
    }
    let mut served = Vec::new();
    for _ in 0..2 {
        let fetched = node.fetch(&fetch_request("t", &[0, 0]).with_max_bytes(1)).await;
        served.push(Vec::from_iter(fetched.iter().map(|partition| records(partition).len())));
    }
    served.sort();
    assert_eq!(served, [[0, 1], [1, 0]]);
}

#[tokio::test]
async fn consumers_that_together_want_more_than_the_readers_budget_all_get_records() {
    let (cluster, _) = start(1).await;
    cluster.run("topic update t --partitions 16", "").await.ok();
    for partition in 0..16 {
        cluster.run(&format!("append t --partition {partition}"), "x".repeat(900_000)).await.ok();
    }
    let consume = async |_| {
        let fetched =
            Connection::to(&cluster.nodes[0]).await.fetch(&fetch_request("t", &[0; 16])).await;
        assert!(fetched.iter().all(|partition| partition.error_code == NONE));
        assert!(fetched.iter().any(|partition| !records(partition).is_empty()));
    };
    futures_util::future::join_all((0..12).map(consume)).await;
}
