//! Reads an encoded `AppendRequest` where it lies.
//!
//! The log stores a request's records exactly as the client sent them, and readers are sent the records
//! exactly as they are stored. Nothing is decoded into owned values on the way, which saves two
//! copies, and keeps 8 MiB of empty records from becoming 450 MiB of structs.
//!
//! A field that this build does not know is an error. If such a field were stored, a later build that
//! gives it a meaning would apply the same entry differently.
//!
//! A request that a node has built itself (`request_writer.rs`) has *extensions*, which the public
//! API lacks: the id of its partition and its producer's epoch, or a message id for each record.

use std::ops::Range;

use bytes::Bytes;
use raftlog_proto::Failure;

use crate::stored::{BatchAppend, BatchHeader, BatchProducer};

/// A hash of the id that a producer gave a message, together with what the message holds.
pub type MessageId = u128;

/// The extensions' field numbers: in the request, and in its producer.
pub(crate) const PARTITION_ID: u64 = 100;
pub(crate) const MESSAGE_IDS: u64 = 101;
pub(crate) const EPOCH: u64 = 100;

/// Protobuf's wire types, in the three lowest bits of a key. The API uses no others.
const VARINT: u64 = 0;
const LENGTH_DELIMITED: u64 = 2;

pub(crate) enum Value<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// The fields of one message. A malformed field comes as `None`, and is the last.
///
/// Every record passes through here several times, so the code is inlined and builds no error.
pub(crate) struct Fields<'a> {
    rest: &'a [u8],
}

impl<'a> Fields<'a> {
    pub(crate) fn of(rest: &'a [u8]) -> Self {
        Self { rest }
    }

    /// Keys and lengths have 32 bits. Some readers refuse a key or length that is padded past five bytes.
    #[inline(always)]
    fn varint(&mut self, bits: u32) -> Option<u64> {
        let mut value = 0;
        let mut shift = 0;
        while shift < bits {
            let byte = *self.rest.split_off_first()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return (shift < 63 || byte < 2).then_some(value);
            }
            shift += 7;
        }
        None
    }

    #[inline(always)]
    fn field(&mut self) -> Option<(u64, Value<'a>)> {
        let key = self.varint(32)?;
        let value = match key & 7 {
            VARINT => Value::Number(self.varint(64)?),
            LENGTH_DELIMITED => {
                let length = usize::try_from(self.varint(32)?).ok()?;
                Value::Bytes(self.rest.split_off(..length)?)
            }
            _ => return None,
        };
        Some((key >> 3, value))
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Option<(u64, Value<'a>)>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.rest.is_empty() {
            return None;
        }
        let field = self.field();
        if field.is_none() {
            self.rest = &[];
        }
        Some(field)
    }
}

#[cold]
pub(crate) fn malformed(what: &str) -> Failure {
    Failure::invalid(what, "is not the protobuf message that the API describes")
}

#[cold]
pub(crate) fn unknown(what: &str, number: u64) -> Failure {
    Failure::invalid(what, format!("has a field {number} that this server does not know"))
}

fn text<'a>(field: &str, bytes: &'a [u8]) -> Result<&'a str, Failure> {
    str::from_utf8(bytes).map_err(|_| Failure::invalid(field, "is not UTF-8"))
}

/// Whether an encoded record has no field but its value.
#[inline(always)]
fn is_bare_value(record: &[u8]) -> bool {
    let mut fields = Fields::of(record);
    matches!(fields.next(), None | Some(Some((1, Value::Bytes(_))))) && fields.rest.is_empty()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProducerView<'a> {
    pub id: &'a str,
    pub sequence: u64,
    /// Only a Kafka producer has an epoch. Its sequence returns to 0 after 2^31 - 1.
    pub epoch: Option<u32>,
}

