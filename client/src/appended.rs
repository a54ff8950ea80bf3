//! What every kind of write returns.

use raftlog_proto::v1::{AppendResponse, Timings};

/// The cluster's acknowledgement of a record.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Appended {
    /// The partition that the record has gone to.
    pub partition: u32,
    /// The record's offset. The record has none yet with [`Ack::PageCache`](crate::Ack::PageCache), or with
    /// a delay.
    pub offset: Option<u64>,
    /// Where the record's batch spent its time on the leader.
    pub timings: Timings,
    /// Whether the answer waited for the leader and a majority to flush.
    pub flushed: bool,
}

impl Appended {
    pub(crate) fn new(answer: &AppendResponse, partition: u32) -> Self {
        Self {
            partition,
            offset: answer.first_offset,
            timings: answer.timings.unwrap_or_default(),
            flushed: answer.flushed,
        }
    }
}
