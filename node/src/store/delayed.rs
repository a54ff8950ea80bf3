//! Reads pending delayed batches, without the records that have been erased.

use bytes::Bytes;

use super::Store;
use super::locate::{EntryReader, Unreadable, malformed_record};
use crate::state::Topic;
use crate::state::command::AppendCommand;
use crate::state::delays::Due;
use crate::state::transaction::Transaction;

pub enum Delayed {
    /// It has been delivered or cancelled.
    Gone,
    /// Its topic has been deleted, or all its records erased.
    Void,
    Pending {
        topic: Box<Topic>,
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
        let Some(topic) = state.topic_of_delayed(view.topic, due).cloned() else {
            return Ok(Delayed::Void);
        };
        let (erased, mut records) = (state.erased_in(&topic), view.record_count);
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
            Delayed::Pending { topic: topic.into(), request, records }
        })
    }
}
