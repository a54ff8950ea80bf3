//! The calls that openraft makes to other nodes.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{
    Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption,
    RaftNetworkFactory,
};
use openraft::raft::{
    AppendEntriesRequest, SnapshotResponse, StreamAppendError, StreamAppendResult,
    TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
};
use prost::Message;
use raftlog_proto::v1::Disk;
use tonic::Status;

use super::confirmations::Confirmations;
use super::convert::{self, id_to_stored};
use super::types::{Seat, Snapshot, Types, Vote};
use super::{FlushMode, Replica, loss, messages, pipeline};
use crate::pb::peer;
use crate::peers::{Peer, Peers};

const SNAPSHOT_CHUNK_BYTES: usize = 1 << 20;
/// openraft's own suggestion is 200 ms. A dead connection is noticed sooner than this, by pings.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(120);

type AppendResult = Result<StreamAppendResult<Types>, RPCError<Types>>;
pub type Results<'a> = BoxStream<'a, AppendResult>;

#[derive(Clone)]
pub struct Network {
    pub peers: Arc<Peers>,
    pub flush_mode: Arc<FlushMode>,
    pub confirmations: Arc<Confirmations>,
    /// Set as soon as there is one.
    pub replica: Arc<OnceLock<Weak<Replica>>>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Connection;

    async fn new_client(&mut self, target: u64, seat: &Seat) -> Connection {
        let peer = self.peers.get(&convert::member(target, seat));
        Connection { network: self.clone(), peer, is_heartbeat: false }
    }

    async fn new_heartbeat_client(&mut self, target: u64, seat: &Seat) -> Connection {
        Connection { is_heartbeat: true, ..self.new_client(target, seat).await }
    }
}

pub struct Connection {
    network: Network,
    peer: Peer,
    is_heartbeat: bool,
}

impl Connection {
    async fn heartbeat(&self, request: AppendEntriesRequest<Types>) -> AppendResult {
        let stamp = self.network.confirmations.stamp(request.vote.leader_id);
        let message = peer::AppendEntries::new(request, self.network.flush_mode.current().flush);
        let answer = self.peer.note(self.peer.control().heartbeat(message).await);
        let peer::HeartbeatResult { result, disk, digest } = answer.map_err(unreachable)?;
        Disk::decode(disk).into_iter().for_each(|disk| self.peer.set_disk(disk));
        if let (Some(digest), Some(replica)) = (digest, self.replica())
            && let Some(is_same) = replica.digests.compare(&digest)
        {
            self.peer.set_differs(!is_same, digest.entry.map_or(0, |entry| entry.index));
        }
        let result = messages::required(result).map_err(unreachable)?.into_raft();
        self.network.confirmations.record(self.peer.id, stamp, &result);
        Ok(result)
    }

    /// A node that has lost data is sent nothing more under its old id, and so counts for nothing.
    fn check_trusted(&self) -> Result<(), Status> {
        let has_lost_data = self.peer.has_lost_data.load(Ordering::Relaxed);
        if has_lost_data { Err(Status::data_loss("it has lost data")) } else { Ok(()) }
    }

    fn replica(&self) -> Option<Arc<Replica>> {
        self.network.replica.get()?.upgrade()
    }

    /// Catches a follower that has lost entries which it had acknowledged, before openraft does.
    async fn vet(&self, result: AppendResult) -> AppendResult {
        if let Ok(Err(StreamAppendError::Conflict(lacking))) = &result
            && let Some(replica) = self.replica()
            && let Err(status) = loss::check_follower(&replica, &self.peer, lacking.index).await
        {
            return Err(pipeline::pause_after(status).await);
        }
        result
    }
}

pub fn unreachable(status: Status) -> RPCError<Types> {
    Unreachable::new(&status).into()
}

impl NetStreamAppend<Types> for Connection {
    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Result<Results<'s>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let this = &*self;
        Box::pin(async move {
            if let Err(status) = this.check_trusted() {
                return Err(pipeline::pause_after(status).await);
            }
            let results = match this.is_heartbeat {
                true => requests.then(|request| this.heartbeat(request)).boxed(),
                false => pipeline::open(&this.peer, &this.network, requests).await?,
            };
            Ok(results.then(|result| this.vet(result)).boxed())
        })
    }
}

impl NetVote<Types> for Connection {
    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let answer = self.peer.control().vote(peer::VoteRequest::from(request)).await;
        self.peer.note(answer).and_then(peer::VoteResponse::into_raft).map_err(unreachable)
    }

    /// Left to openraft's default, every pre-vote would count as granted.
    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        if let Some(replica) = self.replica()
            && replica.lease.forbids_standing(replica.vote(), Instant::now())
        {
            let is_granted = false;
            return Ok(VoteResponse::new(replica.vote(), None, is_granted));
        }
        let answer = self.peer.control().pre_vote(peer::VoteRequest::from(request)).await;
        self.peer.note(answer).and_then(peer::VoteResponse::into_raft).map_err(unreachable)
    }
}

impl NetSnapshot<Types> for Connection {
    type SnapshotData = Bytes;

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        Snapshot { snapshot: data, .. }: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let chunks = (0..data.len()).step_by(SNAPSHOT_CHUNK_BYTES).map(move |start| {
            let end = data.len().min(start + SNAPSHOT_CHUNK_BYTES);
            let ballot = Some(messages::ballot(vote));
            peer::SnapshotChunk { ballot, data: data.slice(start..end), is_last: end == data.len() }
        });
        let mut client = self.peer.bulk();
        let answer = tokio::select! {
            answer = client.install_snapshot(stream::iter(chunks)) => self.peer.note(answer),
            () = tokio::time::sleep(SNAPSHOT_TIMEOUT) => Err(Status::deadline_exceeded("no answer")),
            closed = cancel => return Err(closed.into()),
        };
        let vote = answer.and_then(|ballot| messages::vote(Some(ballot)));
        vote.map(SnapshotResponse::new).map_err(|status| Unreachable::new(&status).into())
    }
}

impl NetTransferLeader<Types> for Connection {
    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let request = peer::TransferRequest {
            from: Some(messages::ballot(*request.from_leader())),
            to: *request.to_node_id(),
            last: request.last_log_id().copied().map(id_to_stored),
        };
        let answer = self.peer.control().transfer_leader(request).await;
        self.peer.note(answer).map(|_| Ok(())).map_err(unreachable)
    }
}

impl NetBackoff<Types> for Connection {
    /// Next to none, since the pipeline pauses after a failure itself.
    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(Duration::from_millis(1))))
    }
}
