//! Fuzzes all that parses a client's bytes. `PROPTEST_CASES` sets for how long.

use std::io::Write;

use bytes::{BufMut, Bytes};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use prost::Message;
use raftlog_broker::PageFormat;
use raftlog_broker::types::{AppendView, Page, StoredRecord};
use raftlog_core::{Offset, PartitionId};
use raftlog_proto::v1::{Header, Record};
use raftlog_proto::{TOMBSTONE_HEADER, limits};
use raftlog_runtime::budgets::PagePermit;

use super::apis::{self, APIS};
use super::codes::Code;
use super::compression::Codec;
use super::configs::Rules;
use super::records::{Batches, HEADER_BYTES, Incoming};
use super::wire::MAX_ITEMS;

/// The batch in which a fetch gives these stored records.
fn batch_of(records: impl IntoIterator<Item = Bytes>) -> Vec<u8> {
    let stored = |(offset, encoded)| StoredRecord {
        offset: Offset(offset),
        timestamp_ms: 7,
        encoded,
        has_system_headers: true,
    };
    let records = Vec::from_iter((0..).zip(records).map(stored));
    let end = Offset(records.len() as u64);
    let most_bytes: usize = records.iter().map(Batches::size_of).sum();
    let batch =
        Batches::encode(Page { records, next: end, end }, PagePermit::default()).as_ref().to_vec();
    assert!(batch.len() <= Batches::PAGE_OVERHEAD_BYTES + most_bytes);
    batch
}

/// Makes a batch's length and checksum right again.
fn with_valid_header(mut batch: Vec<u8>) -> Vec<u8> {
    let length = batch.len() as u32 - 12;
    let checksum = crc32c::crc32c(&batch[21..]);
    batch[8..12].copy_from_slice(&length.to_be_bytes());
    batch[17..21].copy_from_slice(&checksum.to_be_bytes());
    batch
}

/// Codecs 0 to 4 are the protocol's. 5 is snappy as the Java client frames it.
fn packed(batch: &[u8], codec: u8) -> Vec<u8> {
    let (header, records) = batch.split_at(HEADER_BYTES);
    let snappy = |block| snap::raw::Encoder::new().compress_vec(block).unwrap();
    let mut out = header.to_vec();
    out[22] = if codec == 5 { 2 } else { codec };
    match codec {
        0 => out.extend(records),
        1 => flate2::write::GzEncoder::new(&mut out, flate2::Compression::fast())
            .write_all(records)
            .unwrap(),
        2 => out.extend(snappy(records)),
        3 => lz4_flex::frame::FrameEncoder::new(&mut out).auto_finish().write_all(records).unwrap(),
        4 => zstd::stream::copy_encode(records, &mut out, 1).unwrap(),
        _ => {
            out.extend(b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01");
            for block in records.chunks(records.len() / 3 + 1).map(snappy) {
                out.put_u32(block.len() as u32);
                out.extend(block);
            }
        }
    }
    with_valid_header(out)
}

/// The records as they would be stored.
fn convert(batch: Vec<u8>) -> Result<Vec<Bytes>, Code> {
    let length = batch.len();
    let mut work_bytes = 0;
    let incoming = Incoming::new(batch.into(), length);
    let converted = incoming.and_then(|batch| batch.convert(&Rules::default(), &mut work_bytes));
    let buffer = converted.map_err(|error| error.code)?.finish("t", PartitionId(1), None);
    Ok(AppendView::parse(buffer.request()).unwrap().records().map(Bytes::copy_from_slice).collect())
}

prop_compose! {
    fn header()(
        name in select(&["h", "", TOMBSTONE_HEADER, "raftlog:empty-key", "raftlog:null:h", "raftlog:user:raftlog:time", "raftlog:time"][..]),
        value in prop_oneof![Just(String::new()), any::<i64>().prop_map(|time| time.to_string()), ".{0,9}"],
    ) -> Header {
        Header { name: name.into(), value: value.into() }
    }
}

prop_compose! {
    fn record()(value in vec(any::<u8>(), 0..200), key in vec(any::<u8>(), 0..3), tag in ".{0,2}", headers in vec(header(), 0..5)) -> Bytes {
        Record { value: value.into(), key: key.into(), tag, headers }.encode_to_vec().into()
    }
}

/// Mostly small numbers, so that a parser gets past its first lengths and counts.
fn field() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![
        6 => (-1..4_i32).prop_map(|number| number.to_be_bytes().to_vec()),
        6 => "[a-c]{0,2}".prop_map(|text| [&(text.len() as i16).to_be_bytes(), text.as_bytes()].concat()),
        1 => select(&[i32::MAX, i32::MIN, MAX_ITEMS as i32][..]).prop_map(|number| number.to_be_bytes().to_vec()),
        2 => vec(any::<u8>(), 1..3),
    ]
}

