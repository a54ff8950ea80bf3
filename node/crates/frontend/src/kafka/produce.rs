//! Produce and InitProducerId. Whatever `acks` says, a batch is answered only once it is committed.
//!
//! One node leads every partition, so a request can hold a batch for each of them, up to 100 MiB. It is
//! never in memory whole. It is read a window at a time, and each window's batches are converted and
//! submitted before the next window is read. Requests take turns at that, and the others wait in their sockets.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::{Buf, Bytes};
use raftlog_broker::TopicPartition;
use raftlog_broker::types::{BatchWriter, Partition, kafka_producer_id};
use raftlog_core::Offset;
use raftlog_proto::{Reason, limits};
use raftlog_runtime::budgets::Permit;
use raftlog_runtime::error::Error;
use raftlog_runtime::net::Charge;
use tokio::time::timeout;

use crate::kafka::configs::Rules;
use crate::kafka::connection::Closed;
use crate::kafka::frame::Frame;
use crate::kafka::ordering::{Answer, EpochProducer, Pipeline};
use crate::kafka::records::{HEADER_BYTES, Incoming};
use crate::kafka::topics::check_not_internal;
use crate::kafka::wire::{
    ByTopic, CUT_SHORT, ITEM_BYTES, MAX_ITEMS, TOO_MANY_ITEMS, partitions, text_of, with_items,
};
use crate::kafka::{Call, Code, Context, KafkaError, Malformed, Reader, Request, Writer};

/// How much of a request is read at a time, unless one batch is larger.
const WINDOW_BYTES: usize = 1 << 20;
/// A sender that takes longer over a window loses its turn.
const WINDOW_TIMEOUT: Duration = Duration::from_millis(250);
/// Batches are submitted once so many have been read, or so much has been unpacked and built.
const MAX_WAITING_BATCHES: usize = 1024;
const MAX_WORK_BYTES: usize = 2 << 20;
const NO_ANSWER: i16 = 0;
const ALL_REPLICAS: i16 = -1;
const NOT_TOLD: i64 = -1;

/// The fields before the topics.
pub struct Produce {
    acks: i16,
}

/// A batch on its way to the log. `T` is the form that its records are in.
struct Batch<T> {
    named: TopicPartition,
    producer: Option<EpochProducer>,
    content: Result<(T, Partition, Rules), KafkaError>,
}

/// A batch that has its place in the log's order.
struct Accepted {
    answer: Answer,
    partition_start: Offset,
    uses_append_time: bool,
    min_replicas: usize,
}

/// A request whose batches each have their place in the log's order, or have been refused.
pub struct Submitted {
    wants_answer: bool,
    topics: ByTopic<()>,
    /// One for each partition of `topics`.
    outcomes: Vec<Result<Accepted, KafkaError>>,
    _charge: Charge,
}

/// A request that is being read.
struct RequestReader<'a, 'socket> {
    call: &'a Call,
    pipeline: &'a mut Pipeline,
    frame: &'a mut Frame<'socket>,
    acks: i16,
    turn: Option<Permit>,
    /// The batches of this window.
    waiting: VecDeque<Batch<Incoming>>,
    outcomes: Vec<Result<Accepted, KafkaError>>,
    /// A failure that took a wait, and that each further batch would wait for again.
    outage: Option<KafkaError>,
    /// So many replicas have been found in touch.
    replicas_in_touch: usize,
    items: usize,
    charge: Charge,
}

impl Produce {
    pub fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let _transactional_id = body.since(3, Reader::nullable_string)?;
        let (acks, _timeout_ms) = (body.i16()?, body.i32()?);
        Ok(Self { acks })
    }

    /// Reads the rest of the request from `frame`.
    pub async fn submit(
        self,
        call: &Call,
        pipeline: &mut Pipeline,
        frame: &mut Frame<'_>,
    ) -> Result<Submitted, Closed> {
        let mut reader = RequestReader {
            call,
            pipeline,
            frame,
            acks: self.acks,
            turn: None,
            waiting: VecDeque::new(),
            outcomes: Vec::new(),
            outage: None,
            replicas_in_touch: 1,
            items: 0,
            charge: call.meter.charge(0),
        };
        let mut topics = Vec::new();
        for _ in 0..reader.take_count().await? {
            topics.push(reader.take_topic().await?);
        }
        reader.skip(usize::MAX).await?;
        let RequestReader { outcomes, charge, .. } = reader;
        Ok(Submitted { wants_answer: self.acks != NO_ANSWER, topics, outcomes, _charge: charge })
    }
}

