//! Appends, positions and acknowledgements that take effect all or none.

use std::time::SystemTime;

use bytes::Bytes;
use raftlog_proto::v1::{AppendRequest, CommitOffsetRequest, TransactRequest};

use crate::Record;
use crate::millis::epoch_ms;

/// What [`Client::transact`](crate::Client::transact) or
/// [`Verdict::transact`](crate::Verdict::transact) does at once.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Transaction(pub(crate) TransactRequest);

impl Transaction {
    /// A transaction that does nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a batch, whose records go to partitions as in [`Client::append`](crate::Client::append).
    pub fn append(self, topic: &str, records: Vec<Record>) -> Self {
        self.with_batch(topic, AppendRequest { records, ..AppendRequest::default() })
    }

    /// The same with a condition, as in [`Client::append_if`](crate::Client::append_if).
    pub fn append_if(self, topic: &str, expected_offset: u64, records: Vec<Record>) -> Self {
        let expected_offset = Some(expected_offset);
        self.with_batch(
            topic,
            AppendRequest { records, expected_offset, ..AppendRequest::default() },
        )
    }

    /// The same with a time of delivery, as in [`Client::append_at`](crate::Client::append_at).
    pub fn append_at(self, topic: &str, time: SystemTime, records: Vec<Record>) -> Self {
        let deliver_at_ms = Some(epoch_ms(time));
        self.with_batch(topic, AppendRequest { records, deliver_at_ms, ..AppendRequest::default() })
    }

    fn with_batch(mut self, topic: &str, batch: AppendRequest) -> Self {
        self.0.appends.push(AppendRequest { topic: topic.to_owned(), ..batch });
        self
    }

    /// Stores the next offset that a group will read.
    pub fn commit_offset(mut self, group: &str, topic: &str, offset: u64) -> Self {
        self.0.positions.push(CommitOffsetRequest {
            group: group.to_owned(),
            topic: topic.to_owned(),
            offset,
        });
        self
    }

    /// Acknowledges the record of a [`Delivery`](crate::Delivery)'s lease.
    pub fn ack(mut self, lease: Bytes) -> Self {
        self.0.acks.push(lease);
        self
    }
}
