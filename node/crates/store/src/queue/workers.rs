//! Shares the chosen records among the workers that wait.
//!
//! Workers are filled one after another, from the first. A *suspect* is a record whose lease ran
//! out, so it may have killed its worker. It goes out alone, so that it cannot take other records
//! with it again. Suspects therefore take their workers from the end, where those are that have
//! nothing yet.

use std::ops::Range;

use raftlog_state::size::Size;
use raftlog_state::subscriptions::RecordId;

use crate::read::page::StoredRecord;

/// What one worker gets at once, unless its one record is larger.
const BYTES_PER_WORKER: Size = Size::new("received bytes", 1 << 20, 300);

/// What one worker asks for.
#[derive(Clone, Copy)]
pub struct LeaseLimits {
    pub max_records: usize,
    /// 0 means the subscription's.
    pub lease_ms: u32,
    /// The worker handles other records beside these, unless it is given a suspect.
    pub is_concurrent: bool,
    /// The id of the worker's request, or 0.
    pub request_id: u64,
}

/// A record that is to go to a worker.
pub struct Assigned {
    /// The worker's place among those that the choice was made for.
    pub worker: usize,
    pub id: RecordId,
    /// The partition's number. For a redriven record, this and the offset are those of the original.
    pub partition: u32,
    pub record: StoredRecord,
    pub is_suspect: bool,
}

/// What one worker has been assigned so far.
#[derive(Clone, Copy, Default)]
struct Assignment {
    records: usize,
    bytes: usize,
}

impl Assignment {
    fn add(&mut self, bytes: usize) {
        self.records += 1;
        self.bytes += bytes;
    }
}

pub(super) struct Workers<'a> {
    limits: &'a [LeaseLimits],
    assignments: Vec<Assignment>,
    /// The workers that can take more.
    open: Range<usize>,
}

impl<'a> Workers<'a> {
    pub fn new(limits: &'a [LeaseLimits]) -> Self {
        let assignments = vec![Assignment::default(); limits.len()];
        Self { limits, assignments, open: 0..limits.len() }
    }

    pub fn have_room(&self) -> bool {
        !self.open.is_empty()
    }

    /// Ask only while the workers [have room](Self::have_room).
    pub fn have_room_for_a_suspect(&self) -> bool {
        self.assignments[self.open.end - 1].records == 0
    }

    /// How many records the workers that can take more have asked for.
    pub fn wanted_records(&self) -> usize {
        self.limits[self.open.clone()].iter().map(|limits| limits.max_records).sum()
    }

    /// The worker that takes a record of this size, if one can. Call it only while they have room.
    pub fn assign(&mut self, bytes: usize) -> Option<usize> {
        let first = self.assignments[self.open.start];
        if first.records > 0 && first.bytes + bytes > BYTES_PER_WORKER.get() {
            self.open.start += 1;
        }
        let worker = self.open.clone().next()?;
        self.assignments[worker].add(bytes);
        if self.assignments[worker].records >= self.limits[worker].max_records {
            self.open.start += 1;
        }
        Some(worker)
    }

    /// The worker that takes a suspect, and nothing else.
    pub fn assign_suspect(&mut self, bytes: usize) -> Option<usize> {
        let worker = self.open.next_back()?;
        self.assignments[worker].add(bytes);
        Some(worker)
    }

    /// Whether the record's worker handles others with it. A lease that runs out then blames none
    /// of them.
    pub fn is_in_batch(&self, assigned: &Assigned) -> bool {
        self.assignments[assigned.worker].records > 1
            || (self.limits[assigned.worker].is_concurrent && !assigned.is_suspect)
    }
}
