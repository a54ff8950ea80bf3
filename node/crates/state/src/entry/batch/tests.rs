//! Fuzzes the codecs and the parsers of stored batches. `PROPTEST_CASES` sets for how long.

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

proptest! {
    #[test]
    fn each_codec_unpacks_what_it_has_packed_and_stops_at_its_limit(plain in vec(0..4_u8, 1..100_000), codec in select(&Codec::ALL[..])) {
        let mut packed = Vec::new();
        codec.pack(&plain, &mut packed);
        prop_assert!(codec.is_read_by_all_clients(&packed));
        prop_assert_eq!(codec.unpack(&packed, plain.len() - 1).unwrap(), None);
        prop_assert_eq!(codec.unpack(&packed, plain.len()).unwrap(), Some(plain));
    }

    #[test]
    fn no_bytes_make_a_codec_panic_or_pass_its_limit(codec in select(&Codec::ALL[..]), magic in select(vec![&b""[..], b"\x1f\x8b\x08", b"\x04\x22\x4d\x18", b"\x28\xb5\x2f\xfd", b"\x82SNAPPY\0"]), rest: Vec<u8>) {
        let unpacked = codec.unpack(&[magic, &rest].concat(), 1000).ok().flatten();
        prop_assert!(unpacked.unwrap_or_default().len() <= 1000);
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
fn an_empty_lz4_batch_counts_for_the_blocks_of_its_decoder() {
    let with_block_size = |id: u8| Codec::Lz4.setup_bytes(&[0x04, 0x22, 0x4d, 0x18, 0x60, id << 4]);
    assert_eq!(with_block_size(4), 128 << 10);
    assert_eq!(with_block_size(7), 8 << 20);
}

#[test]
fn the_legacy_format_of_lz4_is_refused() {
    let legacy = [0x02, 0x21, 0x4c, 0x18, 1, 0, 0, 0, 0];
    assert!(Codec::Lz4.unpack(&legacy, 1000).is_err());
}
