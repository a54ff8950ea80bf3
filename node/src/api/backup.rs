//! `Backup`: this node's snapshot, and its log from there up to a committed entry.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, future, stream};
use raftlog_core::{Entry, LogIndex};
use raftlog_proto::v1::BackupChunk;
use raftlog_proto::{Failure, Reason};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::failures;
use super::read::read_barrier;
use crate::blocking::blocking;
use crate::raft::Pinned;
use crate::repair::Repairer;
use crate::server::Node;
use crate::store::backup::Writer;

const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const CHUNK_BYTES: usize = 1 << 20;

/// Each keeps deleted segments on the disk.
static TURNS: Semaphore = Semaphore::const_new(2);

struct Backup {
    pinned: Pinned,
    writer: Writer,
    next: LogIndex,
    last: Option<LogIndex>,
    is_done: bool,
    _turn: SemaphorePermit<'static>,
}

pub async fn take(
    node: &Node,
) -> Result<impl Stream<Item = Result<BackupChunk, Status>> + use<>, Failure> {
    let _turn = TURNS.try_acquire().map_err(|_| failures::overloaded("two backups are running"))?;
    let last = *read_barrier(node).await?.applied.borrow();
    let replica = node.replica.wait().await;
    let snapshots = replica.snapshots.clone();
    let pinned = blocking(move || snapshots.pin()).await;
    let pinned =
        pinned.map_err(|error| Failure::new(Reason::StorageFailed, format!("{error:#}")))?;

    let estimated_bytes = pinned.snapshot.len() as u64 + pinned.log.bytes_from(pinned.start);
    // Read last, so that nothing in the backup is of a later version.
    let version = replica.topics.state().version();
    let (writer, next) = (Writer::new(&replica.peers.cluster_id, version), pinned.start);
    let backup = Backup { pinned, writer, next, last, is_done: false, _turn };
    let (chunks, taken) = mpsc::channel(1);
    // A task of its own, so that it can let go of the log while the client takes nothing.
    let ending = tokio::spawn(send(backup, replica.repairer.clone(), chunks));
    let failure =
        stream::once(ending).filter_map(|ending| future::ready(ending.ok().and_then(Result::err)));
    let chunks =
        ReceiverStream::new(taken).map(move |data| Ok(BackupChunk { data, estimated_bytes }));
    Ok(chunks.chain(failure.map(|failure| Err(failure.into()))))
}

async fn send(
    mut backup: Backup,
    repairer: Arc<Repairer>,
    chunks: mpsc::Sender<Bytes>,
) -> Result<(), Failure> {
    while !backup.is_done {
        let filled;
        (filled, backup) = blocking(move || (backup.fill(), backup)).await;
        if let Err(error) = filled {
            backup.add(
                repaired(&repairer, backup.next).await.ok_or_else(|| failures::storage(&error))?,
            );
        }
        let stalled = |_| {
            Failure::new(Reason::Overloaded, "the client took nothing of the backup for a minute")
        };
        chunks.send_timeout(backup.writer.take(), STALL_TIMEOUT).await.map_err(stalled)?;
    }
    Ok(())
}

async fn repaired(repairer: &Arc<Repairer>, index: LogIndex) -> Option<Entry> {
    repairer.repair(index).await.ok()?;
    let log = repairer.log.clone();
    blocking(move || log.read(index..index.next(), 0)).await.ok()?.pop()
}

impl Backup {
    /// Blocks.
    fn fill(&mut self) -> raftlog_core::Result<()> {
        while self.writer.len() < CHUNK_BYTES && !self.is_done {
            let snapshot = &mut self.pinned.snapshot;
            if !snapshot.is_empty() {
                self.writer.snapshot(snapshot.split_to(CHUNK_BYTES.min(snapshot.len())));
            } else if Some(self.next) <= self.last {
                // It is absent only if the log was cut under it, as the async flush mode can do.
                self.add(self.pinned.log.read(self.next)?.ok_or(raftlog_core::Error::Closed)?);
            } else {
                self.writer.end();
                self.is_done = true;
            }
        }
        Ok(())
    }

    fn add(&mut self, entry: Entry) {
        self.writer.entry(entry);
        self.next = self.next.next();
    }
}
