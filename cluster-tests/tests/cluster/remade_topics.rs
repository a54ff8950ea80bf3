//! An acknowledged record is in the topic that its writer meant.

use std::io::Write;
use std::process::Stdio;

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Process, wait_until};
use raftlog_client::Reason;

async fn remake(cluster: &Cluster, partitions: Option<u32>) {
    cluster.run("topic delete t --yes", "").await.ok();
    if let Some(partitions) = partitions {
        cluster.run(&format!("topic create t --partitions {partitions}"), "").await.ok();
    }
}

async fn records_in_all_topics(cluster: &Cluster) -> u64 {
    cluster.client().topics().await.unwrap().iter().map(|topic| topic.end_offset).sum()
}

#[tokio::test]
async fn a_partitioned_producer_fails_once_its_topic_has_been_deleted() {
    let cluster = Cluster::of(3).start().await;
    let through_a_follower = cluster.nodes[cluster.follower().await].client();
    cluster.run("topic create t --partitions 4", "").await.ok();
    for partitions in [Some(3), Some(8), None] {
        let producer = through_a_follower.partitioned_producer("t").await.unwrap();
        producer.send(keyed("0", "")).await.unwrap().1.await.unwrap();
        remake(&cluster, partitions).await;
        for key in 0..20 {
            let sent = async { producer.send(keyed(&key.to_string(), "")).await?.1.await };
            assert_eq!(sent.await.unwrap_err().reason(), Some(Reason::TopicNotFound));
        }
        assert_eq!(records_in_all_topics(&cluster).await, 0);
    }
}

#[tokio::test]
async fn a_partitioned_producer_that_created_its_topic_keeps_to_it() {
    let cluster = Cluster::of(1).start().await;
    let producer = cluster.client().partitioned_producer("t").await.unwrap();
    producer.send(keyed("0", "")).await.unwrap().1.await.unwrap();
    remake(&cluster, Some(3)).await;
    let sent = async { producer.send(keyed("0", "")).await?.1.await };
    assert_eq!(sent.await.unwrap_err().reason(), Some(Reason::TopicNotFound));
    assert_eq!(records_in_all_topics(&cluster).await, 0);
}

#[tokio::test]
async fn the_append_command_fails_once_its_topic_has_been_made_again() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("topic create t --partitions 4", "").await.ok();
    let mut writer = Process::spawn(cluster.command("append t --key k").stdin(Stdio::piped()));
    let mut input = writer.take_stdin();
    input.write_all(b"before\n").unwrap();
    wait_until("the record", async || records_in_all_topics(&cluster).await == 1).await;
    remake(&cluster, Some(3)).await;
    input.write_all(b"after\n").unwrap();
    drop(input);
    writer.finish().await.assert_failed(1, "has been deleted");
    assert_eq!(records_in_all_topics(&cluster).await, 0);
}

#[tokio::test]
async fn no_append_creates_a_topic_under_the_name_of_a_missing_partition() {
    let cluster = Cluster::of(1).start().await;
    let log = connect(&cluster.nodes[0]);
    cluster.run("topic create t --partitions 4", "").await.ok();
    for partitions in [Some(2), None] {
        remake(&cluster, partitions).await;
        assert_eq!(failure(append(&log, batch("t#3", "x")).await).reason(), Reason::TopicNotFound);
    }
    append(&log, batch("issue#3", "x")).await.unwrap();
    cluster.run("topic create t#3", "").await.ok();
    append(&log, batch("t#3", "x")).await.unwrap();
}
