//! Each answer has the fields of its version, each in its place.
//!
//! The node's codec is written by hand, and the answers are decoded here by a library. An answer
//! that decodes has fields of the right widths. But two fields of one width could still be swapped,
//! so the main requests are also asked about a state in which such neighbours differ.

use std::ops::RangeInclusive;

use bytes::Bytes;
use cluster_tests::Cluster;
use cluster_tests::kafka::code::*;
use cluster_tests::kafka::*;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Message, Request, StrBytes};
use kafka_protocol::records::Record;

use super::{start, words};

/// What an answer has for a number that the node does not tell, or that its version lacks.
const NOT_TOLD: i64 = -1;
const NO_EPOCH: i32 = -1;

/// The partition, the first offset and the end of [`with_a_truncated_partition`].
const PARTITION: i32 = 1;
const FIRST: i64 = 2;
const END: i64 = 5;

/// The versions of a request that both the node and the library have.
async fn versions<R: Request>(node: &mut Connection) -> RangeInclusive<i16> {
    let served = node.call(3, &ApiVersionsRequest::default()).await.unwrap().api_keys;
    let served = served.iter().find(|api| api.api_key == R::KEY).unwrap();
    served.min_version.max(<R as Message>::VERSIONS.min)..=served.max_version
}

/// Sends the request in each version, and returns each version with its answer.
async fn in_every_version<R: Request>(
    node: &mut Connection,
    request: R,
) -> Vec<(i16, R::Response)> {
    let mut answers = Vec::new();
    for version in versions::<R>(node).await {
        let answer = node.call(version, &request).await;
        answers.push((
            version,
            answer.unwrap_or_else(|error| panic!("API {} in {version}: {error}", R::KEY)),
        ));
    }
    assert!(!answers.is_empty(), "API {} has no version in common", R::KEY);
    answers
}

fn produce_to_the_partition(batch: Bytes) -> ProduceRequest {
    let mut request = produce_request("t", batch);
    request.topic_data[0].partition_data[0].index = PARTITION;
    request
}

/// The second partition of `t` has the offsets 2 to 4, with the event times 300, 400 and 500.
async fn with_a_truncated_partition() -> (Cluster, Connection) {
    let (cluster, mut node) = start(1).await;
    cluster.run("topic update t --partitions 2", "").await.ok();
    let records = (1..=END).map(|nth| Record { timestamp: nth * 100, ..record("a") });
    let request = produce_to_the_partition(batch(NO_PRODUCER, records));
    produced(&node.call(8, &request).await.unwrap()).unwrap();
    cluster
        .run(&format!("topic truncate t --partition {PARTITION} --before {FIRST} --yes"), "")
        .await
        .ok();
    (cluster, node)
}

/// Has the only member of the group `g` join it, with the metadata `wanted`.
async fn join(node: &mut Connection, version: i16, member_id: StrBytes) -> JoinGroupResponse {
    let mut request = join_request("g", member_id);
    request.protocols[0].metadata = "wanted".into();
    node.call(version, &request).await.unwrap()
}

/// The request with which the only member assigns itself `assigned`.
fn sync_request(joined: &JoinGroupResponse) -> SyncGroupRequest {
    let assignment = sync_group_request::SyncGroupRequestAssignment::default()
        .with_member_id(joined.member_id.clone())
        .with_assignment("assigned".into());
    SyncGroupRequest::default()
        .with_group_id(text("g").into())
        .with_member_id(joined.member_id.clone())
        .with_generation_id(joined.generation_id)
        .with_assignments(vec![assignment])
}

/// The group `g` has one member, whose id is returned, and no rebalance under way.
async fn with_a_stable_group() -> (Cluster, Connection, StrBytes) {
    let (cluster, mut node) = start(1).await;
    let joined = join(&mut node, 3, text("")).await;
    assert_eq!(node.call(3, &sync_request(&joined)).await.unwrap().error_code, NONE);
    (cluster, node, joined.member_id)
}

