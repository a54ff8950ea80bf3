//! A version 2 log that overflows a table replays as it did in the release that wrote it.
//!
//! Such a log is too large to store, so each test builds a state that is nearly full and the entries
//! that overflow it. The expected sums are what commit `90b08fc` computed, and never change.

use bytes::Bytes;
use prost::Message;
use raftlog_core::{LogIndex, extend_crc32c};
use raftlog_proto::v1::{AppendRequest, Producer, Record};
use raftlog_state::entry::append::EntryBuffer;
use raftlog_state::entry::command::{Command, control_body};
use raftlog_state::stored::{self, control};
use raftlog_state::{Applied, ShardState};
use raftlog_store::Digests;
use twox_hash::XxHash3_64;

/// The limits of version 2.
const PRODUCERS: u64 = 100_000;
const PRODUCER_BATCHES: u64 = 250_000;
const POSITIONS: u64 = 100_000;

struct Replay {
    state: ShardState,
    digests: Digests,
    last_entry: u64,
}

impl Replay {
    /// At version 2, with the topic `t`, and with whatever `fill` adds to the stored state.
    fn of_a_state(fill: impl FnOnce(&mut stored::ShardState)) -> Self {
        let mut replay =
            Self { state: ShardState::default(), digests: Digests::default(), last_entry: 0 };
        replay.control(control::Kind::RaiseVersion(2));
        replay.append("first", 0);
        let mut stored = replay.state.to_stored();
        fill(&mut stored);
        Self { state: ShardState::from_stored(stored), last_entry: 1 << 20, ..replay }
    }

    fn apply(&mut self, body: &Bytes) -> Applied {
        self.last_entry += 1;
        let command = Command::parse(body).unwrap();
        let applied = self.state.apply(LogIndex(self.last_entry), &command).unwrap();
        let entry = stored::EntryId { term: 1, leader: 1, index: self.last_entry };
        self.digests.absorb(entry, extend_crc32c(0, body), Some(&applied));
        applied
    }

    fn control(&mut self, control: control::Kind) -> Applied {
        self.apply(&control_body(control))
    }

    /// One record, whose fingerprint is its sequence.
    fn append(&mut self, producer: &str, sequence: u64) -> Applied {
        let request = AppendRequest {
            topic: "t".into(),
            records: vec![Record::default()],
            producer: Some(Producer { id: producer.into(), sequence }),
            ..AppendRequest::default()
        };
        let timestamp_ms = 0;
        self.apply(&EntryBuffer::of(&request.encode_to_vec()).finish(timestamp_ms, sequence))
    }

    /// The digest, and a hash of the stored state.
    fn sums(&self) -> (u64, u64) {
        let (_, digest) = self.digests.latest().unwrap();
        (digest, XxHash3_64::oneshot(&self.state.to_stored().encode_to_vec()))
    }
}

/// The producers take turns, so each has two or three batches.
fn producers_with_batches(producers: u64, batches: u64) -> impl Iterator<Item = stored::Producer> {
    (0..producers).map(move |number| {
        let turns = (0..).zip((number..batches).step_by(producers as usize));
        let remembered = turns.map(|(sequence, turn)| stored::RememberedBatch {
            entry: 10 + turn,
            sequence,
            records: 1,
            fingerprint: sequence,
            ..Default::default()
        });
        let id = format!("stored-{number}");
        stored::Producer { id, batches: remembered.collect(), ..Default::default() }
    })
}

#[test]
fn version_2_forgets_the_same_producers_and_batches_as_ever() {
    let mut replay = Replay::of_a_state(|state| {
        state.producers.extend(producers_with_batches(PRODUCERS - 10, PRODUCER_BATCHES - 10));
    });
    for sequence in 0..70 {
        replay.append("busy", sequence);
    }
    assert!(matches!(replay.append("stored-0", 0), Applied::Refused(_)), "the batch is forgotten");
    for number in 0..20 {
        replay.append(&format!("late-{number}"), 0);
    }
    assert!(matches!(replay.append("first", 0), Applied::New(..)), "the producer is forgotten");
    for number in (0..100).chain(50_000..50_100) {
        for sequence in 0..4 {
            replay.append(&format!("stored-{number}"), sequence);
        }
    }
    assert_eq!(replay.sums(), (8193600939487490219, 13061851638507117184));
}

#[test]
fn version_2_refuses_the_same_positions_as_ever() {
    let position = |group: String| stored::CommittedOffset {
        group,
        partition: "t".into(),
        ..Default::default()
    };
    let of_kafka = |group: String, offset| {
        let position = stored::Position { offset, metadata: "m".into(), ..Default::default() };
        let mut positions = stored::Positions { group, ..Default::default() };
        positions.positions.push(position);
        control::Kind::CommitMany(positions)
    };
    let mut replay = Replay::of_a_state(|state| {
        state
            .positions
            .extend((0..POSITIONS - 5).map(|number| position(format!("stored-{number}"))));
    });
    let mut refused = 0;
    for number in 0..20 {
        let outcomes = [
            replay.control(control::Kind::Commit(position(format!("late-{number}")))),
            replay.control(of_kafka(format!("kafka-{number}"), Some(1))),
            replay.control(of_kafka(format!("stored-{number}"), (number % 4 > 0).then_some(1))),
            replay.control(control::Kind::Tick(number << 32)),
        ];
        refused += outcomes.iter().filter(|outcome| **outcome != Applied::Done).count();
    }
    assert_eq!(refused, 30);
    assert_eq!(replay.sums(), (2740310176794648578, 14519576153935049804));
}
