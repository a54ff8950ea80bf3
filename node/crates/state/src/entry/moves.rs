//! The body of a *move*: the entry in which the cleaner appends what still lives in older entries.
//!
//! ```text
//! kind (1) | start (8) | end (8) | is_loss (1) | batches
//! ```
//!
//! A batch keeps its offsets and its time, and its *origin* is the entry that gave it those offsets. Its header
//! says all that. In the older kind of move, batches have no headers:
//!
//! ```text
//! partition (4) | offsets (4) | first offset (8) | time (8) | origin (8) | length (4) | fields
//! ```
//!
//! The fields are those that [`Records`] reads, after the time at which the batch's tombstones were settled.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use raftlog_core::{Batch, LogIndex, Offset, PartitionId, Placement};

use crate::entry::batch::{BatchView, Payload, put_batch};
use crate::entry::batches::parse_from;
use crate::entry::kind::{MOVE, MOVED_BATCHES};
use crate::entry::record_writer::put_number;
use crate::entry::records::{Records, RecordsWriter};
use crate::entry::request::{Fields, Value};
use crate::stored::{BatchHeader, BatchOrigin};

const PREFIX_BYTES: usize = 18;
const BATCH_HEADER_BYTES: usize = 36;
const SETTLED: u64 = 3;

pub struct Move<'a> {
    /// Once the move is applied, these entries hold nothing that lives.
    pub entries: Range<LogIndex>,
    /// No member has those entries any more, so what lived in them is lost.
    pub is_loss: bool,
    /// Each has an origin. A move has either these batches, or [`Self::bare_batches`].
    pub batches: Vec<BatchView<'a>>,
    bare_body: &'a [u8],
}

impl<'a> Move<'a> {
    pub fn parse(body: &'a [u8]) -> Option<Self> {
        let mut prefix = body.get(1..PREFIX_BYTES)?;
        let entries = LogIndex(prefix.get_u64_le())..LogIndex(prefix.get_u64_le());
        let is_loss = prefix.get_u8() != 0;
        if body[0] == MOVED_BATCHES {
            let batches = parse_from(body, PREFIX_BYTES)?;
            let has_origins = batches.iter().all(|batch| batch.header.origin.is_some());
            return has_origins.then_some(Self { entries, is_loss, batches, bare_body: &[] });
        }
        let parsed = Self { entries, is_loss, batches: Vec::new(), bare_body: body };
        let end = parsed.bare_batches().last().map_or(PREFIX_BYTES, |last| last.bytes.end);
        (end == body.len()).then_some(parsed)
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty() && self.bare_body.len() <= PREFIX_BYTES
    }

    /// The batches that have no header.
    pub fn bare_batches(&self) -> impl Iterator<Item = MovedBatch<'a>> + use<'a> {
        let body = self.bare_body;
        let next = move |last: &MovedBatch<'a>| MovedBatch::at(body, last.bytes.end);
        std::iter::successors(MovedBatch::at(body, PREFIX_BYTES), next)
    }
}

/// A moved batch with no header.
pub struct MovedBatch<'a> {
    pub partition: PartitionId,
    pub first: Offset,
    offsets: u32,
    timestamp_ms: i64,
    origin: LogIndex,
    /// The batch's place in the move's body.
    bytes: Range<usize>,
    pub fields: &'a [u8],
}

impl<'a> MovedBatch<'a> {
    pub fn at(body: &'a [u8], position: usize) -> Option<Self> {
        let (mut header, rest) = body.get(position..)?.split_at_checked(BATCH_HEADER_BYTES)?;
        let partition = PartitionId(header.get_u32_le());
        let offsets = header.get_u32_le();
        let first = Offset(header.get_u64_le());
        let timestamp_ms = header.get_i64_le();
        let origin = LogIndex(header.get_u64_le());
        let fields = rest.get(..header.get_u32_le() as usize)?;
        let bytes = position..position + BATCH_HEADER_BYTES + fields.len();
        Some(Self { partition, first, offsets, timestamp_ms, origin, bytes, fields })
    }

    /// Where the batch is, if the move is in `entry`.
    pub fn placement(&self, entry: LogIndex) -> Placement {
        let Self { first, offsets: records, timestamp_ms, origin, .. } = *self;
        Placement {
            records_left: self.records().count() as u32,
            origin,
            position: self.bytes.start as u32,
            bytes: self.bytes.len() as u32,
            ..Batch { first, records, timestamp_ms, entry }.into()
        }
    }

    pub fn records(&self) -> Records<'a> {
        Records::of(self.first, self.fields)
    }

    /// Since when, by the retention clock, no older record is left of any of its tombstones' keys.
    pub fn settled_ms(&self) -> Option<u64> {
        match Fields::of(self.fields).next()?? {
            (SETTLED, Value::Number(clock_ms)) => Some(clock_ms),
            _ => None,
        }
    }
}

