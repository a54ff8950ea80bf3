//! Kafka's settings, and its special numbers and names.

use cluster_tests::bucket::Minio;
use cluster_tests::kafka::code::*;
use cluster_tests::kafka::*;
use cluster_tests::{Cluster, wait_for, wait_until};
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::*;
use kafka_protocol::records::{Record, TimestampType};
use raftlog_client::Start;
use serde_json::json;

use super::{EARLIEST, offset_at, start, words};

const SET_ON_TOPIC: i8 = 1;

/// `settings` has words such as `retention.ms=5`.
fn new_topic(name: &str, settings: &str) -> CreatableTopic {
    let config = |word: &str| {
        let (name, value) = word.split_once('=').unwrap();
        CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
    };
    CreatableTopic::default()
        .with_name(text(name).into())
        .with_num_partitions(-1)
        .with_replication_factor(-1)
        .with_configs(settings.split_whitespace().map(config).collect())
}

async fn create_all(node: &mut Connection, topics: Vec<CreatableTopic>) -> Vec<i16> {
    let response = node.call(4, &CreateTopicsRequest::default().with_topics(topics)).await;
    response.unwrap().topics.iter().map(|topic| topic.error_code).collect()
}

async fn create(node: &mut Connection, name: &str, settings: &str) {
    assert_eq!(create_all(node, vec![new_topic(name, settings)]).await, [NONE]);
}

async fn describe(node: &mut Connection, name: &str) -> Vec<DescribeConfigsResourceResult> {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(TOPIC_RESOURCE)
        .with_resource_name(text(name));
    let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
    node.call(2, &request).await.unwrap().results.remove(0).configs
}

/// The settings that are set on the topic, as [`new_topic`] takes them.
async fn settings_of(node: &mut Connection, name: &str) -> String {
    let mut configs = describe(node, name).await;
    configs.retain(|config| config.config_source == SET_ON_TOPIC);
    let words = configs.into_iter().map(|set| format!("{}={}", set.name, set.value.unwrap()));
    Vec::from_iter(words).join(" ")
}

#[tokio::test]
async fn settings_read_back_as_given_until_another_protocol_changes_them() {
    let (mut cluster, mut node) = start(1).await;
    let settings = "cleanup.policy=delete,compact retention.ms=5000 segment.ms=600000";
    create(&mut node, "s", settings).await;
    cluster.nodes[0].kill();
    cluster.start_all().await;
    let mut node = Connection::to(&cluster.nodes[0]).await;
    assert_eq!(settings_of(&mut node, "s").await, settings);
    cluster.run("topic update s --node-retention --yes", "").await.ok();
    assert_eq!(settings_of(&mut node, "s").await, "segment.ms=600000");
}

#[tokio::test]
async fn the_deadline_and_the_local_age_are_the_same_by_either_protocol() {
    let (cluster, mut node) = start(1).await;
    create(&mut node, "s", "local.retention.ms=7000 max.compaction.lag.ms=5000").await;
    for (flags, times, described) in [
        ("--compact", json!([5000, 7000]), "local.retention.ms=7000 max.compaction.lag.ms=5000"),
        (
            "--compact-within 9s --local-age forever",
            json!([9000, i64::MAX]),
            "local.retention.ms=-1 max.compaction.lag.ms=9000",
        ),
        ("--compact-within none --local-age none", json!([null, null]), ""),
    ] {
        cluster.run(&format!("topic update s {flags}"), "").await.ok();
        let topic = cluster.run("topic describe s --json", "").await.json();
        assert_eq!(json!([topic["compact_within_ms"], topic["local_age_ms"]]), times, "{flags}");
        let expected = format!("cleanup.policy=compact delete.retention.ms=86400000 {described}");
        assert_eq!(settings_of(&mut node, "s").await, expected.trim_end(), "{flags}");
    }
}

#[tokio::test]
async fn remote_storage_is_refused_without_a_bucket() {
    let (_cluster, mut node) = start(1).await;
    let tiered = new_topic("s", "remote.storage.enable=true");
    assert_eq!(create_all(&mut node, vec![tiered]).await, [INVALID_CONFIG]);
}

