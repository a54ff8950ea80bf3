use bytes::Bytes;
use prost::Message;
use raftlog_core::{Batch, LogIndex, Offset};
use raftlog_proto::v1::{self, AppendRequest, Record};

use super::*;
use crate::entry::append::{AppendCommand, EntryBuffer, delivery_body, relocation_body};
use crate::entry::command::{Command, control_body};
use crate::limits::{MAX_PARTITIONS, MAX_PENDING};
use crate::stored::control;
use crate::test_log::NOW_MS;

/// A state at version 1. Unlike `TestLog` it takes no checkpoint for each entry, so it can fill a table.
#[derive(Default)]
struct Log {
    state: ShardState,
    entries: u64,
    clock_ms: i64,
}

impl Log {
    fn apply(&mut self, body: &Bytes) -> Applied {
        self.entries += 1;
        self.state.apply(LogIndex(self.entries), &Command::parse(body).unwrap()).unwrap()
    }

    /// Commits offset 0 of the topic `t`.
    fn commit(&mut self, group: &str) -> Applied {
        let position = stored::CommittedOffset {
            group: group.into(),
            partition: "t".into(),
            ..Default::default()
        };
        self.apply(&control_body(control::Kind::Commit(position)))
    }

    /// Appends one record for each character of `values`.
    fn append(&mut self, topic: &str, producer: Option<(&str, u64)>, values: &str) -> Applied {
        let record = |value: char| Record { value: value.to_string().into(), ..Record::default() };
        let request = AppendRequest {
            topic: topic.into(),
            records: values.chars().map(record).collect(),
            producer: producer.map(|(id, sequence)| v1::Producer { id: id.into(), sequence }),
            ..AppendRequest::default()
        };
        let fingerprint = crc32c::crc32c(values.as_bytes()).into();
        let body = EntryBuffer::of(&request.encode_to_vec()).finish(self.clock_ms, fingerprint);
        self.apply(&body)
    }

    fn send(&mut self, producer: &str, sequence: u64, values: &str) -> Applied {
        self.append("t", Some((producer, sequence)), values)
    }
}

fn batch(applied: Applied) -> Batch {
    let Applied::New(_, batch) = applied else { panic!("{applied:?} is not new") };
    batch
}

fn too_old(sequence: u64, next_sequence: u64) -> Applied {
    Applied::Refused(Refusal::SequenceTooOld { sequence, next_sequence })
}

/// Appends three records to `a` at 500 ms, and then, at 400 ms, one to `b` and one more to `a`.
fn batches_as_the_clock_steps_back() -> [Batch; 3] {
    let mut log = Log { clock_ms: 500, ..Log::default() };
    let first = log.append("a", None, "xyz");
    log.clock_ms = 400;
    [first, log.append("b", None, "x"), log.append("a", None, "x")].map(batch)
}

#[test]
fn each_partition_counts_its_own_offsets() {
    let firsts = batches_as_the_clock_steps_back().map(|batch| batch.first);
    assert_eq!(firsts, [Offset(0), Offset(0), Offset(3)]);
}

#[test]
fn a_partitions_time_never_goes_back() {
    let timestamps_ms = batches_as_the_clock_steps_back().map(|batch| batch.timestamp_ms);
    assert_eq!(timestamps_ms, [500, 400, 500]);
}

#[test]
fn a_retry_is_answered_with_the_original_offset_instead_of_being_appended() {
    let mut log = Log::default();
    log.append("t", None, "..");
    log.send("p", 0, "ab");
    log.send("p", 2, "c");
    assert_eq!(log.send("p", 0, "ab"), Applied::Duplicate(Offset(2)));
    assert_eq!(log.state.partition("t").unwrap().end, Offset(5));
}

#[test]
fn other_records_or_a_skipped_sequence_are_a_mismatch() {
    let mut log = Log::default();
    log.send("p", 0, "ab");
    for (sequence, values) in [(0, "aX"), (1, "b"), (3, "d"), (u64::MAX, "z")] {
        let mismatch = Refusal::SequenceMismatch { sequence, next_sequence: 2 };
        assert_eq!(log.send("p", sequence, values), Applied::Refused(mismatch));
    }
}

#[test]
fn a_producer_is_known_only_where_it_has_appended() {
    let mut log = Log::default();
    log.send("p", 0, "a");
    assert_eq!(log.append("other", Some(("p", 1)), "b"), too_old(1, 0));
}

#[test]
fn a_refused_batch_creates_no_topic() {
    let mut log = Log::default();
    assert_eq!(log.send("p", 1, "b"), too_old(1, 0));
    assert_eq!(log.state.partition("t"), None);
}

#[test]
fn the_last_64_batches_are_remembered() {
    let mut log = Log::default();
    for sequence in 0..65 {
        log.send("p", sequence, "x");
    }
    assert_eq!(log.send("p", 0, "x"), too_old(0, 65));
    assert_eq!(log.send("p", 1, "x"), Applied::Duplicate(Offset(1)));
}

