//! How a topic is divided into partitions, and which of them a record belongs to. Nothing here makes a call.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use parking_lot::Mutex;
use raftlog_proto::split_partition_name;
use tokio::time::Instant;

use crate::Record;

/// How long destinations are remembered. That bounds the cache, and also for how long an outdated count of
/// partitions is used with a node of the last release, which does not check the count.
const CACHE_LIFETIME: Duration = Duration::from_secs(5);

/// Which topic has a name, and how it is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopicLayout {
    /// For [`ProducerOptions::topic_id`](crate::ProducerOptions::topic_id). `None` if the topic does
    /// not exist yet.
    pub topic_id: Option<u32>,
    /// As [`Client::partition_count`](crate::Client::partition_count) gives it.
    pub partitions: u32,
}

/// What a name that a caller writes to stands for.
#[derive(Clone)]
pub(crate) struct Destination {
    /// The name as the gRPC calls know it.
    pub(crate) name: String,
    pub(crate) layout: TopicLayout,
    /// Whether the name is that of a topic that exists, and not of one partition.
    pub(crate) is_whole_topic: bool,
}

/// The destinations that a client has looked up lately, by the caller's names for them.
pub(crate) struct Destinations(Mutex<Cache>);

struct Cache {
    since: Instant,
    known: HashMap<String, Destination>,
}

impl Cache {
    fn new() -> Self {
        Self { since: Instant::now(), known: HashMap::new() }
    }
}

impl Default for Destinations {
    fn default() -> Self {
        Self(Mutex::new(Cache::new()))
    }
}

impl Destinations {
    pub(crate) fn get(&self, name: &str) -> Option<Destination> {
        let mut cache = self.0.lock();
        if cache.since.elapsed() > CACHE_LIFETIME {
            *cache = Cache::new();
        }
        cache.known.get(name).cloned()
    }

    pub(crate) fn insert(&self, name: &str, destination: Destination) {
        self.0.lock().known.insert(name.to_owned(), destination);
    }

    pub(crate) fn forget(&self) {
        self.0.lock().known.clear();
    }
}

pub(crate) fn has_keys(records: &[Record]) -> bool {
    records.iter().any(|record| !record.key.is_empty())
}

/// The number in a partition's name, which for partition 0 has none.
pub(crate) fn partition_number(partition: &str) -> u32 {
    split_partition_name(partition).map_or(0, |(_, number)| number)
}

/// Each partition's records, beginning with the partition of the first record. Records with no key
/// stay with the first record that has one.
pub(crate) fn split_by_partition(records: Vec<Record>, partitions: u32) -> Vec<(u32, Vec<Record>)> {
    let partition_of = |record: &Record| {
        (!record.key.is_empty()).then(|| partition_for_key(&record.key, partitions))
    };
    let Some(first) = records.iter().find_map(partition_of).filter(|_| partitions > 1) else {
        return vec![(0, records)];
    };
    let mut parts = BTreeMap::<u32, Vec<Record>>::new();
    for record in records {
        parts.entry(partition_of(&record).unwrap_or(first)).or_default().push(record);
    }
    parts.remove_entry(&first).into_iter().chain(parts).collect()
}

/// The partition that a key belongs to, by the same rule as in Kafka's Java client.
pub fn partition_for_key(key: &[u8], partitions: u32) -> u32 {
    (murmur2(key) & 0x7fff_ffff) % partitions.max(1)
}

/// The 32-bit MurmurHash2, with Kafka's seed.
fn murmur2(bytes: &[u8]) -> u32 {
    const SEED: u32 = 0x9747_b28c;
    let scramble = |word: u32| word.wrapping_mul(0x5bd1_e995);
    let fold = |word: u32, bits: u32| word ^ word >> bits;
    let (words, tail) = bytes.as_chunks();
    let mix = |hash, word: &[u8; 4]| {
        scramble(hash) ^ scramble(fold(scramble(u32::from_le_bytes(*word)), 24))
    };
    let mut hash = words.iter().fold(SEED ^ bytes.len() as u32, mix);
    if !tail.is_empty() {
        let last_word = tail.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
        hash = scramble(hash ^ last_word);
    }
    fold(scramble(fold(hash, 13)), 15)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_hash_as_they_do_in_kafka() {
        // What the `kafka-python` package computes, which follows the Java client.
        for (key, hash) in [
            ("a", 0xa2d0b27c),
            ("bo", 0x8860c8fc),
            ("ann", 0xf8917eb2),
            ("four", 0x11dc003e),
            ("customer-4711", 0xe9d6299c),
            ("éé!", 0xc37df847),
        ] {
            assert_eq!(murmur2(key.as_bytes()), hash, "{key:?}");
        }
    }
}
