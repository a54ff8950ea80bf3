//! One run of the index: the batches of a span of entries, sorted by topic and offset, and
//! then their keys.
//!
//! Each item has its own checksum, so a look-up checks what it reads and a start checks nothing
//! but the header.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};

use super::keys::{KEY_BYTES, Key, Keys};
use super::{Batch, Offset, TopicId};
use crate::disk::Mapping;
use crate::envelope::ENVELOPE_BYTES;
use crate::error::During;
use crate::{DataDir, Error, Format, LogIndex, Result};

const FORMAT: Format = Format { magic: *b"RLOGINDX", version: 1 };
const HEADER_BYTES: usize = ENVELOPE_BYTES + 32;
const ITEM_BYTES: usize = 36;

/// The entries that a run covers, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub(super) first: LogIndex,
    pub(super) last: LogIndex,
}

impl Span {
    fn file_name(self) -> String {
        format!("{:020}-{:020}.idx", self.first.0, self.last.0)
    }

    pub(super) fn parse(name: &str) -> Option<Self> {
        let (first, last) = name.strip_suffix(".idx")?.split_once('-')?;
        let span =
            Self { first: LogIndex(first.parse().ok()?), last: LogIndex(last.parse().ok()?) };
        (span.file_name() == name).then_some(span)
    }

    fn header(self, items: usize, keys: usize) -> Vec<u8> {
        FORMAT.wrap(
            &[self.first.0, self.last.0, items as u64, keys as u64].map(u64::to_le_bytes).concat(),
        )
    }

    /// Binds an item to its file and its place there.
    pub(super) fn checksum(self, slot: usize, fields: &[u8]) -> u32 {
        crc32c::crc32c_append((self.last.0 as u32).rotate_left(16) ^ slot as u32, fields)
    }
}

#[derive(Clone)]
pub(super) struct Run {
    pub(super) span: Span,
    path: Arc<Path>,
    /// It begins with the header and the batches.
    content: Arc<dyn Mapping>,
    batches: usize,
    keys: Keys,
}

impl Run {
    pub(super) fn build(
        dir: &DataDir,
        span: Span,
        topics: &BTreeMap<TopicId, Vec<Batch>>,
        keys: Vec<Key>,
    ) -> Self {
        let count = topics.values().map(Vec::len).sum();
        let mut bytes = span.header(count, keys.len());
        bytes.reserve_exact(count * ITEM_BYTES);
        let items = topics.iter().flat_map(|(topic, all)| all.iter().map(move |one| (topic, one)));
        for (slot, (topic, batch)) in items.enumerate() {
            let start = bytes.len();
            bytes.put_u32_le(topic.0);
            bytes.put_u32_le(batch.records);
            bytes.put_u64_le(batch.first.0);
            bytes.put_i64_le(batch.timestamp_ms);
            bytes.put_u64_le(batch.entry.0);
            bytes.put_u32_le(span.checksum(slot, &bytes[start..]));
        }
        Self {
            span,
            path: dir.path(&span.file_name()).into(),
            content: Arc::new(Bytes::from(bytes)),
            batches: count,
            keys: Keys::Unsaved(keys.into()),
        }
    }

    pub(super) fn open(dir: &DataDir, span: Span) -> Result<Self> {
        let path = dir.path(&span.file_name());
        let content = dir.map(&span.file_name())?.unwrap_or_else(|| Arc::new(Bytes::new()));
        let bytes = content.clone().slice(0..HEADER_BYTES.min(content.len())).reading(&path, 0)?;
        let header = FORMAT.unwrap(&bytes, &path)?;
        let room = content.len().saturating_sub(HEADER_BYTES);
        let claimed = header.get(16..24).map_or(0, |mut count| count.get_u64_le());
        let items = claimed.min((room / ITEM_BYTES) as u64) as usize;
        if !bytes.starts_with(&span.header(items, (room - items * ITEM_BYTES) / KEY_BYTES)) {
            return Err(Error::damaged(&path, 0, "its header does not match its name and size"));
        }
        let keys = Keys::Saved { file: content.clone(), start: position(items) };
        Ok(Self { span, path: path.into(), content, batches: items, keys })
    }

    pub(super) fn find_key(&self, bound: Key, limit: usize) -> Result<Vec<Offset>> {
        self.keys.find(bound, limit, self.span, &self.path)
    }

    /// Writes the file, and returns the same run read through a mapping.
    pub(super) fn save(&self, dir: &DataDir) -> Result<Self> {
        let mut content = self.slice(0..position(self.batches))?.to_vec();
        self.keys.encode(self.span, &self.path, &mut content)?;
        dir.replace(&self.span.file_name(), &content)?;
        Self::open(dir, self.span)
    }

