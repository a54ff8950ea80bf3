//! Reads many partitions from nodes of cluster version 2, which have no `FollowPartitions`.

use crate::consumer::streams::{Follow, FollowPartitions, Stream};

/// A stream for each partition, in place of the one that no node has taken.
pub(super) fn one_stream_each(refused: FollowPartitions) -> impl Iterator<Item = Stream> {
    let FollowPartitions { source, cursors, .. } = refused;
    cursors
        .into_iter()
        .map(move |(partition, cursor)| Stream::One(Follow::new(source.clone(), partition, cursor)))
}
