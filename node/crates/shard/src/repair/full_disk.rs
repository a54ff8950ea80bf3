//! Frees a disk that is too full to learn that it may be freed.
//!
//! A node deletes the start of its log once it has applied the entries that say so. A full follower
//! cannot take those entries. So it borrows the snapshot of a node that has, and begins its log there.

use std::sync::Arc;

use raftlog_core::{EntryId, Error, LogIndex};
use raftlog_runtime::exit::Exit;

use crate::peer_api::FetchRequest;
use crate::repair::Repairer;

pub(crate) async fn free_a_full_disk(repairer: Arc<Repairer>) {
    let storage = &repairer.storage;
    loop {
        storage.until_stuck_for_space().await;
        match repairer.borrow_a_later_snapshot().await {
            Ok(false) => {}
            Ok(true) => {
                let cause = "the disk is full, and another node has deleted more of the log";
                return storage.exit.raise(Exit::Reopen(cause.into()));
            }
            Err(error) if error.is_disk_full() => {
                tracing::warn!(%error, "cannot store another node's snapshot yet");
            }
            Err(error) => return storage.exit.fail(error),
        }
    }
}

impl Repairer {
    /// Returns whether any node has a later snapshot than this one. The next opening installs it.
    async fn borrow_a_later_snapshot(&self) -> Result<bool, Error> {
        let purged = self.storage.log.purged();
        // A node that has purged no further answers with no entry, or with just the first of all.
        let anchor = purged.unwrap_or(EntryId { index: LogIndex(0), term: 0, leader: 0 });
        let request = FetchRequest {
            cluster_id: self.peers.cluster_id.to_string(),
            from: purged.map_or(0, |purged| purged.index.next().0),
            anchor: Some(anchor.into()),
        };
        let answers = self.ask_each_peer(&request).await.err();
        let Some((snapshot, version)) = answers.and_then(|answers| answers.snapshot) else {
            return Ok(false);
        };
        self.store_fetched_snapshot(snapshot, version).await?;
        Ok(true)
    }
}
