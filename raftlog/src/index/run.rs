//! One run of the index: the batches of a span of entries, sorted by topic and offset, and
//! then their keys.
//!
//! Each item has its own checksum, so a look-up checks what it reads and a start checks nothing
//! but the header.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};

use super::keys::{KEY_BYTES, Key, Keys};
use super::{Batch, Offset, TopicId};
use crate::document::ENVELOPE_BYTES;
use crate::{Error, Folder, Format, LogIndex, Result};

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
    /// The header and the batches.
    bytes: Bytes,
    keys: Keys,
}

impl Run {
    pub(super) fn build(
        folder: &Folder,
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
            path: folder.path(&span.file_name()).into(),
            bytes: bytes.into(),
            keys: Keys::Unsaved(keys.into()),
        }
    }

    pub(super) fn open(folder: &Folder, span: Span) -> Result<Self> {
        let path = folder.path(&span.file_name());
        let mut bytes = folder.map(&span.file_name())?.unwrap_or_default();
        let header = FORMAT.unwrap(&bytes[..HEADER_BYTES.min(bytes.len())], &path)?;
        let room = bytes.len().saturating_sub(HEADER_BYTES);
        let claimed = header.get(16..24).map_or(0, |mut count| count.get_u64_le());
        let items = claimed.min((room / ITEM_BYTES) as u64) as usize;
        if !bytes.starts_with(&span.header(items, (room - items * ITEM_BYTES) / KEY_BYTES)) {
            return Err(Error::damaged(&path, 0, "its header does not match its name and size"));
        }
        let keys = Keys::Saved(bytes.split_off(HEADER_BYTES + items * ITEM_BYTES), bytes.len());
        Ok(Self { span, path: path.into(), bytes, keys })
    }

    pub(super) fn find_key(&self, bound: Key, limit: usize) -> Result<Vec<Offset>> {
        self.keys.find(bound, limit, self.span, &self.path)
    }

    /// Writes the file, and returns the same run read through a mapping.
    pub(super) fn save(&self, folder: &Folder) -> Result<Self> {
        let mut content = self.bytes.to_vec();
        self.keys.encode(self.span, &mut content);
        folder.replace(&self.span.file_name(), &content)?;
        Self::open(folder, self.span)
    }

    pub(super) fn verify(&self) -> Result<usize> {
        self.items().try_for_each(|item| item.map(drop))?;
        self.keys.verify(self.span, &self.path).map(|()| self.len() + self.keys.len())
    }

    pub(super) fn items(&self) -> impl Iterator<Item = Result<(TopicId, Batch)>> {
        (0..self.len()).map(|slot| self.item(slot))
    }

    fn len(&self) -> usize {
        (self.bytes.len() - HEADER_BYTES) / ITEM_BYTES
    }

    /// The batch in `slot`, if there is one and it belongs to `topic`.
    fn batch(&self, slot: usize, topic: TopicId) -> Result<Option<Batch>> {
        let item = (slot < self.len()).then(|| self.item(slot)).transpose()?;
        Ok(item.filter(|item| item.0 == topic).map(|item| item.1))
    }

    fn item(&self, slot: usize) -> Result<(TopicId, Batch)> {
        let start = HEADER_BYTES + slot * ITEM_BYTES;
        let (mut fields, mut checksum) = self.bytes[start..][..ITEM_BYTES].split_at(ITEM_BYTES - 4);
        if checksum.get_u32_le() != self.span.checksum(slot, fields) {
            return Err(Error::damaged(&self.path, start as u64, "an item fails its checksum"));
        }
        let (topic, records) = (TopicId(fields.get_u32_le()), fields.get_u32_le());
        let (first, timestamp_ms) = (Offset(fields.get_u64_le()), fields.get_i64_le());
        Ok((topic, Batch { first, records, timestamp_ms, entry: LogIndex(fields.get_u64_le()) }))
    }

    fn search(&self, topic: TopicId, offset: Offset) -> Result<Search> {
        // The first item that is not wholly before the record.
        let (mut low, mut high) = (0, self.len());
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
                Search::Found(slot) => {
                    let slots = (slot..).take(limit);
                    return slots.map_while(|slot| run.batch(slot, topic).transpose()).collect();
                }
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