impl RequestReader<'_, '_> {
    async fn take(&mut self, length: usize) -> Result<Bytes, Closed> {
        if length > self.frame.remaining() {
            return Err(CUT_SHORT.into());
        } else if length > self.frame.buffer.len() {
            self.submit_waiting().await;
            Box::pin(self.read_window(length.max(WINDOW_BYTES))).await?;
        }
        Ok(self.frame.buffer.split_to(length))
    }

    async fn read_window(&mut self, length: usize) -> Result<(), Closed> {
        if self.turn.is_none() {
            self.frame.shrink();
            let is_long = self.frame.length() > WINDOW_BYTES;
            self.turn = Some(self.pipeline.turn_to_receive(is_long).await);
        }
        let mut filled = std::pin::pin!(self.frame.fill(length));
        if let Ok(filled) = timeout(WINDOW_TIMEOUT, &mut filled).await {
            return filled;
        }
        self.turn = None;
        filled.await
    }

    /// Submits what has been read, and then drops so many bytes.
    async fn skip(&mut self, length: usize) -> Result<(), Closed> {
        self.submit_waiting().await;
        self.turn = None;
        self.frame.skip(length).await
    }

    /// Null is taken for none.
    async fn take_length(&mut self) -> Result<usize, Closed> {
        Ok(self.take(size_of::<i32>()).await?.get_i32().max(0) as usize)
    }

    async fn take_count(&mut self) -> Result<usize, Closed> {
        let count = self.take_length().await?;
        self.items += count;
        if self.items > MAX_ITEMS { Err(TOO_MANY_ITEMS.into()) } else { Ok(count) }
    }

    async fn take_topic(&mut self) -> Result<(Arc<str>, Vec<(TopicPartition, ())>), Closed> {
        let name_length = self.take(size_of::<u16>()).await?.get_u16().into();
        let topic = Arc::<str>::from(text_of(&self.take(name_length).await?));
        self.charge.grow(ITEM_BYTES + 2 * topic.len());
        let mut partitions = Vec::new();
        for _ in 0..self.take_count().await? {
            let number = self.take(size_of::<u32>()).await?.get_u32();
            let partition = TopicPartition { topic: topic.clone(), number };
            self.charge.grow(ITEM_BYTES);
            self.take_batch(partition.clone()).await?;
            partitions.push((partition, ()));
        }
        Ok((topic, partitions))
    }

    async fn take_batch(&mut self, named: TopicPartition) -> Result<(), Closed> {
        let length = self.take_length().await?;
        if length > self.frame.remaining() {
            return Err(CUT_SHORT.into());
        }
        // No topic takes a larger batch, and its header is enough to refuse it.
        let kept = if length > limits::BATCH_BYTES { HEADER_BYTES } else { length };
        let incoming = Incoming::new(self.take(kept).await?, length);
        let producer = incoming.as_ref().ok().and_then(|incoming| incoming.producer);
        let target = self.find_partition(&named).await;
        let content = target.and_then(|(partition, rules)| Ok((incoming?, partition, rules)));
        self.waiting.push_back(Batch { named, producer, content });
        if kept < length {
            self.skip(length - kept).await?;
        } else if self.waiting.len() >= MAX_WAITING_BATCHES {
            self.submit_waiting().await;
        }
        Ok(())
    }

