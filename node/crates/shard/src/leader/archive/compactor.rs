//! Decides when a partition is compacted.
//!
//! - **It pays.** As much has been appended since the last compaction as was left by it. Once the partition is
//!   quiet or a disk is short, an eighth of that is enough.
//! - **The deadline nears.** A partition that has been appended to is compacted after 40% of `--compact-within`. The
//!   log's copies of what that removes are due 20% later, which leaves 40% for the work itself. A minimum lag is
//!   taken off the time that is shared out.
//! - **There is a goal**, from `raftlog clean`.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use raftlog_core::{Offset, PartitionId};
use raftlog_runtime::env::Instant;
use raftlog_state::size::Size;
use raftlog_state::stored::{ArchiveChange, Compacted, Compaction, TopicSettings};
use raftlog_state::version::Version;
use raftlog_state::{Partition, ShardState};
use raftlog_store::archive::SMALL_FILE_BYTES;
use raftlog_store::archive::compaction::{Scan, gain_and_cost};
use raftlog_store::cleaner::SurveyError;
use raftlog_store::unreadable::Unreadable;
use tokio::time::sleep;

use crate::Shard;
use crate::leader::archive::Archiver;
use crate::leader::{LeaderJob, make_way_for_appends, repair};

const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// With very many partitions, the pause between two checks is this many times what one takes.
const PAUSE_FACTOR: u32 = 10;
const QUIET_AFTER: Duration = Duration::from_secs(2);
const QUIET_SHARE: u64 = 8;
/// Partitions are compacted together, with shared entries, until there are so many or their scans have taken so long.
const PARTITIONS_AT_ONCE: Size = Size::new("compactions at once", 256, 2);
const SCAN_TIME: Duration = Duration::from_millis(200);
const SETBACK_PAUSE: Duration = Duration::from_secs(1);
/// After a setback, a partition also waits this many times as long as its scan took.
const SETBACK_FACTOR: u32 = 3;

/// The time within which a record must be gone, once it is superseded and has reached the minimum lag.
pub(in crate::leader) fn compact_within_ms(settings: &TopicSettings, erase_within_ms: u64) -> u64 {
    let within_ms = settings.compact_within_ms.unwrap_or(erase_within_ms);
    within_ms.saturating_sub(settings.min_compaction_lag_ms.unwrap_or(0)).max(within_ms / 10)
}

pub(in crate::leader) struct Compactor {
    archiver: Arc<Archiver>,
    watched: BTreeMap<PartitionId, Watched>,
    /// The goal that is being worked for, and the retention clock when that was first seen.
    goal: (u64, u64),
    /// The retention clock at the last check, or zero.
    checked_ms: u64,
}

/// A partition that may have garbage.
struct Watched {
    /// It had none at this time. A new leader cannot tell, and goes by the last compaction.
    clean_ms: u64,
    /// The partition's end, and since when it has been there.
    end: (Offset, Instant),
    /// The end, and whether it was quiet, when a compaction last did not pay.
    weighed_at: Option<(Offset, bool)>,
    paused_until: Option<Instant>,
}

#[derive(Default)]
struct Due {
    /// With the time at which the log's copies are due, earliest first.
    partitions: VecDeque<(u64, PartitionId)>,
    /// Some partition has yet to be compacted for the goal.
    is_goal_open: bool,
}

impl Compactor {
    pub fn new(archiver: Arc<Archiver>) -> Self {
        Self { archiver, watched: BTreeMap::new(), goal: (0, 0), checked_ms: 0 }
    }

