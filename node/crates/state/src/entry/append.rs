//! One append as the state applies it, and the entry that holds one batch with no header: an append, a
//! delivery or a relocation.
//!
//! ```text
//! kind (1) | timestamp (8) | fingerprint (8) | AppendRequest
//! ```

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use raftlog_core::{PartitionId, join_crc32c};
use raftlog_proto::{Failure, limits};
use twox_hash::XxHash3_64;

use crate::entry::batch::{BatchView, checksum_after};
use crate::entry::batches::{BEFORE_PAYLOAD_BYTES, append_in_place, timestamp_of};
use crate::entry::kind::{APPEND, DELIVER, EXTENDED_APPEND, RELOCATE, UnknownEntryKind};
use crate::entry::request::{AppendView, PARTITION_ID};
use crate::stored::BatchHeader;

const APPEND_PREFIX_BYTES: usize = 17;
const _: () = assert!(APPEND_PREFIX_BYTES >= BEFORE_PAYLOAD_BYTES);
/// The most that [`EntryBuffer::tie_to`] adds.
const PARTITION_ID_BYTES: usize = 7;
/// What a header usually takes beyond the request's own fields: so many bytes, and for its keys one part in
/// so many of the request.
const HEADER_BYTES: usize = 64;
const KEYS_SHARE: usize = 16;

/// A request as it arrives, with room around it to become an entry's body without a copy.
pub struct EntryBuffer(Vec<u8>);

impl EntryBuffer {
    pub fn with_capacity(request_bytes: usize) -> Self {
        let header_bytes = HEADER_BYTES + request_bytes / KEYS_SHARE;
        let mut body = Vec::with_capacity(APPEND_PREFIX_BYTES + request_bytes + header_bytes);
        body.resize(APPEND_PREFIX_BYTES, 0);
        Self(body)
    }

    pub fn of(request: &[u8]) -> Self {
        let mut buffer = Self::with_capacity(request.len());
        buffer.extend(request);
        buffer
    }

    pub fn extend(&mut self, more: &[u8]) {
        self.0.extend_from_slice(more);
    }

    /// Adds the extension by which the state refuses the batch for any other partition of its name. Returns
    /// false for a request that is too near the limit on a batch's size.
    pub fn tie_to(&mut self, partition: PartitionId) -> bool {
        let has_room = self.request().len() + PARTITION_ID_BYTES <= limits::BATCH_BYTES;
        if has_room {
            prost::encoding::uint32::encode(PARTITION_ID as u32, &partition.0, &mut self.0);
        }
        has_room
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }

    pub fn request(&self) -> &[u8] {
        &self.0[APPEND_PREFIX_BYTES..]
    }

    pub fn into_request(self) -> Bytes {
        Bytes::from(self.0).slice(APPEND_PREFIX_BYTES..)
    }

    /// The body of an append with a header, whose payload is that part of the request.
    pub fn finish_with_header(
        self,
        payload: Range<usize>,
        header: &BatchHeader,
        timestamp_ms: i64,
    ) -> Bytes {
        let payload = APPEND_PREFIX_BYTES + payload.start..APPEND_PREFIX_BYTES + payload.end;
        append_in_place(self.0, payload, header, timestamp_ms)
    }

    /// The body of an append with no header.
    pub fn finish(self, timestamp_ms: i64, fingerprint: u64) -> Bytes {
        self.finish_as(APPEND, timestamp_ms, fingerprint)
    }

    pub fn finish_extended(self, timestamp_ms: i64, fingerprint: u64) -> Bytes {
        self.finish_as(EXTENDED_APPEND, timestamp_ms, fingerprint)
    }

    fn finish_as(mut self, kind: u8, timestamp_ms: i64, fingerprint: u64) -> Bytes {
        let mut prefix = &mut self.0[..APPEND_PREFIX_BYTES];
        prefix.put_u8(kind);
        prefix.put_i64_le(timestamp_ms);
        prefix.put_u64_le(fingerprint);
        self.0.into()
    }
}

