//! openraft's type parameters, filled in.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use openraft::errors::{ClientWriteError, ForwardReason};
use openraft::raft::ClientWriteResult;
use openraft::raft::responder::Responder;
use openraft::type_config::alias;
use openraft::{OptionalSend, impls};

use raftlog_core::Flush;

use crate::ledger::Applied;
use crate::ticket::{Abort, Ticket};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Types;

impl openraft::RaftTypeConfig for Types {
    type D = Proposal;
    type R = Option<Applied>;
    type NodeId = u64;
    type Node = Seat;
    type Term = u64;
    type LeaderId = impls::leader_id_adv::LeaderId<u64, u64>;
    type Vote = impls::Vote<Self::LeaderId>;
    type Payload = openraft::EntryPayload<Proposal, u64, Seat>;
    type Entry = openraft::Entry<Self::LeaderId, Self::Payload>;
    type Responder<T: OptionalSend + 'static> = Reply<T>;
    type Batch<T: OptionalSend + 'static> = impls::InlineBatch<T>;
    type AsyncRuntime = impls::TokioRuntime;
    type ErrorSource = impls::BoxedErrorSource;
}

pub type Raft = openraft::Raft<Types, super::state_machine::StateMachine>;
pub type Entry = alias::EntryOf<Types>;
pub type LeaderId = alias::LeaderIdOf<Types>;
pub type LogId = alias::LogIdOf<Types>;
pub type Vote = alias::VoteOf<Types>;
pub type Membership = openraft::Membership<u64, Seat>;
pub type StoredMembership = alias::StoredMembershipOf<Types>;
/// Its data is an encoded `stored.Checkpoint`.
pub type Snapshot = alias::SnapshotOf<Types, Bytes>;
pub type SnapshotMeta = alias::SnapshotMetaOf<Types>;

/// A member, apart from its node id.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Seat {
    pub name: String,
    pub peer_address: String,
    pub client_address: String,
}

/// An entry's body, exactly as it is stored and replicated.
#[derive(Clone)]
pub struct Proposal {
    pub body: Bytes,
    /// How the leader wants it flushed. It matters only on the way into a log.
    pub flush: Flush,
    /// Only on the leader, on the way into its log.
    pub ticket: Option<Arc<Ticket>>,
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.body.len())
    }
}

impl fmt::Debug for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Leaves Raft's marks on a ticket. openraft wants it generic, hence the function pointer.
pub struct Reply<T> {
    /// `None` once it has been completed.
    ticket: Option<Arc<Ticket>>,
    complete: fn(&Ticket, T),
}

impl Reply<ClientWriteResult<Types>> {
    pub fn to(ticket: Arc<Ticket>) -> Self {
        let complete = |ticket: &Ticket, result: ClientWriteResult<Types>| match result {
            Ok(response) => match response.data {
                Some(applied) => ticket.applied(applied),
                None => ticket.abort(Abort::Discarded),
            },
            // openraft gives this only before it assigns an index.
            Err(ClientWriteError::ForwardToLeader(refusal)) => ticket.abort(match refusal.reason {
                ForwardReason::LeaseExpired => Abort::LeaseExpired,
                _ => Abort::NotLeader,
            }),
            Err(_) => ticket.abort(Abort::Discarded),
        };
        Self { ticket: Some(ticket), complete }
    }
}

impl<T: 'static> Responder<Types, T> for Reply<T> {
    fn on_commit(&mut self, _: LogId) {
        self.ticket.iter().for_each(|ticket| ticket.committed());
    }

    fn on_complete(mut self, result: T) {
        if let Some(ticket) = self.ticket.take() {
            (self.complete)(&ticket, result);
        }
    }
}

impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        self.ticket.iter().for_each(|ticket| ticket.abort(Abort::Discarded));
    }
}
