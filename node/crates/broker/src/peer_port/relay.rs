//! The leader's side of the requests that other nodes forward.
//!
//! The node that the client called has checked the client's token, so each request goes to its part
//! of the broker as [`Caller::Peer`]. If this node no longer leads, that part forwards the request
//! again.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use raftlog_cluster::router::ShardId;
use raftlog_proto::v1::{SettleResponse, TransactResponse};
use raftlog_runtime::auth::Caller;
use raftlog_runtime::budgets::WhenFull;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_shard::peer_api::forward_request::Kind;
use raftlog_shard::peer_api::relay_server::Relay;
use raftlog_shard::peer_api::{
    Deliveries, DescribeRequest, Description, Empty, FilePiece, FileRange, ForwardRequest,
    ForwardedAnswer, ForwardedAppend, GroupAnswer, GroupRequest, LeaseRequest, Marker, NewFile,
    Sending, Settlements,
};
use raftlog_state::stored::ArchiveFile;
use raftlog_state::stored::SentMessage;
use raftlog_state::version::Version;
use tonic::{Request, Response, Status, Streaming};

use crate::Broker;
use crate::admin::ClusterChange;
use crate::changes::administer;
use crate::descriptions::describe_self;
use crate::peer_port::starting;
use crate::produce::{Appended, PartitionCounts};

type Answer<T> = Result<Response<T>, Status>;

pub(super) struct RelayService {
    pub(super) broker: Arc<Broker>,
}

#[tonic::async_trait]
impl Relay for RelayService {
    type AppendStreamStream = BoxStream<'static, Result<ForwardedAnswer, Status>>;

    async fn append(&self, request: Request<ForwardedAppend>) -> Answer<ForwardedAnswer> {
        let broker = self.broker.clone();
        let append = async move {
            let batch =
                broker.appender.validate_forwarded(request.into_inner(), WhenFull::Refuse).await?;
            broker.appender.append(batch).await.map(forwarded_answer)
        };
        self.on_client_thread(append).await
    }

    async fn append_stream(
        &self,
        request: Request<Streaming<ForwardedAppend>>,
    ) -> Answer<Self::AppendStreamStream> {
        let broker = self.broker.clone();
        let batches = request.into_inner().map_err(StreamError).and_then(move |forwarded| {
            let broker = broker.clone();
            async move { Ok(broker.appender.validate_forwarded(forwarded, WhenFull::Wait).await?) }
        });
        let answers = self.broker.appender.append_in_order(batches).map_ok(forwarded_answer);
        Ok(Response::new(answers.map_err(|StreamError(status)| status).boxed()))
    }

    async fn carry_out(&self, request: Request<ForwardRequest>) -> Answer<Empty> {
        answer(self.execute(request.into_inner()).await.map(|()| Empty {}))
    }

    async fn coordinate(&self, request: Request<GroupRequest>) -> Answer<GroupAnswer> {
        answer(self.broker.groups.coordinate(request.into_inner()).await)
    }

    async fn send(&self, request: Request<Sending>) -> Answer<SentMessage> {
        let broker = self.broker.clone();
        let Sending { request, timeout_ms, body } = request.into_inner();
        let deadline = Instant::now() + Duration::from_millis(timeout_ms.into());
        let send = async move {
            let forwarded = ForwardedAppend { request, body, ..ForwardedAppend::default() };
            let batch = broker.appender.validate_forwarded(forwarded, WhenFull::Refuse).await?;
            Ok(broker.appender.append_validated_messages(batch, deadline).await?.into())
        };
        self.on_client_thread(send).await
    }

    async fn receive(&self, request: Request<LeaseRequest>) -> Answer<Deliveries> {
        let leased = self.broker.subscriptions.lease(ShardId::Catalog, request.into_inner()).await;
        answer(leased.map(|deliveries| Deliveries { deliveries }))
    }

    async fn settle(&self, request: Request<Settlements>) -> Answer<SettleResponse> {
        let settled =
            self.broker.subscriptions.commit_settlements(ShardId::Catalog, request.get_ref()).await;
        answer(settled.map(|settled| SettleResponse { settled }))
    }

