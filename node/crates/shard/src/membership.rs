//! The leader's side of changing the members: letting a node in, replacing one, and removing one.
//!
//! A newcomer keeps asking to join, and each call takes the one step that is due: add it as a
//! learner, wait until it has caught up, make it a voter. Nothing is remembered between calls, so
//! any leader can take the next step, whichever node has crashed meanwhile. Members keep asking too,
//! which is how a new address is noted, and how a change that was left half done is finished.
//!
//! Operators know a member by its name, and Raft by its node id. A node that has lost its data comes
//! back with its old name and a new id. If n3 was id 3 and returns as id 13, then 13 is a learner
//! beside the voters 1, 2 and 3, until one change makes the voters 1, 2 and 13.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::join_all;
use raftlog_core::LogIndex;
use raftlog_runtime::error::Error;
use raftlog_runtime::format::listed;
use raftlog_state::size::Size;
use raftlog_state::stored::{Member, Membership};

use crate::Shard;
use crate::peer_api::{DescribeRequest, MemberStatus};
use crate::raft::{Follower, MembershipChange, Report, SettledMembership};
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// A learner that is no further behind than this holds no append up for long once it votes.
const CAUGHT_UP_ENTRIES: Size = Size::new("lag of a new voter", 256, 8);

const FILES_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// What a node that asks to join says of itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JoinKind {
    /// Its node id has been a voter's.
    FormerVoter,
    /// It has a member's name, under a new id.
    Replacement,
    /// It was started with `--join`. It replaces the member of its name, or else is a further one.
    Joiner,
}

/// A node that asks to join.
struct Applicant {
    member: Member,
    kind: JoinKind,
    has_caught_up: bool,
}

impl Shard {
    /// Takes the next step toward making `member` a voter, and returns its status after that.
    pub async fn answer_join(self: &Arc<Self>, member: Member, kind: JoinKind) -> MemberStatus {
        let is_copy = if member.node_id == self.member.node_id {
            member != self.member
        } else {
            !self.peers.hear_from(&member).await
        };
        if is_copy {
            return MemberStatus::NameTaken;
        }
        let node_id = member.node_id;
        let followers = self.followers();
        let as_follower = followers.iter().find(|follower| follower.peer.id == node_id);
        // This needs no majority, which that very node may be keeping this leader from having.
        if as_follower.is_some_and(|follower| follower.peer.has_lost_data()) {
            return MemberStatus::Renew;
        }
        let Some(current) = self.replica.settled_membership() else {
            return MemberStatus::AskTheLeader;
        };
        let has_caught_up = match as_follower.filter(|follower| self.has_caught_up(follower)) {
            Some(learner) if !learner.is_voter => self.has_all_files(&member).await,
            caught_up => caught_up.is_some(),
        };
        let in_touch = followers.iter().filter(|follower| follower.is_in_touch);
        let live = in_touch.map(|follower| follower.peer.id).chain([self.member.node_id]).collect();
        let applicant = Applicant { member, kind, has_caught_up };
        let (status, change) = decide(&current.membership, &live, applicant);
        if status == MemberStatus::Voter && change.is_none() {
            return status;
        }
        // A leader that has been deposed without knowing it may be wrong about all the rest.
        if self.replica.confirm_leadership().await.is_none() {
            return MemberStatus::AskTheLeader;
        }
        let Some(change) = change else { return status };
        tracing::info!(node_id, ?change, "changing the membership");
        if self.change_members(current, change).await { status } else { MemberStatus::AskTheLeader }
    }

    /// True if the learner's next entry is still in the leader's tail cache. That bounds its lag in
    /// bytes as well as in entries.
    fn has_caught_up(&self, learner: &Follower) -> bool {
        let is_cached = |matched| {
            let next = LogIndex(matched).next();
            self.storage.log.read_cached(next..next.next(), usize::MAX).is_some()
        };
        learner.is_in_touch
            && learner.lag <= CAUGHT_UP_ENTRIES.get() as u64
            && learner.matched.is_some_and(is_cached)
    }

