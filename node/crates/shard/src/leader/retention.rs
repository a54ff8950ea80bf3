//! The leader's side of retention: it keeps the retention clock, and says in the log what has expired.
//!
//! A *trim* carries each partition's new first offset, so all replicas agree without looking at a
//! clock or a disk. A trim only hides the records. `cleaner/` frees their space.
//!
//! Ages are measured by the *retention clock*, which is part of the state. The leader advances that
//! clock by logging *ticks*, and each tick tells the age of the entries before it. Ticks are entries
//! too, so the leader logs them only as often as some limit needs.

use std::sync::Arc;
use std::time::Duration;

use raftlog_runtime::config::Retention as Limits;
use raftlog_runtime::env::Instant;
use raftlog_state::ShardState;
use raftlog_state::stored::control::Kind;
use raftlog_store::expiry::Expiry;

use crate::Shard;
use crate::leader::archive::compact_within_ms;
use crate::leader::{LeaderJob, repair};
use crate::peer_api::SharedSettings;
use raftlog_state::version::Version;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// With very many topics, the job pauses this many times as long as its search took.
const PAUSE_FACTOR: u32 = 10;
/// A first search, or one that met a stuck disk, says little about the next.
const MAX_COUNTED_SEARCH: Duration = Duration::from_secs(1);
/// The clock ticks at least this often within the shortest age that a limit names.
const TICKS_PER_AGE: u32 = 10;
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
        let limits = agreed.retention();
        let state = shard.state().clone();
        let has_auto_create_changed = state.topics.refuses_auto_create == agreed.auto_create;
        if has_auto_create_changed {
            shard.commit_control(Kind::AutoCreate(agreed.auto_create)).await.ok();
        }
        let interval = tick_interval(&state, &agreed);
        if interval.is_some_and(|interval| shard.store.since_tick() >= interval) {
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
    /// Logs a trim if one is due. Returns how long the search for expired records took.
    async fn trim(&mut self, shard: &Arc<Shard>, limits: Limits) -> Duration {
        let store = shard.store_for_jobs();
        let mut expiry = std::mem::take(&mut self.expiry);
        let began = Instant::now();
        let search = move || (expiry.due_trim(&store, limits), expiry);
        let (due, expiry) = shard.env().blocking(search).await;
        self.expiry = expiry;
        let took = began.elapsed();
        match due {
            Ok(Some(due)) => {
                let limits_now = shard.confirmed_settings().await.retention();
                let state_now = shard.state().clone();
                if let Some(trim) = due.confirm(limits_now, &state_now) {
                    shard.commit_control(Kind::Trim(trim)).await.ok();
                }
            }
            Ok(None) => {}
            Err(unreadable) => repair(shard, unreadable).await,
        }
        took.min(MAX_COUNTED_SEARCH)
    }
}

/// How often the retention clock must tick, or `None` if nothing depends on it.
///
/// The clock runs with no `max_age` too, so that a limit which is set later applies at once.
fn tick_interval(state: &ShardState, settings: &SharedSettings) -> Option<Duration> {
    let clock = &state.retention;
    let with_own_retention = || {
        let partitions = state.topics.partitions_with_own_retention();
        partitions.filter(|partition| partition.first < partition.end)
    };
    let awaits_a_deadline = match state.version() >= Version::THIRD {
        true => state.deadlines.are_pending() || state.archive.progress().erased_since_ms.is_some(),
        false => state.live_start().0 < state.cleaning.last_boundary,
    };
    // A restart of all nodes lengthens a back-off by the time since the last tick.
    let is_busy = clock.has_unmarked(state.version()) || state.subscriptions.has_unsettled();
    let is_needed = clock.holds_anything() || with_own_retention().next().is_some();
    let has_held_batches = state.schedule.held_count() > 0;
    let held_age_ms = has_held_batches.then_some(settings.transaction_max_age_ms);
    let has_positions = !state.positions.is_empty();
    let idle_age_ms = has_positions.then_some(settings.groups_expire_after_ms);
    let longest = if is_busy { BUSY_TICK } else { QUIET_TICK };
    let interval_for = |age_ms| longest.min(Duration::from_millis(age_ms) / TICKS_PER_AGE);
    // A deadline begins at the last tick, so the clock must be fresh while anything can expire.
    let has_limits =
        settings.retention() != Limits::default() || with_own_retention().next().is_some();
    let has_cut_files = state.archive.cut_partitions().next().is_some();
    let has_deadline = (is_needed && has_limits) || has_cut_files || awaits_a_deadline;
    let erase_within_ms = has_deadline.then_some(settings.erase_within_ms);
    if !(is_needed || state.subscriptions.has_unsettled() || has_held_batches) {
        return idle_age_ms.into_iter().chain(erase_within_ms).min().map(interval_for);
    }
    let own_ages_ms = with_own_retention().flat_map(|partition| {
        let own = &partition.topic.settings;
        let last = state.archive.partition(partition.id).compaction.unwrap_or_default();
        let awaits_compaction = partition.topic.is_compacted()
            && (partition.end.0 > last.end_offset || last.settled_ms.is_some());
        let within_ms = awaits_compaction.then(|| compact_within_ms(own, settings.erase_within_ms));
        [own.max_age_ms, own.min_compaction_lag_ms.filter(|&lag_ms| lag_ms > 0), within_ms]
    });
    let ages_ms = own_ages_ms
        .chain([settings.max_age_ms, held_age_ms, idle_age_ms, erase_within_ms])
        .flatten();
    Some(ages_ms.map(interval_for).fold(longest, Duration::min))
}
