//! Shares the input out among a topic's partitions.
//!
//! The same input always goes the same way, so that a named load can be resumed.

use raftlog_client::{Record, partition_for_key};
use tokio::sync::mpsc;

/// Records without a key go to one partition after another, so many at a time.
const KEYLESS_RUN: u64 = 100;

pub struct Splitter {
    partitions: Vec<mpsc::Sender<Vec<Record>>>,
    keyless: u64,
}

impl Splitter {
    pub fn new(partitions: usize) -> (Self, Vec<mpsc::Receiver<Vec<Record>>>) {
        let (partitions, receivers) = (0..partitions).map(|_| mpsc::channel(2)).unzip();
        (Self { partitions, keyless: 0 }, receivers)
    }

    /// Returns false once a loader has ended. Blocks.
    pub fn send(&mut self, chunk: Vec<Record>) -> bool {
        if let [only] = &self.partitions[..] {
            return only.blocking_send(chunk).is_ok();
        }
        let count = self.partitions.len() as u32;
        let mut shares = vec![Vec::new(); count as usize];
        for record in chunk {
            let partition = match &record.key[..] {
                [] => (self.keyless / KEYLESS_RUN % u64::from(count)) as u32,
                key => partition_for_key(key, count),
            };
            self.keyless += u64::from(record.key.is_empty());
            shares[partition as usize].push(record);
        }
        let mut shares = self.partitions.iter().zip(shares).filter(|(_, share)| !share.is_empty());
        shares.all(|(partition, share)| partition.blocking_send(share).is_ok())
    }
}
