//! The coordinator's work on the leader: its groups for one term, their timers and their entries.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use raftlog_proto::{Reason, limits};
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_shard::peer_api::group_request::Kind;
use raftlog_shard::peer_api::{GroupAnswer, GroupRefusal, GroupRequest};
use raftlog_shard::peers::{ForwardError, Peer};
use raftlog_shard::raft::Leader;
use raftlog_state::stored::{Generation, control};
use tokio::sync::Notify;

use crate::Broker;
use crate::coordinator::group::{Capacity, Group, Wait};
use crate::forward::{LeaderRequest, LeaderResolver, Route};

const MAX_GROUPS: usize = 10_000;
/// For the members' subscriptions and assignments in one group, which must fit in one entry.
const GROUP_CAPACITY: Capacity =
    Capacity { for_newcomers: 4 << 20, for_members: limits::BATCH_BYTES - (4 << 10) };
/// The same in all groups together.
const TOTAL_CAPACITY: Capacity = Capacity { for_newcomers: 32 << 20, for_members: 64 << 20 };
/// A group has this much whatever the others hold, so that large groups cannot keep small ones out.
const ASSURED_CAPACITY: Capacity = Capacity { for_newcomers: 4 << 10, for_members: 8 << 10 };
const TICK_INTERVAL: Duration = Duration::from_millis(100);
/// For so long a group with no members and no positions is still listed.
const IDLE_GROUP_LIFETIME: Duration = Duration::from_secs(600);
/// How much of a client's id a member's begins with.
const MEMBER_ID_PREFIX_BYTES: usize = 100;

#[derive(Default)]
pub struct Coordinator {
    office: Mutex<Option<GroupCoordinator>>,
    has_groups: Notify,
}

/// What the leader of one term knows.
struct GroupCoordinator {
    term: u64,
    groups: BTreeMap<String, GroupEntry>,
    bytes: usize,
}

struct GroupEntry {
    group: Group,
    bytes: usize,
    /// Held while its generation is being stored.
    saving: Arc<tokio::sync::Mutex<()>>,
}

impl GroupCoordinator {
    fn new(shard: &Shard, term: u64) -> Self {
        let (generations, now) = (shard.state().generations.clone(), Instant::now());
        let mut office = Self { term, groups: BTreeMap::new(), bytes: 0 };
        for generation in generations.values() {
            office.add((**generation).clone(), now);
        }
        office
    }

    fn add(&mut self, generation: Generation, now: Instant) {
        let (name, group) = (generation.group.clone(), Group::new(generation, now));
        let bytes = group.bytes();
        self.bytes += bytes;
        self.groups.insert(name, GroupEntry { group, bytes, saving: Arc::default() });
    }

    /// Makes the group if it is new.
    fn open(&mut self, name: &str, now: Instant) -> Result<(), GroupRefusal> {
        if self.groups.contains_key(name) {
            return Ok(());
        } else if self.groups.len() >= MAX_GROUPS {
            self.groups.retain(|_, seat| seat.group.idle_since().is_none());
            self.bytes = self.groups.values().map(|seat| seat.bytes).sum();
        }
        if self.groups.len() >= MAX_GROUPS {
            return Err(GroupRefusal::Full);
        }
        self.add(Generation { group: name.to_owned(), ..Generation::default() }, now);
        Ok(())
    }

    /// Unless a member has come meanwhile.
    fn forget(&mut self, name: &str) {
        if self.group(name).is_ok_and(|group| group.idle_since().is_some()) {
            self.bytes -= self.groups.remove(name).map_or(0, |seat| seat.bytes);
        }
    }

    fn group(&mut self, name: &str) -> Result<&mut Group, GroupRefusal> {
        self.groups.get_mut(name).map(|seat| &mut seat.group).ok_or(GroupRefusal::UnknownMember)
    }

