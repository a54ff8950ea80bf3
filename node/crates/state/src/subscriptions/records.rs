//! What a subscription knows of single records: how it names them, and where they stand.

use std::num::NonZeroU64;
use std::sync::Arc;

use raftlog_core::{Offset, PartitionId};

use crate::stored;
use crate::stored::unsettled::Phase;

/// The hash of what orders a record. Keys that collide share their order, which costs only speed.
pub type OrderKey = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordId {
    pub partition: PartitionId,
    pub offset: Offset,
}

impl RecordId {
    pub fn new(partition: u32, offset: u64) -> Self {
        Self { partition: PartitionId(partition), offset: Offset(offset) }
    }

    pub(super) fn of_lease(lease: &stored::Lease) -> Self {
        Self::new(lease.partition, lease.offset)
    }

    pub fn lease(self, subscription: u32, epoch: u64, attempt: u32) -> stored::Lease {
        stored::Lease {
            subscription,
            epoch,
            partition: self.partition.0,
            offset: self.offset.0,
            attempt,
        }
    }
}

impl From<RecordId> for stored::RecordId {
    fn from(RecordId { partition, offset }: RecordId) -> Self {
        Self { partition: partition.0, offset: offset.0 }
    }
}

#[derive(Clone, Debug)]
pub struct Unsettled {
    pub key: Option<OrderKey>,
    /// How often the record has been leased, which is also the number of its latest lease.
    pub leases: u32,
    /// How many of those leases a worker gave back without having begun on the record.
    pub(super) released: u32,
    pub phase: Phase,
    /// The retention clock at which the phase ends.
    pub due_ms: u64,
    /// The last reason that a worker gave.
    pub reason: Option<Arc<str>>,
    /// The request that the record was last leased for. A repeat of that request gets the same leases.
    pub(super) request_id: Option<NonZeroU64>,
    /// The record has been removed from its topic, and stays here only until its worker is done with it.
    pub is_removed: bool,
}

impl Unsettled {
    /// The leases that count toward `max_attempts`.
    pub fn attempts(&self) -> u32 {
        self.leases - self.released
    }

    /// Whether the record's worker has not given it back. The lease may have run out.
    pub fn is_with_worker(&self) -> bool {
        matches!(self.phase, Phase::LeasedAlone | Phase::LeasedInBatch | Phase::Postponed)
    }

    /// Whether the record may have killed its worker, given that it is due.
    pub fn is_suspect(&self) -> bool {
        matches!(self.phase, Phase::LeasedAlone | Phase::LeasedInBatch)
    }

    pub(super) fn reason_bytes(&self) -> usize {
        self.reason.as_deref().map_or(0, str::len)
    }
}

/// The records of one key that wait in one partition.
#[derive(Clone, Copy, Debug)]
pub struct Blocked {
    /// None of the records is below this offset.
    pub from: Offset,
    pub last: Offset,
    pub count: u64,
}

impl Blocked {
    pub fn only(offset: Offset) -> Self {
        Self { from: offset, last: offset, count: 1 }
    }

    pub fn to_stored(self, key: OrderKey, partition: PartitionId) -> stored::BlockedKey {
        let Self { from, last, count } = self;
        stored::BlockedKey { partition: partition.0, key, first: from.0, last: last.0, count }
    }
}

impl From<&stored::BlockedKey> for Blocked {
    fn from(blocked: &stored::BlockedKey) -> Self {
        Self { from: Offset(blocked.first), last: Offset(blocked.last), count: blocked.count }
    }
}
