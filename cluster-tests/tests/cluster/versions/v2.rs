//! The fixture of version 2, which holds every kind of entry and every part of the state.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use bytes::Bytes;
use cluster_tests::kafka::code::{INVALID_PRODUCER_EPOCH, NONE};
use cluster_tests::kafka::{self, Connection, TOPIC_RESOURCE, text};
use cluster_tests::rocketmq::pb::transaction_end::Resolution;
use cluster_tests::rocketmq::{self, RocketMq, pb};
use cluster_tests::{Cluster, TEST_TIMEOUT, grpc, queue, wait_for, wait_until};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeGroupsRequest};
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use raftlog_client::Reason;
use raftlog_core::{DataDir, Inspection, LogIndex};
use serde_json::Value;

use super::{delete_caches, fixture, on_the_fixture, restored_from};

/// What was done before the snapshot, and what was done after it.
const ERAS: [&str; 2] = ["old", "new"];
/// The first grows with time. The second is an estimate, which counts the log's framing too.
const UNSTEADY_FIELDS: [&str; 2] = ["oldest_age_ms", "bytes"];
const ENVELOPE_BYTES: usize = 16;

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

async fn assert_commands_print_the_same(cluster: &Cluster) {
    for line in fs::read_to_string(fixture("v2.jsonl")).unwrap().lines() {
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

async fn assert_whole(cluster: &Cluster) {
    assert_commands_print_the_same(cluster).await;
    for era in ERAS {
        assert_producers_and_delays_go_on(cluster, era).await;
        assert_subscriptions_go_on(cluster, era).await;
        assert_kafka_clients_go_on(cluster, era).await;
    }
    assert_rocketmq_clients_go_on(cluster).await;
}

#[tokio::test]
async fn a_folder_of_version_2_opens_whole() {
    let mut cluster = on_the_fixture("v2").await;
    cluster.nodes[0].inspect().await.ok();
    cluster.start_all().await;
    assert_whole(&cluster).await;
}

#[tokio::test]
async fn a_backup_of_version_2_restores_whole() {
    let mut cluster = restored_from(&fixture("v2.backup")).await;
    cluster.start_all().await;
    assert_whole(&cluster).await;
}

#[tokio::test]
async fn a_folder_of_version_2_stays_whole_through_the_upgrade() {
    let mut cluster = on_the_fixture("v2").await;
    cluster.start_all().await;
    cluster.run("upgrade finish", "").await.ok();
    cluster.nodes[0].stop().await;
    delete_caches(&cluster.nodes[0]);
    cluster.start_all().await;
    assert_whole(&cluster).await;
}

/// Has the stopped node work out its newest checkpoint again, from its snapshot and its log.
async fn assert_replay_gives_the_newest_checkpoint(cluster: &mut Cluster) {
    let path = cluster.nodes[0].files("checkpoints", "ckpt").pop().unwrap();
    let stored = fs::read(&path).unwrap();
    delete_caches(&cluster.nodes[0]);
    cluster.nodes[0].start();
    let replayed = wait_for("the checkpoint", async || fs::read(&path).ok()).await;
    assert!(replayed == stored, "{} has another state or digest", path.display());
}

#[tokio::test]
async fn the_log_of_version_2_replays_to_the_stored_state_and_digest() {
    assert_replay_gives_the_newest_checkpoint(&mut on_the_fixture("v2").await).await;
}

#[tokio::test]
async fn the_log_of_version_2_replays_the_same_after_the_upgrade() {
    // This goes on from the stored checkpoint, so each later one has its digest from that.
    let mut cluster = on_the_fixture("v2").await;
    cluster.start_all().await;
    cluster.run("upgrade finish", "").await.ok();
    let raised_by = cluster.nodes[0].own_status().await.unwrap().applied_index.unwrap();
    cluster.nodes[0].stop().await;
    cluster.start_all().await;
    let covering = cluster.nodes[0].data_dir.join(format!("checkpoints/{raised_by:020}.ckpt"));
    wait_until("a checkpoint after the raise", async || {
        cluster.nodes[0].files("checkpoints", "ckpt").last() >= Some(&covering)
    })
    .await;
    cluster.nodes[0].stop().await;
    assert_replay_gives_the_newest_checkpoint(&mut cluster).await;
}

/// The fields of a protobuf message, by number. A field that is a number has no bytes.
fn fields(mut message: &[u8]) -> Vec<(u32, &[u8])> {
    let mut fields = Vec::new();
    while !message.is_empty() {
        let (number, wire_type) = decode_key(&mut message).unwrap();
        let length = match wire_type {
            WireType::LengthDelimited => decode_varint(&mut message).unwrap() as usize,
            _ => {
                skip_field(wire_type, number, &mut message, DecodeContext::default()).unwrap();
                0
            }
        };
        fields.push((number, message.split_off(..length).unwrap()));
    }
    fields
}

/// The numbers of the fields inside those that `path` leads to, in any of the messages.
fn numbers_at(messages: Vec<&[u8]>, path: &[u32]) -> BTreeSet<u32> {
    let all = messages.into_iter().flat_map(fields);
    let Some((next, rest)) = path.split_first() else {
        return all.map(|(number, _)| number).collect();
    };
    numbers_at(all.filter(|(number, _)| number == next).map(|(_, inner)| inner).collect(), rest)
}

/// The bodies of the entries in a stopped node's log.
fn bodies(data_dir: &Path) -> Vec<Bytes> {
    let mut bodies = Vec::new();
    for segment in Inspection::of(&DataDir::open(data_dir).unwrap()).unwrap().segments {
        let (LogIndex(first), LogIndex(last)) = segment.entries().into_inner();
        bodies.extend((first..=last).map(|index| segment.read(LogIndex(index)).unwrap().body));
    }
    bodies
}

/// The numbers are those of `stored.proto` and `docs/format.md`.
#[tokio::test]
async fn the_fixtures_hold_every_kind_of_entry_and_every_part_of_the_state_of_version_2() {
    const CONTROL: u8 = 3;
    const CHANGE_TOPIC: u32 = 5;
    const CHANGE_SUBSCRIPTION: u32 = 11;
    const STATE: u32 = 4;
    // A snapshot of version 2 cannot come before the entry that raises the version to 2.
    let raised = bodies(&on_the_fixture("v1-raised").await.nodes[0].data_dir);
    let raises = raised.iter().filter(|body| body[..] == [CONTROL, 4 << 3, 2]);
    for cluster in [on_the_fixture("v2").await, restored_from(&fixture("v2.backup")).await] {
        let data_dir = &cluster.nodes[0].data_dir;
        let bodies = Vec::from_iter(bodies(data_dir).into_iter().chain(raises.clone().cloned()));
        assert_eq!(BTreeSet::from_iter(bodies.iter().map(|body| body[0])), (0..=10).collect());
        let controls = || bodies.iter().filter_map(|body| body.strip_prefix(&[CONTROL])).collect();
        assert_eq!(numbers_at(controls(), &[]), (1..=11).collect());
        assert_eq!(numbers_at(controls(), &[CHANGE_TOPIC]), (1..=7).collect());
        assert_eq!(numbers_at(controls(), &[CHANGE_SUBSCRIPTION]), (1..=10).collect());

        let snapshot = fs::read(data_dir.join("snapshot")).unwrap();
        assert_eq!(numbers_at(vec![&snapshot[ENVELOPE_BYTES..]], &[STATE]), (1..=14).collect());
    }
}
