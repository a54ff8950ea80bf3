//! The coordinator of consumer groups, whose members share the partitions of some topics.
//!
//! The members and their sessions live in the leader's memory, so a heartbeat costs no entry.
//! `group.rs` has one group's rules, and `table.rs` bounds the memory of all groups.
//!
//! The outcome of a rebalance is a *generation*. A generation goes through the log before any member
//! gets its assignment. So a new leader goes on from there, and a failover causes no rebalance.

mod group;
mod members;
mod table;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use members::Wait;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_state::Refusal;
use raftlog_state::stored::{Generation, control};
use table::GroupTable;
use tokio::sync::Notify;

use crate::leader::Leadership;
use crate::leader::route::LocalLeader;
use crate::peer_api::group_request::{Join, Kind};
use crate::peer_api::{GroupAnswer, GroupRefusal, GroupRequest, MemberIdentity};

const TICK_INTERVAL: Duration = Duration::from_millis(100);
/// A member's id begins with at most this much of its client's id.
const MEMBER_ID_PREFIX_BYTES: usize = 100;

pub(super) struct GroupCoordinator {
    /// `None` once the term has ended.
    table: Mutex<Option<GroupTable>>,
    has_groups: Notify,
}

impl GroupCoordinator {
    pub fn new<'a>(generations: impl Iterator<Item = &'a Generation>) -> Self {
        let table = GroupTable::new(generations, Instant::now());
        Self { table: Mutex::new(Some(table)), has_groups: Notify::new() }
    }

    /// Drops the groups, which ends the wait of every member.
    pub fn close(&self) {
        self.table.lock().take();
    }
}

/// What is left to do for a request, once the groups have been looked at.
enum Step {
    Answer(GroupAnswer),
    Wait(Wait),
    Commit(control::Kind),
    /// The group may have positions even if the coordinator did not know of it.
    Delete {
        was_known: bool,
    },
}

impl LocalLeader {
    /// Serves a request to the coordinator. A join or a sync may wait for the group's other members.
    pub async fn coordinate(self, request: GroupRequest) -> Result<GroupAnswer, Error> {
        if self.shard().is_cut_off() {
            return Err(Error::NoLeader);
        }
        let name = request.group.clone();
        let is_sync = matches!(request.kind, Some(Kind::Sync(_)));
        let step = self.leadership.decide(&mut *self.leadership.groups()?, request);
        match step.unwrap_or_else(|refusal| Step::Answer(refusal.into())) {
            Step::Answer(answer) => Ok(answer),
            Step::Commit(entry) => {
                let in_term = Some(self.term());
                self.commit_group_entry(name, entry, in_term).await?;
                Ok(GroupAnswer::default())
            }
            Step::Delete { was_known } => {
                self.into_leadership().delete_group(name, was_known).await
            }
            Step::Wait(wait) => {
                // A transfer of leadership must not wait for the other members.
                let leadership = self.into_leadership();
                let answer = wait.await.map_err(|_| Error::NoLeader)?;
                if is_sync && answer.refusal() == GroupRefusal::None {
                    leadership.save_generation(&name).await?;
                }
                Ok(answer)
            }
        }
    }
}

