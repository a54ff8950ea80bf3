//! Makes a new file safe: in the bucket, or on the disks of a majority. Only then may it be listed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use raftlog_state::stored::ArchiveFile;
use tokio::time::timeout;
use tonic::{Code, Status};

use crate::Shard;
use crate::archive::{Unfetched, object_name};
use crate::peer_api::NewFile;

/// A follower gets this long to fetch a file, and a second more for each [`MIN_BYTES_PER_SECOND`].
const KEEP_TIMEOUT: Duration = Duration::from_secs(20);
const MIN_BYTES_PER_SECOND: u32 = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::leader) enum Unsafe {
    NoRoom,
    /// The bucket or a node has failed, and its own part of the shard has reported that.
    Failed,
}

pub(super) async fn store_on_disks(
    shard: &Arc<Shard>,
    file: ArchiveFile,
    content: Bytes,
    voters: &BTreeSet<u64>,
) -> Result<(), Unsafe> {
    match shard.store_file(file.id(), content).await {
        Ok(()) => {}
        Err(Unfetched::NoRoom) => return Err(Unsafe::NoRoom),
        Err(_) => return Err(Unsafe::Failed),
    }
    let is_in_bucket = false;
    ask_a_majority(shard, file, is_in_bucket, voters).await.map_err(|refusal| {
        match refusal.code() {
            Code::ResourceExhausted => Unsafe::NoRoom,
            _ => Unsafe::Failed,
        }
    })
}

pub(super) async fn store_in_bucket(
    shard: &Shard,
    file: ArchiveFile,
    content: Bytes,
) -> Result<(), Unsafe> {
    let bucket = shard.usable_bucket().ok_or(Unsafe::Failed)?;
    let name = object_name(shard.peers.cluster_id.as_str(), file.id());
    bucket.put(&name, content).await.map_err(|_| Unsafe::Failed)?;
    shard.storage.metrics.counters.uploaded_bytes.inc_by(file.bytes.into());
    Ok(())
}

/// Checks that a majority finds what this node has uploaded. A `bucket.url` that only this node has, or a folder that
/// is not shared after all, would otherwise leave the only copy in this node's hands.
pub(super) async fn confirm_bucket(
    shard: &Shard,
    file: ArchiveFile,
    voters: &BTreeSet<u64>,
) -> Result<(), Unsafe> {
    let is_in_bucket = true;
    ask_a_majority(shard, file, is_in_bucket, voters).await.map_err(|refusal| {
        if let Some(bucket) =
            shard.bucket.as_ref().filter(|_| refusal.code() == Code::FailedPrecondition)
        {
            let advice = "give all nodes the same bucket";
            bucket.note_upload_trouble(format!(
                "the others cannot read an upload ({}): {advice}",
                refusal.message()
            ));
        }
        Unsafe::Failed
    })
}

/// Asks all followers to keep the file, and returns once this node and enough of them make a majority.
async fn ask_a_majority(
    shard: &Shard,
    file: ArchiveFile,
    is_in_bucket: bool,
    voters: &BTreeSet<u64>,
) -> Result<(), Status> {
    let new = NewFile { file: Some(file), is_in_bucket, holder: shard.member.node_id };
    let limit = KEEP_TIMEOUT + Duration::from_secs((file.bytes / MIN_BYTES_PER_SECOND).into());
    let peers = shard.followers().into_iter().map(|follower| follower.peer);
    let peers = peers.filter(|peer| voters.contains(&peer.id));
    let mut answers = FuturesUnordered::from_iter(peers.map(|peer| async move {
        timeout(limit, peer.keep_file(new))
            .await
            .unwrap_or_else(|_| Err(Status::deadline_exceeded("")))
    }));
    let mut holders = usize::from(voters.contains(&shard.member.node_id));
    let mut refusal = Status::unavailable("");
    while 2 * holders <= voters.len() {
        match answers.next().await {
            Some(Ok(())) => holders += 1,
            // A node that has answered says more than one that is down.
            Some(Err(status))
                if matches!(status.code(), Code::ResourceExhausted | Code::FailedPrecondition) =>
            {
                refusal = status;
            }
            Some(Err(_)) => {}
            None => return Err(refusal),
        }
    }
    Ok(())
}
