//! The leader's side of retention: it keeps the retention clock, and says in the log what has expired.
//!
//! A trim carries each topic's new first offset, so all replicas agree without looking at a clock
//! or a disk. It only hides the records. `cleaner.rs` frees their space.

use std::sync::Arc;
use std::time::Duration;

use raftlog_runtime::config::Retention as Limits;
use raftlog_runtime::env::Instant;
use raftlog_state::ShardState;
use raftlog_state::stored::control::Kind;
use raftlog_store::expiry::Expiry;

use crate::Shard;
use crate::leader::{LeaderJob, repair};
use crate::peer_api::SharedSettings;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// With very many topics, it pauses so many times as long as a look took.
const PAUSE_FACTOR: u32 = 10;
/// The longest time between ticks of the retention clock: after an append, and with none.
const BUSY_TICK: Duration = Duration::from_secs(60);
const QUIET_TICK: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct Retention {
    expiry: Expiry,
}

impl LeaderJob for Retention {
    /// An entry that fails is decided anew in the next step, here or by the next leader.
    async fn step(&mut self, shard: &Arc<Shard>) {
        let mut settings = shard.dynamic.clone();
        settings.mark_unchanged();
        let agreed = shard.confirmed_settings().await;
        let (limits, auto_create) = (agreed.retention(), agreed.auto_create);
        let state = shard.state().clone();
        if state.topics.refuses_auto_create == auto_create {
            shard.commit_control(Kind::AutoCreate(auto_create)).await.ok();
        }
        if tick_interval(&state, &agreed)
            .is_some_and(|interval| shard.store.since_tick() >= interval)
        {
            shard.commit_control(Kind::Tick(shard.store.clock_ms())).await.ok();
        }
        let mut took = Duration::ZERO;
        let has_limits = limits != Limits::default()
            || state.topics.partitions_with_own_retention().next().is_some();
        if has_limits && shard.store.is_complete() {
            took = self.trim(shard, limits).await;
        }
        drop(state);
        tokio::select! {
            biased;
            Ok(()) = settings.changed() => {}
            () = tokio::time::sleep(CHECK_INTERVAL.max(PAUSE_FACTOR * took)) => {}
        }
    }
}

impl Retention {
    /// Returns how long the look took.
    async fn trim(&mut self, shard: &Arc<Shard>, limits: Limits) -> Duration {
        let (store, mut expiry, began) =
            (shard.store.clone(), std::mem::take(&mut self.expiry), Instant::now());
        let due;
        (due, self.expiry) =
            shard.env().blocking(move || (expiry.due_trim(&store, limits), expiry)).await;
        let took = began.elapsed();
        match due {
            Ok(Some(trim)) => _ = shard.commit_control(Kind::Trim(trim)).await,
            Ok(None) => {}
            Err(unreadable) => repair(shard, unreadable).await,
        }
        // A first look, or one that met a stuck disk, says little about the next.
        took.min(Duration::from_secs(1))
    }
}

/// The clock runs with no `max_age` too, so that one which is set later applies at once.
fn tick_interval(state: &ShardState, settings: &SharedSettings) -> Option<Duration> {
    let clock = &state.retention;
    let own = || {
        state
            .topics
            .partitions_with_own_retention()
            .filter(|partition| partition.first < partition.end)
    };
    let awaits_a_deadline = state.live_start().0 < state.cleaning.last_boundary;
    // A restart of all nodes lengthens a back-off by the time since the last tick.
    let is_busy = clock.has_unmarked(state.version()) || state.subscriptions.has_unsettled();
    let is_needed = clock.holds_anything() || own().next().is_some() || awaits_a_deadline;
    let held_for = (state.schedule.held_count() > 0).then_some(settings.transaction_max_age_ms);
    let idle_for = (state.positions.len() > 0).then_some(settings.groups_expire_after_ms);
    let longest = if is_busy { BUSY_TICK } else { QUIET_TICK };
    let interval_for = |age_ms| longest.min(Duration::from_millis(age_ms) / 10);
    if !(is_needed || state.subscriptions.has_unsettled() || held_for.is_some()) {
        return idle_for.map(interval_for);
    }
    let own_ages = own().flat_map(|partition| {
        [
            partition.topic.settings.max_age_ms,
            partition.topic.settings.min_compaction_lag_ms.filter(|&ms| ms > 0),
        ]
    });
    let ages = own_ages.chain([settings.max_age_ms, held_for, idle_for]).flatten();
    Some(ages.map(interval_for).fold(longest, Duration::min))
}