#[derive(Debug, Default)]
pub struct AppendView<'a> {
    /// The partition's name, which the API has in the field `topic`.
    pub partition: &'a str,
    pub record_count: usize,
    /// Whether any record may have more than a value. If not, no walk need look for keys or headers.
    pub has_metadata: bool,
    pub producer: Option<ProducerView<'a>>,
    pub expected_offset: Option<u64>,
    pub ack: u64,
    pub deliver_at_ms: Option<i64>,
    /// The batch is refused unless the partition has this id.
    pub partition_id: Option<u32>,
    message_ids: &'a [u8],
    encoded: &'a [u8],
    /// From the first record's field to the end of the last one's.
    records_range: Range<usize>,
}

impl<'a> AppendView<'a> {
    /// What a batch's header says of its append. The view has a count of records, and none of the records.
    pub(crate) fn of_header(header: &'a BatchHeader) -> Self {
        let Some(append) = &header.append else { return Self::default() };
        let producer = |producer: &'a BatchProducer| ProducerView {
            id: &producer.id,
            sequence: producer.sequence,
            epoch: producer.epoch,
        };
        Self {
            partition: &append.partition,
            record_count: header
                .payload
                .as_ref()
                .map_or(0, |payload| payload.record_count as usize),
            producer: append.producer.as_ref().map(producer),
            expected_offset: append.expected_offset,
            deliver_at_ms: append.deliver_at_ms,
            partition_id: append.partition_id,
            message_ids: &append.message_ids,
            ..Self::default()
        }
    }

    /// The request's own fields, as a batch's header has them.
    pub fn to_header(&self) -> BatchAppend {
        BatchAppend {
            partition: self.partition.to_owned(),
            partition_id: self.partition_id,
            producer: self.producer.map(BatchProducer::from),
            expected_offset: self.expected_offset,
            deliver_at_ms: self.deliver_at_ms,
            message_ids: Bytes::copy_from_slice(self.message_ids),
            pending_id: None,
        }
    }

    /// Reads the request's own fields, and steps over its records.
    pub fn parse(encoded: &'a [u8]) -> Result<Self, Failure> {
        let mut view = Self { encoded, ..Self::default() };
        let mut fields = Fields::of(encoded);
        let mut position = 0;
        while let Some(field) = fields.next() {
            let start = std::mem::replace(&mut position, encoded.len() - fields.rest.len());
            match field.ok_or_else(|| malformed("request"))? {
                (1, Value::Bytes(name)) => view.partition = text("topic", name)?,
                (2, Value::Bytes(record)) => {
                    if view.record_count == 0 {
                        view.records_range.start = start;
                    }
                    view.records_range.end = position;
                    view.record_count += 1;
                    view.has_metadata |= !is_bare_value(record);
                }
                (3, Value::Bytes(producer)) => {
                    view.producer.get_or_insert_default().merge(producer)?
                }
                (4, Value::Number(offset)) => view.expected_offset = Some(offset),
                (5, Value::Number(ack)) => view.ack = ack,
                (6, Value::Number(time)) => view.deliver_at_ms = Some(time as i64),
                (PARTITION_ID, Value::Number(id)) => view.partition_id = Some(id as u32),
                (MESSAGE_IDS, Value::Bytes(ids @ [_, ..])) => view.message_ids = ids,
                (number, _) => return Err(unknown("request", number)),
            }
        }
        Ok(view)
    }

    /// Fails if the request has an extension.
    pub fn check_public(&self) -> Result<(), Failure> {
        if self.partition_id.is_some() {
            Err(unknown("request", PARTITION_ID))
        } else if !self.message_ids.is_empty() {
            Err(unknown("request", MESSAGE_IDS))
        } else if self.producer.is_some_and(|producer| producer.epoch.is_some()) {
            Err(unknown("producer", EPOCH))
        } else {
            Ok(())
        }
    }

    pub fn is_extended(&self) -> bool {
        self.partition_id.is_some() || !self.message_ids.is_empty()
    }

    pub fn message_ids(&self) -> impl Iterator<Item = MessageId> + use<'a> {
        self.message_ids.as_chunks().0.iter().copied().map(MessageId::from_le_bytes)
    }

    pub fn encoded(&self) -> &'a [u8] {
        self.encoded
    }

    /// The part of the request that has the records. Other fields may lie among them.
    pub fn records_range(&self) -> Range<usize> {
        self.records_range.clone()
    }

    /// The same request with only some of its records.
    pub fn retaining(&self, mut is_kept: impl FnMut(&[u8]) -> bool) -> Vec<u8> {
        let mut fields = Fields::of(self.encoded);
        let mut request = Vec::new();
        loop {
            let before = fields.rest;
            match fields.next() {
                None => return request,
                Some(Some((2, Value::Bytes(record)))) if !is_kept(record) => {}
                Some(_) => request.extend_from_slice(&before[..before.len() - fields.rest.len()]),
            }
        }
    }

    /// Each record, parsed. The leader has checked them all before it logged the request.
    pub(crate) fn parsed_records(
        &self,
    ) -> impl Iterator<Item = Result<RecordView<'a>, Failure>> + use<'a> {
        self.records().map(|record| RecordView::parse(record, |_, _| ()))
    }

    /// Each record, still encoded.
    pub fn records(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        Fields::of(self.encoded).filter_map(|field| match field {
            Some((2, Value::Bytes(record))) => Some(record),
            _ => None,
        })
    }
}

