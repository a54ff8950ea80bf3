//! Proof that this node still led after a read began, with no clock involved.
//!
//! A linearizable read needs a majority to say "I follow you" in answer to requests that were sent
//! after the read began. openraft takes an answer to be for the heartbeat that it sent last, but
//! `heartbeats.rs` may give it the answer to an earlier heartbeat. An answer that the network held
//! back could then confirm a read on a leader that has been deposed meanwhile.
//!
//! So the answers are counted here. A read begins a new *probe*, which is only a number. Every request
//! to a follower is stamped with the latest probe, and the answer brings that stamp back. If a read
//! begins probe 8, an answer that is stamped 7 proves nothing for it, however late that answer comes.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use openraft::raft::AppendError;
use tokio::sync::watch;

use crate::raft::types::{AppendAnswer, LeaderId, Membership};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ReadProbe(u64);

/// As which leader, and during which probe, a request was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stamp {
    pub leader: LeaderId,
    probe: ReadProbe,
}

#[derive(Default)]
pub(super) struct Confirmations {
    probe: AtomicU64,
    /// For each follower, the latest request that it has answered as a follower.
    answered: watch::Sender<BTreeMap<u64, Stamp>>,
}

impl Confirmations {
    /// Only requests that are stamped after this call can confirm the probe that it returns.
    pub fn begin_probe(&self) -> ReadProbe {
        ReadProbe(self.probe.fetch_add(1, Ordering::SeqCst) + 1)
    }

    /// Call this before the request is sent.
    pub fn stamp(&self, leader: LeaderId) -> Stamp {
        Stamp { leader, probe: ReadProbe(self.probe.load(Ordering::SeqCst)) }
    }

    /// Notes the answer to a stamped request. A follower whose log conflicts still follows.
    pub fn record(&self, follower: u64, stamp: Stamp, result: &AppendAnswer) {
        if matches!(result, Err(AppendError::HigherVote(_))) {
            return;
        }
        self.answered.send_if_modified(|answered| {
            let is_news = answered.get(&follower).is_none_or(|known| *known < stamp);
            if is_news {
                answered.retain(|_, known| known.leader >= stamp.leader);
                answered.insert(follower, stamp);
            }
            is_news
        });
    }

    /// Returns once a majority of each set of voters has confirmed `leader` in `probe` or later.
    /// The leader counts for itself. If no majority follows it, this never returns.
    pub async fn wait_for(&self, leader: LeaderId, probe: ReadProbe, membership: &Membership) {
        let has_majorities = |answered: &BTreeMap<u64, Stamp>| {
            let confirms = |voter: &&u64| {
                let is_fresh = |stamp: &Stamp| stamp.leader == leader && stamp.probe >= probe;
                **voter == leader.node_id || answered.get(voter).is_some_and(is_fresh)
            };
            let mut sets = membership.get_joint_config().iter();
            sets.all(|voters| 2 * voters.iter().filter(confirms).count() > voters.len())
        };
        // The sender is a field of `self`, so the channel cannot close meanwhile.
        self.answered.subscribe().wait_for(has_majorities).await.ok();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::raft::types::Vote;

    const LEADER: LeaderId = LeaderId { term: 5, node_id: 1 };

    fn is_confirmed(
        confirmations: &Confirmations,
        probe: ReadProbe,
        voter_sets: &[&[u64]],
    ) -> bool {
        let sets = voter_sets.iter().map(|set| set.iter().copied().collect()).collect();
        let membership = Membership::new_with_defaults(sets, 1..=5);
        confirmations.wait_for(LEADER, probe, &membership).now_or_never().is_some()
    }

    #[test]
    fn only_an_answer_to_a_request_sent_after_the_read_began_confirms_it() {
        let confirmations = Confirmations::default();
        let sent_before = confirmations.stamp(LEADER);
        let probe = confirmations.begin_probe();
        let sent_after = confirmations.stamp(LEADER);

        confirmations.record(2, sent_before, &Ok(None));
        confirmations.record(3, sent_before, &Ok(None));
        assert!(!is_confirmed(&confirmations, probe, &[&[1, 2, 3]]));

        confirmations.record(2, sent_after, &Ok(None));
        confirmations.record(2, sent_before, &Ok(None));
        assert!(is_confirmed(&confirmations, probe, &[&[1, 2, 3]]));
    }

    #[test]
    fn a_refusal_a_learner_or_another_term_confirms_nothing() {
        let confirmations = Confirmations::default();
        let probe = confirmations.begin_probe();
        let refusal = Err(AppendError::HigherVote(Vote::new(6, 3)));
        confirmations.record(2, confirmations.stamp(LEADER), &refusal);
        confirmations.record(4, confirmations.stamp(LEADER), &Ok(None));
        confirmations.record(3, confirmations.stamp(LeaderId { term: 4, ..LEADER }), &Ok(None));
        assert!(!is_confirmed(&confirmations, probe, &[&[1, 2, 3]]));
    }

    #[test]
    fn a_change_of_members_needs_both_majorities() {
        let confirmations = Confirmations::default();
        let probe = confirmations.begin_probe();
        let joint: &[&[u64]] = &[&[1, 2, 3], &[1, 2, 4]];
        confirmations.record(3, confirmations.stamp(LEADER), &Ok(None));
        assert!(!is_confirmed(&confirmations, probe, joint));
        confirmations.record(4, confirmations.stamp(LEADER), &Ok(None));
        assert!(is_confirmed(&confirmations, probe, joint));
    }
}
