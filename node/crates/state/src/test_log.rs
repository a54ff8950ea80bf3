//! A state for tests, with the log that is applied to it.
//!
//! Each entry is also applied to a copy that has gone through a checkpoint, and the two must agree. So every
//! test shows too that a checkpoint loses nothing which the test depends on.

use bytes::Bytes;
use prost::Message;
use raftlog_core::LogIndex;
use raftlog_proto::v1::Record;

use crate::entry::append::EntryBuffer;
use crate::entry::command::{Command, control_body};
use crate::entry::request::ProducerView;
use crate::entry::request_writer::for_partition;
use crate::outcome::Applied;
use crate::stored::control::Kind;
use crate::stored::{Limits, TopicChange, TopicSettings, Upgrade, topic_change};
use crate::upgrade::raise_to;
use crate::version::Version;
use crate::{ShardState, limits};

/// The leader's clock in every entry.
pub const NOW_MS: i64 = 1_800_000_000_000;
const FINGERPRINT: u64 = 0;

#[derive(Default)]
pub struct TestLog {
    pub state: ShardState,
    pub entries: u64,
}

impl TestLog {
    /// At the newest version. The default is at version 1.
    pub fn with_limits(change: impl FnOnce(&mut Limits)) -> Self {
        let mut log = Self::default();
        log.upgrade(change);
        log
    }

    pub fn at_version_2() -> Self {
        let mut log = Self::default();
        log.control(raise_to(Version::SECOND));
        log
    }

    pub fn upgrade(&mut self, change: impl FnOnce(&mut Limits)) {
        let mut limits = limits::for_upgrade();
        change(&mut limits);
        self.control(Kind::Upgrade(Upgrade {
            version: Version::MAX.number(),
            limits: Some(limits),
        }));
    }

    pub fn apply(&mut self, body: &Bytes) -> Applied {
        let command = Command::parse(body).unwrap();
        let mut reloaded = ShardState::from_stored(self.state.to_stored());
        self.entries += 1;
        let applied = self.state.apply(LogIndex(self.entries), &command).unwrap();
        assert_eq!(reloaded.apply(LogIndex(self.entries), &command).unwrap(), applied);
        assert_eq!(reloaded.to_stored(), self.state.to_stored());
        applied
    }

    pub fn control(&mut self, kind: Kind) -> Applied {
        self.apply(&control_body(kind))
    }

    pub fn change_topic(&mut self, name: &str, kind: topic_change::Kind) -> Applied {
        let revision = self.state.partition(name).map_or(0, |partition| partition.topic.revision);
        let change =
            TopicChange { name: name.into(), revision, kind: Some(kind), ..Default::default() };
        self.control(Kind::ChangeTopic(change))
    }

    pub fn create(&mut self, name: &str, partitions: u32) {
        let settings = TopicSettings { partitions, ..TopicSettings::default() };
        assert_eq!(self.change_topic(name, topic_change::Kind::Create(settings)), Applied::Done);
    }

    /// Appends one record.
    pub fn append(&mut self, partition: &str, producer: Option<ProducerView<'_>>) -> Applied {
        let body = match producer.filter(|producer| producer.epoch.is_some()) {
            Some(_) => {
                let one_empty_record = b"\x12\0";
                let id = self.state.partition(partition).unwrap().id;
                for_partition(one_empty_record, partition, id, producer)
                    .finish_extended(NOW_MS, FINGERPRINT)
            }
            None => {
                let request = raftlog_proto::v1::AppendRequest {
                    topic: partition.into(),
                    records: vec![Record::default()],
                    producer: producer.map(|ProducerView { id, sequence, .. }| {
                        raftlog_proto::v1::Producer { id: id.into(), sequence }
                    }),
                    ..Default::default()
                };
                EntryBuffer::of(&request.encode_to_vec()).finish(NOW_MS, FINGERPRINT)
            }
        };
        self.apply(&body)
    }
}
