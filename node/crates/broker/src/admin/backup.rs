//! Streams a backup to a client.
//!
//! While a backup runs, the node keeps segments that it would otherwise delete. So only a few may
//! run at once, and a backup whose client stops reading is abandoned.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, future, stream};
use raftlog_cluster::router::ShardId;
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::error::Error;
use raftlog_shard::Backup;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::admin::ClusterAdmin;

/// How many backups a node serves at once.
pub(super) const MAX_BACKUPS: usize = 2;
/// The slowest supported link carries a chunk in a third of [`BACKUP_STALL_TIMEOUT`].
const MAX_BACKUP_CHUNK_BYTES: usize = 1 << 20;
const BACKUP_STALL_TIMEOUT: Duration = Duration::from_secs(60);
const QUEUED_CHUNKS: usize = 1;

pub struct BackupChunk {
    pub data: Bytes,
    /// The size of the whole file.
    pub estimated_bytes: u64,
}

impl ClusterAdmin {
    /// A file that holds everything that was acknowledged before the call.
    pub async fn backup(
        &self,
        caller: Caller,
    ) -> Result<impl Stream<Item = Result<BackupChunk, Error>> + use<>, Error> {
        self.node.require(&caller, Right::Admin)?;
        let permit = self.backups.clone().try_acquire_owned();
        let permit = permit.map_err(|_| Error::Overloaded("two backups are running".into()))?;
        let backup = self.router.latest(ShardId::Catalog).await?.begin_backup().await?;
        let estimated_bytes = backup.estimated_bytes;

        // With a task of its own, the backup can let go of the log while the client takes nothing.
        let (sender, chunks) = mpsc::channel(QUEUED_CHUNKS);
        let sending = self.node.client_env().spawn(async move {
            let _until_the_backup_ends = permit;
            send_backup(backup, sender).await
        });
        let failure = stream::once(sending).filter_map(|ended| {
            let outcome = ended.ok().flatten().unwrap_or(Err(Error::Stopping));
            future::ready(outcome.err().map(Err))
        });
        let node = self.node.clone();
        let chunks = ReceiverStream::new(chunks).map(move |data| {
            // A token may lose its rights while the stream is open.
            node.require(&caller, Right::Admin)?;
            Ok(BackupChunk { data, estimated_bytes })
        });
        Ok(chunks.chain(failure))
    }
}

async fn send_backup(mut backup: Backup, chunks: mpsc::Sender<Bytes>) -> Result<(), Error> {
    while let Some(mut data) = backup.next_chunk().await? {
        while !data.is_empty() {
            let chunk = data.split_to(data.len().min(MAX_BACKUP_CHUNK_BYTES));
            let sent = chunks.send_timeout(chunk, BACKUP_STALL_TIMEOUT).await;
            sent.map_err(|_| Error::BackupAbandoned)?;
        }
    }
    Ok(())
}
