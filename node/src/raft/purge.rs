//! Deletes the start of the log once retention has trimmed it. It runs on every node.
//!
//! openraft purges the log up to the snapshot, so this task moves the snapshot forward and then
//! tells openraft. On a leader, openraft holds a purge back for the followers that still need its
//! entries. They get one interval to take them. After that their streams are failed, and they start
//! again from the snapshot.

use std::sync::Arc;
use std::time::Duration;

use raftlog_core::{Error, LogIndex};
use tokio::sync::watch;

use super::Replica;
use crate::store::Store;

const PURGE_INTERVAL: Duration = Duration::from_millis(250);

pub async fn run(replica: Arc<Replica>, overdue_purge: watch::Sender<LogIndex>) {
    let store = &replica.store;
    let mut applied = store.applied.subscribe();
    // The last entry of the snapshot that this task adopted last.
    let mut adopted = None;
    // `leader::run` reports it if Raft has stopped.
    let purge_up_to_the_snapshot = async || replica.raft.trigger().snapshot().await.ok();
    loop {
        tokio::time::sleep(PURGE_INTERVAL).await;
        let purged = store.log().purged().map(|id| id.index);
        let overdue = adopted.filter(|&last| Some(last) > purged);
        if let Some(last) = overdue {
            overdue_purge.send_replace(last);
            // openraft ignores a trigger that comes while it still reads an earlier snapshot.
            purge_up_to_the_snapshot().await;
        }

        let candidates = trimmed_checkpoints(store, purged);
        if candidates.is_empty() {
            if overdue.is_none() {
                applied.changed().await.ok();
            }
            continue;
        }
        let advancing = store.clone();
        match store.storage.write(move |_| advancing.advance_snapshot(&candidates)).await {
            Ok(Some(last)) => {
                adopted = Some(last);
                purge_up_to_the_snapshot().await;
            }
            Ok(None) => {}
            Err(error) if error.downcast_ref().is_some_and(Error::is_disk_full) => {
                tracing::warn!(%error, "cannot delete old segments yet");
            }
            Err(error) => return store.storage.exit.fail(error),
        }
    }
}

/// The last entries of the checkpoints that could become the snapshot.
fn trimmed_checkpoints(store: &Store, purged: Option<LogIndex>) -> Vec<LogIndex> {
    let purgeable = store.state().purgeable_index();
    let mut candidates = store.index.run_ends();
    candidates.retain(|&last| Some(last) > purged && Some(last) <= purgeable);
    candidates
}