    /// `change` is told how large the group may become.
    fn resize<T>(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut Group, Capacity) -> Result<T, GroupRefusal>,
    ) -> Result<T, GroupRefusal> {
        let seat = self.groups.get_mut(name).ok_or(GroupRefusal::UnknownMember)?;
        let of_others = self.bytes - seat.bytes;
        let share = |limit_in: fn(Capacity) -> usize| {
            let left = limit_in(TOTAL_CAPACITY).saturating_sub(of_others);
            left.clamp(limit_in(ASSURED_CAPACITY), limit_in(GROUP_CAPACITY))
        };
        let capacity = Capacity {
            for_newcomers: share(|capacity| capacity.for_newcomers),
            for_members: share(|capacity| capacity.for_members).max(seat.bytes),
        };
        let changed = change(&mut seat.group, capacity);
        let before = std::mem::replace(&mut seat.bytes, seat.group.bytes());
        self.bytes = self.bytes + seat.bytes - before;
        changed
    }

    /// Returns the groups that have a generation to store, and nobody to do it.
    fn tick(&mut self, now: Instant) -> Vec<String> {
        self.groups.retain(|_, GroupEntry { group, bytes, .. }| {
            group.tick(now);
            *bytes = group.bytes();
            group.idle_since().is_none_or(|since| now < since + IDLE_GROUP_LIFETIME)
        });
        self.bytes = self.groups.values().map(|seat| seat.bytes).sum();
        let is_waiting =
            |seat: &GroupEntry| seat.group.unsaved.is_some() && seat.saving.try_lock().is_ok();
        self.groups
            .iter()
            .filter(|(_, seat)| is_waiting(seat))
            .map(|(name, _)| name.clone())
            .collect()
    }
}

/// What is left to do for a request, once the groups have been looked at.
enum Step {
    Answer(GroupAnswer),
    Wait(Wait),
    Commit(control::Kind),
    /// With whether the coordinator knew of it.
    Delete(bool),
}

impl LeaderRequest for GroupRequest {
    type Response = GroupAnswer;

    async fn execute(self, broker: &Broker, route: Route) -> Result<GroupAnswer, Error> {
        let (name, state) = (self.group.clone(), route.leadership.borrow().clone());
        if state.leader != Leader::Local || route.shard.is_cut_off() {
            return Err(Error::NoLeader);
        }
        let is_sync = matches!(self.kind, Some(Kind::Sync(_)));
        let step = broker.decide(&mut *broker.office(&route.shard, state.term)?, self);
        match step.unwrap_or_else(|refusal| Step::Answer(refusal.into())) {
            Step::Answer(answer) => Ok(answer),
            Step::Commit(entry) => {
                broker.commit_group_entry(route, name, entry, Some(state.term)).await?;
                Ok(GroupAnswer::default())
            }
            Step::Delete(was_known) => {
                let shard = route.shard.clone();
                drop(route);
                broker.save(&name, state.term).await?;
                broker.office(&shard, state.term)?.forget(&name);
                match shard.administer(name.clone(), control::Kind::DeleteGroup(name)).await {
                    Err(error) if error.reason() != Reason::GroupNotFound => Err(error),
                    Err(_) if !was_known => Ok(GroupRefusal::NotFound.into()),
                    _ => Ok(GroupAnswer::default()),
                }
            }
            Step::Wait(wait) => {
                // A transfer of leadership must not wait for the other members.
                drop(route);
                // The office closes with its term, and drops the waiters.
                let answer = wait.await.map_err(|_| Error::NoLeader)?;
                if is_sync && answer.refusal() == GroupRefusal::None {
                    broker.save(&name, state.term).await?;
                }
                Ok(answer)
            }
        }
    }

    async fn forward(&self, leader: &Peer) -> Result<GroupAnswer, ForwardError> {
        leader.forward_to_coordinator(self.clone()).await
    }
}

