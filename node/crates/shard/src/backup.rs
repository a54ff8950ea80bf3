//! Reads a backup out of a running shard: the snapshot, and the log from there to a committed entry.

use std::sync::Arc;

use bytes::Bytes;
use raftlog_core::{Entry, LogIndex};
use raftlog_runtime::error::Error;
use raftlog_store::backup::Writer;
use raftlog_store::snapshot::Pinned;

use crate::Shard;

const CHUNK_BYTES: usize = 1 << 20;

/// A backup that is being read out. The segments that it covers stay on the disk until it is dropped.
pub struct Backup {
    shard: Arc<Shard>,
    /// `None` once the file is complete.
    rest: Option<Rest>,
    pub estimated_bytes: u64,
}

/// What has yet to be written.
struct Rest {
    pinned: Pinned,
    writer: Writer,
    next: LogIndex,
}

impl Shard {
    /// Covers what has been applied here by now.
    pub async fn begin_backup(self: &Arc<Self>) -> Result<Backup, Error> {
        let store = self.store.clone();
        let pinned = self.env().blocking(move || store.pin_snapshot()).await;
        let pinned = pinned.map_err(|error| Error::BackupFailed(format!("{error:#}")))?;
        let estimated_bytes = pinned.snapshot.len() as u64 + pinned.log.bytes_from(pinned.start);
        // Read last, so that nothing in the backup is of a later version.
        let version = self.state().version();
        let writer = Writer::new(self.peers.cluster_id.as_str(), version);
        let rest = Rest { next: pinned.start, pinned, writer };
        Ok(Backup { shard: self.clone(), rest: Some(rest), estimated_bytes })
    }

    async fn repaired_entry(&self, index: LogIndex) -> Option<Entry> {
        self.repairer.repair(index).await.ok()?;
        self.storage.blocking(move |storage| storage.entry(index)).await.ok()?
    }
}

impl Backup {
    /// The next piece of the file, or `None` after its end.
    pub async fn next_chunk(&mut self) -> Result<Option<Bytes>, Error> {
        let Some(mut rest) = self.rest.take() else { return Ok(None) };
        let fill = move || (rest.fill(), rest);
        let (filled, mut rest) = self.shard.env().blocking(fill).await;
        let is_complete = match filled {
            Ok(is_complete) => is_complete,
            Err(error) => {
                let repaired = self.shard.repaired_entry(rest.next).await;
                rest.add(repaired.ok_or(Error::ReadFailed(error.into()))?);
                false
            }
        };
        let chunk = rest.writer.take();
        self.rest = (!is_complete).then_some(rest);
        Ok(Some(chunk))
    }
}

impl Rest {
    /// Writes about one chunk, and returns whether that completed the file. Blocks.
    fn fill(&mut self) -> raftlog_core::Result<bool> {
        while self.writer.len() < CHUNK_BYTES {
            let snapshot = &mut self.pinned.snapshot;
            if !snapshot.is_empty() {
                self.writer.snapshot(snapshot.split_to(CHUNK_BYTES.min(snapshot.len())));
            } else if Some(self.next) <= self.pinned.last {
                // The entry is absent only if the log was cut meanwhile, as the async mode can do.
                let entry = self.pinned.log.read(self.next)?.ok_or(raftlog_core::Error::Closed)?;
                self.add(entry);
            } else {
                self.writer.end();
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn add(&mut self, entry: Entry) {
        self.writer.entry(entry);
        self.next = self.next.next();
    }
}
