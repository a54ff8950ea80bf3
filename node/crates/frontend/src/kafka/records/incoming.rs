//! Checks a producer's batch. No other node, and no Kafka consumer's fetch, opens it again.
//!
//! That takes two steps. Reading the header is cheap, and tells whose batch it is. Checking the records may unpack
//! megabytes, and so may have to wait for a turn on another thread.

use std::borrow::Cow;

use bytes::Bytes;
use raftlog_broker::KafkaPayload;
use raftlog_broker::types::kafka_batch::{
    ABSENT, APPEND_TIME_BIT, HEADER_BYTES, Header, MAGIC, MAGIC_POSITION, Record,
    has_valid_checksum, malformed,
};
use raftlog_broker::types::{
    BatchProducer, Codec, MAX_KEY_BYTES, Payload, PayloadSummary, Summary, record_field_bytes,
};
use raftlog_proto::limits;
use raftlog_runtime::budgets::UnpackBudget;

use crate::kafka::codes::{Code, KafkaError};
use crate::kafka::configs::Rules;
use crate::kafka::ordering::EpochProducer;

/// The bits for a transaction's records, and for its end.
const TRANSACTION_BITS: i16 = 0x30;
/// A batch does not say what it unpacks to. Memory is first reserved for so many times its size.
const LIKELY_RATIO: usize = 20;
const MIN_GUESS_BYTES: usize = 64 << 10;

/// One batch of a produce request, with only its header read.
pub struct Incoming {
    bytes: Bytes,
    /// The batch's length as it was sent. `bytes` may be shorter.
    length: usize,
    header: Header,
    pub producer: Option<EpochProducer>,
}

/// What going through a batch's records has found.
struct CheckedRecords {
    /// The header that the batch is stored with.
    header: Header,
    summary: PayloadSummary,
    sums: BatchProducer,
    /// The records are canonical, and their offsets count up from zero, as nearly all clients have them.
    is_regular: bool,
}

impl Incoming {
    /// Of a batch whose `length` is beyond any topic's limit, `bytes` need hold only the header.
    pub fn new(bytes: Bytes, length: usize) -> Result<Self, KafkaError> {
        if bytes.get(MAGIC_POSITION).is_some_and(|&magic| magic as i8 != MAGIC) {
            let message = "only record format 2 is served, which clients have since Kafka 0.11";
            return Err(KafkaError::new(Code::UnsupportedForMessageFormat, message));
        }
        let (header, claimed_length) = Header::parse(&bytes)?;
        if claimed_length != length {
            return Err(malformed("a partition's records must be exactly one batch").into());
        }
        let Header { producer_id, producer_epoch, base_sequence, .. } = header;
        let producer =
            match (producer_id.try_into(), producer_epoch.try_into(), base_sequence.try_into()) {
                (Ok(id), Ok(epoch), Ok(sequence)) => Some(EpochProducer { id, epoch, sequence }),
                (Ok(_), ..) => {
                    return Err(malformed("it has a producer, and no epoch or sequence").into());
                }
                (Err(_), ..) => None,
            };
        Ok(Self { bytes, length, header, producer })
    }

    /// Whether checking the batch unpacks or packs it, and so may block.
    pub fn needs_a_codec(&self, rules: &Rules) -> bool {
        self.header.codec() != Some(Codec::None)
            || rules.codec.is_some_and(|codec| codec != Codec::None)
    }

    /// Adds the bytes that were unpacked or gone through to `work_bytes`, even if the batch is then refused.
    pub fn check(
        &self,
        rules: &Rules,
        unpacking: &UnpackBudget,
        work_bytes: &mut usize,
    ) -> Result<KafkaPayload, KafkaError> {
        let codec = self.check_header(rules)?;
        let packed = &self.bytes[HEADER_BYTES..];
        // The records may be made regular, and then packed anew.
        let reserve_for =
            |unpacked_bytes: usize| unpacking.reserve(3 * unpacked_bytes + codec.setup_bytes());
        if codec == Codec::None {
            let _memory = self.needs_a_codec(rules).then(|| reserve_for(packed.len()));
            *work_bytes += packed.len();
            let is_portable = true;
            return self.to_payload(rules, codec, packed, is_portable);
        }
        let guess = (LIKELY_RATIO * packed.len()).clamp(MIN_GUESS_BYTES, limits::BATCH_BYTES);
        let retry = (guess < limits::BATCH_BYTES).then_some(limits::BATCH_BYTES);
        for limit in std::iter::once(guess).chain(retry) {
            let _memory = reserve_for(limit);
            let unpacked = codec.unpack(packed, limit);
            let unpacked_bytes =
                if let Ok(Some(records)) = &unpacked { records.bytes.len() } else { limit };
            *work_bytes += codec.setup_bytes() + unpacked_bytes;
            if let Some(records) = unpacked.map_err(|_| malformed("it does not unpack"))? {
                return self.to_payload(rules, codec, &records.bytes, records.is_portable);
            }
        }
        Err(KafkaError::new(Code::MessageTooLarge, "the batch unpacks to more than 8 MiB"))
    }

