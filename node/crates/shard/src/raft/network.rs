//! What all of this node's calls to the other members share.
//!
//! openraft makes several connections to each follower (`connection.rs`), and drops them as it likes. What
//! their answers prove must outlast them, so they all report to one [`Network`].

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::stream::BoxStream;
use openraft::errors::{RPCError, Unreachable};
use openraft::raft::AppendEntriesRequest;
use raftlog_core::LogIndex;
use raftlog_store::Storage;
use tokio::sync::watch;
use tonic::Status;

use crate::peer_api::AppendEntries;
use crate::peers::Peers;
use crate::raft::Replica;
use crate::raft::confirmations::{Confirmations, Stamp};
use crate::raft::contact::Contacts;
use crate::raft::types::{AppendAnswer, Types};

pub(super) type AppendResult = Result<AppendAnswer, RPCError<Types>>;
pub(super) type Results<'a> = BoxStream<'a, AppendResult>;

#[derive(Clone)]
pub(super) struct Network {
    pub peers: Arc<Peers>,
    pub storage: Arc<Storage>,
    pub confirmations: Arc<Confirmations>,
    pub contacts: Arc<Contacts>,
    /// The last entry of a purge that a stream is holding up. It is sent again until the purge is done.
    pub overdue_purge: watch::Sender<LogIndex>,
    /// Set once Raft has started, which itself takes a `Network`.
    pub replica: Arc<OnceLock<Weak<Replica>>>,
}

impl Network {
    pub fn replica(&self) -> Option<Arc<Replica>> {
        self.replica.get()?.upgrade()
    }

    /// The message for a heartbeat or for entries. It tells the follower the leader's flush mode.
    pub fn message_for(&self, request: AppendEntriesRequest<Types>) -> AppendEntries {
        AppendEntries::new(request, self.storage.flush_mode.current().flush)
    }

    /// Notes a follower's answer to a heartbeat or to entries.
    pub fn note_answer(&self, follower: u64, stamp: Stamp, result: &AppendAnswer) {
        self.confirmations.record(follower, stamp, result);
        self.contacts.answered(stamp.leader, follower);
    }
}

pub(super) fn unreachable(status: Status) -> RPCError<Types> {
    Unreachable::new(&status).into()
}

/// openraft names a time limit for each call, but never ends a call that passes it.
pub(super) async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, RPCError<Types>>>,
) -> Result<T, RPCError<Types>> {
    let answer = tokio::time::timeout(limit, call).await;
    answer.map_err(|_| unreachable(Status::deadline_exceeded("there is no answer yet")))?
}