    /// Removes every node of this name, if the rest can go on without it.
    pub async fn remove_member(self: &Arc<Self>, name: &str) -> Result<(), Error> {
        let Report { members, voters, .. } = self.report();
        if members.iter().all(|member| member.name != name) {
            return Err(Error::MemberNotFound(name.to_owned()));
        }
        let remains = |member: &&Member| member.name != name && voters.contains(&member.node_id);
        let remaining = Vec::from_iter(members.iter().filter(remains));
        // They are asked now, because a node that died a moment ago still counts as being in touch.
        let answers = join_all(remaining.iter().map(|member| self.is_ready(member))).await;
        let names = remaining.iter().map(|member| member.name.as_str());
        check_keeps_quorum(name, &Vec::from_iter(names.zip(answers)))?;
        let have_files = join_all(remaining.iter().map(|member| self.has_all_files(member))).await;
        let lacking = remaining.iter().zip(have_files).filter(|(_, has_all)| !has_all);
        let lacking = Vec::from_iter(lacking.map(|(member, _)| member.name.as_str()));
        if 2 * lacking.len() >= remaining.len() {
            let lacking = listed(&lacking);
            return Err(Error::ChangeRefused(format!(
                "without {name}, too few nodes would have every file of the archive: wait for {lacking}"
            )));
        }

        if name == self.member.name {
            let refusal = |cause| Error::ChangeRefused(format!("{name} cannot hand over: {cause}"));
            self.step_down().await.map_err(refusal)?;
            return Err(Error::ChangeInterrupted);
        }
        // The voter goes first, and then any learner that was replacing it.
        loop {
            let current = self.replica.settled_membership().ok_or(Error::ChangeInterrupted)?;
            let Some(change) = next_removal(&current.membership, name, &voters)? else {
                return Ok(());
            };
            tracing::info!(member = name, "removing a member");
            if !self.change_members(current, change).await {
                return Err(Error::ChangeInterrupted);
            }
        }
    }

    /// Whether a member has all the files of the archive that are listed now. It gets a moment for the newest.
    async fn has_all_files(&self, member: &Member) -> bool {
        let needed = self.files_needed_as_of();
        let ask = async || match member.node_id == self.member.node_id {
            true => self.has_files_as_of(),
            false => {
                let description = self.peers.get(member).describe(DescribeRequest::default()).await;
                description.map_or(0, |description| description.has_files_as_of)
            }
        };
        let until_it_has = async {
            while needed > 0 && ask().await < needed {
                sleep(FILES_POLL_INTERVAL).await;
            }
        };
        timeout(self.timing().round_trip, until_it_has).await.is_ok()
    }

    async fn is_ready(&self, member: &Member) -> bool {
        if member.node_id == self.member.node_id {
            return true;
        }
        let description = self.peers.get(member).describe(DescribeRequest::default()).await;
        description.is_some_and(|description| !description.is_unready)
    }

    /// Makes a change that was decided on `basis`, unless another came first. Returns whether the
    /// change is known to be committed.
    async fn change_members(
        self: &Arc<Self>,
        basis: SettledMembership,
        change: MembershipChange,
    ) -> bool {
        // Spawned, because the caller may hang up between the two steps of a change.
        let shard = self.clone();
        let changed = self.env().spawn(async move {
            let Ok(_alone) = shard.changing_members.try_lock() else { return false };
            shard.replica.settled_membership() == Some(basis)
                && shard.replica.change_membership(change).await
        });
        matches!(changed.await, Ok(Some(true)))
    }
}

