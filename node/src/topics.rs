//! What readers see: the ledger, the index, and how far they have been applied.
//!
//! The state machine is the only writer. A batch enters the index and the ledger under one lock,
//! so an offset that the ledger shows can always be found.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use raftlog_core::{CommitLog, LogIndex, TopicIndex};
use tokio::sync::watch;

use crate::ledger::command::AppendCommand;
use crate::ledger::{Applied, Ledger};

pub struct Topics {
    pub log: Arc<CommitLog>,
    pub index: TopicIndex,
    pub applied: watch::Sender<Option<LogIndex>>,
    ledger: Mutex<Ledger>,
    /// By topic name, so that an append wakes only that topic's followers.
    followed: Mutex<HashMap<String, watch::Sender<()>>>,
}

impl Topics {
    pub fn new(log: Arc<CommitLog>, index: TopicIndex, ledger: Ledger) -> Self {
        let applied = watch::Sender::new(None);
        Self { log, index, applied, ledger: Mutex::new(ledger), followed: Mutex::default() }
    }

    /// Never held across IO.
    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock()
    }

    pub fn apply(&self, entry: LogIndex, command: &AppendCommand<'_>) -> Applied {
        let mut ledger = self.ledger();
        let applied = ledger.apply(entry, command);
        if let Applied::New(topic, batch) = applied {
            self.index.add(topic, batch);
            drop(ledger);
            if let Some(followers) = self.followed.lock().get(command.request.topic) {
                followers.send_replace(());
            }
        }
        applied
    }

    /// Begins to watch a topic, which need not exist. Subscribe first, then look at the ledger.
    pub fn subscribe(self: &Arc<Self>, topic: &str) -> Subscription {
        let changes = self.followed.lock().entry(topic.to_owned()).or_default().subscribe();
        Subscription { topics: self.clone(), topic: topic.to_owned(), changes: Some(changes) }
    }
}

pub struct Subscription {
    topics: Arc<Topics>,
    topic: String,
    /// `None` only while being dropped.
    changes: Option<watch::Receiver<()>>,
}

impl Subscription {
    /// Returns once the topic has grown since the last call.
    pub async fn grown(&mut self) {
        if let Some(changes) = &mut self.changes {
            // The sender lives as long as any subscription does.
            changes.changed().await.ok();
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut followed = self.topics.followed.lock();
        self.changes = None;
        if followed.get(&self.topic).is_some_and(watch::Sender::is_closed) {
            followed.remove(&self.topic);
        }
    }
}
