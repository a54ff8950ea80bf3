//! Shares the input out among a topic's partitions.
//!
//! The same input always goes the same way, so that a named load can be resumed.

use raftlog_client::{Record, partition_for_key};

/// Records without a key go to one partition after another, so many at a time.
const KEYLESS_RUN: u64 = 100;

pub struct Splitter {
    partitions: u32,
    /// How many records without a key there have been.
    keyless: u64,
}

impl Splitter {
    pub fn new(partitions: usize) -> Self {
        Self { partitions: partitions as u32, keyless: 0 }
    }

    /// Returns each partition's share of the chunk.
    pub fn split(&mut self, chunk: Vec<Record>) -> Vec<Vec<Record>> {
        if self.partitions == 1 {
            return vec![chunk];
        }
        let mut shares = vec![Vec::new(); self.partitions as usize];
        for record in chunk {
            let partition = match &record.key[..] {
                [] => (self.keyless / KEYLESS_RUN % u64::from(self.partitions)) as u32,
                key => partition_for_key(key, self.partitions),
            };
            self.keyless += u64::from(record.key.is_empty());
            shares[partition as usize].push(record);
        }
        shares
    }
}
