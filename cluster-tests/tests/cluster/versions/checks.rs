//! Checks of what `fixtures/make.rs` stores in every fixture from version 2 on.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use bytes::Bytes;
use cluster_tests::kafka::code::{INVALID_PRODUCER_EPOCH, NONE};
use cluster_tests::kafka::{self, Connection, TOPIC_RESOURCE, text};
use cluster_tests::rocketmq::pb::transaction_end::Resolution;
use cluster_tests::rocketmq::{self, RocketMq, pb};
use cluster_tests::{Cluster, TEST_TIMEOUT, grpc, queue, wait_for};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeGroupsRequest};
use raftlog_client::Reason;
use raftlog_core::{DataDir, Inspection, LogIndex};
use serde_json::Value;

use super::{delete_caches, fixture};

/// What was done before the snapshot, and what was done after it.
pub const ERAS: [&str; 2] = ["old", "new"];
/// The first grows with time. The second is an estimate, which counts the log's framing too.
const UNSTEADY_FIELDS: [&str; 2] = ["oldest_age_ms", "bytes"];

/// Whether `now` says all that `then` said. An object may have gained fields.
fn says_all_of(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => then.iter().all(|(name, then)| {
            UNSTEADY_FIELDS.contains(&name.as_str())
                || now.get(name).is_some_and(|now| says_all_of(now, then))
        }),
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len()
                && now.iter().zip(then).all(|(now, then)| says_all_of(now, then))
        }
        _ => now == then,
    }
}

async fn assert_commands_print_the_same(cluster: &Cluster, transcript: &str) {
    for line in fs::read_to_string(fixture(transcript)).unwrap().lines() {
        let recorded: Value = serde_json::from_str(line).unwrap();
        let command = recorded["command"].as_str().unwrap();
        let output = cluster.run(command, "").await.ok();
        let values = serde_json::Deserializer::from_str(&output).into_iter::<Value>();
        let now: Value = values.map(Result::unwrap).collect();
        let then = &recorded["printed"];
        assert!(says_all_of(&now, then), "`{command}` prints\n{now}\nbut it printed\n{then}");
    }
}

async fn assert_producers_and_delays_go_on(cluster: &Cluster, era: &str) {
    let log = grpc::connect(&cluster.nodes[0]);
    for (sequence, words, offset, is_duplicate) in [(0, "e f", 2, true), (3, "h", 5, false)] {
        let batch = grpc::batch(&format!("{era}-orders"), words);
        let answer = grpc::append(&log, grpc::produced("loader", sequence, batch)).await.unwrap();
        assert_eq!((answer.first_offset, answer.duplicate), (Some(offset), is_duplicate));
    }
    let later = cluster.run(&format!("read {era}-later --follow --count 2"), "").await.ok();
    assert_eq!(later, "delivered\npending\n");
}

async fn assert_subscriptions_go_on(cluster: &Cluster, era: &str) {
    let client = cluster.client();
    let topic = format!("{era}-jobs");
    let receive = async |name| client.receive(&topic, name, 20, TEST_TIMEOUT).await;
    assert_eq!(queue::words(&receive("workers").await.unwrap()), "waiting");
    let redriven = queue::words(&receive("redriven").await.unwrap());
    assert_eq!(
        BTreeSet::from_iter(redriven.split(' ')),
        ["leased1", "leased2", "acked", "retried", "rejected", "transacted", "waiting"].into()
    );
    assert_eq!(receive("deleted").await.unwrap_err().reason(), Some(Reason::SubscriptionNotFound));
}