/// What depends on the records is left for a `Summary` to fill in.
impl From<ProducerView<'_>> for BatchProducer {
    fn from(ProducerView { id, sequence, epoch }: ProducerView<'_>) -> Self {
        Self { id: id.to_owned(), sequence, epoch, ..Self::default() }
    }
}

impl<'a> ProducerView<'a> {
    fn merge(&mut self, encoded: &'a [u8]) -> Result<(), Failure> {
        Fields::of(encoded).try_for_each(|field| {
            match field.ok_or_else(|| malformed("producer"))? {
                (1, Value::Bytes(id)) => self.id = text("producer.id", id)?,
                (2, Value::Number(sequence)) => self.sequence = sequence,
                (EPOCH, Value::Number(epoch)) => self.epoch = Some(epoch as u32),
                (number, _) => return Err(unknown("producer", number)),
            }
            Ok(())
        })
    }
}

#[derive(Debug, Default)]
pub struct RecordView<'a> {
    pub value: &'a [u8],
    pub key: &'a [u8],
    pub tag: &'a str,
}

impl<'a> RecordView<'a> {
    /// Reads a record, and shows each header's name and value to `on_header`.
    #[inline]
    pub fn parse(
        encoded: &'a [u8],
        mut on_header: impl FnMut(&'a str, &'a [u8]),
    ) -> Result<Self, Failure> {
        let mut view = Self::default();
        for field in Fields::of(encoded) {
            match field.ok_or_else(|| malformed("records"))? {
                (1, Value::Bytes(value)) => view.value = value,
                (2, Value::Bytes(key)) => view.key = key,
                (3, Value::Bytes(tag)) => view.tag = text("tag", tag)?,
                (4, Value::Bytes(header)) => {
                    let (name, value) = parse_header(header)?;
                    on_header(name, value);
                }
                (number, _) => return Err(unknown("records", number)),
            }
        }
        Ok(view)
    }
}

