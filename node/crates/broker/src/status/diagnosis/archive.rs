//! What the verdict says of the archive.
//!
//! The verdict is public, so it names files and never their topics. `raftlog archive list` tells
//! what a file holds.

use std::collections::{BTreeMap, BTreeSet};

use raftlog_proto::v1::{ArchiveStatus, NodeStatus};
use raftlog_runtime::archive::latest_archive;
use raftlog_runtime::format::{counted, difference, listed};

use super::culprits::Culprits;

const MAX_FILES_NAMED: usize = 3;

/// The files whose records cannot be read until an operator acts.
pub(super) fn losses(nodes: &[NodeStatus]) -> impl Iterator<Item = String> {
    let cure = |place| format!("put a copy back into {place}, or see `raftlog archive give-up`");
    let lost = named_files(nodes, |archive| &archive.lost_files).map(|files| {
        format!("no node has a good copy of {files}: {}", cure("a node's archive folder"))
    });
    let bad = named_files(nodes, |archive| &archive.bad_objects)
        .map(|files| format!("the bucket has no good copy of {files}: {}", cure("the bucket")));
    lost.into_iter().chain(bad)
}

/// Trouble with the bucket, and files that have fewer copies than they should.
pub(super) fn risks(nodes: &[NodeStatus]) -> impl Iterator<Item = String> {
    // A lost file is lacking too, and has been named already.
    let lacking = Culprits::among(nodes, |node| {
        let archive = node.archive.as_ref()?;
        let files = archive.lacking_files.saturating_sub(archive.lost_files.len() as u64);
        (files > 0).then_some(files)
    });
    differing_urls(nodes).into_iter().chain(bucket_troubles(nodes)).chain(lacking.map(|who| {
        let files = who.figure(|files| counted(files, "file"));
        format!("{} {files} of the archive", who.that("lacks", "lack"))
    }))
}

/// All that may keep the leader from writing a file again.
pub(crate) fn obstacles(nodes: &[NodeStatus]) -> Vec<String> {
    losses(nodes).chain(bucket_troubles(nodes)).collect()
}

fn differing_urls(nodes: &[NodeStatus]) -> Option<String> {
    let urls = archives(nodes).map(|(node, archive)| {
        let url = if archive.bucket_url.is_empty() { "none" } else { &archive.bucket_url };
        (node.name.as_str(), url.to_owned())
    });
    difference("bucket.url", urls)
}

fn bucket_troubles(nodes: &[NodeStatus]) -> impl Iterator<Item = String> {
    let mut by_trouble = BTreeMap::<&str, Culprits<'_>>::new();
    for (node, archive) in archives(nodes).filter(|(_, archive)| !archive.bucket_trouble.is_empty())
    {
        let no_figure = 0;
        by_trouble.entry(&archive.bucket_trouble).or_default().add(node, no_figure);
    }
    by_trouble.into_iter().map(|(trouble, who)| {
        format!("{} trouble with the bucket ({trouble})", who.that("has", "have"))
    })
}

/// What is left to do after a restore.
pub(super) fn remarks(nodes: &[NodeStatus]) -> Vec<String> {
    let Some(archive) = latest_archive(nodes) else { return Vec::new() };
    let is_copying = archive.inherited_files > 0;
    let copying = is_copying.then(|| {
        let files = counted(archive.inherited_files, "file");
        format!("still copying {files} inherited from a former cluster")
    });
    let condition = if is_copying { "the copying is done and " } else { "" };
    let unreleased = archive.unreleased_clusters.iter().map(|id| {
        format!(
            "the objects of the former cluster {id} may hold records that were erased since: once \
             {condition}that cluster is gone for good, run `raftlog bucket release {id}`"
        )
    });
    copying.into_iter().chain(unreleased).collect()
}

fn archives(nodes: &[NodeStatus]) -> impl Iterator<Item = (&NodeStatus, &ArchiveStatus)> {
    nodes.iter().filter_map(|node| Some((node, node.archive.as_ref()?)))
}

/// The first few of the files that any node has in a list.
fn named_files(nodes: &[NodeStatus], list: fn(&ArchiveStatus) -> &Vec<String>) -> Option<String> {
    let files = archives(nodes).flat_map(|(_, archive)| list(archive)).map(String::as_str);
    let mut files = Vec::from_iter(BTreeSet::from_iter(files));
    if files.len() > MAX_FILES_NAMED {
        files.truncate(MAX_FILES_NAMED);
        files.push("others");
    }
    (!files.is_empty()).then(|| listed(&files))
}
