//! The batches that were unpacked last.
//!
//! Readers at the end of a topic all want the same batch, and a worker wants a few of its records at a time. With
//! this cache, none of them unpacks it again. Only committed batches are opened, and those never change.

use std::collections::{HashMap, VecDeque};
use std::num::NonZeroU64;

use bytes::Bytes;
use parking_lot::Mutex;
use raftlog_core::LogIndex;

const MAX_BYTES: usize = 16 << 20;
/// What a batch costs here beyond its records, so that tiny ones are bounded too.
const OVERHEAD_BYTES: usize = 256;

/// A batch's entry, its file if it is in one, and its position.
type Key = (LogIndex, Option<NonZeroU64>, u32);

#[derive(Default)]
pub struct OpenedBatches(Mutex<Cache>);

#[derive(Default)]
struct Cache {
    records: HashMap<Key, Bytes>,
    /// Oldest first.
    order: VecDeque<Key>,
    bytes: usize,
}

impl OpenedBatches {
    pub(super) fn get(&self, key: Key) -> Option<Bytes> {
        self.0.lock().records.get(&key).cloned()
    }

    pub(super) fn insert(&self, key: Key, records: Bytes) {
        let mut cache = self.0.lock();
        let bytes = records.len() + OVERHEAD_BYTES;
        if cache.records.insert(key, records).is_none() {
            cache.order.push_back(key);
            cache.bytes += bytes;
        }
        while cache.bytes > MAX_BYTES
            && let Some(oldest) = cache.order.pop_front()
        {
            cache.bytes -=
                cache.records.remove(&oldest).map_or(0, |records| records.len()) + OVERHEAD_BYTES;
        }
    }

    pub fn clear(&self) {
        let _freed_without_the_lock = std::mem::take(&mut *self.0.lock());
    }
}
