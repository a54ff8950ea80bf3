//! The members of one consumer group: who is who, which protocol they share, and what memory they take.
//!
//! A group keeps its members in the order of their arrival, and a *slot* is a place in that list. A *static*
//! member has an instance id, which stays the same when it is restarted. Each restart gets a new member id,
//! and a call that names the instance with an earlier member id is refused as fenced.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use raftlog_runtime::env::Instant;
use raftlog_state::stored::{GroupMember, GroupProtocol};
use tokio::sync::oneshot;

use crate::peer_api::{GroupAnswer, GroupRefusal, MemberIdentity};

/// What a member takes in memory, beyond its encoded size. The same again for each of its protocols.
pub(super) const OVERHEAD_BYTES: usize = 128;

type Waiter = oneshot::Sender<GroupAnswer>;
/// Where a join or a sync gets its answer, once the other members have done their part.
pub(super) type Wait = oneshot::Receiver<GroupAnswer>;

pub(super) struct Member {
    /// What a generation stores of the member.
    pub stored: GroupMember,
    pub heard_at: Instant,
    /// The member's join or sync, whichever the phase waits for. Its session does not expire meanwhile.
    waiter: Option<Waiter>,
}

pub(super) fn answered_at_once(answer: GroupAnswer) -> Wait {
    let (waiter, wait) = oneshot::channel();
    waiter.send(answer).ok();
    wait
}

pub(super) fn millis(count: u32) -> Duration {
    Duration::from_millis(count.into())
}

pub(super) fn bytes_in_memory(member: &GroupMember) -> usize {
    member.encoded_len() + OVERHEAD_BYTES * (1 + member.protocols.len())
}

impl Member {
    pub fn new(stored: GroupMember, now: Instant) -> Self {
        Self { stored, heard_at: now, waiter: None }
    }

    /// Whether the member has made the call that the group's phase waits for.
    pub fn is_waiting(&self) -> bool {
        self.waiter.is_some()
    }

    pub fn has_session_ended(&self, now: Instant) -> bool {
        now >= self.heard_at + millis(self.stored.session_timeout_ms)
    }

    /// The answer to a sync.
    pub fn assignment(&self) -> GroupAnswer {
        GroupAnswer { assignment: self.stored.assignment.clone(), ..GroupAnswer::default() }
    }

    /// In the member's order of preference.
    fn protocol_names(&self) -> impl Iterator<Item = &str> {
        self.stored.protocols.iter().map(|protocol| protocol.name.as_str())
    }

    pub fn protocol(&self, name: &str) -> Option<&GroupProtocol> {
        self.stored.protocols.iter().find(|protocol| protocol.name == name)
    }

    /// Answers the member's call that waits, if there is one.
    pub fn answer(&mut self, answer: GroupAnswer, now: Instant) {
        if let Some(waiter) = self.waiter.take() {
            self.heard_at = now;
            // The member's connection may be gone, and its session then runs out.
            waiter.send(answer).ok();
        }
    }

    /// Makes the member wait. An earlier call that still waits is told to try again.
    pub fn wait(&mut self, now: Instant) -> Wait {
        self.answer(GroupRefusal::Rebalancing.into(), now);
        let (waiter, wait) = oneshot::channel();
        self.waiter = Some(waiter);
        wait
    }
}

/// The static member that has the caller's instance id, whatever its member id.
pub(super) fn slot_of_instance(members: &[Member], identity: &MemberIdentity) -> Option<usize> {
    let instance_id = identity.instance_id.as_ref()?;
    members.iter().position(|member| member.stored.instance_id.as_ref() == Some(instance_id))
}

/// The member that has the caller's member id, and its instance id if it names one.
pub(super) fn slot_of(
    members: &[Member],
    identity: &MemberIdentity,
) -> Result<usize, GroupRefusal> {
    let slot = members.iter().position(|member| member.stored.id == identity.member_id);
    if identity.instance_id.is_none() {
        return slot.ok_or(GroupRefusal::UnknownMember);
    }
    let holder = slot_of_instance(members, identity).ok_or(GroupRefusal::UnknownMember)?;
    if slot == Some(holder) { Ok(holder) } else { Err(GroupRefusal::Fenced) }
}

/// Each member votes for its favourite among the protocols that all have. The oldest member's order
/// breaks a tie.
pub(super) fn elect_protocol(members: &[Member]) -> String {
    let Some(oldest) = members.first() else { return String::new() };
    let is_common = |name: &&str| members.iter().all(|member| member.protocol(name).is_some());
    let common = Vec::from_iter(oldest.protocol_names().filter(is_common));
    let favourites = members
        .iter()
        .filter_map(|member| member.protocol_names().find(|name| common.contains(name)));
    let votes = Vec::from_iter(favourites);
    let votes_for = |name: &str| votes.iter().filter(|&&vote| vote == name).count();
    // In reverse, because `max_by_key` takes the last of equals.
    let elected = common.into_iter().rev().max_by_key(|name| votes_for(name));
    elected.unwrap_or_default().to_owned()
}

/// How many of the oldest members fit in `bytes` with these assignments.
pub(super) fn count_fitting(
    members: &[Member],
    assignments: &HashMap<String, Bytes>,
    bytes: usize,
) -> usize {
    let mut total = 0;
    let fits = |Member { stored, .. }: &&Member| {
        let assignment = assignments.get(&stored.id).cloned().unwrap_or_default();
        total += bytes_in_memory(&GroupMember { assignment, ..stored.clone() });
        total <= bytes
    };
    members.iter().take_while(fits).count()
}
