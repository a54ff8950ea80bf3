//! The table of positions makes room by itself. The tests of the `state` crate have the rules.

use cluster_tests::kafka::{Connection, text};
use cluster_tests::{Cluster, wait_until};
use kafka_protocol::messages::OffsetCommitRequest;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};

/// Each commit has 2 MB of metadata, so nine groups fill the table. Returns whether it was taken.
async fn commits(node: &mut Connection, group: &str) -> bool {
    let position = |number| {
        OffsetCommitRequestPartition::default()
            .with_partition_index(number)
            .with_committed_metadata(Some("m".repeat(4000).into()))
    };
    let topic = OffsetCommitRequestTopic::default()
        .with_name(text("wide").into())
        .with_partitions((0..500).map(position).collect());
    let request = OffsetCommitRequest::default()
        .with_group_id(text(group).into())
        .with_generation_id_or_member_epoch(-1)
        .with_topics(vec![topic]);
    node.call(7, &request).await.unwrap().topics[0].partitions[0].error_code == 0
}

#[tokio::test]
async fn abandoned_kafka_groups_make_room_once_they_are_old_enough() {
    let mut cluster = Cluster::of(1).with_kafka().start().await;
    cluster.run("topic create wide --partitions 500", "").await.ok();
    let client = cluster.client();
    client.commit_offset("billing", "wide", 0).await.unwrap();
    let mut node = Connection::to(&cluster.nodes[0]).await;
    for group in 0..9 {
        assert!(commits(&mut node, &group.to_string()).await);
    }
    assert!(!commits(&mut node, "new").await);
    assert!(commits(&mut node, "0").await);
    let verdict = async || client.status().await.unwrap().verdict;
    wait_until("the verdict", async || verdict().await.contains("positions are short of room"))
        .await;

    cluster.nodes[0].configure("groups.expire_after = '200ms'").await;
    wait_until("room", async || commits(&mut node, "new").await).await;
    assert_eq!(client.fetch_offset("1", "wide").await.unwrap(), None);
    for kept in ["billing", "0", "8"] {
        assert_eq!(client.fetch_offset(kept, "wide").await.unwrap(), Some(0), "{kept}");
    }
}