#[tokio::test]
async fn every_answer_has_the_layout_of_its_version() {
    let (_cluster, mut node) = start(1).await;
    let node = &mut node;
    let topic = || TopicName(text("t"));
    let group = || GroupId(text("g"));
    in_every_version(node, ApiVersionsRequest::default()).await;
    in_every_version(
        node,
        MetadataRequest::default().with_topics(Some(vec![
            metadata_request::MetadataRequestTopic::default().with_name(Some(topic())),
        ])),
    )
    .await;
    in_every_version(node, InitProducerIdRequest::default()).await;
    in_every_version(node, produce_request("t", words(NO_PRODUCER, "a"))).await;
    in_every_version(node, fetch_request("t", &[0, 0])).await;
    let listed = list_offsets_request::ListOffsetsTopic::default()
        .with_name(topic())
        .with_partitions(vec![Default::default()]);
    in_every_version(node, ListOffsetsRequest::default().with_topics(vec![listed])).await;
    in_every_version(node, FindCoordinatorRequest::default()).await;

    let (member, _) = node.join("g", text("")).await.unwrap().unwrap();
    in_every_version(node, DescribeGroupsRequest::default().with_groups(vec![group()])).await;
    in_every_version(node, join_request("g", member)).await;
    in_every_version(node, SyncGroupRequest::default().with_group_id(group())).await;
    in_every_version(node, HeartbeatRequest::default().with_group_id(group())).await;
    in_every_version(node, LeaveGroupRequest::default().with_group_id(group())).await;
    let committed = offset_commit_request::OffsetCommitRequestTopic::default()
        .with_name(topic())
        .with_partitions(vec![Default::default()]);
    in_every_version(
        node,
        OffsetCommitRequest::default().with_group_id(group()).with_topics(vec![committed]),
    )
    .await;
    let fetched = offset_fetch_request::OffsetFetchRequestTopic::default()
        .with_name(topic())
        .with_partition_indexes(vec![0]);
    in_every_version(
        node,
        OffsetFetchRequest::default().with_group_id(group()).with_topics(Some(vec![fetched])),
    )
    .await;
    in_every_version(node, ListGroupsRequest::default()).await;
    in_every_version(node, DeleteGroupsRequest::default().with_groups_names(vec![group()])).await;

    let described = describe_configs_request::DescribeConfigsResource::default()
        .with_resource_type(TOPIC_RESOURCE)
        .with_resource_name(text("t"));
    in_every_version(node, DescribeConfigsRequest::default().with_resources(vec![described])).await;
    in_every_version(node, AlterConfigsRequest::default().with_resources(vec![Default::default()]))
        .await;
    in_every_version(
        node,
        IncrementalAlterConfigsRequest::default().with_resources(vec![Default::default()]),
    )
    .await;
    in_every_version(node, CreateTopicsRequest::default().with_topics(vec![Default::default()]))
        .await;
    in_every_version(
        node,
        CreatePartitionsRequest::default().with_topics(vec![Default::default()]),
    )
    .await;
    let truncated = delete_records_request::DeleteRecordsTopic::default()
        .with_name(topic())
        .with_partitions(vec![Default::default()]);
    in_every_version(node, DeleteRecordsRequest::default().with_topics(vec![truncated])).await;
    in_every_version(node, DeleteTopicsRequest::default().with_topic_names(vec![topic()])).await;
}

#[tokio::test]
async fn a_version_of_api_versions_that_is_too_new_is_refused_in_the_oldest_layout() {
    let (_cluster, mut node) = start(1).await;
    node.send(4, &ApiVersionsRequest::default()).await.unwrap();
    assert_eq!(
        node.receive::<ApiVersionsRequest>(0).await.unwrap().error_code,
        UNSUPPORTED_VERSION
    );
}

