//! What this node knows of the archive's health.

use std::time::Duration;

use raftlog_proto::v1::ArchiveStatus;

use crate::Shard;
use crate::archive::objects::NO_BUCKET;

/// The slowest follower often lacks a new file for a moment.
const TOLERATED_LACK: Duration = Duration::from_secs(3);
const MAX_NAMES: usize = 10;

impl Shard {
    pub fn archive_status(&self) -> ArchiveStatus {
        let archive = self.state().archive.clone();
        let own_id = self.peers.cluster_id.as_str();
        let bucket_trouble = match &self.bucket {
            Some(bucket) => bucket.trouble(),
            None => {
                let mut objects = archive.in_bucket().keys();
                objects.any(|&id| !self.store.files.has(id)).then(|| NO_BUCKET.to_owned())
            }
        };
        let former =
            archive.owners().iter().filter(|owner| owner.has_objects && owner.cluster_id != own_id);
        let bad_objects = self.store.bad_objects().into_iter().map(|(id, _)| id.to_string());
        let findings = self.upkeep.findings.lock();
        let is_overdue =
            findings.lacking_since.is_some_and(|since| since.elapsed() >= TOLERATED_LACK);
        ArchiveStatus {
            local_bytes: archive.sizes().local_bytes,
            bucket_bytes: archive.sizes().bucket_bytes,
            lacking_files: if is_overdue { findings.lacking.len() as u64 } else { 0 },
            lost_files: findings.lost.iter().take(MAX_NAMES).map(ToString::to_string).collect(),
            bad_objects: bad_objects.take(MAX_NAMES).collect(),
            bucket_trouble: bucket_trouble.unwrap_or_default(),
            bucket_url: self
                .bucket
                .as_ref()
                .map(|bucket| bucket.url().to_owned())
                .unwrap_or_default(),
            inherited_files: archive.inherited(own_id).count() as u64,
            unreleased_clusters: former
                .filter(|_| self.bucket.is_some())
                .map(|owner| owner.cluster_id.clone())
                .collect(),
        }
    }

    pub fn has_bucket(&self) -> bool {
        self.bucket.is_some()
    }

    /// This node has all the files that every node should have, as they were listed after this entry.
    pub fn has_files_as_of(&self) -> u64 {
        self.upkeep.findings.lock().complete_as_of
    }

    /// What [`Self::has_files_as_of`] must be on a node that has all the files which are listed here.
    pub(crate) fn files_needed_as_of(&self) -> u64 {
        let archive = &self.state().archive;
        if archive.on_disks().is_empty() { 0 } else { archive.progress().changed_at }
    }

    /// This node's files hold nothing that was hidden before this boundary.
    pub(crate) fn files_cleaned_for(&self) -> u64 {
        self.upkeep.findings.lock().cleaned_for
    }
}
