//! Works out a checkpoint that is not on the disk, from the snapshot and the log after it.
//!
//! The state is deterministic, so the result is what the file would hold. That lets retention free
//! each segment as it expires, although a large state keeps a checkpoint for only a few of them.

use anyhow::{Context, Result};
use prost::Message;
use raftlog_core::{Flush, LogIndex};
use raftlog_state::ShardState;
use raftlog_state::stored::Checkpoint;
use raftlog_store::checkpoints::next_entry;
use raftlog_store::{Digests, Storage};

use crate::raft::apply::apply_entry;
use crate::raft::convert::{entry_from_body, id_from_core, meta_of};
use crate::raft::state_machine::Capture;
use crate::raft::types::SnapshotMeta;

/// The checkpoint that ends with `target`, which must be committed and flushed. Blocks.
pub(super) fn checkpoint_at(storage: &Storage, target: LogIndex) -> Result<Checkpoint> {
    let snapshot = Checkpoint::decode(storage.checkpoints.snapshot()?.unwrap_or_default())?;
    let first = next_entry(&snapshot);
    let SnapshotMeta { last_log_id: mut last, last_membership: mut membership } =
        meta_of(&snapshot)?;
    tracing::debug!(%first, %target, "working out a checkpoint from the log");
    let digests = Digests::default();
    digests.reset(snapshot.last, snapshot.digest);
    let mut state = ShardState::from_stored(snapshot.state.unwrap_or_default());

    for index in (first.0..=target.0).map(LogIndex) {
        storage.log.check()?;
        let entry = storage.entry(index)?.with_context(|| format!("entry {index} is gone"))?;
        let id = id_from_core(entry.id);
        let entry = entry_from_body(id, entry.body, Flush::Now)?;
        apply_entry(entry, &mut membership, &digests, |command| state.apply(index, command))?;
        last = Some(id);
    }
    let digest = digests.latest().map_or(0, |(_, digest)| digest);
    Ok(Capture { last, membership, state, digest }.to_checkpoint())
}

#[cfg(test)]
mod tests;
