//! Kafka's record batch, of format 2, and what each of its records is as one of the API's.
//!
//! A Kafka consumer must get exactly the record that was produced, also where the batch is not passed on whole.
//! So what a Kafka record has and ours lacks goes in system headers:
//!
//! | In Kafka | In the API |
//! | --- | --- |
//! | The event time | `raftlog:time` |
//! | A null value | `raftlog:tombstone` |
//! | A key that is empty and not null | `raftlog:empty-key` |
//! | A header NAME with a null value | `raftlog:null:NAME` |
//! | A header NAME that begins with `raftlog:` | `raftlog:user:NAME` |
//!
//! Stored batches go to consumers unopened, so the parser refuses or points out all that a consumer would misread.

use bytes::{Buf, BufMut};
use prost::encoding::{decode_varint, encode_varint, encoded_len_varint};
use raftlog_core::crc32c_of;
use raftlog_proto::{Failure, TOMBSTONE_HEADER, limits};

use crate::entry::record_writer::{begin_record, put_header};
use crate::entry::system_headers::{
    EMPTY_KEY_HEADER, NULL_PREFIX, SYSTEM_PREFIX, TIME_HEADER, USER_PREFIX,
};
use crate::stored::Codec;

/// The number of the format. Every format has it in the same place.
pub const MAGIC: i8 = 2;
pub const MAGIC_POSITION: usize = 16;
pub const HEADER_BYTES: usize = 61;
/// A batch's length counts the bytes from here on.
const AFTER_LENGTH: usize = 12;
/// A batch's checksum covers the bytes from here on.
const AFTER_CHECKSUM: usize = 21;
const CODEC_BITS: i16 = 0x07;
/// All the batch's records have its latest time, which is the time of their append.
pub const APPEND_TIME_BIT: i16 = 0x08;
/// What stands for no time, producer or leader's epoch.
pub const ABSENT: i64 = -1;
/// A consumer reads a length or a count into 32 bits.
const MAX_INT_BYTES: usize = 5;

#[cold]
pub fn malformed(problem: &str) -> Failure {
    Failure::invalid("batch", format!("is malformed: {problem}"))
}

/// A batch's header, without its length and its checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub base_offset: i64,
    pub attributes: i16,
    pub last_offset_delta: i32,
    pub base_time_ms: i64,
    pub latest_time_ms: i64,
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub base_sequence: i32,
    pub record_count: i32,
}

impl Header {
    /// The header of a batch that no producer has sent, and that has no records yet.
    pub fn new(base_offset: i64, attributes: i16, base_time_ms: i64) -> Self {
        Self {
            base_offset,
            attributes,
            last_offset_delta: 0,
            base_time_ms,
            latest_time_ms: base_time_ms,
            producer_id: ABSENT,
            producer_epoch: ABSENT as i16,
            base_sequence: ABSENT as i32,
            record_count: 0,
        }
    }

    /// Also returns the length that the batch claims to have. `batch` may end after the header.
    pub fn parse(batch: &[u8]) -> Result<(Self, usize), Failure> {
        let mut fields = batch.get(..HEADER_BYTES).ok_or_else(|| malformed("it has no header"))?;
        let base_offset = fields.get_i64();
        let length = AFTER_LENGTH + fields.get_u32() as usize;
        fields.advance(AFTER_CHECKSUM - AFTER_LENGTH);
        let header = Self {
            base_offset,
            attributes: fields.get_i16(),
            last_offset_delta: fields.get_i32(),
            base_time_ms: fields.get_i64(),
            latest_time_ms: fields.get_i64(),
            producer_id: fields.get_i64(),
            producer_epoch: fields.get_i16(),
            base_sequence: fields.get_i32(),
            record_count: fields.get_i32(),
        };
        Ok((header, length))
    }

    /// Writes the header over the start of a whole batch, with the batch's length and checksum.
    pub fn write(&self, batch: &mut [u8]) {
        let mut fields = &mut batch[AFTER_CHECKSUM..HEADER_BYTES];
        fields.put_i16(self.attributes);
        fields.put_i32(self.last_offset_delta);
        fields.put_i64(self.base_time_ms);
        fields.put_i64(self.latest_time_ms);
        fields.put_i64(self.producer_id);
        fields.put_i16(self.producer_epoch);
        fields.put_i32(self.base_sequence);
        fields.put_i32(self.record_count);
        let checksum = crc32c_of(&batch[AFTER_CHECKSUM..]);
        let length = (batch.len() - AFTER_LENGTH) as i32;
        let leader_epoch = ABSENT as i32;
        let mut fields = &mut batch[..AFTER_CHECKSUM];
        fields.put_i64(self.base_offset);
        fields.put_i32(length);
        fields.put_i32(leader_epoch);
        fields.put_i8(MAGIC);
        fields.put_u32(checksum);
    }

    /// `None` if the codec is unknown.
    pub fn codec(&self) -> Option<Codec> {
        Codec::try_from(i32::from(self.attributes & CODEC_BITS)).ok()
    }

    pub fn has_append_time(&self) -> bool {
        self.attributes & APPEND_TIME_BIT != 0
    }

    /// A batch with this header, of these encoded records in that codec.
    pub fn pack(mut self, records: &[u8], codec: Codec) -> Vec<u8> {
        let mut batch = vec![0; HEADER_BYTES];
        codec.pack(records, &mut batch);
        self.attributes = self.attributes & !CODEC_BITS | codec as i16;
        self.write(&mut batch);
        batch
    }
}

