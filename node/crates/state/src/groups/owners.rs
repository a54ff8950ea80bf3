//! Which token owns each part of a group. The broker's `ownership` module has the rules.

use std::ops::RangeInclusive;
use std::sync::Arc;

use imbl::OrdMap;

use crate::stored::Ownership;
use crate::topics::TopicId;

/// Teams may use one name in different topics, so a group is not owned as a whole.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum GroupPart {
    /// The right to join the group, as Kafka's consumers do.
    Membership,
    /// The group's positions in all the partitions of a topic.
    Positions(TopicId),
}

type Key = (Arc<str>, GroupPart);

fn keys_of(group: &str) -> RangeInclusive<Key> {
    let group = Arc::<str>::from(group);
    (group.clone(), GroupPart::Membership)..=(group, GroupPart::Positions(TopicId(u32::MAX)))
}

/// The names of the owning tokens.
#[derive(Clone, Default)]
pub struct Owners(OrdMap<Key, Arc<str>>);

impl Owners {
    pub fn get(&self, group: &str, part: GroupPart) -> Option<&str> {
        self.0.get(&(group.into(), part)).map(|owner| &**owner)
    }

    pub fn of_group(&self, group: &str) -> impl Iterator<Item = (GroupPart, &str)> + use<'_> {
        self.0.range(keys_of(group)).map(|((_, part), owner)| (*part, &**owner))
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// A part that already has an owner keeps that owner.
    pub(super) fn add(&mut self, group: &Arc<str>, ownership: &Ownership) {
        let owner = Arc::<str>::from(&*ownership.owner);
        let positions = ownership.topic_ids.iter().map(|&id| GroupPart::Positions(TopicId(id)));
        for part in positions.chain(ownership.has_membership.then_some(GroupPart::Membership)) {
            self.0.entry((group.clone(), part)).or_insert_with(|| owner.clone());
        }
    }

    pub(super) fn forget_group(&mut self, group: &str) {
        for key in Vec::from_iter(self.0.range(keys_of(group)).map(|(key, _)| key.clone())) {
            self.0.remove(&key);
        }
    }

    /// Returns the groups that have lost a part.
    pub(super) fn forget_topic(&mut self, topic: TopicId) -> Vec<Arc<str>> {
        let is_of_gone_topic = |(_, part): &&Key| *part == GroupPart::Positions(topic);
        let gone = Vec::from_iter(self.0.keys().filter(is_of_gone_topic).cloned());
        for key in &gone {
            self.0.remove(key);
        }
        gone.into_iter().map(|(group, _)| group).collect()
    }

    pub(super) fn to_stored(&self, group: &str) -> Vec<Ownership> {
        let stored = |(part, owner): (GroupPart, &str)| Ownership {
            owner: owner.to_owned(),
            topic_ids: match part {
                GroupPart::Positions(topic) => vec![topic.0],
                GroupPart::Membership => Vec::new(),
            },
            has_membership: part == GroupPart::Membership,
            ..Ownership::default()
        };
        self.of_group(group).map(stored).collect()
    }
}
