//! What one partition's retained records take, kept up from one check to the next.
//!
//! The count is kept in *pieces* of consecutive batches. An append adds to the last piece, and a trim
//! drops the first ones, so only a piece that a trim has cut in two is counted again. A file of the
//! archive counts as one batch, and is looked into only when it is cut.

use std::collections::VecDeque;

use raftlog_core::{Offset, Placement};
use raftlog_state::Partition;
use raftlog_state::size::Size;

use crate::expiry::View;
use crate::read::batch::{BatchReader, StoredBatch, bytes_of, counted_bytes_of};
use crate::unreadable::Unreadable;

/// A piece takes at most one part in so many of the limit, unless it is a single batch.
const PIECES: u64 = 64;
/// A piece that a trim has cut is counted again, so it must be short.
const BATCHES_PER_PIECE: Size = Size::new("piece of a tally", 1024, 2);

#[derive(Default)]
pub(super) struct Tally {
    /// Oldest first.
    pieces: VecDeque<Piece>,
    bytes: u64,
    /// The offset up to which the batches have been counted.
    end: Offset,
    /// [`View::last_rewrite_of`] when the count began. A later one may have left some of the records out.
    last_rewrite: u64,
    /// See [`has_own_limit`].
    is_for_own_limit: bool,
    /// The last answer of [`Self::first_keeping`], with the end, the bytes and the room that it was for.
    answer: Option<((Offset, u64, u64), Offset)>,
}

/// Consecutive batches.
struct Piece {
    first: Offset,
    end: Offset,
    batches: usize,
    bytes: u64,
}

/// A partition's own limit counts what Kafka counts. The nodes' limit guards their disks, and counts what is there.
fn has_own_limit(partition: &Partition) -> bool {
    partition.topic.settings.max_bytes.is_some()
}

fn size_of(
    view: &View<'_>,
    partition: &Partition,
    placement: &Placement,
) -> Result<u64, Unreadable> {
    let measure = if has_own_limit(partition) { counted_bytes_of } else { bytes_of };
    measure(view.store, view.log, partition, placement)
}

fn read(
    view: &View<'_>,
    partition: &Partition,
    placement: &Placement,
) -> Result<StoredBatch, Unreadable> {
    BatchReader::default().read(view.store, partition, placement)?.ok_or(Unreadable::NotHere)
}

/// What a batch's records from the partition's first offset on take.
pub(super) fn retained_bytes(
    view: &View<'_>,
    partition: &Partition,
    placement: &Placement,
) -> Result<u64, Unreadable> {
    if placement.batch.first >= partition.first {
        return size_of(view, partition, placement);
    }
    let sizes = record_sizes(view, partition, placement, |_| Ok(true))?;
    Ok(sizes.iter().map(|(_, bytes)| bytes).sum())
}

/// What each of a batch's retained records takes, of those that are wanted.
pub(super) fn record_sizes(
    view: &View<'_>,
    partition: &Partition,
    placement: &Placement,
    mut is_wanted: impl FnMut(&[u8]) -> Result<bool, Unreadable>,
) -> Result<Vec<(Offset, u64)>, Unreadable> {
    let bytes = size_of(view, partition, placement)?;
    let open = read(view, partition, placement)?.open(view.store)?;
    let share_of = open.shares_of(bytes);
    let mut sizes = Vec::new();
    for (offset, record) in open.records() {
        if (partition.first..partition.end).contains(&offset) && is_wanted(record)? {
            sizes.push((offset, share_of(record)));
        }
    }
    Ok(sizes)
}

impl Tally {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// What the batches from an offset on take, or a little more.
    pub fn bytes_from(&self, offset: Offset) -> u64 {
        let later = self.pieces.iter().rev().take_while(|piece| piece.end > offset);
        later.map(|piece| piece.bytes).sum()
    }

    /// Forgets the count if the cleaner may have removed some of the records since.
    pub fn reset_if_outdated(&mut self, view: &View<'_>, partition: &Partition) {
        if partition.has_gaps && self.last_rewrite != view.last_rewrite_of(partition) {
            *self = Self::default();
        }
    }

