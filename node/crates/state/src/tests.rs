use prost::Message;
use raftlog_core::{Batch, LogIndex, Offset};
use raftlog_proto::v1::{self, AppendRequest, Record};

use super::*;
use crate::entry::append::{self, AppendCommand, EntryBuffer};
use crate::entry::command;
use crate::entry::command::Command;
use crate::limits::{MAX_PARTITIONS, MAX_PENDING};
use crate::stored::control;

#[derive(Default)]
struct Log {
    state: ShardState,
    entries: u64,
    clock_ms: i64,
}

impl Log {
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
        self.entries += 1;
        self.state.apply(LogIndex(self.entries), &Command::parse(&body).unwrap()).unwrap()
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

#[test]
fn each_topic_counts_its_own_offsets_and_its_time_never_goes_back() {
    let mut log = Log { clock_ms: 500, ..Log::default() };
    assert_eq!(batch(log.append("a", None, "xyz")).first, Offset(0));
    log.clock_ms = 400;
    let (other, later) = (batch(log.append("b", None, "x")), batch(log.append("a", None, "x")));
    assert_eq!((other.first, other.timestamp_ms), (Offset(0), 400));
    assert_eq!((later.first, later.timestamp_ms), (Offset(3), 500));
}

#[test]
fn a_retry_gets_the_original_offset_and_appends_nothing() {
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
fn a_producer_is_known_per_topic_and_a_refusal_creates_no_topic() {
    let mut log = Log::default();
    log.send("p", 0, "a");
    assert_eq!(log.append("other", Some(("p", 1)), "b"), too_old(1, 0));
    assert_eq!(log.state.partition("other"), None);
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
fn a_ledger_from_a_checkpoint_goes_on_exactly_like_the_original() {
    let step = |log: &mut Log, step: u64| {
        let (topic, producer) = (["a", "b"][step as usize % 2], ["p", "q", "r"][step as usize % 3]);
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

impl Log {
    fn apply(&mut self, body: &bytes::Bytes) -> Applied {
        self.entries += 1;
        self.state.apply(LogIndex(self.entries), &Command::parse(body).unwrap()).unwrap()
    }

    fn commit(&mut self, group: &str, offset: u64) -> Applied {
        let position = stored::CommittedOffset {
            metadata: String::new(),
            group: group.into(),
            partition: "t".into(),
            offset,
            partition_id: None,
        };
        self.apply(&command::control_body(control::Kind::Commit(position)))
    }
}

fn delayed() -> bytes::Bytes {
    let (records, deliver_at_ms) = (vec![Record::default()], Some(7));
    let request =
        AppendRequest { topic: "t".into(), records, deliver_at_ms, ..AppendRequest::default() };
    EntryBuffer::of(&request.encode_to_vec()).finish(0, 0)
}

#[test]
fn a_delayed_batch_holds_the_log_until_it_is_carried_and_is_delivered_once() {
    let (mut log, body) = (Log { entries: 4, ..Log::default() }, delayed());
    assert_eq!(log.apply(&body), Applied::Delayed { is_duplicate: false });
    log.apply(&command::control_body(control::Kind::Trim(stored::Trim {
        through: 5,
        ..Default::default()
    })));
    assert_eq!(log.state.live_start(), LogIndex(5));
    let body = AppendCommand::request_of(&body);
    log.apply(&append::relocation_body(&body, 5, 0));
    log.state = ShardState::from_stored(log.state.to_stored());
    assert_eq!(log.state.live_start(), LogIndex(7));

    assert_eq!(batch(log.apply(&append::delivery_body(&body, 5, 0))).first, Offset(0));
    for body_of in [append::delivery_body, append::relocation_body] {
        assert_eq!(log.apply(&body_of(&body, 5, 0)), Applied::Done);
    }
    assert_eq!((log.state.partition("t").unwrap().end, log.state.schedule.len()), (Offset(1), 0));
}

#[test]
fn no_batch_is_scheduled_and_no_position_is_added_past_its_limit() {
    let mut log = Log { entries: MAX_PENDING.get() as u64, ..Log::default() };
    let numbers = Vec::from_iter(1..MAX_PENDING.get() as u64);
    let (deliver_at_ms, bytes) = (vec![0; numbers.len()], vec![0; numbers.len()]);
    log.state.schedule = Schedule::from_stored(stored::Schedule {
        deliver_at_ms,
        ids: numbers.clone(),
        entries: numbers,
        bytes,
        partitions: Vec::new(),
    });
    assert_eq!(log.apply(&delayed()), Applied::Delayed { is_duplicate: false });
    assert_eq!(log.apply(&delayed()), Applied::Refused(Refusal::TooManyPending));

    (0..100_000).for_each(|group| assert_eq!(log.commit(&group.to_string(), 0), Applied::Done));
    assert_eq!(
        log.commit("one more", 0),
        Applied::Refused(Refusal::TooManyPositions { limit: 100_000 })
    );
    assert_eq!(log.commit("7", 0), Applied::Done);
}
