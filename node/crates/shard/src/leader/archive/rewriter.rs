//! Takes erased and expired records out of the files that hold them.
//!
//! Retention drops whole files, and often reaches the end of a file that it has cut before the deadline does. An
//! erasure is often followed by others in the same files. So both wait for half of `cleaner.erase_within`, unless
//! there is a goal. A local file is also written again as soon as its expired part is large for its partition.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use raftlog_runtime::env::Instant;
use raftlog_state::limits::MAX_ERASURES;
use raftlog_state::stored::{ArchiveChange, ArchiveFile, Cleared};
use raftlog_state::version::Version;
use raftlog_state::{Partition, ShardState};
use raftlog_store::archive::{SMALL_FILE_BYTES, Task, erasure};
use tokio::time::sleep;

use crate::Shard;
use crate::leader::archive::Archiver;
use crate::leader::{LeaderJob, make_way_for_appends, repair};

const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// With very many partitions, the pause between two checks is this many times what one takes.
const PAUSE_FACTOR: u32 = 10;
const SETBACK_PAUSE: Duration = Duration::from_secs(1);
/// Expired records may take this share of a partition's local files.
const EXPIRED_SHARE: u64 = 8;

pub(in crate::leader) struct Rewriter {
    archiver: Arc<Archiver>,
    /// The goal that this job has done its own part of.
    done_for: u64,
}

impl Rewriter {
    pub fn new(archiver: Arc<Archiver>) -> Self {
        Self { archiver, done_for: 0 }
    }

    /// Returns whether all the tasks were done.
    async fn finish(&self, shard: &Arc<Shard>, tasks: VecDeque<Task>) -> bool {
        self.archiver
            .finish(shard, tasks, |took| make_way_for_appends(shard, took))
            .await
            .is_empty()
    }

    /// Clears the files of all erasures so far. A partition that cannot be cleared holds up no other, but then
    /// no erasure is forgotten. Returns whether all were cleared.
    async fn clear_erasures(&self, shard: &Arc<Shard>) -> bool {
        let clock_ms = shard.clock_ms();
        let Some((state, last_entry)) = self.archiver.settled_state(shard).await else {
            return false;
        };
        let store = shard.store_for_jobs();
        let search = move || {
            let archived = state
                .topics
                .partitions()
                .filter(|partition| state.archive.end_of(partition.id).0 > 0);
            let mut tasks = VecDeque::new();
            let add = |partition| erasure::add_tasks(&store, &state, partition, &mut tasks).err();
            (Vec::from_iter(archived.filter_map(add)), tasks)
        };
        let (troubles, tasks) = shard.env().blocking(search).await;
        // Only a pending erasure tells which unsettled records are gone.
        let is_complete = troubles.is_empty() && shard.drop_removed_records().await == Ok(true);
        for unreadable in troubles {
            repair(shard, unreadable).await;
        }
        if !tasks.is_empty() {
            tracing::debug!(files = tasks.len(), "taking erased records out of files");
        }
        let cleared = Some(Cleared { through: last_entry.0, clock_ms });
        self.finish(shard, tasks).await
            && is_complete
            && self
                .archiver
                .note(shard, ArchiveChange { cleared, ..ArchiveChange::default() })
                .await
    }
}

impl LeaderJob for Rewriter {
    async fn step(&mut self, shard: &Arc<Shard>) {
        let state = shard.state().clone();
        let progress = state.archive.progress();
        let goal = state.cleaning.goal;
        let has_goal = goal > progress.cleaned_for;
        if state.version() < Version::THIRD || !(has_goal || state.archive.has_been_opened()) {
            return sleep(CHECK_INTERVAL).await;
        }
        // Even with nothing to do, a new leader must make garbage of what the last one has left unlisted.
        let Some((state, _)) = self.archiver.settled_state(shard).await else {
            return sleep(SETBACK_PAUSE).await;
        };
        let began = Instant::now();
        let is_for_goal = has_goal && self.done_for < goal;
        let overdue_ms = shard.clock_ms().checked_sub(shard.agreed_settings().erase_within_ms / 2);
        let is_due = move |since_ms: Option<u64>| {
            since_ms.is_some() && (is_for_goal || since_ms <= overdue_ms)
        };
        let is_table_filling = 2 * state.erasures.len() >= MAX_ERASURES.get();
        let erased_since_ms = state.archive.progress().erased_since_ms;
        let are_erasures_due =
            is_due(erased_since_ms) || (erased_since_ms.is_some() && is_table_filling);
        let mut cut = VecDeque::new();
        if state.archive.cut_partitions().next().is_some() {
            cut = shard.env().blocking(move || cut_files(&state, is_due)).await;
        }
        let pause = CHECK_INTERVAL.max(PAUSE_FACTOR * began.elapsed());

        if !cut.is_empty() {
            tracing::debug!(files = cut.len(), "taking expired records out of files");
        }
        let mut is_done = self.finish(shard, cut).await;
        if are_erasures_due {
            is_done &= self.clear_erasures(shard).await;
        }
        if is_done && is_for_goal {
            self.done_for = goal;
        }
        if has_goal
            && self.done_for.min(self.archiver.compacted_for.load(Ordering::Relaxed)) >= goal
        {
            self.archiver
                .note(shard, ArchiveChange { cleaned_for: goal, ..ArchiveChange::default() })
                .await;
        }
        sleep(if is_done { pause } else { SETBACK_PAUSE.max(began.elapsed()) }).await;
    }
}

/// The tasks for the files that begin below their partitions, and are due or wasteful.
fn cut_files(state: &ShardState, is_due: impl Fn(Option<u64>) -> bool) -> VecDeque<Task> {
    let task = |id| {
        let file = state.archive.files_of(id).next()?;
        let is_wanted = is_due(state.archive.partition(id).cut_since_ms)
            || is_wasteful(state, state.topics.get(id)?, file);
        is_wanted.then(|| Task::rewrite(file))
    };
    state.archive.cut_partitions().filter_map(task).collect()
}

fn is_wasteful(state: &ShardState, partition: &Partition, file: &ArchiveFile) -> bool {
    let expired_offsets = partition.first.0 - file.first_offset;
    let expired_bytes =
        u64::from(file.bytes) * expired_offsets / (file.end_offset - file.first_offset);
    let allowed_bytes = state.archive.sizes_of(partition.id).local_bytes / EXPIRED_SHARE;
    !file.is_in_bucket() && expired_bytes > allowed_bytes.max(SMALL_FILE_BYTES.get() as u64)
}
