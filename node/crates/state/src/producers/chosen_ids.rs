//! The ids that users have chosen for producers. The table goes by hashes, and keeps these only so
//! that they can be listed.

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use raftlog_core::PartitionId;

use crate::producers::table::Name;

/// Each is under its topic's partition 0.
#[derive(Clone, Default)]
pub(super) struct ChosenIds {
    by_hash: OrdMap<(PartitionId, Name), Arc<str>>,
    sorted: OrdSet<(PartitionId, Arc<str>)>,
}

impl ChosenIds {
    pub fn get(&self, whole: PartitionId, name: Name) -> Option<&str> {
        self.by_hash.get(&(whole, name)).map(|id| &**id)
    }

    /// A topic's ids from `first` on, in order.
    pub fn from(&self, whole: PartitionId, first: &str) -> impl Iterator<Item = Arc<str>> {
        let later = self.sorted.range((whole, Arc::from(first))..);
        later.take_while(move |(topic, _)| *topic == whole).map(|(_, id)| id.clone())
    }

    pub fn insert(&mut self, whole: PartitionId, name: Name, id: &str) {
        if self.get(whole, name).is_none() {
            let id = Arc::<str>::from(id);
            self.sorted.insert((whole, id.clone()));
            self.by_hash.insert((whole, name), id);
        }
    }

    pub fn remove(&mut self, whole: PartitionId, name: Name) {
        if let Some(id) = self.by_hash.remove(&(whole, name)) {
            self.sorted.remove(&(whole, id));
        }
    }
}
