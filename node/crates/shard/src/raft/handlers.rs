//! The calls that other nodes' openraft makes to this one.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use openraft::raft::TransferLeaderRequest;
use raftlog_runtime::net::Origin;
use raftlog_state::stored;
use raftlog_store::snapshot::{MAX_SNAPSHOT_BYTES, version_of_snapshot};
use tonic::{Request, Response, Status, Streaming};

use crate::peer_api;
use crate::peer_api::Digest;
use crate::peer_api::consensus_server::Consensus;
use crate::raft::convert::id_from_stored;
use crate::raft::election::StreamWatch;
use crate::raft::state_machine::decode_snapshot;
use crate::raft::types::Vote;
use crate::raft::{Replica, divergence, messages};

/// How long a heartbeat's answer waits for openraft's, which may be queued behind work on the disk.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(10);

type Answer<T> = Result<Response<T>, Status>;

/// The peer port has checked that each call is for this replica.
pub struct ConsensusService(pub(super) Arc<Replica>);

fn stopped(error: impl ToString) -> Status {
    Status::unavailable(error.to_string())
}

#[tonic::async_trait]
impl Consensus for ConsensusService {
    type ReplicateStream = BoxStream<'static, Result<peer_api::AppendResult, Status>>;

    async fn pre_vote(
        &self,
        request: Request<peer_api::VoteRequest>,
    ) -> Answer<peer_api::VoteResponse> {
        let request = request.into_inner().into_raft()?;
        Ok(Response::new(self.0.answer_pre_vote(&request).into()))
    }

    async fn vote(
        &self,
        request: Request<peer_api::VoteRequest>,
    ) -> Answer<peer_api::VoteResponse> {
        let message = request.into_inner();
        let response = self.0.answer_vote(message.into_raft()?, message.leadership_transfer).await;
        Ok(Response::new(response.map_err(stopped)?.into()))
    }

    async fn replicate(
        &self,
        request: Request<Streaming<peer_api::AppendEntries>>,
    ) -> Answer<Self::ReplicateStream> {
        let replica = &self.0;
        let origin = request.extensions().get::<Origin<()>>();
        let renewal = origin.map(|origin| replica.lease.renew_by(origin.meter.received.clone()));
        let messages = request.into_inner();
        let check = divergence::DivergenceCheck::new(replica.clone());
        // On a broken stream the leader starts over, from what was last acknowledged.
        let requests = stream::unfold((messages, check), |(mut messages, mut check)| async {
            let message = messages.message().await.ok()??;
            let request = check.admit(message).await?;
            Some((request, (messages, check)))
        });
        let watch = StreamWatch(replica.clone());
        let results = replica.raft.stream_append(requests).map(move |result| {
            let _dropped_with_the_stream = (&watch, &renewal);
            result.map(Into::into).map_err(stopped)
        });
        Ok(Response::new(results.boxed()))
    }

    /// A slow disk must not make a follower look dead, or the leader would think itself cut off,
    /// and reads would stop. The leader learns only one thing from a heartbeat: that after it was sent,
    /// this node still followed it. That can be said without waiting for the disk.
    async fn heartbeat(
        &self,
        request: Request<peer_api::AppendEntries>,
    ) -> Answer<peer_api::HeartbeatResult> {
        let replica = &self.0;
        let raft = &replica.raft;
        let request = request.into_inner().into_raft()?;
        let vote = request.vote;
        let previous = request.prev_log_id;
        replica.heard_from(vote);
        let still_follows = async {
            tokio::time::sleep(HEARTBEAT_TIMEOUT).await;
            raft.with_raft_state(move |state| *state.vote_ref() == vote).await
        };
        let answer = tokio::select! {
            biased;
            answer = raft.append_entries(request) => answer.map_err(stopped)?,
            Ok(true) = still_follows => Ok(previous),
        };
        let digest_of = |(entry, value)| Digest { entry: Some(entry), value };
        Ok(Response::new(peer_api::HeartbeatResult {
            result: Some(answer.into()),
            disk: Some(replica.storage().describe_disk()),
            log_room_bytes: replica.storage().log.progress().room_bytes,
            digest: replica.store.digests.latest().map(digest_of),
        }))
    }

    async fn install_snapshot(
        &self,
        request: Request<Streaming<peer_api::SnapshotChunk>>,
    ) -> Answer<peer_api::Vote> {
        let replica = self.0.clone();
        let (vote, data) = receive_snapshot(request.into_inner()).await?;
        // A disk that is stuck would otherwise collect one snapshot from each leader, in memory.
        // The lock is not taken sooner, or a leader that froze while sending would keep the next one out.
        let turn = replica.installing.clone().try_lock_owned();
        let turn = turn.map_err(|_| Status::unavailable("it is installing another snapshot"))?;
        let storage = replica.storage().clone();
        let decode =
            move || std::io::Result::Ok((version_of_snapshot(&data)?, decode_snapshot(data)?));
        let (version, snapshot) = storage.env.blocking(decode).await?;
        storage.flush_or_reopen().await.map_err(stopped)?;
        storage.store_marker(version).await.map_err(stopped)?;
        // Spawned, because Raft goes on installing if the leader hangs up.
        let installed = storage.env.spawn(async move {
            let _until_it_is_installed = turn;
            replica.raft.install_full_snapshot(vote, snapshot).await
        });
        let response =
            installed.await.map_err(stopped)?.ok_or_else(|| stopped("the shard has closed"))?;
        let response = response.map_err(stopped)?;
        Ok(Response::new(messages::vote_to_wire(response.vote)))
    }

    async fn transfer_leader(
        &self,
        request: Request<peer_api::TransferRequest>,
    ) -> Answer<peer_api::Empty> {
        let peer_api::TransferRequest { from, to, last } = request.into_inner();
        if let Some(leader) = self.0.peers.by_id(messages::required(from)?.candidate) {
            leader.mark_resigned();
        }
        let from = messages::required_vote(from)?;
        if from >= self.0.vote() {
            self.0.lease.end_for(from);
        }
        let request = TransferLeaderRequest::new(from, to, last.map(id_from_stored));
        let handled = self.0.raft.handle_transfer_leader(request).await.map_err(stopped)?;
        handled.map_err(|refusal| Status::failed_precondition(refusal.to_string()))?;
        Ok(Response::new(peer_api::Empty {}))
    }

    async fn read_index(&self, _: Request<peer_api::Empty>) -> Answer<stored::EntryId> {
        let index = self.0.confirm_leadership().await;
        let index = index.ok_or_else(|| Status::unavailable("no majority follows this node"))?.0;
        Ok(Response::new(stored::EntryId { index, ..stored::EntryId::default() }))
    }
}

async fn receive_snapshot(
    mut chunks: Streaming<peer_api::SnapshotChunk>,
) -> Result<(Vote, Bytes), Status> {
    let mut data = Vec::new();
    loop {
        let chunk = chunks.message().await?;
        let chunk = chunk.ok_or_else(|| Status::aborted("the snapshot is cut short"))?;
        data.extend_from_slice(&chunk.data);
        if data.len() > MAX_SNAPSHOT_BYTES {
            return Err(Status::resource_exhausted("the snapshot is too large"));
        } else if chunk.is_last {
            return Ok((messages::required_vote(chunk.vote)?, data.into()));
        }
    }
}
