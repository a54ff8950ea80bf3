//! The bytes of a file of the archive.
//!
//! ```text
//! envelope | batches, as in a move | keys, in pages | stored.FileIndex
//! ```
//!
//! The state has where the keys and the index begin, and the checksums of the index and of the whole file. The
//! index has each batch's checksum. So one request for the index, and one for the batch, give a checked record.
//!
//! Batches are not packed again. A Kafka consumer still gets the bytes that its producer sent, and archiving costs
//! no more than a copy.

use std::num::NonZeroU64;
use std::ops::Range;

use bytes::Bytes;
use prost::Message;
use raftlog_core::{Batch, Error, Format, LogIndex, Offset, PartitionId, Placement, crc32c_of};
use raftlog_state::entry::batch::Payload;
use raftlog_state::entry::moves::put_copy;
use raftlog_state::size::Size;
use raftlog_state::stored::{ArchiveFile, FileId, FileIndex};

use crate::files::keys::{self, Key};

const FORMAT: Format = Format { magic: *b"RLOGARCH", version: 1 };
/// The envelope, and the file's id.
const HEADER_BYTES: u32 = 32;
const CHECKSUM_BYTES: u32 = 4;
/// A reader holds a file's whole index, and fetches all its keys at once from the bucket.
const MAX_BATCHES: Size = Size::new("batches of a file", 64 << 10, 6);
const MAX_KEYS: usize = 512 << 10;
/// Beyond this size, a file is likely to be filled.
const LARGE_BYTES: usize = 1 << 20;

pub(crate) struct FileWriter {
    max_bytes: usize,
    content: Vec<u8>,
    file: ArchiveFile,
    index: FileIndex,
    keys: Vec<Key>,
}

impl FileWriter {
    pub fn new(id: FileId, partition: PartitionId, max_bytes: usize) -> Self {
        let header = [id.built_at, id.random].map(u64::to_le_bytes);
        Self {
            max_bytes,
            content: FORMAT.wrap(header.as_flattened()),
            file: ArchiveFile {
                id: Some(id),
                partition: partition.0,
                latest_time_ms: i64::MIN,
                ..ArchiveFile::default()
            },
            index: FileIndex::default(),
            keys: Vec::new(),
        }
    }

    fn is_empty(&self) -> bool {
        self.index.bytes.is_empty()
    }

    /// Whether so many more bytes fit, whose offsets end at `end`. In an empty file, anything does.
    pub fn has_room_for(&self, bytes: u32, end: Offset) -> bool {
        self.is_empty()
            || (self.content.len() + bytes as usize <= self.max_bytes
                && self.index.bytes.len() < MAX_BATCHES.get()
                && self.keys.len() < MAX_KEYS
                && u32::try_from(end.0 - self.file.first_offset).is_ok())
    }

    /// Adds what is left of a batch. None of its records is below `first`.
    pub fn add(
        &mut self,
        placement: &Placement,
        first: Offset,
        settled_ms: Option<u64>,
        payload: Payload<'_>,
    ) {
        let Placement { batch, origin, .. } = *placement;
        if self.is_empty() {
            self.file.first_offset = batch.first.max(first).0;
            self.file.first_timestamp_ms = batch.timestamp_ms;
            self.file.first_origin = origin.0;
        }
        let Self { content, file, index, keys, max_bytes } = self;
        let to_key = |(offset, hash): (Offset, _)| (hash, (offset.0 - file.first_offset) as u32);
        keys.extend(payload.summary.keys(batch.first).map(to_key));
        let event_time_ms = payload.summary.latest_event_time_ms.unwrap_or(i64::MIN);
        if content.len() >= LARGE_BYTES {
            content.reserve_exact((*max_bytes + LARGE_BYTES).saturating_sub(content.len()));
        }
        let copy = put_copy(content, file.partition(), placement, settled_ms, payload);

        index.offset_gaps.push(batch.first.0 - file.end_offset);
        index.offset_counts.push(batch.records);
        index.record_counts.push(copy.records_left);
        index.timestamp_steps.push(batch.timestamp_ms.wrapping_sub(file.last_timestamp_ms));
        index.origin_steps.push(origin.0.wrapping_sub(file.last_origin) as i64);
        index.bytes.push(copy.bytes);
        index.counted_bytes.push(copy.counted_bytes);
        index.checksums.extend(copy.checksum);

        file.end_offset = batch.end().0;
        file.record_count += copy.records_left;
        file.counted_bytes += copy.counted_bytes;
        file.last_timestamp_ms = batch.timestamp_ms;
        file.last_origin = origin.0;
        file.latest_time_ms = file.latest_time_ms.max(event_time_ms).max(batch.timestamp_ms);
    }