    async fn transact(&self, request: Request<ForwardedAppend>) -> Answer<TransactResponse> {
        let broker = self.broker.clone();
        let transact = async move {
            let request = request.into_inner().request;
            let mut admitted = broker.appender.admit(None, request.len(), WhenFull::Refuse).await?;
            admitted.extend(&request);
            drop(request);
            broker.transactions.transact(&Caller::Peer, admitted, &PartitionCounts::default()).await
        };
        self.on_client_thread(transact).await
    }

    async fn store_marker(&self, request: Request<Marker>) -> Answer<Empty> {
        let shard = self.broker.router.local(ShardId::Catalog).ok_or_else(starting)?;
        let stored = shard.store_marker(Version::from_field(request.get_ref().version)).await;
        stored.map_err(|error| Status::failed_precondition(error.to_string()))?;
        Ok(Response::new(Empty {}))
    }

    async fn keep_file(&self, request: Request<NewFile>) -> Answer<Empty> {
        let shard = self.broker.router.local(ShardId::Catalog).ok_or_else(starting)?;
        shard.keep_file(request.into_inner()).await.map(|()| Response::new(Empty {}))
    }

    async fn check_object(&self, request: Request<ArchiveFile>) -> Answer<Empty> {
        let shard = self.broker.router.local(ShardId::Catalog).ok_or_else(starting)?;
        let content = shard.read_whole_object(request.into_inner()).await;
        content
            .map(|_| Response::new(Empty {}))
            .map_err(|error| Status::not_found(error.to_string()))
    }

    async fn read_file(&self, request: Request<FileRange>) -> Answer<FilePiece> {
        let shard = self.broker.router.local(ShardId::Catalog).ok_or_else(starting)?;
        shard
            .serve_file(request.into_inner())
            .await
            .map(|content| Response::new(FilePiece { content }))
    }

    async fn describe(&self, request: Request<DescribeRequest>) -> Answer<Description> {
        Ok(Response::new(describe_self(&self.broker.router, request.into_inner()).await))
    }
}

impl RelayService {
    /// Checking a batch is a client's work, and the peer port is served by Raft's thread.
    async fn on_client_thread<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Answer<T> {
        answer(self.broker.env().run(work).await.unwrap_or(Err(Error::LeaderChanged)))
    }

    async fn execute(&self, request: ForwardRequest) -> Result<(), Error> {
        let broker = &self.broker;
        let change = |change| broker.cluster.change(&Caller::Peer, change);
        match request.kind.ok_or_else(|| Error::unsupported("kind"))? {
            Kind::Commit(position) => broker.groups.commit_offset(&Caller::Peer, position).await,
            Kind::Administer(control) => {
                let kind = control.kind.ok_or_else(|| Error::unsupported("kind"))?;
                administer(&broker.router, ShardId::Catalog, kind).await
            }
            Kind::Resolve(resolution) => {
                broker.appender.resolve_pending(ShardId::Catalog, resolution).await
            }
            Kind::Clean(_) => broker.cluster.start_cleaning(&Caller::Peer).await.map(drop),
            Kind::Remove(name) => change(ClusterChange::RemoveMember(name)).await,
            Kind::TransferTo(name) => change(ClusterChange::TransferLeadership(name)).await,
            Kind::RaiseVersion(number) => {
                change(ClusterChange::RaiseVersion(Version::from_field(number))).await
            }
        }
    }
}

fn answer<T>(outcome: Result<T, Error>) -> Answer<T> {
    outcome.map(Response::new).map_err(Error::into_peer_status)
}

/// What ends a stream of appends: the broker's error, or that of the stream itself.
struct StreamError(Status);

impl From<Error> for StreamError {
    fn from(error: Error) -> Self {
        Self(error.into_peer_status())
    }
}

fn forwarded_answer(appended: Appended) -> ForwardedAnswer {
    ForwardedAnswer { response: Some(appended.into()) }
}
