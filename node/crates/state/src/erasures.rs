//! The keys that have been erased, for as long as the log or the archive may hold their records.
//!
//! An erasure cannot take records out of the middle of the log. It *hides* the key's records in all entries
//! before its own, and every reader asks [`Erased::hides`] about each record. Whatever is appended again
//! later is built after the erasure, and leaves those records out. So the erasure is forgotten once the
//! cleaner has passed it, and the older files of the archive have been cleared of its records.
//!
//! An erasure also has the CRC32C by which the index and the batches' headers know the key. So a batch that
//! lacks the key is never opened for it. An erasure from before cluster version 3 has none, and touches all.
//!
//! A dead-letter topic may be shared by several topics, and the same key may mean something else in each.
//! So dead letters are hidden by a second hash, of the key together with the topic that their header names.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use raftlog_core::{KeyHash, LogIndex, PartitionId};
use raftlog_proto::{Failure, KEY_HEADER, dead_letter};
use ring::digest::{SHA256, digest};

use crate::ShardState;
use crate::entry::request::RecordView;
use crate::limits::MAX_ERASURES;
use crate::outcome::Refusal;
use crate::stored::{self, ErasedBytes};
use crate::topics::{Topic, TopicId};
use crate::version::Version;

/// A key may itself be personal data, so only its hash is stored.
pub type KeyDigest = [u8; 32];

pub fn hash_key(key: &[u8]) -> KeyDigest {
    let digest = digest(&SHA256, key);
    std::array::from_fn(|at| digest.as_ref()[at])
}

fn hash_dead_letter(key: &KeyDigest, source_topic: &[u8]) -> KeyDigest {
    hash_key(&[key, source_topic].concat())
}

#[derive(Clone)]
struct Erasure {
    topic: TopicId,
    hash: KeyDigest,
    dead_letter_hash: Option<KeyDigest>,
    index_hash: Option<KeyHash>,
    /// What the hidden records take in each partition.
    bytes: Arc<[ErasedBytes]>,
}

/// Some erased keys.
#[derive(Clone, Default)]
struct Hashes {
    /// The entry of each key's last erasure.
    by_digest: OrdMap<KeyDigest, LogIndex>,
    /// The same by the index's hash, if the erasure has that.
    by_index_hash: OrdSet<(Option<KeyHash>, LogIndex)>,
    /// No erasure is later.
    latest: Option<LogIndex>,
}

impl Hashes {
    fn insert(&mut self, digest: KeyDigest, index_hash: Option<KeyHash>, entry: LogIndex) {
        self.latest = self.latest.max(Some(entry));
        self.by_digest.insert(digest, entry);
        self.by_index_hash.insert((index_hash, entry));
    }

    fn remove(&mut self, digest: KeyDigest, index_hash: Option<KeyHash>, entry: LogIndex) {
        // A later topic of the same name may have erased the same key from the dead letters.
        if self.by_digest.get(&digest) == Some(&entry) {
            self.by_digest.remove(&digest);
        }
        self.by_index_hash.remove(&(index_hash, entry));
    }

    fn has_after(&self, index_hash: Option<KeyHash>, entry: LogIndex) -> bool {
        let next = self.by_index_hash.get_next(&(index_hash, entry.next()));
        next.is_some_and(|(hash, _)| *hash == index_hash)
    }
}

#[derive(Clone, Default)]
pub struct Erasures {
    by_topic: OrdMap<TopicId, Hashes>,
    of_dead_letters: Hashes,
    by_entry: OrdMap<LogIndex, Erasure>,
}

/// What is hidden in one topic.
#[derive(Clone)]
pub struct Erased {
    keys: Hashes,
    dead_letters: Hashes,
    system_headers_from: LogIndex,
}

impl ShardState {
    pub fn erased_in(&self, topic: &Topic) -> Erased {
        let has_dead_letters = self.subscriptions.dead_letter_topics.contains(&topic.id);
        let dead_letters = has_dead_letters.then(|| self.erasures.of_dead_letters.clone());
        Erased {
            keys: self.erasures.by_topic.get(&topic.id).cloned().unwrap_or_default(),
            dead_letters: dead_letters.unwrap_or_default(),
            system_headers_from: self.system_headers_from(),
        }
    }