/// The entry that gives a delayed batch its offsets.
pub fn delivery_body(request: &[u8], id: u64, timestamp_ms: i64) -> Bytes {
    EntryBuffer::of(request).finish_as(DELIVER, timestamp_ms, id)
}

/// The entry that moves a delayed batch to the end of the log.
pub fn relocation_body(request: &[u8], id: u64, timestamp_ms: i64) -> Bytes {
    EntryBuffer::of(request).finish_as(RELOCATE, timestamp_ms, id)
}

/// A batch that is to be applied, from any kind of entry.
pub struct AppendCommand<'a> {
    /// The leader's clock when the request arrived.
    pub timestamp_ms: i64,
    /// A hash of the records, which tells a retry from other records under the same sequence. A delivery
    /// or a relocation has the batch's id here.
    pub fingerprint: u64,
    pub request: AppendView<'a>,
    /// `None` for a batch with no header. Only then does the request have the records.
    pub batch: Option<&'a BatchView<'a>>,
}

impl<'a> AppendCommand<'a> {
    pub fn of_batch(batch: &'a BatchView<'a>, timestamp_ms: i64) -> Self {
        let append = batch.header.append.as_ref();
        let of_producer = || Some(append?.producer.as_ref()?.fingerprint);
        let fingerprint = append.and_then(|append| append.pending_id).or_else(of_producer);
        Self {
            timestamp_ms,
            fingerprint: fingerprint.unwrap_or_default(),
            request: AppendView::of_header(&batch.header),
            batch: Some(batch),
        }
    }

    /// What the batch takes in its entry.
    pub(crate) fn bytes(&self) -> usize {
        self.batch.map_or(self.request.encoded().len(), |batch| batch.extent.bytes as usize)
    }

    /// Tells this batch from any other that could get the same offsets.
    pub fn identity(&self) -> u64 {
        match self.batch {
            Some(BatchView { extent, .. }) => {
                u64::from(extent.bytes) << 32 | u64::from(extent.checksum)
            }
            None => XxHash3_64::oneshot(self.request.encoded()),
        }
    }

    /// Adds the batch's values to its producer's checksum.
    pub(crate) fn checksum_after(&self, before: u32) -> Result<u32, Failure> {
        match self.batch.and_then(|batch| batch.header.append.as_ref()?.producer.as_ref()) {
            Some(sums) => Ok(join_crc32c(before, sums.values_crc32c, sums.values_bytes)),
            None => checksum_after(before, &self.request),
        }
    }

    /// Parses the entry of a batch with no header.
    pub fn parse(body: &'a [u8]) -> Result<Self, UnknownEntryKind> {
        let unknown = || UnknownEntryKind { kind: body.first().copied() };
        if body.len() < APPEND_PREFIX_BYTES
            || ![APPEND, EXTENDED_APPEND, DELIVER, RELOCATE].contains(&body[0])
        {
            return Err(unknown());
        }
        let mut rest = &body[1..];
        let timestamp_ms = rest.get_i64_le();
        let fingerprint = rest.get_u64_le();
        let request = AppendView::parse(rest).map_err(|_| unknown())?;
        Ok(Self { timestamp_ms, fingerprint, request, batch: None })
    }

    /// The body of an append of either generation, or a copy with the stamp `now_ms` if its own stamp is off by more than `tolerance_ms`.
    pub fn stamped_near(body: Bytes, now_ms: i64, tolerance_ms: u64) -> Bytes {
        if timestamp_of(&body).abs_diff(now_ms) <= tolerance_ms {
            return body;
        }
        let mut copy = body.to_vec();
        (&mut copy[1..]).put_i64_le(now_ms);
        copy.into()
    }

    /// The client's request inside a body that [`EntryBuffer::finish`] made.
    pub fn request_of(body: &Bytes) -> Bytes {
        body.slice(APPEND_PREFIX_BYTES..)
    }
}
