//! The generated servers, and the handlers of the log, admin and cluster services.
//!
//! Each handler turns a message into a call of the broker, and the result into a message.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use generated::admin_service_server::{AdminService, AdminServiceServer};
use generated::cluster_service_server::{ClusterService, ClusterServiceServer};
use generated::group_service_server::GroupServiceServer;
use generated::log_service_server::{LogService, LogServiceServer};
use generated::subscription_service_server::SubscriptionServiceServer;
use generated::topic_service_server::TopicServiceServer;
use raftlog_broker::types::{CommittedOffset, GroupPosition, Partition, Version};
use raftlog_broker::{
    BackupChunk, Broker, ClusterChange, FileFilter, FileInfo, Listing, MemberInfo, TopicPin,
};
use raftlog_core::LogIndex;
use raftlog_proto::v1;
use raftlog_runtime::auth::Caller;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use crate::grpc::request_fields::{consistency, topic_pin};

pub(super) mod generated {
    include!(concat!(env!("OUT_DIR"), "/servers/raftlog.v1.rs"));
}

/// The path of each call that the generated servers serve.
pub const CALLS: &[&str] = &include!(concat!(env!("OUT_DIR"), "/servers/calls.rs"));

pub(super) type Answer<T> = Result<Response<T>, Status>;

pub fn routes(broker: &Arc<Broker>) -> Routes {
    let handlers = Arc::new(Handlers { broker: broker.clone() });
    Routes::new(LogServiceServer::from_arc(handlers.clone()))
        .add_service(AdminServiceServer::from_arc(handlers.clone()))
        .add_service(TopicServiceServer::from_arc(handlers.clone()))
        .add_service(GroupServiceServer::from_arc(handlers.clone()))
        .add_service(SubscriptionServiceServer::from_arc(handlers.clone()))
        .add_service(ClusterServiceServer::from_arc(handlers))
}

pub(super) struct Handlers {
    pub broker: Arc<Broker>,
}

/// `call_generated` has put the caller into the request.
pub(super) fn caller_and_message<T>(request: Request<T>) -> (Caller, T) {
    let caller = request.extensions().get().copied().unwrap_or(Caller::Anonymous);
    (caller, request.into_inner())
}

/// The answer of a call whose response has no fields.
pub(super) fn empty<T: Default>() -> Answer<T> {
    Ok(Response::new(T::default()))
}

/// The API calls a partition a topic, because it names each partition as one.
pub(super) fn partition_message(partition: Partition) -> v1::Topic {
    v1::Topic {
        name: partition.name.to_string(),
        first_offset: partition.first.0,
        end_offset: partition.end.0,
    }
}

#[tonic::async_trait]
impl LogService for Handlers {
    async fn describe_topic(
        &self,
        request: Request<v1::DescribeTopicRequest>,
    ) -> Answer<v1::DescribeTopicResponse> {
        let (caller, request) = caller_and_message(request);
        let consistency = consistency(request.consistency)?;
        let partition =
            self.broker.topics.describe_partition(&caller, &request.topic, consistency).await?;
        Ok(Response::new(v1::DescribeTopicResponse { topic: Some(partition_message(partition)) }))
    }

    async fn list_topics(
        &self,
        request: Request<v1::ListTopicsRequest>,
    ) -> Answer<v1::ListTopicsResponse> {
        let (caller, request) = caller_and_message(request);
        let Listing { items, next_page_token } = self
            .broker
            .topics
            .list_partitions(&caller, &request.page_token, request.page_size)
            .await?;
        let topics = items.into_iter().map(partition_message).collect();
        Ok(Response::new(v1::ListTopicsResponse { topics, next_page_token }))
    }

    async fn describe_producer(
        &self,
        request: Request<v1::DescribeProducerRequest>,
    ) -> Answer<v1::DescribeProducerResponse> {
        let (caller, request) = caller_and_message(request);
        let producer = self
            .broker
            .topics
            .describe_producer(&caller, &request.topic, &request.producer_id)
            .await?;
        Ok(Response::new(v1::DescribeProducerResponse {
            next_sequence: producer.next_sequence,
            values_crc32c: producer.values_crc32c,
        }))
    }

