//! The ids that users have chosen for producers. The table goes by hashes, and keeps these only so
//! that they can be listed.

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};

use crate::producers::table::IdHash;
use crate::topics::TopicId;

/// Each is under its topic's partition 0.
#[derive(Clone, Default)]
pub(super) struct ChosenIds {
    by_hash: OrdMap<(TopicId, IdHash), Arc<str>>,
    sorted: OrdSet<(TopicId, Arc<str>)>,
}

impl ChosenIds {
    pub fn get(&self, topic: TopicId, id_hash: IdHash) -> Option<&str> {
        self.by_hash.get(&(topic, id_hash)).map(|id| &**id)
    }

    /// A topic's ids from `first` on, in order.
    pub fn from(&self, topic: TopicId, first: &str) -> impl Iterator<Item = Arc<str>> {
        let later = self.sorted.range((topic, Arc::from(first))..);
        later.take_while(move |(other, _)| *other == topic).map(|(_, id)| id.clone())
    }

    pub fn insert(&mut self, topic: TopicId, id_hash: IdHash, id: &str) {
        if self.get(topic, id_hash).is_none() {
            let id = Arc::<str>::from(id);
            self.sorted.insert((topic, id.clone()));
            self.by_hash.insert((topic, id_hash), id);
        }
    }

    pub fn remove(&mut self, topic: TopicId, id_hash: IdHash) {
        if let Some(id) = self.by_hash.remove(&(topic, id_hash)) {
            self.sorted.remove(&(topic, id));
        }
    }
}
