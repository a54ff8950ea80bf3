//! openraft's values to and from the commit log's and the stored messages.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use bytes::Bytes;
use openraft::EntryPayload;
use openraft::impls::leader_id_adv::LeaderId;
use prost::Message;
use raftlog_core as core;
use raftlog_core::{Flush, LogIndex};
use raftlog_state::entry::kind::{
    BLANK, BOUNDARY, CONTROL, MEMBERSHIP, MOVE, MOVED_BATCHES, RELOCATE, RELOCATIONS,
};
use raftlog_state::stored;

use crate::raft::types::{
    Entry, EntryBody, LogId, Membership, NodeInfo, SnapshotMeta, StoredMembership, Vote,
};

fn log_id(term: u64, node_id: u64, index: u64) -> LogId {
    LogId::new(LeaderId { term, node_id }, index)
}

pub(super) fn id_to_core(id: LogId) -> core::EntryId {
    core::EntryId {
        term: id.leader_id.term,
        leader: id.leader_id.node_id,
        index: LogIndex(id.index),
    }
}

pub(super) fn id_from_core(id: core::EntryId) -> LogId {
    log_id(id.term, id.leader, id.index.0)
}

pub(super) fn id_to_stored(id: LogId) -> stored::EntryId {
    stored::EntryId { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
}

pub(super) fn id_from_stored(id: stored::EntryId) -> LogId {
    log_id(id.term, id.leader, id.index)
}

pub(super) fn vote_to_core(vote: Vote) -> core::Vote {
    core::Vote { term: vote.leader_id.term, candidate: vote.leader_id.node_id, won: vote.committed }
}

pub(super) fn vote_from_core(vote: core::Vote) -> Vote {
    Vote { leader_id: LeaderId { term: vote.term, node_id: vote.candidate }, committed: vote.won }
}

pub(super) fn body_of(entry: Entry) -> Bytes {
    match entry.payload {
        EntryPayload::Normal(proposal) => proposal.body,
        EntryPayload::Blank => Bytes::from_static(&[BLANK]),
        EntryPayload::Membership(membership) => membership_body(&membership_to_stored(&membership)),
    }
}

pub(super) fn membership_body(membership: &stored::Membership) -> Bytes {
    [vec![MEMBERSHIP], membership.encode_to_vec()].concat().into()
}

/// `flush` is how the leader wants the entry flushed. Some kinds of entry are always flushed at once.
pub(super) fn entry_from_body(log_id: LogId, body: Bytes, flush: Flush) -> io::Result<Entry> {
    let payload = match body.split_first() {
        Some((&BLANK, _)) => EntryPayload::Blank,
        Some((&MEMBERSHIP, rest)) => {
            EntryPayload::Membership(membership_from_stored(stored::Membership::decode(rest)?)?)
        }
        Some((&(CONTROL | RELOCATE | RELOCATIONS | MOVE | MOVED_BATCHES | BOUNDARY), _)) => {
            EntryPayload::Normal(EntryBody { body, flush: Flush::Now, trackers: None })
        }
        _ => EntryPayload::Normal(EntryBody { body, flush, trackers: None }),
    };
    Ok(Entry { log_id, payload })
}

pub(super) fn member(node_id: u64, info: &NodeInfo) -> stored::Member {
    let NodeInfo { name, peer_address, client_address } = info.clone();
    stored::Member { node_id, name, peer_address, client_address }
}

pub(super) fn node_infos(members: Vec<stored::Member>) -> BTreeMap<u64, NodeInfo> {
    let info = |stored::Member { node_id, name, peer_address, client_address }| {
        (node_id, NodeInfo { name, peer_address, client_address })
    };
    members.into_iter().map(info).collect()
}

pub(super) fn membership_to_stored(membership: &Membership) -> stored::Membership {
    let voters_of =
        |set: &BTreeSet<u64>| stored::Voters { node_ids: set.iter().copied().collect() };
    stored::Membership {
        members: membership.nodes().map(|(&id, info)| member(id, info)).collect(),
        voters: membership.get_joint_config().iter().map(voters_of).collect(),
    }
}

fn membership_from_stored(stored: stored::Membership) -> io::Result<Membership> {
    if stored.members.is_empty() {
        return Ok(Membership::default());
    }
    let voters = stored.voters.into_iter().map(|set| set.node_ids.into_iter().collect()).collect();
    Membership::new(voters, node_infos(stored.members)).map_err(io::Error::other)
}

pub(super) fn meta_of(checkpoint: &stored::Checkpoint) -> io::Result<SnapshotMeta> {
    let membership = membership_from_stored(checkpoint.membership.clone().unwrap_or_default())?;
    let entry = checkpoint.membership_entry.map(id_from_stored);
    let last_membership = StoredMembership::new(entry, membership);
    Ok(SnapshotMeta { last_log_id: checkpoint.last.map(id_from_stored), last_membership })
}