    pub(super) fn verify(&self) -> Result<usize> {
        self.items()?.try_for_each(|item| item.map(drop))?;
        self.keys.verify(self.span, &self.path).map(|()| self.batches + self.keys.len())
    }

    pub(super) fn items(&self) -> Result<impl Iterator<Item = Result<(TopicId, Batch)>>> {
        self.items_in(0..self.batches)
    }

    fn items_in(
        &self,
        slots: Range<usize>,
    ) -> Result<impl Iterator<Item = Result<(TopicId, Batch)>>> {
        let bytes = self.slice(position(slots.start)..position(slots.end))?;
        let items = slots.enumerate();
        Ok(items
            .map(move |(nth, slot)| self.decode(slot, &bytes[nth * ITEM_BYTES..][..ITEM_BYTES])))
    }

    /// Up to `limit` batches of `topic`, from `slot` on.
    fn batches_from(&self, slot: usize, topic: TopicId, limit: usize) -> Result<Vec<Batch>> {
        let mut batches = Vec::new();
        for item in self.items_in(slot..self.batches.min(slot.saturating_add(limit)))? {
            match item? {
                (owner, batch) if owner == topic => batches.push(batch),
                _ => break,
            }
        }
        Ok(batches)
    }

    /// The batch in `slot`, if there is one and it belongs to `topic`.
    fn batch(&self, slot: usize, topic: TopicId) -> Result<Option<Batch>> {
        let item = (slot < self.batches).then(|| self.item(slot)).transpose()?;
        Ok(item.filter(|item| item.0 == topic).map(|item| item.1))
    }

    fn item(&self, slot: usize) -> Result<(TopicId, Batch)> {
        self.decode(slot, &self.slice(position(slot)..position(slot + 1))?)
    }

    fn slice(&self, range: Range<usize>) -> Result<Bytes> {
        self.content.clone().slice(range.clone()).reading(&self.path, range.start)
    }

    fn decode(&self, slot: usize, item: &[u8]) -> Result<(TopicId, Batch)> {
        let (mut fields, mut checksum) = item.split_at(ITEM_BYTES - 4);
        if checksum.get_u32_le() != self.span.checksum(slot, fields) {
            let problem = "an item fails its checksum";
            return Err(Error::damaged(&self.path, position(slot) as u64, problem));
        }
        let (topic, records) = (TopicId(fields.get_u32_le()), fields.get_u32_le());
        let (first, timestamp_ms) = (Offset(fields.get_u64_le()), fields.get_i64_le());
        Ok((topic, Batch { first, records, timestamp_ms, entry: LogIndex(fields.get_u64_le()) }))
    }

    fn search(&self, topic: TopicId, offset: Offset) -> Result<Search> {
        // The first item that is not wholly before the record.
        let (mut low, mut high) = (0, self.batches);
        while low < high {
            let middle = low.midpoint(high);
            let (other, batch) = self.item(middle)?;
            if (other, batch.end()) <= (topic, offset) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        Ok(match self.batch(low, topic)? {
            Some(batch) if batch.first <= offset => Search::Found(low),
            Some(_) => Search::Earlier,
            None if low > 0 && self.batch(low - 1, topic)?.is_some() => Search::Later,
            None => Search::TopicAbsent,
        })
    }
}

/// Where the item in `slot` begins in the file.
fn position(slot: usize) -> usize {
    HEADER_BYTES + slot * ITEM_BYTES
}

/// Where a record is, as seen from one run.
enum Search {
    Found(usize),
    Earlier,
    Later,
    TopicAbsent,
}

/// Bisects the runs. One that lacks the topic points neither way, so its neighbour is asked.
pub(super) fn find(
    runs: &[Run],
    topic: TopicId,
    offset: Offset,
    limit: usize,
) -> Result<Vec<Batch>> {
    let (mut low, mut high) = (0, runs.len());
    while low < high {
        let middle = low.midpoint(high);
        let mut later_than = None;
        for (probe, run) in runs.iter().enumerate().take(high).skip(middle) {
            match run.search(topic, offset)? {
                Search::Found(slot) => return run.batches_from(slot, topic, limit),
                Search::Later => later_than = Some(probe),
                Search::Earlier => {}
                Search::TopicAbsent => continue,
            }
            break;
        }
        match later_than {
            Some(probe) => low = probe + 1,
            None => high = middle,
        }
    }
    Ok(Vec::new())
}
