//! Fetch sessions: a request and its answer name only the partitions that have changed.

use cluster_tests::kafka::code::*;
use cluster_tests::kafka::*;
use cluster_tests::{Cluster, wait_for};
use kafka_protocol::messages::fetch_request::ForgottenTopic;
use kafka_protocol::messages::*;

use super::start;

const PARTITIONS: usize = 50;

struct Session {
    node: Connection,
    id: i32,
    epoch: i32,
}

/// A session of all the partitions of `t`, which are empty. It is on a follower if there is one.
async fn open(size: usize) -> (Cluster, Session) {
    let (cluster, mut node) = start(size).await;
    cluster.run(&format!("topic update t --partitions {PARTITIONS}"), "").await.ok();
    let full =
        node.call(11, &fetch_request("t", &[0; PARTITIONS]).with_session_epoch(0)).await.unwrap();
    assert_eq!(full.responses[0].partitions.len(), PARTITIONS);
    assert_ne!(full.session_id, 0);
    (cluster, Session { node, id: full.session_id, epoch: 0 })
}

fn waiting() -> FetchRequest {
    FetchRequest::default().with_min_bytes(1).with_max_wait_ms(30_000)
}

impl Session {
    /// For each partition in the answer: its number, and how many records it has or its error.
    async fn fetch(&mut self, request: FetchRequest) -> Vec<(i32, Result<usize, i16>)> {
        self.epoch += 1;
        let request = request.with_session_id(self.id).with_session_epoch(self.epoch);
        let answer = self.node.call(11, &request).await.unwrap();
        assert_eq!((answer.error_code, answer.session_id), (NONE, self.id));
        let partitions = answer.responses.iter().flat_map(|topic| &topic.partitions);
        Vec::from_iter(partitions.map(|partition| match partition.error_code {
            NONE => (partition.partition_index, Ok(records(partition).len())),
            code => (partition.partition_index, Err(code)),
        }))
    }
}

#[tokio::test]
async fn a_waiting_fetch_wakes_with_only_the_partition_that_has_changed() {
    let (cluster, mut session) = open(3).await;
    assert_eq!(session.fetch(FetchRequest::default()).await, []);
    let (fetched, appended) =
        tokio::join!(session.fetch(waiting()), cluster.run("append t --partition 0", "a\nb"));
    appended.ok();
    assert_eq!(fetched, [(0, Ok(2))]);

    cluster.run("append t --partition 37", "c").await.ok();
    assert_eq!(session.fetch(fetch_request("t", &[2])).await, [(37, Ok(1))]);
}

#[tokio::test]
async fn a_forgotten_partition_is_served_again_only_once_it_is_named_again() {
    let (cluster, mut session) = open(1).await;
    cluster.run("append t --partition 0", "a").await.ok();
    let forgotten = ForgottenTopic::default().with_topic(text("t").into()).with_partitions(vec![0]);
    assert_eq!(
        session.fetch(FetchRequest::default().with_forgotten_topics_data(vec![forgotten])).await,
        []
    );
    assert_eq!(session.fetch(fetch_request("t", &[0])).await, [(0, Ok(1))]);
}

#[tokio::test]
async fn a_session_hears_of_a_truncation_and_a_deletion() {
    let (cluster, mut session) = open(1).await;
    cluster.run("append t --partition 3", "a\nb").await.ok();
    cluster.run("topic truncate t --partition 3 --before 1 --yes", "").await.ok();
    assert_eq!(session.fetch(waiting()).await, [(3, Err(OFFSET_OUT_OF_RANGE))]);
    cluster.run("topic delete t --yes", "").await.ok();
    let all_unknown = Vec::from_iter(
        (0..PARTITIONS as i32).map(|number| (number, Err(UNKNOWN_TOPIC_OR_PARTITION))),
    );
    assert_eq!(session.fetch(waiting()).await, all_unknown);
}

#[tokio::test]
async fn a_session_outlives_a_failover() {
    let (mut cluster, mut session) = open(3).await;
    let leader = cluster.leader().await;
    cluster.nodes[leader].kill();
    // With no leader, this may fail for every partition.
    session.fetch(FetchRequest::default()).await;
    cluster.run("append t --partition 9", "a").await.ok();
    wait_for("the record", async || {
        session.fetch(waiting()).await.contains(&(9, Ok(1))).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_wrong_epoch_and_another_connections_session_are_refused() {
    let (cluster, mut session) = open(1).await;
    let with_epoch =
        |epoch| FetchRequest::default().with_session_id(session.id).with_session_epoch(epoch);
    let mut other = Connection::to(&cluster.nodes[0]).await;
    assert_eq!(
        other.call(11, &with_epoch(1)).await.unwrap().error_code,
        FETCH_SESSION_ID_NOT_FOUND
    );
    assert_eq!(
        session.node.call(11, &with_epoch(2)).await.unwrap().error_code,
        INVALID_FETCH_SESSION_EPOCH
    );
}
