//! The keys that have been erased, for as long as the log may hold their records.
//!
//! An erasure hides the key's records in all entries before its own. Whatever is appended again later
//! is built after it, and leaves them out. So it is forgotten once the cleaner has passed it.

use imbl::OrdMap;
use raftlog_core::{LogIndex, TopicId};
use ring::digest::{SHA256, digest};

use crate::types::pb::stored;

/// A key may itself be personal, so only this is stored.
pub type KeyHash = [u8; 32];

pub fn hash_key(key: &[u8]) -> KeyHash {
    let digest = digest(&SHA256, key);
    std::array::from_fn(|at| digest.as_ref()[at])
}

/// Each is for all the partitions of a topic, and names the first of them.
#[derive(Clone, Default)]
pub struct Erasures {
    by_topic: OrdMap<TopicId, OfTopic>,
    by_entry: OrdMap<LogIndex, (TopicId, KeyHash)>,
}

#[derive(Clone, Default)]
pub struct OfTopic(OrdMap<KeyHash, LogIndex>);

impl OfTopic {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a record with this key is hidden in that entry.
    pub fn hides(&self, key: &[u8], entry: LogIndex) -> bool {
        !self.is_empty() && self.0.get(&hash_key(key)).is_some_and(|&erased_at| entry < erased_at)
    }
}

impl Erasures {
    pub fn len(&self) -> usize {
        self.by_entry.len()
    }

    pub fn of(&self, whole: TopicId) -> OfTopic {
        self.by_topic.get(&whole).cloned().unwrap_or_default()
    }

    pub(super) fn add(&mut self, entry: LogIndex, whole: TopicId, hash: KeyHash) {
        if let Some(earlier) = self.by_topic.entry(whole).or_default().0.insert(hash, entry) {
            self.by_entry.remove(&earlier);
        }
        self.by_entry.insert(entry, (whole, hash));
    }

    /// Forgets those that hide nothing from `start` on.
    pub(super) fn forget_up_to(&mut self, start: LogIndex) {
        while let Some(&(entry, (whole, hash))) = self.by_entry.get_min().filter(|it| it.0 <= start)
        {
            self.by_entry.remove(&entry);
            let of_topic = self.by_topic.entry(whole).or_default();
            of_topic.0.remove(&hash);
            if of_topic.is_empty() {
                self.by_topic.remove(&whole);
            }
        }
    }

    pub(super) fn to_stored(&self) -> Vec<stored::Erasure> {
        let stored = |(entry, (whole, hash)): (&LogIndex, &(TopicId, KeyHash))| stored::Erasure {
            entry: entry.0,
            topic: whole.0,
            key_sha256: hash.to_vec().into(),
        };
        self.by_entry.iter().map(stored).collect()
    }

    pub(super) fn from_stored(stored: Vec<stored::Erasure>) -> Self {
        let mut erasures = Self::default();
        for stored::Erasure { entry, topic, key_sha256 } in stored {
            let hash = key_sha256[..].try_into().unwrap_or_default();
            erasures.add(LogIndex(entry), TopicId(topic), hash);
        }
        erasures
    }
}
