//! A running checksum of every applied entry and of what applying it came to.
//!
//! Replicas that have applied the same entries must have the same digest. Followers send theirs
//! with each heartbeat, and the leader looks it up among its own recent ones. So a difference is
//! noticed whether it is in the stored bytes or in the state, however long ago it arose.

use std::collections::VecDeque;

use parking_lot::Mutex;
use raftlog_state::Applied;
use raftlog_state::stored::EntryId;
use twox_hash::XxHash3_64;

/// A follower that is further behind is compared once it has caught up.
const REMEMBERED: usize = 8192;

/// For consecutive entries, oldest first.
#[derive(Default)]
pub struct Digests(Mutex<VecDeque<(EntryId, u64)>>);

impl Digests {
    pub fn reset(&self, last: Option<EntryId>, value: u64) {
        *self.0.lock() = last.map(|last| (last, value)).into_iter().collect();
    }

    pub fn absorb(&self, entry: EntryId, body_crc32c: u32, applied: Option<&Applied>) {
        let outcome = applied.map_or([0; 3], summary);
        let EntryId { term, leader, index } = entry;
        let mut recent = self.0.lock();
        let before = recent.back().map_or(0, |(_, value)| *value);
        let facts =
            [before, term, leader, index, body_crc32c.into(), outcome[0], outcome[1], outcome[2]];
        let value = XxHash3_64::oneshot(facts.map(u64::to_le_bytes).as_flattened());
        if recent.len() == REMEMBERED {
            recent.pop_front();
        }
        recent.push_back((entry, value));
    }

    /// The last entry, and the digest after it.
    pub fn latest(&self) -> Option<(EntryId, u64)> {
        self.0.lock().back().copied()
    }

    /// Whether another node's digest equals this node's. `None` if none is remembered for that entry.
    pub fn compare(&self, entry: EntryId, digest: u64) -> Option<bool> {
        let recent = self.0.lock();
        let slot = entry.index.checked_sub(recent.front()?.0.index)?;
        // Another entry at that index means that the logs have diverged, which the shard checks for
        // itself.
        let (_, value) = recent.get(slot as usize).filter(|(own, _)| *own == entry)?;
        Some(*value == digest)
    }
}

/// Digests are compared between releases, so what this gives for an outcome never changes.
fn summary(applied: &Applied) -> [u64; 3] {
    match applied {
        Applied::Done => [0; 3],
        Applied::New(partition, batch) => {
            [1 + u64::from(partition.0), batch.first.0, batch.timestamp_ms as u64]
        }
        Applied::Duplicate(first) => [0, first.0, 1],
        Applied::Refused(_) | Applied::PartRefused(..) => [0, 0, 2],
        Applied::Delayed { is_duplicate } => [0, (*is_duplicate).into(), 3],
        Applied::Moved => [0, 0, 4],
        Applied::Parts(parts) => [0, hash(parts.iter().flat_map(summary)), 5],
        Applied::Each(parts) => [0, hash(parts.iter().flat_map(summary)), 7],
        Applied::LeaseBatch(outcome) => {
            let settled = outcome.settled.iter().map(|&is_settled| is_settled.into());
            let attempts = outcome.attempts.iter().flatten().map(|&attempt| attempt.into());
            [0, hash(settled.chain(attempts)), 6]
        }
    }
}

fn hash(numbers: impl Iterator<Item = u64>) -> u64 {
    XxHash3_64::oneshot(&Vec::from_iter(numbers.flat_map(u64::to_le_bytes)))
}
