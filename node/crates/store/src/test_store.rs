//! A store for tests, which plays the part of Raft: it logs entries, and then applies them.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use raftlog_core::{DataDir, Entry, EntryId, Flush, LogIndex};
use raftlog_proto::v1::{AppendRequest, Record};
use raftlog_state::Applied;
use raftlog_state::entry::append::EntryBuffer;
use raftlog_state::entry::command::{Command, control_body};
use raftlog_state::stored::control::Kind;
use raftlog_state::stored::{TopicChange, TopicSettings, topic_change};
use raftlog_state::upgrade::raise_to;
use raftlog_state::version::{SharedVersion, Version};

use crate::copies::NO_FINGERPRINT;
use crate::{Author, Storage, Store};

const NOW_MS: i64 = 1_800_000_000_000;

pub struct TestStore {
    pub store: Arc<Store>,
    next_to_log: LogIndex,
    next_to_apply: LogIndex,
}

impl TestStore {
    pub async fn beginning_at(first: LogIndex) -> Self {
        Self::in_dir(&DataDir::in_memory(), first).await
    }

    pub async fn in_dir(dir: &DataDir, first: LogIndex) -> Self {
        let storage = Storage::for_test(dir).await;
        let (store, _) = Store::open(storage, SharedVersion::default(), Arc::default()).unwrap();
        Self { store, next_to_log: first, next_to_apply: first }
    }

    /// Logs the entries in one append, so that no marker lies between their frames.
    pub fn log(&mut self, bodies: impl IntoIterator<Item = Bytes>) {
        let mut entries = Vec::new();
        for body in bodies {
            entries
                .push(Entry { id: EntryId { term: 1, leader: 1, index: self.next_to_log }, body });
            self.next_to_log = self.next_to_log.next();
        }
        self.store.log().append(entries, Flush::Now, Box::new(())).unwrap();
        self.store.log().sync().unwrap();
    }

    pub fn apply_before(&mut self, end: LogIndex) {
        while self.next_to_apply < end {
            let index = self.next_to_apply;
            let body = self.store.storage.entry(index).unwrap().unwrap().body;
            let command = Command::parse(&body).unwrap();
            let applied = self.store.apply(index, &command, Author::Other).unwrap();
            assert!(!matches!(applied, Applied::Refused(_)), "entry {index}: {applied:?}");
            self.store.applied.send_replace(Some(index));
            self.next_to_apply = index.next();
        }
    }

    pub fn commit(&mut self, bodies: impl IntoIterator<Item = Bytes>) {
        self.log(bodies);
        self.apply_before(self.next_to_log);
    }
}

pub fn upgrade() -> Bytes {
    control_body(raise_to(Version::MAX))
}

/// The topic has one partition.
pub fn create_topic(name: &str, settings: TopicSettings) -> Bytes {
    let kind = topic_change::Kind::Create(TopicSettings { partitions: 1, ..settings });
    let change = TopicChange { name: name.into(), kind: Some(kind), ..TopicChange::default() };
    control_body(Kind::ChangeTopic(change))
}

/// A batch of one record.
pub fn append(topic: &str, key: &'static str, value_bytes: usize) -> Bytes {
    let record =
        Record { key: key.into(), value: vec![b'v'; value_bytes].into(), ..Record::default() };
    let request =
        AppendRequest { topic: topic.into(), records: vec![record], ..AppendRequest::default() };
    EntryBuffer::of(&request.encode_to_vec()).finish(NOW_MS, NO_FINGERPRINT)
}
