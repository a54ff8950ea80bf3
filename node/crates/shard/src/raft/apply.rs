//! Applies one committed entry, and adds it to the digest.
//!
//! The state machine does that as entries commit, and `replay.rs` does it again for a checkpoint that was
//! thinned out. Their digests must never differ, so both go through here.

use openraft::EntryPayload;
use raftlog_core::extend_crc32c;
use raftlog_proto::Failure;
use raftlog_state::Applied;
use raftlog_state::entry::command::Command;
use raftlog_store::Digests;

use crate::raft::convert::id_to_stored;
use crate::raft::types::{Entry, StoredMembership};

/// `apply` is given the entry's command, if it has one. Returns what that came to.
pub(super) fn apply_entry(
    entry: Entry,
    membership: &mut StoredMembership,
    digests: &Digests,
    apply: impl FnOnce(&Command<'_>) -> Result<Applied, Failure>,
) -> anyhow::Result<Option<Applied>> {
    // Raft's own entries have no command, and add only their ids to the digest.
    let mut body_crc32c = 0;
    let applied = match entry.payload {
        EntryPayload::Blank => None,
        EntryPayload::Membership(members) => {
            *membership = StoredMembership::new(Some(entry.log_id), members);
            None
        }
        EntryPayload::Normal(proposal) => {
            // The checksum comes first, since reading in order brings the body into the cache.
            // Parsing hops from record to record, and would wait for memory at each.
            body_crc32c = extend_crc32c(0, &proposal.body);
            Some(apply(&Command::parse(&proposal.body)?)?)
        }
    };
    digests.absorb(id_to_stored(entry.log_id), body_crc32c, applied.as_ref());
    Ok(applied)
}
