//! What all of this node's calls to the other members share.
//!
//! openraft makes several connections to each follower (`connection.rs`), and drops them as it likes. What
//! their answers prove must outlast them, so they all report to one [`Network`].

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::stream::BoxStream;
use openraft::errors::{RPCError, Unreachable};
use raftlog_core::LogIndex;
use raftlog_store::Storage;
use tokio::sync::watch;
use tonic::Status;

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
    /// Sent again and again while the purge up to this entry is overdue.
    pub overdue_purge: watch::Sender<LogIndex>,
    /// Set as soon as there is one.
    pub replica: Arc<OnceLock<Weak<Replica>>>,
}

impl Network {
    pub fn replica(&self) -> Option<Arc<Replica>> {
        self.replica.get()?.upgrade()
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

/// openraft names a time limit for each call, but never ends one.
pub(super) async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, RPCError<Types>>>,
) -> Result<T, RPCError<Types>> {
    let answer = tokio::time::timeout(limit, call).await;
    answer.map_err(|_| unreachable(Status::deadline_exceeded("there is no answer yet")))?
}
