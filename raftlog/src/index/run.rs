//! One run of the index: the batches of a span of entries, sorted by partition and offset, then the
//! batches that were moved there, in the same order, and then the keys of both.
//!
//! Each item has its own checksum, so a look-up checks what it reads and a start checks nothing
//! but the header.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};

use super::keys::{KEY_BYTES, Key, Keys};
use super::placement::{MOVED_BYTES, Placement};
use super::span::Span;
use super::{Batch, Offset, PartitionId};
use crate::disk::Mapping;
use crate::envelope::ENVELOPE_BYTES;
use crate::error::During;
use crate::{DataDir, Error, Format, LogIndex, Result};

const FORMAT: Format = Format { magic: *b"RLOGINDX", version: 1 };
const HEADER_BYTES: usize = ENVELOPE_BYTES + 32;
const ITEM_BYTES: usize = 36;

/// By partition, end offset and entry. One run may see a batch moved twice.
pub(super) type MovedBatches = BTreeMap<(PartitionId, Offset, LogIndex), Placement>;

#[derive(Clone)]
pub(super) struct Run {
    pub(super) span: Span,
    path: Arc<Path>,
    /// The header and the batches. In a saved run, the keys follow.
    content: Arc<dyn Mapping>,
    batches: usize,
    moved: usize,
    keys: Keys,
}

impl Run {
    pub(super) fn build(
        dir: &DataDir,
        span: Span,
        partitions: &BTreeMap<PartitionId, Vec<Batch>>,
        moved: &MovedBatches,
        keys: Vec<Key>,
    ) -> Self {
        let count = partitions.values().map(Vec::len).sum();
        let mut bytes = header(span, count, moved.len(), keys.len());
        bytes.reserve_exact(count * ITEM_BYTES + moved.len() * MOVED_BYTES);
        let items = partitions.iter().flat_map(|(partition, batches)| {
            batches.iter().map(move |batch| (partition, batch, None))
        });
        let moved_items = moved
            .iter()
            .map(|((partition, ..), placement)| (partition, &placement.batch, Some(placement)));
        for (slot, (partition, batch, placement)) in items.chain(moved_items).enumerate() {
            let start = bytes.len();
            bytes.put_u32_le(partition.0);
            bytes.put_u32_le(batch.records);
            bytes.put_u64_le(batch.first.0);
            bytes.put_i64_le(batch.timestamp_ms);
            bytes.put_u64_le(batch.entry.0);
            if let Some(placement) = placement {
                placement.put_rest(&mut bytes);
            }
            bytes.put_u32_le(span.checksum(slot, &bytes[start..]));
        }
        Self {
            span,
            path: dir.path(&span.file_name()).into(),
            content: Arc::new(Bytes::from(bytes)),
            batches: count,
            moved: moved.len(),
            keys: Keys::Unsaved(keys.into()),
        }
    }

    pub(super) fn open(dir: &DataDir, span: Span) -> Result<Self> {
        let path = dir.path(&span.file_name());
        let content = dir.map(&span.file_name())?.unwrap_or_else(|| Arc::new(Bytes::new()));
        let bytes = content.clone().slice(0..HEADER_BYTES.min(content.len())).reading(&path, 0)?;
        let fields = FORMAT.unwrap(&bytes, &path)?;
        let room = content.len().saturating_sub(HEADER_BYTES);
        let counts = fields.get(16..24).map_or(0, |mut count| count.get_u64_le());
        let items = (counts as u32 as usize).min(room / ITEM_BYTES);
        let room = room - items * ITEM_BYTES;
        let moved = ((counts >> 32) as usize).min(room / MOVED_BYTES);
        let key_count = (room - moved * MOVED_BYTES) / KEY_BYTES;
        if !bytes.starts_with(&header(span, items, moved, key_count)) {
            return Err(Error::damaged(&path, 0, "its header does not match its name and size"));
        }
        let keys = Keys::Saved { file: content.clone(), start: position(items, items + moved) };
        Ok(Self { span, path: path.into(), content, batches: items, moved, keys })
    }

    pub(super) fn has_moved(&self) -> bool {
        self.moved > 0
    }

    pub(super) fn find_key(&self, bound: Key, limit: usize) -> Result<Vec<Offset>> {
        self.keys.find(bound, limit, self.span, &self.path)
    }

    /// Writes the file, and returns the same run read through a mapping.
    pub(super) fn save(&self, dir: &DataDir, kept_bytes: u64) -> Result<Self> {
        let mut content = self.slice(0..self.position(self.batches + self.moved))?.to_vec();
        self.keys.encode(self.span, &self.path, &mut content)?;
        dir.check_room(content.len() as u64, kept_bytes)?;
        dir.replace(&self.span.file_name(), &content)?;
        Self::open(dir, self.span)
    }

    pub(super) fn verify(&self) -> Result<usize> {
        self.items()?.try_for_each(|item| item.map(drop))?;
        self.keys.verify(self.span, &self.path)?;
        Ok(self.batches + self.moved + self.keys.len())
    }

    pub(super) fn items(&self) -> Result<impl Iterator<Item = Result<(PartitionId, Placement)>>> {
        self.items_in(0..self.batches + self.moved)
    }

    fn items_in(
        &self,
        slots: Range<usize>,
    ) -> Result<impl Iterator<Item = Result<(PartitionId, Placement)>>> {
        let start = self.position(slots.start);
        let bytes = self.slice(start..self.position(slots.end))?;
        Ok(slots.map(move |slot| {
            self.decode(slot, &bytes[self.position(slot) - start..self.position(slot + 1) - start])
        }))
    }

