//! Shares the chosen records among the workers that wait.

use raftlog_state::size::Size;
use raftlog_state::subscriptions::RecordId;

use crate::read::page::StoredRecord;

/// What one worker gets at once, unless its one record is larger.
pub(super) const BYTES_PER_WORKER: Size = Size::new("received bytes", 1 << 20, 300);

/// What one worker asks for.
#[derive(Clone, Copy)]
pub struct LeaseLimits {
    pub max_records: usize,
    /// 0 means the subscription's.
    pub lease_ms: u32,
    /// The worker handles other records beside these, unless it is a suspect.
    pub is_concurrent: bool,
    /// The demand's id, or 0.
    pub request_id: u64,
}

/// A record that is to go to a worker.
pub struct Assigned {
    /// The worker's place among the wishes.
    pub worker: usize,
    pub id: RecordId,
    /// This and the record's offset are those of its origin, if it has been redriven.
    pub partition: u32,
    pub record: StoredRecord,
    pub is_suspect: bool,
}

/// What one worker has been dealt so far.
#[derive(Clone, Copy, Default)]
pub(super) struct Assignment {
    pub records: usize,
    pub bytes: usize,
}
