//! The partitions that one reader polls, kept from each poll to the next.
//!
//! A poll looks only at the partitions that have changed: those that the reader has moved on in, and those that
//! an append or an operator has woken. So a record costs the same whether its reader has one partition or
//! thousands.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use raftlog_core::{Offset, PartitionId};
use raftlog_runtime::net::Charge;
use raftlog_shard::Shard;
use raftlog_state::Partition;
use raftlog_store::{Subject, Watch};

use crate::metadata::TopicPartition;

/// What it takes to keep one partition, beyond its topic's name.
const MEMBER_BYTES: usize = 256;

/// What a reader wants of one partition.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Wanted {
    pub from: Offset,
    pub max_bytes: usize,
    /// If retention has passed `from`, go on at the first offset and do not fail.
    pub clamps_to_start: bool,
    /// Fail once the partition has another id.
    pub pinned: Option<PartitionId>,
}

struct Member {
    wanted: Wanted,
    /// No record lies between `wanted.from` and this offset.
    passed: Offset,
    /// Its place in the order of serving.
    turn: u64,
    watched: Option<PartitionId>,
    /// The first and the end offset that the reader was last told.
    told: Option<(Offset, Offset)>,
}

pub struct PollSet {
    members: BTreeMap<TopicPartition, Member>,
    by_id: BTreeMap<PartitionId, TopicPartition>,
    /// The members to look at again.
    unseen: BTreeSet<TopicPartition>,
    /// The members that have records for the reader, by their turns.
    ready: BTreeMap<u64, TopicPartition>,
    next_turn: u64,
    /// Weak, because a client may never poll again.
    watch: Option<(Weak<Shard>, Watch)>,
    charge: Charge,
}

/// What the reader does.
impl PollSet {
    /// The set's memory counts toward `charge`.
    pub fn new(charge: Charge) -> Self {
        Self {
            members: BTreeMap::new(),
            by_id: BTreeMap::new(),
            unseen: BTreeSet::new(),
            ready: BTreeMap::new(),
            next_turn: 0,
            watch: None,
            charge,
        }
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// The partition must be in the set.
    pub fn wanted(&self, partition: &TopicPartition) -> Wanted {
        self.members[partition].wanted
    }

    /// Adds a partition, or changes what is wanted of it.
    pub fn set(&mut self, partition: &TopicPartition, wanted: Wanted) {
        if let Some(member) = self.members.get_mut(partition) {
            member.passed =
                if member.wanted.from == wanted.from { member.passed } else { wanted.from };
            member.wanted = wanted;
        } else {
            let member = Member {
                wanted,
                passed: wanted.from,
                turn: self.take_turn(),
                watched: None,
                told: None,
            };
            self.members.insert(partition.clone(), member);
            self.charge.grow(MEMBER_BYTES + partition.topic.len());
        }
        self.unseen.insert(partition.clone());
    }

    pub fn remove(&mut self, partition: &TopicPartition) {
        let Some(member) = self.members.remove(partition) else { return };
        self.unseen.remove(partition);
        self.ready.remove(&member.turn);
        self.stop_watching(member.watched);
        self.charge.shrink(MEMBER_BYTES + partition.topic.len());
    }

    /// Makes these the set's partitions. The next poll answers for each of them.
    pub fn replace<'a>(&mut self, partitions: impl Iterator<Item = (&'a TopicPartition, Wanted)>) {
        self.unseen.clear();
        partitions.for_each(|(partition, wanted)| self.set(partition, wanted));
        if self.unseen.len() < self.members.len() {
            let others = self.members.keys().filter(|partition| !self.unseen.contains(partition));
            Vec::from_iter(others.cloned()).iter().for_each(|partition| self.remove(partition));
        }
        self.members.values_mut().for_each(|member| member.told = None);
    }

    /// Has the next poll look at every partition, and answer for it.
    pub fn start_over(&mut self) -> impl Iterator<Item = &TopicPartition> {
        self.members.values_mut().for_each(|member| member.told = None);
        self.unseen = self.members.keys().cloned().collect();
        self.unseen.iter()
    }

    fn take_turn(&mut self) -> u64 {
        self.next_turn += 1;
        self.next_turn
    }

    fn stop_watching(&mut self, id: Option<PartitionId>) {
        if let Some((id, (_, watch))) = id.zip(self.watch.as_mut()) {
            watch.remove(Subject::Partition(id));
            self.by_id.remove(&id);
        }
    }
}

