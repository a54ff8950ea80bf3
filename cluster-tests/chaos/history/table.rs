//! What the Kafka clients wrote to a compacted topic with several partitions, and what they fetched.

use std::ops::Range;

use super::Value;

pub(crate) const TOPIC: &str = "table";
pub(crate) const PARTITIONS: usize = 3;

#[derive(Clone, Debug, Default)]
pub struct Table {
    pub rows: Vec<Row>,
    pub pages: Vec<Page>,
    /// The answers to fetches that named only what had changed in their session.
    pub incremental_fetches: usize,
    /// The batches that were fetched in a codec, from any topic.
    pub packed_batches: usize,
}

/// A record that was sent.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub partition: usize,
    pub key: u64,
    pub value: Value,
    /// `None` unless it was acknowledged.
    pub offset: Option<u64>,
}

/// What one fetch returned for one partition.
#[derive(Clone, Debug)]
pub struct Page {
    pub partition: usize,
    /// From the offset that was asked for to the one at which the reader went on.
    pub offsets: Range<u64>,
    pub records: Vec<(u64, Value)>,
}
