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

use super::keys::{Key, KeyFile, Keys};
use super::layout::{CHECKSUM_BYTES, Layout};
use super::placement::Placement;
use super::span::Span;
use super::{Batch, Offset, PartitionId};
use crate::disk::Mapping;
use crate::envelope::ENVELOPE_BYTES;
use crate::error::During;
use crate::{DataDir, Error, LogIndex, Result};

const HEADER_BYTES: usize = ENVELOPE_BYTES + 32;

/// By partition, end offset and entry. One run may see a batch moved twice.
pub(super) type MovedBatches = BTreeMap<(PartitionId, Offset, LogIndex), Placement>;

#[derive(Clone)]
pub(super) struct Run {
    pub(super) span: Span,
    path: Arc<Path>,
    layout: Layout,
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
        partitions: &BTreeMap<PartitionId, Vec<Placement>>,
        moved: &MovedBatches,
        keys: Vec<Key>,
    ) -> Self {
        let originals = partitions
            .iter()
            .flat_map(|(partition, batches)| batches.iter().map(move |batch| (partition, batch)));
        let items =
            originals.chain(moved.iter().map(|((partition, ..), batch)| (partition, batch)));
        let has_checksums = items.clone().any(|(_, batch)| batch.checksum.is_some());
        let layout = if has_checksums { Layout::Second } else { Layout::First };
        let count = partitions.values().map(Vec::len).sum();
        let mut bytes = header(layout, span, count, moved.len(), keys.len());
        bytes.reserve_exact(position(layout, count, count + moved.len()) - HEADER_BYTES);
        for (slot, (&partition, batch)) in items.enumerate() {
            let start = bytes.len();
            layout.put_item(&mut bytes, partition, batch);
            bytes.put_u32_le(span.checksum(slot, &bytes[start..]));
        }
        Self {
            span,
            path: dir.path(&span.file_name()).into(),
            layout,
            content: Arc::new(Bytes::from(bytes)),
            batches: count,
            moved: moved.len(),
            keys: Keys::Unsaved(keys.into()),
        }
    }

    pub(super) fn open(dir: &DataDir, span: Span) -> Result<Self> {
        let path = Arc::<Path>::from(dir.path(&span.file_name()));
        let content = dir.map(&span.file_name())?.unwrap_or_else(|| Arc::new(Bytes::new()));
        let bytes = content.clone().slice(0..HEADER_BYTES.min(content.len())).reading(&path, 0)?;
        let (layout, fields) = match Layout::First.format().unwrap(&bytes, &path) {
            Ok(fields) => (Layout::First, fields),
            Err(_) => (Layout::Second, Layout::Second.format().unwrap(&bytes, &path)?),
        };
        let counts = fields.get(16..24).map_or(0, |mut count| count.get_u64_le());
        let batches = counts as u32 as usize;
        let moved = (counts >> 32) as usize;
        let start = position(layout, batches, batches + moved);
        let keys = KeyFile { content: content.clone(), start, layout, span, path: path.clone() };
        let expected = header(layout, span, batches, moved, keys.len());
        if start > content.len() || !bytes.starts_with(&expected) {
            return Err(Error::damaged(&path, 0, "its header does not match its name and size"));
        }
        Ok(Self { span, path, layout, content, batches, moved, keys: Keys::Saved(keys) })
    }

    pub(super) fn keys(&self) -> &Keys {
        &self.keys
    }

    pub(super) fn has_moved(&self) -> bool {
        self.moved > 0
    }

    /// Writes the file, and returns the same run read through a mapping.
    pub(super) fn save(&self, dir: &DataDir, kept_bytes: u64) -> Result<Self> {
        let mut content = self.slice(0..self.position(self.batches + self.moved))?.to_vec();
        self.keys.encode(self.layout, self.span, &mut content)?;
        dir.check_room(content.len() as u64, kept_bytes)?;
        dir.replace(&self.span.file_name(), &content)?;
        Self::open(dir, self.span)
    }

    pub(super) fn verify(&self) -> Result<usize> {
        self.items()?.try_for_each(|item| item.map(drop))?;
        self.keys.verify()?;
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
    ) -> Result<Vec<Placement>> {
        let mut batches = Vec::new();
        for item in self.items_in(slot..self.batches.min(slot.saturating_add(limit)))? {
            match item? {
                (owner, placement) if owner == partition => batches.push(placement),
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
        position(self.layout, self.batches, slot)
    }

    fn slice(&self, range: Range<usize>) -> Result<Bytes> {
        self.content.clone().slice(range.clone()).reading(&self.path, range.start)
    }

    fn decode(&self, slot: usize, item: &[u8]) -> Result<(PartitionId, Placement)> {
        let (fields, mut checksum) = item.split_at(item.len() - CHECKSUM_BYTES);
        if checksum.get_u32_le() != self.span.checksum(slot, fields) {
            let problem = "an item fails its checksum";
            return Err(Error::damaged(&self.path, self.position(slot) as u64, problem));
        }
        let is_moved = slot >= self.batches;
        Ok(self.layout.take_item(fields, is_moved))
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

fn header(layout: Layout, span: Span, items: usize, moved: usize, keys: usize) -> Vec<u8> {
    let counts = items as u64 | (moved as u64) << 32;
    let fields = [span.first.0, span.last.0, counts, keys as u64];
    layout.format().wrap(&fields.map(u64::to_le_bytes).concat())
}

/// Where the item in `slot` begins in a file with so many batches that were not moved.
fn position(layout: Layout, batches: usize, slot: usize) -> usize {
    let [original_bytes, moved_bytes] = [false, true].map(|is_moved| layout.item_bytes(is_moved));
    HEADER_BYTES + slot.min(batches) * original_bytes + slot.saturating_sub(batches) * moved_bytes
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
pub(super) fn find(runs: &[Run], wanted: Wanted, limit: usize) -> Result<Vec<Placement>> {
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