    fn check_header(&self, rules: &Rules) -> Result<Codec, KafkaError> {
        let Header { attributes, record_count, last_offset_delta, .. } = self.header;
        limits::check_size("batch", self.length, rules.max_bytes, "bytes")?;
        if !has_valid_checksum(&self.bytes) {
            return Err(KafkaError::new(Code::CorruptMessage, "the batch fails its checksum"));
        } else if attributes & TRANSACTION_BITS != 0 {
            return Err(KafkaError::no_transactions());
        } else if record_count <= 0 || last_offset_delta != record_count - 1 {
            return Err(malformed("its count of records is not that of its offsets").into());
        }
        self.header.codec().ok_or_else(|| {
            KafkaError::new(Code::UnsupportedCompressionType, "the codec is unknown")
        })
    }

    /// `records` are the batch's, unpacked. The batch is packed anew only if it cannot be stored as it is.
    fn to_payload(
        &self,
        rules: &Rules,
        codec: Codec,
        records: &[u8],
        is_portable: bool,
    ) -> Result<KafkaPayload, KafkaError> {
        let CheckedRecords { header, summary, sums, is_regular } =
            self.check_records(rules, codec, records)?;
        let stored_codec = rules.codec.unwrap_or(codec);
        if stored_codec == codec && is_regular && is_portable {
            let summary =
                Payload::of_kafka_batch(self.bytes[..].into(), codec, records.len(), summary)
                    .summary;
            return Ok(KafkaPayload { bytes: self.with_header(header), summary, sums });
        }
        let records =
            if is_regular { Cow::Borrowed(records) } else { made_regular(records)?.into() };
        let Payload { summary, bytes } =
            Payload::of_kafka_records(header, &records, stored_codec, summary);
        limits::check_size("batch", bytes.len(), rules.max_bytes, "bytes in its topic's codec")?;
        Ok(KafkaPayload { bytes: bytes.into_owned().into(), summary, sums })
    }

    fn with_header(&self, header: Header) -> Bytes {
        if header == self.header {
            return self.bytes.clone();
        }
        let mut batch = self.bytes.to_vec();
        header.write(&mut batch);
        batch.into()
    }

    fn check_records(
        &self,
        rules: &Rules,
        codec: Codec,
        mut records: &[u8],
    ) -> Result<CheckedRecords, KafkaError> {
        let time_bit = if rules.uses_append_time { APPEND_TIME_BIT } else { 0 };
        let mut header =
            Header { attributes: codec as i16 | time_bit, latest_time_ms: i64::MIN, ..self.header };
        let mut summary = Summary::new(self.producer.is_some());
        let mut is_regular = true;
        let mut converted = Vec::new();
        let mut converted_bytes = 0;
        for offset_delta in 0..header.record_count {
            let record = Record::take(&mut records)?;
            let has_key = record.convert(&header, &mut converted)?;
            let time_ms = record.time_ms(&header);
            rules.check_record(has_key, Some(time_ms).filter(|&time_ms| time_ms != ABSENT))?;
            summary.add(&converted)?.check(MAX_KEY_BYTES)?;
            converted_bytes += record_field_bytes(converted.len());
            limits::check_size("batch", converted_bytes, limits::BATCH_BYTES, "bytes")?;
            is_regular &= record.is_canonical && record.offset_delta == offset_delta;
            header.latest_time_ms = header.latest_time_ms.max(time_ms);
        }
        if !records.is_empty() {
            return Err(malformed("it has more records than it says").into());
        }
        let (summary, sums) = summary.finish();
        let summary = PayloadSummary { converted_bytes: converted_bytes as u32, ..summary };
        Ok(CheckedRecords { header, summary, sums, is_regular })
    }
}

fn made_regular(mut records: &[u8]) -> Result<Vec<u8>, KafkaError> {
    let mut regular = Vec::with_capacity(records.len());
    let mut offset_delta = 0;
    while !records.is_empty() {
        let mut record = Record::take(&mut records)?;
        record.offset_delta = offset_delta;
        record.put(&mut regular);
        offset_delta += 1;
    }
    Ok(regular)
}
