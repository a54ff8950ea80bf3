//! Where cluster version 1 applies or stores anything differently.
//!
//! No node serves at version 1, because a leader raises such a log before it takes a request. But the
//! entries before the raise are still replayed: by a node that starts on an old directory, by a follower
//! that catches up, and after a restore. Replicas compare digests of what each entry came to, so those
//! entries must come to exactly what they did in the release that wrote them. These rules therefore stay
//! for as long as such a log may exist.
//!
//! Most of them have one cause. A checkpoint of version 1 has no field for what later versions added, and
//! a node that restarts from one must reach the same state as a node that keeps running. So at version 1
//! the state notes nothing that its checkpoint would lose.
//!
//! Each function here decides one difference, and no other module of this crate tests for version 1.

use raftlog_core::LogIndex;

use crate::stored::{self, PartitionIdentity};
use crate::version::Version;

/// Whether an entry that raises the version to `target` is the one that ends version 1.
pub(crate) fn is_ended_by_raise(active: Version, target: Version) -> bool {
    active == Version::FIRST && target > active
}

/// What a partition that `entry` creates notes as its creation. Version 1 does not store that entry.
pub(crate) fn creation_entry(version: Version, entry: LogIndex) -> LogIndex {
    if version == Version::FIRST { LogIndex(0) } else { entry }
}

/// Whether the schedule notes the partition of each pending batch. Version 1 does not store it.
pub(crate) fn notes_partition_of_pending_batch(version: Version) -> bool {
    version > Version::FIRST
}

/// Whether the retention clock tells the ages of entries that a trim has passed. From version 2 on, a
/// topic with its own retention may keep records in them.
pub(crate) fn keeps_ages_of_trimmed_entries(version: Version) -> bool {
    version > Version::FIRST
}

/// Whether the cleaner decides where the log starts. If not, [`live_start`] does.
pub(crate) fn has_cleaner(version: Version) -> bool {
    version > Version::FIRST
}

/// The first entry that a log of version 1 needs: the one after the last trim, unless an earlier entry
/// holds a pending batch.
pub(crate) fn live_start(trimmed: Option<LogIndex>, oldest_pending: Option<LogIndex>) -> LogIndex {
    let after_trim = trimmed.map_or(LogIndex(0), LogIndex::next);
    oldest_pending.map_or(after_trim, |pending| pending.min(after_trim))
}

/// The first entry in which a header that begins with `raftlog:` has a meaning, given the entry that ended
/// version 1. Until then such names were free for any use, so an old `raftlog:tombstone` deletes nothing.
pub(crate) fn system_headers_from(version: Version, raised_at: LogIndex) -> LogIndex {
    if version == Version::FIRST { LogIndex(u64::MAX) } else { raised_at.next() }
}

/// At version 1, takes out of a checkpoint the fields that its release did not write.
pub(crate) fn strip_later_fields(version: Version, state: &mut stored::ShardState) {
    if version > Version::FIRST {
        return;
    }
    state.catalog = None;
    state.cleaning = None;
    for partition in &mut state.partitions {
        partition.identity = None;
        partition.settings = None;
    }
}

/// The identity of the partition at `place` in a checkpoint that stores none. Version 1 deletes nothing,
/// and each of its topics has one partition.
pub(crate) fn identity_at(place: u32) -> PartitionIdentity {
    PartitionIdentity { id: place, topic: place, ..PartitionIdentity::default() }
}

/// The next id to give out, after a checkpoint of so many partitions. Version 1 stores no catalog, and has
/// given out exactly one id for each partition.
pub(crate) fn next_partition_id(catalog: &stored::Catalog, partitions: usize) -> u32 {
    catalog.next_partition_id.max(partitions as u32)
}

impl Version {
    /// For a stored protobuf field, which version 1 leaves out so that its bytes stay the same.
    pub fn to_field(self) -> u32 {
        if self == Self::FIRST { 0 } else { self.number() }
    }
}
