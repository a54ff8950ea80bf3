//! The leader's side of replacing a member that has lost data with its new self.
//!
//! The newcomer keeps asking, and each call takes the one step that is due: add it as a learner,
//! wait until it has caught up, swap it for the old voter. Nothing is remembered between calls, so
//! any leader can take the next step, whichever node has crashed meanwhile.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use openraft::ChangeMembers;
use openraft::async_runtime::WatchReceiver;

use super::types::{Membership, Seat};
use super::{Follower, Replica, Route, convert};
use crate::pb::peer::Standing;
use crate::pb::stored::Member;

/// A learner that is no further behind than this holds no append up for long once it votes.
const CAUGHT_UP_ENTRIES: u64 = 256;

type Change = ChangeMembers<u64, Seat>;

impl Replica {
    /// `is_new` says that the member's node id has never been a voter's.
    pub async fn enrol(self: &Arc<Self>, member: Member, is_new: bool) -> Standing {
        let metrics = self.raft.server_metrics().borrow_watched().clone();
        if self.view.borrow().route != Route::Here {
            return Standing::AskTheLeader;
        }
        let (id, membership) = (member.node_id, metrics.membership_config.membership());
        let is_committed = metrics.membership_config == metrics.committed_membership_config;
        let (standing, change) = decide(membership, metrics.id, &self.followers(), member, is_new);
        if standing == Standing::Voter && change.is_none() && is_committed {
            return standing;
        }
        // A leader that has been deposed without knowing it may be wrong about all the rest.
        if !is_committed || self.confirm_lead().await.is_none() {
            return Standing::AskTheLeader;
        }
        let Some(change) = change else { return standing };

        // Spawned, because the caller may hang up between the two steps of a change.
        let replica = self.clone();
        let changed = tokio::spawn(async move {
            let _alone = replica.enrolling.try_lock().ok()?;
            let now = replica.raft.server_metrics().borrow_watched().membership_config.clone();
            (now == metrics.membership_config).then_some(())?;
            tracing::info!(node_id = id, ?change, "changing the membership");
            replica.raft.change_membership(change, false).await.ok()
        });
        if matches!(changed.await, Ok(Some(_))) { standing } else { Standing::AskTheLeader }
    }
}

/// The member's standing once the change, if there is one, has been made.
fn decide(
    membership: &Membership,
    leader: u64,
    followers: &[Follower],
    member: Member,
    is_new: bool,
) -> (Standing, Option<Change>) {
    let id = member.node_id;
    let follower = |id: u64| followers.iter().find(|follower| follower.peer.id == id);
    let namesakes =
        membership.nodes().filter(|(other, seat)| seat.name == member.name && **other != id);
    let namesakes: BTreeSet<u64> = namesakes.map(|(other, _)| *other).collect();
    let sets = membership.get_joint_config();
    let voters = sets.last().cloned().unwrap_or_default();

    let Some(own) = follower(id) else {
        let is_live =
            |&other: &u64| other == leader || follower(other).is_some_and(|it| it.is_in_touch);
        return match () {
            () if namesakes.is_empty() => (Standing::Stranger, None),
            () if !is_new => (Standing::Renew, None),
            () if namesakes.iter().any(is_live) => (Standing::NameTaken, None),
            () => (Standing::Learner, Some(Change::AddNodes(seat_of(member)))),
        };
    };
    if own.peer.has_lost_data.load(Ordering::Relaxed) {
        (Standing::Renew, None)
    } else if voters.contains(&id) && sets.len() > 1 {
        (Standing::Voter, Some(Change::ReplaceAllVoters(voters)))
    } else if voters.contains(&id) {
        // Learners that were wiped again before they could vote.
        (Standing::Voter, (!namesakes.is_empty()).then_some(Change::RemoveNodes(namesakes)))
    } else if own.matched.is_some() && own.is_in_touch && own.lag <= CAUGHT_UP_ENTRIES {
        let swapped = voters.difference(&namesakes).copied().chain([id]).collect();
        (Standing::Voter, Some(Change::ReplaceAllVoters(swapped)))
    } else {
        (Standing::Learner, None)
    }
}

fn seat_of(member: Member) -> BTreeMap<u64, Seat> {
    convert::seats(vec![member])
}