/// Adds a batch that keeps its offsets to a move, or to a file of the archive. `payload` is what is left of it.
/// Returns where the copy is in `out`. Its entry is still that of `placement`.
pub fn put_copy(
    out: &mut Vec<u8>,
    partition: PartitionId,
    Placement { batch, origin, .. }: &Placement,
    settled_ms: Option<u64>,
    payload: Payload<'_>,
) -> Placement {
    let origin = BatchOrigin {
        partition: partition.0,
        first_offset: batch.first.0,
        offset_count: batch.records,
        timestamp_ms: batch.timestamp_ms,
        entry: origin.0,
        settled_ms,
    };
    let position = out.len();
    put_batch(out, BatchHeader { origin: Some(origin), ..BatchHeader::default() }, payload);
    let copy = BatchView::at(out, position).expect("the batch has just been written");
    copy.moved_placement(&origin, batch.entry)
}

/// Builds a move's body. Its batches must all have headers, or none.
pub struct MoveWriter(Vec<u8>);

impl Default for MoveWriter {
    fn default() -> Self {
        let mut body = vec![0; PREFIX_BYTES];
        body[0] = MOVE;
        Self(body)
    }
}

impl MoveWriter {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == PREFIX_BYTES
    }

    /// Takes back what was added since the writer had this length.
    pub fn truncate(&mut self, length: usize) {
        self.0.truncate(length);
    }

    /// Adds a batch with a header. `payload` is what is left of it.
    pub fn add(
        &mut self,
        partition: PartitionId,
        placement: &Placement,
        settled_ms: Option<u64>,
        payload: Payload<'_>,
    ) {
        self.0[0] = MOVED_BATCHES;
        put_copy(&mut self.0, partition, placement, settled_ms, payload);
    }

    /// Adds what is left of a batch, if anything is, with no header.
    pub fn add_bare(
        &mut self,
        partition: PartitionId,
        Placement { batch, origin, .. }: &Placement,
        settled_ms: Option<u64>,
        records: &[(Offset, &[u8])],
    ) {
        if records.is_empty() {
            return;
        }
        let body = &mut self.0;
        body.put_u32_le(partition.0);
        body.put_u32_le(batch.records);
        body.put_u64_le(batch.first.0);
        body.put_i64_le(batch.timestamp_ms);
        body.put_u64_le(origin.0);
        let length_at = body.len();
        body.put_bytes(0, size_of::<u32>());
        let start = body.len();
        if let Some(clock_ms) = settled_ms {
            put_number(body, SETTLED as u32, clock_ms);
        }
        let mut writer = RecordsWriter::new(batch.first, body);
        records.iter().for_each(|&(offset, record)| writer.add(offset, record));
        let length = (body.len() - start) as u32;
        body[length_at..start].copy_from_slice(&length.to_le_bytes());
    }

    pub fn finish(self, entries: Range<LogIndex>) -> Bytes {
        let is_loss = false;
        self.finish_as(entries, is_loss)
    }

    /// The move that gives up on entries which no member has.
    pub fn loss_of(entries: Range<LogIndex>) -> Bytes {
        let is_loss = true;
        Self::default().finish_as(entries, is_loss)
    }

    fn finish_as(mut self, entries: Range<LogIndex>, is_loss: bool) -> Bytes {
        let mut prefix = &mut self.0[1..PREFIX_BYTES];
        prefix.put_u64_le(entries.start.0);
        prefix.put_u64_le(entries.end.0);
        prefix.put_u8(is_loss.into());
        self.0.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BATCH: Batch =
        Batch { first: Offset(10), records: 300, timestamp_ms: -5, entry: LogIndex(7) };
    const RECORDS: [(Offset, &[u8]); 3] =
        [(Offset(11), b"a"), (Offset(12), b""), (Offset(308), b"c")];
    const SETTLED_MS: Option<u64> = Some(99);

    /// Partition 1 has nothing left of its batch, and partition 2 has `RECORDS`.
    fn body() -> Bytes {
        let mut writer = MoveWriter::default();
        writer.add_bare(PartitionId(1), &BATCH.into(), None, &[]);
        writer.add_bare(PartitionId(2), &BATCH.into(), SETTLED_MS, &RECORDS);
        writer.finish(LogIndex(3)..LogIndex(8))
    }

    fn first_batch_in(body: &[u8]) -> MovedBatch<'_> {
        Move::parse(body).unwrap().bare_batches().next().unwrap()
    }

    #[test]
    fn a_batch_with_no_record_left_is_left_out() {
        let body = body();
        let partitions = Move::parse(&body).unwrap().bare_batches().map(|batch| batch.partition);
        assert_eq!(Vec::from_iter(partitions), [PartitionId(2)]);
    }

    #[test]
    fn records_keep_their_offsets_across_gaps() {
        assert_eq!(Vec::from_iter(first_batch_in(&body()).records()), RECORDS);
    }

    #[test]
    fn a_batch_keeps_all_that_is_known_of_it_in_its_new_entry() {
        let body = body();
        let moved = first_batch_in(&body);
        let placement = moved.placement(LogIndex(20));
        assert_eq!(placement.batch, Batch { entry: LogIndex(20), ..BATCH });
        assert_eq!(placement.origin, BATCH.entry);
        assert_eq!(placement.records_left, 3);
        assert_eq!(moved.settled_ms(), SETTLED_MS);
    }

    #[test]
    fn a_body_that_is_cut_short_does_not_parse() {
        let body = body();
        assert!(Move::parse(&body[..body.len() - 1]).is_none());
    }
}
