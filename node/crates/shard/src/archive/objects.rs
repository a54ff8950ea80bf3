//! The archive's files as objects in the bucket: their names, reading them, and deleting a former cluster's.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt, TryStreamExt, future, stream};
use raftlog_core::Error as StorageError;
use raftlog_runtime::env::{BucketError, Object};
use raftlog_runtime::error::Error;
use raftlog_runtime::format::counted;
use raftlog_state::stored::{ArchiveFile, FileId};
use raftlog_store::files::check_file;
use raftlog_store::files::downloads::Download;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::Shard;
use crate::archive::WatchedBucket;
use crate::raft::Leader;

/// Between two probes of a bucket that works, and of one that fails.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
const RECOVERY_INTERVAL: Duration = Duration::from_secs(1);
const RECHECK_INTERVAL: Duration = Duration::from_secs(10);
/// How long a frozen node may hold up the question whether any node can read an object.
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);
const DELETIONS_AT_ONCE: usize = 16;
pub(super) const NO_BUCKET: &str = "the archive has files in a bucket, but bucket.url is not set";

/// Where a cluster keeps the files of its one shard.
pub(crate) fn object_folder(cluster_id: &str) -> String {
    format!("{cluster_id}/0")
}

pub(crate) fn object_name(cluster_id: &str, file: FileId) -> String {
    format!("{}/{file}", object_folder(cluster_id))
}

pub(crate) fn probe_folder(cluster_id: &str) -> String {
    format!("{cluster_id}/probes")
}

/// What a node calls the object with which it probes the bucket.
pub(crate) fn probe_name(node_id: u64) -> String {
    format!("{node_id:016x}")
}

impl Shard {
    /// Every node probes the bucket at its start and after trouble. The leader goes on, so that an outage is
    /// reported even while nothing is read or written.
    pub(super) async fn watch_bucket(self: Arc<Self>, bucket: Arc<WatchedBucket>) {
        let folder = probe_folder(self.peers.cluster_id.as_str());
        let name = probe_name(self.member.node_id);
        let mut is_thorough = true;
        loop {
            if is_thorough || bucket.is_slow() || self.leader() == Leader::Local {
                bucket.probe(&folder, &name, is_thorough).await;
            }
            tokio::select! {
                biased;
                () = bucket.until_failing() => sleep(RECOVERY_INTERVAL).await,
                () = sleep(PROBE_INTERVAL) => {}
            }
            is_thorough = bucket.is_failing();
        }
    }

    /// Reads the objects that were bad again, in case an operator has put good copies back.
    pub(super) async fn recheck_objects(self: Arc<Self>) {
        loop {
            sleep(RECHECK_INTERVAL).await;
            let mut bad_objects = self.store.bad_objects();
            let first = self.env().random() as usize % bad_objects.len().max(1);
            bad_objects.rotate_left(first);
            for (id, _) in bad_objects {
                let Some(file) = self.state().archive.get(id).cloned() else { continue };
                if self.read_whole_object(*file).await.is_err() {
                    break;
                }
                self.store.note_object(id, None);
            }
        }
    }

    /// The whole of a listed file, checked.
    pub async fn read_whole_object(&self, file: ArchiveFile) -> Result<Bytes, StorageError> {
        let content = self.read_object(&file, 0..file.bytes).await?;
        self.env().blocking(move || check_file(&file, &content).map(|()| content)).await
    }

    /// The name of a node that finds a good copy of the file in its bucket. Another node may report that file as
    /// missing just because its own settings are wrong.
    pub async fn node_with_object(&self, file: ArchiveFile) -> Option<String> {
        let own =
            async { self.read_whole_object(file).await.ok().map(|_| self.member.name.clone()) };
        let of_peers = self.peers.roster().into_iter().map(|peer| {
            async move { peer.check_object(file).await.ok().map(|()| peer.name.clone()) }
                .right_future()
        });
        let answers = FuturesUnordered::from_iter(of_peers.chain([own.left_future()]));
        let mut names = answers.filter_map(future::ready);
        timeout(CHECK_TIMEOUT, names.next()).await.ok().flatten()
    }