#[test]
fn the_checksum_covers_each_value_and_its_length_across_batches() {
    let mut log = Log::default();
    log.send("p", 0, "a");
    log.send("p", 1, "éb");
    let expected = crc32c::crc32c(b"\x01\0\0\0a\x02\0\0\0\xc3\xa9\x01\0\0\0b");
    assert_eq!(log.state.producer("t", "p").unwrap().values_crc32c, expected);
}

#[test]
fn no_topic_is_created_past_the_limit() {
    let mut log = Log::default();
    for topic in 0..MAX_PARTITIONS {
        log.state.topics.create(&topic.to_string(), LogIndex(0));
    }
    assert_eq!(log.append("one more", None, "x"), Applied::Refused(Refusal::TooManyTopics));
    assert_eq!(batch(log.append("7", None, "x")).first, Offset(0));
}

#[test]
fn a_state_from_a_checkpoint_goes_on_exactly_like_the_original() {
    let step = |log: &mut Log, step: u64| {
        let topic = ["a", "b"][step as usize % 2];
        let producer = ["p", "q", "r"][step as usize % 3];
        log.clock_ms = (step as i64 * 37) % 50;
        // A new batch, then a retry that is sometimes too old.
        log.append(topic, Some((producer, step / 6)), "x");
        log.append(topic, Some((producer, step / 13)), "x")
    };
    let mut original = Log::default();
    for number in 0..500 {
        step(&mut original, number);
    }
    let mut copy =
        Log { state: ShardState::from_stored(original.state.to_stored()), ..Log::default() };
    copy.entries = original.entries;
    for number in 500..1000 {
        assert_eq!(step(&mut copy, number), step(&mut original, number));
    }
    assert_eq!(copy.state.to_stored(), original.state.to_stored());
}

fn delayed_body() -> Bytes {
    let request = AppendRequest {
        topic: "t".into(),
        records: vec![Record::default()],
        deliver_at_ms: Some(7),
        ..AppendRequest::default()
    };
    let fingerprint = 0;
    EntryBuffer::of(&request.encode_to_vec()).finish(NOW_MS, fingerprint)
}

/// The entry in which [`with_a_trimmed_delayed_batch`] stores its batch, which is also the batch's id.
const DELAYED_ENTRY: u64 = 5;

fn with_a_trimmed_delayed_batch() -> Log {
    let mut log = Log { entries: DELAYED_ENTRY - 1, ..Log::default() };
    assert_eq!(log.apply(&delayed_body()), Applied::Delayed { is_duplicate: false });
    let trim = stored::Trim { through: DELAYED_ENTRY, ..Default::default() };
    log.apply(&control_body(control::Kind::Trim(trim)));
    log
}

impl Log {
    /// Delivers or relocates the batch in [`DELAYED_ENTRY`].
    fn append_again(&mut self, body_of: fn(&[u8], u64, i64) -> Bytes) -> Applied {
        let request = AppendCommand::request_of(&delayed_body());
        self.apply(&body_of(&request, DELAYED_ENTRY, NOW_MS))
    }

    fn restart(&mut self) {
        self.state = ShardState::from_stored(self.state.to_stored());
    }
}

#[test]
fn a_delayed_batch_keeps_its_entry_in_the_log_until_it_is_relocated() {
    let mut log = with_a_trimmed_delayed_batch();
    assert_eq!(log.state.live_start(), LogIndex(DELAYED_ENTRY));
    log.append_again(relocation_body);
    log.restart();
    assert_eq!(log.state.live_start(), LogIndex(7));
}

#[test]
fn a_delayed_batch_is_delivered_once() {
    let mut log = with_a_trimmed_delayed_batch();
    log.append_again(relocation_body);
    log.restart();
    assert_eq!(batch(log.append_again(delivery_body)).first, Offset(0));
    assert_eq!(log.append_again(delivery_body), Applied::Done);
    assert_eq!(log.append_again(relocation_body), Applied::Done);
    assert_eq!(log.state.partition("t").unwrap().end, Offset(1));
    assert!(log.state.schedule.is_empty());
}

#[test]
fn no_batch_is_scheduled_past_the_limit() {
    let mut log = Log { entries: MAX_PENDING.get() as u64, ..Log::default() };
    let entries = Vec::from_iter(1..MAX_PENDING.get() as u64);
    log.state.schedule = Schedule::from_stored(stored::Schedule {
        deliver_at_ms: vec![0; entries.len()],
        bytes: vec![0; entries.len()],
        ids: entries.clone(),
        entries,
        ..Default::default()
    });
    assert_eq!(log.apply(&delayed_body()), Applied::Delayed { is_duplicate: false });
    assert_eq!(log.apply(&delayed_body()), Applied::Refused(Refusal::TooManyPending));
}

#[test]
fn no_position_is_added_past_the_limit() {
    let limit = 100_000;
    let mut log = Log::default();
    log.append("t", None, "x");
    for group in 0..limit {
        assert_eq!(log.commit(&group.to_string()), Applied::Done);
    }
    assert_eq!(log.commit("one more"), Applied::Refused(Refusal::TooManyPositions { limit }));
    assert_eq!(log.commit("7"), Applied::Done);
}
