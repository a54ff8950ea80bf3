//! Fuzzes all that parses a client's bytes. `PROPTEST_CASES` sets for how long.

use std::io::Write;

use bytes::{BufMut, Bytes};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use prost::Message;
use raftlog_broker::types::kafka_batch::{self, HEADER_BYTES};
use raftlog_broker::types::{Codec, Page, Payload, Records, StoredRecord};
use raftlog_broker::{KafkaPayload, PageFormat};
use raftlog_core::Offset;
use raftlog_proto::v1::{Header, Record};
use raftlog_proto::{TOMBSTONE_HEADER, limits};
use raftlog_runtime::budgets::{PagePermit, UnpackBudget};

use super::apis::{self, APIS};
use super::codes::Code;
use super::configs::Rules;
use super::records::{Batches, Incoming};
use super::wire::MAX_ITEMS;

/// The batch in which a fetch gives these stored records.
pub(super) fn batch_of(records: impl IntoIterator<Item = Bytes>) -> Vec<u8> {
    let stored = |(offset, encoded)| StoredRecord {
        offset: Offset(offset),
        timestamp_ms: 7,
        encoded,
        has_system_headers: true,
    };
    let records = Vec::from_iter((0..).zip(records).map(stored));
    let end = Offset(records.len() as u64);
    let most_bytes: usize = records.iter().map(Batches::size_of).sum();
    let batch = Batches::encode(
        Page { records, batches: Vec::new(), next: end, end },
        PagePermit::default(),
    )
    .as_ref()
    .to_vec();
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

fn checked_by(rules: &Rules, batch: Vec<u8>) -> Result<KafkaPayload, Code> {
    let length = batch.len();
    let mut work_bytes = 0;
    let incoming = Incoming::new(batch.into(), length);
    incoming
        .and_then(|batch| batch.check(rules, &UnpackBudget::default(), &mut work_bytes))
        .map_err(|error| error.code)
}

/// The batch as it would be stored.
pub(super) fn checked(batch: Vec<u8>) -> Result<KafkaPayload, Code> {
    checked_by(&Rules::default(), batch)
}

/// The records that other protocols read from a stored batch.
fn opened(KafkaPayload { bytes, summary, .. }: KafkaPayload) -> Vec<Bytes> {
    let converted_bytes = summary.converted_bytes as usize;
    let record_count = summary.record_count;
    let payload = Payload { summary, bytes: bytes[..].into() };
    let fields = payload.open().unwrap();
    assert_eq!(fields.len(), converted_bytes);
    let (offsets, records): (Vec<_>, _) = Records::of(Offset(0), &fields)
        .map(|(offset, record)| (offset.0, Bytes::copy_from_slice(record)))
        .unzip();
    assert_eq!(offsets, Vec::from_iter(0..record_count.into()));
    records
}

fn convert(batch: Vec<u8>) -> Result<Vec<Bytes>, Code> {
    checked(batch).map(opened)
}

fn with_header(mut batch: Vec<u8>, change: impl FnOnce(&mut kafka_batch::Header)) -> Vec<u8> {
    let (mut header, _) = kafka_batch::Header::parse(&batch).unwrap();
    change(&mut header);
    header.write(&mut batch);
    batch
}

fn three_records() -> Vec<u8> {
    batch_of(["a", "b", "c"].map(|value| {
        Record { value: value.repeat(500).into(), ..Record::default() }.encode_to_vec().into()
    }))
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
    fn a_batch_in_any_codec_is_stored_as_it_was_sent(records in vec(record(), 1..6), codec in 0..6_u8) {
        let sent = packed(&batch_of(records), codec);
        prop_assert_eq!(checked(sent.clone()).unwrap().bytes, sent);
    }

    #[test]
    fn a_topics_codec_replaces_the_producers(records in vec(record(), 1..6), sent_in in 0..6_u8, codec in select(&Codec::ALL[..])) {
        let produced = batch_of(records);
        let stored = checked_by(&Rules { codec: Some(codec), ..Rules::default() }, packed(&produced, sent_in)).unwrap();
        prop_assert_eq!(kafka_batch::Header::parse(&stored.bytes).unwrap().0.codec(), Some(codec));
        prop_assert_eq!(batch_of(opened(stored)), produced);
    }

    #[test]
    fn a_batch_in_any_codec_is_rebuilt_as_it_was_produced(records in vec(record(), 1..6), codec in 0..6_u8) {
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
fn a_batch_that_unpacks_to_far_more_than_is_likely_is_stored() {
    let zeros = Record { value: vec![0; 900_000].into(), ..Record::default() }.encode_to_vec();
    let batch = batch_of(vec![zeros.into(); 4]);
    for codec in 1..=5 {
        assert_eq!(
            convert(packed(&batch, codec)).map(|records| records.len()),
            Ok(4),
            "codec {codec}"
        );
    }
}

#[test]
fn a_batch_that_lies_about_its_count_is_refused() {
    for (codec, count) in (0..6).flat_map(|codec| [0, 2, 4, i32::MAX].map(|count| (codec, count))) {
        let lying = with_header(packed(&three_records(), codec), |header| {
            (header.record_count, header.last_offset_delta) = (count, count - 1);
        });
        assert_eq!(convert(lying), Err(Code::InvalidRecord), "{count} records in codec {codec}");
    }
}

#[test]
fn a_batch_that_lies_about_its_size_or_checksum_is_refused() {
    for (position, expected) in [(11, Code::InvalidRecord), (17, Code::CorruptMessage)] {
        let mut lying = packed(&three_records(), 4);
        lying[position] ^= 1;
        assert_eq!(convert(lying), Err(expected));
    }
}

#[test]
fn a_header_with_a_wrong_latest_time_or_kind_of_time_is_corrected() {
    let honest = packed(&three_records(), 4);
    let lying = with_header(honest.clone(), |header| {
        header.latest_time_ms = i64::MAX;
        header.attributes |= kafka_batch::APPEND_TIME_BIT;
    });
    assert_eq!(checked(lying).unwrap().bytes, honest);
}

#[test]
fn records_with_irregular_offsets_are_renumbered() {
    let regular = three_records();
    let (header, mut rest) = regular.split_at(HEADER_BYTES);
    let mut irregular = header.to_vec();
    while !rest.is_empty() {
        let mut record = kafka_batch::Record::take(&mut rest).unwrap();
        record.offset_delta = 1000;
        record.put(&mut irregular);
    }
    assert_eq!(checked(with_valid_header(irregular)).unwrap().bytes, regular);
}

#[test]
fn the_topics_limit_holds_for_the_batch_in_the_topics_codec() {
    let rules = |codec| Rules { max_bytes: 1000, codec, ..Rules::default() };
    let sent = packed(&three_records(), 4);
    assert!(checked_by(&rules(None), sent.clone()).is_ok());
    assert_eq!(checked_by(&rules(Some(Codec::None)), sent).err(), Some(Code::MessageTooLarge));
}

#[test]
fn a_batch_that_some_client_would_misread_is_stored_in_the_usual_form() {
    let regular = three_records();
    let (header, records) = regular.split_at(HEADER_BYTES);
    // A record begins with two bytes of length.
    let with_attribute = [header, &records[..2], &[0x80], &records[3..]].concat();
    let with_padded_length = [header, &[records[0], records[1] | 0x80, 0], &records[2..]].concat();
    for odd in [with_attribute, with_padded_length] {
        assert_eq!(checked(with_valid_header(odd)).unwrap().bytes, regular);
    }

    let mut two_members = packed(&regular[..500], 1);
    Codec::Gzip.pack(&regular[500..], &mut two_members);
    let stored = checked(with_valid_header(two_members)).unwrap().bytes;
    let unpacked = Codec::Gzip.unpack(&stored[HEADER_BYTES..], records.len()).unwrap().unwrap();
    assert_eq!((&unpacked.bytes[..], unpacked.is_portable), (records, true));
}
