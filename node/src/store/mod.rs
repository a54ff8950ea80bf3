//! What readers see: the state, the index, and how far they have been applied.
//!
//! The state machine is the only writer. A batch enters the index and the state under one lock,
//! so an offset that the state shows can always be found.

pub mod backup;
pub mod identity;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use raftlog_core::{CommitLog, LogIndex, Offset, TopicIndex};
use tokio::sync::{Notify, watch};

use crate::state::command::Command;
use crate::state::{Applied, ShardState};
use crate::types::pb::stored::control::Kind;
use crate::types::version::SharedVersion;

pub struct Store {
    pub log: Arc<CommitLog>,
    pub index: TopicIndex,
    pub applied: watch::Sender<Option<LogIndex>>,
    /// A delayed batch has been stored.
    pub scheduled: Notify,
    state: Mutex<ShardState>,
    /// Follows the state's version, for the calls between nodes.
    active_version: SharedVersion,
    /// When this process last saw the age clock move, or else when it started.
    ticked: Mutex<Instant>,
    /// By topic name, so that an append wakes only that topic's followers.
    followed: Mutex<HashMap<String, watch::Sender<()>>>,
}

impl Store {
    pub fn new(
        log: Arc<CommitLog>,
        index: TopicIndex,
        state: ShardState,
        active_version: SharedVersion,
    ) -> Self {
        active_version.raise_to(state.version());
        let applied = watch::Sender::new(None);
        let (state, ticked) = (Mutex::new(state), Mutex::new(Instant::now()));
        Self {
            log,
            index,
            applied,
            scheduled: Notify::new(),
            state,
            active_version,
            ticked,
            followed: Mutex::default(),
        }
    }

    /// Never held across IO.
    pub fn state(&self) -> MutexGuard<'_, ShardState> {
        self.state.lock()
    }

    /// Takes on a leader's snapshot.
    pub fn replace_state(&self, state: ShardState) {
        *self.ticked.lock() = Instant::now();
        self.active_version.raise_to(state.version());
        *self.state() = state;
    }

    /// By how much the age clock is behind, at least.
    pub fn since_tick(&self) -> Duration {
        self.ticked.lock().elapsed()
    }

    pub fn apply(&self, entry: LogIndex, command: &Command<'_>) -> Applied {
        let mut state = self.state();
        let applied = state.apply(entry, command);
        match (command, applied) {
            (Command::Append(append) | Command::Deliver(append), Applied::New(topic, batch)) => {
                self.index.add(topic, batch);
                let keys = (batch.first.0..)
                    .map(Offset)
                    .zip(append.request.parsed_records().map(|it| it.key));
                self.index.add_keys(topic, keys.filter(|(_, key)| !key.is_empty()));
                drop(state);
                if let Some(followers) = self.followed.lock().get(append.request.topic) {
                    followers.send_replace(());
                }
            }
            (Command::Control(Kind::Tick(_)), _) => *self.ticked.lock() = Instant::now(),
            (Command::Control(Kind::RaiseVersion(_)), _) => {
                self.active_version.raise_to(state.version());
            }
            (_, Applied::Delayed { .. }) => self.scheduled.notify_one(),
            _ => {}
        }
        applied
    }

    /// Begins to watch a topic, which need not exist. Subscribe first, then look at the state.
    pub fn subscribe(self: &Arc<Self>, topic: &str) -> Subscription {
        let changes = self.followed.lock().entry(topic.to_owned()).or_default().subscribe();
        Subscription { topics: self.clone(), topic: topic.to_owned(), changes: Some(changes) }
    }
}

pub struct Subscription {
    topics: Arc<Store>,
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
