//! Opens a payload, and packs one anew. No other code unpacks what is stored.

use std::borrow::Cow;

use raftlog_core::Offset;
use raftlog_proto::Failure;

use crate::entry::batch::kafka::{self, malformed};
use crate::entry::batch::summary::Summary;
use crate::entry::record_writer::field_bytes;
use crate::entry::records::RecordsWriter;
use crate::stored::{Codec, PayloadSummary};

/// A batch's records as they are stored, and what is known of them.
pub struct Payload<'a> {
    pub summary: PayloadSummary,
    pub bytes: Cow<'a, [u8]>,
}

impl PayloadSummary {
    /// What the codec has packed: all of the payload, or all but a Kafka batch's header.
    fn packed_part<'a>(&self, payload: &'a [u8]) -> &'a [u8] {
        let start = if self.is_kafka { kafka::HEADER_BYTES } else { 0 };
        payload.get(start..).unwrap_or_default()
    }

    /// The most memory that [`Payload::open`] takes. Zero if it only borrows the payload.
    pub fn bytes_to_open(&self) -> usize {
        self.codec().setup_bytes() + self.unpacked_bytes as usize + self.converted_bytes as usize
    }
}

impl<'a> Payload<'a> {
    /// A plain payload of stored records. `first` is their batch's first offset.
    pub fn of_records(
        first: Offset,
        records: &[(Offset, &[u8])],
        has_system_headers: bool,
    ) -> Result<Self, Failure> {
        let mut summary = Summary::of_stored(has_system_headers);
        let mut bytes =
            Vec::with_capacity(records.iter().map(|(_, record)| field_bytes(record.len())).sum());
        let mut writer = RecordsWriter::new(first, &mut bytes);
        for &(offset, record) in records {
            summary.add_at(offset.0 - first.0, record)?;
            writer.add(offset, record);
        }
        Ok(Self { summary: summary.finish().0, bytes: bytes.into() })
    }

    /// Packs a plain payload of the API's records, unless that saves nothing.
    pub fn packed(self, codec: Codec) -> Self {
        if codec == Codec::None {
            return self;
        }
        let mut packed = Vec::new();
        codec.pack(&self.bytes, &mut packed);
        if packed.len() >= self.bytes.len() {
            return self;
        }
        let unpacked_bytes = self.bytes.len() as u32;
        let summary = PayloadSummary { codec: codec.into(), unpacked_bytes, ..self.summary };
        Self { summary, bytes: packed.into() }
    }

    fn unpacked(&self) -> Result<Cow<'_, [u8]>, Failure> {
        let codec = self.summary.codec();
        let packed = self.summary.packed_part(&self.bytes);
        if codec == Codec::None {
            return Ok(packed.into());
        }
        let unpacked = codec.unpack(packed, self.summary.unpacked_bytes as usize);
        unpacked
            .ok()
            .flatten()
            .map(|unpacked| unpacked.bytes.into())
            .ok_or_else(|| malformed("it does not unpack"))
    }

    /// The records, in the form that [`Records`](crate::entry::records::Records) reads.
    pub fn open(&self) -> Result<Cow<'_, [u8]>, Failure> {
        let unpacked = self.unpacked()?;
        if !self.summary.is_kafka {
            return Ok(unpacked);
        }
        let (header, _) = kafka::Header::parse(&self.bytes)?;
        let mut fields = Vec::with_capacity(self.summary.converted_bytes as usize);
        let mut writer = RecordsWriter::new(Offset(0), &mut fields);
        let mut converted = Vec::new();
        let mut rest = &unpacked[..];
        while !rest.is_empty() {
            let record = kafka::Record::take(&mut rest)?;
            record.convert(&header, &mut converted)?;
            writer.add(Offset(record.offset_delta as u64), &converted);
        }
        Ok(fields.into())
    }

    /// The payload with only these of its records, in the same format and codec. The arguments are as for
    /// [`Self::of_records`].
    pub fn retaining(
        &self,
        first: Offset,
        kept: &[(Offset, &[u8])],
        has_system_headers: bool,
    ) -> Result<Payload<'static>, Failure> {
        let plain = Payload::of_records(first, kept, has_system_headers)?;
        if !self.summary.is_kafka {
            return Ok(plain.packed(self.summary.codec()));
        }
        let Payload { summary, bytes: converted } = plain;
        let converted_bytes = converted.len() as u32;
        drop(converted);

        let (mut header, _) = kafka::Header::parse(&self.bytes)?;
        header.record_count = kept.len() as i32;
        header.latest_time_ms = summary.latest_event_time_ms.unwrap_or(header.latest_time_ms);
        let unpacked = self.unpacked()?;
        let mut rest = &unpacked[..];
        let mut records = Vec::new();
        let mut deltas = kept.iter().map(|(offset, _)| (offset.0 - first.0) as i32).peekable();
        while deltas.peek().is_some() {
            let record = kafka::Record::take(&mut rest)?;
            if deltas.next_if_eq(&record.offset_delta).is_some() {
                record.put(&mut records);
            }
        }
        let summary = PayloadSummary { converted_bytes, ..summary };
        Ok(Payload::of_kafka_records(header, &records, self.summary.codec(), summary))
    }

    /// Packs a Kafka batch. `summary` is that of its records, with their size once converted.
    pub fn of_kafka_records(
        header: kafka::Header,
        records: &[u8],
        codec: Codec,
        summary: PayloadSummary,
    ) -> Self {
        Self::of_kafka_batch(header.pack(records, codec).into(), codec, records.len(), summary)
    }

    /// As [`Self::of_kafka_records`], for a batch that is packed already.
    pub fn of_kafka_batch(
        bytes: Cow<'a, [u8]>,
        codec: Codec,
        unpacked_bytes: usize,
        summary: PayloadSummary,
    ) -> Self {
        let unpacked_bytes = if codec == Codec::None { 0 } else { unpacked_bytes as u32 };
        let summary =
            PayloadSummary { is_kafka: true, codec: codec.into(), unpacked_bytes, ..summary };
        Self { summary, bytes }
    }
}
