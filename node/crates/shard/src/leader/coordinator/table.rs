//! The coordinator's groups, and the memory that they may take.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use raftlog_proto::limits;
use raftlog_runtime::env::Instant;
use raftlog_state::stored::Generation;

use crate::leader::coordinator::group::{Capacity, Group};
use crate::peer_api::GroupRefusal;

const MAX_GROUPS: usize = 10_000;
/// For the members' subscriptions and assignments in one group, which must fit in one entry.
const GROUP_CAPACITY: Capacity =
    Capacity { for_newcomers: 4 << 20, for_members: limits::BATCH_BYTES - (4 << 10) };
/// For the subscriptions and assignments in all groups together.
const TOTAL_CAPACITY: Capacity = Capacity { for_newcomers: 32 << 20, for_members: 64 << 20 };
/// A group has this much whatever the others hold, so that large groups cannot keep small ones out.
const ASSURED_CAPACITY: Capacity = Capacity { for_newcomers: 4 << 10, for_members: 8 << 10 };
/// For so long a group with no members and no positions is still listed.
const IDLE_GROUP_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct GroupTable {
    groups: BTreeMap<String, GroupEntry>,
    bytes: usize,
}

struct GroupEntry {
    group: Group,
    bytes: usize,
    /// Held while the group's generation is being stored.
    saving: Arc<tokio::sync::Mutex<()>>,
}

impl GroupTable {
    pub fn new<'a>(generations: impl Iterator<Item = &'a Generation>, now: Instant) -> Self {
        let mut table = Self::default();
        for generation in generations {
            table.add(generation.clone(), now);
        }
        table
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// Each group's protocol type, by its name.
    pub fn list(&self) -> impl Iterator<Item = (&str, &str)> {
        self.groups.iter().map(|(name, entry)| (name.as_str(), entry.group.protocol_type()))
    }

    pub fn saving_lock(&self, name: &str) -> Option<Arc<tokio::sync::Mutex<()>>> {
        Some(self.groups.get(name)?.saving.clone())
    }

    fn add(&mut self, generation: Generation, now: Instant) {
        let name = generation.group.clone();
        let group = Group::new(generation, now);
        let bytes = group.bytes();
        self.bytes += bytes;
        self.groups.insert(name, GroupEntry { group, bytes, saving: Arc::default() });
    }

    /// Makes the group if it is new.
    pub fn open(&mut self, name: &str, now: Instant) -> Result<(), GroupRefusal> {
        if self.groups.contains_key(name) {
            return Ok(());
        } else if self.groups.len() >= MAX_GROUPS {
            self.groups.retain(|_, entry| entry.group.idle_since().is_none());
            self.bytes = self.groups.values().map(|entry| entry.bytes).sum();
        }
        if self.groups.len() >= MAX_GROUPS {
            return Err(GroupRefusal::Full);
        }
        self.add(Generation { group: name.to_owned(), ..Generation::default() }, now);
        Ok(())
    }

    /// Drops a group, unless a member has come meanwhile.
    pub fn forget(&mut self, name: &str) {
        if self.group(name).is_ok_and(|group| group.idle_since().is_some()) {
            self.bytes -= self.groups.remove(name).map_or(0, |entry| entry.bytes);
        }
    }

    pub fn group(&mut self, name: &str) -> Result<&mut Group, GroupRefusal> {
        self.groups.get_mut(name).map(|entry| &mut entry.group).ok_or(GroupRefusal::UnknownMember)
    }

    /// Makes a change that may alter a group's size. `change` is told how large the group may become.
    pub fn resize<T>(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut Group, Capacity) -> Result<T, GroupRefusal>,
    ) -> Result<T, GroupRefusal> {
        let entry = self.groups.get_mut(name).ok_or(GroupRefusal::UnknownMember)?;
        let of_others = self.bytes - entry.bytes;
        let share = |limit_in: fn(Capacity) -> usize| {
            let left = limit_in(TOTAL_CAPACITY).saturating_sub(of_others);
            left.clamp(limit_in(ASSURED_CAPACITY), limit_in(GROUP_CAPACITY))
        };
        let capacity = Capacity {
            for_newcomers: share(|capacity| capacity.for_newcomers),
            for_members: share(|capacity| capacity.for_members).max(entry.bytes),
        };
        let changed = change(&mut entry.group, capacity);
        let before = std::mem::replace(&mut entry.bytes, entry.group.bytes());
        self.bytes = self.bytes + entry.bytes - before;
        changed
    }

    /// Runs each group's timers. Returns the groups that have a generation to store, and that nobody
    /// is storing yet.
    pub fn tick(&mut self, now: Instant) -> Vec<String> {
        self.groups.retain(|_, GroupEntry { group, bytes, .. }| {
            group.tick(now);
            *bytes = group.bytes();
            group.idle_since().is_none_or(|since| now < since + IDLE_GROUP_LIFETIME)
        });
        self.bytes = self.groups.values().map(|entry| entry.bytes).sum();
        let is_waiting =
            |entry: &GroupEntry| entry.group.unsaved.is_some() && entry.saving.try_lock().is_ok();
        let waiting = self.groups.iter().filter(|(_, entry)| is_waiting(entry));
        waiting.map(|(name, _)| name.clone()).collect()
    }
}
