//! Takes records to the bucket once they have reached their local age.
//!
//! An upload is due a few seconds after a partition's oldest local record has reached that age, so that a busy
//! partition fills its files. It takes all records that are nearly as old, so that a slow partition with a long local
//! age needs few uploads. Ages go by the batches' timestamps here: a wrong clock only moves a record, and loses none.
//!
//! On a disk that is short, the oldest local files go whatever their age. The cleaner does the same for the log.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use raftlog_core::PartitionId;
use raftlog_runtime::env::Instant;
use raftlog_state::stored::ArchiveFile;
use raftlog_state::version::Version;
use raftlog_state::{Partition, ShardState};
use raftlog_store::Store;
use raftlog_store::archive::{Task, Work};
use raftlog_store::read::seek::{offset_at, timestamp_near};
use raftlog_store::unreadable::Unreadable;
use tokio::time::sleep;

use crate::Shard;
use crate::leader::archive::Archiver;
use crate::leader::{LeaderJob, repair};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// With very many partitions, the pause between two plans is this many times what one takes.
const PAUSE_FACTOR: u32 = 10;
/// How long after its local age a record's upload is due.
const GATHERING_MS: i64 = 3000;
/// Records go along that are younger than their local age by no more than one part in so many.
const EARLY_SHARE: u64 = 10;
/// How many files are planned at a time, to make room or to take them over from a former cluster.
const FILES_PER_PLAN: usize = 64;
const SETBACK_PAUSE: Duration = Duration::from_secs(2);

/// The partition's batches that were stamped before this time may go to the bucket.
pub(in crate::leader) fn upload_cutoff_ms(shard: &Shard, partition: &Partition) -> i64 {
    let age_ms = local_age_ms(shard.dynamic.borrow().local_age, partition);
    shard.env().unix_ms().saturating_sub_unsigned(age_ms - age_ms / EARLY_SHARE)
}

fn local_age_ms(of_nodes: Duration, partition: &Partition) -> u64 {
    partition.topic.settings.local_age_ms.unwrap_or(of_nodes.as_millis() as u64)
}

pub(in crate::leader) struct Uploader {
    archiver: Arc<Archiver>,
    tasks: VecDeque<Task>,
    planner: Planner,
    next_plan: Instant,
    /// When the partitions whose uploads have failed may be tried again.
    paused: BTreeMap<PartitionId, Instant>,
}

/// Remembers a time before which each partition has no local record, to spare most of them a look-up.
#[derive(Default)]
struct Planner(BTreeMap<PartitionId, i64>);

impl Uploader {
    pub fn new(archiver: Arc<Archiver>) -> Self {
        let next_plan = Instant::now();
        Self {
            archiver,
            tasks: VecDeque::new(),
            planner: Planner::default(),
            next_plan,
            paused: BTreeMap::new(),
        }
    }

    async fn plan(&mut self, shard: &Arc<Shard>) -> Result<(), Unreadable> {
        let began = Instant::now();
        self.paused.retain(|_, until| *until > began);
        let busy = self.tasks.iter().map(|task| task.partition);
        let busy = BTreeSet::from_iter(busy.chain(self.paused.keys().copied()));
        let mut planner = std::mem::take(&mut self.planner);
        let planning = shard.clone();
        let plan = move || (planner.plan(&planning, &busy), planner);
        let (tasks, planner) = shard.env().blocking(plan).await;
        self.planner = planner;
        self.next_plan = Instant::now() + CHECK_INTERVAL.max(PAUSE_FACTOR * began.elapsed());
        // A partition with a backlog must not keep the others waiting.
        self.tasks = tasks?.into_iter().chain(self.tasks.drain(..)).collect();
        Ok(())
    }
}

