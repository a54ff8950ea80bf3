//! Consumer groups' positions.

use std::ops::Bound;
use std::sync::Arc;

use imbl::OrdMap;
use raftlog_core::{Offset, TopicId};

use super::{Applied, Refusal, ShardState};
use crate::types::limits::{MAX_COMMITTED_OFFSETS, MAX_METADATA_BYTES};
use crate::types::pb::stored::{self, CommittedOffset};

type Key = (String, TopicId);

#[derive(Clone, Default)]
pub struct Positions {
    by_group: OrdMap<Key, Position>,
    metadata_bytes: usize,
}

#[derive(Clone)]
pub struct Position {
    pub offset: Offset,
    /// Whatever the group wants kept with it.
    pub metadata: Option<Arc<str>>,
}

impl Position {
    fn new(offset: u64, metadata: &str) -> Self {
        Self { offset: Offset(offset), metadata: (!metadata.is_empty()).then(|| metadata.into()) }
    }

    fn metadata_bytes(&self) -> usize {
        self.metadata.as_deref().map_or(0, str::len)
    }
}

impl Positions {
    pub fn get(&self, group: &str, topic: TopicId) -> Option<&Position> {
        self.by_group.get(&(group.to_owned(), topic))
    }

    /// In the order of the topics' creation.
    pub fn of_group(&self, group: &str) -> impl Iterator<Item = (TopicId, &Position)> + use<'_> {
        let key = |id| (group.to_owned(), TopicId(id));
        self.by_group.range(key(0)..=key(u32::MAX)).map(|((_, topic), position)| (*topic, position))
    }

    fn set(&mut self, key: Key, position: Option<Position>) {
        self.metadata_bytes += position.as_ref().map_or(0, Position::metadata_bytes);
        let before = match position {
            Some(position) => self.by_group.insert(key, position),
            None => self.by_group.remove(&key),
        };
        self.metadata_bytes -= before.as_ref().map_or(0, Position::metadata_bytes);
    }
}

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
        Some(self.positions.get(group, self.topic(topic)?.id)?.offset)
    }

    /// By group, and then in the order of the topics' creation.
    pub fn positions_after(
        &self,
        last: Option<(String, TopicId)>,
    ) -> impl Iterator<Item = GroupPosition> {
        let later = self
            .positions
            .by_group
            .range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        later.filter_map(|((group, topic), Position { offset, .. })| {
            let topic = self.topics.get(*topic)?;
            Some(GroupPosition {
                group: group.clone(),
                topic: topic.name.to_string(),
                topic_id: topic.id,
                offset: offset.0,
                end_offset: topic.end.0,
                lag: topic.end.0.saturating_sub(topic.first.max(*offset).0),
                missed: topic.first.0.saturating_sub(offset.0),
            })
        })
    }

    /// How many groups have a position that retention or a truncation has passed.
    pub fn overtaken_groups(&self) -> u64 {
        let is_passed = |topic, offset| self.topics.get(topic).is_some_and(|it| it.first > offset);
        let passed =
            self.positions.by_group.iter().filter(|((_, topic), it)| is_passed(*topic, it.offset));
        let mut groups = Vec::from_iter(passed.map(|((group, _), _)| group));
        groups.dedup();
        groups.len() as u64
    }

    /// Returns whether there were any.
    pub(super) fn forget_positions(&mut self, is_gone: impl Fn(&str, TopicId) -> bool) -> bool {
        let keys = self.positions.by_group.keys();
        let gone = Vec::from_iter(keys.filter(|it| is_gone(&it.0, it.1)).cloned());
        let were_any = !gone.is_empty();
        for key in gone {
            self.positions.set(key, None);
        }
        were_any
    }

    pub(super) fn commit(
        &mut self,
        CommittedOffset { group, topic, offset, topic_id, .. }: &CommittedOffset,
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
        } else if self.positions.by_group.len() >= MAX_COMMITTED_OFFSETS.get()
            && !self.positions.by_group.contains_key(&key)
        {
            return Applied::Refused(Refusal::TooManyPositions);
        }
        self.positions.set(key, Some(Position { offset, metadata: None }));
        Applied::Done
    }

    /// All or none.
    pub(super) fn commit_many(&mut self, commit: &stored::Positions) -> Applied {
        let mut positions = self.positions.clone();
        for stored::Position { topic_id, offset, metadata } in &commit.positions {
            if self.topics.get(TopicId(*topic_id)).is_some() {
                let position = offset.map(|offset| Position::new(offset, metadata));
                positions.set((commit.group.clone(), TopicId(*topic_id)), position);
            }
        }
        if positions.by_group.len() > MAX_COMMITTED_OFFSETS.get() {
            return Applied::Refused(Refusal::TooManyPositions);
        } else if positions.metadata_bytes > MAX_METADATA_BYTES {
            return Applied::Refused(Refusal::TooMuchMetadata);
        }
        self.positions = positions;
        Applied::Done
    }

    pub(super) fn positions_to_stored(&self) -> Vec<CommittedOffset> {
        let stored = |((group, topic), position): (&Key, &Position)| {
            Some(CommittedOffset {
                group: group.clone(),
                topic: self.topics.get(*topic)?.name.to_string(),
                offset: position.offset.0,
                topic_id: None,
                metadata: position.metadata.as_deref().unwrap_or_default().to_owned(),
            })
        };
        self.positions.by_group.iter().filter_map(stored).collect()
    }

    pub(super) fn load_positions(&mut self, stored: Vec<CommittedOffset>) {
        for CommittedOffset { group, topic, offset, metadata, .. } in stored {
            if let Some(topic) = self.topic(&topic).map(|topic| topic.id) {
                self.positions.set((group, topic), Some(Position::new(offset, &metadata)));
            }
        }
    }
}