    async fn find_partition(
        &mut self,
        named: &TopicPartition,
    ) -> Result<(Partition, Rules), KafkaError> {
        if !(ALL_REPLICAS..=1).contains(&self.acks) {
            return Err(KafkaError::new(Code::InvalidRequiredAcks, "acks must be 0, 1 or all"));
        }
        check_not_internal(&named.topic)?;
        self.outage.clone().map_or(Ok(()), Err)?;
        let Call { broker, caller, .. } = self.call;
        let partition =
            broker.appender.appendable(caller, named).await.map_err(|error| self.fail(error))?;
        let mut rules = Rules::of(self.call, &partition.topic);
        if self.acks != ALL_REPLICAS {
            rules.min_replicas = 1;
        }
        if rules.min_replicas > self.replicas_in_touch {
            if !broker.appender.has_replicas_in_touch(rules.min_replicas).await {
                let message = "fewer nodes are in touch than min.insync.replicas";
                return Err(KafkaError::new(Code::NotEnoughReplicas, message));
            }
            self.replicas_in_touch = rules.min_replicas;
        }
        Ok((partition, rules))
    }

    fn fail(&mut self, error: Error) -> KafkaError {
        let is_outage = matches!(error.reason(), Reason::NoLeader | Reason::Overloaded);
        let error = self.call.kafka_error(Context::Produce, error);
        if is_outage {
            self.outage = Some(error.clone());
        }
        error
    }

    async fn submit_waiting(&mut self) {
        let is_compressed = |batch: &Batch<Incoming>| {
            batch.content.as_ref().is_ok_and(|(incoming, ..)| incoming.is_compressed())
        };
        let is_quick =
            self.frame.length() <= WINDOW_BYTES && !self.waiting.iter().any(is_compressed);
        while !self.waiting.is_empty() {
            let _turn = if is_quick { None } else { Some(self.pipeline.turn_to_convert().await) };
            let waiting = std::mem::take(&mut self.waiting);
            let (converted, rest) = match is_quick {
                true => convert_some(waiting),
                false => self.call.broker.budgets().work.spawn_cpu(|| convert_some(waiting)).await,
            };
            self.waiting = rest;
            let bytes_of = |batch: &Batch<BatchWriter>| {
                batch.content.as_ref().map_or(0, |(records, ..)| records.bytes())
            };
            let mut charge = self.call.meter.charge(converted.iter().map(bytes_of).sum());
            for batch in converted {
                let bytes = bytes_of(&batch);
                let outcome = self.submit(batch).await;
                self.outcomes.push(outcome);
                charge.shrink(bytes);
            }
        }
    }

    async fn submit(&mut self, batch: Batch<BatchWriter>) -> Result<Accepted, KafkaError> {
        let Batch { named, producer, content } = batch;
        let (records, partition, rules) = match self.outage.clone().map_or(content, Err) {
            Ok(content) => content,
            Err(error) => {
                if error.code.has_batch_sent_again() {
                    self.pipeline.note_refusal(&named, producer).await;
                }
                return Err(error);
            }
        };
        let caller = &self.call.caller;
        let answer = self.pipeline.submit(caller, &named, &partition, producer, records).await;
        Ok(Accepted {
            answer: answer.map_err(|error| self.fail(error))?,
            partition_start: partition.first,
            uses_append_time: rules.uses_append_time,
            min_replicas: rules.min_replicas,
        })
    }
}

/// Converts the first of the batches, and returns the others too.
fn convert_some(
    mut batches: VecDeque<Batch<Incoming>>,
) -> (Vec<Batch<BatchWriter>>, VecDeque<Batch<Incoming>>) {
    let mut converted = Vec::new();
    let mut work_bytes = 0;
    while work_bytes < MAX_WORK_BYTES
        && let Some(Batch { named, producer, content }) = batches.pop_front()
    {
        let content = content.and_then(|(incoming, partition, rules)| {
            Ok((incoming.convert(&rules, &mut work_bytes)?, partition, rules))
        });
        converted.push(Batch { named, producer, content });
    }
    (converted, batches)
}

/// A batch that is committed.
struct Stored {
    first_offset: Option<Offset>,
    partition_start: Offset,
    uses_append_time: bool,
    append_time_ms: Option<i64>,
    min_replicas: usize,
}

impl Accepted {
    async fn stored(self, call: &Call) -> Result<Stored, KafkaError> {
        let Self { answer, partition_start, uses_append_time, min_replicas } = self;
        let appended = answer.await.map_err(|error| call.kafka_error(Context::Produce, error))?;
        Ok(Stored {
            first_offset: appended.first_offset,
            partition_start,
            uses_append_time,
            append_time_ms: None,
            min_replicas,
        })
    }
}

