//! Fuzzes the codecs and the parsers of stored batches. `PROPTEST_CASES` sets for how long.

use std::io::Write;

use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use raftlog_proto::v1::Record;

use super::*;
use crate::entry::batches::{append_body, only_batch_checked};
use crate::entry::command::Command;
use crate::entry::records::Records;
use crate::stored::{BatchAppend, Codec};

const FIRST: Offset = Offset(40);

fn records() -> impl Strategy<Value = Vec<Vec<u8>>> {
    let record = ("[ab]{0,300}", "[kl]{0,2}").prop_map(|(value, key)| {
        Record { value: value.into(), key: key.into(), ..Record::default() }.encode_to_vec()
    });
    vec(record, 1..8)
}

fn numbered(records: &[Vec<u8>]) -> Vec<(Offset, &[u8])> {
    (FIRST.0..).map(Offset).zip(records.iter().map(Vec::as_slice)).collect()
}

fn payload_of(records: &[Vec<u8>], codec: Codec) -> Payload<'static> {
    Payload::of_records(FIRST, &numbered(records), true).unwrap().packed(codec)
}

fn body_of(payload: Payload<'_>) -> bytes::Bytes {
    append_body(BatchAppend::default(), payload, 0)
}

fn lz4_frame(frame: FrameInfo, plain: &[u8]) -> Vec<u8> {
    let mut encoder = FrameEncoder::with_frame_info(frame, Vec::new());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

fn packed(codec: Codec, plain: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    codec.pack(plain, &mut packed);
    packed
}

proptest! {
    #[test]
    fn each_codec_unpacks_what_it_has_packed_and_stops_at_its_limit(plain in vec(0..4_u8, 1..100_000), codec in select(&Codec::ALL[..])) {
        let packed = packed(codec, &plain);
        prop_assert_eq!(codec.unpack(&packed, plain.len() - 1).unwrap(), None);
        prop_assert_eq!(codec.unpack(&packed, plain.len()).unwrap(), Some(Unpacked { bytes: plain, is_portable: true }));
    }

    #[test]
    fn no_bytes_make_a_codec_panic_or_pass_its_limit(codec in select(&Codec::ALL[..]), magic in select(vec![&b""[..], b"\x1f\x8b\x08", b"\x04\x22\x4d\x18", b"\x28\xb5\x2f\xfd", b"\x82SNAPPY\0"]), rest: Vec<u8>) {
        let unpacked = codec.unpack(&[magic, &rest].concat(), 1000).ok().flatten();
        prop_assert!(unpacked.is_none_or(|unpacked| unpacked.bytes.len() <= 1000));
    }

    #[test]
    fn an_lz4_frame_with_any_options_unpacks(plain in vec(0..4_u8, 1..150_000), [is_linked, is_large, has_size, has_checksums]: [bool; 4]) {
        let frame = FrameInfo::new()
            .block_mode(if is_linked { BlockMode::Linked } else { BlockMode::Independent })
            .block_size(if is_large { BlockSize::Max4MB } else { BlockSize::Max64KB })
            .content_size(has_size.then_some(plain.len() as u64))
            .block_checksums(has_checksums)
            .content_checksum(has_checksums);
        let packed = lz4_frame(frame, &plain);
        prop_assert_eq!(Codec::Lz4.unpack(&packed, plain.len()).unwrap(), Some(Unpacked { bytes: plain, is_portable: !is_linked }));
    }

    #[test]
    fn a_mangled_lz4_frame_with_checksums_gives_no_other_bytes(plain in vec(0..4_u8, 1..1000), at: Index, flipped in 1..=255_u8) {
        let mut packed = lz4_frame(FrameInfo::new().block_checksums(true).content_checksum(true), &plain);
        *at.get_mut(&mut packed) ^= flipped;
        let unpacked = Codec::Lz4.unpack(&packed, 2000).ok().flatten();
        prop_assert!(unpacked.is_none_or(|unpacked| unpacked.bytes == plain));
    }

    #[test]
    fn a_stored_batch_gives_back_its_records_and_their_keys(records in records(), codec in select(&Codec::ALL[..])) {
        let body = body_of(payload_of(&records, codec));
        let batch = only_batch_checked(&body).unwrap();
        let payload = batch.payload();
        let opened = payload.open().unwrap();
        prop_assert_eq!(Vec::from_iter(Records::of(FIRST, &opened)), numbered(&records));
        let keys = numbered(&records).into_iter().filter_map(|(offset, record)| {
            let key = Record::decode(record).unwrap().key;
            (!key.is_empty()).then(|| (offset, raftlog_core::KeyHash::of(&key).0))
        });
        let indexed = batch.summary().keys(FIRST).map(|(offset, hash)| (offset, hash.0));
        prop_assert_eq!(Vec::from_iter(indexed), Vec::from_iter(keys));
    }

    #[test]
    fn what_is_retained_of_a_batch_keeps_its_offsets(records in records(), codec in select(&Codec::ALL[..]), gone: Index) {
        let mut kept = numbered(&records);
        kept.remove(gone.index(kept.len()));
        let retained = payload_of(&records, codec).retaining(FIRST, &kept, true).unwrap();
        let opened = retained.open().unwrap();
        prop_assert_eq!(Vec::from_iter(Records::of(FIRST, &opened)), kept);
    }

    #[test]
    fn a_mangled_batch_fails_its_checksum_and_makes_no_parser_panic(records in records(), codec in select(&Codec::ALL[..]), at: Index, flipped in 1..=255_u8) {
        let mut body = body_of(payload_of(&records, codec)).to_vec();
        let batch_start = only_batch_checked(&body).unwrap().extent.position as usize;
        *at.get_mut(&mut body[batch_start..]) ^= flipped;
        prop_assert!(only_batch_checked(&body).is_none());
        Command::parse(&body).ok();
    }
}

#[test]
fn records_that_packing_would_not_shrink_stay_plain() {
    let record = Record { value: "x".into(), ..Record::default() }.encode_to_vec();
    assert_eq!(payload_of(&[record], Codec::Zstd).summary.codec(), Codec::None);
}

#[test]
fn forms_that_some_client_misreads_are_not_portable() {
    let in_two_parts = |codec| [packed(codec, b"ab"), packed(codec, b"cd")].concat();
    let mut other_versions = packed(Codec::Snappy, b"abcd");
    other_versions[8..16].reverse();
    let huge_window = b"\x28\xb5\x2f\xfd\x00\xa0\x21\x00\x00abcd".to_vec();
    let mut empty_block = packed(Codec::Lz4, b"abcd");
    let end_mark = empty_block.len() - 4;
    empty_block.splice(end_mark..end_mark, [0, 0, 0, 0x80]);
    for (codec, odd) in [
        (Codec::Gzip, in_two_parts(Codec::Gzip)),
        (Codec::Zstd, in_two_parts(Codec::Zstd)),
        (Codec::Zstd, huge_window),
        (Codec::Snappy, other_versions),
        (Codec::Lz4, empty_block),
    ] {
        let expected = Unpacked { bytes: b"abcd".to_vec(), is_portable: false };
        assert_eq!(codec.unpack(&odd, 100).ok().flatten(), Some(expected), "{odd:?}");
    }
}

#[test]
fn an_lz4_frame_with_no_end_mark_is_refused() {
    let mut frame = packed(Codec::Lz4, b"abcd");
    frame.truncate(frame.len() - 4);
    frame.extend([1, 0, 0, 0, 0]);
    assert!(Codec::Lz4.unpack(&frame, 100).is_err());
}

#[test]
fn the_legacy_format_of_lz4_is_refused() {
    let legacy = [0x02, 0x21, 0x4c, 0x18, 1, 0, 0, 0, 0];
    assert!(Codec::Lz4.unpack(&legacy, 1000).is_err());
}
