//! What is left of one topic's forgotten producers: enough to refuse each of them.
//!
//! A made-up id carries its time of issue, so one *floor* stands for any number of them. Any other id
//! leaves its hash. Hashes are kept in chunks, and a chunk may go once the topic has lost every record
//! that it had when the chunk was filled, because a retry can then duplicate nothing in the topic.

use std::sync::Arc;

use imbl::OrdSet;
use raftlog_core::PartitionId;

use crate::stored::{ForgottenNames, RecordId};
use crate::topics::{TopicId, Topics};

#[derive(Clone, Default)]
pub(super) struct Forgotten {
    /// The latest time of issue of a forgotten id.
    pub(super) floor_ms: Option<i64>,
    /// Oldest first.
    full_chunks: Vec<Arc<ForgottenNames>>,
    open_chunk: OrdSet<u64>,
}

impl Forgotten {
    pub(super) fn hash_count(&self) -> u64 {
        let in_full_chunks: usize = self.full_chunks.iter().map(|chunk| chunk.hashes.len()).sum();
        (in_full_chunks + self.open_chunk.len()) as u64
    }

    pub(super) fn covers_time(&self, issued_ms: i64) -> bool {
        Some(issued_ms) <= self.floor_ms
    }

    pub(super) fn has_hash(&self, hash: u64) -> bool {
        self.open_chunk.contains(&hash)
            || self.full_chunks.iter().any(|chunk| chunk.hashes.binary_search(&hash).is_ok())
    }

    /// Returns whether the hash is new.
    pub(super) fn add_hash(&mut self, hash: u64) -> bool {
        self.open_chunk.insert(hash).is_none()
    }

    pub(super) fn close_chunk_if_full(
        &mut self,
        chunk_hashes: u64,
        topic: TopicId,
        topics: &Topics,
    ) {
        let is_full = self.open_chunk.len() as u64 >= chunk_hashes;
        let Some(topic) = topics.topic(topic).filter(|_| is_full) else { return };
        let partitions = topics.partitions_of(topic);
        let ends = partitions
            .map(|partition| RecordId { partition: partition.id.0, offset: partition.end.0 });
        let hashes = std::mem::take(&mut self.open_chunk).into_iter().collect();
        self.full_chunks.push(Arc::new(ForgottenNames { hashes, ends: ends.collect() }));
    }

    /// Drops the oldest chunk if its producers' records are all gone. Returns how many hashes went.
    pub(super) fn drop_expired_chunk(&mut self, topics: &Topics) -> u64 {
        let is_gone = |end: &RecordId| {
            topics
                .get(PartitionId(end.partition))
                .is_none_or(|partition| partition.first.0 >= end.offset)
        };
        match self.full_chunks.first() {
            Some(oldest) if oldest.ends.iter().all(is_gone) => {
                self.full_chunks.remove(0).hashes.len() as u64
            }
            _ => 0,
        }
    }

    pub(super) fn chunks_to_stored(&self) -> Vec<ForgottenNames> {
        let hashes = Vec::from_iter(self.open_chunk.iter().copied());
        let open = (!hashes.is_empty()).then_some(ForgottenNames { hashes, ends: Vec::new() });
        self.full_chunks.iter().map(|chunk| (**chunk).clone()).chain(open).collect()
    }

    pub(super) fn from_stored(floor_ms: Option<i64>, mut chunks: Vec<ForgottenNames>) -> Self {
        let open = chunks.pop_if(|last| last.ends.is_empty()).unwrap_or_default();
        let full_chunks = chunks.into_iter().map(Arc::new).collect();
        Self { floor_ms, full_chunks, open_chunk: open.hashes.into() }
    }
}