#[tokio::test]
async fn metadata_has_its_values_in_every_version() {
    let (cluster, mut node) = with_a_truncated_partition().await;
    let cluster_id = cluster.client().status().await.unwrap().cluster_id;
    let topic = metadata_request::MetadataRequestTopic::default().with_name(Some(text("t").into()));
    let request = MetadataRequest::default().with_topics(Some(vec![topic]));
    for (version, answer) in in_every_version(&mut node, request).await {
        let [broker] = &answer.brokers[..] else { panic!("{answer:?}") };
        let address = format!("{}:{}", broker.host, broker.port);
        assert_eq!((Some(address), &broker.rack), (cluster.nodes[0].kafka_address.clone(), &None));
        assert_eq!(answer.controller_id, if version >= 1 { broker.node_id } else { BrokerId(-1) });
        assert_eq!(answer.cluster_id, (version >= 2).then(|| text(&cluster_id)));

        let topic = &answer.topics[0];
        assert_eq!((topic.error_code, &topic.name), (NONE, &Some(text("t").into())));
        assert_eq!(topic.partitions.len(), 2);
        for (number, partition) in (0..).zip(&topic.partitions) {
            assert_eq!((partition.error_code, partition.partition_index), (NONE, number));
            assert_eq!((partition.leader_id, partition.leader_epoch), (broker.node_id, NO_EPOCH));
            assert_eq!(partition.replica_nodes, [broker.node_id]);
            assert_eq!(partition.isr_nodes, [broker.node_id]);
            assert!(partition.offline_replicas.is_empty());
        }
    }
}

#[tokio::test]
async fn produce_has_its_values_in_every_version() {
    let (_cluster, mut node) = with_a_truncated_partition().await;
    let request = produce_to_the_partition(words(NO_PRODUCER, "a"));
    for (offset, (version, answer)) in (END..).zip(in_every_version(&mut node, request).await) {
        assert_eq!((answer.responses[0].name.as_str(), answer.throttle_time_ms), ("t", 0));
        let partition = &answer.responses[0].partition_responses[0];
        assert_eq!((partition.index, partition.error_code), (PARTITION, NONE));
        assert_eq!((partition.base_offset, partition.log_append_time_ms), (offset, NOT_TOLD));
        assert_eq!(partition.log_start_offset, if version >= 5 { FIRST } else { NOT_TOLD });
    }
}

#[tokio::test]
async fn fetch_has_its_values_in_every_version() {
    let (_cluster, mut node) = with_a_truncated_partition().await;
    for (version, answer) in in_every_version(&mut node, fetch_request("t", &[0, 3])).await {
        assert_eq!((answer.error_code, answer.responses[0].topic.as_str()), (NONE, "t"));
        let partition = &answer.responses[0].partitions[1];
        assert_eq!((partition.partition_index, partition.error_code), (PARTITION, NONE));
        assert_eq!((partition.high_watermark, partition.last_stable_offset), (END, END));
        assert_eq!(partition.log_start_offset, if version >= 5 { FIRST } else { NOT_TOLD });
        assert_eq!(partition.preferred_read_replica, BrokerId(-1));
        let fetched =
            records(partition).into_iter().map(|record| (record.offset, record.timestamp));
        assert_eq!(Vec::from_iter(fetched), [(3, 400), (4, 500)]);
    }
}

#[tokio::test]
async fn list_offsets_has_its_values_in_every_version() {
    let (_cluster, mut node) = with_a_truncated_partition().await;
    let partition = list_offsets_request::ListOffsetsPartition::default()
        .with_partition_index(PARTITION)
        .with_timestamp(350);
    let topic = list_offsets_request::ListOffsetsTopic::default()
        .with_name(text("t").into())
        .with_partitions(vec![partition]);
    let request = ListOffsetsRequest::default().with_topics(vec![topic]);
    for (_, answer) in in_every_version(&mut node, request).await {
        let found = &answer.topics[0].partitions[0];
        assert_eq!((found.partition_index, found.error_code), (PARTITION, NONE));
        assert_eq!((found.offset, found.timestamp, found.leader_epoch), (3, 400, NO_EPOCH));
    }
}

#[tokio::test]
async fn find_coordinator_has_its_values_in_every_version() {
    let (_cluster, mut node) = start(1).await;
    let broker = node.metadata("t").await.unwrap().brokers.remove(0);
    let request = FindCoordinatorRequest::default().with_key(text("g"));
    for (_, answer) in in_every_version(&mut node, request).await {
        assert_eq!((answer.error_code, answer.node_id), (NONE, broker.node_id));
        assert_eq!((&answer.host, answer.port), (&broker.host, broker.port));
    }
}

