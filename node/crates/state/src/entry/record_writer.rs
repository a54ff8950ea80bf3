//! Encodes the API's records from their parts, as the fields of an `AppendRequest`.

use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint};

/// The numbers of the API's fields.
mod field {
    pub(super) const REQUEST_RECORD: u32 = 2;
    pub(super) const RECORD_VALUE: u32 = 1;
    pub(super) const RECORD_KEY: u32 = 2;
    pub(super) const RECORD_HEADER: u32 = 4;
    pub(super) const HEADER_NAME: u32 = 1;
    pub(super) const HEADER_VALUE: u32 = 2;
}

/// What a field with a number below 16 takes.
pub fn field_bytes(length: usize) -> usize {
    1 + encoded_len_varint(length as u64) + length
}

fn begin_field(out: &mut Vec<u8>, number: u32, length: usize) {
    encode_key(number, WireType::LengthDelimited, out);
    encode_varint(length as u64, out);
}

pub(crate) fn put_bytes(out: &mut Vec<u8>, number: u32, bytes: &[u8]) {
    begin_field(out, number, bytes.len());
    out.extend_from_slice(bytes);
}

pub(crate) fn put_number(out: &mut Vec<u8>, number: u32, value: u64) {
    encode_key(number, WireType::Varint, out);
    encode_varint(value, out);
}

/// Adds an encoded record to a request's fields.
pub(crate) fn put_record(out: &mut Vec<u8>, record: &[u8]) {
    put_bytes(out, field::REQUEST_RECORD, record);
}

/// Makes `record` a record with no headers yet.
pub(crate) fn begin_record(record: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    record.clear();
    for (number, bytes) in [(field::RECORD_VALUE, value), (field::RECORD_KEY, key)] {
        if !bytes.is_empty() {
            put_bytes(record, number, bytes);
        }
    }
}

/// Gives `record` a header, whose name is `prefix` followed by `name`.
pub(crate) fn put_header(record: &mut Vec<u8>, prefix: &str, name: &str, value: &[u8]) {
    let name_bytes = prefix.len() + name.len();
    begin_field(record, field::RECORD_HEADER, field_bytes(name_bytes) + field_bytes(value.len()));
    begin_field(record, field::HEADER_NAME, name_bytes);
    record.extend_from_slice(prefix.as_bytes());
    record.extend_from_slice(name.as_bytes());
    put_bytes(record, field::HEADER_VALUE, value);
}