    /// Compacts the first few of the partitions, and takes them off the list.
    async fn compact_some(&mut self, shard: &Arc<Shard>, due: &mut VecDeque<(u64, PartitionId)>) {
        let began = Instant::now();
        let mut tasks = VecDeque::new();
        let mut compacted = Vec::<Compacted>::new();
        let mut failed = Vec::new();
        while compacted.len() < PARTITIONS_AT_ONCE.get()
            && began.elapsed() < SCAN_TIME
            && let Some((due_ms, id)) = due.pop_front()
        {
            match scan(shard, id, due_ms).await {
                Ok(Some(scan)) => {
                    if !scan.tasks.is_empty() {
                        tracing::debug!(partition = id.0, "compacting a partition into files");
                    }
                    tasks.extend(scan.tasks);
                    compacted.push(scan.compacted);
                }
                Ok(None) => {}
                Err(()) => failed.push(id),
            }
        }
        // Time spent on a bucket that fails must not delay the work once the bucket is back.
        let has_bucket_failed = shard.has_bucket() && shard.usable_bucket().is_none();
        let scan_time = if has_bucket_failed { Duration::ZERO } else { began.elapsed() };
        let setbacks =
            self.archiver.finish(shard, tasks, |took| make_way_for_appends(shard, took)).await;
        compacted.retain(|done| !setbacks.contains_key(&PartitionId(done.partition)));
        if !compacted.is_empty() {
            self.archiver
                .note(shard, ArchiveChange { compacted, ..ArchiveChange::default() })
                .await;
        }
        let until = Instant::now() + SETBACK_PAUSE.max(SETBACK_FACTOR * scan_time);
        for id in failed.into_iter().chain(setbacks.into_keys()) {
            self.watched.entry(id).and_modify(|watched| watched.paused_until = Some(until));
        }
    }
}

impl LeaderJob for Compactor {
    async fn step(&mut self, shard: &Arc<Shard>) {
        let began = Instant::now();
        let clock_ms = shard.clock_ms();
        let state = shard.state().clone();
        if state.version() < Version::THIRD || !shard.store.is_complete() {
            return sleep(CHECK_INTERVAL).await;
        }
        let has_goal = state.cleaning.goal > state.archive.progress().cleaned_for;
        if has_goal && self.goal.0 != state.cleaning.goal {
            self.goal = (state.cleaning.goal, shard.clock_ms() + 1);
        }
        let (goal, goal_ms) = self.goal;
        let checked_ms = std::mem::replace(&mut self.checked_ms, clock_ms);
        let mut due = Due::default();
        if state.topics.partitions_with_own_retention().next().is_some() {
            let mut watched = std::mem::take(&mut self.watched);
            let checking = shard.clone();
            let check = move || {
                (
                    find_due(
                        &checking,
                        &state,
                        &mut watched,
                        checked_ms,
                        has_goal.then_some(goal_ms),
                    ),
                    watched,
                )
            };
            let (found, watched) = shard.env().blocking(check).await;
            self.watched = watched;
            match found {
                Ok(found) => due = found,
                Err(unreadable) => {
                    due.is_goal_open = true;
                    self.checked_ms = checked_ms;
                    repair(shard, unreadable).await;
                }
            }
        }
        if !due.is_goal_open {
            self.archiver.compacted_for.store(goal, Ordering::Relaxed);
        }
        let pause = CHECK_INTERVAL.max(PAUSE_FACTOR * began.elapsed());
        // The list is made again every so often, so that a near deadline does not wait behind far ones.
        let next_check = Instant::now() + pause;
        while !due.partitions.is_empty() && Instant::now() < next_check {
            self.compact_some(shard, &mut due.partitions).await;
        }
        tokio::time::sleep_until(next_check).await;
    }
}

/// `None` if the partition is no longer compacted. An error has been dealt with.
async fn scan(shard: &Arc<Shard>, id: PartitionId, due_ms: u64) -> Result<Option<Scan>, ()> {
    let store = shard.store_for_jobs();
    let scan = move || {
        // Read first, so that the scan sees all that was appended by then.
        let clock_ms = store.clock_ms();
        let state = store.state().clone();
        let partition = state.topics.get(id).filter(|partition| partition.topic.is_compacted());
        partition.map(|partition| Scan::of(&store, &state, partition, clock_ms, due_ms)).transpose()
    };
    match shard.env().blocking(scan).await {
        Ok(scan) => return Ok(scan),
        Err(SurveyError::Unreadable(unreadable)) => repair(shard, unreadable).await,
        Err(SurveyError::Sort(error)) if error.is_disk_full() || error.is_damage() => {
            tracing::warn!(%error, "cannot sort the keys of a compacted topic yet");
        }
        Err(SurveyError::Sort(error)) => shard.storage.exit.fail_on_disk_error(&error),
    }
    Err(())
}