/// The applicant's status once the change, if there is one, has been made. `live` are the node ids
/// that the leader is in touch with, and its own.
fn decide(
    membership: &Membership,
    live: &BTreeSet<u64>,
    Applicant { member, kind, has_caught_up }: Applicant,
) -> (MemberStatus, Option<MembershipChange>) {
    let id = member.node_id;
    let voters: BTreeSet<u64> =
        membership.voters.last().into_iter().flat_map(|set| set.node_ids.clone()).collect();
    if membership.voters.len() > 1 {
        // An earlier leader left this change half done.
        return (MemberStatus::AskTheLeader, Some(MembershipChange::ReplaceVoters(voters)));
    }
    let mut namesakes = ids_named(membership, &member.name);
    namesakes.remove(&id);
    let Some(recorded) = membership.members.iter().find(|recorded| recorded.node_id == id) else {
        return match kind {
            JoinKind::FormerVoter | JoinKind::Replacement if namesakes.is_empty() => {
                (MemberStatus::NotAMember, None)
            }
            JoinKind::FormerVoter => (MemberStatus::Renew, None),
            _ if !namesakes.is_disjoint(live) => (MemberStatus::NameTaken, None),
            _ => (MemberStatus::Learner, Some(MembershipChange::AddLearner(member))),
        };
    };
    let status = if voters.contains(&id) { MemberStatus::Voter } else { MemberStatus::Learner };
    if *recorded != member {
        (status, Some(MembershipChange::UpdateAddresses(member)))
    } else if status == MemberStatus::Voter {
        // These are learners that were wiped again before they could vote.
        (status, (!namesakes.is_empty()).then_some(MembershipChange::RemoveLearners(namesakes)))
    } else if has_caught_up {
        let swapped = voters.difference(&namesakes).copied().chain([id]).collect();
        (MemberStatus::Voter, Some(MembershipChange::ReplaceVoters(swapped)))
    } else {
        (status, None)
    }
}

fn ids_named(membership: &Membership, name: &str) -> BTreeSet<u64> {
    let named = membership.members.iter().filter(|member| member.name == name);
    named.map(|member| member.node_id).collect()
}

/// `remaining` has each voter that would be left, and whether it has answered.
fn check_keeps_quorum(removed: &str, remaining: &[(&str, bool)]) -> Result<(), Error> {
    let unanswered = remaining.iter().filter(|(_, has_answered)| !has_answered);
    let silent = Vec::from_iter(unanswered.map(|&(name, _)| name));
    let problem = if remaining.is_empty() {
        format!("{removed} is the only voter: add another with --join first")
    } else if 2 * silent.len() >= remaining.len() {
        format!(
            "without {removed} the cluster would lose its quorum, because there is no answer from \
             {}: start or remove what is down first",
            listed(&silent)
        )
    } else {
        return Ok(());
    };
    Err(Error::ChangeRefused(problem))
}

/// The next change that removes a node of this name, or `None` once there is no such node. A voter is
/// removed only from the set of voters whose quorum was checked.
fn next_removal(
    membership: &Membership,
    name: &str,
    checked_voters: &BTreeSet<u64>,
) -> Result<Option<MembershipChange>, Error> {
    let named = ids_named(membership, name);
    let voters: BTreeSet<u64> =
        membership.voters.iter().flat_map(|set| set.node_ids.clone()).collect();
    if named.is_empty() {
        Ok(None)
    } else if named.is_disjoint(&voters) {
        Ok(Some(MembershipChange::RemoveLearners(named)))
    } else if voters == *checked_voters {
        Ok(Some(MembershipChange::ReplaceVoters(&voters - &named)))
    } else {
        Err(Error::ChangeInterrupted)
    }
}

#[cfg(test)]
mod tests {
    use MemberStatus::*;
    use MembershipChange::*;
    use raftlog_state::stored::Voters;

    use super::*;

    /// Ids 3, 13 and 23 are all named n3.
    fn member(node_id: u64) -> Member {
        Member { node_id, name: format!("n{}", node_id % 10), ..Member::default() }
    }

