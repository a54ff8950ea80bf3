//! Streams a backup to a client.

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

/// Each keeps deleted segments on the disk.
pub(super) const MAX_BACKUPS: usize = 2;
/// The slowest supported link carries it in a third of the timeout.
const MAX_BACKUP_CHUNK_BYTES: usize = 1 << 20;
const BACKUP_STALL_TIMEOUT: Duration = Duration::from_secs(60);

pub struct BackupChunk {
    pub data: Bytes,
    /// Of the whole file.
    pub estimated_bytes: u64,
}

impl ClusterAdmin {
    /// A file that holds everything that was acknowledged before the call.
    pub async fn backup(
        &self,
        caller: Caller,
    ) -> Result<impl Stream<Item = Result<BackupChunk, Error>> + use<>, Error> {
        self.node.require(&caller, Right::Admin)?;
        let turn = self.backups.clone().try_acquire_owned();
        let turn = turn.map_err(|_| Error::Overloaded("two backups are running".into()))?;
        let backup = self.router.latest(ShardId::Catalog).await?.begin_backup().await?;
        let estimated_bytes = backup.estimated_bytes;

        // A task of its own, so that it can let go of the log while the client takes nothing.
        let (sender, chunks) = mpsc::channel(1);
        let sending = self.node.client_env().spawn(async move {
            let _until_it_ends = turn;
            send_backup(backup, sender).await
        });
        let failure = stream::once(sending).filter_map(|ended| {
            future::ready(ended.ok().flatten().unwrap_or(Err(Error::Stopping)).err().map(Err))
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
            chunks
                .send_timeout(chunk, BACKUP_STALL_TIMEOUT)
                .await
                .map_err(|_| Error::BackupAbandoned)?;
        }
    }
    Ok(())
}
