//! One round of work on the archive: build some files, make them safe, and list them all with one entry.
//!
//! The next file is built while the last ones are being stored. No lock keeps erasures out meanwhile, since the
//! files are filtered like an entry from when the round began. A file that is built and never listed becomes garbage
//! with the round's entry, or with the next leader's first.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use raftlog_core::{LogIndex, PartitionId};
use raftlog_runtime::env::Instant;
use raftlog_state::ShardState;
use raftlog_state::entry::command::control_body;
use raftlog_state::size::Size;
use raftlog_state::stored::control::Kind;
use raftlog_state::stored::{ArchiveChange, FileId, Replacement, TopicSettings};
use raftlog_store::archive::{Built, FileBuilder, Task, Work, max_file_bytes};
use raftlog_store::unreadable::Unreadable;
use tokio::sync::{Mutex, MutexGuard};
use tokio_util::task::AbortOnDropHandle;

use crate::Shard;
use crate::leader::archive::storing::{Unsafe, confirm_bucket, store_in_bucket, store_on_disks};
use crate::leader::repair;
use crate::propose::Class;

/// A round begins no further file once it has so many, or the bytes of so many large ones, or has taken so long.
const FILES_PER_ROUND: Size = Size::new("files of a round", 256, 3);
const LARGE_FILES_PER_ROUND: usize = 4;
const ROUND_TIME: Duration = Duration::from_millis(500);
/// No file is built while so many are being stored, or the bytes of so many large ones.
const FILES_AT_ONCE: usize = 32;
const LARGE_FILES_AT_ONCE: usize = 2;
/// What so many tasks will read is asked of the bucket before their turns.
const TASKS_AHEAD: usize = 12;

/// Why some of a partition's tasks were dropped. Whoever still wants them works them out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::leader) enum Setback {
    NoRoom,
    Other,
}

pub(in crate::leader) type Setbacks = BTreeMap<PartitionId, Setback>;

pub(in crate::leader) struct Archiver {
    term: u64,
    turn: Mutex<Term>,
    /// The bucket may have objects that no state has ever listed.
    pub(super) may_have_orphans: AtomicBool,
    /// The objects that rounds have listed since the sweeper last looked. They may have been dropped again by then.
    pub(super) new_objects: parking_lot::Mutex<Vec<FileId>>,
    /// The goal for which all compacted partitions have been compacted.
    pub(super) compacted_for: AtomicU64,
}

/// What this term's rounds have settled.
#[derive(Default)]
struct Term {
    is_open: bool,
    is_bucket_confirmed: bool,
}

/// A file that is being stored.
struct Storing {
    replacement: Replacement,
    bytes: usize,
    /// See [`Work::stands_alone`].
    stands_alone: bool,
    stored: AbortOnDropHandle<Option<Result<(), Unsafe>>>,
}

#[derive(Default)]
struct Round {
    storing: VecDeque<Storing>,
    safe: Vec<Replacement>,
    setbacks: Setbacks,
    /// The partitions whose later tasks and replacements are dropped.
    stopped: BTreeSet<PartitionId>,
    files: usize,
    bytes: usize,
    has_uploaded: bool,
    /// The settings by which garbage was found.
    compacted: BTreeMap<PartitionId, TopicSettings>,
    unreadable: Vec<Unreadable>,
}

impl Archiver {
    pub fn new(term: u64) -> Arc<Self> {
        Arc::new(Self {
            term,
            turn: Mutex::default(),
            may_have_orphans: AtomicBool::new(true),
            new_objects: parking_lot::Mutex::default(),
            compacted_for: AtomicU64::new(0),
        })
    }

    /// The state between two rounds, with its last entry. Every file that is listed later is built after that.
    pub(super) async fn settled_state(&self, shard: &Arc<Shard>) -> Option<(ShardState, LogIndex)> {
        let _turn = self.take_turn(shard).await?;
        Some(shard.store.state_with_last_entry())
    }

    /// Logs what has been found out about the files. Returns whether that has taken effect.
    pub(super) async fn note(&self, shard: &Arc<Shard>, change: ArchiveChange) -> bool {
        let Some(_turn) = self.take_turn(shard).await else { return false };
        self.commit_now(shard, change).await
    }

