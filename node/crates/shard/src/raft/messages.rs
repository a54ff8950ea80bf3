//! openraft's requests and responses to and from the peer protocol's messages.

use std::time::Duration;

use openraft::raft::{AppendEntriesRequest, AppendError, VoteRequest, VoteResponse};
use raftlog_core::{Flush, LazyFlush};
use tonic::Status;

use crate::peer_api;
use crate::raft::convert::{self, id_from_stored, id_to_stored};
use crate::raft::types::{AppendAnswer, Types, Vote};

pub(super) fn required<T>(field: Option<T>) -> Result<T, Status> {
    field.ok_or_else(|| Status::invalid_argument("a peer's message lacks a field"))
}

pub(super) fn vote_to_wire(vote: Vote) -> peer_api::Vote {
    let raftlog_core::Vote { term, candidate, won } = convert::vote_to_core(vote);
    peer_api::Vote { term, candidate, won }
}

pub(super) fn required_vote(vote: Option<peer_api::Vote>) -> Result<Vote, Status> {
    required(vote).map(vote_from_wire)
}

fn vote_from_wire(peer_api::Vote { term, candidate, won }: peer_api::Vote) -> Vote {
    convert::vote_from_core(raftlog_core::Vote { term, candidate, won })
}

impl From<VoteRequest<Types>> for peer_api::VoteRequest {
    fn from(request: VoteRequest<Types>) -> Self {
        let VoteRequest { vote, last_log_id, leadership_transfer_from } = request;
        Self {
            vote: Some(vote_to_wire(vote)),
            last: last_log_id.map(id_to_stored),
            leadership_transfer: leadership_transfer_from.is_some(),
        }
    }
}

impl peer_api::VoteRequest {
    /// Without `leadership_transfer`, which `election.rs` deals with.
    pub(super) fn into_raft(self) -> Result<VoteRequest<Types>, Status> {
        Ok(VoteRequest::new(required_vote(self.vote)?, self.last.map(id_from_stored)))
    }
}

impl From<VoteResponse<Types>> for peer_api::VoteResponse {
    fn from(response: VoteResponse<Types>) -> Self {
        let last = response.last_log_id.map(id_to_stored);
        Self { vote: Some(vote_to_wire(response.vote)), last, granted: response.vote_granted }
    }
}

impl peer_api::VoteResponse {
    pub(super) fn into_raft(self) -> Result<VoteResponse<Types>, Status> {
        Ok(VoteResponse::new(
            required_vote(self.vote)?,
            self.last.map(id_from_stored),
            self.granted,
        ))
    }
}

impl peer_api::AppendEntries {
    pub(super) fn new(request: AppendEntriesRequest<Types>, flush: Flush) -> Self {
        let lazy = match flush {
            Flush::Now => None,
            Flush::Lazily(LazyFlush { interval, min_bytes, max_delay }) => {
                Some(peer_api::LazyFlush {
                    interval_us: interval.as_micros() as u64,
                    min_bytes,
                    max_delay_us: max_delay.as_micros() as u64,
                })
            }
        };
        let entries = request.entries.into_iter().map(|entry| {
            let id = Some(id_to_stored(entry.log_id));
            peer_api::Entry { id, body: convert::body_of(entry) }
        });
        Self {
            vote: Some(vote_to_wire(request.vote)),
            previous: request.prev_log_id.map(id_to_stored),
            committed: request.leader_commit.map(id_to_stored),
            entries: entries.collect(),
            lazy,
        }
    }

    pub(super) fn into_raft(self) -> Result<AppendEntriesRequest<Types>, Status> {
        let flush = self.lazy.map_or(Flush::Now, |lazy| {
            Flush::Lazily(LazyFlush {
                interval: Duration::from_micros(lazy.interval_us),
                min_bytes: lazy.min_bytes,
                max_delay: Duration::from_micros(lazy.max_delay_us),
            })
        });
        let entries = self.entries.into_iter().map(|peer_api::Entry { id, body }| {
            let log_id = id_from_stored(required(id)?);
            Ok(convert::entry_from_body(log_id, body, flush)?)
        });
        Ok(AppendEntriesRequest {
            vote: required_vote(self.vote)?,
            prev_log_id: self.previous.map(id_from_stored),
            leader_commit: self.committed.map(id_from_stored),
            entries: entries.collect::<Result<_, Status>>()?,
        })
    }
}

impl From<AppendAnswer> for peer_api::AppendResult {
    fn from(result: AppendAnswer) -> Self {
        let mut message = Self::default();
        match result {
            Ok(matched) => message.matched = matched.map(id_to_stored),
            Err(AppendError::Conflict { log_id, hint: _ }) => {
                message.conflict = Some(id_to_stored(log_id))
            }
            Err(AppendError::HigherVote(higher)) => message.higher = Some(vote_to_wire(higher)),
        }
        message
    }
}

impl peer_api::AppendResult {
    pub(super) fn into_raft(self) -> AppendAnswer {
        match (self.higher.map(vote_from_wire), self.conflict) {
            (Some(higher), _) => Err(AppendError::HigherVote(higher)),
            (_, Some(id)) => Err(AppendError::Conflict { log_id: id_from_stored(id), hint: None }),
            _ => Ok(self.matched.map(id_from_stored)),
        }
    }
}
