//! Consumer groups: where each is in the partitions that it reads, who owns it, and who its members are.
//!
//! A group is only a name. It exists while it has a *position*, which is the next offset that it will read
//! in a partition, or an owner. The members of a Kafka group are the business of the leader's coordinator,
//! which logs just the outcome of each rebalance, as a *generation*, for the next leader to go on from.
//!
//! A position that vanishes makes its group skip or repeat records. So the table drops a position only when
//! it is short of room, only if a Kafka client committed it, and only once its group has long been idle.
//! Until the leader has found such groups, new Kafka groups are refused and all others go on.

mod lag;
mod owners;
pub(crate) mod positions;
#[cfg(test)]
mod tests;
mod usage;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use lag::GroupPosition;
pub use owners::GroupPart;
use positions::{Position, Positions};
use raftlog_core::{LogIndex, Offset, PartitionId};
use usage::{NEWCOMER_SLACK_PERCENT, RESERVE_SLACK_PERCENT};

use crate::ShardState;
use crate::outcome::Refusal;
use crate::stored::{self, CommittedOffset, Generation, GroupExpiry, Ownership};
use crate::topics::Partition;
use crate::version::Version;

/// Applying entries. Each change is made to a clone of the table, which is dropped if it does not fit.
impl ShardState {
    pub(crate) fn commit(
        &mut self,
        entry: LogIndex,
        commit: &CommittedOffset,
    ) -> Result<(), Refusal> {
        let is_meant =
            |partition: &&Partition| commit.partition_id.is_none_or(|id| id == partition.id.0);
        let partition =
            self.partition(&commit.partition).filter(is_meant).ok_or(Refusal::NoSuchTopic)?;
        let offset = Offset(commit.offset);
        if offset > partition.end {
            return Err(Refusal::PastTheEnd { offset, first: partition.first, end: partition.end });
        }
        let mut changed = self.positions.clone();
        let group = changed.open(&commit.group, entry);
        changed.set(
            group,
            partition.id,
            Some(Position { offset, metadata: None, is_kafka: false }),
        );
        self.replace_positions(changed, RESERVE_SLACK_PERCENT)
    }

    /// A Kafka client's commit: all or none.
    pub(crate) fn commit_many(
        &mut self,
        entry: LogIndex,
        commit: &stored::Positions,
    ) -> Result<(), Refusal> {
        let is_newcomer = !self.positions.has_any_of(&commit.group);
        let is_kafka = self.version >= Version::THIRD;
        let mut changed = self.positions.clone();
        let group = changed.open(&commit.group, entry);
        for stored::Position { partition_id, offset, metadata } in &commit.positions {
            let partition = PartitionId(*partition_id);
            if self.topics.get(partition).is_some() {
                let position = offset.map(|offset| Position::new(offset, metadata, is_kafka));
                changed.set(group.clone(), partition, position);
            }
        }
        changed.drop_if_empty(&group);
        let slack_percent =
            if is_newcomer { NEWCOMER_SLACK_PERCENT } else { RESERVE_SLACK_PERCENT };
        self.replace_positions(changed, slack_percent)
    }

    pub(crate) fn give_group_an_owner(
        &mut self,
        entry: LogIndex,
        ownership: &Ownership,
    ) -> Result<(), Refusal> {
        let mut ownership = ownership.clone();
        ownership.topic_ids.retain(|&id| self.topics.get(PartitionId(id)).is_some());
        let mut changed = self.positions.clone();
        let group = changed.open(&ownership.name, entry);
        changed.owners.add(&group, &ownership);
        changed.drop_if_empty(&group);
        self.replace_positions(changed, RESERVE_SLACK_PERCENT)
    }

    /// A change is refused by what the table held before it, so that no commit is too large to ever fit.
    fn replace_positions(&mut self, changed: Positions, slack_percent: u64) -> Result<(), Refusal> {
        let before = self.positions.usage();
        let after = changed.usage();
        let refusal = if self.version >= Version::THIRD {
            before.excess(&self.limits, slack_percent, |figure| figure(after) > figure(before))
        } else {
            after.excess_before_v3()
        };
        if let Some(refusal) = refusal {
            return Err(refusal);
        }
        self.positions = changed;
        Ok(())
    }

    pub(crate) fn set_generation(&mut self, entry: LogIndex, generation: &Generation) {
        self.positions.note_use(&generation.group, entry);
        if generation.members.is_empty() {
            self.generations.remove(&generation.group);
        } else {
            self.generations.insert(generation.group.clone(), generation.clone().into());
        }
    }

    pub(crate) fn expire_groups(&mut self, expiry: &GroupExpiry) {
        for group in &expiry.groups {
            if self.is_idle_since(group, LogIndex(expiry.idle_since)) {
                self.positions.drop_from(group, |position| position.is_kafka);
            }
        }
    }

    fn is_idle_since(&self, group: &str, entry: LogIndex) -> bool {
        self.positions.last_used.get(group).is_some_and(|&last_used| last_used <= entry)
            && !self.generations.contains_key(group)
    }
}

/// For the leader.
impl ShardState {
    pub fn position(&self, group: &str, partition: &str) -> Option<Offset> {
        Some(self.positions.get(group, self.partition(partition)?.id)?.offset)
    }

    pub fn is_short_of_positions(&self) -> bool {
        self.version >= Version::THIRD && self.positions.usage().is_short(&self.limits)
    }

    /// The groups that must expire to end a shortage, the longest idle first, of those that have been
    /// idle since the entry. Each comes with the count of positions that it loses. This goes through the
    /// whole table.
    pub fn abandoned_groups(&self, idle_since: LogIndex) -> Vec<(&Arc<str>, u64)> {
        let table = &self.positions;
        let idle =
            table.last_used.iter().filter(|(group, _)| self.is_idle_since(group, idle_since));
        let oldest_first = BTreeSet::from_iter(idle.map(|(group, last_used)| (*last_used, group)));
        let mut left = table.usage();
        let mut abandoned = Vec::new();
        for (_, group) in oldest_first {
            let freed = table.freed_by_expiry_of(group);
            let eases_shortage = left.is_short_in(&self.limits, |figure| figure(freed) > 0);
            if eases_shortage {
                abandoned.push((group, freed.positions));
                left = left.without(freed);
            } else if !left.is_short(&self.limits) {
                break;
            }
        }
        abandoned
    }
}
