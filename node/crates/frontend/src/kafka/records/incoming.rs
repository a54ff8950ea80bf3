//! A producer's batch, checked and turned into our records.

use bytes::{Buf, Bytes};
use prost::encoding::decode_varint;
use raftlog_broker::types::{BatchWriter, TIME_HEADER};
use raftlog_proto::{TOMBSTONE_HEADER, limits};

use crate::kafka::codes::{Code, KafkaError};
use crate::kafka::compression::Codec;
use crate::kafka::configs::Rules;
use crate::kafka::ordering::EpochProducer;
use crate::kafka::records::{
    AFTER_CHECKSUM, AFTER_LENGTH, CODEC_BITS, EMPTY_KEY_HEADER, HEADER_BYTES, MAGIC, NO_TIME,
    NULL_PREFIX, RECORD_GROWTH_BYTES, TRANSACTION_BITS,
};
use crate::kafka::wire::Malformed;
use crate::system_headers::{SYSTEM_PREFIX, USER_PREFIX};

impl From<Malformed> for KafkaError {
    fn from(malformed: Malformed) -> Self {
        Self::new(Code::InvalidRecord, format!("the batch is malformed: {malformed}"))
    }
}

/// One batch of a produce request, with only its header read.
pub struct Incoming {
    bytes: Bytes,
    /// As it was sent.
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
        // The older formats have their number in the same place.
        if bytes.get(16).is_some_and(|&magic| magic as i8 != MAGIC) {
            let message = "only record format 2 is served, which clients have since Kafka 0.11";
            return Err(KafkaError::new(Code::UnsupportedForMessageFormat, message));
        }
        let mut header = bytes.get(..HEADER_BYTES).ok_or(Malformed("it has no header"))?;
        let (_base_offset, rest_length) = (header.get_i64(), header.get_u32() as usize);
        let (_leader_epoch, _magic, checksum) =
            (header.get_i32(), header.get_i8(), header.get_u32());
        let (attributes, last_offset_delta) = (header.get_i16(), header.get_i32());
        let (base_time_ms, _latest_ms) = (header.get_i64(), header.get_i64());
        let (id, epoch, sequence) = (header.get_i64(), header.get_i16(), header.get_i32());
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

    /// It adds the bytes that it has unpacked or built to `work_bytes`, also if it fails.
    pub fn convert(
        &self,
        rules: &Rules,
        work_bytes: &mut usize,
    ) -> Result<BatchWriter, KafkaError> {
        limits::check_size("batch", self.length, rules.max_bytes, "bytes")?;
        if raftlog_core::extend_crc32c(0, &self.bytes[AFTER_CHECKSUM..]) != self.checksum {
            return Err(KafkaError::new(Code::CorruptMessage, "the batch fails its checksum"));
        } else if self.attributes & TRANSACTION_BITS != 0 {
            return Err(KafkaError::no_transactions());
        } else if self.count <= 0 || self.last_offset_delta != self.count - 1 {
            return Err(Malformed("its count of records is not that of its offsets").into());
        }
        let (mut records, mut unpacked) = (&self.bytes[HEADER_BYTES..], Vec::new());
        if self.is_compressed() {
            let codec = Codec::ALL.get((self.attributes & CODEC_BITS) as usize - 1);
            let codec = codec.ok_or_else(|| {
                KafkaError::new(Code::UnsupportedCompressionType, "the codec is unknown")
            })?;
            let has_fitted = codec.unpack(records, limits::BATCH_BYTES, &mut unpacked);
            *work_bytes += codec.setup_bytes(records) + unpacked.len();
            if !has_fitted.map_err(|_| Malformed("it does not unpack"))? {
                return Err(KafkaError::new(
                    Code::MessageTooLarge,
                    "the batch unpacks to more than 8 MiB",
                ));
            }
            if rules.measures_unpacked {
                let length = HEADER_BYTES + unpacked.len();
                limits::check_size("batch", length, rules.max_bytes, "bytes once unpacked")?;
            }
            records = &unpacked;
        }
        // No record has fewer than seven bytes.
        let count = (self.count as usize).min(records.len() / 7);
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
        let (key, value) = (take_nullable(record)?, take_nullable(record)?);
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
