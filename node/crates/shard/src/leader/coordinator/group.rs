//! One consumer group, in Kafka's classic protocol. It has no clock and does no IO.
//!
//! ```text
//! Empty --> Joining --all have joined--> Syncing --the leader has assigned--> Stable
//!              ^                            |                                   |
//!              +---- a member comes, changes, leaves or falls silent -----------+
//! ```
//!
//! One trip from `Joining` to `Stable` is a *rebalance*, and its outcome is the next *generation*.
//!
//! The group's *leader* is one of its members. It assigns the partitions, and the coordinator passes
//! the assignments on without reading them. A call that must wait for the others gets a channel.
//!
//! A limit never stops a whole group. Newcomers are refused well before the group is full, which leaves
//! its members room to grow. If they outgrow that too, the members that do not fit are put out.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use raftlog_runtime::env::Instant;
use raftlog_state::stored::{Generation, GroupMember, GroupProtocol};

use crate::leader::coordinator::members::{
    Member, OVERHEAD_BYTES, Wait, answered_at_once, bytes_in_memory, count_fitting, elect_protocol,
    millis, slot_of, slot_of_instance,
};
use crate::peer_api::group_request::Join;
use crate::peer_api::{GroupAnswer, GroupPhase, GroupRefusal, MemberIdentity};

const MAX_MEMBERS: usize = 1000;
const MIN_SESSION_TIMEOUT: Duration = Duration::from_millis(100);
const MAX_SESSION_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// A group whose assignments did not fit stays smaller for so long. Its assignments may shrink meanwhile.
const CUTBACK_LIFETIME: Duration = Duration::from_secs(5 * 60);
/// A group's first rebalance waits so long after each new member, since more tend to follow.
const FIRST_REBALANCE_DELAY: Duration = Duration::from_millis(500);
/// How many bytes a group may hold.
#[derive(Clone, Copy)]
pub(super) struct Capacity {
    /// After a new member has joined.
    pub for_newcomers: usize,
    /// After the members' subscriptions or assignments have grown.
    pub for_members: usize,
}

/// A lower limit on members, after the assignments of more did not fit.
#[derive(Clone, Copy)]
struct Cutback {
    members: usize,
    until: Instant,
}

#[derive(Clone, Copy)]
enum Phase {
    Empty {
        since: Instant,
    },
    /// Only the rebalance of a group that was empty has a `not_before`.
    Joining {
        not_before: Option<Instant>,
        deadline: Instant,
    },
    Syncing {
        deadline: Instant,
    },
    Stable,
}

pub(super) struct Group {
    /// The current generation, without its members.
    generation: Generation,
    phase: Phase,
    /// In the order of their arrival.
    members: Vec<Member>,
    /// The ids that new members have been told, and when each lapses.
    promised_ids: HashMap<String, Instant>,
    cutback: Option<Cutback>,
    /// The generation that the next coordinator should go on from, until it has been stored.
    pub unsaved: Option<Generation>,
}

impl Group {
    /// Goes on from a stored generation. Its members' sessions begin now.
    pub fn new(mut generation: Generation, now: Instant) -> Self {
        let stored_members = std::mem::take(&mut generation.members).into_iter();
        let members = Vec::from_iter(stored_members.map(|stored| Member::new(stored, now)));
        let phase = if members.is_empty() { Phase::Empty { since: now } } else { Phase::Stable };
        Self {
            generation,
            phase,
            members,
            promised_ids: HashMap::new(),
            cutback: None,
            unsaved: None,
        }
    }

    pub fn bytes(&self) -> usize {
        let promised: usize = self.promised_ids.keys().map(|id| id.len() + OVERHEAD_BYTES).sum();
        let joined: usize = self.members.iter().map(|member| bytes_in_memory(&member.stored)).sum();
        promised + joined
    }

    pub fn protocol_type(&self) -> &str {
        &self.generation.protocol_type
    }

    pub fn has_members(&self) -> bool {
        !self.members.is_empty()
    }

    /// Since when there has been nothing to remember of the group.
    pub fn idle_since(&self) -> Option<Instant> {
        match self.phase {
            Phase::Empty { since } if self.promised_ids.is_empty() && self.unsaved.is_none() => {
                Some(since)
            }
            _ => None,
        }
    }

    /// `new_id` is for a member that has none.
    pub fn join(
        &mut self,
        identity: &MemberIdentity,
        join: Join,
        new_id: String,
        capacity: Capacity,
        now: Instant,
    ) -> Wait {
        self.try_to_join(identity, join, new_id, capacity, now).unwrap_or_else(|refusal| {
            answered_at_once(GroupAnswer {
                member_id: identity.member_id.clone(),
                ..refusal.into()
            })
        })
    }