    /// Up to `limit` batches of `partition`, from `slot` on.
    fn batches_from(
        &self,
        slot: usize,
        partition: PartitionId,
        limit: usize,
    ) -> Result<Vec<Batch>> {
        let mut batches = Vec::new();
        for item in self.items_in(slot..self.batches.min(slot.saturating_add(limit)))? {
            match item? {
                (owner, placement) if owner == partition => batches.push(placement.batch),
                _ => break,
            }
        }
        Ok(batches)
    }

    /// The moved batches of `partition` that end after `offset`, in order.
    pub(super) fn moved_from(
        &self,
        partition: PartitionId,
        offset: Offset,
    ) -> Result<impl Iterator<Item = Result<Placement>>> {
        let slots = self.batches..self.batches + self.moved;
        let first = self.first_not_before(slots.clone(), Wanted::anywhere(partition, offset))?;
        Ok((first..slots.end).map_while(move |slot| match self.item(slot) {
            Ok((owner, placement)) => (owner == partition).then_some(Ok(placement)),
            Err(error) => Some(Err(error)),
        }))
    }

    /// The batch in `slot`, if there is one and it belongs to `partition`.
    fn batch(&self, slot: usize, partition: PartitionId) -> Result<Option<Batch>> {
        let item = (slot < self.batches).then(|| self.item(slot)).transpose()?;
        Ok(item.filter(|(owner, _)| *owner == partition).map(|(_, placement)| placement.batch))
    }

    fn item(&self, slot: usize) -> Result<(PartitionId, Placement)> {
        self.decode(slot, &self.slice(self.position(slot)..self.position(slot + 1))?)
    }

    fn position(&self, slot: usize) -> usize {
        position(self.batches, slot)
    }

    fn slice(&self, range: Range<usize>) -> Result<Bytes> {
        self.content.clone().slice(range.clone()).reading(&self.path, range.start)
    }

    fn decode(&self, slot: usize, item: &[u8]) -> Result<(PartitionId, Placement)> {
        let (mut fields, mut checksum) = item.split_at(item.len() - 4);
        if checksum.get_u32_le() != self.span.checksum(slot, fields) {
            let problem = "an item fails its checksum";
            return Err(Error::damaged(&self.path, self.position(slot) as u64, problem));
        }
        let partition = PartitionId(fields.get_u32_le());
        let records = fields.get_u32_le();
        let first = Offset(fields.get_u64_le());
        let timestamp_ms = fields.get_i64_le();
        let entry = LogIndex(fields.get_u64_le());
        let batch = Batch { first, records, timestamp_ms, entry };
        let placement =
            if fields.is_empty() { batch.into() } else { Placement::with_rest(batch, fields) };
        Ok((partition, placement))
    }

    fn first_not_before(&self, slots: Range<usize>, wanted: Wanted) -> Result<usize> {
        let mut low = slots.start;
        let mut high = slots.end;
        while low < high {
            let middle = low.midpoint(high);
            let (partition, Placement { batch, .. }) = self.item(middle)?;
            if partition < wanted.partition
                || (partition == wanted.partition && wanted.comes_after(&batch))
            {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        Ok(low)
    }

    fn search(&self, wanted: Wanted) -> Result<Search> {
        let slot = self.first_not_before(0..self.batches, wanted)?;
        Ok(match self.batch(slot, wanted.partition)? {
            Some(batch) if batch.first <= wanted.offset => Search::Found(slot),
            Some(_) => Search::ThisOrEarlier(slot),
            None if slot > 0 && self.batch(slot - 1, wanted.partition)?.is_some() => Search::Later,
            None => Search::PartitionAbsent,
        })
    }
}

fn header(span: Span, items: usize, moved: usize, keys: usize) -> Vec<u8> {
    let counts = items as u64 | (moved as u64) << 32;
    FORMAT.wrap(&[span.first.0, span.last.0, counts, keys as u64].map(u64::to_le_bytes).concat())
}

/// Where the item in `slot` begins in a file with so many batches that were not moved.
fn position(batches: usize, slot: usize) -> usize {
    HEADER_BYTES + slot.min(batches) * ITEM_BYTES + slot.saturating_sub(batches) * MOVED_BYTES
}

/// The first batch of a partition that ends after an offset, and is in a given entry or a later one.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub(super) partition: PartitionId,
    pub(super) offset: Offset,
    pub(super) from: LogIndex,
}

impl Wanted {
    pub(super) fn anywhere(partition: PartitionId, offset: Offset) -> Self {
        Self { partition, offset, from: LogIndex(0) }
    }

    pub(super) fn comes_after(&self, batch: &Batch) -> bool {
        batch.end() <= self.offset || batch.entry < self.from
    }
}

/// Where a batch is, as seen from one run.
enum Search {
    Found(usize),
    ThisOrEarlier(usize),
    Later,
    PartitionAbsent,
}

/// Bisects the runs. A run that lacks the partition points neither way, so its neighbour is asked.
pub(super) fn find(runs: &[Run], wanted: Wanted, limit: usize) -> Result<Vec<Batch>> {
    let mut low = runs.partition_point(|run| run.span.last < wanted.from);
    let mut high = runs.len();
    let mut nearest = None;
    while low < high {
        let middle = low.midpoint(high);
        let mut later_than = None;
        for (probe, run) in runs.iter().enumerate().take(high).skip(middle) {
            match run.search(wanted)? {
                Search::Found(slot) => return run.batches_from(slot, wanted.partition, limit),
                Search::Later => later_than = Some(probe),
                Search::ThisOrEarlier(slot) => nearest = Some((run, slot)),
                Search::PartitionAbsent => continue,
            }
            break;
        }
        match later_than {
            Some(probe) => low = probe + 1,
            None => high = middle,
        }
    }
    nearest.map_or(Ok(Vec::new()), |(run, slot)| run.batches_from(slot, wanted.partition, limit))
}
