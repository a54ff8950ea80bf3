//! The delayed batches that are pending.
//!
//! An append with a `deliver_at_ms` gets no offsets. Its records stay in its entry, and the [`Schedule`]
//! points there. The batch then leaves the schedule in one of two ways: the leader *delivers* it when it is
//! due, by appending it again, or a client cancels it. Meanwhile the cleaner may *relocate* the batch to the
//! end of the log, so that a long delay does not keep all later entries on the disk.
//!
//! A leader may send any of these entries twice, and they may race. Each has an effect only if it finds the
//! batch pending, so a batch gets offsets at most once.
//!
//! A *held* batch has no time yet: it is delivered when its producer commits it. Its place in the schedule
//! is after all real times.

mod by_partition;
mod due;
mod schedule;

pub use due::{Due, held_until_asked, is_held};
use raftlog_core::LogIndex;
use raftlog_proto::Failure;
pub use schedule::{EntryRef, Schedule};

use crate::entry::append::AppendCommand;
use crate::entry::batch::Extent;
use crate::outcome::{Applied, Refusal};
use crate::stored::{self, Ending};
use crate::topics::Partition;
use crate::{ShardState, v1};

impl stored::Cancel {
    pub(crate) fn dues(&self) -> impl Iterator<Item = Due> {
        self.deliver_at_ms.iter().zip(&self.ids).map(|(&at_ms, &id)| Due { at_ms, id })
    }
}

impl FromIterator<Due> for stored::Cancel {
    fn from_iter<I: IntoIterator<Item = Due>>(dues: I) -> Self {
        let (deliver_at_ms, ids) = dues.into_iter().map(|due| (due.at_ms, due.id)).unzip();
        Self { deliver_at_ms, ids }
    }
}

impl ShardState {
    /// The partition of a delayed batch, unless it has been deleted since the batch was first stored.
    pub fn partition_of_delayed(&self, name: &str, due: Due) -> Option<&Partition> {
        self.partition(name).filter(|partition| partition.created <= due.first_place().entry)
    }

    pub(crate) fn schedule_batch(&mut self, due: Due, entry: LogIndex, batch: &AppendCommand<'_>) {
        let Some(partition) = self.partition_of_delayed(batch.request.partition, due) else {
            return;
        };
        let partition = v1::notes_partition_of_pending_batch(self.version).then_some(partition.id);
        let extent = Extent { bytes: batch.bytes() as u32, ..Extent::default() };
        let extent = batch.batch.map_or(extent, |view| view.extent);
        self.schedule.insert(due, EntryRef { entry, extent, partition });
    }

    pub(crate) fn deliver(
        &mut self,
        entry: LogIndex,
        batch: &AppendCommand<'_>,
    ) -> Result<Applied, Failure> {
        let due = Due::of_batch_appended_again(batch);
        let Some(pending) = self.schedule.remove(due) else { return Ok(Applied::Done) };
        if self.partition_of_delayed(batch.request.partition, due).is_none() {
            return Ok(Applied::Done);
        }
        if is_held(due.at_ms) {
            self.messages.note_ending(due, pending.partition, Ending::Committed);
        }
        self.retention.add(entry);
        self.count_batch_bytes(entry, &batch.request);
        self.give_offsets(entry, batch)
    }

    pub(crate) fn relocate(&mut self, entry: LogIndex, batch: &AppendCommand<'_>) -> Applied {
        let due = Due::of_batch_appended_again(batch);
        if self.schedule.remove(due).is_some() {
            self.schedule_batch(due, entry, batch);
        }
        Applied::Done
    }

    /// Drops all of the batches, or none if one of them is not pending.
    pub(crate) fn cancel(
        &mut self,
        entry: LogIndex,
        cancel: &stored::Cancel,
        ending: Ending,
    ) -> Result<(), Refusal> {
        if cancel.dues().any(|due| self.schedule.get(due).is_none()) {
            return Err(Refusal::NotPending);
        }
        let batches =
            Vec::from_iter(cancel.dues().map(|due| (due, self.schedule.partition_of(due))));
        for (due, partition) in batches {
            self.schedule.remove(due);
            self.messages.note_ending(due, partition, ending);
        }
        self.note_hidden(entry);
        Ok(())
    }
}
