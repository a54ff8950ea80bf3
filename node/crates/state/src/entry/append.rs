//! The body of an entry that holds one batch: an append, a delivery or a relocation.
//!
//! ```text
//! kind (1) | timestamp (8) | fingerprint (8) | AppendRequest
//! ```

use bytes::{Buf, BufMut, Bytes};
use raftlog_core::PartitionId;
use raftlog_proto::limits;

use crate::entry::batch::{AppendView, PARTITION_ID};
use crate::entry::kind::{APPEND, DELIVER, EXTENDED_APPEND, RELOCATE, UnknownEntryKind};

const APPEND_PREFIX_BYTES: usize = 17;
/// The most that [`EntryBuffer::tie_to`] adds.
const PARTITION_ID_BYTES: usize = 7;

/// A request as it arrives, with room in front to become an entry's body without a copy.
pub struct EntryBuffer(Vec<u8>);

impl EntryBuffer {
    pub fn with_capacity(request_bytes: usize) -> Self {
        let mut body = Vec::with_capacity(APPEND_PREFIX_BYTES + request_bytes + PARTITION_ID_BYTES);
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

/// A parsed batch, from such an entry or from a transaction.
pub struct AppendCommand<'a> {
    /// The leader's clock when the request arrived.
    pub timestamp_ms: i64,
    /// A hash of the records, which tells a retry from other records under the same sequence.
    pub fingerprint: u64,
    pub request: AppendView<'a>,
}

impl<'a> AppendCommand<'a> {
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
        Ok(Self { timestamp_ms, fingerprint, request })
    }

    /// The body, or a copy with the stamp `now_ms` if its own stamp is off by more than `tolerance_ms`.
    pub fn stamped_near(body: Bytes, now_ms: i64, tolerance_ms: u64) -> Bytes {
        let stamp_ms = (&body[1..]).get_i64_le();
        if stamp_ms.abs_diff(now_ms) <= tolerance_ms {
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
