//! Reads pending delayed batches, without the records that have been erased.

use bytes::Bytes;
use prost::Message;
use raftlog_proto::dead_letter;
use raftlog_proto::limits::NAME_BYTES;
use raftlog_proto::v1::{AppendRequest, Header};
use raftlog_state::Partition;
use raftlog_state::delays::Due;
use raftlog_state::entry::append::AppendCommand;
use raftlog_state::entry::transaction::Transaction;
use raftlog_state::stored::Effects;

use crate::read::locate::{EntryReader, Unreadable, malformed_record};
use crate::{NO_FINGERPRINT, Store};

pub enum Delayed {
    /// The batch has been delivered or cancelled.
    Gone,
    /// The batch's topic has been deleted, or all its records erased.
    Void,
    Pending {
        partition: Box<Partition>,
        request: Bytes,
        records: usize,
    },
}

impl Store {
    /// Blocks.
    pub fn delayed(&self, due: Due) -> Result<Delayed, Unreadable> {
        let (entry, state, body) = loop {
            let state = self.state().clone();
            let Some(held) = state.schedule.get(due) else { return Ok(Delayed::Gone) };
            if let Some(body) = EntryReader::default().read(self, held.entry)? {
                break (held.entry, state, body);
            }
        };
        let command = match Transaction::batches_in(&body) {
            Some(batches) => batches.into_iter().nth(due.first_place().slot as usize),
            None => AppendCommand::parse(&body).ok(),
        };
        let view =
            command.ok_or_else(|| malformed_record(entry, &"there is no delayed batch"))?.request;
        let Some(partition) = state.partition_of_delayed(view.partition, due).cloned() else {
            return Ok(Delayed::Void);
        };
        let erased = state.erased_in(&partition.topic);
        let mut records = view.record_count;
        let request = if erased.is_empty() {
            body.slice_ref(view.encoded())
        } else {
            Bytes::from(view.retaining(|record| {
                let is_erased = erased.hides(record, entry, entry).is_ok_and(|hides| hides);
                records -= usize::from(is_erased);
                !is_erased
            }))
        };
        Ok(if records == 0 {
            Delayed::Void
        } else {
            Delayed::Pending { partition: partition.into(), request, records }
        })
    }
    /// The entry that takes a held batch off the schedule, and keeps a copy of it. Blocks.
    pub fn abandonment(&self, due: Due) -> Result<Option<Bytes>, Unreadable> {
        let copy = match self.delayed(due)? {
            Delayed::Gone => return Ok(None),
            Delayed::Void => None,
            Delayed::Pending { partition, request, .. } => {
                let malformed = |problem| malformed_record(due.first_place().entry, &problem);
                let mut records = AppendRequest::decode(request).map_err(malformed)?.records;
                let source = &partition.topic.name;
                // With this header, an erasure in the source topic reaches the copy.
                let origin =
                    Header { name: dead_letter::TOPIC.into(), value: source.to_string().into() };
                records.iter_mut().for_each(|record| record.headers.push(origin.clone()));
                let topic = unresolved_topic(source);
                Some(AppendRequest { topic, records, ..AppendRequest::default() }.encode_to_vec())
            }
        };
        let effects = Effects { abandons: Some([due].into_iter().collect()), ..Effects::default() };
        let batch = copy.as_deref().map(|request| (NO_FINGERPRINT, request));
        Ok(Some(Transaction::body(self.storage.env.unix_ms(), batch.as_slice(), &effects)))
    }
}

/// Where the held batches of a topic go that nobody has committed or rolled back.
fn unresolved_topic(topic: &str) -> String {
    const SUFFIX: &str = "%UNRESOLVED";
    format!("{}{SUFFIX}", &topic[..topic.floor_char_boundary(NAME_BYTES - SUFFIX.len())])
}