    pub(super) async fn serve_downloads(
        self: Arc<Self>,
        mut requests: mpsc::UnboundedReceiver<Download>,
    ) {
        while let Some(download) = requests.recv().await {
            let shard = self.clone();
            self.env().spawn(async move {
                let outcome = shard.read_object(&download.file, download.range.clone()).await;
                download.finish(outcome);
            });
        }
    }

    /// All of a range of a listed file.
    pub(crate) async fn read_object(
        &self,
        file: &ArchiveFile,
        range: Range<u32>,
    ) -> Result<Bytes, StorageError> {
        let owner = self.state().archive.owner_of(file).unwrap_or_default().to_owned();
        let outcome = self.read_object_of(&owner, file, range).await;
        // The leader may have replaced the file, and deleted it. Its reader then needs to see the replacement.
        if outcome.as_ref().is_err_and(StorageError::is_damage)
            && self.read_barrier().await.is_err()
        {
            return Err(StorageError::Closed);
        }
        outcome
    }

    pub(super) async fn read_object_of(
        &self,
        cluster_id: &str,
        file: &ArchiveFile,
        range: Range<u32>,
    ) -> Result<Bytes, StorageError> {
        let name = object_name(cluster_id, file.id());
        let failed = |path: String, cause: String| StorageError::Io {
            action: "read from the bucket",
            path: path.into(),
            cause: io::Error::other(cause).into(),
        };
        let Some(bucket) = &self.bucket else { return Err(failed(name, NO_BUCKET.into())) };
        let url = bucket.url_of(&name);
        match bucket.get(&name, range.start.into()..range.end.into()).await {
            Ok(bytes) if bytes.len() == range.len() => {
                self.storage.metrics.counters.downloaded_bytes.inc_by(bytes.len() as u64);
                Ok(bytes)
            }
            Ok(_) => Err(StorageError::damaged(
                url.as_ref(),
                range.start.into(),
                "the object is cut short",
            )),
            Err(BucketError::NotFound) => Err(missing_object(url, file)),
            Err(BucketError::Failed(cause)) => Err(failed(url, cause)),
        }
    }

    /// Deletes all that a cluster which this one was restored from has in the bucket, and returns how many objects
    /// and bytes that was. With `is_dry_run` it only counts. The state must be the latest.
    pub async fn release_cluster(
        &self,
        cluster_id: &str,
        is_dry_run: bool,
    ) -> Result<(u64, u64), Error> {
        let refused = |problem: String| {
            Error::ChangeRefused(format!("cannot release {cluster_id:.64}: {problem}"))
        };
        let own_id = self.peers.cluster_id.as_str();
        let archive = self.state().archive.clone();
        let inherited = archive.inherited(own_id).count() as u64;
        if cluster_id == own_id {
            return Err(refused("that is this cluster".into()));
        } else if archive.owners().iter().all(|owner| owner.cluster_id != cluster_id) {
            return Err(refused("this cluster was not restored from it".into()));
        } else if inherited > 0 {
            let files = counted(inherited, "file");
            return Err(refused(format!(
                "this cluster has yet to copy {files}. See `raftlog status`"
            )));
        }
        let bucket = self.bucket.as_ref().ok_or_else(|| refused("bucket.url is not set".into()))?;
        let failed = |error: BucketError| refused(format!("the bucket has failed: {error}"));
        let mut objects = Vec::<Object>::new();
        bucket.list(cluster_id, |object| objects.push(object)).await.map_err(failed)?;
        let amount = (objects.len() as u64, objects.iter().map(|object| object.bytes).sum());
        if !is_dry_run {
            let delete = |object: Object| async move { bucket.delete(&object.name).await };
            let deletions = stream::iter(objects).map(delete).buffer_unordered(DELETIONS_AT_ONCE);
            deletions.try_collect::<()>().await.map_err(failed)?;
        }
        Ok(amount)
    }
}

pub(crate) fn missing_object(url: String, file: &ArchiveFile) -> StorageError {
    let Range { start, end } = file.offsets();
    StorageError::Missing {
        path: url.into(),
        needed_for: format!("it holds offsets {start} to {}", end.0 - 1),
    }
}