/// Fails the batches that too few replicas get in time.
async fn wait_for_replicas(call: &Call, outcomes: &mut [Result<Stored, KafkaError>]) {
    let wanted = outcomes.iter().flatten().map(|stored| stored.min_replicas).max();
    let Some(wanted @ 2..) = wanted else { return };
    let reached = call.broker.appender.wait_for_replicas(wanted).await;
    for outcome in outcomes {
        if outcome.as_ref().is_ok_and(|stored| stored.min_replicas > reached) {
            let message = "the batch is committed, but on fewer nodes than min.insync.replicas";
            *outcome = Err(KafkaError::new(Code::NotEnoughReplicasAfterAppend, message));
        }
    }
}

/// A time that cannot be found is not told. Failing its batch would have the client store it again.
async fn find_append_times(
    call: &Call,
    topics: &ByTopic<()>,
    outcomes: &mut [Result<Stored, KafkaError>],
) {
    if !outcomes.iter().flatten().any(|stored| stored.uses_append_time) {
        return;
    }
    let Ok(metadata) = call.metadata().await else { return };
    for ((partition, ()), outcome) in partitions(topics).zip(outcomes) {
        if let Ok(stored @ Stored { uses_append_time: true, .. }) = outcome
            && let Some(offset) = stored.first_offset
        {
            let found = call.broker.reader.append_time(&metadata, partition, offset).await;
            stored.append_time_ms = found.ok().flatten();
        }
    }
}

impl Submitted {
    /// A client that wants no answer learns of an error by losing its connection.
    pub async fn answer(self, call: Call, mut out: Writer) -> Result<Option<Writer>, KafkaError> {
        let Self { wants_answer, topics, outcomes: accepted, _charge } = self;
        let mut outcomes = Vec::with_capacity(accepted.len());
        for accepted in accepted {
            outcomes.push(async { accepted?.stored(&call).await }.await);
        }
        if !wants_answer {
            return outcomes.into_iter().try_for_each(|outcome| outcome.map(drop)).map(|()| None);
        }
        Box::pin(wait_for_replicas(&call, &mut outcomes)).await;
        Box::pin(find_append_times(&call, &topics, &mut outcomes)).await;
        out.by_topic(with_items(topics, outcomes), |out, _, outcome| {
            let stored = outcome.as_ref().ok();
            let told = |offset: Option<Offset>| offset.map_or(NOT_TOLD, |offset| offset.0 as i64);
            let append_time_ms = stored.and_then(|stored| stored.append_time_ms);
            out.code(outcome.as_ref().err().map_or(Code::None, |error| error.code));
            out.i64(told(stored.and_then(|stored| stored.first_offset)));
            out.since(2, |out| out.i64(append_time_ms.unwrap_or(NOT_TOLD)));
            out.since(5, |out| out.i64(told(stored.map(|stored| stored.partition_start))));
            out.since(8, |out| {
                out.empty_array();
                out.message(&outcome);
            });
        });
        out.throttle_time_since(1);
        Ok(Some(out))
    }
}

pub struct InitProducerId {
    is_transactional: bool,
}

impl Request for InitProducerId {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self { is_transactional: body.nullable_string()?.is_some() })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let (code, id, epoch) = match self.is_transactional {
            true => (KafkaError::no_transactions().code, -1, -1),
            false => (Code::None, new_producer_id(call)? as i64, 0),
        };
        out.throttle_time_since(0);
        out.code(code);
        out.i64(id);
        out.i16(epoch);
        Ok(())
    }
}

/// It carries its time of issue, which is later than that of any id that has been forgotten.
fn new_producer_id(Call { broker, caller, producer_serial, .. }: &Call) -> Result<u64, Error> {
    broker.authenticate(caller)?;
    // An id tells its time only to the second.
    let earliest_ms = broker.appender.producers_forgotten_until_ms().map_or(0, |ms| ms + 1000);
    let issued_ms = broker.env().unix_ms().max(earliest_ms);
    Ok(kafka_producer_id(issued_ms, producer_serial.fetch_add(1, Ordering::Relaxed)))
}
