//! The ids that users have chosen for producers. The table goes by hashes, and keeps these only so
//! that they can be listed.

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};

use crate::producers::table::Name;
use crate::topics::TopicId;

/// Each is under its topic's partition 0.
#[derive(Clone, Default)]
pub(super) struct ChosenIds {
    by_hash: OrdMap<(TopicId, Name), Arc<str>>,
    sorted: OrdSet<(TopicId, Arc<str>)>,
}

impl ChosenIds {
    pub fn get(&self, topic: TopicId, name: Name) -> Option<&str> {
        self.by_hash.get(&(topic, name)).map(|id| &**id)
    }

    /// A topic's ids from `first` on, in order.
    pub fn from(&self, topic: TopicId, first: &str) -> impl Iterator<Item = Arc<str>> {
        let later = self.sorted.range((topic, Arc::from(first))..);
        later.take_while(move |(other, _)| *other == topic).map(|(_, id)| id.clone())
    }

    pub fn insert(&mut self, topic: TopicId, name: Name, id: &str) {
        if self.get(topic, name).is_none() {
            let id = Arc::<str>::from(id);
            self.sorted.insert((topic, id.clone()));
            self.by_hash.insert((topic, name), id);
        }
    }

    pub fn remove(&mut self, topic: TopicId, name: Name) {
        if let Some(id) = self.by_hash.remove(&(topic, name)) {
            self.sorted.remove(&(topic, id));
        }
    }
}
