//! The paths that a quiet cluster never takes, each known by what a node logs on it.
//!
//! A run that reaches none has shown nothing, and a path that a long campaign never reaches is no
//! longer being tested. Both count as failures.

use std::collections::BTreeMap;

const RARE_PATHS: &[(&str, &str)] = &[
    ("uncommitted entries truncated", "truncating entries that the leader has replaced"),
    ("log purged", "purging the log"),
    ("snapshot installed", "installed the leader's snapshot"),
    ("checkpoint worked out from the log", "working out a checkpoint from the log"),
    ("damaged checkpoint done without", "doing without a checkpoint"),
    ("segment repaired", "repaired a segment"),
    ("segment repaired from memory", "entries_from_peers=0"),
    ("log reopened", "reopening the log"),
    ("unflushed tail sent again", "a follower has lost its unflushed tail"),
    ("retry met its original", "a retry has met its original"),
    ("delayed batches relocated", "relocating delayed batches"),
    ("log cleaned up to a goal", "is_goal=true"),
    ("log cleaned because it paid", "is_goal=false"),
    ("file stored on the disks", "is_in_bucket=false outcome=Ok"),
    ("file stored on too few disks", "is_in_bucket=false outcome=Err(Failed)"),
    ("file without room", "outcome=Err(NoRoom)"),
    ("file uploaded", "is_in_bucket=true outcome=Ok"),
    ("upload failed", "is_in_bucket=true outcome=Err"),
    ("round of files given up", "a round's files may not have been listed"),
    ("files cleared of erased records", "taking erased records out of files"),
    ("files cleared of expired records", "taking expired records out of files"),
    ("partition compacted into files", "compacting a partition into files"),
    ("lacking file fetched", "fetching a listed file that this node lacks"),
    ("damaged file noticed", "fetching a file of the archive again"),
    ("log evicted to the bucket", "is_evicting=true"),
    ("garbage found by a listing", "a listing has found garbage in the bucket"),
    ("bucket usable again", "the bucket works again"),
    ("closed port noticed", "the leader's port is closed"),
    ("far leader given up", "the leader answers too slowly"),
    ("lead handed over", "handing over the lead"),
    ("sick leader stepped down", "the disk is "),
    ("disk found full", "less is free than storage.min_free"),
    ("commit refused to keep the reserve", "no room for an entry class=Position"),
    ("log cleaned at any cost", "is_at_any_cost=true"),
    ("reopened without entries that had no room", "its last entries have no room"),
    ("snapshot borrowed by a full node", "another node has deleted more of the log"),
    ("checkpoint skipped for lack of room", "the disk has no room for a checkpoint"),
    ("forgotten producer refused", "refusing a producer that may have been forgotten"),
    ("abandoned groups dropped", "dropped the positions of abandoned Kafka groups"),
    ("own clock overruled", "going by the other nodes' clocks"),
    ("own settings overruled", "leading by the settings of the majority"),
    ("learner promoted", "this node has caught up, and votes"),
    ("member removed", "removing a member"),
    ("outdated folder rejoined", "this folder is outdated"),
    ("cluster version raised", "raised the cluster version"),
];

/// Founding a cluster takes some of them, so only what follows this line in a timeline counts.
pub const FOUNDED: &str = "the cluster is founded";

/// How often a timeline shows each of them.
pub fn count(timeline: &str) -> BTreeMap<String, u64> {
    let timeline = timeline.split_once(FOUNDED).map_or("", |(_, rest)| rest);
    let count = |logged: &str| timeline.matches(logged).count() as u64;
    RARE_PATHS.iter().map(|(name, logged)| (name.to_string(), count(logged))).collect()
}
