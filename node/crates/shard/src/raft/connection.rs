//! The calls that openraft makes to one other node.
//!
//! A leader has a [`Connection`] to each follower for each purpose: entries (`pipeline.rs`), heartbeats
//! (`heartbeats.rs`) and snapshots. openraft waits for a follower for as long as that takes, and keeps
//! whatever the follower may still need. So a connection fails a call that is of no more use, and one
//! stuck follower fills neither the leader's disk nor its memory.

use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{
    Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption,
    RaftNetworkFactory,
};
use openraft::raft::{
    AppendEntriesRequest, AppendError, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use raftlog_state::size::Size;
use tonic::Status;

use crate::peer_api;
use crate::peers::Peer;
use crate::raft::convert::{self, id_to_stored};
use crate::raft::heartbeats::Heartbeats;
use crate::raft::network::{AppendResult, Network, Results, unreachable, within};
use crate::raft::types::{NodeInfo, Snapshot, Types, Vote};
use crate::raft::{divergence, messages, pipeline};

/// Short, because a follower that has just come back may be the one that makes a majority.
const REPLICATION_BACKOFF: Duration = Duration::from_millis(50);
const SNAPSHOT_CHUNK_BYTES: Size = Size::new("snapshot chunk", 1 << 20, 300);
/// How often a follower that needs a snapshot is asked whether it is back.
const ABSENT_FOLLOWER_POLL: Duration = Duration::from_millis(250);
/// Each attempt reads and sends the whole snapshot again, so the pause doubles up to the longest.
const FIRST_SNAPSHOT_BACKOFF: Duration = Duration::from_millis(20);
const MAX_SNAPSHOT_BACKOFF: Duration = Duration::from_secs(2);

impl RaftNetworkFactory<Types> for Network {
    type Network = Connection;

    async fn new_client(&mut self, target: u64, info: &NodeInfo) -> Connection {
        let peer = self.peers.get(&convert::member(target, info));
        let heartbeats = Heartbeats::new(self.clone(), peer.clone());
        Connection { network: self.clone(), peer, heartbeats, purpose: Purpose::Replication }
    }

    async fn new_heartbeat_client(&mut self, target: u64, info: &NodeInfo) -> Connection {
        Connection { purpose: Purpose::Heartbeats, ..self.new_client(target, info).await }
    }

    async fn new_snapshot_client(&mut self, target: u64, info: &NodeInfo) -> Connection {
        Connection { purpose: Purpose::Snapshot, ..self.new_client(target, info).await }
    }
}

pub(super) struct Connection {
    network: Network,
    peer: Peer,
    heartbeats: Heartbeats,
    purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Replication,
    Heartbeats,
    Snapshot,
}

impl Connection {
    /// A replication stream that fails once it is of no more use.
    async fn replicate<S>(&self, requests: S) -> Result<Results<'_>, RPCError<Types>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let mut useless = Box::pin(async {
            let reason = tokio::select! {
                biased;
                () = self.until_overtaken() => "retention has overtaken the follower",
                () = self.until_not_led() => "this node no longer leads the follower",
            };
            unreachable(Status::aborted(reason))
        });
        let results = tokio::select! {
            results = pipeline::open(&self.peer, &self.network, requests) => results?,
            error = &mut useless => return Err(error),
        };
        Ok(failing_with(useless, results))
    }

    /// openraft purges nothing that an open stream still needs, so a follower that is full, frozen
    /// or slow would fill this node's disk. Once the stream has failed, the follower is sent a
    /// snapshot.
    async fn until_overtaken(&self) {
        let mut overdue = self.network.overdue_purge.subscribe();
        // The sender is a field of `self`, so the channel stays open.
        while overdue.changed().await.is_ok() {
            let last_purged = *overdue.borrow_and_update();
            let matched = self.network.replica().and_then(|replica| replica.matched_by(&self.peer));
            if matched < Some(last_purged) {
                break;
            }
        }
    }

    /// openraft waits for every answer on a stream that it has closed. A follower with a stuck disk
    /// gives none, so the stream would keep its entries in memory, and this node's storage open.
    async fn until_not_led(&self) {
        let Some(mut metrics) = self.network.replica().map(|replica| replica.raft.server_metrics())
        else {
            return std::future::pending().await;
        };
        // The present metrics may be from before the stream began.
        metrics.borrow_and_update();
        while metrics.changed().await.is_ok() {
            let now = metrics.borrow_and_update();
            if !now.state.is_leader() || now.membership_config.get_node(&self.peer.id).is_none() {
                break;
            }
        }
    }

    async fn can_take_a_snapshot(&self) -> bool {
        let description = self.peer.describe(peer_api::DescribeRequest::default()).await;
        description.is_some_and(|description| !description.is_unready)
    }

    async fn send_snapshot(&self, vote: Vote, data: Bytes) -> Result<Vote, Status> {
        if !self.can_take_a_snapshot().await {
            // An error would have openraft read the snapshot again, for as long as the node is down.
            drop(data);
            while !self.can_take_a_snapshot().await {
                tokio::time::sleep(ABSENT_FOLLOWER_POLL).await;
            }
            return Err(Status::unavailable("the follower is back, and needs the latest snapshot"));
        }
        self.peer.note_overtaken();
        let chunks = (0..data.len()).step_by(SNAPSHOT_CHUNK_BYTES.get()).map(move |start| {
            let end = data.len().min(start + SNAPSHOT_CHUNK_BYTES.get());
            let vote = Some(messages::vote_to_wire(vote));
            peer_api::SnapshotChunk {
                vote,
                data: data.slice(start..end),
                is_last: end == data.len(),
            }
        });
        // The call has no timeout. Pings notice a dead connection, and a follower whose disk is stuck
        // would only be sent the same again.
        let answer = self.peer.bulk().install_snapshot(stream::iter(chunks)).await;
        messages::required_vote(Some(self.peer.note(answer)?))
    }

    /// A node that has lost data is sent nothing more under its old id, and so counts for nothing.
    fn check_trusted(&self) -> Result<(), Status> {
        if self.peer.has_lost_data() { Err(Status::data_loss("it has lost data")) } else { Ok(()) }
    }

    /// Catches a follower that has lost entries which it had acknowledged, before openraft does.
    async fn check_for_lost_data(&self, result: AppendResult) -> AppendResult {
        if let Ok(Err(AppendError::Conflict { log_id: lacking, .. })) = &result
            && let Some(replica) = self.network.replica()
        {
            divergence::check_follower(&replica, &self.peer, lacking.index)
                .await
                .map_err(unreachable)?;
        }
        result
    }
}

