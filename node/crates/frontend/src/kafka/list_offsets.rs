//! ListOffsets: where a partition begins and ends, and which offset a time has.

use raftlog_broker::{MetadataView, TopicPartition};
use raftlog_core::Offset;
use raftlog_runtime::error::Error;

use crate::kafka::codes::{Code, Context};
use crate::kafka::wire::{ByTopic, Malformed, Reader, Writer, partitions, repeated, with_items};
use crate::kafka::{Call, Request};

/// The times that ask for the end of a partition, and for its start.
const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const NO_OFFSET: i64 = -1;
const NO_TIME: i64 = -1;

/// With a time for each partition.
pub struct ListOffsets(ByTopic<i64>);

/// An offset and its record's time.
async fn look_up(
    call: &Call,
    metadata: &MetadataView,
    partition: &TopicPartition,
    time_ms: i64,
) -> Result<Option<(Offset, i64)>, Error> {
    match time_ms {
        LATEST => Ok(Some((metadata.partition(partition)?.end, NO_TIME))),
        EARLIEST => Ok(Some((metadata.partition(partition)?.first, NO_TIME))),
        _ => call.broker.reader.seek_event_time(metadata, partition, time_ms).await,
    }
}

impl Request for ListOffsets {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let _replica_id = body.i32()?;
        let _isolation_level = body.since(2, Reader::i8)?;
        let time = |body: &mut Reader<'_>| {
            let _leader_epoch = body.since(4, Reader::i32)?;
            body.i64()
        };
        body.by_topic(time).map(Self)
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let metadata = call.metadata().await;
        let mut outcomes = Vec::new();
        let repeated = repeated(partitions(&self.0).map(|(partition, _)| partition));
        for (partition, time_ms) in partitions(&self.0) {
            let refuse = |error| call.code(Context::Read, error);
            outcomes.push(match &metadata {
                _ if repeated.contains(partition) => Err(Code::InvalidRequest),
                // Lower numbers are questions of later versions, such as -3 for the latest time.
                _ if *time_ms < EARLIEST => Err(Code::UnsupportedVersion),
                Ok(metadata) => look_up(call, metadata, partition, *time_ms).await.map_err(refuse),
                Err(error) => Err(refuse(error.clone())),
            });
        }
        out.throttle_time_since(2);
        out.by_topic(with_items(self.0, outcomes), |out, _, outcome| {
            let found = outcome.ok().flatten();
            let leader_epoch = -1;
            out.code_of(&outcome);
            out.i64(found.map_or(NO_TIME, |(_, time_ms)| time_ms));
            out.i64(found.map_or(NO_OFFSET, |(offset, _)| offset.0 as i64));
            out.since(4, |out| out.i32(leader_epoch));
        });
        Ok(())
    }
}
