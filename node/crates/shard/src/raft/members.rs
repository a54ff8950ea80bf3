//! The members, as Raft reports them and as it is asked to change them.
//!
//! A change of voters goes through a *joint* membership, in which the old set and the new set must
//! each have a majority. The shard's `membership.rs` decides which changes to make.

use std::collections::BTreeSet;

use openraft::async_runtime::WatchReceiver;
use openraft::{ChangeMembers, ServerState};
use raftlog_core::LogIndex;
use raftlog_proto::v1::Role;
use raftlog_state::stored::{self, Member};

use crate::peers::Peer;
use crate::raft::leader::{Leader, LeaderHint};
use crate::raft::types::{LogId, Membership};
use crate::raft::{Replica, convert};

/// What Raft last said of this node. Getting it never waits for Raft.
pub struct Report {
    pub role: Role,
    pub term: u64,
    pub committed: Option<u64>,
    /// Empty until the first entry has arrived.
    pub members: Vec<Member>,
    pub voters: BTreeSet<u64>,
}

/// Another member, as its leader sees it.
pub struct Follower {
    pub peer: Peer,
    pub is_voter: bool,
    /// The last entry that the follower has acknowledged.
    pub matched: Option<u64>,
    /// How many of the leader's entries the follower has yet to acknowledge.
    pub lag: u64,
    /// The follower has answered one of the last few heartbeats.
    pub is_in_touch: bool,
}

/// A leader's latest membership, which is committed.
#[derive(Clone, PartialEq)]
pub(crate) struct SettledMembership {
    pub membership: stored::Membership,
    /// The entry that holds the membership. It tells equal memberships of different times apart.
    entry: Option<LogId>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum MembershipChange {
    AddLearner(Member),
    UpdateAddresses(Member),
    RemoveLearners(BTreeSet<u64>),
    /// Former voters that are not in the set leave the cluster.
    ReplaceVoters(BTreeSet<u64>),
}

/// The one rule for who is a voter.
///
/// A node whose promotion is only half done is no voter yet. During a joint membership the old voters
/// need a majority of their own, so that node cannot stand in for any of them. The promotion is
/// complete only once its second step is committed, since a crash can still undo that step.
fn voters(latest: &Membership, committed: &Membership) -> BTreeSet<u64> {
    let voters = latest.get_joint_config().first().cloned().unwrap_or_default();
    match &committed.get_joint_config()[..] {
        [old, _new] => &voters & old,
        _ => voters,
    }
}

impl Replica {
    pub fn report(&self) -> Report {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        let membership = metrics.membership_config.membership();
        let voters = voters(membership, metrics.committed_membership_config.membership());
        let LeaderHint { latest, resigned, .. } = *self.hint.borrow();
        let is_deposed = resigned == Some(metrics.vote) || latest > Some(metrics.vote);
        let role = match metrics.state {
            ServerState::Leader if is_deposed => Role::Follower,
            ServerState::Leader => Role::Leader,
            ServerState::Follower if voters.contains(&metrics.id) => Role::Follower,
            ServerState::Follower | ServerState::Learner => Role::Learner,
            ServerState::Candidate => Role::Candidate,
            ServerState::Shutdown => Role::Unreachable,
        };
        Report {
            role,
            term: metrics.current_term,
            committed: metrics.local_committed.map(|id| id.index),
            members: membership.nodes().map(|(&id, info)| convert::member(id, info)).collect(),
            voters,
        }
    }

    /// Empty unless this node leads. Sorted by name.
    pub fn followers(&self) -> Vec<Follower> {
        let metrics = self.raft.metrics().borrow_watched().clone();
        let membership = metrics.membership_config.membership();
        let voters = voters(membership, metrics.committed_membership_config.membership());
        let max_silence = self.peers.timing().answer_lifetime;
        let count = |index: Option<u64>| index.map_or(0, |index| index + 1);
        let follower = |(id, matched): (&u64, &Option<LogId>)| {
            let info = membership.get_node(id).filter(|_| *id != metrics.id)?;
            let matched = matched.map(|id| id.index);
            Some(Follower {
                peer: self.peers.get(&convert::member(*id, info)),
                is_voter: voters.contains(id),
                matched,
                lag: count(metrics.last_log_index).saturating_sub(count(matched)),
                is_in_touch: self.contacts.has_answered_within(
                    metrics.vote.leader_id,
                    *id,
                    max_silence,
                ),
            })
        };
        let mut followers: Vec<_> =
            metrics.replication.iter().flatten().filter_map(follower).collect();
        followers.sort_by(|left, right| left.peer.name.cmp(&right.peer.name));
        followers
    }

    /// On a leader, the last entry that a follower has acknowledged.
    pub(super) fn matched_by(&self, follower: &Peer) -> Option<LogIndex> {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        let matched = metrics.replication.as_ref()?.get(&follower.id)?;
        matched.map(|id| LogIndex(id.index))
    }

    /// `None` unless this node leads, and its latest membership is committed.
    pub fn settled_membership(&self) -> Option<SettledMembership> {
        let metrics = self.raft.server_metrics().borrow_watched().clone();
        let latest = metrics.membership_config;
        let is_settled =
            latest == metrics.committed_membership_config && self.leader() == Leader::Local;
        is_settled.then(|| SettledMembership {
            membership: convert::membership_to_stored(latest.membership()),
            entry: *latest.log_id(),
        })
    }

    /// Returns whether the change is known to be committed. Dropping the future may leave a joint
    /// membership behind.
    pub async fn change_membership(&self, change: MembershipChange) -> bool {
        let info_of = |member| convert::node_infos(vec![member]);
        let change = match change {
            MembershipChange::AddLearner(member) => ChangeMembers::AddNodes(info_of(member)),
            MembershipChange::UpdateAddresses(member) => ChangeMembers::SetNodes(info_of(member)),
            MembershipChange::RemoveLearners(ids) => ChangeMembers::RemoveNodes(ids),
            MembershipChange::ReplaceVoters(ids) => ChangeMembers::ReplaceAllVoters(ids),
        };
        let keeps_former_voters = false;
        self.raft.change_membership(change, keeps_former_voters).await.is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_becomes_a_voter_only_when_the_old_voters_are_no_longer_needed() {
        let membership = |sets: &[&[u64]]| {
            let sets = sets.iter().map(|set| set.iter().copied().collect()).collect();
            Membership::new_with_defaults(sets, 1..=4)
        };
        let old = membership(&[&[1, 2, 3]]);
        let new = membership(&[&[1, 2, 4]]);
        let joint = membership(&[&[1, 2, 3], &[1, 2, 4]]);
        let voters_of = |latest, committed| Vec::from_iter(voters(latest, committed));
        let growing = membership(&[&[1, 3], &[1, 2, 3]]);
        assert_eq!(voters_of(&growing, &growing), [1, 3]);
        assert_eq!(voters_of(&joint, &old), [1, 2, 3]);
        assert_eq!(voters_of(&joint, &joint), [1, 2, 3]);
        assert_eq!(voters_of(&new, &joint), [1, 2]);
        assert_eq!(voters_of(&new, &new), [1, 2, 4]);
    }
}
