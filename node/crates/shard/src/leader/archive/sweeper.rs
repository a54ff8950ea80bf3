//! Deletes the bucket's garbage, and notices listed objects that are missing.
//!
//! A file that leaves the list is deleted after a short grace, in which readers and backups on other nodes can finish
//! with it. An *orphan* was never listed: its upload failed, its answer was lost, or its leader was deposed. Only a
//! listing finds those, so there is one at the start of a term, after a failed upload, after `raftlog clean`, and
//! every so often, since an abandoned upload may land at any time.
//!
//! Only objects under this cluster's own id are ever deleted here, and only those that its fence has made garbage,
//! or that former members have probed the bucket with.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use raftlog_core::Error;
use raftlog_runtime::env::{BucketResult, Instant, Object};
use raftlog_state::archive::Archive;
use raftlog_state::stored::FileId;
use raftlog_state::version::Version;
use tokio::time::sleep;

use crate::Shard;
use crate::archive::{
    WatchedBucket, missing_object, object_folder, object_name, probe_folder, probe_name,
};
use crate::leader::LeaderJob;
use crate::leader::archive::Archiver;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// The grace, and the time between listings. Each is at most a tenth of the shortest deadline.
const GRACE: Duration = Duration::from_secs(5);
const LISTING_INTERVAL: Duration = Duration::from_secs(3600);
const MIN_LISTING_INTERVAL: Duration = Duration::from_secs(2);
const DELETIONS_AT_ONCE: usize = 16;

pub(in crate::leader) struct Sweeper {
    archiver: Arc<Archiver>,
    /// As it was at the last step.
    seen: Archive,
    /// Since when each has been known to be garbage.
    garbage: BTreeMap<FileId, Instant>,
    listed_at: Option<Instant>,
}

impl Sweeper {
    pub fn new(archiver: Arc<Archiver>) -> Self {
        Self { archiver, seen: Archive::default(), garbage: BTreeMap::new(), listed_at: None }
    }

    fn note_dropped_files(&mut self, shard: &Shard) {
        // Taken first, so that the state is from after their rounds.
        let new_objects = std::mem::take(&mut *self.archiver.new_objects.lock());
        let archive = shard.state().archive.clone();
        let short_lived = new_objects.into_iter().filter(|&id| archive.is_garbage(id));
        self.garbage.extend(short_lived.map(|id| (id, Instant::now())));
        let own_id = Some(shard.peers.cluster_id.as_str());
        let dropped = self
            .seen
            .dropped_from_bucket(&archive)
            .filter(|file| archive.owner_of(file) == own_id && archive.is_garbage(file.id()));
        self.garbage.extend(dropped.map(|file| (file.id(), Instant::now())));
        if archive.progress().cleaned_for > self.seen.progress().cleaned_for {
            self.archiver.may_have_orphans.store(true, Ordering::Relaxed);
        }
        self.seen = archive;
    }

    async fn list(&mut self, shard: &Arc<Shard>, bucket: &WatchedBucket) -> BucketResult<()> {
        // The state is from before the listing, so each file that it lists was in the bucket by then.
        let Some((state, _)) = self.archiver.settled_state(shard).await else { return Ok(()) };
        let own_id = shard.peers.cluster_id.as_str();
        let mut sizes = BTreeMap::new();
        let note = |Object { name, bytes }| {
            sizes.extend(name.rsplit('/').next().and_then(FileId::parse).map(|id| (id, bytes)));
        };
        bucket.list(&object_folder(own_id), note).await?;
        self.listed_at = Some(Instant::now());

        let checking = shard.clone();
        let folder_url = bucket.url_of(&object_folder(own_id));
        let check = move || {
            note_missing_objects(&checking, &state.archive, &sizes, &folder_url);
            Vec::from_iter(sizes.into_keys().filter(|&id| state.archive.is_garbage(id)))
        };
        for id in shard.env().blocking(check).await {
            self.garbage.entry(id).or_insert_with(|| {
                tracing::debug!(file = %id, "a listing has found garbage in the bucket");
                Instant::now()
            });
        }
        delete_former_members_probes(shard, bucket).await
    }

    async fn delete(&mut self, shard: &Shard, bucket: &WatchedBucket, grace: Duration) {
        let due = self.garbage.iter().filter(|(_, since)| since.elapsed() >= grace);
        let due = Vec::from_iter(due.map(|(&id, _)| id));
        let delete = |id| async move {
            bucket.delete(&object_name(shard.peers.cluster_id.as_str(), id)).await.map(|()| id)
        };
        let mut deletions = stream::iter(due).map(delete).buffer_unordered(DELETIONS_AT_ONCE);
        while let Some(Ok(id)) = deletions.next().await {
            self.garbage.remove(&id);
        }
    }
}

impl LeaderJob for Sweeper {
    async fn step(&mut self, shard: &Arc<Shard>) {
        sleep(CHECK_INTERVAL).await;
        if shard.bucket.is_none() || shard.state().version() < Version::THIRD {
            return;
        }
        self.note_dropped_files(shard);
        let Some(bucket) = shard.usable_bucket() else { return };
        let erase_within = Duration::from_millis(shard.agreed_settings().erase_within_ms);
        let interval = (erase_within / 10).clamp(MIN_LISTING_INTERVAL, LISTING_INTERVAL);
        let orphans = &self.archiver.may_have_orphans;
        let has_waited = |span| self.listed_at.is_none_or(|at| at.elapsed() >= span);
        let is_due = has_waited(MIN_LISTING_INTERVAL)
            && (orphans.swap(false, Ordering::Relaxed) || has_waited(interval));
        if is_due && self.list(shard, bucket).await.is_err() {
            self.archiver.may_have_orphans.store(true, Ordering::Relaxed);
        }
        if !self.garbage.is_empty() {
            let topics = shard.state().topics.clone();
            let own_deadlines = topics
                .partitions_with_own_retention()
                .filter_map(|partition| partition.topic.settings.compact_within_ms);
            let shortest =
                own_deadlines.map(Duration::from_millis).fold(erase_within, Duration::min);
            self.delete(shard, bucket, GRACE.min(shortest / 10)).await;
        }
    }
}

/// A probe that fails may leave its object, which only the same node would write and delete again.
async fn delete_former_members_probes(shard: &Shard, bucket: &WatchedBucket) -> BucketResult<()> {
    let mut probes = Vec::new();
    let folder = probe_folder(shard.peers.cluster_id.as_str());
    bucket.list(&folder, |object| probes.push(object.name)).await?;
    for member in shard.report().members {
        probes.retain(|name| !name.ends_with(&probe_name(member.node_id)));
    }
    for name in probes {
        bucket.delete(&name).await?;
    }
    Ok(())
}

/// Compares this cluster's own files in `archive` with the sizes that a later listing has found.
fn note_missing_objects(
    shard: &Shard,
    archive: &Archive,
    sizes: &BTreeMap<FileId, u64>,
    folder_url: &str,
) {
    let own_id = Some(shard.peers.cluster_id.as_str());
    let now = shard.state().archive.clone();
    let own = archive.in_bucket().values().filter(|file| archive.owner_of(file) == own_id);
    for file in own.filter(|file| now.get(file.id()).is_some()) {
        let url = format!("{folder_url}/{}", file.id());
        match sizes.get(&file.id()) {
            None => shard.store.note_object(file.id(), Some(missing_object(url, file))),
            Some(&bytes) if bytes != u64::from(file.bytes) => {
                shard.store.note_object(
                    file.id(),
                    Some(Error::damaged(url.as_ref(), bytes, "its size is wrong")),
                );
            }
            Some(_) => {}
        }
    }
}
