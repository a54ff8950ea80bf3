//! What a log of version 1 needs before it is raised to version 2.

use std::sync::Arc;

use prost::Message;
use raftlog_runtime::error::Error;
use raftlog_state::stored::control::Kind;
use raftlog_state::stored::{Checkpoint, Trim};
use raftlog_state::version::Version;

use crate::Shard;

/// A log that `recover` has left may lack the trim that its snapshot came from. The cleaner would take
/// the expired records for lost ones, so this logs that trim.
pub(crate) async fn trim_rescued_log(shard: &Arc<Shard>) -> Result<(), Error> {
    let is_of_version_1 = shard.state().version() == Version::FIRST;
    if !is_of_version_1 || shard.store.is_complete() || !shard.is_the_only_voter() {
        return Ok(());
    }
    let loaded = shard.storage.blocking(|storage| {
        anyhow::Ok(Checkpoint::decode(storage.checkpoints.snapshot()?.unwrap_or_default())?)
    });
    let snapshot = loaded.await.map_err(|error| {
        shard.storage.exit.fail(error);
        Error::Stopping
    })?;
    let partitions = snapshot.state.unwrap_or_default().topics;
    let ends = partitions.into_iter().map(|partition| partition.end_offset);
    let (topics, first_offsets) = (0..).zip(ends).unzip();
    let trim = Trim { through: snapshot.last.unwrap_or_default().index, topics, first_offsets };
    if shard.state().retention.trimmed().is_none_or(|trimmed| trimmed.0 < trim.through) {
        shard.commit_control(Kind::Trim(trim)).await?;
    }
    Ok(())
}