impl LeaderJob for Uploader {
    async fn step(&mut self, shard: &Arc<Shard>) {
        let has_work = {
            let state = shard.state();
            let has_inherited =
                || state.archive.inherited(shard.peers.cluster_id.as_str()).next().is_some();
            state.version() >= Version::THIRD && (shard.bucket.is_some() || has_inherited())
        };
        if !has_work || shard.bucket.as_ref().is_some_and(|bucket| bucket.is_failing()) {
            return sleep(CHECK_INTERVAL).await;
        }
        if Instant::now() >= self.next_plan
            && let Err(unreadable) = self.plan(shard).await
        {
            repair(shard, unreadable).await;
        }
        if self.tasks.is_empty() {
            return tokio::time::sleep_until(self.next_plan).await;
        }
        let setbacks = self.archiver.run_round(shard, &mut self.tasks).await;
        self.paused.extend(
            setbacks.into_keys().map(|partition| (partition, Instant::now() + SETBACK_PAUSE)),
        );
        // The round has ended within this partition's backlog, so the next begins with another.
        if self.tasks.len() > 1 {
            self.tasks.rotate_left(1);
        }
    }
}

impl Planner {
    /// One task for each partition that is due, and not busy. Blocks.
    fn plan(
        &mut self,
        shard: &Shard,
        busy: &BTreeSet<PartitionId>,
    ) -> Result<Vec<Task>, Unreadable> {
        let state = shard.state().clone();
        self.0.retain(|&id, _| state.topics.get(id).is_some());
        let is_free = |file: &&Arc<ArchiveFile>| !busy.contains(&file.partition());
        let mut tasks = BTreeMap::<PartitionId, Task>::new();
        let inherited = state.archive.inherited(shard.peers.cluster_id.as_str());
        let readable =
            inherited.filter(|file| shard.bucket.is_some() || shard.store.files.has(file.id()));
        let inherited = Vec::from_iter(readable.filter(is_free).take(FILES_PER_PLAN));
        if shard.bucket.is_some() {
            if shard.is_any_disk_short() {
                for file in state.archive.on_disks().values().filter(is_free).take(FILES_PER_PLAN) {
                    let task = Task::below(file.partition(), file.offsets().end, Work::Upload);
                    tasks.insert(file.partition(), task);
                }
            }
            for partition in
                state.topics.partitions().filter(|partition| !busy.contains(&partition.id))
            {
                tasks.extend(
                    self.due_upload(shard, &state, partition)?.map(|task| (partition.id, task)),
                );
            }
        }
        let mut adoptions = Vec::from_iter(inherited.into_iter().map(|file| Task::rewrite(file)));
        adoptions.sort_by_key(|task| (task.partition, task.offsets.start));
        Ok(adoptions.into_iter().chain(tasks.into_values()).collect())
    }

    fn due_upload(
        &mut self,
        shard: &Shard,
        state: &ShardState,
        partition: &Partition,
    ) -> Result<Option<Task>, Unreadable> {
        let age_ms = local_age_ms(shard.dynamic.borrow().local_age, partition);
        let due_before_ms =
            shard.env().unix_ms().saturating_sub_unsigned(age_ms).saturating_sub(GATHERING_MS);
        if self.0.get(&partition.id).is_some_and(|&oldest_ms| oldest_ms > due_before_ms) {
            return Ok(None);
        }
        let store: &Store = &shard.store;
        let files =
            state.archive.files_of(partition.id).rev().take_while(|file| !file.is_in_bucket());
        let files = Vec::from_iter(files);
        let mut in_log = partition.clone();
        in_log.first = partition.first.max(state.archive.end_of(partition.id));
        let oldest_ms = match files.last() {
            Some(oldest) => Some(oldest.first_timestamp_ms),
            None if in_log.first < in_log.end => timestamp_near(store, partition.id, in_log.first)?,
            None => return Ok(None),
        };
        // Offsets with no record are taken too, so that they are not looked at again.
        let oldest_ms = oldest_ms.unwrap_or(i64::MIN);
        self.0.insert(partition.id, oldest_ms);
        if oldest_ms > due_before_ms {
            return Ok(None);
        }
        let cutoff_ms = upload_cutoff_ms(shard, partition);
        let end = match files.first().filter(|newest| newest.last_timestamp_ms >= cutoff_ms) {
            Some(_) => files
                .iter()
                .find(|file| file.first_timestamp_ms < cutoff_ms)
                .map(|file| file.offsets().end),
            None => match offset_at(store, &in_log, cutoff_ms) {
                // They have just been archived, and the next plan will see that.
                Err(unreadable) if unreadable.is_in_the_archive() => None,
                found => Some(found?),
            },
        };
        Ok(end.map(|end| Task::below(partition.id, end, Work::Upload)))
    }
}
