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
    /// The next offset that the group will read.
    pub offset: u64,
    pub end_offset: u64,
    /// The retained records that it has yet to read.
    pub lag: u64,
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
        later.map(|((group, topic), offset)| {
            let topic = &self.topics[topic.0 as usize];
            GroupPosition {
                group: group.clone(),
                topic: topic.name.to_string(),
                offset: offset.0,
                end_offset: topic.end.0,
                lag: topic.end.0 - topic.first.max(*offset).0,
            }
        })
    }

    pub(super) fn commit(
        &mut self,
        CommittedOffset { group, topic, offset }: &CommittedOffset,
    ) -> Applied {
        let Some(topic) = self.topic(topic) else { return Applied::Refused(Refusal::NoSuchTopic) };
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