    fn try_to_join(
        &mut self,
        identity: &MemberIdentity,
        Join { member, protocol_type, can_retry_with_id }: Join,
        new_id: String,
        capacity: Capacity,
        now: Instant,
    ) -> Result<Wait, GroupRefusal> {
        let is_new = identity.member_id.is_empty();
        let id = if is_new { new_id } else { identity.member_id.clone() };
        let instance_id = identity.instance_id.clone();
        let mut stored =
            GroupMember { id, instance_id, assignment: Bytes::new(), ..member.unwrap_or_default() };
        let session_timeout = millis(stored.session_timeout_ms);
        if !(MIN_SESSION_TIMEOUT..=MAX_SESSION_TIMEOUT).contains(&session_timeout) {
            return Err(GroupRefusal::BadSessionTimeout);
        }
        let was_promised = self.promised_ids.remove(&stored.id).is_some();
        // `None` for a newcomer.
        let slot = if is_new {
            slot_of_instance(&self.members, identity)
        } else if was_promised && identity.instance_id.is_none() {
            None
        } else {
            Some(slot_of(&self.members, identity)?)
        };
        self.check_protocols(slot, &protocol_type, &stored.protocols)?;
        if let Some(slot) = slot {
            stored.assignment = self.members[slot].stored.assignment.clone();
            let of_others = self.bytes() - bytes_in_memory(&self.members[slot].stored);
            if of_others + bytes_in_memory(&stored) > capacity.for_members {
                self.remove(slot..slot + 1, GroupRefusal::Full, now);
                return Err(GroupRefusal::Full);
            }
        } else if !self.has_room_for_newcomer(&stored, capacity) {
            return Err(GroupRefusal::Full);
        }
        self.generation.protocol_type = protocol_type;

        let Some(slot) = slot else {
            if is_new && can_retry_with_id && identity.instance_id.is_none() {
                self.promised_ids.insert(stored.id.clone(), now + session_timeout);
                return Ok(answered_at_once(GroupAnswer {
                    member_id: stored.id,
                    ..GroupRefusal::RetryWithId.into()
                }));
            }
            self.members.push(Member::new(stored, now));
            return Ok(self.join_rebalance(self.members.len() - 1, now));
        };

        let member = &mut self.members[slot];
        let was_leader = member.stored.id == self.generation.leader;
        let is_unchanged = member.stored.protocols == stored.protocols;
        member.stored = stored;
        member.heard_at = now;
        if is_new {
            return Ok(self.replace_instance(slot, was_leader, now));
        }
        Ok(match self.phase {
            // A member that has not changed has only missed the answer. But a leader that joins a
            // stable group wants to assign anew.
            Phase::Syncing { .. } if is_unchanged => answered_at_once(self.joined(slot)),
            Phase::Stable if is_unchanged && !was_leader => answered_at_once(self.joined(slot)),
            _ => self.join_rebalance(slot, now),
        })
    }

    fn has_room_for_newcomer(&self, newcomer: &GroupMember, capacity: Capacity) -> bool {
        let max_members = self.cutback.map_or(MAX_MEMBERS, |cutback| cutback.members);
        self.members.len() + self.promised_ids.len() < max_members
            && self.bytes() + bytes_in_memory(newcomer) <= capacity.for_newcomers
    }

    /// A static member has been restarted. In a stable group it takes its partitions up again.
    fn replace_instance(&mut self, slot: usize, was_leader: bool, now: Instant) -> Wait {
        self.members[slot].answer(GroupRefusal::Fenced.into(), now);
        // The answer names the former leader, so that the member does not assign anything.
        let answer = self.joined(slot);
        if was_leader {
            self.generation.leader = self.members[slot].stored.id.clone();
        }
        if matches!(self.phase, Phase::Stable)
            && elect_protocol(&self.members) == self.generation.protocol
        {
            self.mark_unsaved();
            return answered_at_once(answer);
        }
        self.join_rebalance(slot, now)
    }

    /// Refuses a member that has no protocol in common with all the members in other slots.
    fn check_protocols(
        &self,
        slot: Option<usize>,
        protocol_type: &str,
        protocols: &[GroupProtocol],
    ) -> Result<(), GroupRefusal> {
        let others = || self.members.iter().enumerate().filter(|(other, _)| Some(*other) != slot);
        let is_common = |protocol: &GroupProtocol| {
            others().all(|(_, other)| other.protocol(&protocol.name).is_some())
        };
        let is_same_type =
            others().next().is_none() || protocol_type == self.generation.protocol_type;
        let fits = !protocol_type.is_empty() && is_same_type && protocols.iter().any(is_common);
        if fits { Ok(()) } else { Err(GroupRefusal::NoCommonProtocol) }
    }