    /// Does all the tasks. `between_rounds` is told what each round took.
    pub async fn finish<F: Future<Output = ()>>(
        &self,
        shard: &Arc<Shard>,
        mut tasks: VecDeque<Task>,
        between_rounds: impl Fn(Duration) -> F,
    ) -> Setbacks {
        let mut setbacks = Setbacks::new();
        while !tasks.is_empty() {
            let began = Instant::now();
            setbacks.append(&mut self.run_round(shard, &mut tasks).await);
            between_rounds(began.elapsed()).await;
        }
        setbacks
    }

    /// Does some of the tasks, in order, and leaves the rest.
    pub async fn run_round(&self, shard: &Arc<Shard>, tasks: &mut VecDeque<Task>) -> Setbacks {
        let Some(mut turn) = self.take_turn(shard).await else {
            return tasks.drain(..).map(|task| (task.partition, Setback::Other)).collect();
        };
        let voters = shard.report().voters;
        let builder = FileBuilder::new(shard.store_for_jobs(), shard.bucket.is_some());
        let built_at = builder.built_at().0;
        let mut round = Round::default();
        round.build(shard, builder, tasks, &voters).await;
        while round.await_oldest().await {}

        let upload = round.safe.iter().filter(|safe| safe.is_in_bucket).find_map(|safe| safe.file);
        if let Some(file) = upload.filter(|_| !turn.is_bucket_confirmed) {
            turn.is_bucket_confirmed = confirm_bucket(shard, file, &voters).await.is_ok();
        }
        let is_unconfirmed = upload.is_some() && !turn.is_bucket_confirmed;
        if is_unconfirmed || shard.report().voters != voters {
            round.give_up();
        }
        if round.files > 0 {
            let change = ArchiveChange {
                built_at,
                replacements: round.safe.clone(),
                ..ArchiveChange::default()
            };
            if self.commit(shard, change, &round.compacted).await {
                tracing::debug!(built_at, replacements = round.safe.len(), "changed the archive");
                let files = round.safe.iter().filter_map(|safe| safe.file);
                shard
                    .storage
                    .metrics
                    .counters
                    .copied_bytes
                    .inc_by(files.map(|file| u64::from(file.bytes)).sum());
            } else {
                tracing::debug!(built_at, "a round's files may not have been listed");
                round.give_up();
                turn.is_open = false;
            }
        }
        let uploads = round.safe.iter().filter(|safe| safe.is_in_bucket);
        self.new_objects.lock().extend(uploads.filter_map(|safe| safe.file?.id));
        if round.has_uploaded && !round.setbacks.is_empty() {
            self.may_have_orphans.store(true, Ordering::Relaxed);
        }
        drop(turn);
        for unreadable in round.unreadable {
            repair(shard, unreadable).await;
        }
        tasks.retain(|task| !round.stopped.contains(&task.partition));
        round.setbacks
    }

    /// A term's first change is empty. It makes garbage of what the last leader has left unlisted, and tells any
    /// later leader that there may be files.
    async fn take_turn(&self, shard: &Arc<Shard>) -> Option<MutexGuard<'_, Term>> {
        let mut turn = self.turn.lock().await;
        if !turn.is_open {
            turn.is_open = self.commit_now(shard, ArchiveChange::default()).await;
        }
        turn.is_open.then_some(turn)
    }

    async fn commit_now(&self, shard: &Arc<Shard>, change: ArchiveChange) -> bool {
        let (_, built_at) = shard.store.state_with_last_entry();
        self.commit(shard, ArchiveChange { built_at: built_at.0, ..change }, &BTreeMap::new()).await
    }

    /// An operator who turns compaction off must not lose records to it afterwards.
    async fn commit(
        &self,
        shard: &Arc<Shard>,
        change: ArchiveChange,
        compacted: &BTreeMap<PartitionId, TopicSettings>,
    ) -> bool {
        let Some(guard) = shard.rewrite_guard().await.filter(|guard| guard.term == self.term)
        else {
            return false;
        };
        let topics = shard.state().topics.clone();
        let has_changed =
            |(&id, settings)| topics.get(id).is_some_and(|now| &now.topic.settings != settings);
        if compacted.iter().any(has_changed) {
            return false;
        }
        let cluster_id = shard.peers.cluster_id.to_string();
        let body = control_body(Kind::ChangeArchive(ArchiveChange { cluster_id, ..change }));
        async { guard.propose(shard, Class::Control, body)?.committed().await }.await.is_ok()
    }
}