    /// Takes off what the partition has lost, and adds what it has gained.
    pub fn update(
        &mut self,
        view: &View<'_>,
        partition: &Partition,
        limit: u64,
    ) -> Result<(), Unreadable> {
        if self.is_for_own_limit != has_own_limit(partition) {
            *self = Self { is_for_own_limit: has_own_limit(partition), ..Self::default() };
        }
        while let Some(gone) = self.pieces.pop_front_if(|piece| piece.end <= partition.first) {
            self.bytes -= gone.bytes;
        }
        match self.pieces.front_mut() {
            Some(cut) if cut.first < partition.first => {
                let mut bytes = 0;
                cut.walk(view, partition, |placement| {
                    bytes += retained_bytes(view, partition, placement)?;
                    Ok(true)
                })?;
                self.bytes = self.bytes - cut.bytes + bytes;
                cut.first = partition.first;
                cut.bytes = bytes;
            }
            Some(_) => {}
            None => self.last_rewrite = view.last_rewrite_of(partition),
        }
        self.count_on(view, partition, limit)
    }

    fn count_on(
        &mut self,
        view: &View<'_>,
        partition: &Partition,
        limit: u64,
    ) -> Result<(), Unreadable> {
        self.end = self.end.max(partition.first);
        if self.end >= partition.end {
            return Ok(());
        }
        let counted = view.store.walk_by_files(
            partition.id,
            self.end,
            |_| true,
            |placement| {
                let batch = placement.batch;
                if batch.first >= partition.end {
                    return Ok(false);
                }
                let bytes = retained_bytes(view, partition, placement)?;
                // The view of the log does not hold this batch yet.
                if bytes == 0 && batch.first >= partition.first {
                    return Ok(false);
                }
                let has_room = |last: &&mut Piece| {
                    last.bytes + bytes <= limit / PIECES && last.batches < BATCHES_PER_PIECE.get()
                };
                match self.pieces.back_mut().filter(has_room) {
                    Some(last) => {
                        last.end = batch.end();
                        last.batches += 1;
                        last.bytes += bytes;
                    }
                    None => {
                        let first = batch.first.max(partition.first);
                        self.pieces.push_back(Piece { first, end: batch.end(), batches: 1, bytes });
                    }
                }
                self.end = batch.end();
                self.bytes += bytes;
                Ok(true)
            },
        );
        counted.map(drop)
    }

    /// The last offset from which the records still take at least `room`. As in Kafka, a limit never leaves less.
    pub fn first_keeping(
        &mut self,
        view: &View<'_>,
        partition: &Partition,
        room: u64,
    ) -> Result<Offset, Unreadable> {
        let question = (self.end, self.bytes, room);
        if let Some((_, first)) = self.answer.filter(|(asked, _)| *asked == question) {
            return Ok(first);
        }
        let mut excess = self.bytes.saturating_sub(room);
        let mut first = partition.first;
        for piece in &self.pieces {
            if piece.bytes > excess {
                first = first.max(piece.first_after(view, partition, excess)?);
                break;
            }
            first = piece.end;
            excess -= piece.bytes;
        }
        self.answer = Some((question, first));
        Ok(first)
    }
}

impl Piece {
    /// Visits the batches that still have a retained record, until `visit` returns false.
    fn walk(
        &self,
        view: &View<'_>,
        partition: &Partition,
        mut visit: impl FnMut(&Placement) -> Result<bool, Unreadable>,
    ) -> Result<(), Unreadable> {
        let is_whole =
            view.store.walk(partition.id, self.first.max(partition.first), |placement| {
                Ok(placement.batch.first < self.end && visit(placement)?)
            })?;
        if is_whole { Ok(()) } else { Err(Unreadable::NotHere) }
    }

    /// The offset after the piece's oldest records that take no more than `bytes` together. A batch that is packed
    /// or Kafka's goes only whole, so that it can still be served unopened.
    fn first_after(
        &self,
        view: &View<'_>,
        partition: &Partition,
        mut bytes: u64,
    ) -> Result<Offset, Unreadable> {
        let mut first = self.first;
        self.walk(view, partition, |placement| {
            if let Some(left) = bytes.checked_sub(retained_bytes(view, partition, placement)?) {
                bytes = left;
                first = placement.batch.end();
                return Ok(true);
            }
            if bytes > 0 && read(view, partition, placement)?.bytes_to_open() == 0 {
                for (offset, size) in record_sizes(view, partition, placement, |_| Ok(true))? {
                    let Some(left) = bytes.checked_sub(size) else { break };
                    bytes = left;
                    first = offset.plus(1);
                }
            }
            Ok(false)
        })?;
        Ok(first)
    }
}
