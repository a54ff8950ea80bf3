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

pub(super) type Waiter = oneshot::Sender<GroupAnswer>;
pub(super) type Wait = oneshot::Receiver<GroupAnswer>;

pub(super) struct Member {
    pub stored: GroupMember,
    pub heard_at: Instant,
    /// Its join or its sync, whichever the phase waits for. Its session does not expire meanwhile.
    pub waiter: Option<Waiter>,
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
    pub fn protocol(&self, name: &str) -> Option<&GroupProtocol> {
        self.stored.protocols.iter().find(|protocol| protocol.name == name)
    }

    pub fn answer(&mut self, answer: GroupAnswer, now: Instant) {
        if let Some(waiter) = self.waiter.take() {
            self.heard_at = now;
            // Its connection may be gone, and its session then runs out.
            waiter.send(answer).ok();
        }
    }

    /// An earlier call that still waits is told to try again.
    pub fn wait(&mut self, now: Instant) -> Wait {
        self.answer(GroupRefusal::Rebalancing.into(), now);
        let (waiter, wait) = oneshot::channel();
        self.waiter = Some(waiter);
        wait
    }
}

pub(super) fn slot_of_instance(members: &[Member], identity: &MemberIdentity) -> Option<usize> {
    let is_it = |member: &Member| member.stored.instance_id == identity.instance_id;
    identity.instance_id.as_ref().and_then(|_| members.iter().position(is_it))
}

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

/// Each member votes for its favourite among the protocols that all have.
pub(super) fn elect_protocol(members: &[Member]) -> String {
    let names = members.iter().take(1).flat_map(|it| &it.stored.protocols).map(|it| &it.name);
    let common =
        Vec::from_iter(names.filter(|name| members.iter().all(|it| it.protocol(name).is_some())));
    let votes = Vec::from_iter(members.iter().filter_map(|member| {
        member.stored.protocols.iter().map(|it| &it.name).find(|name| common.contains(name))
    }));
    let count = |name: &&&String| votes.iter().filter(|vote| vote == name).count();
    common.iter().rev().max_by_key(count).map(|name| (*name).clone()).unwrap_or_default()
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
