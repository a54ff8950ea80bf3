//! The cleaner's goals during an unfinished upgrade from version 2, whose state has a deadline only for erasures.
//!
//! An erasure may come just after a boundary, and gets its own only when that boundary has been reached. So each
//! boundary has half of the time that an erasure may take.

use raftlog_state::ShardState;

pub(super) fn needs_boundary(state: &ShardState) -> bool {
    let cleaning = state.cleaning;
    cleaning.last_erasure > cleaning.last_boundary && cleaning.start >= cleaning.last_boundary
}

pub(super) fn due_boundary(state: &ShardState, clock_ms: u64, wait_ms: u64) -> Option<u64> {
    let waited_ms = clock_ms.saturating_sub(state.cleaning.last_boundary_clock_ms);
    (waited_ms >= wait_ms).then_some(state.cleaning.last_boundary)
}