impl Leadership {
    /// Locks the groups. Fails once the term has ended.
    fn groups(&self) -> Result<MappedMutexGuard<'_, GroupTable>, Error> {
        let table = self.coordinator.table.lock();
        let open = MutexGuard::try_map(table, Option::as_mut).ok();
        open.filter(|_| self.is_current()).ok_or(Error::NoLeader)
    }

    fn decide(&self, table: &mut GroupTable, request: GroupRequest) -> Result<Step, GroupRefusal> {
        let GroupRequest { group: name, identity, kind } = request;
        let identity = identity.unwrap_or_default();
        let now = Instant::now();
        let done = |()| Step::Answer(GroupAnswer::default());
        match kind.ok_or(GroupRefusal::NotFound)? {
            Kind::Join(join) => {
                table.open(&name, now)?;
                self.coordinator.has_groups.notify_one();
                let id = self.new_member_id(&identity, &join);
                table.resize(&name, |group, capacity| {
                    Ok(Step::Wait(group.join(&identity, join, id, capacity, now)))
                })
            }
            Kind::Sync(sync) => table.resize(&name, |group, capacity| {
                group.sync(&identity, sync.assignments, capacity, now).map(Step::Wait)
            }),
            Kind::Heartbeat(_) => table.group(&name)?.heartbeat(&identity, now).map(done),
            Kind::Leave(_) => table.group(&name)?.leave(&identity, now).map(done),
            Kind::Commit(positions) => {
                match table.group(&name) {
                    // A reader from outside may commit for a group that the coordinator does not know.
                    Err(_) if identity.generation < 0 => {}
                    group => group?.check_commit(&identity, now)?,
                }
                let is_empty = positions.positions.is_empty();
                Ok(if is_empty {
                    done(())
                } else {
                    Step::Commit(control::Kind::CommitMany(positions))
                })
            }
            Kind::Describe(_) => {
                let group = table.group(&name).map_err(|_| GroupRefusal::NotFound)?;
                Ok(Step::Answer(group.describe()))
            }
            Kind::List(_) => {
                let listed = table
                    .list()
                    .map(|(name, protocol_type)| (name.to_owned(), protocol_type.to_owned()));
                Ok(Step::Answer(GroupAnswer { groups: listed.collect(), ..GroupAnswer::default() }))
            }
            Kind::Delete(_) => match table.group(&name) {
                Ok(group) if group.has_members() => Err(GroupRefusal::NotEmpty),
                Ok(_) => Ok(Step::Delete { was_known: true }),
                Err(_) => Ok(Step::Delete { was_known: false }),
            },
        }
    }

    /// The id that a member gets if it has none.
    fn new_member_id(&self, identity: &MemberIdentity, join: &Join) -> String {
        let client_id = join.member.as_ref().map_or("", |member| &member.client_id);
        let client_prefix = &client_id[..client_id.floor_char_boundary(MEMBER_ID_PREFIX_BYTES)];
        // Clients know a static member by an id that begins with its instance id.
        let prefix = identity.instance_id.as_deref().unwrap_or(client_prefix);
        format!("{prefix}-{:016x}", self.shard.env().random())
    }

    async fn delete_group(&self, name: String, was_known: bool) -> Result<GroupAnswer, Error> {
        self.save_generation(&name).await?;
        self.groups()?.forget(&name);
        match self.shard.administer(name.clone(), control::Kind::DeleteGroup(name)).await {
            Ok(()) => Ok(GroupAnswer::default()),
            // The group has no positions.
            Err(Error::Refused { refusal: Refusal::NoSuchGroup, .. }) => {
                Ok(if was_known { GroupAnswer::default() } else { GroupRefusal::NotFound.into() })
            }
            Err(error) => Err(error),
        }
    }

    /// Returns once the group's latest generation is in the log.
    async fn save_generation(&self, name: &str) -> Result<(), Error> {
        let Some(saving) = self.groups()?.saving_lock(name) else { return Ok(()) };
        let _alone = saving.lock().await;
        let unsaved = self.groups()?.group(name).ok().and_then(|group| group.unsaved.clone());
        let Some(generation) = unsaved else { return Ok(()) };

        let entry = control::Kind::Generation(generation.clone());
        let leader = self.right_to_propose().await?;
        leader.commit_group_entry(name.to_owned(), entry, Some(self.term)).await?;
        let members = generation.members.len();
        tracing::info!(
            group = name,
            generation = generation.number,
            members,
            "a group has rebalanced"
        );
        self.shard.storage.metrics.counters.rebalances.inc();
        if let Ok(group) = self.groups()?.group(name) {
            group.unsaved.take_if(|latest| *latest == generation);
        }
        Ok(())
    }

    /// Ends the sessions and the rebalances whose time is up.
    pub(super) async fn run_group_timers(self: Arc<Self>) {
        let tick = |mut table: MappedMutexGuard<'_, GroupTable>| {
            let unsaved = table.tick(Instant::now());
            (unsaved, table.is_empty())
        };
        while let Ok((unsaved, is_empty)) = self.groups().map(tick) {
            if !unsaved.is_empty() {
                let leadership = self.clone();
                // What fails here is tried again at a later tick.
                self.spawn(self.shard.client_env(), async move {
                    join_all(unsaved.iter().map(|name| leadership.save_generation(name))).await;
                });
            }
            if is_empty {
                self.coordinator.has_groups.notified().await;
            }
            tokio::time::sleep(TICK_INTERVAL).await;
        }
    }
}
