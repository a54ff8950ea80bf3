//! Checks a producer's batch, and converts it to the log's records.
//!
//! That takes two steps. Reading the header is cheap, and tells whose batch it is. Converting may unpack
//! megabytes, and so may have to wait for a turn on another thread.

use bytes::{Buf, Bytes};
use prost::encoding::decode_varint;
use raftlog_broker::types::{BatchWriter, TIME_HEADER};
use raftlog_proto::{TOMBSTONE_HEADER, limits};

use crate::kafka::codes::{Code, KafkaError};
use crate::kafka::compression::Codec;
use crate::kafka::configs::Rules;
use crate::kafka::ordering::EpochProducer;
use crate::kafka::records::{
    AFTER_LENGTH, CODEC_BITS, EMPTY_KEY_HEADER, HEADER_BYTES, MAGIC, MAGIC_POSITION, NO_TIME,
    NULL_PREFIX, RECORD_GROWTH_BYTES, TRANSACTION_BITS, checksum_of,
};
use crate::kafka::wire::Malformed;
use crate::system_headers::{SYSTEM_PREFIX, USER_PREFIX};

/// No record of Kafka's is shorter.
const MIN_RECORD_BYTES: usize = 7;

impl From<Malformed> for KafkaError {
    fn from(malformed: Malformed) -> Self {
        Self::new(Code::InvalidRecord, format!("the batch is malformed: {malformed}"))
    }
}

/// One batch of a produce request, with only its header read.
pub struct Incoming {
    bytes: Bytes,
    /// The batch's length as it was sent. `bytes` may be shorter.
    length: usize,
    checksum: u32,
    attributes: i16,
    last_offset_delta: i32,
    base_time_ms: i64,
    pub producer: Option<EpochProducer>,
    count: i32,
}

impl Incoming {
    /// Of a batch whose `length` is beyond any topic's limit, `bytes` need hold only the header.
    pub fn new(bytes: Bytes, length: usize) -> Result<Self, KafkaError> {
        if bytes.get(MAGIC_POSITION).is_some_and(|&magic| magic as i8 != MAGIC) {
            let message = "only record format 2 is served, which clients have since Kafka 0.11";
            return Err(KafkaError::new(Code::UnsupportedForMessageFormat, message));
        }
        let mut header = bytes.get(..HEADER_BYTES).ok_or(Malformed("it has no header"))?;
        let _base_offset = header.get_i64();
        let rest_length = header.get_u32() as usize;
        let _leader_epoch = header.get_i32();
        let _magic = header.get_i8();
        let checksum = header.get_u32();
        let attributes = header.get_i16();
        let last_offset_delta = header.get_i32();
        let base_time_ms = header.get_i64();
        let _latest_ms = header.get_i64();
        let id = header.get_i64();
        let epoch = header.get_i16();
        let sequence = header.get_i32();
        let count = header.get_i32();
        if AFTER_LENGTH + rest_length != length {
            return Err(Malformed("a partition's records must be exactly one batch").into());
        }
        let producer = match (u64::try_from(id), u32::try_from(epoch), u32::try_from(sequence)) {
            (Ok(id), Ok(epoch), Ok(sequence)) => Some(EpochProducer { id, epoch, sequence }),
            (Ok(_), ..) => {
                return Err(Malformed("it has a producer, and no epoch or sequence").into());
            }
            (Err(_), ..) => None,
        };
        Ok(Self {
            bytes,
            length,
            checksum,
            attributes,
            last_offset_delta,
            base_time_ms,
            producer,
            count,
        })
    }

    pub fn is_compressed(&self) -> bool {
        self.attributes & CODEC_BITS != 0
    }

    /// Adds the bytes that were unpacked or built to `work_bytes`, even if the batch is then refused.
    pub fn convert(
        &self,
        rules: &Rules,
        work_bytes: &mut usize,
    ) -> Result<BatchWriter, KafkaError> {
        limits::check_size("batch", self.length, rules.max_bytes, "bytes")?;
        if checksum_of(&self.bytes) != self.checksum {
            return Err(KafkaError::new(Code::CorruptMessage, "the batch fails its checksum"));
        } else if self.attributes & TRANSACTION_BITS != 0 {
            return Err(KafkaError::no_transactions());
        } else if self.count <= 0 || self.last_offset_delta != self.count - 1 {
            return Err(Malformed("its count of records is not that of its offsets").into());
        }
        let mut records = &self.bytes[HEADER_BYTES..];
        let unpacked;
        if self.is_compressed() {
            unpacked = self.unpack(records, rules, work_bytes)?;
            records = &unpacked;
        }
        let count = (self.count as usize).min(records.len() / MIN_RECORD_BYTES);
        let mut writer = BatchWriter::with_capacity(records.len() + count * RECORD_GROWTH_BYTES);
        let converted =
            (0..self.count).try_for_each(|_| self.convert_record(rules, &mut records, &mut writer));
        *work_bytes += writer.bytes();
        converted?;
        if records.is_empty() {
            Ok(writer)
        } else {
            Err(Malformed("it has more records than it says").into())
        }
    }

