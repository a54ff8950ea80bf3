//! The bodies of the entries that hold batches with headers.
//!
//! ```text
//! appends, deliveries, relocations:  kind (1) | timestamp (8) | batches
//! a transaction:                     kind (1) | timestamp (8) | length (4) | stored.Effects | batches
//! ```
//!
//! The appends of one entry have nothing to do with each other. They share the entry only because they waited
//! at the same time, and each is applied as if it had an entry to itself.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use raftlog_core::crc32c_of;
use raftlog_proto::limits;

use crate::entry::batch::{BatchView, LENGTHS_BYTES, Payload, finish_batch, put_batch};
use crate::entry::kind::{APPENDS, ATOMIC_APPENDS, DELIVERIES, RELOCATIONS};
use crate::size::Size;
use crate::stored::{BatchAppend, BatchHeader, Effects};

/// Where the first batch is, in any body but a transaction's.
pub const PREFIX_BYTES: usize = 9;
/// Batches share an entry up to this size, which is also that of a replication message.
const SHARED_ENTRY_BYTES: Size = Size::new("shared entry", 1 << 20, 400);
/// A delayed batch's id has 16 bits for its slot.
const MAX_BATCHES: usize = 10_000;
/// What comes before the payload in the body of one append.
pub(crate) const BEFORE_PAYLOAD_BYTES: usize = PREFIX_BYTES + LENGTHS_BYTES;

/// What an entry does with its batches.
#[derive(Clone, Debug, PartialEq)]
pub enum Purpose {
    Append,
    Deliver,
    Relocate,
    Transact(Effects),
}

pub struct Batches<'a> {
    pub purpose: Purpose,
    /// The leader's clock.
    pub timestamp_ms: i64,
    pub batches: Vec<BatchView<'a>>,
}

/// The batches that fill a body from `position` on.
pub(crate) fn parse_from(body: &[u8], mut position: usize) -> Option<Vec<BatchView<'_>>> {
    let mut batches = Vec::with_capacity(1);
    while position < body.len() {
        let batch = BatchView::at(body, position)?;
        position = batch.end();
        batches.push(batch);
    }
    Some(batches)
}

impl<'a> Batches<'a> {
    /// `None` unless the body is of one of these kinds.
    pub fn parse(body: &'a [u8]) -> Option<Self> {
        let (mut prefix, mut rest) = body.split_at_checked(PREFIX_BYTES)?;
        let purpose = match prefix.get_u8() {
            APPENDS => Purpose::Append,
            DELIVERIES => Purpose::Deliver,
            RELOCATIONS => Purpose::Relocate,
            ATOMIC_APPENDS => {
                let length = rest.try_get_u32_le().ok()? as usize;
                Purpose::Transact(Effects::decode(rest.split_off(..length)?).ok()?)
            }
            _ => return None,
        };
        let batches = parse_from(body, body.len() - rest.len())?;
        let has_targets = batches.iter().all(|batch| batch.header.append.is_some());
        has_targets.then_some(Self { purpose, timestamp_ms: prefix.get_i64_le(), batches })
    }
}

/// The batch in a body that holds one append and no more.
pub fn only_batch(body: &[u8]) -> Option<BatchView<'_>> {
    let batch = BatchView::at(body, PREFIX_BYTES).filter(|_| body[0] == APPENDS)?;
    (batch.end() == body.len() && batch.header.append.is_some()).then_some(batch)
}

/// The same, if the batch has its checksum.
pub fn only_batch_checked(body: &[u8]) -> Option<BatchView<'_>> {
    only_batch(body).filter(|batch| {
        crc32c_of(&body[PREFIX_BYTES..][..batch.extent.bytes as usize]) == batch.extent.checksum
    })
}

/// The body of an append whose payload lies in `buffer` already, after at least [`BEFORE_PAYLOAD_BYTES`].
pub(crate) fn append_in_place(
    mut buffer: Vec<u8>,
    payload: Range<usize>,
    header: &BatchHeader,
    timestamp_ms: i64,
) -> Bytes {
    let start = payload.start - BEFORE_PAYLOAD_BYTES;
    let mut prefix = &mut buffer[start..];
    prefix.put_u8(APPENDS);
    prefix.put_i64_le(timestamp_ms);
    buffer.truncate(payload.end);
    finish_batch(&mut buffer, start + PREFIX_BYTES, header);
    Bytes::from(buffer).slice(start..)
}

/// The leader's clock in a body of appends.
pub fn timestamp_of(body: &[u8]) -> i64 {
    (&body[1..]).get_i64_le()
}

/// One body with the appends of several, in their order, and with the latest of their timestamps.
pub fn joined<'a>(bodies: impl Iterator<Item = &'a [u8]> + Clone) -> Bytes {
    let timestamps = bodies.clone().map(timestamp_of);
    let mut writer = BatchesWriter::new(&Purpose::Append, timestamps.max().unwrap_or_default());
    writer.0.reserve_exact(bodies.clone().map(<[u8]>::len).sum());
    bodies.for_each(|body| writer.0.extend_from_slice(&body[PREFIX_BYTES..]));
    writer.finish()
}

/// What is left of an entry that several batches share.
#[derive(Clone, Copy)]
pub struct Room {
    bytes: usize,
    /// The cleaner moves an entry's batches together, and may have to pack each again.
    plain_bytes: usize,
    batches: usize,
}

impl Room {
    /// An empty entry's, in a log with segments of this size.
    pub fn new(segment_bytes: u64) -> Self {
        let bytes = SHARED_ENTRY_BYTES.get().min(segment_bytes as usize / 4);
        Self {
            bytes,
            plain_bytes: limits::BATCH_BYTES.min(segment_bytes as usize / 2),
            batches: MAX_BATCHES,
        }
    }

    /// Takes the room of a batch, whose codec unpacks to `unpacked_bytes`. If it does not fit, returns false
    /// and leaves room for no other.
    pub fn take(&mut self, bytes: usize, unpacked_bytes: usize) -> bool {
        let left = || {
            Some(Self {
                bytes: self.bytes.checked_sub(bytes)?,
                plain_bytes: self.plain_bytes.checked_sub(bytes + unpacked_bytes)?,
                batches: self.batches.checked_sub(1)?,
            })
        };
        let left = left();
        *self = left.unwrap_or(Self { batches: 0, ..*self });
        left.is_some()
    }
}

/// Builds a body.
pub struct BatchesWriter(Vec<u8>);

impl BatchesWriter {
    pub fn new(purpose: &Purpose, timestamp_ms: i64) -> Self {
        let mut body = Vec::new();
        body.put_u8(match purpose {
            Purpose::Append => APPENDS,
            Purpose::Deliver => DELIVERIES,
            Purpose::Relocate => RELOCATIONS,
            Purpose::Transact(_) => ATOMIC_APPENDS,
        });
        body.put_i64_le(timestamp_ms);
        if let Purpose::Transact(effects) = purpose {
            body.put_u32_le(effects.encoded_len() as u32);
            body.extend(effects.encode_to_vec());
        }
        Self(body)
    }

    pub fn add(&mut self, append: BatchAppend, payload: Payload<'_>) {
        put_batch(
            &mut self.0,
            BatchHeader { append: Some(append), ..BatchHeader::default() },
            payload,
        );
    }

    pub fn finish(self) -> Bytes {
        self.0.into()
    }
}

/// The body of one append.
pub fn append_body(append: BatchAppend, payload: Payload<'_>, timestamp_ms: i64) -> Bytes {
    let mut writer = BatchesWriter::new(&Purpose::Append, timestamp_ms);
    writer.add(append, payload);
    writer.finish()
}
