//! Consumer groups' positions.

use std::ops::Bound;

use raftlog_core::{Offset, TopicId};

use super::{Applied, Refusal, ShardState};
use crate::types::limits::MAX_COMMITTED_OFFSETS;
use crate::types::pb::stored::CommittedOffset;

/// Where a group is in a topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupPosition {
    pub group: String,
    pub topic: String,
    pub topic_id: TopicId,
    /// The next offset that the group will read.
    pub offset: u64,
    pub end_offset: u64,
    /// The retained records that it has yet to read.
    pub lag: u64,
    /// The offsets that retention or a truncation took before it had read them.
    pub missed: u64,
}

impl ShardState {
    pub fn position(&self, group: &str, topic: &str) -> Option<Offset> {
        self.positions.get(&(group.to_owned(), self.topic(topic)?.id)).copied()
    }

    /// By group, and then in the order of the topics' creation.
    pub fn positions_after(
        &self,
        last: Option<(String, TopicId)>,
    ) -> impl Iterator<Item = GroupPosition> {
        let later = self
            .positions
            .range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        later.filter_map(|((group, topic), offset)| {
            let topic = self.topics.get(*topic)?;
            Some(GroupPosition {
                group: group.clone(),
                topic: topic.name.to_string(),
                topic_id: topic.id,
                offset: offset.0,
                end_offset: topic.end.0,
                lag: topic.end.0 - topic.first.max(*offset).0,
                missed: topic.first.0.saturating_sub(offset.0),
            })
        })
    }

    /// How many groups have a position that retention or a truncation has passed.
    pub fn overtaken_groups(&self) -> u64 {
        let is_passed = |topic, offset| self.topics.get(topic).is_some_and(|it| it.first > offset);
        let passed =
            self.positions.iter().filter(|((_, topic), offset)| is_passed(*topic, **offset));
        let mut groups = Vec::from_iter(passed.map(|((group, _), _)| group));
        groups.dedup();
        groups.len() as u64
    }

    /// Returns whether there were any.
    pub(super) fn forget_positions(&mut self, is_gone: impl Fn(&str, TopicId) -> bool) -> bool {
        let gone = Vec::from_iter(self.positions.keys().filter(|it| is_gone(&it.0, it.1)).cloned());
        for key in &gone {
            self.positions.remove(key);
        }
        !gone.is_empty()
    }

    pub(super) fn commit(
        &mut self,
        CommittedOffset { group, topic, offset, topic_id }: &CommittedOffset,
    ) -> Applied {
        let topic = self.topic(topic).filter(|it| topic_id.is_none_or(|id| id == it.id.0));
        let Some(topic) = topic else { return Applied::Refused(Refusal::NoSuchTopic) };
        let (key, offset) = ((group.clone(), topic.id), Offset(*offset));
        if offset > topic.end {
            return Applied::Refused(Refusal::PastTheEnd {
                offset,
                first: topic.first,
                end: topic.end,
            });
        } else if self.positions.len() >= MAX_COMMITTED_OFFSETS.get()
            && !self.positions.contains_key(&key)
        {
            return Applied::Refused(Refusal::TooManyPositions);
        }
        self.positions.insert(key, offset);
        Applied::Done
    }
}
