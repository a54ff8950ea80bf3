//! Builds the `AppendRequest` of a batch that arrived in another protocol, in an entry's own buffer.

use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint};
use raftlog_core::PartitionId;
use raftlog_proto::v1::AppendRequest;
use raftlog_proto::{Failure, limits};

use crate::entry::append::EntryBuffer;
use crate::entry::batch::{EPOCH, MESSAGE_IDS, MessageId, PARTITION_ID, ProducerView};

/// The numbers of the API's fields.
mod field {
    pub(super) const REQUEST_TOPIC: u32 = 1;
    pub(super) const REQUEST_RECORD: u32 = 2;
    pub(super) const REQUEST_PRODUCER: u32 = 3;
    pub(super) const RECORD_VALUE: u32 = 1;
    pub(super) const RECORD_KEY: u32 = 2;
    pub(super) const RECORD_HEADER: u32 = 4;
    pub(super) const HEADER_NAME: u32 = 1;
    pub(super) const HEADER_VALUE: u32 = 2;
    pub(super) const PRODUCER_ID: u32 = 1;
    pub(super) const PRODUCER_SEQUENCE: u32 = 2;
}

/// Room for the partition and the producer, which come after the records.
const TRAILER_BYTES: usize = 384;

pub struct BatchWriter {
    buffer: EntryBuffer,
    /// The encoded headers of the next record.
    headers: Vec<u8>,
}

/// What a field with a number below 16 takes.
fn field_bytes(length: usize) -> usize {
    1 + encoded_len_varint(length as u64) + length
}

fn begin_field(out: &mut Vec<u8>, number: u32, length: usize) {
    encode_key(number, WireType::LengthDelimited, out);
    encode_varint(length as u64, out);
}

fn put_bytes(out: &mut Vec<u8>, number: u32, bytes: &[u8]) {
    begin_field(out, number, bytes.len());
    out.extend_from_slice(bytes);
}

fn put_number(out: &mut Vec<u8>, number: u32, value: u64) {
    encode_key(number, WireType::Varint, out);
    encode_varint(value, out);
}

/// A request whose records have these message ids.
pub fn with_message_ids(request: &AppendRequest, ids: &[MessageId]) -> EntryBuffer {
    let ids = Vec::from_iter(ids.iter().flat_map(|id| id.to_le_bytes()));
    let mut buffer = EntryBuffer::with_capacity(request.encoded_len() + field_bytes(ids.len()) + 1);
    request.encode(buffer.bytes_mut()).expect("a vector always has room");
    put_bytes(buffer.bytes_mut(), MESSAGE_IDS as u32, &ids);
    buffer
}

impl BatchWriter {
    pub fn with_capacity(bytes: usize) -> Self {
        let buffer = EntryBuffer::with_capacity(bytes.min(limits::BATCH_BYTES) + TRAILER_BYTES);
        Self { buffer, headers: Vec::new() }
    }

    pub fn bytes(&self) -> usize {
        self.buffer.request().len()
    }

    /// Gives the next record a header, whose name is `prefix` followed by `name`.
    pub fn header(&mut self, prefix: &str, name: &str, value: &[u8]) -> Result<(), Failure> {
        let name_bytes = prefix.len() + name.len();
        let length = field_bytes(name_bytes) + field_bytes(value.len());
        self.check_room(length)?;
        begin_field(&mut self.headers, field::RECORD_HEADER, length);
        begin_field(&mut self.headers, field::HEADER_NAME, name_bytes);
        self.headers.extend_from_slice(prefix.as_bytes());
        self.headers.extend_from_slice(name.as_bytes());
        put_bytes(&mut self.headers, field::HEADER_VALUE, value);
        Ok(())
    }

    pub fn record(&mut self, key: &[u8], value: &[u8]) -> Result<(), Failure> {
        let fields = [(field::RECORD_VALUE, value), (field::RECORD_KEY, key)];
        let present = || fields.into_iter().filter(|(_, bytes)| !bytes.is_empty());
        let length: usize = present().map(|(_, bytes)| field_bytes(bytes.len())).sum();
        self.check_room(length)?;
        let out = self.buffer.bytes_mut();
        begin_field(out, field::REQUEST_RECORD, length + self.headers.len());
        for (number, bytes) in present() {
            put_bytes(out, number, bytes);
        }
        out.append(&mut self.headers);
        Ok(())
    }

    fn check_room(&self, more: usize) -> Result<(), Failure> {
        let bytes = self.bytes() + self.headers.len() + more;
        limits::check_size("batch", bytes, limits::BATCH_BYTES, "bytes")
    }

    pub fn finish(
        mut self,
        partition: &str,
        partition_id: PartitionId,
        producer: Option<ProducerView<'_>>,
    ) -> EntryBuffer {
        let out = self.buffer.bytes_mut();
        put_bytes(out, field::REQUEST_TOPIC, partition.as_bytes());
        put_number(out, PARTITION_ID as u32, partition_id.0.into());
        if let Some(ProducerView { id, sequence, epoch }) = producer {
            let mut encoded = Vec::new();
            put_bytes(&mut encoded, field::PRODUCER_ID, id.as_bytes());
            put_number(&mut encoded, field::PRODUCER_SEQUENCE, sequence);
            if let Some(epoch) = epoch {
                put_number(&mut encoded, EPOCH as u32, epoch.into());
            }
            put_bytes(out, field::REQUEST_PRODUCER, &encoded);
        }
        self.buffer
    }
}
