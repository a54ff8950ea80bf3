//! What a leader knows of its followers' liveness.
//!
//! A follower counts as lost only when it has left several heartbeats unanswered for a while. Time
//! alone is not enough: a leader that was itself paused has asked nobody, and has lost nobody.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use parking_lot::Mutex;
use raftlog_runtime::env::Instant;

use crate::raft::types::{LeaderId, Membership};

const MIN_UNANSWERED: u32 = 4;

#[derive(Default)]
pub(super) struct Contacts(Mutex<Term>);

/// What has been heard in the latest term in which this node led.
#[derive(Default)]
struct Term {
    leader: Option<LeaderId>,
    followers: BTreeMap<u64, Contact>,
}

#[derive(Clone, Copy, Default)]
struct Contact {
    answered_at: Option<Instant>,
    /// Heartbeats since then, and when the first of them was sent.
    unanswered: u32,
    asked_at: Option<Instant>,
}

impl Contact {
    /// For how long the follower has been lost. It counts as lost after `max_silence` with no answer.
    fn lost_for(self, max_silence: Duration) -> Option<Duration> {
        let asked_at = self.asked_at.filter(|_| self.unanswered >= MIN_UNANSWERED)?;
        asked_at.elapsed().checked_sub(max_silence)
    }
}

impl Contacts {
    pub fn asked(&self, leader: LeaderId, follower: u64) {
        self.update(leader, follower, |contact| {
            contact.unanswered = contact.unanswered.saturating_add(1);
            contact.asked_at.get_or_insert_with(Instant::now);
        });
    }

    pub fn answered(&self, leader: LeaderId, follower: u64) {
        self.update(leader, follower, |contact| {
            *contact = Contact { answered_at: Some(Instant::now()), ..Contact::default() };
        });
    }

    fn update(&self, leader: LeaderId, follower: u64, change: impl FnOnce(&mut Contact)) {
        let mut term = self.0.lock();
        if Some(leader) > term.leader {
            *term = Term { leader: Some(leader), followers: BTreeMap::new() };
        }
        if Some(leader) == term.leader {
            change(term.followers.entry(follower).or_default());
        }
    }

    pub fn has_answered_within(&self, leader: LeaderId, follower: u64, span: Duration) -> bool {
        let answered_at = self.0.lock().contact(leader, follower).answered_at;
        answered_at.is_some_and(|at| at.elapsed() <= span)
    }

    pub fn is_lost(&self, leader: LeaderId, follower: u64, max_silence: Duration) -> bool {
        self.0.lock().contact(leader, follower).lost_for(max_silence).is_some()
    }

    /// For how long no majority has been answering, if that is so.
    pub fn cut_off_for(
        &self,
        leader: LeaderId,
        membership: &Membership,
        max_silence: Duration,
    ) -> Option<Duration> {
        let term = self.0.lock();
        let lost_for = |voter: &u64| term.contact(leader, *voter).lost_for(max_silence);
        // Each set of voters must have a majority. A set of five lost it with the third of its losses.
        let without_majority_for = |voters: &BTreeSet<u64>| {
            let mut losses: Vec<Duration> = voters.iter().filter_map(lost_for).collect();
            losses.sort_unstable_by_key(|&lost_for| Reverse(lost_for));
            let tolerable_losses = voters.len().saturating_sub(1) / 2;
            losses.get(tolerable_losses).copied()
        };
        membership.get_joint_config().iter().filter_map(without_majority_for).max()
    }
}

impl Term {
    fn contact(&self, leader: LeaderId, follower: u64) -> Contact {
        let known = self.followers.get(&follower).copied();
        known.filter(|_| self.leader == Some(leader)).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const LEADER: LeaderId = LeaderId { term: 5, node_id: 1 };
    const MAX_SILENCE: Duration = Duration::from_secs(1);

    fn cut_off_for(contacts: &Contacts, leader: LeaderId) -> Option<Duration> {
        let membership = Membership::new_with_defaults(vec![[1, 2, 3].into()], 1..=3);
        contacts.cut_off_for(leader, &membership, MAX_SILENCE)
    }

    async fn ask_in_vain(contacts: &Contacts, follower: u64, time: Duration) {
        for _ in 0..MIN_UNANSWERED {
            contacts.asked(LEADER, follower);
        }
        advance(time).await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_leader_that_was_paused_has_lost_nobody() {
        let contacts = Contacts::default();
        contacts.asked(LEADER, 2);
        contacts.asked(LEADER, 3);
        advance(10 * MAX_SILENCE).await;
        assert_eq!(cut_off_for(&contacts, LEADER), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_leader_is_cut_off_from_the_loss_of_its_majority_until_the_next_answer() {
        let contacts = Contacts::default();
        ask_in_vain(&contacts, 2, 5 * MAX_SILENCE).await;
        assert_eq!(cut_off_for(&contacts, LEADER), None);
        ask_in_vain(&contacts, 3, 3 * MAX_SILENCE).await;
        assert_eq!(cut_off_for(&contacts, LEADER), Some(2 * MAX_SILENCE));
        assert_eq!(cut_off_for(&contacts, LeaderId { term: 6, ..LEADER }), None);
        contacts.answered(LEADER, 2);
        assert_eq!(cut_off_for(&contacts, LEADER), None);
    }
}
