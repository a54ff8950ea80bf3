//! The leader's side of the requests that other nodes pass on. The node that the client called has
//! checked its token.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use raftlog_broker::{
    AdmittedRequest, Appended, Broker, ClusterChange, PartitionCounts, ValidatedBatch, WhenFull,
};
use raftlog_proto::message;
use raftlog_proto::v1::{SettleResponse, TransactResponse};
use raftlog_runtime::auth::Caller;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_shard::peer_api::leader_request::Kind;
use raftlog_shard::peer_api::relay_server::Relay;
use raftlog_shard::peer_api::{
    Deliveries, DescribeRequest, Description, Empty, ForwardedAnswer, ForwardedAppend, GroupAnswer,
    GroupRequest, LeaderRequest, LeaseRequest, Marker, Sending, Settlements,
};
use raftlog_state::stored::SentMessage;
use raftlog_state::version::Version;
use tonic::{Request, Response, Status, Streaming};

use crate::peer::starting;

pub struct RelayService(pub Arc<Broker>);

async fn receive(
    broker: &Broker,
    forwarded: ForwardedAppend,
    when_full: WhenFull,
) -> Result<ValidatedBatch, Error> {
    broker.validate(&Caller::Peer, admit(broker, &forwarded.request, when_full).await?)
}

async fn admit(
    broker: &Broker,
    request: &[u8],
    when_full: WhenFull,
) -> Result<AdmittedRequest, Error> {
    let mut admitted = broker.admit(None, request.len(), when_full).await?;
    admitted.extend(request);
    Ok(admitted)
}

fn answer(appended: Appended) -> ForwardedAnswer {
    ForwardedAnswer { response: Some(appended.into()) }
}

#[tonic::async_trait]
impl Relay for RelayService {
    type AppendStreamStream = BoxStream<'static, Result<ForwardedAnswer, Status>>;

    async fn append(
        &self,
        request: Request<ForwardedAppend>,
    ) -> Result<Response<ForwardedAnswer>, Status> {
        let broker = self.0.clone();
        let append = async move {
            broker.append(receive(&broker, request.into_inner(), WhenFull::Refuse).await?).await
        };
        // Checking a batch is a client's work, and the peer port is served by Raft's thread.
        let appended = self.0.env().run(append).await.unwrap_or(Err(Error::LeaderChanged))?;
        Ok(Response::new(answer(appended)))
    }

    async fn append_stream(
        &self,
        request: Request<Streaming<ForwardedAppend>>,
    ) -> Result<Response<Self::AppendStreamStream>, Status> {
        let broker = self.0.clone();
        let batches = request.into_inner().and_then(move |forwarded| {
            let broker = broker.clone();
            async move { Ok(receive(&broker, forwarded, WhenFull::Wait).await?) }
        });
        Ok(Response::new(self.0.append_in_order(batches).map_ok(answer).boxed()))
    }

    async fn carry_out(&self, request: Request<LeaderRequest>) -> Result<Response<Empty>, Status> {
        let change = |change| self.0.change_cluster(&Caller::Peer, change);
        match request.into_inner().kind.ok_or_else(|| Error::unsupported("kind"))? {
            Kind::Commit(position) => self.0.commit_offset(&Caller::Peer, position).await?,
            Kind::Administer(control) => {
                self.0.administer(control.kind.ok_or_else(|| Error::unsupported("kind"))?).await?;
            }
            Kind::Resolve(resolution) => self.0.resolve_pending(resolution).await?,
            Kind::Clean(_) => _ = self.0.start_cleaning(&Caller::Peer).await?,
            Kind::Remove(name) => change(ClusterChange::RemoveMember(name)).await?,
            Kind::TransferTo(name) => change(ClusterChange::TransferLeadership(name)).await?,
            Kind::RaiseVersion(number) => {
                change(ClusterChange::RaiseVersion(Version::from_field(number))).await?;
            }
        }
        Ok(Response::new(Empty {}))
    }

    async fn coordinate(
        &self,
        request: Request<GroupRequest>,
    ) -> Result<Response<GroupAnswer>, Status> {
        Ok(Response::new(self.0.coordinate(request.into_inner()).await?))
    }

    async fn send(&self, request: Request<Sending>) -> Result<Response<SentMessage>, Status> {
        let (broker, Sending { request, timeout_ms }) = (self.0.clone(), request.into_inner());
        let deadline = Instant::now() + Duration::from_millis(timeout_ms.into());
        let send = async move {
            broker
                .send_admitted(
                    &Caller::Peer,
                    admit(&broker, &request, WhenFull::Refuse).await?,
                    deadline,
                )
                .await
        };
        Ok(Response::new(self.0.env().run(send).await.unwrap_or(Err(Error::LeaderChanged))?.into()))
    }

    async fn receive(
        &self,
        request: Request<LeaseRequest>,
    ) -> Result<Response<Deliveries>, Status> {
        Ok(Response::new(Deliveries { deliveries: self.0.lease(request.into_inner()).await? }))
    }

    async fn settle(
        &self,
        request: Request<Settlements>,
    ) -> Result<Response<SettleResponse>, Status> {
        let settled = self.0.commit_settlements(request.get_ref()).await?;
        Ok(Response::new(message(|it: &mut SettleResponse| it.settled = settled)))
    }

    async fn transact(
        &self,
        request: Request<ForwardedAppend>,
    ) -> Result<Response<TransactResponse>, Status> {
        let (broker, forwarded) = (self.0.clone(), request.into_inner().request);
        let transact = async move {
            broker
                .transact(
                    &Caller::Peer,
                    admit(&broker, &forwarded, WhenFull::Refuse).await?,
                    &PartitionCounts::default(),
                )
                .await
        };
        Ok(Response::new(self.0.env().run(transact).await.unwrap_or(Err(Error::LeaderChanged))?))
    }

    async fn store_marker(&self, request: Request<Marker>) -> Result<Response<Empty>, Status> {
        let shard = self.0.node().shard().ok_or_else(starting)?;
        let stored = shard.store_marker(Version::from_field(request.get_ref().version)).await;
        stored.map_err(|error| Status::failed_precondition(error.to_string()))?;
        Ok(Response::new(Empty {}))
    }

    async fn describe(
        &self,
        request: Request<DescribeRequest>,
    ) -> Result<Response<Description>, Status> {
        Ok(Response::new(self.0.describe(request.into_inner()).await))
    }
}