impl Round {
    async fn build(
        &mut self,
        shard: &Arc<Shard>,
        mut builder: FileBuilder,
        tasks: &mut VecDeque<Task>,
        voters: &BTreeSet<u64>,
    ) {
        let began = Instant::now();
        let large_bytes = max_file_bytes(&shard.store);
        // How many of the next tasks have been prepared for.
        let mut prepared = 0_usize;
        while self.files < FILES_PER_ROUND.get()
            && self.bytes < LARGE_FILES_PER_ROUND * large_bytes
            && (self.files == 0 || began.elapsed() < ROUND_TIME)
        {
            let storing_bytes: usize = self.storing.iter().map(|storing| storing.bytes).sum();
            if self.storing.len() >= FILES_AT_ONCE
                || storing_bytes > (LARGE_FILES_AT_ONCE - 1) * large_bytes
            {
                self.await_oldest().await;
                continue;
            }
            let Some(mut task) = tasks.pop_front() else { break };
            if self.stopped.contains(&task.partition) {
                continue;
            }
            prepared = prepared.saturating_sub(1);
            let upcoming = Vec::from_iter(tasks.iter().take(TASKS_AHEAD).skip(prepared).cloned());
            prepared += upcoming.len();
            let build = move || {
                // A task that cannot be prepared for meets the same trouble in its own turn.
                upcoming.iter().try_for_each(|task| builder.prepare(task)).ok();
                (builder.build(&mut task), builder, task)
            };
            let (built, returned, task) = shard.env().blocking(build).await;
            builder = returned;
            match built {
                Ok(None) => {}
                Ok(Some(built)) => {
                    if let Work::Compact(garbage) = &task.work {
                        self.compacted.insert(task.partition, garbage.settings);
                    }
                    self.store(shard, built, task.work.stands_alone(), voters.clone());
                    if !task.offsets.is_empty() {
                        tasks.push_front(task);
                        prepared += 1;
                    }
                }
                Err(unreadable) => {
                    // The files before this one are good.
                    while self.await_oldest().await {}
                    self.note_setback(task.partition, Setback::Other, task.work.stands_alone());
                    self.unreadable.push(unreadable);
                    break;
                }
            }
        }
    }

    fn store(
        &mut self,
        shard: &Arc<Shard>,
        Built { replacement, content }: Built,
        stands_alone: bool,
        voters: BTreeSet<u64>,
    ) {
        let bytes = content.len();
        self.files += 1;
        self.bytes += bytes;
        self.has_uploaded |= replacement.is_in_bucket;
        let storing_shard = shard.clone();
        let store = async move {
            let Replacement { partition, is_in_bucket, file, .. } = replacement;
            let Some(file) = file else { return Ok(()) };
            let outcome = if is_in_bucket {
                store_in_bucket(&storing_shard, file, content).await
            } else {
                store_on_disks(&storing_shard, file, content, &voters).await
            };
            let offsets = file.first_offset..file.end_offset;
            tracing::debug!(file = %file.id(), partition, ?offsets, is_in_bucket, ?outcome, "storing a new file has ended");
            outcome
        };
        let stored = AbortOnDropHandle::new(shard.env().spawn(store));
        self.storing.push_back(Storing { replacement, bytes, stands_alone, stored });
    }

    /// Returns false if no file is being stored.
    async fn await_oldest(&mut self) -> bool {
        let Some(Storing { replacement, stands_alone, stored, .. }) = self.storing.pop_front()
        else {
            return false;
        };
        let partition = PartitionId(replacement.partition);
        match stored.await.ok().flatten().unwrap_or(Err(Unsafe::Failed)) {
            _ if self.stopped.contains(&partition) => {}
            Ok(()) => self.safe.push(replacement),
            Err(Unsafe::NoRoom) => self.note_setback(partition, Setback::NoRoom, stands_alone),
            Err(Unsafe::Failed) => self.note_setback(partition, Setback::Other, stands_alone),
        }
        true
    }

    fn note_setback(&mut self, partition: PartitionId, setback: Setback, stands_alone: bool) {
        self.setbacks.insert(partition, setback);
        self.stopped.extend((!stands_alone).then_some(partition));
    }

    fn give_up(&mut self) {
        for Replacement { partition, .. } in self.safe.drain(..) {
            self.setbacks.entry(PartitionId(partition)).or_insert(Setback::Other);
            self.stopped.insert(PartitionId(partition));
        }
    }
}
