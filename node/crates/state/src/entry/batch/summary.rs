//! Goes through a batch's records once, and notes all that a header must say of them.

use std::hash::Hasher;

use bytes::{Buf, BufMut};
use prost::encoding::{decode_varint, encode_varint};
use raftlog_core::{KeyHash, Offset};
use raftlog_proto::{Failure, KEY_HEADER, limits};
use twox_hash::XxHash3_64;

use crate::entry::batch::values_checksum::ValuesChecksum;
use crate::entry::request::RecordView;
use crate::entry::system_headers::time_in;
use crate::stored::{BatchProducer, PayloadSummary};

/// What each part of a record is hashed under. Fingerprints are stored, so these never change.
#[derive(Clone, Copy)]
enum RecordPart {
    Value = 1,
    Key = 2,
    Tag = 3,
    HeaderName = 4,
    HeaderValue = 5,
}

/// What only a batch with a producer needs.
struct ProducerSums {
    /// It is taken over the records' parts and not their encoding. So a retry from another protobuf library,
    /// or in another codec, is still a retry.
    fingerprint: XxHash3_64,
    values: ValuesChecksum,
    values_bytes: usize,
}

pub struct Summary {
    payload: PayloadSummary,
    key_hashes: Vec<u8>,
    /// Counted from the batch's first offset.
    last_key_offset: u64,
    has_system_headers: bool,
    producer: Option<ProducerSums>,
}

/// What the parts of a record take.
pub struct RecordSizes {
    value: usize,
    key: usize,
    tag: usize,
    headers: usize,
}

impl RecordSizes {
    /// Checks the record against the API's limits, but with this limit for its key.
    #[inline]
    pub fn check(&self, max_key_bytes: usize) -> Result<(), Failure> {
        let checked_below = 0;
        limits::check_record(self.value, checked_below, self.tag, self.headers)?;
        limits::check_size("key", self.key, max_key_bytes, "bytes")
    }
}

impl Summary {
    /// For a batch that is being appended.
    pub fn new(has_producer: bool) -> Self {
        let sums = || ProducerSums {
            fingerprint: XxHash3_64::new(),
            values: ValuesChecksum::after(0),
            values_bytes: 0,
        };
        Self { producer: has_producer.then(sums), ..Self::of_stored(true) }
    }

    /// For records that are in the log already.
    pub(super) fn of_stored(has_system_headers: bool) -> Self {
        Self {
            payload: PayloadSummary::default(),
            key_hashes: Vec::new(),
            last_key_offset: 0,
            has_system_headers,
            producer: None,
        }
    }

    /// Adds the batch's next record, which comes without a gap.
    #[inline]
    pub fn add(&mut self, record: &[u8]) -> Result<RecordSizes, Failure> {
        self.add_at(self.payload.record_count.into(), record)
    }

    /// `offset` is counted from the batch's first.
    #[inline]
    pub(super) fn add_at(&mut self, offset: u64, record: &[u8]) -> Result<RecordSizes, Failure> {
        let mut headers = 0;
        let mut event_time_ms = None;
        let RecordView { value, key, tag } = RecordView::parse(record, |name, value| {
            headers += limits::header_bytes(name.len(), value.len());
            self.absorb(RecordPart::HeaderName, name.as_bytes());
            self.absorb(RecordPart::HeaderValue, value);
            event_time_ms = time_in(name, value).or(event_time_ms);
            if name == KEY_HEADER && self.has_system_headers {
                self.add_key(offset, value);
            }
        })?;
        self.add_key(offset, key);
        for (kind, part) in [(RecordPart::Key, key), (RecordPart::Tag, tag.as_bytes())] {
            if !part.is_empty() {
                self.absorb(kind, part);
            }
        }
        self.absorb(RecordPart::Value, value);
        if let Some(producer) = &mut self.producer {
            producer.values.add(value);
            producer.values_bytes += size_of::<u32>() + value.len();
        }
        self.payload.record_count += 1;
        self.payload.lacks_event_time |= event_time_ms.is_none();
        self.payload.latest_event_time_ms = self.payload.latest_event_time_ms.max(event_time_ms);
        Ok(RecordSizes { value: value.len(), key: key.len(), tag: tag.len(), headers })
    }

    #[inline]
    fn absorb(&mut self, kind: RecordPart, part: &[u8]) {
        if let Some(ProducerSums { fingerprint, .. }) = &mut self.producer {
            fingerprint.write(&(part.len() as u32 | (kind as u32) << 24).to_le_bytes());
            fingerprint.write(part);
        }
    }

    #[inline]
    fn add_key(&mut self, offset: u64, key: &[u8]) {
        if !key.is_empty() {
            encode_varint(offset - self.last_key_offset, &mut self.key_hashes);
            self.key_hashes.put_u32_le(KeyHash::of(key).0);
            self.last_key_offset = offset;
        }
    }

    /// The summary of a plain payload, and the producer's sums with no id or sequence.
    pub fn finish(self) -> (PayloadSummary, BatchProducer) {
        let producer = self.producer.map(|sums| BatchProducer {
            fingerprint: sums.fingerprint.finish(),
            values_crc32c: sums.values.get(),
            values_bytes: sums.values_bytes as u32,
            ..BatchProducer::default()
        });
        let mut payload = self.payload;
        payload.key_hashes = self.key_hashes.into();
        payload.lacks_event_time &= payload.latest_event_time_ms.is_some();
        (payload, producer.unwrap_or_default())
    }
}

impl BatchProducer {
    /// Takes over what [`Summary::finish`] has found.
    pub fn add_sums(&mut self, sums: &Self) {
        self.fingerprint = sums.fingerprint;
        self.values_crc32c = sums.values_crc32c;
        self.values_bytes = sums.values_bytes;
    }
}

impl PayloadSummary {
    /// Each key's hash, with its record's offset. `first` is the batch's first offset.
    pub fn keys(&self, first: Offset) -> impl Iterator<Item = (Offset, KeyHash)> {
        let mut rest = &self.key_hashes[..];
        let mut offset = first;
        std::iter::from_fn(move || {
            if rest.is_empty() {
                return None;
            }
            offset = offset.plus(decode_varint(&mut rest).ok()? as u32);
            Some((offset, KeyHash(rest.try_get_u32_le().ok()?)))
        })
    }
}
