//! The stated bound on memory holds under a cgroup.

use std::time::Duration;

use cluster_tests::Cluster;
use cluster_tests::cgroup::MemoryLimit;
use cluster_tests::grpc::*;
use futures_util::future::join_all;
use raftlog_proto::v1::AppendRequest;

#[tokio::test]
async fn a_leader_stays_within_512_mib_beside_stalled_readers_and_a_flood_of_appends() {
    let limit = MemoryLimit::of_mib(512);
    let mut cluster = Cluster::of(3).set("leader.preferred=n1").build();
    cluster.nodes[0].start();
    limit.apply_to(&mut cluster.nodes[0]);
    cluster.start_all().await;
    cluster_tests::wait_until("n1 to lead", async || cluster.leader().await == 0).await;
    cluster.fill_segments().await;
    let before = cluster.leader_and_term().await;

    let _stalled = stalled_readers(&cluster.nodes[0], "t", 5000).await;
    // Each stream fills its window, which makes 1.2 GiB in all.
    let request = batch_of("flood", vec![vec![1; 2 << 20].into()]);
    let flood = async |mut log: Log, request: AppendRequest| {
        let mut answers = log.append_stream(tokio_stream::iter([request])).await?.into_inner();
        answers.message().await
    };
    let mut streams = Vec::new();
    for _ in 0..60 {
        let log = connect(&cluster.nodes[0]);
        streams.extend((0..20).map(|_| flood(log.clone(), request.clone())));
    }
    tokio::time::timeout(Duration::from_secs(8), join_all(streams)).await.ok();

    let node = &mut cluster.nodes[0];
    assert!(node.is_running(), "the kernel has killed it");
    assert!(node.count("connections_closed_for_memory").await > 0);
    cluster.run("append after", "x").await.ok();
    assert_eq!(cluster.leader_and_term().await, before);
}