fn parse_header(encoded: &[u8]) -> Result<(&str, &[u8]), Failure> {
    let mut name = "";
    let mut value = &[][..];
    for field in Fields::of(encoded) {
        match field.ok_or_else(|| malformed("headers"))? {
            (1, Value::Bytes(bytes)) => name = text("headers", bytes)?,
            (2, Value::Bytes(bytes)) => value = bytes,
            (number, _) => return Err(unknown("headers", number)),
        }
    }
    Ok((name, value))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use prost::Message;
    use raftlog_proto::v1::{AppendRequest, Header, Producer, Record};

    use super::*;

    fn to_owned(encoded: &[u8]) -> Result<AppendRequest, Failure> {
        let view = AppendView::parse(encoded)?;
        view.check_public()?;
        let records = view.records().map(|record| {
            let mut headers = Vec::new();
            let RecordView { value, key, tag } = RecordView::parse(record, |name, value| {
                headers.push(Header { name: name.into(), value: value.to_vec().into() });
            })?;
            Ok(Record {
                value: value.to_vec().into(),
                key: key.to_vec().into(),
                tag: tag.into(),
                headers,
            })
        });
        Ok(AppendRequest {
            topic: view.partition.into(),
            records: records.collect::<Result<_, Failure>>()?,
            producer: view
                .producer
                .map(|sender| Producer { id: sender.id.into(), sequence: sender.sequence }),
            expected_offset: view.expected_offset,
            ack: view.ack as i32,
            deliver_at_ms: view.deliver_at_ms,
        })
    }

    #[test]
    fn a_key_or_length_that_is_padded_past_five_bytes_is_refused() {
        let value = |encoded| RecordView::parse(encoded, |_, _| ()).map(|record| record.value).ok();
        assert_eq!(value(b"\x0a\x81\x80\x80\x80\x00x"), Some(&b"x"[..]));
        assert_eq!(value(b"\x0a\x81\x80\x80\x80\x80\x00x"), None);
        assert_eq!(value(b"\x8a\x80\x80\x80\x80\x00\x01x"), None);
    }

    #[test]
    fn a_batch_has_metadata_if_any_record_has_more_than_a_value() {
        let bare = Record { value: "v".into(), ..Record::default() };
        for (record, has_metadata) in [
            (Record::default(), false),
            (bare.clone(), false),
            (Record { key: "k".into(), ..Record::default() }, true),
            (Record { tag: "t".into(), ..bare.clone() }, true),
            (Record { headers: vec![Header::default()], ..bare.clone() }, true),
        ] {
            let records = vec![bare.clone(), record, bare.clone()];
            let encoded = AppendRequest { records, ..AppendRequest::default() }.encode_to_vec();
            assert_eq!(AppendView::parse(&encoded).unwrap().has_metadata, has_metadata);
        }
    }

    prop_compose! {
        fn record()(value: Vec<u8>, key: Vec<u8>, tag: String, header: Option<(String, Vec<u8>)>) -> Record {
            let headers = header.map(|(name, value)| Header { name, value: value.into() });
            Record { value: value.into(), key: key.into(), tag, headers: Vec::from_iter(headers) }
        }
    }

    prop_compose! {
        fn request()(
            topic in any::<String>(),
            records in prop::collection::vec(record(), 0..4),
            producer in any::<Option<(String, u64)>>(),
            (expected_offset, ack, deliver_at_ms) in any::<(Option<u64>, i32, Option<i64>)>(),
        ) -> AppendRequest {
            let producer = producer.map(|(id, sequence)| Producer { id, sequence });
            AppendRequest { topic, records, producer, expected_offset, ack, deliver_at_ms }
        }
    }

    proptest! {
        #[test]
        fn a_view_reads_what_prost_writes(request in request()) {
            prop_assert_eq!(to_owned(&request.encode_to_vec()), Ok(request));
        }

        /// Readers decode the stored bytes themselves, so nothing may pass that they would refuse.
        #[test]
        fn whatever_a_view_accepts_prost_reads_alike(request in request(), at: usize, byte: u8) {
            let mut bytes = request.encode_to_vec();
            bytes.push(0);
            let at = at % bytes.len();
            bytes[at] = byte;
            bytes.pop();
            if let Ok(ours) = to_owned(&bytes) {
                prop_assert_eq!(AppendRequest::decode(&bytes[..]), Ok(ours));
            }
        }
    }
}