impl Broker {
    /// A leader has applied all of earlier terms, so its office begins with every stored generation.
    fn office(
        &self,
        shard: &Shard,
        term: u64,
    ) -> Result<MappedMutexGuard<'_, GroupCoordinator>, Error> {
        let mut office = self.coordinator.office.lock();
        let now = shard.watch_leader().borrow().clone();
        if now.leader != Leader::Local || now.term != term || shard.has_ended() {
            return Err(Error::NoLeader);
        }
        office.take_if(|office| office.term != term);
        Ok(MutexGuard::map(office, |office| {
            office.get_or_insert_with(|| GroupCoordinator::new(shard, term))
        }))
    }

    fn decide(
        &self,
        office: &mut GroupCoordinator,
        request: GroupRequest,
    ) -> Result<Step, GroupRefusal> {
        let GroupRequest { group: name, claim, kind } = request;
        let (claim, now) = (claim.unwrap_or_default(), Instant::now());
        let done = |()| Step::Answer(GroupAnswer::default());
        match kind.ok_or(GroupRefusal::NotFound)? {
            Kind::Join(join) => {
                office.open(&name, now)?;
                self.coordinator.has_groups.notify_one();
                let client = join.member.as_ref().map_or("", |member| &member.client_id);
                // Clients know a static member by an id that begins with its instance's.
                let prefix = claim.instance_id.as_deref();
                let prefix =
                    prefix.unwrap_or(&client[..client.floor_char_boundary(MEMBER_ID_PREFIX_BYTES)]);
                let id = format!("{prefix}-{:016x}", self.env.random());
                office.resize(&name, |group, capacity| {
                    Ok(Step::Wait(group.join(&claim, join, id, capacity, now)))
                })
            }
            Kind::Sync(sync) => office.resize(&name, |group, capacity| {
                group.sync(&claim, sync.assignments, capacity, now).map(Step::Wait)
            }),
            Kind::Heartbeat(_) => office.group(&name)?.heartbeat(&claim, now).map(done),
            Kind::Leave(_) => office.group(&name)?.leave(&claim, now).map(done),
            Kind::Commit(positions) => {
                match office.group(&name) {
                    Err(_) if claim.generation < 0 => {}
                    group => group?.check_commit(&claim, now)?,
                }
                let is_empty = positions.positions.is_empty();
                Ok(if is_empty {
                    done(())
                } else {
                    Step::Commit(control::Kind::CommitMany(positions))
                })
            }
            Kind::Describe(_) => {
                let group = office.group(&name).map_err(|_| GroupRefusal::NotFound)?;
                Ok(Step::Answer(group.describe()))
            }
            Kind::List(_) => {
                let listed = office
                    .groups
                    .iter()
                    .map(|(name, it)| (name.clone(), it.group.protocol_type().to_owned()));
                Ok(Step::Answer(GroupAnswer { groups: listed.collect(), ..GroupAnswer::default() }))
            }
            Kind::Delete(_) => match office.group(&name) {
                Ok(group) if group.has_members() => Err(GroupRefusal::NotEmpty),
                Ok(_) => Ok(Step::Delete(true)),
                Err(_) => Ok(Step::Delete(false)),
            },
        }
    }

    /// Returns once the group's latest generation is in the log.
    async fn save(&self, name: &str, term: u64) -> Result<(), Error> {
        let shard = self.node.shard().ok_or(Error::Starting)?;
        let saving = self.office(&shard, term)?.groups.get(name).map(|seat| seat.saving.clone());
        let Some(saving) = saving else { return Ok(()) };
        let _alone = saving.lock().await;
        let unsaved = self.office(&shard, term)?.group(name).ok().and_then(|it| it.unsaved.clone());
        let Some(generation) = unsaved else { return Ok(()) };

        let route = LeaderResolver::new(self).next().await?;
        if route.leader != Leader::Local {
            return Err(Error::NoLeader);
        }
        let entry = control::Kind::Generation(generation.clone());
        self.commit_group_entry(route, name.to_owned(), entry, Some(term)).await?;
        let (number, members) = (generation.number, generation.members.len());
        tracing::info!(group = name, generation = number, members, "a group has rebalanced");
        self.node.metrics().counters.rebalances.inc();
        if let Ok(group) = self.office(&shard, term)?.group(name) {
            group.unsaved.take_if(|latest| *latest == generation);
        }
        Ok(())
    }

    /// Runs the groups' timers whenever this node leads, and closes the office when it stops leading.
    pub(crate) async fn keep_groups(self: Arc<Self>) {
        loop {
            let shard = self.node.wait_for_shard().await;
            let mut leadership = shard.watch_leader();
            let state = leadership.borrow_and_update().clone();
            tokio::select! {
                biased;
                () = shard.ended() => {}
                _ = leadership.changed() => {}
                () = self.tick_groups(&shard, state.term), if state.leader == Leader::Local => {}
            }
            let now = leadership.borrow().clone();
            let leads = now.leader == Leader::Local && !shard.has_ended();
            self.coordinator.office.lock().take_if(|office| !leads || office.term != now.term);
        }
    }

    async fn tick_groups(self: &Arc<Self>, shard: &Shard, term: u64) {
        loop {
            let tick = |mut office: MappedMutexGuard<'_, GroupCoordinator>| {
                (office.tick(Instant::now()), office.groups.is_empty())
            };
            let Ok((unsaved, is_empty)) = self.office(shard, term).map(tick) else { return };
            if !unsaved.is_empty() {
                let broker = self.clone();
                // What fails here is tried again at a later tick.
                self.env.spawn(async move {
                    join_all(unsaved.iter().map(|name| broker.save(name, term))).await
                });
            }
            if is_empty {
                self.coordinator.has_groups.notified().await;
            }
            tokio::time::sleep(TICK_INTERVAL).await;
        }
    }
}