    async fn commit_offset(
        &self,
        request: Request<v1::CommitOffsetRequest>,
    ) -> Answer<v1::CommitOffsetResponse> {
        let topic_id = match topic_pin(request.metadata().as_ref())? {
            TopicPin::Id(id) => Some(id.0),
            TopicPin::Any | TopicPin::Present => None,
        };
        let (caller, v1::CommitOffsetRequest { group, topic, offset }) =
            caller_and_message(request);
        let position = CommittedOffset {
            group,
            partition: topic,
            offset,
            partition_id: topic_id,
            metadata: String::new(),
        };
        self.broker.groups.commit_offset(&caller, position).await?;
        empty()
    }

    async fn fetch_offset(
        &self,
        request: Request<v1::FetchOffsetRequest>,
    ) -> Answer<v1::FetchOffsetResponse> {
        let (caller, request) = caller_and_message(request);
        let offset =
            self.broker.groups.committed_offset(&caller, &request.group, &request.topic).await?;
        Ok(Response::new(v1::FetchOffsetResponse { offset: offset.map(|offset| offset.0) }))
    }
}

#[tonic::async_trait]
impl AdminService for Handlers {
    type BackupStream = BoxStream<'static, Result<v1::BackupChunk, Status>>;

    async fn status(&self, request: Request<v1::StatusRequest>) -> Answer<v1::StatusResponse> {
        let (caller, request) = caller_and_message(request);
        Ok(Response::new(self.broker.status.report(&caller, request.history).await?))
    }

    async fn list_groups(
        &self,
        request: Request<v1::ListGroupsRequest>,
    ) -> Answer<v1::ListGroupsResponse> {
        let (caller, request) = caller_and_message(request);
        let Listing { items, next_page_token } = self
            .broker
            .groups
            .list_positions(
                &caller,
                Some(request.group).filter(|group| !group.is_empty()),
                &request.page_token,
                request.page_size,
            )
            .await?;
        let message =
            |GroupPosition { group, partition: topic, offset, end_offset, lag, .. }| {
                v1::GroupPosition { group, topic, offset, end_offset, lag }
            };
        let positions = items.into_iter().map(message).collect();
        Ok(Response::new(v1::ListGroupsResponse { positions, next_page_token }))
    }

    async fn list_members(
        &self,
        request: Request<v1::ListMembersRequest>,
    ) -> Answer<v1::ListMembersResponse> {
        let (caller, _) = caller_and_message(request);
        let message = |MemberInfo { member, role }| v1::Member {
            name: member.name,
            role: role.into(),
            address: member.client_address,
            peer_address: member.peer_address,
        };
        let members =
            self.broker.cluster.list_members(&caller).await?.into_iter().map(message).collect();
        Ok(Response::new(v1::ListMembersResponse { members }))
    }

    async fn remove_member(
        &self,
        request: Request<v1::RemoveMemberRequest>,
    ) -> Answer<v1::RemoveMemberResponse> {
        let (caller, request) = caller_and_message(request);
        let change = ClusterChange::RemoveMember(request.name);
        self.broker.cluster.change(&caller, change).await?;
        empty()
    }

    async fn transfer_leader(
        &self,
        request: Request<v1::TransferLeaderRequest>,
    ) -> Answer<v1::TransferLeaderResponse> {
        let (caller, request) = caller_and_message(request);
        let change = ClusterChange::TransferLeadership(request.name);
        self.broker.cluster.change(&caller, change).await?;
        empty()
    }

    async fn backup(&self, request: Request<v1::BackupRequest>) -> Answer<Self::BackupStream> {
        let (caller, _) = caller_and_message(request);
        let message =
            |BackupChunk { data, estimated_bytes }| v1::BackupChunk { data, estimated_bytes };
        let chunks = self.broker.cluster.backup(caller).await?;
        Ok(Response::new(chunks.map_ok(message).err_into().boxed()))
    }
}

#[tonic::async_trait]
impl ClusterService for Handlers {
    async fn describe_cluster(
        &self,
        request: Request<v1::DescribeClusterRequest>,
    ) -> Answer<v1::DescribeClusterResponse> {
        let (caller, _) = caller_and_message(request);
        let survey = self.broker.cluster.survey_versions(&caller).await?;
        let cluster_version = survey.active_version().number();
        let mut members = Vec::new();
        for (name, versions) in survey.by_name() {
            members.push(v1::MemberVersions {
                name,
                min_version: versions.map(|versions| Version::from_field(versions.marker).number()),
                max_version: versions.map(|versions| Version::from_field(versions.max).number()),
            });
        }
        Ok(Response::new(v1::DescribeClusterResponse { cluster_version, members }))
    }