/// `batch` is whole.
pub fn has_valid_checksum(batch: &[u8]) -> bool {
    let (before, covered) = batch.split_at(AFTER_CHECKSUM);
    before.ends_with(&crc32c_of(covered).to_be_bytes())
}

/// Gives a stored batch the offset, and perhaps the time, that it got when it was appended.
pub fn stamp(batch: &mut [u8], first_offset: i64, timestamp_ms: i64) {
    match Header::parse(batch) {
        Ok((header, _)) if header.has_append_time() => {
            // Some clients ignore the bit, and go by the base time.
            Header {
                base_offset: first_offset,
                base_time_ms: timestamp_ms,
                latest_time_ms: timestamp_ms,
                ..header
            }
            .write(batch)
        }
        // The checksum covers neither the offset nor the leader's epoch.
        _ => {
            (&mut *batch).put_i64(first_offset);
            (&mut batch[AFTER_LENGTH..]).put_i32(ABSENT as i32);
        }
    }
}

pub fn zigzag(number: i64) -> u64 {
    (number << 1 ^ number >> 63) as u64
}

#[inline]
fn take_long(rest: &mut &[u8]) -> Result<i64, Failure> {
    let zigzag = decode_varint(rest).map_err(|_| malformed("a number is cut short or too long"))?;
    Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

#[inline]
fn take_int(rest: &mut &[u8]) -> Result<i32, Failure> {
    let length_before = rest.len();
    let number = i32::try_from(take_long(rest)?).ok();
    let is_short = length_before - rest.len() <= MAX_INT_BYTES;
    number.filter(|_| is_short).ok_or_else(|| malformed("a number has more than 32 bits"))
}

#[inline]
fn take_nullable<'a>(rest: &mut &'a [u8]) -> Result<Option<&'a [u8]>, Failure> {
    let length = take_int(rest)?;
    if length == -1 {
        return Ok(None);
    }
    let field = usize::try_from(length).ok().and_then(|length| rest.split_off(..length));
    field.map(Some).ok_or_else(|| malformed("a field is longer than what is left"))
}

/// One record of a batch.
pub struct Record<'a> {
    time_delta_ms: i64,
    pub offset_delta: i32,
    /// It is encoded just as [`Self::put`] would encode it. Some clients misread an attribute, or a padded number.
    pub is_canonical: bool,
    /// The key, the value and the headers.
    content: &'a [u8],
}

impl<'a> Record<'a> {
    /// Takes the next record off a batch's unpacked records.
    #[inline]
    pub fn take(records: &mut &'a [u8]) -> Result<Self, Failure> {
        let bytes_before = records.len();
        let mut content = take_nullable(records)?.unwrap_or_default();
        let attributes =
            *content.split_off_first().ok_or_else(|| malformed("a record is empty"))?;
        let time_delta_ms = take_long(&mut content)?;
        let offset_delta = take_int(&mut content)?;
        let record = Self { time_delta_ms, offset_delta, is_canonical: false, content };
        let length = record.length();
        let is_shortest =
            bytes_before - records.len() == encoded_len_varint(zigzag(length as i64)) + length;
        Ok(Self { is_canonical: attributes == 0 && is_shortest, ..record })
    }

    /// The fields between the length and the content.
    fn numbers(&self) -> [u64; 3] {
        let attributes = 0;
        [attributes, zigzag(self.time_delta_ms), zigzag(self.offset_delta.into())]
    }

    fn length(&self) -> usize {
        self.numbers().map(encoded_len_varint).iter().sum::<usize>() + self.content.len()
    }

    /// Adds the record to a batch's unpacked records.
    pub fn put(&self, records: &mut Vec<u8>) {
        encode_varint(zigzag(self.length() as i64), records);
        self.numbers().into_iter().for_each(|number| encode_varint(number, records));
        records.extend_from_slice(self.content);
    }

    pub fn time_ms(&self, batch: &Header) -> i64 {
        batch.base_time_ms.wrapping_add(self.time_delta_ms)
    }

    /// Makes `converted` the API's record for this one. Returns whether the key is other than null.
    #[inline]
    pub fn convert(&self, batch: &Header, converted: &mut Vec<u8>) -> Result<bool, Failure> {
        let rest = &mut { self.content };
        let key = take_nullable(rest)?;
        let value = take_nullable(rest)?;
        begin_record(converted, key.unwrap_or_default(), value.unwrap_or_default());
        let header_count =
            u32::try_from(take_int(rest)?).map_err(|_| malformed("a count is negative"))?;
        for _ in 0..header_count {
            let name = take_nullable(rest)?.and_then(|name| str::from_utf8(name).ok());
            let name = name.ok_or_else(|| malformed("a header's name is not UTF-8"))?;
            match take_nullable(rest)? {
                None => put_header(converted, NULL_PREFIX, name, b""),
                Some(value) if name.starts_with(SYSTEM_PREFIX) => {
                    put_header(converted, USER_PREFIX, name, value)
                }
                Some(value) => put_header(converted, "", name, value),
            }
            // Two bytes of a null header become twenty.
            limits::check_size("batch", converted.len(), limits::BATCH_BYTES, "bytes")?;
        }
        if !rest.is_empty() {
            return Err(malformed("a record is longer than its fields"));
        }
        if !batch.has_append_time() {
            let mut digits = itoa::Buffer::new();
            put_header(converted, "", TIME_HEADER, digits.format(self.time_ms(batch)).as_bytes());
        }
        if key.is_some_and(<[u8]>::is_empty) {
            put_header(converted, "", EMPTY_KEY_HEADER, b"");
        }
        if value.is_none() {
            put_header(converted, "", TOMBSTONE_HEADER, b"");
        }
        Ok(key.is_some())
    }
}