    fn join_rebalance(&mut self, slot: usize, now: Instant) -> Wait {
        self.begin_rebalance(now);
        if let Phase::Joining { not_before: Some(not_before), .. } = &mut self.phase {
            *not_before = now + FIRST_REBALANCE_DELAY;
        }
        let wait = self.members[slot].wait(now);
        self.end_joining_if_due(now);
        wait
    }

    fn rebalance_deadline(&self, now: Instant) -> Instant {
        let longest = self.members.iter().map(|member| member.stored.rebalance_timeout_ms).max();
        now + millis(longest.unwrap_or(0))
    }

    fn begin_rebalance(&mut self, now: Instant) {
        if matches!(self.phase, Phase::Joining { .. }) {
            return;
        }
        for member in &mut self.members {
            member.answer(GroupRefusal::Rebalancing.into(), now);
        }
        let not_before = matches!(self.phase, Phase::Empty { .. }).then_some(now);
        self.phase = Phase::Joining { not_before, deadline: self.rebalance_deadline(now) };
    }

    /// Begins the next generation, if all members have joined or their time is up.
    fn end_joining_if_due(&mut self, now: Instant) {
        let Phase::Joining { not_before, deadline } = self.phase else { return };
        let have_all_joined = self.members.iter().all(Member::is_waiting);
        let may_end_early = have_all_joined && Some(now) >= not_before;
        if now < deadline && !may_end_early {
            return;
        }
        // A static member keeps its place until its session ends.
        self.members.retain(|member| member.is_waiting() || member.stored.instance_id.is_some());
        if self.members.is_empty() {
            self.count_generation();
            self.generation.protocol = String::new();
            self.generation.leader = String::new();
            self.phase = Phase::Empty { since: now };
            return self.mark_unsaved();
        }
        let joined_ids = || {
            let joined = self.members.iter().filter(|member| member.is_waiting());
            joined.map(|member| &member.stored.id)
        };
        let former_leader = joined_ids().find(|id| **id == self.generation.leader);
        let Some(leader) = former_leader.or(joined_ids().next()) else {
            // Only static members are left, and none of them has joined.
            self.phase =
                Phase::Joining { not_before: None, deadline: self.rebalance_deadline(now) };
            return;
        };
        self.generation.leader = leader.clone();
        self.generation.protocol = elect_protocol(&self.members);
        self.count_generation();
        self.phase = Phase::Syncing { deadline: self.rebalance_deadline(now) };
        for slot in 0..self.members.len() {
            let answer = self.joined(slot);
            self.members[slot].answer(answer, now);
        }
    }

    /// A negative number would mean a caller from outside the group, so the count wraps to 1.
    fn count_generation(&mut self) {
        self.generation.number = self.generation.number.checked_add(1).unwrap_or(1);
    }

    /// The answer to a member's join. Only the leader is shown the members.
    fn joined(&self, slot: usize) -> GroupAnswer {
        let member_id = self.members[slot].stored.id.clone();
        let is_leader = member_id == self.generation.leader;
        let generation = if is_leader { self.with_members() } else { self.generation.clone() };
        GroupAnswer { member_id, generation: Some(generation), ..GroupAnswer::default() }
    }

    /// The generation with its members, each with only the protocol that was elected.
    fn with_members(&self) -> Generation {
        let shown = |member: &Member| GroupMember {
            protocols: Vec::from_iter(member.protocol(&self.generation.protocol).cloned()),
            ..member.stored.clone()
        };
        Generation { members: self.members.iter().map(shown).collect(), ..self.generation.clone() }
    }

    fn mark_unsaved(&mut self) {
        let members = self.members.iter().map(|member| member.stored.clone()).collect();
        self.unsaved = Some(Generation { members, ..self.generation.clone() });
    }