/// Passes `results` on until `failure` completes, and then ends with its error.
fn failing_with<'a>(
    failure: Pin<Box<impl Future<Output = RPCError<Types>> + Send + 'a>>,
    results: Results<'a>,
) -> Results<'a> {
    let next = |(mut failure, mut results): (Pin<Box<_>>, Results<'a>)| async move {
        let result = tokio::select! {
            biased;
            error = &mut failure => Err(error),
            result = results.try_next() => result,
        };
        Ok(result?.map(|result| (result, (failure, results))))
    };
    stream::try_unfold((failure, results), next).boxed()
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
            if this.purpose == Purpose::Heartbeats
                && let Some(replica) = this.network.replica()
            {
                // This comes before the check below, so that a follower with lost data counts as lost.
                this.network.contacts.asked(replica.vote().leader_id, this.peer.id);
                replica.note_progress(&this.peer);
            }
            this.check_trusted().map_err(unreachable)?;
            let results = if this.purpose == Purpose::Heartbeats {
                requests.then(|request| this.heartbeats.send(request)).boxed()
            } else {
                this.replicate(requests).await?
            };
            Ok(results.then(|result| this.check_for_lost_data(result)).boxed())
        })
    }
}

impl NetVote<Types> for Connection {
    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        within(option.hard_ttl(), async {
            let answer = self.peer.control().vote(peer_api::VoteRequest::from(request)).await;
            self.peer.note(answer).and_then(peer_api::VoteResponse::into_raft).map_err(unreachable)
        })
        .await
    }

    /// `election.rs` holds the pre-votes. openraft's default would grant every one, were it asked.
    async fn pre_vote(
        &mut self,
        _: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Err(unreachable(Status::unimplemented("openraft holds no pre-votes")))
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
        let vote = tokio::select! {
            vote = self.send_snapshot(vote, data) => vote,
            closed = cancel => return Err(closed.into()),
        };
        vote.map(SnapshotResponse::new).map_err(|status| Unreachable::new(&status).into())
    }
}

impl NetTransferLeader<Types> for Connection {
    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let request = peer_api::TransferRequest {
            from: Some(messages::vote_to_wire(*request.from_leader())),
            to: *request.to_node_id(),
            last: request.last_log_id().copied().map(id_to_stored),
        };
        within(option.hard_ttl(), async {
            let answer = self.peer.control().transfer_leader(request).await;
            self.peer.note(answer).map(|_| Ok(())).map_err(unreachable)
        })
        .await
    }
}

impl NetBackoff<Types> for Connection {
    fn backoff(&self) -> Option<Backoff> {
        if self.purpose == Purpose::Snapshot {
            let doubled = |pause: &Duration| Some(MAX_SNAPSHOT_BACKOFF.min(*pause * 2));
            let pauses = std::iter::successors(Some(FIRST_SNAPSHOT_BACKOFF), doubled);
            return Some(Backoff::new(pauses));
        }
        Some(Backoff::new(std::iter::repeat(REPLICATION_BACKOFF)))
    }
}
