//! The handlers of the generated servers. Each turns a message into a call of the broker, and back.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use generated::admin_service_server::{AdminService, AdminServiceServer};
use generated::cluster_service_server::{ClusterService, ClusterServiceServer};
use generated::group_service_server::GroupServiceServer;
use generated::log_service_server::{LogService, LogServiceServer};
use generated::subscription_service_server::SubscriptionServiceServer;
use generated::topic_service_server::TopicServiceServer;
use http::HeaderMap;
use raftlog_broker::types::{CommittedOffset, Consistency, GroupPosition, Partition, Version};
use raftlog_broker::{
    BackupChunk, Broker, ClusterChange, Listing, MemberInfo, PartitionCounts, TopicPin,
};
use raftlog_core::{LogIndex, PartitionId};
use raftlog_proto::{PARTITION_COUNTS_KEY, TOPIC_ID_KEY, message, v1};
use raftlog_runtime::auth::Caller;
use raftlog_runtime::error::Error;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

pub(super) mod generated {
    include!(concat!(env!("OUT_DIR"), "/servers/raftlog.v1.rs"));
}

/// The path of each call that they serve.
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

/// The dispatcher has put the caller into the request.
pub(super) fn caller_and_message<T>(request: Request<T>) -> (Caller, T) {
    let caller = request.extensions().get().copied().unwrap_or(Caller::Anonymous);
    (caller, request.into_inner())
}

pub fn consistency(field: i32) -> Result<Consistency, Error> {
    match v1::Consistency::try_from(field) {
        Ok(v1::Consistency::Unspecified | v1::Consistency::Linearizable) => {
            Ok(Consistency::Linearizable)
        }
        Ok(v1::Consistency::Local) => Ok(Consistency::Local),
        Err(_) => Err(Error::unsupported("consistency")),
    }
}

/// Which topic of its name a call is for.
pub fn topic_pin(headers: &HeaderMap) -> Result<TopicPin, Error> {
    match headers.get(TOPIC_ID_KEY).map(|value| value.to_str().unwrap_or_default()) {
        None => Ok(TopicPin::Any),
        Some("?") => Ok(TopicPin::Present),
        Some(id) => {
            Ok(TopicPin::Id(PartitionId(id.parse().map_err(|_| Error::unsupported(TOPIC_ID_KEY))?)))
        }
    }
}

pub fn partition_counts(headers: &HeaderMap) -> Result<PartitionCounts, Error> {
    match headers.get(PARTITION_COUNTS_KEY) {
        None => Ok(PartitionCounts::default()),
        Some(value) => value.to_str().unwrap_or_default().parse(),
    }
}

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
        let partition = self
            .broker
            .topics
            .describe_topic(&caller, &request.topic, consistency(request.consistency)?)
            .await?;
        Ok(Response::new(v1::DescribeTopicResponse { topic: Some(partition_message(partition)) }))
    }

    async fn list_topics(
        &self,
        request: Request<v1::ListTopicsRequest>,
    ) -> Answer<v1::ListTopicsResponse> {
        let (caller, request) = caller_and_message(request);
        let Listing { items, next_page_token } =
            self.broker.topics.list_topics(&caller, &request.page_token, request.page_size).await?;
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
        let position = CommittedOffset { group, topic, offset, topic_id, metadata: String::new() };
        self.broker.groups.commit_offset(&caller, position).await?;
        Ok(Response::new(v1::CommitOffsetResponse {}))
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
        Ok(Response::new(self.broker.status.status(&caller, request.history).await?))
    }

    async fn list_groups(
        &self,
        request: Request<v1::ListGroupsRequest>,
    ) -> Answer<v1::ListGroupsResponse> {
        let (caller, request) = caller_and_message(request);
        let Listing { items, next_page_token } =
            self.broker.groups.list_groups(&caller, &request.page_token, request.page_size).await?;
        let message = |GroupPosition { group, topic, offset, end_offset, lag, .. }| {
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
        self.broker
            .cluster
            .change_cluster(&caller, ClusterChange::RemoveMember(request.name))
            .await?;
        Ok(Response::new(v1::RemoveMemberResponse {}))
    }

    async fn transfer_leader(
        &self,
        request: Request<v1::TransferLeaderRequest>,
    ) -> Answer<v1::TransferLeaderResponse> {
        let (caller, request) = caller_and_message(request);
        self.broker
            .cluster
            .change_cluster(&caller, ClusterChange::TransferLeadership(request.name))
            .await?;
        Ok(Response::new(v1::TransferLeaderResponse {}))
    }

    async fn backup(&self, request: Request<v1::BackupRequest>) -> Answer<Self::BackupStream> {
        let (caller, _) = caller_and_message(request);
        let message =
            |BackupChunk { data, estimated_bytes }| v1::BackupChunk { data, estimated_bytes };
        Ok(Response::new(
            self.broker.cluster.backup(caller).await?.map_ok(message).err_into().boxed(),
        ))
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
        let mut response = v1::DescribeClusterResponse::default();
        response.cluster_version = survey.active_version().number();
        for (name, versions) in survey.by_name() {
            let mut member = v1::MemberVersions::default();
            member.name = name;
            member.min_version = versions.map(|it| Version::from_field(it.marker).number());
            member.max_version = versions.map(|it| Version::from_field(it.max).number());
            response.members.push(member);
        }
        Ok(Response::new(response))
    }

    async fn find_leader(
        &self,
        request: Request<v1::FindLeaderRequest>,
    ) -> Answer<v1::FindLeaderResponse> {
        let (caller, request) = caller_and_message(request);
        let leader = self.broker.appender.find_leader(&caller, &request.other_than).await?;
        Ok(Response::new(message(|it: &mut v1::FindLeaderResponse| it.leader = leader)))
    }

    async fn finish_upgrade(
        &self,
        request: Request<v1::FinishUpgradeRequest>,
    ) -> Answer<v1::FinishUpgradeResponse> {
        let (caller, _) = caller_and_message(request);
        let upgraded = self.broker.cluster.finish_upgrade(&caller).await?;
        let mut response = v1::FinishUpgradeResponse::default();
        response.previous_version = upgraded.from.number();
        response.cluster_version = upgraded.to.number();
        Ok(Response::new(response))
    }

    async fn start_cleaning(
        &self,
        request: Request<v1::StartCleaningRequest>,
    ) -> Answer<v1::StartCleaningResponse> {
        let goal = self.broker.cluster.start_cleaning(&caller_and_message(request).0).await?;
        Ok(Response::new(message(|it: &mut v1::StartCleaningResponse| it.goal = goal.0)))
    }

    async fn describe_cleaning(
        &self,
        request: Request<v1::DescribeCleaningRequest>,
    ) -> Answer<v1::DescribeCleaningResponse> {
        let (caller, request) = caller_and_message(request);
        let report =
            self.broker.cluster.describe_cleaning(&caller, request.goal.map(LogIndex)).await?;
        let mut response = v1::DescribeCleaningResponse::default();
        (response.remaining_bytes, response.live_bytes) =
            (report.remaining_bytes, report.live_bytes);
        response.short_of_room = report.short_of_room;
        for member in report.members {
            response.members.push(message(|it: &mut v1::MemberCleaning| {
                (it.name, it.deleted_before, it.applied_index) =
                    (member.name, member.deleted_before, member.applied);
            }));
        }
        Ok(Response::new(response))
    }
}
