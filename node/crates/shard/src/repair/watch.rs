//! Notices within a second or so when a running node's files are deleted.
//!
//! A sealed segment is written again. Without any other file that cannot be derived, the next start
//! would refuse the directory, so nothing that this node flushes is safe any more, and it stops.

use std::sync::Arc;
use std::time::Duration;

use raftlog_core::{Error, LogIndex, Result};
use raftlog_runtime::exit::with_next_step;
use raftlog_store::Storage;
use tokio::task::JoinHandle;

use crate::repair::Repairer;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const FAILED_REPAIR_BACKOFF: Duration = Duration::from_secs(10);

pub(crate) async fn watch_files(repairer: Arc<Repairer>) {
    let storage = &repairer.storage;
    // A task of its own, so that the checks go on during a long repair.
    let mut repairing: Option<JoinHandle<_>> = None;
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let missing = match storage.blocking(check).await {
            Ok(missing) => missing,
            Err(Error::Closed) => return,
            Err(error) => return storage.exit.fail(with_next_step(error)),
        };
        if !missing.is_empty() && repairing.as_ref().is_none_or(JoinHandle::is_finished) {
            repairing = Some(storage.env.spawn(repair_all(repairer.clone(), missing)));
        }
    }
}

/// Returns one entry of each sealed segment that is missing. Blocks.
fn check(storage: &Storage) -> Result<Vec<LogIndex>> {
    let missing = storage.log.check_files()?;
    storage.identity.require()?;
    if storage.log.purged().is_some() {
        storage.checkpoints.require_snapshot()?;
    }
    Ok(missing)
}

async fn repair_all(repairer: Arc<Repairer>, segments: Vec<LogIndex>) {
    let mut has_failed = false;
    for entry in segments {
        // The repair logs and counts its own failure.
        has_failed |= repairer.repair(entry).await.is_err();
    }
    if has_failed {
        tokio::time::sleep(FAILED_REPAIR_BACKOFF).await;
    }
}
