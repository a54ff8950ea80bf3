//! Builds the `AppendRequest` of a batch that arrived in another protocol, in an entry's own buffer.

use prost::Message;
use raftlog_core::PartitionId;
use raftlog_proto::v1::AppendRequest;

use crate::entry::append::EntryBuffer;
use crate::entry::record_writer::{field_bytes, put_bytes, put_number};
use crate::entry::request::{EPOCH, MESSAGE_IDS, MessageId, PARTITION_ID, ProducerView};

/// The numbers of the API's fields.
mod field {
    pub(super) const REQUEST_TOPIC: u32 = 1;
    pub(super) const REQUEST_PRODUCER: u32 = 3;
    pub(super) const PRODUCER_ID: u32 = 1;
    pub(super) const PRODUCER_SEQUENCE: u32 = 2;
}

/// A request whose records have these message ids.
pub fn with_message_ids(request: &AppendRequest, ids: &[MessageId]) -> EntryBuffer {
    let ids = Vec::from_iter(ids.iter().flat_map(|id| id.to_le_bytes()));
    let mut buffer = EntryBuffer::with_capacity(request.encoded_len() + field_bytes(ids.len()) + 1);
    request.encode(buffer.bytes_mut()).expect("a vector always has room");
    put_bytes(buffer.bytes_mut(), MESSAGE_IDS as u32, &ids);
    buffer
}

/// A request for one partition and no other of its name. `records` are a request's fields already.
pub fn for_partition(
    records: &[u8],
    partition: &str,
    partition_id: PartitionId,
    producer: Option<ProducerView<'_>>,
) -> EntryBuffer {
    let mut buffer = EntryBuffer::of(records);
    let out = buffer.bytes_mut();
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
    buffer
}
