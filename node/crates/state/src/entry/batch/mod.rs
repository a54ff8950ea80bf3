//! A batch with a header: records as their producer packed them, and what the log needs to know of them.
//!
//! ```text
//! payload's length (4) | header's length (4) | payload | stored.BatchHeader | checksum (4)
//! ```
//!
//! The *payload* is either the API's records or a Kafka batch, and may be in any of Kafka's codecs. The node
//! that receives the batch opens the payload once, to check it and to make the [`Summary`]. Applying the batch,
//! indexing it, copying it in a move and serving it to a Kafka consumer then need only the header.
//!
//! The header comes after the payload, so that a request becomes a batch in the buffer that it arrived in. The
//! checksum covers all before it. The index keeps it, and so a batch is read without the rest of its entry.

mod codec;
pub mod kafka;
mod payload;
mod summary;
#[cfg(test)]
mod tests;
mod values_checksum;

use std::borrow::Cow;

use bytes::{Buf, BufMut};
pub use codec::Unpacked;
pub use payload::Payload;
use prost::Message;
use raftlog_core::{Batch, LogIndex, Offset, Placement, crc32c_of};
pub use summary::{RecordSizes, Summary};
pub(crate) use values_checksum::checksum_after;
pub use values_checksum::extend_checksum;

pub use crate::entry::record_writer::field_bytes as record_field_bytes;
use crate::stored::{BatchHeader, BatchOrigin, PayloadSummary};

pub(crate) const LENGTHS_BYTES: usize = 8;
pub(crate) const CHECKSUM_BYTES: usize = 4;

/// Where a batch is in its entry's body, without its checksum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub position: u32,
    pub bytes: u32,
    pub checksum: u32,
}

/// A batch whose header has been decoded.
pub struct BatchView<'a> {
    pub header: BatchHeader,
    payload: &'a [u8],
    /// All but the size is zero unless the batch was parsed with its entry.
    pub extent: Extent,
}

impl<'a> BatchView<'a> {
    /// Parses the batch that `bytes` begin with. They need not have its checksum.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (mut lengths, mut rest) = bytes.split_at_checked(LENGTHS_BYTES)?;
        let payload = rest.split_off(..lengths.get_u32_le() as usize)?;
        let header = BatchHeader::decode(rest.split_off(..lengths.get_u32_le() as usize)?).ok()?;
        let extent = Extent { bytes: (bytes.len() - rest.len()) as u32, ..Extent::default() };
        header.payload.is_some().then_some(Self { header, payload, extent })
    }

    /// Parses the batch at a position of an entry's body. Its checksum is read, and not checked.
    pub(crate) fn at(body: &'a [u8], position: usize) -> Option<Self> {
        let mut batch = Self::parse(body.get(position..)?)?;
        batch.extent.position = position as u32;
        batch.extent.checksum =
            (&body[position + batch.extent.bytes as usize..]).try_get_u32_le().ok()?;
        Some(batch)
    }

    /// The position after the batch's checksum.
    pub(crate) fn end(&self) -> usize {
        (self.extent.position + self.extent.bytes) as usize + CHECKSUM_BYTES
    }

    pub fn summary(&self) -> &PayloadSummary {
        self.header.payload.as_ref().expect("a batch with no summary does not parse")
    }

    pub fn payload(&self) -> Payload<'a> {
        Payload { summary: self.summary().clone(), bytes: Cow::Borrowed(self.payload) }
    }

    pub fn payload_bytes(&self) -> &'a [u8] {
        self.payload
    }

    /// Where the batch is, given the offsets that it has got in its own entry.
    pub fn placement(&self, batch: Batch) -> Placement {
        let Extent { position, bytes, checksum } = self.extent;
        // Kafka counts a batch as it was sent.
        let counted_bytes = match self.summary().is_kafka {
            true => self.payload.len() as u32,
            false => bytes + CHECKSUM_BYTES as u32,
        };
        Placement { position, bytes, checksum: Some(checksum), counted_bytes, ..batch.into() }
    }

    /// Where the batch is, if the move that holds it is in `entry`.
    pub fn moved_placement(&self, origin: &BatchOrigin, entry: LogIndex) -> Placement {
        let batch = Batch {
            first: Offset(origin.first_offset),
            records: origin.offset_count,
            timestamp_ms: origin.timestamp_ms,
            entry,
        };
        let records_left = self.summary().record_count;
        Placement { origin: LogIndex(origin.entry), records_left, ..self.placement(batch) }
    }
}

/// Adds a batch to `out`. The header gets the payload's summary.
pub(crate) fn put_batch(
    out: &mut Vec<u8>,
    header: BatchHeader,
    Payload { summary, bytes }: Payload<'_>,
) {
    let header = BatchHeader { payload: Some(summary), ..header };
    let start = out.len();
    out.reserve(LENGTHS_BYTES + bytes.len() + header.encoded_len() + CHECKSUM_BYTES);
    out.put_bytes(0, LENGTHS_BYTES);
    out.extend_from_slice(&bytes);
    finish_batch(out, start, &header);
}

/// Completes the batch that begins at `start`, with room for its lengths, and whose payload ends `out`.
pub(crate) fn finish_batch(out: &mut Vec<u8>, start: usize, header: &BatchHeader) {
    let payload_end = out.len();
    header.encode(out).expect("a vector always has room");
    let header_bytes = out.len() - payload_end;
    let mut lengths = &mut out[start..start + LENGTHS_BYTES];
    lengths.put_u32_le((payload_end - start - LENGTHS_BYTES) as u32);
    lengths.put_u32_le(header_bytes as u32);
    out.put_u32_le(crc32c_of(&out[start..]));
}
