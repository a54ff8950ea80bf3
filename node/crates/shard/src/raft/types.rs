//! openraft's type parameters, filled in.

use std::fmt;

use bytes::Bytes;
use openraft::errors::{ClientWriteError, ForwardReason};
use openraft::raft::ClientWriteResult;
use openraft::raft::responder::Responder;
use openraft::type_config::alias;
use openraft::{OptionalSend, impls};
use raftlog_core::Flush;
use raftlog_state::Applied;

use crate::raft::tracker::{Abort, Trackers};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Types;

impl openraft::RaftTypeConfig for Types {
    type D = EntryBody;
    type R = Option<Applied>;
    type NodeId = u64;
    type Node = NodeInfo;
    type Term = u64;
    type LeaderId = impls::leader_id_adv::LeaderId<u64, u64>;
    type Vote = impls::Vote<Self::LeaderId>;
    type Membership = Membership;
    type MembershipEdit = openraft::ChangeMembers<u64, NodeInfo>;
    type Payload = openraft::EntryPayload<EntryBody, Membership>;
    type Entry = openraft::Entry<Self::LeaderId, Self::Payload>;
    type Responder<T: OptionalSend + 'static> = TrackerResponder<T>;
    type Batch<T: OptionalSend + 'static> = impls::InlineBatch<T>;
    type AsyncRuntime = impls::TokioRuntime;
    type ErrorSource = impls::BoxedErrorSource;
}

/// A follower's answer to entries or to a heartbeat.
pub(super) type AppendAnswer = openraft::raft::AppendResult<Types>;
pub(super) type Entry = alias::EntryOf<Types>;
pub(super) type LeaderId = alias::LeaderIdOf<Types>;
pub(super) type LogId = alias::LogIdOf<Types>;
pub(super) type Vote = alias::VoteOf<Types>;
pub(super) type Membership = openraft::Membership<u64, NodeInfo>;
pub(super) type StoredMembership = alias::StoredMembershipOf<Types>;
/// Its data is an encoded `stored.Checkpoint`.
pub(super) type Snapshot = alias::SnapshotOf<Types, Bytes>;
pub(super) type SnapshotMeta = alias::SnapshotMetaOf<Types>;

/// A member, apart from its node id.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct NodeInfo {
    pub name: String,
    pub peer_address: String,
    pub client_address: String,
}

/// An entry's body, exactly as it is stored and replicated.
#[derive(Clone)]
pub(super) struct EntryBody {
    pub body: Bytes,
    /// How the leader wants the entry flushed. That matters only on the way into a log.
    pub flush: Flush,
    /// Only on the leader, on the way into its log.
    pub trackers: Option<Trackers>,
}

impl fmt::Display for EntryBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.body.len())
    }
}

impl fmt::Debug for EntryBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Leaves Raft's marks on an entry's trackers. openraft wants a responder to be generic, hence the function pointer.
pub(super) struct TrackerResponder<T> {
    /// `None` once the result has come.
    trackers: Option<Trackers>,
    complete: fn(&Trackers, T),
}

fn mark_result(trackers: &Trackers, result: ClientWriteResult<Types>) {
    let abort = match result.map(|response| response.data.unwrap_or(Applied::Done)) {
        Ok(Applied::Each(parts)) => {
            return trackers
                .iter()
                .zip(&*parts)
                .for_each(|(tracker, part)| tracker.applied(part.clone()));
        }
        Ok(applied) => return trackers.iter().for_each(|tracker| tracker.applied(applied.clone())),
        // openraft gives this only before it assigns an index.
        Err(ClientWriteError::ForwardToLeader(refusal)) => match refusal.reason {
            ForwardReason::LeaseExpired => Abort::CutOff,
            _ => Abort::NotLeader,
        },
        Err(_) => Abort::Discarded,
    };
    trackers.iter().for_each(|tracker| tracker.abort(abort.clone()));
}

impl TrackerResponder<ClientWriteResult<Types>> {
    pub fn to(trackers: Trackers) -> Self {
        Self { trackers: Some(trackers), complete: mark_result }
    }
}

impl<T: 'static> Responder<Types, T> for TrackerResponder<T> {
    fn on_commit(&mut self, _: LogId) {
        self.trackers.as_deref().unwrap_or_default().iter().for_each(|tracker| tracker.committed());
    }

    fn on_complete(mut self, result: T) {
        if let Some(trackers) = self.trackers.take() {
            (self.complete)(&trackers, result);
        }
    }
}

impl<T> Drop for TrackerResponder<T> {
    fn drop(&mut self) {
        for tracker in self.trackers.as_deref().unwrap_or_default() {
            tracker.abort(Abort::Discarded);
        }
    }
}