#[tokio::test]
async fn join_group_has_its_values_in_every_version() {
    let (_cluster, mut node, member_id) = with_a_stable_group().await;
    // Each time that the group's leader joins again, a generation begins.
    for (generation, version) in (2..).zip(versions::<JoinGroupRequest>(&mut node).await) {
        let joined = join(&mut node, version, member_id.clone()).await;
        assert_eq!((joined.error_code, joined.generation_id), (NONE, generation));
        assert_eq!(joined.protocol_name, Some(text("range")));
        assert_eq!((&joined.leader, &joined.member_id), (&member_id, &member_id));
        let [member] = &joined.members[..] else { panic!("{joined:?}") };
        assert_eq!((&member.member_id, &member.group_instance_id), (&member_id, &None));
        assert_eq!(member.metadata, "wanted");
        node.call(3, &sync_request(&joined)).await.unwrap();
    }
}

#[tokio::test]
async fn sync_group_has_its_values_in_every_version() {
    let (_cluster, mut node) = start(1).await;
    let joined = join(&mut node, 3, text("")).await;
    for (_, answer) in in_every_version(&mut node, sync_request(&joined)).await {
        assert_eq!((answer.error_code, &answer.assignment[..]), (NONE, &b"assigned"[..]));
    }
}

#[tokio::test]
async fn describe_groups_has_its_values_in_every_version() {
    let (_cluster, mut node, member_id) = with_a_stable_group().await;
    let request = DescribeGroupsRequest::default().with_groups(vec![text("g").into()]);
    for (_, answer) in in_every_version(&mut node, request).await {
        let group = &answer.groups[0];
        assert_eq!((group.error_code, group.group_id.as_str()), (NONE, "g"));
        let texts = [&group.group_state, &group.protocol_type, &group.protocol_data];
        assert_eq!(texts.map(StrBytes::as_str), ["Stable", "consumer", "range"]);
        let [member] = &group.members[..] else { panic!("{group:?}") };
        assert_eq!((&member.member_id, member.client_id.as_str()), (&member_id, ""));
        assert!(member.client_host.contains("127."), "{member:?}");
        assert_eq!(member.member_metadata, "wanted");
        assert_eq!(member.member_assignment, "assigned");
    }
}

#[tokio::test]
async fn list_groups_has_its_values_in_every_version() {
    let (_cluster, mut node, _) = with_a_stable_group().await;
    for (_, answer) in in_every_version(&mut node, ListGroupsRequest::default()).await {
        let [group] = &answer.groups[..] else { panic!("{answer:?}") };
        assert_eq!((group.group_id.as_str(), group.protocol_type.as_str()), ("g", "consumer"));
    }
}

#[tokio::test]
async fn a_position_that_any_version_commits_is_fetched_in_every_version() {
    let (_cluster, mut node) = with_a_truncated_partition().await;
    let wanted = offset_fetch_request::OffsetFetchRequestTopic::default()
        .with_name(text("t").into())
        .with_partition_indexes(vec![PARTITION]);
    let fetch = OffsetFetchRequest::default()
        .with_group_id(text("g").into())
        .with_topics(Some(vec![wanted]));
    for version in versions::<OffsetCommitRequest>(&mut node).await {
        let offset = 100 + i64::from(version);
        let metadata = Some(text(&format!("of version {version}")));
        let partition = offset_commit_request::OffsetCommitRequestPartition::default()
            .with_partition_index(PARTITION)
            .with_committed_offset(offset)
            .with_committed_metadata(metadata.clone());
        let topic = offset_commit_request::OffsetCommitRequestTopic::default()
            .with_name(text("t").into())
            .with_partitions(vec![partition]);
        let commit =
            OffsetCommitRequest::default().with_group_id(text("g").into()).with_topics(vec![topic]);
        let committed =
            node.call(version, &commit).await.unwrap().topics.remove(0).partitions.remove(0);
        assert_eq!((committed.partition_index, committed.error_code), (PARTITION, NONE));

        for (_, answer) in in_every_version(&mut node, fetch.clone()).await {
            let found = &answer.topics[0].partitions[0];
            assert_eq!((found.partition_index, found.error_code), (PARTITION, NONE));
            assert_eq!((found.committed_offset, found.committed_leader_epoch), (offset, NO_EPOCH));
            assert_eq!(found.metadata, metadata);
        }
    }
}