    /// What each partition's erased records take until the cleaner has passed them. A figure may be too high.
    pub fn erased_bytes(&self) -> BTreeMap<PartitionId, u64> {
        let mut by_partition = BTreeMap::new();
        for erased in self.erasures.by_entry.values().flat_map(|erasure| &*erasure.bytes) {
            let id = PartitionId(erased.partition);
            if self.topics.get(id).is_some_and(|partition| partition.first.0 < erased.end_offset) {
                *by_partition.entry(id).or_default() += erased.bytes;
            }
        }
        by_partition
    }

    pub(crate) fn erase(
        &mut self,
        entry: LogIndex,
        topic: &Topic,
        hash: &[u8],
        index_hash: Option<KeyHash>,
        bytes: &[ErasedBytes],
    ) -> Result<(), Refusal> {
        if self.erasures.len() >= MAX_ERASURES.get() {
            return Err(Refusal::TooManyErasures);
        }
        let hash = hash.try_into().unwrap_or_default();
        let dead_letter_topics = &self.subscriptions.dead_letter_topics;
        let has_dead_letters = !dead_letter_topics.is_empty();
        let dead_letter_hash =
            has_dead_letters.then(|| hash_dead_letter(&hash, topic.name.as_bytes()));
        let erasure =
            Erasure { topic: topic.id, hash, dead_letter_hash, index_hash, bytes: bytes.into() };
        self.erasures.add(entry, erasure);
        // Dead letters go to partition 0.
        self.topics.note_gaps(dead_letter_topics.iter().map(|id| id.first_partition()));
        self.tell_subscriptions_of_erasure(entry, &topic.name);
        self.cleaning.last_erasure = entry.0;
        if self.version >= Version::THIRD {
            self.archive.note_erasure(self.retention.clock_ms());
        }
        self.topics.note_gaps(topic.partitions.iter().copied());
        Ok(())
    }
}

impl Erased {
    pub fn nothing() -> Self {
        Self {
            keys: Hashes::default(),
            dead_letters: Hashes::default(),
            system_headers_from: LogIndex(0),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.keys.by_digest.is_empty() && self.dead_letters.by_digest.is_empty()
    }

    /// What would be hidden if this key were erased now.
    pub fn with_key(&self, key: &[u8]) -> Self {
        let mut erased = self.clone();
        erased.keys.insert(hash_key(key), Some(KeyHash::of(key)), LogIndex(u64::MAX));
        erased
    }

    /// The index's hashes of the keys that are hidden in `entry`. `None` if one is not known.
    pub fn index_hashes_in(&self, entry: LogIndex) -> Option<BTreeSet<KeyHash>> {
        let erasures = self.keys.by_index_hash.iter().chain(&self.dead_letters.by_index_hash);
        erasures.filter(|(_, erased_at)| entry < *erased_at).map(|(hash, _)| *hash).collect()
    }

    /// Whether any record in `entry` may be hidden.
    pub fn may_hide_in(&self, entry: LogIndex) -> bool {
        !self.is_empty() && self.keys.latest.max(self.dead_letters.latest) > Some(entry)
    }

    /// Whether a record in `entry` may be hidden, if it has a key with one of these hashes.
    pub fn may_hide_any(&self, mut hashes: impl Iterator<Item = KeyHash>, entry: LogIndex) -> bool {
        let is_erased =
            |hash| self.keys.has_after(hash, entry) || self.dead_letters.has_after(hash, entry);
        let unknown_hash = None;
        !self.is_empty() && (is_erased(unknown_hash) || hashes.any(|hash| is_erased(Some(hash))))
    }

    /// Whether an encoded record is hidden in `entry`. The record got its offset in the entry `origin`.
    pub fn hides(&self, record: &[u8], entry: LogIndex, origin: LogIndex) -> Result<bool, Failure> {
        if self.is_empty() {
            return Ok(false);
        }
        let mut further_keys = Vec::new();
        let mut source_topics = Vec::new();
        let view = RecordView::parse(record, |name, value| match name {
            KEY_HEADER if origin >= self.system_headers_from => further_keys.push(value),
            dead_letter::TOPIC => source_topics.push(value),
            _ => {}
        })?;
        let is_erased_in = |hashes: &Hashes, hash: KeyDigest| {
            hashes.by_digest.get(&hash).is_some_and(|&erased_at| entry < erased_at)
        };
        let is_erased = |hash: KeyDigest| {
            let mut as_dead_letter =
                source_topics.iter().map(|topic| hash_dead_letter(&hash, topic));
            is_erased_in(&self.keys, hash)
                || as_dead_letter.any(|hash| is_erased_in(&self.dead_letters, hash))
        };
        let keys = further_keys.into_iter().chain([view.key]).filter(|key| !key.is_empty());
        let may_be_erased = |key: &&[u8]| self.may_hide_any([KeyHash::of(key)].into_iter(), entry);
        Ok(keys.filter(may_be_erased).map(hash_key).any(is_erased))
    }
}

impl Erasures {
    pub fn len(&self) -> usize {
        self.by_entry.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_entry.is_empty()
    }

