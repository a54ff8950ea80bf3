//! Turns a time or a count into an offset, and an offset into a time.

use raftlog_core::Offset;
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_state::Partition;
use raftlog_store::read::seek;

use crate::consume::Reader;
use crate::metadata::{MetadataView, TopicPartition};

#[derive(Clone, Copy)]
pub enum Start {
    Earliest,
    Offset(Offset),
    /// So many records before the end.
    Last(u64),
    TimestampMs(i64),
}

/// Where a reader of the topic begins. It may be below the first offset, or past the end.
pub(crate) async fn resolve_start(
    shard: &Shard,
    topic: &Partition,
    start: Start,
) -> Result<Offset, Error> {
    let topic = topic.clone();
    match start {
        Start::Earliest => Ok(topic.first),
        Start::Offset(offset) => Ok(offset),
        Start::Last(count) if !topic.has_gaps => Ok(Offset(topic.end.0.saturating_sub(count))),
        Start::Last(count) => {
            shard.search(move |store| seek::offset_of_last(store, &topic, count)).await
        }
        Start::TimestampMs(time) => {
            shard.search(move |store| seek::offset_at(store, &topic, time)).await
        }
    }
}

impl Reader {
    /// The leader's timestamp of the batch that has this offset, unless the batch is gone.
    pub async fn append_time(
        &self,
        metadata: &MetadataView,
        partition: &TopicPartition,
        offset: Offset,
    ) -> Result<Option<i64>, Error> {
        let topic = metadata.partition(partition)?.id;
        metadata.shard.search(move |store| seek::timestamp_at(store, topic, offset)).await
    }

    /// The first record whose own time is at least `time_ms`, with that time.
    pub async fn seek_event_time(
        &self,
        metadata: &MetadataView,
        partition: &TopicPartition,
        time_ms: i64,
    ) -> Result<Option<(Offset, i64)>, Error> {
        let topic = metadata.readable(partition)?.clone();
        let seek = move |store: &_| seek::first_by_event_time(store, &topic, time_ms);
        metadata.shard.search(seek).await
    }
}