/// What a poll does. A partition that it names must be in the set.
impl PollSet {
    /// A shard that has been opened again knows of no earlier watch.
    pub(super) fn watch_in(&mut self, shard: &Arc<Shard>) -> &mut Watch {
        if self.watch.take_if(|(watched, _)| watched.as_ptr() != Arc::as_ptr(shard)).is_some() {
            self.by_id.clear();
            self.members.values_mut().for_each(|member| member.watched = None);
            self.unseen = self.members.keys().cloned().collect();
        }
        &mut self.watch.get_or_insert_with(|| (Arc::downgrade(shard), shard.watch([]))).1
    }

    pub(super) fn note_changes(&mut self, changed: BTreeSet<Subject>) {
        for subject in changed {
            if let Subject::Partition(id) = subject {
                self.unseen.extend(self.by_id.get(&id).cloned());
            }
        }
    }

    pub(super) fn has_unseen(&self) -> bool {
        !self.unseen.is_empty()
    }

    pub(super) fn take_unseen(&mut self) -> BTreeSet<TopicPartition> {
        std::mem::take(&mut self.unseen)
    }

    /// Notes what the partition is like now.
    pub(super) fn see(&mut self, named: &TopicPartition, partition: &Partition) {
        let Some(member) = self.members.get_mut(named) else { return };
        let watched_before = member.watched.replace(partition.id);
        let is_new = watched_before != Some(partition.id);
        if is_new {
            member.passed = member.wanted.from;
        }
        match member.passed < partition.end {
            true => self.ready.insert(member.turn, named.clone()),
            false => self.ready.remove(&member.turn),
        };
        if is_new {
            self.stop_watching(watched_before);
            self.watch
                .iter_mut()
                .for_each(|(_, watch)| watch.add(Subject::Partition(partition.id)));
            self.by_id.insert(partition.id, named.clone());
            // Records may have come before the watch began.
            self.unseen.insert(named.clone());
        }
    }

    /// The partition is looked at again, and answered for, whatever happens to it.
    pub(super) fn note_failure(&mut self, named: &TopicPartition) {
        if let Some(member) = self.members.get_mut(named) {
            member.told = None;
            self.ready.remove(&member.turn);
            self.unseen.insert(named.clone());
        }
    }

    /// The partition that is ready and has waited longest, of those after this turn.
    pub(super) fn ready_after(&self, turn: u64) -> Option<(u64, TopicPartition)> {
        self.ready.range(turn + 1..).next().map(|(turn, partition)| (*turn, partition.clone()))
    }

    pub(super) fn ready(&self) -> impl Iterator<Item = &TopicPartition> {
        self.ready.values()
    }

    /// The partition has had a page, and now goes last.
    pub(super) fn note_served(&mut self, named: &TopicPartition) {
        let turn = self.take_turn();
        if let Some(member) = self.members.get_mut(named) {
            self.ready.remove(&std::mem::replace(&mut member.turn, turn));
            self.ready.insert(turn, named.clone());
        }
    }

    /// The partition has no record for the reader before `next`.
    pub(super) fn note_passed(&mut self, named: &TopicPartition, next: Offset) {
        if let Some(member) = self.members.get_mut(named) {
            member.passed = next;
            self.ready.remove(&member.turn);
            self.unseen.insert(named.clone());
        }
    }

    /// Returns whether the reader does not know these offsets yet.
    pub(super) fn tell(&mut self, named: &TopicPartition, first: Offset, end: Offset) -> bool {
        self.members
            .get_mut(named)
            .is_some_and(|member| member.told.replace((first, end)) != Some((first, end)))
    }
}