    /// An erasure replaces an earlier one of the same key, since it hides all that the earlier one did.
    fn add(&mut self, entry: LogIndex, mut erasure: Erasure) {
        let of_topic = self.by_topic.get(&erasure.topic);
        if let Some(&earlier) = of_topic.and_then(|hashes| hashes.by_digest.get(&erasure.hash)) {
            let earlier_bytes = self.by_entry[&earlier].bytes.iter();
            erasure.bytes = earlier_bytes.chain(&*erasure.bytes).copied().collect();
            self.remove(earlier);
        }
        self.by_topic.entry(erasure.topic).or_default().insert(
            erasure.hash,
            erasure.index_hash,
            entry,
        );
        if let Some(hash) = erasure.dead_letter_hash {
            self.of_dead_letters.insert(hash, erasure.index_hash, entry);
        }
        self.by_entry.insert(entry, erasure);
    }

    /// Forgets the erasures that hide nothing from `start` on, and returns the last of them.
    pub(crate) fn forget_up_to(&mut self, start: LogIndex) -> Option<LogIndex> {
        let mut last = None;
        while let Some(&(entry, _)) = self.by_entry.get_min()
            && entry <= start
        {
            self.remove(entry);
            last = Some(entry);
        }
        last
    }

    fn remove(&mut self, entry: LogIndex) {
        let Some(erasure) = self.by_entry.remove(&entry) else { return };
        let of_topic = self.by_topic.entry(erasure.topic).or_default();
        of_topic.remove(erasure.hash, erasure.index_hash, entry);
        if of_topic.by_digest.is_empty() {
            self.by_topic.remove(&erasure.topic);
        }
        if let Some(hash) = erasure.dead_letter_hash {
            self.of_dead_letters.remove(hash, erasure.index_hash, entry);
        }
    }

    pub(crate) fn to_stored(&self) -> Vec<stored::Erasure> {
        let stored = |(entry, erasure): (&LogIndex, &Erasure)| stored::Erasure {
            entry: entry.0,
            topic: erasure.topic.0,
            key_sha256: erasure.hash.to_vec().into(),
            dead_letter_sha256: erasure.dead_letter_hash.map(Vec::from).unwrap_or_default().into(),
            erased: erasure.bytes.to_vec(),
            key_crc32c: erasure.index_hash.map(|hash| hash.0),
        };
        self.by_entry.iter().map(stored).collect()
    }

    pub(crate) fn from_stored(stored: Vec<stored::Erasure>) -> Self {
        let mut erasures = Self::default();
        for stored::Erasure { entry, topic, key_sha256, dead_letter_sha256, erased, key_crc32c } in
            stored
        {
            let erasure = Erasure {
                topic: TopicId(topic),
                hash: key_sha256[..].try_into().unwrap_or_default(),
                dead_letter_hash: dead_letter_sha256[..].try_into().ok(),
                index_hash: key_crc32c.map(KeyHash),
                bytes: erased.into(),
            };
            erasures.add(LogIndex(entry), erasure);
        }
        erasures
    }
}
