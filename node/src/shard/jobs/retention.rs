//! The leader's side of retention: it decides what has expired, and says so in the log.
//!
//! A trim carries each topic's new first offset, so all replicas agree without looking at a clock
//! or a disk. Each then deletes its own files (`raft/purge.rs`).

use std::sync::Arc;
use std::time::Duration;

use raftlog_core::{LogIndex, Result};

use super::LeaderJob;
use crate::config::Retention as Limits;
use crate::repair::rebuild_index;
use crate::shard::Shard;
use crate::store::Store;
use crate::types::pb::stored::Trim;
use crate::types::pb::stored::control::Kind;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// With no limit set, there is only the clock to keep.
const UNSET_INTERVAL: Duration = Duration::from_secs(5);
/// The longest time between ticks of the retention clock: after an append, and with none.
const BUSY_TICK: Duration = Duration::from_secs(60);
const QUIET_TICK: Duration = Duration::from_secs(3600);

pub struct Retention;

impl LeaderJob for Retention {
    /// An entry that fails is decided anew in the next step, here or by the next leader.
    async fn step(&mut self, shard: &Arc<Shard>) {
        let mut settings = shard.dynamic.clone();
        let limits = settings.borrow_and_update().retention;
        if let Some(clock_ms) = due_tick(&shard.store, limits) {
            shard.commit_control(Kind::Tick(clock_ms)).await.ok();
        }
        let has_limit = limits != Limits::default();
        if has_limit {
            let store = shard.store.clone();
            match shard.env().blocking(move || due_trim(&store, limits)).await {
                Ok(Some(trim)) => _ = shard.commit_control(Kind::Trim(trim)).await,
                Ok(None) => {}
                Err(error) => rebuild_index(&shard.store, error).await,
            }
        }
        tokio::select! {
            biased;
            Ok(()) = settings.changed() => {}
            () = tokio::time::sleep(if has_limit { CHECK_INTERVAL } else { UNSET_INTERVAL }) => {}
        }
    }
}

fn clock_ms(store: &Store) -> u64 {
    // In this order, a tick in between can only make it earlier.
    let ticked_ms = store.state().retention.clock_ms();
    ticked_ms + store.since_tick().as_millis() as u64
}

/// The clock runs with no `max_age` too, so that one which is set later applies at once.
fn due_tick(store: &Store, limits: Limits) -> Option<u64> {
    let longest = match &store.state().retention {
        clock if clock.has_unmarked() => BUSY_TICK,
        clock if clock.holds_anything() => QUIET_TICK,
        _ => return None,
    };
    let interval = limits.max_age.map_or(longest, |age| longest.min(age / 10));
    (store.since_tick() >= interval).then(|| clock_ms(store))
}

/// Blocks.
fn due_trim(store: &Store, Limits { max_age, max_bytes }: Limits) -> Result<Option<Trim>> {
    let applied = *store.applied.borrow();
    let trimmed = store.state().retention.trimmed();
    let horizon_ms = max_age.and_then(|age| clock_ms(store).checked_sub(age.as_millis() as u64));
    let mut through = horizon_ms.and_then(|at| store.state().retention.last_entry_at(at));
    let log = store.log().excerpt();
    if let Some(bytes) = max_bytes
        && log.last_beyond(bytes)? > trimmed
    {
        // A little more than must go, or the trim's own entry would call for the next.
        through = through.max(log.last_beyond(bytes - bytes / 64)?);
    }
    let Some(through) = through.min(applied).filter(|&through| Some(through) > trimmed) else {
        return Ok(None);
    };
    let ends = store.index.ends(trimmed.map_or(LogIndex(0), LogIndex::next)..=through)?;
    let (topics, first_offsets) = ends.into_iter().map(|(topic, end)| (topic.0, end.0)).unzip();
    Ok(Some(Trim { through: through.0, topics, first_offsets }))
}
