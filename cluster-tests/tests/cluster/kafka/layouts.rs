//! Each answer has the fields of its version, each in its place.

use cluster_tests::kafka::code::*;
use cluster_tests::kafka::*;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Message, Request};

use super::{start, words};

/// In each version that both the node and the library have.
async fn in_every_version<R: Request>(node: &mut Connection, request: R) {
    let served = node.call(3, &ApiVersionsRequest::default()).await.unwrap().api_keys;
    let served = served.iter().find(|api| api.api_key == R::KEY).unwrap();
    for version in served.min_version.max(<R as Message>::VERSIONS.min)..=served.max_version {
        node.call(version, &request)
            .await
            .unwrap_or_else(|error| panic!("API {} in {version}: {error}", R::KEY));
    }
}

#[tokio::test]
async fn every_answer_has_the_layout_of_its_version() {
    let (_cluster, mut node) = start(1).await;
    let (node, topic, group) = (&mut node, || TopicName(text("t")), || GroupId(text("g")));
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
        .with_resource_type(2)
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