async fn assert_kafka_clients_go_on(cluster: &Cluster, era: &str) {
    let mut node = Connection::to(&cluster.nodes[0]).await;
    let topic = format!("{era}-kafka");
    let fetched = kafka::records(&node.fetch(&kafka::fetch_request(&topic, &[0])).await[0]);
    assert_eq!(Vec::from_iter(fetched.iter().map(|record| record.timestamp)), [300, 1, 1]);
    for (producer, value, expected) in [
        ((7, 1, 0), "b", Ok(1)),
        ((7, 0, 1), "fenced", Err(INVALID_PRODUCER_EPOCH)),
        ((7, 1, 2), "d", Ok(3)),
    ] {
        let batch = kafka::batch(producer, [kafka::record(value)]);
        assert_eq!(node.produce(&topic, batch).await, expected);
    }

    let resource = DescribeConfigsResource::default()
        .with_resource_type(TOPIC_RESOURCE)
        .with_resource_name(text(&topic))
        .with_configuration_keys(Some(vec![text("delete.retention.ms")]));
    let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
    let described = node.call(2, &request).await.unwrap();
    assert_eq!(described.results[0].configs[0].value, Some(text("5")));

    let group = format!("{era}-readers");
    assert_eq!(node.committed(&group, &topic).await.unwrap(), Ok(2));
    let request = DescribeGroupsRequest::default().with_groups(vec![text(&group).into()]);
    let member = node.call(4, &request).await.unwrap().groups.remove(0).members.remove(0);
    assert_eq!(member.group_instance_id, Some(text("reader-1")));
    assert_eq!(member.member_assignment, "its share");
    let first_generation = (member.member_id, 1);
    assert_eq!(node.commit(&group, &first_generation, &topic, 3).await.unwrap(), NONE);
}

async fn assert_rocketmq_clients_go_on(cluster: &Cluster) {
    let port = RocketMq::connect(&cluster.nodes[0]);
    for era in ERAS {
        let retry = rocketmq::message(&format!("{era}-messages"), "released", "released", |_| ());
        assert_eq!(port.send(vec![retry]).await.unwrap().entries[0].offset, 1);

        // Only a message that is remembered gets its first transaction's id again.
        let topic = format!("{era}-payments");
        for (id, expected) in [("undone", pb::Code::InvalidTransactionId), ("open", pb::Code::Ok)] {
            let retry = rocketmq::message(&topic, id, id, |system| {
                rocketmq::in_transaction(system);
                let hour = prost_types::Duration { seconds: 3600, nanos: 0 };
                system.orphaned_transaction_recovery_duration = Some(hour);
            });
            let transaction =
                port.send(vec![retry]).await.unwrap().entries.remove(0).transaction_id;
            let ended = port.end(&topic, id, &transaction, Resolution::Commit).await.unwrap();
            assert_eq!(ended, expected, "{id} in {topic}");
        }
        assert_eq!(grpc::words(&cluster.nodes[0].records(&topic).await), "committed open");
        assert_eq!(cluster.client().delayed(Some(&topic)).await.unwrap(), []);
    }
}

/// `transcript` names the file with what the commands printed for the fixture.
pub async fn assert_whole(cluster: &Cluster, transcript: &str) {
    assert_commands_print_the_same(cluster, transcript).await;
    for era in ERAS {
        assert_producers_and_delays_go_on(cluster, era).await;
        assert_subscriptions_go_on(cluster, era).await;
        assert_kafka_clients_go_on(cluster, era).await;
    }
    assert_rocketmq_clients_go_on(cluster).await;
}

/// Has the stopped node work out its newest checkpoint again, from its snapshot and its log.
pub async fn assert_replay_gives_the_newest_checkpoint(cluster: &mut Cluster) {
    let path = cluster.nodes[0].files("checkpoints", "ckpt").pop().unwrap();
    let stored = fs::read(&path).unwrap();
    delete_caches(&cluster.nodes[0]);
    cluster.nodes[0].start();
    let replayed = wait_for("the checkpoint", async || fs::read(&path).ok()).await;
    assert!(replayed == stored, "{} has another state or digest", path.display());
}

/// The bodies of the entries in a stopped node's log.
pub fn bodies(data_dir: &Path) -> Vec<Bytes> {
    let mut bodies = Vec::new();
    for segment in Inspection::of(&DataDir::open(data_dir).unwrap()).unwrap().segments {
        let (LogIndex(first), LogIndex(last)) = segment.entries().into_inner();
        bodies.extend((first..=last).map(|index| segment.read(LogIndex(index)).unwrap().body));
    }
    bodies
}