#[tokio::test]
async fn with_a_bucket_every_topic_has_remote_storage_by_age_and_none_by_size() {
    let minio = Minio::start().await;
    let cluster = Cluster::of(1).with_kafka().with_bucket(&minio.access).start().await;
    let mut node = Connection::to(&cluster.nodes[0]).await;
    let topics = vec![
        new_topic("plain", ""),
        new_topic("by-age", "remote.storage.enable=true local.retention.ms=1000"),
        new_topic("by-size", "remote.storage.enable=true local.retention.bytes=1000"),
    ];
    assert_eq!(create_all(&mut node, topics).await, [NONE, NONE, INVALID_CONFIG]);
    let defaults = describe(&mut node, "plain").await;
    for (name, value) in [("remote.storage.enable", "true"), ("local.retention.ms", "86400000")] {
        let config = defaults.iter().find(|config| config.name == text(name)).unwrap();
        assert_eq!(config.value, Some(text(value)));
    }
}

#[tokio::test]
async fn the_nodes_age_limit_holds_for_a_topic_that_sets_only_a_size() {
    let cluster = Cluster::of(1).with_kafka().set("retention.max_age=1s").start().await;
    let mut node = Connection::to(&cluster.nodes[0]).await;
    create(&mut node, "kept", "retention.ms=-1").await;
    create(&mut node, "t", "retention.bytes=-1").await;
    for topic in ["kept", "t"] {
        assert_eq!(node.produce(topic, words(NO_PRODUCER, "a")).await, Ok(0));
    }
    wait_until("the record to expire", async || offset_at(&mut node, EARLIEST).await.0 == 1).await;
    assert_eq!(cluster.run("read kept", "").await.ok(), "a\n");
}

#[tokio::test]
async fn a_batch_that_breaks_a_topics_setting_is_refused() {
    let (_cluster, mut node) = start(1).await;
    let fitting = batch(NO_PRODUCER, [record(vec![0; 1000])]);
    create(&mut node, "small", &format!("max.message.bytes={}", fitting.len())).await;
    assert_eq!(node.produce("small", fitting).await, Ok(0));
    assert_eq!(
        node.produce("small", batch(NO_PRODUCER, [record(vec![0; 1001])])).await,
        Err(MESSAGE_TOO_LARGE)
    );

    create(&mut node, "keyed", "cleanup.policy=compact").await;
    assert_eq!(node.produce("keyed", words(NO_PRODUCER, "keyless")).await, Err(INVALID_RECORD));

    let limits = "message.timestamp.before.max.ms=3600000 message.timestamp.after.max.ms=3600000";
    create(&mut node, "timely", limits).await;
    let now_ms = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    let no_time = -1;
    for (timestamp, outcome) in [
        (now_ms, Ok(0)),
        (1, Err(INVALID_TIMESTAMP)),
        (1 << 50, Err(INVALID_TIMESTAMP)),
        (no_time, Ok(1)),
    ] {
        let sent = batch(NO_PRODUCER, [Record { timestamp, ..record("a") }]);
        assert_eq!(node.produce("timely", sent).await, outcome, "at {timestamp}");
    }
}

#[tokio::test]
async fn with_log_append_time_every_answer_has_the_leaders_time() {
    let (cluster, mut node) = start(3).await;
    create(&mut node, "stamped", "message.timestamp.type=LogAppendTime").await;
    let mut told = Vec::new();
    for sequence in [0, 1, 0] {
        let request = produce_request("stamped", words((7, 0, sequence), "a"));
        let response = node.call(8, &request).await.unwrap();
        told.push(response.responses[0].partition_responses[0].log_append_time_ms);
    }
    let stored = cluster.client().read("stamped", Start::Offset(0), 9).await.unwrap().records;
    let times = Vec::from_iter(stored.iter().map(|record| record.timestamp_ms));
    assert_eq!(told, [times[0], times[1], times[0]]);
    let fetched = records(&node.fetch(&fetch_request("stamped", &[0])).await[0]);
    assert_eq!(Vec::from_iter(fetched.iter().map(|record| record.timestamp)), times);
    assert!(fetched.iter().all(|record| record.timestamp_type == TimestampType::LogAppend));
}

