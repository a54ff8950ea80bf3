//! The boundaries that the cleaner must reach, whatever that costs.
//!
//! A *boundary* is an entry at which every node begins a new segment. Once the cleaner has reached it, no segment holds
//! anything that was hidden before it. A boundary that must be reached is a *goal*. `raftlog clean` sets one at once.
//!
//! The state notes since when each stretch between two boundaries has held a hidden record. After half of
//! `cleaner.erase_within`, the boundary at its end becomes a goal, which leaves the other half for the work. While
//! anything can expire, there is a boundary every quarter of that time. So with one retention for all topics, a stretch
//! has died whole before it is due.

use std::sync::Arc;

use raftlog_core::LogIndex;
use raftlog_runtime::config::Retention;
use raftlog_state::ShardState;
use raftlog_state::limits::MAX_ERASURES;
use raftlog_state::version::Version;

use crate::Shard;
use crate::leader::cleaner::v2;

pub(super) async fn set_boundary_if_due(shard: &Arc<Shard>) {
    if needs_boundary(shard) {
        let is_goal = false;
        shard.set_boundary(is_goal).await.ok();
    }
}

fn needs_boundary(shard: &Shard) -> bool {
    let state = shard.state().clone();
    if state.version() < Version::THIRD {
        return v2::needs_boundary(&state);
    }
    let settings = shard.agreed_settings();
    let clock_ms = shard.clock_ms();
    let cleaning = state.cleaning;
    let open = state.deadlines.open();
    let can_expire = || {
        let mut own =
            state.topics.partitions_with_own_retention().map(|partition| partition.topic.settings);
        settings.retention() != Retention::default()
            || own.any(|own| own.max_age_ms.or(own.max_bytes).is_some())
    };
    let is_long = clock_ms.saturating_sub(cleaning.last_boundary_clock_ms)
        >= settings.erase_within_ms / 4
        && state.retention.newest() > Some(LogIndex(cleaning.last_boundary));
    let has_new_erasure = cleaning.last_erasure > cleaning.last_boundary;
    open.is_due(clock_ms, settings.erase_within_ms / 2)
        || (is_long && can_expire())
        || (are_erasures_many(&state)
            && has_new_erasure
            && cleaning.start >= cleaning.last_boundary)
}

fn are_erasures_many(state: &ShardState) -> bool {
    2 * state.erasures.len() >= MAX_ERASURES.get()
}

pub(super) fn goal(shard: &Shard) -> Option<LogIndex> {
    let clock_ms = shard.clock_ms();
    let wait_ms = shard.agreed_settings().erase_within_ms / 2;
    let state = shard.state();
    let due = if are_erasures_many(&state) {
        Some(state.cleaning.last_boundary)
    } else if state.version() < Version::THIRD {
        v2::due_boundary(&state, clock_ms, wait_ms)
    } else {
        let due =
            state.deadlines.closed().iter().rfind(|stretch| stretch.is_due(clock_ms, wait_ms));
        due.map(|stretch| stretch.end)
    };
    let goal = LogIndex(state.cleaning.goal.max(due.unwrap_or(0)));
    (goal > state.live_start()).then_some(goal)
}
