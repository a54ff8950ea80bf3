//! What every node does for the archive: it keeps its copies whole, and gets readers their bytes from the bucket.
//!
//! The crate `raftlog-state` explains the archive. The leader's side, which makes and lists the files, is in
//! `leader/archive/`.
//!
//! # Why no file is lost
//!
//! A file is listed only once a majority of the voters has it on disk, or once the bucket has it. So it is as safe as
//! a committed entry, and each node may purge its log without waiting for its own copy. A node that lacks a file, or
//! finds its copy damaged, fetches the file from any other. The state has the file's checksum, so that needs no leader.
//! A learner votes only once it has all the files, and a voter is removed only if a majority of the rest has.

mod bucket;
mod copies;
mod objects;
mod status;
mod upkeep;

use std::sync::Arc;

pub use bucket::ConfiguredBucket;
pub(crate) use bucket::WatchedBucket;
pub(crate) use copies::{Copies, Unfetched};
pub(crate) use objects::{missing_object, object_folder, object_name, probe_folder, probe_name};
use raftlog_runtime::config::Scrub;
use raftlog_store::Store;
pub(crate) use upkeep::Upkeep;

use crate::Shard;

impl Shard {
    pub(crate) fn start_archive_tasks(self: &Arc<Self>, scrub: Scrub) {
        let env = self.env();
        env.spawn(self.clone().serve_downloads(self.store.downloads.requests()));
        env.spawn(self.clone().tidy_files());
        env.spawn(self.clone().fetch_lacking_files());
        env.spawn(self.clone().scrub_files(scrub));
        if let Some(bucket) = self.bucket.clone() {
            env.spawn(self.clone().watch_bucket(bucket));
            env.spawn(self.clone().recheck_objects());
        }
    }

    /// The bucket, unless there is none or it is failing.
    pub(crate) fn usable_bucket(&self) -> Option<&WatchedBucket> {
        self.bucket.as_deref().filter(|bucket| !bucket.is_failing())
    }

    /// The store for a job that goes through many partitions. It waits for the bucket only while that works, so that
    /// the partitions which are there do not hold up the rest.
    pub(crate) fn store_for_jobs(&self) -> Arc<Store> {
        if self.usable_bucket().is_some() { self.store.patient() } else { self.store.clone() }
    }

    /// What a file of the archive must leave free on a disk: room for the log to go on, and for a snapshot.
    pub(crate) fn bytes_kept_from_files(&self) -> u64 {
        self.storage.health.snapshot_room_bytes() + self.storage.log.segment_bytes()
    }
}
