//! Reads the archive's figures out of a status.

use bytesize::ByteSize;
use raftlog_proto::v1::{ArchiveStatus, NodeStatus};

/// The archive as the node that has applied the most sees it. Use this for the figures that come
/// from the replicated state: the sizes, and what is left to do after a restore.
pub fn latest_archive(nodes: &[NodeStatus]) -> Option<&ArchiveStatus> {
    let with_archive = nodes.iter().filter(|node| node.archive.is_some());
    with_archive.max_by_key(|node| node.applied_index)?.archive.as_ref()
}

/// "1.2 GiB on each disk and 30.0 GiB in the bucket". `None` if the archive is empty.
pub fn archive_sizes(nodes: &[NodeStatus]) -> Option<String> {
    let archive = latest_archive(nodes)?;
    let places = [(archive.local_bytes, "on each disk"), (archive.bucket_bytes, "in the bucket")];
    let used = places.into_iter().filter(|(bytes, _)| *bytes > 0);
    let sizes = Vec::from_iter(used.map(|(bytes, place)| format!("{} {place}", ByteSize(bytes))));
    (!sizes.is_empty()).then(|| sizes.join(" and "))
}