    async fn find_leader(
        &self,
        request: Request<v1::FindLeaderRequest>,
    ) -> Answer<v1::FindLeaderResponse> {
        let (caller, request) = caller_and_message(request);
        let leader = self.broker.cluster.find_leader(&caller, &request.other_than).await?;
        Ok(Response::new(v1::FindLeaderResponse { leader }))
    }

    async fn finish_upgrade(
        &self,
        request: Request<v1::FinishUpgradeRequest>,
    ) -> Answer<v1::FinishUpgradeResponse> {
        let (caller, _) = caller_and_message(request);
        let upgraded = self.broker.cluster.finish_upgrade(&caller).await?;
        Ok(Response::new(v1::FinishUpgradeResponse {
            previous_version: upgraded.from.number(),
            cluster_version: upgraded.to.number(),
        }))
    }

    async fn start_cleaning(
        &self,
        request: Request<v1::StartCleaningRequest>,
    ) -> Answer<v1::StartCleaningResponse> {
        let (caller, _) = caller_and_message(request);
        let goal = self.broker.cluster.start_cleaning(&caller).await?;
        Ok(Response::new(v1::StartCleaningResponse { goal: goal.0 }))
    }

    async fn describe_cleaning(
        &self,
        request: Request<v1::DescribeCleaningRequest>,
    ) -> Answer<v1::DescribeCleaningResponse> {
        let (caller, request) = caller_and_message(request);
        let report =
            self.broker.cluster.describe_cleaning(&caller, request.goal.map(LogIndex)).await?;
        let members = report.members.into_iter().map(|member| v1::MemberCleaning {
            name: member.name,
            deleted_before: member.deleted_before,
            applied_index: member.applied,
        });
        Ok(Response::new(v1::DescribeCleaningResponse {
            remaining_bytes: report.remaining_bytes,
            live_bytes: report.live_bytes,
            members: members.collect(),
            short_of_room: report.short_of_room,
            only_files_remain: report.only_files_remain,
            archive_bytes: report.archive_bytes,
            obstacles: report.obstacles,
            unreleased_clusters: report.unreleased_clusters,
        }))
    }

    async fn list_archive_files(
        &self,
        request: Request<v1::ListArchiveFilesRequest>,
    ) -> Answer<v1::ListArchiveFilesResponse> {
        let (caller, request) = caller_and_message(request);
        let given = |text: String| Some(text).filter(|text| !text.is_empty());
        let filter = FileFilter { topic: given(request.topic), name: given(request.name) };
        let Listing { items, next_page_token } = self
            .broker
            .cluster
            .list_files(&caller, filter, &request.page_token, request.page_size)
            .await?;
        let files = items.into_iter().map(file_message).collect();
        Ok(Response::new(v1::ListArchiveFilesResponse { files, next_page_token }))
    }

    async fn give_up_file(
        &self,
        request: Request<v1::GiveUpFileRequest>,
    ) -> Answer<v1::GiveUpFileResponse> {
        let (caller, request) = caller_and_message(request);
        let file =
            self.broker.cluster.give_up_file(&caller, &request.name, request.dry_run).await?;
        Ok(Response::new(v1::GiveUpFileResponse { file: Some(file_message(file)) }))
    }

    async fn release_cluster(
        &self,
        request: Request<v1::ReleaseClusterRequest>,
    ) -> Answer<v1::ReleaseClusterResponse> {
        let (caller, request) = caller_and_message(request);
        let (objects, bytes) = self
            .broker
            .cluster
            .release_cluster(&caller, &request.cluster_id, request.dry_run)
            .await?;
        Ok(Response::new(v1::ReleaseClusterResponse { objects, bytes }))
    }
}

fn file_message(FileInfo { file, partition }: FileInfo) -> v1::ArchiveFile {
    v1::ArchiveFile {
        name: file.id().to_string(),
        topic: partition.topic.name.to_string(),
        partition: partition.number,
        first_offset: file.first_offset,
        end_offset: file.end_offset,
        records: file.record_count.into(),
        bytes: file.bytes.into(),
        is_in_bucket: file.is_in_bucket(),
    }
}
