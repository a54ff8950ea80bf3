//! Copies ranges of partitions into new files, without what is hidden.
//!
//! A new file replaces whole files only, so it ends where an old one did, or in the log. A [`Task`] says what is
//! wanted, and is fitted to the files as they are when its turn comes. So a task is never outdated.
//!
//! A slow partition would get a tiny file each time that the cleaner passes. So its last files are *absorbed* into
//! the new one, if they are tiny, or if several have gathered of which none is larger than those after it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use raftlog_core::{LogIndex, Offset, PartitionId, Placement};
use raftlog_state::erasures::Erased;
use raftlog_state::size::Size;
use raftlog_state::stored::{ArchiveFile, FileId, Replacement};
use raftlog_state::{Partition, ShardState};

use crate::Store;
use crate::archive::garbage::Garbage;
use crate::archive::task::{Task, Work};
use crate::files::format::FileWriter;
use crate::read::batch::{StoredBatch, bytes_of};
use crate::read::keyed::Keyed;
use crate::read::locate::is_erased;
use crate::unreadable::Unreadable;

const FILE_BYTES: Size = Size::new("archive file", 32 << 20, 1500);
/// Writing a file costs about as much as writing so many bytes.
pub const SMALL_FILE_BYTES: Size = Size::new("small file", 64 << 10, 300);
const FILES_TO_ABSORB: Size = Size::new("files to absorb", 7, 2);

/// Only a file of one batch is much larger.
pub fn max_file_bytes(store: &Store) -> usize {
    FILE_BYTES.get().min(store.log().segment_bytes() as usize / 2)
}

pub struct Built {
    pub replacement: Replacement,
    /// Empty if the replacement has no file.
    pub content: Bytes,
}

/// Builds the files of one change to the archive. No other change may be made meanwhile.
pub struct FileBuilder {
    store: Arc<Store>,
    state: ShardState,
    built_at: LogIndex,
    clock_ms: u64,
    has_bucket: bool,
    /// Where each partition's last replacement ends.
    reached: BTreeMap<PartitionId, Offset>,
}

/// One file that is being built.
struct Copy<'a> {
    builder: &'a FileBuilder,
    partition: &'a Partition,
    erased: Erased,
    garbage: Option<&'a Garbage>,
    writer: FileWriter,
    superseded_through: Option<LogIndex>,
}

impl FileBuilder {
    pub fn new(store: Arc<Store>, has_bucket: bool) -> Self {
        let (state, built_at) = store.state_with_last_entry();
        let clock_ms = store.clock_ms();
        Self { store, state, built_at, clock_ms, has_bucket, reached: BTreeMap::new() }
    }

    pub fn built_at(&self) -> LogIndex {
        self.built_at
    }

    /// Asks the bucket for the start of what a task will read, so that many small tasks do not each wait for it.
    /// Blocks.
    pub fn prepare(&self, task: &Task) -> Result<(), Unreadable> {
        let Some(partition) = self.state.topics.get(task.partition) else { return Ok(()) };
        if self.state.archive.sizes_of(partition.id).bucket_bytes > 0
            && let Some(start) = self.start_of(partition, task)?
        {
            let files = self.state.archive.files_from(partition.id, start);
            let files = files.take_while(|file| file.offsets().start < task.offsets.end);
            self.store.ask_for_starts_of(files.take(FILES_TO_ABSORB.get()));
        }
        Ok(())
    }

    /// Builds the task's next file, and leaves the rest in the task. `None` if nothing is left to do. Blocks.
    pub fn build(&mut self, task: &mut Task) -> Result<Option<Built>, Unreadable> {
        let Some(partition) = self.state.topics.get(task.partition) else { return Ok(None) };
        let Some(start) = self.start_of(partition, task)? else { return Ok(None) };
        let archive = &self.state.archive;
        let files = archive.files_from(partition.id, start);
        let mut files = files.take_while(|file| file.offsets().start < task.offsets.end).peekable();
        let stays_in_bucket = |file: &ArchiveFile| file.is_in_bucket() && self.has_bucket;
        let is_in_bucket = match task.work {
            Work::Archive => false,
            Work::Upload => true,
            Work::Rewrite | Work::Compact(_) => {
                files.peek().is_some_and(|file| stays_in_bucket(file))
            }
        };
        let may_go_there =
            |is_there: bool| is_there == is_in_bucket || matches!(task.work, Work::Upload);

        let mut copy = self.begin_copy(partition, &task.work);
        let mut end = start;
        while let Some(file) = files.next_if(|file| {
            may_go_there(stays_in_bucket(file))
                && copy.writer.has_room_for(file.bytes, file.offsets().end)
        }) {
            end = file.offsets().end;
            self.store.read_each(partition, file.offsets(), |placement, stored| {
                copy.add(placement, &stored).map(|()| true)
            })?;
        }
        if files.peek().is_none() {
            end = end.max(archive.end_of(partition.id).min(task.offsets.end));
            if may_go_there(false) && end < task.offsets.end {
                end = copy.add_from_log(end..task.offsets.end)?;
            }
        }

        let Copy { writer, superseded_through, garbage, .. } = copy;
        let (file, content) = writer.finish().unzip();
        let replacement = Replacement {
            partition: partition.id.0,
            start_offset: start.0,
            end_offset: end.0,
            file,
            is_in_bucket,
            superseded_through: superseded_through.map(|origin| origin.0),
            due_ms: garbage.map_or(0, |garbage| garbage.due_ms),
        };
        task.offsets.start = end;
        self.reached.insert(task.partition, end);
        Ok(Some(Built { replacement, content: content.unwrap_or_default() }))
    }

