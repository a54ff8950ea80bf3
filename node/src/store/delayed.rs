//! Reads pending delayed batches, without the records that have been erased.

use bytes::Bytes;
use raftlog_core::Error;

use super::Store;
use super::locate::{EntryReader, Unreadable};
use crate::state::Topic;
use crate::state::batch::RecordView;
use crate::state::command::AppendCommand;
use crate::state::delays::Due;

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
        let (entry, erasures, body) = loop {
            let state = self.state();
            let Some(held) = state.schedule.get(due) else { return Ok(Delayed::Gone) };
            let erasures = state.erasures.clone();
            drop(state);
            if let Some(body) = EntryReader::default().read(self, held.entry)? {
                break (held.entry, erasures, body);
            }
        };
        let damage = |problem| {
            let problem = format!("entry {entry} is no delayed batch: {problem}");
            Unreadable::Entry(entry, Error::damaged("commitlog".as_ref(), 0, problem))
        };
        let view = AppendCommand::parse(&body).map_err(damage)?.request;
        let Some(topic) = self.state().topic_of_delayed(view.topic, due).cloned() else {
            return Ok(Delayed::Void);
        };
        let (erased, mut records) = (erasures.of(topic.whole), view.record_count);
        let request = if erased.is_empty() {
            AppendCommand::request_of(&body)
        } else {
            Bytes::from(view.retaining(|record| {
                let is_erased = RecordView::parse(record, |_, _| ())
                    .is_ok_and(|it| erased.hides(it.key, entry));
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