#[tokio::test]
async fn min_insync_replicas_above_a_majority_needs_that_many_nodes() {
    let (mut cluster, mut follower) = start(3).await;
    let leader = cluster.leader().await;
    create(&mut follower, "all", "min.insync.replicas=3").await;
    let mut nodes = [follower, Connection::to(&cluster.nodes[leader]).await];
    for node in &mut nodes {
        wait_for("an append", async || node.produce("all", words(NO_PRODUCER, "a")).await.ok())
            .await;
    }
    cluster.nodes[(leader + 2) % 3].kill();
    for node in &mut nodes {
        let refused = node.produce("all", words(NO_PRODUCER, "b")).await;
        assert!(
            matches!(refused, Err(NOT_ENOUGH_REPLICAS | NOT_ENOUGH_REPLICAS_AFTER_APPEND)),
            "{refused:?}"
        );
        let to_the_leader_only = produce_request("all", words(NO_PRODUCER, "c")).with_acks(1);
        produced(&node.call(8, &to_the_leader_only).await.unwrap()).unwrap();
    }
}

#[tokio::test]
async fn a_negative_time_that_is_neither_end_is_not_taken_for_a_time() {
    let (_cluster, mut node) = start(1).await;
    node.produce("t", words(NO_PRODUCER, "a")).await.unwrap();
    for time in [-3, -4, -5, i64::MIN] {
        let topic = ListOffsetsTopic::default()
            .with_name(text("t").into())
            .with_partitions(vec![ListOffsetsPartition::default().with_timestamp(time)]);
        let response = node.call(5, &ListOffsetsRequest::default().with_topics(vec![topic])).await;
        assert_eq!(
            response.unwrap().topics[0].partitions[0].error_code,
            UNSUPPORTED_VERSION,
            "at {time}"
        );
    }
}

#[tokio::test]
async fn no_kafka_client_makes_or_writes_a_topic_with_an_internal_name() {
    let (cluster, mut node) = start(1).await;
    let name = "__consumer_offsets";
    assert_eq!(node.metadata(name).await.unwrap().topics[0].error_code, INVALID_TOPIC_EXCEPTION);
    assert_eq!(create_all(&mut node, vec![new_topic(name, "")]).await, [INVALID_TOPIC_EXCEPTION]);
    cluster.run(&format!("topic create {name}"), "").await.ok();
    assert!(node.metadata(name).await.unwrap().topics[0].is_internal);
    assert_eq!(node.produce(name, words(NO_PRODUCER, "a")).await, Err(INVALID_TOPIC_EXCEPTION));
}

#[tokio::test]
async fn a_topic_that_a_request_names_twice_is_not_made() {
    let (cluster, mut node) = start(1).await;
    let topics = ["twice", "once", "twice"].map(|name| new_topic(name, ""));
    assert_eq!(
        create_all(&mut node, topics.into()).await,
        [INVALID_REQUEST, NONE, INVALID_REQUEST]
    );
    assert_eq!(cluster.client().topics().await.unwrap().len(), 2);
}

#[tokio::test]
async fn records_are_deleted_only_from_a_topic_whose_policy_has_delete() {
    let (_cluster, mut node) = start(1).await;
    for (name, policy, code) in
        [("table", "compact", POLICY_VIOLATION), ("window", "compact,delete", NONE)]
    {
        create(&mut node, name, &format!("cleanup.policy={policy}")).await;
        let topic = DeleteRecordsTopic::default()
            .with_name(text(name).into())
            .with_partitions(vec![DeleteRecordsPartition::default().with_offset(-1)]);
        let response =
            node.call(1, &DeleteRecordsRequest::default().with_topics(vec![topic])).await;
        assert_eq!(response.unwrap().topics[0].partitions[0].error_code, code, "{policy}");
    }
}