    fn membership(members: &[u64], voter_sets: &[&[u64]]) -> Membership {
        Membership {
            members: members.iter().copied().map(member).collect(),
            voters: voter_sets.iter().map(|set| Voters { node_ids: set.to_vec() }).collect(),
        }
    }

    fn three_voters_and(learners: &[u64]) -> Membership {
        membership(&[&[1, 2, 3], learners].concat(), &[&[1, 2, 3]])
    }

    fn applicant(node_id: u64, kind: JoinKind) -> Applicant {
        Applicant { member: member(node_id), kind, has_caught_up: false }
    }

    /// With n3 down.
    fn step(
        membership: &Membership,
        applicant: Applicant,
    ) -> (MemberStatus, Option<MembershipChange>) {
        decide(membership, &[1, 2].into(), applicant)
    }

    #[test]
    fn a_wiped_node_returns_as_a_learner() {
        let wiped = applicant(13, JoinKind::Replacement);
        assert_eq!(step(&three_voters_and(&[]), wiped), (Learner, Some(AddLearner(member(13)))));
    }

    #[test]
    fn a_learner_takes_its_former_selfs_vote_only_once_it_has_caught_up() {
        let current = three_voters_and(&[13]);
        let behind = || applicant(13, JoinKind::Replacement);
        assert_eq!(step(&current, behind()), (Learner, None));
        let caught_up = Applicant { has_caught_up: true, ..behind() };
        assert_eq!(step(&current, caught_up), (Voter, Some(ReplaceVoters([1, 2, 13].into()))));
    }

    #[test]
    fn a_live_members_name_cannot_be_taken() {
        assert_eq!(
            step(&three_voters_and(&[]), applicant(12, JoinKind::Joiner)),
            (NameTaken, None)
        );
    }

    #[test]
    fn only_a_joiner_may_bring_a_new_name() {
        let current = three_voters_and(&[]);
        assert_eq!(step(&current, applicant(4, JoinKind::Replacement)), (NotAMember, None));
        assert_eq!(step(&current, applicant(4, JoinKind::FormerVoter)), (NotAMember, None));
        assert_eq!(step(&current, applicant(4, JoinKind::Joiner)).0, Learner);
    }

    #[test]
    fn an_id_that_has_been_replaced_never_votes_again() {
        assert_eq!(
            step(&three_voters_and(&[]), applicant(13, JoinKind::FormerVoter)),
            (Renew, None)
        );
    }

    #[test]
    fn a_change_that_was_left_half_done_is_finished_first() {
        let joint = membership(&[1, 2, 3, 13], &[&[1, 2, 3], &[1, 2, 13]]);
        let finished = Some(ReplaceVoters([1, 2, 13].into()));
        assert_eq!(step(&joint, applicant(4, JoinKind::Joiner)), (AskTheLeader, finished));
    }

    #[test]
    fn the_learners_of_a_voters_name_are_removed() {
        let removal = Some(RemoveLearners([13].into()));
        assert_eq!(
            step(&three_voters_and(&[13]), applicant(3, JoinKind::FormerVoter)),
            (Voter, removal)
        );
    }

    #[test]
    fn a_removal_must_leave_a_majority_that_answers() {
        assert!(check_keeps_quorum("n3", &[("n1", true), ("n2", true)]).is_ok());
        assert!(check_keeps_quorum("n4", &[("n1", true), ("n2", true), ("n3", false)]).is_ok());
        assert!(check_keeps_quorum("n3", &[("n1", true), ("n2", false)]).is_err());
        assert!(check_keeps_quorum("n1", &[]).is_err());
    }

    #[test]
    fn a_voter_is_not_removed_from_a_set_whose_quorum_was_not_checked() {
        let current = three_voters_and(&[]);
        let removal = next_removal(&current, "n3", &[1, 2, 3].into());
        assert_eq!(removal.unwrap(), Some(ReplaceVoters([1, 2].into())));
        assert!(next_removal(&current, "n3", &[1, 2, 3, 4].into()).is_err());
    }
}
