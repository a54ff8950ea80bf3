//! The leader's side of retention: it decides what has expired, and says so in the log.
//!
//! A trim carries each topic's new first offset, so all replicas agree without looking at a clock
//! or a disk. Each then deletes its own files (`raft/snapshots.rs`).

use std::sync::Arc;
use std::time::Duration;

use raftlog_core::{LogIndex, Result};
use tokio::sync::watch;

use crate::blocking::blocking;
use crate::config::{DynamicConfig, Retention};
use crate::raft::{Leader, Replica};
use crate::store::Store;
use crate::types::pb::stored::Trim;
use crate::types::pb::stored::control::Kind;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// With no limit set, there is only the clock to keep.
const UNSET_INTERVAL: Duration = Duration::from_secs(5);
/// The longest time between ticks of the age clock: after an append, and with none.
const BUSY_TICK: Duration = Duration::from_secs(60);
const QUIET_TICK: Duration = Duration::from_secs(3600);

pub async fn run(replica: Arc<Replica>, mut dynamic: watch::Receiver<DynamicConfig>) {
    let mut view = replica.view();
    while view.wait_for(|view| view.route == Leader::Local).await.is_ok() {
        let (topics, retention) = (replica.topics.clone(), dynamic.borrow_and_update().retention);
        // An entry that fails is decided anew in the next round, here or by the next leader.
        if let Some(clock_ms) = due_tick(&topics, retention) {
            replica.control(Kind::Tick(clock_ms)).await;
        }
        if retention != Retention::default() {
            match blocking(move || due_trim(&topics, retention)).await {
                Ok(Some(trim)) => _ = replica.control(Kind::Trim(trim)).await,
                Ok(None) => {}
                Err(error) => replica.repairer.rebuild_index(replica.topics.clone(), error).await,
            }
        }
        let pause = if retention == Retention::default() { UNSET_INTERVAL } else { CHECK_INTERVAL };
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            Ok(()) = dynamic.changed() => {}
        }
    }
}

fn clock_ms(topics: &Store) -> u64 {
    // In this order, a tick in between can only make it earlier.
    let ticked_ms = topics.state().retention.clock_ms();
    ticked_ms + topics.since_tick().as_millis() as u64
}

/// The clock runs with no `max_age` too, so that one which is set later applies at once.
fn due_tick(topics: &Store, retention: Retention) -> Option<u64> {
    let longest = match &topics.state().retention {
        ages if ages.has_unmarked() => BUSY_TICK,
        ages if ages.holds_anything() => QUIET_TICK,
        _ => return None,
    };
    let interval = retention.max_age.map_or(longest, |age| longest.min(age / 10));
    (topics.since_tick() >= interval).then(|| clock_ms(topics))
}

/// Blocks.
fn due_trim(topics: &Store, Retention { max_age, max_bytes }: Retention) -> Result<Option<Trim>> {
    let (applied, trimmed) = (*topics.applied.borrow(), topics.state().retention.trimmed());
    let horizon_ms = max_age.and_then(|age| clock_ms(topics).checked_sub(age.as_millis() as u64));
    let mut through = horizon_ms.and_then(|at| topics.state().retention.last_entry_at(at));
    let log = topics.log.excerpt();
    if let Some(bytes) = max_bytes
        && log.last_beyond(bytes)? > trimmed
    {
        // A little more than must go, or the trim's own entry would call for the next.
        through = through.max(log.last_beyond(bytes - bytes / 64)?);
    }
    let Some(through) = through.min(applied).filter(|&through| Some(through) > trimmed) else {
        return Ok(None);
    };
    let ends = topics.index.ends(trimmed.map_or(LogIndex(0), LogIndex::next)..=through)?;
    let (topics, first_offsets) = ends.into_iter().map(|(topic, end)| (topic.0, end.0)).unzip();
    Ok(Some(Trim { through: through.0, topics, first_offsets }))
}
