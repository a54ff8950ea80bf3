//! Turns a time or a count into an offset, and an offset into a time.

use std::sync::Arc;

use raftlog_core::Offset;
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_state::Partition;
use raftlog_store::read::seek;

use crate::consume::Reader;
use crate::metadata::{MetadataView, TopicPartition};

/// Where a reader wants to begin.
#[derive(Clone, Copy)]
pub enum Start {
    Earliest,
    Offset(Offset),
    /// So many records before the end.
    Last(u64),
    TimestampMs(i64),
}

impl Start {
    /// The offset, if the reader has named one.
    pub(crate) fn offset(self) -> Option<Offset> {
        match self {
            Self::Offset(offset) => Some(offset),
            Self::Earliest | Self::Last(_) | Self::TimestampMs(_) => None,
        }
    }
}

/// The offset at which a reader begins. It may be below the partition's first offset, or past its
/// end.
pub(super) async fn resolve_start(
    shard: &Arc<Shard>,
    partition: &Partition,
    start: Start,
) -> Result<Offset, Error> {
    let partition = partition.clone();
    match start {
        Start::Earliest => Ok(partition.first),
        Start::Offset(offset) => Ok(offset),
        Start::Last(count) if !partition.has_gaps => {
            Ok(Offset(partition.end.0.saturating_sub(count)))
        }
        Start::Last(count) => {
            shard.search(move |store| seek::offset_of_last(store, &partition, count)).await
        }
        Start::TimestampMs(time_ms) => {
            shard.search(move |store| seek::offset_at(store, &partition, time_ms)).await
        }
    }
}

/// Like [`resolve_start`], but fails for an offset that retention has passed.
pub(crate) async fn resolve_retained_start(
    shard: &Arc<Shard>,
    partition: &Partition,
    start: Start,
) -> Result<Offset, Error> {
    let offset = resolve_start(shard, partition, start).await?;
    if offset < partition.first {
        return Err(Error::out_of_range(partition, offset));
    }
    Ok(offset)
}

impl Reader {
    /// The leader's timestamp of the batch that has this offset, unless the batch is gone.
    pub async fn append_time(
        &self,
        metadata: &MetadataView,
        partition: &TopicPartition,
        offset: Offset,
    ) -> Result<Option<i64>, Error> {
        let id = metadata.partition(partition)?.id;
        metadata.shard.search(move |store| seek::timestamp_at(store, id, offset)).await
    }

    /// The offset and the event time of the first record whose event time is at least `time_ms`.
    pub async fn seek_event_time(
        &self,
        metadata: &MetadataView,
        partition: &TopicPartition,
        time_ms: i64,
    ) -> Result<Option<(Offset, i64)>, Error> {
        let partition = metadata.readable(partition)?.clone();
        let seek = move |store: &_| seek::first_by_event_time(store, &partition, time_ms);
        metadata.shard.search(seek).await
    }
}