    /// `None` if there is no batch.
    pub fn finish(self) -> Option<(ArchiveFile, Bytes)> {
        if self.is_empty() {
            return None;
        }
        let Self { mut content, mut file, index, keys, .. } = self;
        file.keys_position = content.len() as u32;
        keys::put(&mut content, file.id(), keys);
        file.index_position = content.len() as u32;
        index.encode_raw(&mut content);
        file.index_checksum = crc32c_of(&content[file.index_position as usize..]);
        file.bytes = content.len() as u32;
        file.checksum = crc32c_of(&content);
        Some((file, content.into()))
    }
}

pub(super) fn damaged(file: &ArchiveFile, position: u32, problem: &str) -> Error {
    let Range { start, end } = file.offsets();
    let problem = format!("{problem}. It holds offsets {start} to {}", end.0 - 1);
    Error::damaged(file.id().to_string().as_ref(), position.into(), problem)
}

/// Checks a whole file.
pub fn check_file(file: &ArchiveFile, content: &[u8]) -> Result<(), Error> {
    let is_intact = content.len() == file.bytes as usize && crc32c_of(content) == file.checksum;
    if is_intact { Ok(()) } else { Err(damaged(file, 0, "the file fails its checksum")) }
}

pub fn index_range(file: &ArchiveFile) -> Range<u32> {
    file.index_position..file.bytes
}

pub fn check_index(file: &ArchiveFile, encoded: &[u8]) -> Result<(), Error> {
    if crc32c_of(encoded) == file.index_checksum {
        return Ok(());
    }
    Err(damaged(file, file.index_position, "the index fails its checksum"))
}

/// The file's batches, in order.
pub(super) fn parse_index(file: &ArchiveFile, encoded: &[u8]) -> Result<Vec<Placement>, Error> {
    check_index(file, encoded)?;
    let malformed = || damaged(file, file.index_position, "the index is malformed");
    let index = FileIndex::decode(encoded).map_err(|_| malformed())?;
    let nothing = Batch { first: Offset(0), records: 0, timestamp_ms: 0, entry: LogIndex(0) };
    let mut before = Placement::from(nothing);
    let mut position = HEADER_BYTES;
    let placement_at = |slot: usize| {
        before = Placement {
            batch: Batch {
                first: Offset(before.batch.end().0 + index.offset_gaps.get(slot)?),
                records: *index.offset_counts.get(slot)?,
                timestamp_ms: before
                    .batch
                    .timestamp_ms
                    .wrapping_add(*index.timestamp_steps.get(slot)?),
                entry: file.built_at(),
            },
            records_left: *index.record_counts.get(slot)?,
            origin: LogIndex(before.origin.0.wrapping_add_signed(*index.origin_steps.get(slot)?)),
            position,
            bytes: index.bytes[slot],
            checksum: Some(*index.checksums.get(slot)?),
            counted_bytes: *index.counted_bytes.get(slot)?,
            file: NonZeroU64::new(file.id().random),
        };
        position += before.bytes + CHECKSUM_BYTES;
        Some(before)
    };
    (0..index.bytes.len()).map(placement_at).collect::<Option<_>>().ok_or_else(malformed)
}

/// The whole file as if it were one batch, for those who only count. It has the first batch's time and origin.
pub(crate) fn summary_of(file: &ArchiveFile) -> Placement {
    Placement {
        batch: Batch {
            first: file.offsets().start,
            records: (file.end_offset - file.first_offset) as u32,
            timestamp_ms: file.first_timestamp_ms,
            entry: file.built_at(),
        },
        records_left: file.record_count,
        origin: LogIndex(file.first_origin),
        position: HEADER_BYTES,
        bytes: file.keys_position - HEADER_BYTES - CHECKSUM_BYTES,
        checksum: Some(file.checksum),
        counted_bytes: file.counted_bytes,
        file: NonZeroU64::new(file.id().random),
    }
}
