//! Fetch. Only committed records are served, so there are no leader epochs to check.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use itertools::Itertools;
use raftlog_broker::types::Query;
use raftlog_broker::{Poll, PollSet, Polled, TopicPartition, Wanted};
use raftlog_core::Offset;
use raftlog_runtime::error::Error;

use crate::kafka::codes::{Code, Context};
use crate::kafka::configs::uses_append_time;
use crate::kafka::fetch_session::{NO_SESSION, SESSIONLESS_EPOCH, SessionChange};
use crate::kafka::records::{AppendTimeBatches, Batches};
use crate::kafka::wire::{
    ByTopic, ITEM_BYTES, Malformed, Reader, Writer, partitions, with_items, without_repeats,
};
use crate::kafka::{Call, Request};

const FIRST_VERSION_WITH_SESSIONS: i16 = 7;
const FIRST_VERSION_WITH_ZSTD: i16 = 10;
/// Older clients do not know that code, and would not try again.
const FIRST_VERSION_WITH_STORAGE_ERROR: i16 = 6;
/// The versions that kafka-go's reader sends. It passes markers to its application, and skips to the end of
/// a batch. KafkaJS does neither, so a hidden marker would move that client on by only one offset.
const VERSIONS_THAT_SHOW_MARKERS: [i16; 2] = [5, 10];
/// The version that kafka-python sends up to 2.0. It passes markers to its application, wherever they are.
const VERSION_WITHOUT_MARKERS: i16 = 4;
const NO_OFFSET: i64 = -1;

type Outcome = Result<Polled<Batches>, Code>;

pub struct Fetch {
    max_wait: Duration,
    min_bytes: usize,
    max_bytes: usize,
    session: SessionChange,
}

fn decode_forgotten(body: &mut Reader<'_>) -> Result<Vec<TopicPartition>, Malformed> {
    let topics = body.by_topic(|_| Ok(()))?;
    Ok(partitions(&topics).map(|(partition, ())| partition.clone()).collect())
}

impl Request for Fetch {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let _replica_id = body.i32()?;
        let max_wait = Duration::from_millis(body.amount()?.into());
        let min_bytes = body.amount()? as usize;
        let max_bytes = body.amount()? as usize;
        let _isolation_level = body.i8()?;
        let (id, epoch) = match body.version {
            FIRST_VERSION_WITH_SESSIONS.. => (body.i32()?, body.i32()?),
            _ => (NO_SESSION, SESSIONLESS_EPOCH),
        };
        let wanted = body.by_topic(|body| {
            let _leader_epoch = body.since(9, Reader::i32)?;
            // A negative offset wraps to an offset that is past any end.
            let from = Offset(body.i64()? as u64);
            let _log_start = body.since(5, Reader::i64)?;
            Ok(Wanted { from, max_bytes: body.amount()? as usize, ..Wanted::default() })
        })?;
        let forgotten = body.since(FIRST_VERSION_WITH_SESSIONS, decode_forgotten)?;
        let session = SessionChange { id, epoch, wanted: without_repeats(wanted), forgotten };
        Ok(Self { max_wait, min_bytes, max_bytes, session })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let mut session = call.fetch_session.lock().await;
        let applied = session.apply(&self.session, || call.broker.env().random());
        out.throttle_time_since(1);
        out.since(FIRST_VERSION_WITH_SESSIONS, |out| {
            out.code_of(&applied);
            out.i32(applied.map_or(NO_SESSION, |()| session.id));
        });
        if applied.is_err() || session.partitions.is_empty() {
            out.empty_array();
            return Ok(());
        }
        let mut outcomes = self.poll(call, &mut session.partitions, out.version).await;
        // sarama can send those versions too, and is like KafkaJS.
        if VERSIONS_THAT_SHOW_MARKERS.contains(&out.version) && call.client_id != "sarama" {
            for (partition, outcome) in &mut outcomes {
                if let Ok(Polled { page: Some(page), .. }) = outcome {
                    page.hide_marker(session.partitions.wanted(partition).from);
                }
            }
        }
        // A full fetch has been charged for its answer already.
        let _charge =
            (!self.session.is_full()).then(|| call.meter.charge(outcomes.len() * ITEM_BYTES));
        let topics = match self.session.is_full() {
            true => in_order_of(self.session.wanted, outcomes),
            false => by_topic(outcomes),
        };
        out.by_topic(topics, |out, _, outcome| write_partition(out, outcome));
        Ok(())
    }
}

impl Fetch {
    /// The outcomes that the client does not know yet. After a full fetch, that is one for each partition.
    async fn poll(
        &self,
        call: &Call,
        set: &mut PollSet,
        version: i16,
    ) -> BTreeMap<TopicPartition, Outcome> {
        let poll = Poll {
            query: Query::Kafka { reads_zstd: version >= FIRST_VERSION_WITH_ZSTD },
            min_bytes: self.min_bytes,
            max_bytes: self.max_bytes,
            max_wait: self.max_wait,
            reports_gaps: version != VERSION_WITHOUT_MARKERS,
            waits_past_the_end: false,
            has_other_format: uses_append_time,
            meter: call.meter.clone(),
        };
        let polled = async {
            let metadata = call.metadata().await?;
            call.broker
                .reader
                .poll::<Batches, AppendTimeBatches>(&call.caller, metadata, set, &poll)
                .await
        };
        let refuse = |error| match call.code(Context::Read, error) {
            Code::StorageError if version < FIRST_VERSION_WITH_STORAGE_ERROR => Code::NotLeader,
            code => code,
        };
        match polled.await.map_err(refuse) {
            Ok(polled) => polled
                .into_iter()
                .map(|(partition, polled)| (partition, polled.map_err(refuse)))
                .collect(),
            Err(code) => set.start_over().map(|partition| (partition.clone(), Err(code))).collect(),
        }
    }
}

/// Some clients match a full fetch's answer to their request by position.
fn in_order_of(
    request: ByTopic<Wanted>,
    mut outcomes: BTreeMap<TopicPartition, Outcome>,
) -> ByTopic<Outcome> {
    let outcome_of =
        |(partition, _): &_| outcomes.remove(partition).expect("a full fetch has each outcome");
    let outcomes = Vec::from_iter(partitions(&request).map(outcome_of));
    with_items(request, outcomes)
}

fn by_topic(outcomes: BTreeMap<TopicPartition, Outcome>) -> ByTopic<Outcome> {
    let topics = outcomes.into_iter().chunk_by(|(partition, _)| Arc::clone(&partition.topic));
    topics.into_iter().map(|(topic, partitions)| (topic, partitions.collect())).collect()
}

fn write_partition(out: &mut Writer, outcome: Outcome) {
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
