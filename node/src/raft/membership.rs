//! The leader's side of letting a node in: a new one, or one that replaces its former self.
//!
//! The newcomer keeps asking, and each call takes the one step that is due: add it as a learner,
//! wait until it has caught up, make it a voter. Nothing is remembered between calls, so any leader
//! can take the next step, whichever node has crashed meanwhile. Members keep asking too, which is
//! how a new address is noted, and how a change that was left half done is finished.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use openraft::ChangeMembers;
use openraft::async_runtime::WatchReceiver;

use raftlog_core::LogIndex;

use super::types::{Membership, NodeInfo, StoredMembership};
use super::{Follower, Leader, Replica, convert};
use crate::types::pb::peer::MemberStatus;
use crate::types::pb::stored::Member;

/// A learner that is no further behind than this holds no append up for long once it votes.
const CAUGHT_UP_ENTRIES: u64 = 256;

pub(super) type Change = ChangeMembers<u64, NodeInfo>;

/// What a node says of itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JoinKind {
    /// Its node id has been a voter's.
    FormerVoter,
    /// It has a member's name, under a new id.
    Replacement,
    /// The same, or else it would be a further member.
    Joiner,
}

impl Replica {
    pub async fn enrol(self: &Arc<Self>, member: Member, claim: JoinKind) -> MemberStatus {
        // This needs no majority, which that very node may be keeping this leader from having.
        let has_lost_data = |it: &Follower| it.peer.has_lost_data.load(Ordering::Relaxed);
        let followers = self.followers();
        if followers.iter().any(|it| it.peer.id == member.node_id && has_lost_data(it)) {
            return MemberStatus::Renew;
        }
        let Some(current) = self.settled_membership() else { return MemberStatus::AskTheLeader };
        let (id, leader) = (member.node_id, *self.raft.node_id());
        let has_caught_up = followers.iter().any(|it| it.peer.id == id && self.is_near_the_end(it));
        let (standing, change) =
            decide(current.membership(), leader, &followers, member, claim, has_caught_up);
        if standing == MemberStatus::Voter && change.is_none() {
            return standing;
        }
        // A leader that has been deposed without knowing it may be wrong about all the rest.
        if self.confirm_leadership().await.is_none() {
            return MemberStatus::AskTheLeader;
        }
        let Some(change) = change else { return standing };
        tracing::info!(node_id = id, ?change, "changing the membership");
        if self.change(current, change).await { standing } else { MemberStatus::AskTheLeader }
    }

    /// What it lacks is still on the heap, which is a few megabytes however many entries that makes.
    fn is_near_the_end(&self, follower: &Follower) -> bool {
        let next = follower.matched.map(|matched| LogIndex(matched).next());
        let is_cached =
            |next: LogIndex| self.topics.log.read_cached(next..next.next(), 0).is_some();
        follower.is_in_touch && follower.lag <= CAUGHT_UP_ENTRIES && next.is_some_and(is_cached)
    }

    /// `None` unless this node leads, and its latest membership is committed.
    pub(super) fn settled_membership(&self) -> Option<Arc<StoredMembership>> {
        let metrics = self.raft.server_metrics().borrow_watched().clone();
        let is_committed = metrics.membership_config == metrics.committed_membership_config;
        (is_committed && self.view.borrow().route == Leader::Local)
            .then_some(metrics.membership_config)
    }

    /// Makes a change that was decided on `basis`, unless another came first. Returns whether it
    /// is known to be committed.
    pub(super) async fn change(
        self: &Arc<Self>,
        basis: Arc<StoredMembership>,
        change: Change,
    ) -> bool {
        // Spawned, because the caller may hang up between the two steps of a change.
        let replica = self.clone();
        let changed = tokio::spawn(async move {
            let _alone = replica.enrolling.try_lock().ok()?;
            replica.settled_membership().filter(|now| *now == basis)?;
            replica.raft.change_membership(change, false).await.ok()
        });
        matches!(changed.await, Ok(Some(_)))
    }
}

/// Whether a node's promotion is only half done. Until it is whole the old voters must have a
/// majority of their own, so this node cannot stand in for one of them, and must not look as if it could.
pub(super) fn is_incoming(membership: &Membership, id: u64) -> bool {
    matches!(&membership.get_joint_config()[..], [old, new] if !old.contains(&id) && new.contains(&id))
}

/// The member's standing once the change, if there is one, has been made.
fn decide(
    membership: &Membership,
    leader: u64,
    followers: &[Follower],
    member: Member,
    claim: JoinKind,
    has_caught_up: bool,
) -> (MemberStatus, Option<Change>) {
    let id = member.node_id;
    let follower = |id: u64| followers.iter().find(|follower| follower.peer.id == id);
    let namesakes =
        membership.nodes().filter(|(other, seat)| seat.name == member.name && **other != id);
    let namesakes: BTreeSet<u64> = namesakes.map(|(other, _)| *other).collect();
    let sets = membership.get_joint_config();
    let voters = sets.last().cloned().unwrap_or_default();
    let seat = convert::seats(vec![member]);
    let is_live =
        |&other: &u64| other == leader || follower(other).is_some_and(|it| it.is_in_touch);
    let standing = if voters.contains(&id) { MemberStatus::Voter } else { MemberStatus::Learner };

    if sets.len() > 1 {
        (MemberStatus::AskTheLeader, Some(Change::ReplaceAllVoters(voters)))
    } else if membership.get_node(&id).is_none() {
        match claim {
            JoinKind::FormerVoter | JoinKind::Replacement if namesakes.is_empty() => {
                (MemberStatus::NotAMember, None)
            }
            JoinKind::FormerVoter => (MemberStatus::Renew, None),
            _ if namesakes.iter().any(is_live) => (MemberStatus::NameTaken, None),
            _ => (MemberStatus::Learner, Some(Change::AddNodes(seat))),
        }
    } else if membership.get_node(&id) != seat.get(&id) {
        (standing, Some(Change::SetNodes(seat)))
    } else if standing == MemberStatus::Voter {
        // Learners that were wiped again before they could vote.
        (standing, (!namesakes.is_empty()).then_some(Change::RemoveNodes(namesakes)))
    } else if has_caught_up {
        let swapped = voters.difference(&namesakes).copied().chain([id]).collect();
        (MemberStatus::Voter, Some(Change::ReplaceAllVoters(swapped)))
    } else {
        (standing, None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_incoming_until_the_old_voters_are_no_longer_needed() {
        let incoming = |sets: &[&[u64]]| {
            let sets = sets.iter().map(|set| set.iter().copied().collect()).collect();
            let membership = Membership::new_with_defaults(sets, 1..=4);
            Vec::from_iter((1..=4).filter(|&id| is_incoming(&membership, id)))
        };
        assert_eq!(incoming(&[&[1, 3], &[1, 2, 3]]), [2]);
        assert_eq!(incoming(&[&[1, 2, 3], &[1, 2, 4]]), [4]);
        assert_eq!(incoming(&[&[1, 2, 3]]), [0; 0]);
    }
}