proptest! {
    #[test]
    fn no_request_makes_a_decoder_panic_or_hold_many_items(api: Index, version: Index, fields in vec(field(), 0..40)) {
        let api = api.get(APIS);
        let version = *version.get(&Vec::from_iter(api.versions.clone()));
        let correlation_id = [0; 4];
        let null_client_id = (-1_i16).to_be_bytes();
        let header = [&api.key.to_be_bytes()[..], &version.to_be_bytes(), &correlation_id, &null_client_id].concat();
        if let Ok(decoded) = apis::decode(&[header, fields.concat()].concat().into()) {
            prop_assert!(decoded.items <= MAX_ITEMS);
        }
    }

    #[test]
    fn a_batch_in_any_codec_is_fetched_as_it_was_produced(records in vec(record(), 1..6), codec in 0..6_u8) {
        let produced = batch_of(records);
        prop_assert_eq!(batch_of(convert(packed(&produced, codec)).unwrap()), produced);
    }

    #[test]
    fn a_mangled_batch_is_refused_or_can_be_fetched(records in vec(record(), 1..4), codec in 0..6_u8, changes in vec(any::<(Index, u8)>(), 1..4), cut in 0..3_usize) {
        let mut batch = packed(&batch_of(records), codec);
        batch.truncate(batch.len() - cut);
        for (at, byte) in changes {
            *at.get_mut(&mut batch[21..]) = byte;
        }
        if let Ok(stored) = convert(with_valid_header(batch)) {
            let fetched = batch_of(stored);
            prop_assert_eq!(batch_of(convert(fetched.clone()).unwrap()), fetched);
        }
    }

    #[test]
    fn no_bytes_make_a_codec_panic_or_pass_its_limit(codec in select(&Codec::ALL[..]), magic in select(vec![&b""[..], b"\x1f\x8b\x08", b"\x04\x22\x4d\x18", b"\x28\xb5\x2f\xfd", b"\x82SNAPPY\0"]), rest: Vec<u8>) {
        let mut out = Vec::new();
        codec.unpack(&[magic, &rest].concat(), 1000, &mut out).ok();
        prop_assert!(out.len() <= 1001);
    }
}

#[test]
fn a_batch_that_unpacks_past_the_limit_is_too_large_in_every_codec() {
    let mut bomb = batch_of([Bytes::new()]);
    bomb.resize(HEADER_BYTES + limits::BATCH_BYTES + 1, 0);
    for codec in 1..=5 {
        assert_eq!(convert(packed(&bomb, codec)), Err(Code::MessageTooLarge), "codec {codec}");
    }
}

#[test]
fn an_empty_lz4_batch_counts_for_the_block_that_it_makes_the_decoder_clear() {
    let with_block_size = |id: u8| Codec::Lz4.setup_bytes(&[0x04, 0x22, 0x4d, 0x18, 0x60, id << 4]);
    assert_eq!(with_block_size(4), 4 << 10);
    assert_eq!(with_block_size(7), 256 << 10);
}

#[test]
fn the_legacy_format_of_lz4_is_refused() {
    let legacy = [0x02, 0x21, 0x4c, 0x18, 1, 0, 0, 0, 0];
    assert!(Codec::Lz4.unpack(&legacy, 1000, &mut Vec::new()).is_err());
}
