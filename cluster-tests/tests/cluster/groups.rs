//! Consumer groups' positions.

use cluster_tests::{Cluster, wait_until};
use raftlog_client::Reason;

/// The topic `t` has five records, and the group `g` has read two.
async fn with_a_group(size: usize) -> Cluster {
    let cluster = Cluster::of(size).start().await;
    cluster.run("append t", "a\nb\nc\nd\ne\n").await.ok();
    assert_eq!(cluster.run("read t --group g --count 2", "").await.ok(), "a\nb\n");
    cluster
}

#[tokio::test]
async fn a_position_does_not_move_past_what_could_not_be_printed() {
    let cluster = with_a_group(1).await;
    let mut unwritable = cluster.command("read t --group g");
    let status = unwritable.stdout(std::fs::File::create("/dev/full").unwrap()).status().unwrap();
    assert_eq!(status.code(), Some(1));
    assert_eq!(cluster.client().fetch_offset("g", "t").await.unwrap(), Some(2));
}

#[tokio::test]
async fn a_position_outlives_a_failover() {
    let mut cluster = with_a_group(3).await;
    let leader = cluster.leader().await;
    cluster.nodes[leader].kill();
    assert_eq!(cluster.run("read t --group g --count 1", "").await.ok(), "c\n");
    cluster.start_all().await;
    assert_eq!(cluster.nodes[leader].client().fetch_offset("g", "t").await.unwrap(), Some(3));
}

#[tokio::test]
async fn a_groups_lag_is_shown_by_the_command_and_the_metrics() {
    let cluster = with_a_group(1).await;
    let listed =
        serde_json::json!([{ "group": "g", "topic": "t", "offset": 2, "end_offset": 5, "lag": 3 }]);
    assert_eq!(cluster.run("groups --json", "").await.json(), listed);
    let lag = cluster.nodes[0].metric(r#"raftlog_group_lag_records{group="g",topic="t"}"#).await;
    assert_eq!(lag, Some(3.0));
}

#[tokio::test]
async fn a_position_can_be_anywhere_in_its_topic_but_nowhere_else() {
    let cluster = with_a_group(2).await;
    let follower = cluster.follower().await;
    let client = cluster.nodes[follower].client();
    for (topic, offset, reason) in
        [("t", 6, Reason::OffsetOutOfRange), ("absent", 0, Reason::TopicNotFound)]
    {
        let refusal = client.commit_offset("g", topic, offset).await.unwrap_err();
        assert_eq!(refusal.reason(), Some(reason));
    }
    client.commit_offset("g", "t", 1).await.unwrap();
    assert_eq!(client.fetch_offset("g", "t").await.unwrap(), Some(1));
    assert_eq!(client.fetch_offset("other", "t").await.unwrap(), None);
}

#[tokio::test]
async fn a_reader_is_told_when_retention_has_passed_its_position() {
    let mut cluster = with_a_group(1).await;
    let client = cluster.client();
    cluster.roll().await;
    cluster.nodes[0].configure("retention.max_size = '1MB'").await;
    wait_until("a trim", async || client.describe_topic("t").await.unwrap().first_offset == 5)
        .await;
    cluster.run("append t", "f").await.ok();
    assert_eq!(client.fetch_offset("g", "t").await.unwrap(), Some(2));
    let overtaken = cluster.run("read t --group g", "").await;
    assert!(
        overtaken.ok() == "f\n" && overtaken.stderr.contains("deleted 3 records"),
        "{overtaken:?}"
    );
}
