//! The ids that users have chosen for producers. The table goes by hashes, and keeps these only so
//! that they can be listed.

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use raftlog_core::TopicId;

use crate::producers::table::Name;

/// Each is under its topic's partition 0.
#[derive(Clone, Default)]
pub(super) struct ChosenIds {
    by_hash: OrdMap<(TopicId, Name), Arc<str>>,
    sorted: OrdSet<(TopicId, Arc<str>)>,
}

impl ChosenIds {
    pub fn get(&self, whole: TopicId, name: Name) -> Option<&str> {
        self.by_hash.get(&(whole, name)).map(|id| &**id)
    }

    /// A topic's ids from `first` on, in order.
    pub fn from(&self, whole: TopicId, first: &str) -> impl Iterator<Item = Arc<str>> {
        let later = self.sorted.range((whole, Arc::from(first))..);
        later.take_while(move |(topic, _)| *topic == whole).map(|(_, id)| id.clone())
    }

    pub fn insert(&mut self, whole: TopicId, name: Name, id: &str) {
        if self.get(whole, name).is_none() {
            let id = Arc::<str>::from(id);
            self.sorted.insert((whole, id.clone()));
            self.by_hash.insert((whole, name), id);
        }
    }

    pub fn remove(&mut self, whole: TopicId, name: Name) {
        if let Some(id) = self.by_hash.remove(&(whole, name)) {
            self.sorted.remove(&(whole, id));
        }
    }
}