    fn unpack(
        &self,
        packed: &[u8],
        rules: &Rules,
        work_bytes: &mut usize,
    ) -> Result<Vec<u8>, KafkaError> {
        let Some(codec) = Codec::ALL.get((self.attributes & CODEC_BITS) as usize - 1) else {
            return Err(KafkaError::new(Code::UnsupportedCompressionType, "the codec is unknown"));
        };
        let mut unpacked = Vec::new();
        let has_fitted = codec.unpack(packed, limits::BATCH_BYTES, &mut unpacked);
        *work_bytes += codec.setup_bytes(packed) + unpacked.len();
        if !has_fitted.map_err(|_| Malformed("it does not unpack"))? {
            let message = "the batch unpacks to more than 8 MiB";
            return Err(KafkaError::new(Code::MessageTooLarge, message));
        }
        if rules.measures_unpacked {
            let length = HEADER_BYTES + unpacked.len();
            limits::check_size("batch", length, rules.max_bytes, "bytes once unpacked")?;
        }
        Ok(unpacked)
    }

    /// Takes the next record off `records`.
    fn convert_record(
        &self,
        rules: &Rules,
        records: &mut &[u8],
        writer: &mut BatchWriter,
    ) -> Result<(), KafkaError> {
        let record = &mut take_nullable(records)?.unwrap_or_default();
        let _attributes = record.try_get_i8().map_err(Malformed::from)?;
        let time_ms = self.base_time_ms.wrapping_add(take_varint(record)?);
        let _offset_delta = take_varint(record)?;
        let key = take_nullable(record)?;
        let value = take_nullable(record)?;
        let header_count =
            u32::try_from(take_varint(record)?).map_err(|_| Malformed("a count is negative"))?;
        for _ in 0..header_count {
            let name = take_nullable(record)?.and_then(|name| str::from_utf8(name).ok());
            let name = name.ok_or(Malformed("a header's name is not UTF-8"))?;
            match take_nullable(record)? {
                None => writer.header(NULL_PREFIX, name, b"")?,
                Some(value) if name.starts_with(SYSTEM_PREFIX) => {
                    writer.header(USER_PREFIX, name, value)?
                }
                Some(value) => writer.header("", name, value)?,
            }
        }
        if !record.is_empty() {
            return Err(Malformed("a record is longer than its fields").into());
        }
        if rules.needs_keys && key.is_none() {
            let message = "a record of a compacted topic must have a key";
            return Err(KafkaError::new(Code::InvalidRecord, message));
        }
        if !rules.uses_append_time {
            if time_ms != NO_TIME && !rules.times_ms.contains(&time_ms) {
                let message = format!("the timestamp {time_ms} is not in {:?}", rules.times_ms);
                return Err(KafkaError::new(Code::InvalidTimestamp, message));
            }
            writer.header("", TIME_HEADER, itoa::Buffer::new().format(time_ms).as_bytes())?;
        }
        if key.is_some_and(<[u8]>::is_empty) {
            writer.header("", EMPTY_KEY_HEADER, b"")?;
        }
        if value.is_none() {
            writer.header("", TOMBSTONE_HEADER, b"")?;
        }
        Ok(writer.record(key.unwrap_or_default(), value.unwrap_or_default())?)
    }
}

fn take_varint(rest: &mut &[u8]) -> Result<i64, Malformed> {
    let zigzag = decode_varint(rest).map_err(|_| Malformed("a number is cut short or too long"))?;
    Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

fn take_nullable<'a>(rest: &mut &'a [u8]) -> Result<Option<&'a [u8]>, Malformed> {
    let Ok(length) = usize::try_from(take_varint(rest)?) else { return Ok(None) };
    rest.split_off(..length).map(Some).ok_or(Malformed("a field is longer than what is left"))
}
