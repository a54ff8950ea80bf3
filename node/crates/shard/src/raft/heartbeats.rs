//! The leader's heartbeats to one follower.
//!
//! openraft sends no heartbeat until the last one is answered. A follower that is far away, or is
//! storing its vote, would then hear too few, and a read would wait for two round trips. Here each
//! heartbeat is a call of its own, and openraft waits only until the next is due. openraft gets the
//! latest answer that it has not seen, whichever heartbeat that was for.
//!
//! openraft then takes the answer for newer than it is. That decides nothing: reads are confirmed
//! by `confirmations.rs`, and a lost majority is noticed by `contact.rs`.

use std::sync::Arc;

use openraft::raft::{AppendEntriesRequest, AppendError};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tonic::Status;

use crate::peer_api;
use crate::peer_api::Digest;
use crate::peers::Peer;
use crate::raft::messages;
use crate::raft::network::{AppendResult, Network, unreachable, within};
use crate::raft::types::{AppendAnswer, LogId, Types};

#[derive(Clone)]
pub(super) struct Heartbeats {
    network: Network,
    follower: Peer,
    unseen: Arc<Unseen>,
}

/// The latest answer, until openraft takes it.
#[derive(Default)]
struct Unseen {
    /// With the entry that the heartbeat expected the follower to have.
    answer: Mutex<Option<(Option<LogId>, AppendResult)>>,
    arrived: Notify,
}

impl Heartbeats {
    pub fn new(network: Network, follower: Peer) -> Self {
        Self { network, follower, unseen: Arc::default() }
    }

    pub async fn send(&self, request: AppendEntriesRequest<Types>) -> AppendResult {
        if self.network.replica().is_some_and(|replica| replica.must_be_silent()) {
            return Err(unreachable(Status::unavailable("no majority answers this leader")));
        }
        let expected = request.prev_log_id;
        let heartbeats = self.clone();
        self.network.storage.env.spawn(async move {
            let limit = heartbeats.network.peers.timing().disk_call;
            if let Ok(answer) = tokio::time::timeout(limit, heartbeats.call(request)).await {
                *heartbeats.unseen.answer.lock() = Some((expected, answer.map_err(unreachable)));
                heartbeats.unseen.arrived.notify_one();
            }
        });
        within(self.network.peers.timing().heartbeat_interval, self.next_answer(expected)).await
    }

    async fn next_answer(&self, expected: Option<LogId>) -> AppendResult {
        loop {
            self.unseen.arrived.notified().await;
            match self.unseen.answer.lock().take() {
                // openraft would take an old conflict to be at the entry that it expects now.
                Some((expected_then, Ok(Err(AppendError::Conflict { .. }))))
                    if expected_then != expected => {}
                Some((_, answer)) => return answer,
                None => {}
            }
        }
    }

    async fn call(&self, request: AppendEntriesRequest<Types>) -> Result<AppendAnswer, Status> {
        let Self { network, follower, .. } = self;
        let stamp = network.confirmations.stamp(request.vote.leader_id);
        let message = network.message_for(request);
        let peer_api::HeartbeatResult { result, disk, log_room_bytes, digest } =
            follower.note(follower.control().heartbeat(message).await)?;
        follower.set_log_room_bytes(log_room_bytes);
        follower.set_disk(disk.unwrap_or_default());
        if let Some(replica) = network.replica()
            && let Some(Digest { entry: Some(entry), value }) = digest
            && let Some(is_same) = replica.store.digests.compare(entry, value)
        {
            follower.set_differs(!is_same, entry.index);
        }
        let result = messages::required(result)?.into_raft();
        network.note_answer(follower.id, stamp, &result);
        Ok(result)
    }
}
