//! Readers of old records make way for appends, and for nothing else.

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, wait_until};

use crate::on_volumes;

#[tokio::test]
async fn a_cold_reader_is_held_back_only_beside_appends() {
    let (volumes, mut cluster) = on_volumes(Cluster::of(1)).await;
    cluster.fill("t", 40).await;
    let node = &mut cluster.nodes[0];
    let expected = node.records("t").await;
    for (rate, is_appending, is_held_back) in
        [("8MiB", false, false), ("none", true, false), ("8MiB", true, true), ("auto", true, true)]
    {
        // A new mount has an empty cache, and a slow scrub leaves it so.
        node.stop().await;
        volumes[0].restore_power(node);
        node.configure(&format!("storage.cold_read_rate = '{rate}'\nscrub.rate = '1KiB'")).await;
        node.start();
        node.client().topics().await.unwrap();
        let log = connect(node);
        let appends = async {
            loop {
                append(&log, batch("live", "x")).await.unwrap();
            }
        };
        if !is_appending {
            // The start has flushes of its own, of which a marker is the last.
            wait_until("the marker to be long flushed", async || {
                let status = node.client().status().await.unwrap();
                status.nodes[0].disk.is_some_and(|disk| disk.flushed_ago_us > Some(500_000))
            })
            .await;
        }
        tokio::select! {
            records = node.records("t") => assert!(records == expected),
            () = appends, if is_appending => {}
        }
        let paused = node.metric("raftlog_cold_read_pause_seconds_total").await.unwrap();
        assert_eq!(paused > 0.0, is_held_back, "{rate}, {is_appending}: {paused}");
    }
}