    /// Where the task's next file begins. `None` if the task has been done.
    fn start_of(&self, partition: &Partition, task: &Task) -> Result<Option<Offset>, Unreadable> {
        let archive = &self.state.archive;
        let archived_end = archive.end_of(partition.id);
        let reached = self.reached.get(&partition.id).copied();
        let start = match task.work {
            Work::Archive => archived_end,
            Work::Upload => {
                let on_disks =
                    archive.files_of(partition.id).rev().take_while(|file| !file.is_in_bucket());
                on_disks.last().map_or(archived_end, |first| first.offsets().start)
            }
            Work::Rewrite | Work::Compact(_) => {
                let next = archive.files_from(partition.id, task.offsets.start).next();
                next.map_or(archived_end, |file| file.offsets().start)
            }
        };
        let start = start.max(reached.unwrap_or_default());
        if start.max(partition.first) >= task.offsets.end {
            return Ok(None);
        }
        let may_absorb = reached.is_none() && matches!(task.work, Work::Archive | Work::Upload);
        if !may_absorb {
            return Ok(Some(start));
        }
        let is_upload = matches!(task.work, Work::Upload);
        self.absorbing_start(partition, start..task.offsets.end, is_upload).map(Some)
    }

    /// The start of the first file that is to be absorbed into the file for `offsets`, or else theirs.
    fn absorbing_start(
        &self,
        partition: &Partition,
        offsets: Range<Offset>,
        is_in_bucket: bool,
    ) -> Result<Offset, Unreadable> {
        let max_bytes = max_file_bytes(&self.store) as u64;
        let small_bytes = SMALL_FILE_BYTES.get() as u64;
        let log = self.store.log().view();
        let mut new_bytes = 0;
        let from = offsets.start.max(partition.first);
        self.store.walk_by_files(
            partition.id,
            from,
            |_| true,
            |placement| {
                let is_wanted = placement.batch.first < offsets.end;
                new_bytes +=
                    if is_wanted { bytes_of(&self.store, &log, partition, placement)? } else { 0 };
                Ok(is_wanted && new_bytes < max_bytes)
            },
        )?;

        let files = self.state.archive.files_of(partition.id).rev();
        let earlier = files.skip_while(|file| file.offsets().end > offsets.start);
        let mut start = offsets.start;
        let mut bytes = new_bytes;
        for (count, file) in (1..).zip(earlier) {
            let file_bytes = u64::from(file.bytes);
            let fits = file_bytes <= bytes.max(small_bytes) && bytes + file_bytes <= max_bytes;
            if !fits || file.is_in_bucket() != is_in_bucket || !self.store.seems_readable(file) {
                break;
            }
            bytes += file_bytes;
            if count >= FILES_TO_ABSORB.get() || bytes - new_bytes <= small_bytes {
                start = file.offsets().start;
            }
        }
        Ok(start)
    }

    fn begin_copy<'a>(&'a self, partition: &'a Partition, work: &'a Work) -> Copy<'a> {
        let id =
            FileId { built_at: self.built_at.0, random: self.store.storage.env.random().max(1) };
        Copy {
            builder: self,
            partition,
            erased: self.state.erased_in(&partition.topic),
            garbage: if let Work::Compact(garbage) = work { Some(garbage) } else { None },
            writer: FileWriter::new(id, partition.id, max_file_bytes(&self.store)),
            superseded_through: None,
        }
    }
}

impl Copy<'_> {
    /// Adds batches for as long as there is room, and returns how far it got. A batch is taken whole.
    fn add_from_log(&mut self, offsets: Range<Offset>) -> Result<Offset, Unreadable> {
        let Self { builder, partition, .. } = *self;
        let mut end = offsets.end;
        builder.store.read_each(partition, offsets, |placement, stored| {
            let batch = placement.batch;
            if !self.writer.has_room_for(stored.payload.len() as u32, batch.end()) {
                end = batch.first;
                return Ok(false);
            }
            end = end.max(batch.end());
            self.add(placement, &stored).map(|()| true)
        })?;
        Ok(end)
    }

    /// Adds what lives of a batch. One that loses no record is copied as it is packed.
    fn add(&mut self, placement: &Placement, stored: &StoredBatch) -> Result<(), Unreadable> {
        let FileBuilder { store, state, clock_ms, .. } = self.builder;
        let first = self.partition.first;
        let garbage = self.garbage.filter(|garbage| garbage.touches(&placement.batch));
        let may_change = garbage.is_some()
            || placement.batch.first < first
            || stored.may_have_erased(&self.erased);
        if !may_change && let Some(payload) = stored.to_payload() {
            self.writer.add(placement, first, stored.settled_ms, payload);
            return Ok(());
        }
        let open = stored.open(store)?;
        let mut kept = Vec::new();
        let mut settled_ms = stored.settled_ms;
        for (offset, record) in open.records().filter(|(offset, _)| *offset >= first) {
            if garbage.is_some_and(|garbage| garbage.contains(offset)) {
                self.superseded_through = Some(placement.origin);
            } else if !is_erased(&self.erased, placement, record)? {
                // Compaction goes in the order of the offsets, so all that this tombstone deletes is gone.
                if garbage.is_some() && Keyed::of(state, placement, record)?.is_tombstone {
                    settled_ms.get_or_insert(*clock_ms);
                }
                kept.push((offset, record));
            }
        }
        if !kept.is_empty() {
            self.writer.add(
                placement,
                first,
                settled_ms,
                stored.retaining(state, placement, &kept)?,
            );
        }
        Ok(())
    }
}