/// `goal_ms` is the time from which a compaction counts for the goal, if there is one. Blocks.
fn find_due(
    shard: &Shard,
    state: &ShardState,
    watched: &mut BTreeMap<PartitionId, Watched>,
    checked_ms: u64,
    goal_ms: Option<u64>,
) -> Result<Due, Unreadable> {
    let partitions = state.topics.partitions_with_own_retention();
    let partitions = Vec::from_iter(partitions.filter(|partition| partition.topic.is_compacted()));
    watched.retain(|&id, _| {
        state.topics.get(id).is_some_and(|partition| partition.topic.is_compacted())
    });
    let clock_ms = shard.clock_ms();
    let erase_within_ms = shard.agreed_settings().erase_within_ms;
    let is_short = shard.is_any_disk_short();
    // All partitions together may keep about a segment of garbage that is not worth the work.
    let min_bytes = shard.storage.log.segment_bytes() / partitions.len().max(1) as u64;
    let min_bytes = min_bytes.max(SMALL_FILE_BYTES.get() as u64);
    let mut found = Vec::new();
    let mut is_goal_open = false;
    for partition in partitions {
        let settings = &partition.topic.settings;
        let last = state.archive.partition(partition.id).compaction.unwrap_or_default();
        if !may_have_garbage(partition, &last, clock_ms) {
            watched.remove(&partition.id);
            continue;
        }
        let is_for_goal = goal_ms.is_some_and(|goal_ms| last.clock_ms < goal_ms);
        is_goal_open |= is_for_goal;
        let watched = watched.entry(partition.id).or_insert_with(|| Watched {
            clean_ms: checked_ms,
            end: (partition.end, Instant::now()),
            weighed_at: None,
            paused_until: None,
        });
        if watched.paused_until.is_some_and(|until| Instant::now() < until) {
            continue;
        }
        let fifth_ms = compact_within_ms(settings, erase_within_ms) / 5;
        let clean_ms = last.clock_ms.max(watched.clean_ms);
        let since_ms = clock_ms.saturating_sub(clean_ms);
        let may_pay = since_ms >= settings.min_compaction_lag_ms.unwrap_or(0) / 2;
        if is_for_goal
            || since_ms >= 2 * fifth_ms
            || (may_pay && watched.pays(shard, partition, &last, min_bytes, is_short)?)
        {
            found.push((clean_ms.saturating_add(3 * fifth_ms), partition.id));
        }
    }
    found.sort_unstable();
    Ok(Due { partitions: found.into(), is_goal_open })
}

fn may_have_garbage(partition: &Partition, last: &Compaction, clock_ms: u64) -> bool {
    let times = last.settled_ms.zip(partition.topic.settings.keep_tombstones_ms);
    let has_old_tombstones =
        times.is_some_and(|(settled_ms, keep_ms)| settled_ms.saturating_add(keep_ms) <= clock_ms);
    partition.first < partition.end && (partition.end.0 > last.end_offset || has_old_tombstones)
}

impl Watched {
    fn pays(
        &mut self,
        shard: &Shard,
        partition: &Partition,
        last: &Compaction,
        min_bytes: u64,
        is_short: bool,
    ) -> Result<bool, Unreadable> {
        if self.end.0 != partition.end {
            self.end = (partition.end, Instant::now());
        }
        let is_eager = is_short || self.end.1.elapsed() >= QUIET_AFTER;
        if self.weighed_at == Some((partition.end, is_eager)) {
            return Ok(false);
        }
        let (gain, cost) = match gain_and_cost(&shard.store, partition, Offset(last.end_offset)) {
            Err(unreadable) if unreadable.is_in_the_archive() => return Ok(false),
            weighed => weighed?,
        };
        let pays = gain >= min_bytes.max(if is_eager { cost / QUIET_SHARE } else { cost });
        self.weighed_at = (!pays).then_some((partition.end, is_eager));
        Ok(pays)
    }
}
