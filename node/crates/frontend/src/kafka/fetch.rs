//! Fetch and ListOffsets. Only committed records are served, so there are no leader epochs to check.

use std::time::Duration;

use bytes::Bytes;
use raftlog_broker::{FetchPartition, MetadataView, Poll, Polled, TopicPartition};
use raftlog_core::Offset;
use raftlog_runtime::error::Error;

use crate::kafka::codes::{Code, Context};
use crate::kafka::configs::uses_append_time;
use crate::kafka::records::{AppendTimeBatches, Batches};
use crate::kafka::wire::{
    ByTopic, Malformed, Reader, Writer, partitions, repeated, with_items, without_repeats,
};
use crate::kafka::{Call, Request};

/// The node never begins a fetch session, so clients keep sending whole requests.
const NO_SESSION: i32 = 0;
/// The epochs of a fetch that ends a session or begins one. Both name all their partitions.
const EPOCHS_OF_WHOLE_FETCHES: [i32; 2] = [-1, 0];
/// The versions that kafka-go's reader sends. It passes markers to its application, and skips to the end of
/// a batch. KafkaJS does neither, so a hidden marker would move that client on by only one offset.
const VERSIONS_THAT_SHOW_MARKERS: [i16; 2] = [5, 10];
/// The version that kafka-python sends up to 2.0. It passes markers to its application, wherever they are.
const VERSION_WITHOUT_MARKERS: i16 = 4;
/// The times with which ListOffsets asks for the end of a partition, and for its start.
const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const NO_OFFSET: i64 = -1;
const NO_TIME: i64 = -1;

pub struct Fetch {
    max_wait: Duration,
    min_bytes: usize,
    max_bytes: usize,
    continues_session: bool,
    /// For each partition, the offset to read from and the most bytes to return.
    topics: ByTopic<(Offset, usize)>,
}

impl Request for Fetch {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let _replica_id = body.i32()?;
        let max_wait = Duration::from_millis(body.amount()?.into());
        let min_bytes = body.amount()? as usize;
        let max_bytes = body.amount()? as usize;
        let _isolation_level = body.i8()?;
        let _session_id = body.since(7, Reader::i32)?;
        let session_epoch = body.since(7, Reader::i32)?;
        let topics = body.by_topic(|body| {
            let _leader_epoch = body.since(9, Reader::i32)?;
            // A negative offset wraps to an offset that is past any end.
            let from = Offset(body.i64()? as u64);
            let _log_start = body.since(5, Reader::i64)?;
            Ok((from, body.amount()? as usize))
        })?;
        let continues_session = !EPOCHS_OF_WHOLE_FETCHES.contains(&session_epoch);
        Ok(Self {
            max_wait,
            min_bytes,
            max_bytes,
            continues_session,
            topics: without_repeats(topics),
        })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let Self { max_wait, min_bytes, max_bytes, continues_session, mut topics } = self;
        out.throttle_time_since(1);
        out.since(7, |out| {
            out.code(if continues_session { Code::FetchSessionIdNotFound } else { Code::None });
            out.i32(NO_SESSION);
        });
        if continues_session {
            topics.clear();
        }
        let wanted = |&(ref partition, (from, max_bytes)): &(TopicPartition, _)| FetchPartition {
            partition: partition.clone(),
            from,
            max_bytes,
        };
        let wanted = Vec::from_iter(partitions(&topics).map(wanted));
        let count = wanted.len();
        let poll = Poll {
            partitions: wanted,
            turn: call.number,
            min_bytes,
            max_bytes,
            max_wait: if count == 0 { Duration::ZERO } else { max_wait },
            reports_gaps: out.version != VERSION_WITHOUT_MARKERS,
            has_other_format: uses_append_time,
            meter: call.meter.clone(),
        };
        let polled =
            call.broker.reader.poll::<Batches, AppendTimeBatches>(&call.caller, poll).await;
        let refuse = |error| call.code(Context::Read, error);
        let mut outcomes: Vec<Result<Polled<Batches>, Code>> = match polled.map_err(refuse) {
            Ok(polled) => polled.into_iter().map(|outcome| outcome.map_err(refuse)).collect(),
            Err(code) => (0..count).map(|_| Err(code)).collect(),
        };
        // sarama can send those versions too, and is like KafkaJS.
        if VERSIONS_THAT_SHOW_MARKERS.contains(&out.version) && call.client_id != "sarama" {
            for ((_, (from, _)), outcome) in partitions(&topics).zip(&mut outcomes) {
                if let Ok(Polled { page: Some(page), .. }) = outcome {
                    page.hide_marker(*from);
                }
            }
        }
        out.by_topic(with_items(topics, outcomes), |out, _, outcome| write_partition(out, outcome));
        Ok(())
    }
}

fn write_partition(out: &mut Writer, outcome: Result<Polled<Batches>, Code>) {
    let first = outcome.as_ref().map_or(NO_OFFSET, |polled| polled.first.0 as i64);
    let end = outcome.as_ref().map_or(NO_OFFSET, |polled| polled.end.0 as i64);
    // With no transactions, all that is committed is stable, and nothing was aborted.
    let last_stable = end;
    let no_preferred_replica = -1;
    out.code_of(&outcome);
    out.i64(end);
    out.i64(last_stable);
    out.since(5, |out| out.i64(first));
    // The aborted transactions.
    out.empty_array();
    out.since(11, |out| out.i32(no_preferred_replica));
    match outcome.ok().and_then(|polled| polled.page) {
        Some(page) => out.page(Bytes::from_owner(page)),
        None => out.bytes(b""),
    }
}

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