    /// Each member waits here for its assignment, which the leader's own call brings.
    pub fn sync(
        &mut self,
        identity: &MemberIdentity,
        mut assignments: HashMap<String, Bytes>,
        capacity: Capacity,
        now: Instant,
    ) -> Result<Wait, GroupRefusal> {
        let slot = self.hear_from(identity, now)?;
        match self.phase {
            Phase::Empty { .. } | Phase::Joining { .. } => return Err(GroupRefusal::Rebalancing),
            Phase::Stable => return Ok(answered_at_once(self.members[slot].assignment())),
            Phase::Syncing { .. } if identity.member_id != self.generation.leader => {
                return Ok(self.members[slot].wait(now));
            }
            Phase::Syncing { .. } => {}
        }
        let fitting = count_fitting(&self.members, &assignments, capacity.for_members);
        if fitting < self.members.len() {
            // The leader assigns again, to fewer members.
            self.cutback = Some(Cutback { members: fitting.max(1), until: now + CUTBACK_LIFETIME });
            self.remove(fitting..self.members.len(), GroupRefusal::Full, now);
            let has_stayed = slot < fitting;
            return Err(if has_stayed { GroupRefusal::Rebalancing } else { GroupRefusal::Full });
        }
        let wait = self.members[slot].wait(now);
        for member in &mut self.members {
            member.stored.assignment = assignments.remove(&member.stored.id).unwrap_or_default();
            member.answer(member.assignment(), now);
        }
        self.phase = Phase::Stable;
        self.mark_unsaved();
        Ok(wait)
    }

    /// Puts members out, and has the others rebalance. A call of theirs that waits gets `refusal`.
    fn remove(&mut self, slots: Range<usize>, refusal: GroupRefusal, now: Instant) {
        for mut member in self.members.drain(slots) {
            member.answer(refusal.into(), now);
        }
        self.begin_rebalance(now);
        self.end_joining_if_due(now);
    }

    pub fn heartbeat(
        &mut self,
        identity: &MemberIdentity,
        now: Instant,
    ) -> Result<(), GroupRefusal> {
        self.hear_from(identity, now)?;
        if matches!(self.phase, Phase::Joining { .. }) {
            Err(GroupRefusal::Rebalancing)
        } else {
            Ok(())
        }
    }

    /// A reader from outside the group may commit only while the group has no members.
    pub fn check_commit(
        &mut self,
        identity: &MemberIdentity,
        now: Instant,
    ) -> Result<(), GroupRefusal> {
        if identity.generation < 0 && !self.has_members() {
            return Ok(());
        }
        self.hear_from(identity, now)?;
        if matches!(self.phase, Phase::Syncing { .. }) {
            Err(GroupRefusal::Rebalancing)
        } else {
            Ok(())
        }
    }

    /// An operator names a static member by its instance id alone.
    pub fn leave(&mut self, identity: &MemberIdentity, now: Instant) -> Result<(), GroupRefusal> {
        if self.promised_ids.remove(&identity.member_id).is_some() {
            return Ok(());
        }
        let named =
            slot_of_instance(&self.members, identity).filter(|_| identity.member_id.is_empty());
        let slot = named.map_or_else(|| slot_of(&self.members, identity), Ok)?;
        self.remove(slot..slot + 1, GroupRefusal::UnknownMember, now);
        Ok(())
    }

    /// Drops the members that have fallen silent, and ends a phase whose time is up.
    pub fn tick(&mut self, now: Instant) {
        self.promised_ids.retain(|_, lapses_at| *lapses_at > now);
        self.cutback.take_if(|cutback| now >= cutback.until || self.members.is_empty());
        let is_sync_overdue = matches!(self.phase, Phase::Syncing { deadline } if now >= deadline);
        let count = self.members.len();
        self.members.retain(|member| {
            member.is_waiting() || !(is_sync_overdue || member.has_session_ended(now))
        });
        if self.members.len() < count {
            self.begin_rebalance(now);
        }
        self.end_joining_if_due(now);
    }

    pub fn describe(&self) -> GroupAnswer {
        let phase = match self.phase {
            Phase::Empty { .. } => GroupPhase::Empty,
            Phase::Joining { .. } => GroupPhase::Joining,
            Phase::Syncing { .. } => GroupPhase::Syncing,
            Phase::Stable => GroupPhase::Stable,
        };
        GroupAnswer {
            phase: phase.into(),
            generation: Some(self.with_members()),
            ..GroupAnswer::default()
        }
    }

    /// Renews the session of a member of the current generation, and returns its slot.
    fn hear_from(
        &mut self,
        identity: &MemberIdentity,
        now: Instant,
    ) -> Result<usize, GroupRefusal> {
        let slot = slot_of(&self.members, identity)?;
        if identity.generation != self.generation.number {
            return Err(GroupRefusal::WrongGeneration);
        }
        self.members[slot].heard_at = now;
        Ok(slot)
    }
}
