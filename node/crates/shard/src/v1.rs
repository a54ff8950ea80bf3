//! What a log of version 1 needs before it is raised to version 2.
//!
//! This serves stored data. A binary of version 1 is refused as a peer (`peers/header.rs`).

use std::sync::Arc;

use prost::Message;
use raftlog_runtime::error::Error;
use raftlog_state::stored::control::Kind;
use raftlog_state::stored::{Checkpoint, Trim};
use raftlog_state::version::Version;

use crate::Shard;

/// Logs the trim that a rescued log's snapshot came from, if the log lacks it.
///
/// A follower that was catching up may have installed a snapshot, and not yet have received the trim
/// that let its leader purge up to there. If `recover` makes that node a cluster of one, its state
/// still lists records that are in no entry. They had expired, but the cleaner would declare them lost.
pub(crate) async fn trim_rescued_log(shard: &Arc<Shard>) -> Result<(), Error> {
    let is_of_version_1 = shard.state().version() == Version::FIRST;
    if !is_of_version_1 || shard.store.is_complete() || !shard.is_the_only_voter() {
        return Ok(());
    }
    let loaded = shard.storage.blocking(|storage| {
        let encoded = storage.checkpoints.snapshot()?.unwrap_or_default();
        anyhow::Ok(Checkpoint::decode(encoded)?)
    });
    let snapshot = loaded.await.map_err(|error| {
        shard.storage.exit.fail(error);
        Error::Stopping
    })?;
    let partitions = snapshot.state.unwrap_or_default().partitions;
    let ends = partitions.into_iter().map(|partition| partition.end_offset);
    // In version 1, a partition's id is its place in this list.
    let (topics, first_offsets) = (0..).zip(ends).unzip();
    let trim = Trim {
        last_origin: None,
        through: snapshot.last.unwrap_or_default().index,
        partitions: topics,
        first_offsets,
    };
    if shard.state().retention.trimmed().is_none_or(|trimmed| trimmed.0 < trim.through) {
        shard.commit_control(Kind::Trim(trim)).await?;
    }
    Ok(())
}
