//! Produce. Whatever `acks` says, a batch is answered only once it is committed.
//!
//! One node leads every partition, so a request can hold a batch for each of them, up to 100 MiB. The request
//! is never in memory whole. It is read a *window* of about 1 MiB at a time, and each window's batches are
//! checked and submitted before the next window is read. Those that are submitted together share an entry.
//! Only a fixed number of requests have a *turn* to do
//! that, and the others wait in their sockets. So memory stays bounded however many producers send at once.
//!
//! This file is the first half, which ends when every batch has its place in the log's order or has been
//! refused. The connection can then read its next request, while `answer.rs` waits for the commits.

mod answer;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use answer::{Accepted, Submitted};
use bytes::{Buf, Bytes};
use raftlog_broker::types::Partition;
use raftlog_broker::types::kafka_batch::HEADER_BYTES;
use raftlog_broker::{KafkaPayload, TopicPartition};
use raftlog_proto::{Reason, limits};
use raftlog_runtime::budgets::{Permit, UnpackBudget};
use raftlog_runtime::error::Error;
use raftlog_runtime::net::Charge;
use tokio::time::timeout;

use crate::kafka::Call;
use crate::kafka::closed::Closed;
use crate::kafka::codes::{Code, Context, KafkaError};
use crate::kafka::configs::Rules;
use crate::kafka::frame::Frame;
use crate::kafka::ordering::{EpochProducer, Pipeline};
use crate::kafka::records::Incoming;
use crate::kafka::topics::check_not_internal;
use crate::kafka::wire::{
    CUT_SHORT, ITEM_BYTES, MAX_ITEMS, Malformed, Reader, TOO_MANY_ITEMS, text_of,
};

/// How much of a request is read at a time, unless one batch is larger.
const WINDOW_BYTES: usize = 1 << 20;
/// A sender that takes longer over a window loses its turn.
const WINDOW_TIMEOUT: Duration = Duration::from_millis(250);
/// Batches are submitted once so many have been read, or so much has been unpacked and checked.
const MAX_WAITING_BATCHES: usize = 1024;
const MAX_WORK_BYTES: usize = 2 << 20;
/// Values of `acks`.
const NO_ANSWER: i16 = 0;
const ALL_REPLICAS: i16 = -1;

/// The fields before the topics.
pub struct Produce {
    acks: i16,
}

/// A batch on its way to the log. `T` is the form that its records are in.
struct Batch<T> {
    /// The partition as the client has named it.
    named: TopicPartition,
    producer: Option<EpochProducer>,
    content: Result<(T, Partition, Rules), KafkaError>,
}

/// Reads a request's topics off the socket, and submits their batches as it goes.
struct RequestReader<'a, 'socket> {
    call: &'a Call,
    pipeline: &'a mut Pipeline,
    frame: &'a mut Frame<'socket>,
    acks: i16,
    turn: Option<Permit>,
    /// The batches of this window.
    waiting: VecDeque<Batch<Incoming>>,
    outcomes: Vec<Result<Accepted, KafkaError>>,
    /// An error that came only after a wait, such as for a leader. The request's further batches get this
    /// error at once, and do not each wait again.
    outage: Option<KafkaError>,
    /// So many replicas have been found in touch.
    replicas_in_touch: usize,
    /// How many topics and partitions the request has announced so far.
    items: usize,
    charge: Charge,
}

impl Produce {
    pub fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let _transactional_id = body.since(3, Reader::nullable_string)?;
        let acks = body.i16()?;
        let _timeout_ms = body.i32()?;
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
        let all_the_rest = usize::MAX;
        reader.skip(all_the_rest).await?;
        let RequestReader { outcomes, charge, .. } = reader;
        Ok(Submitted { wants_answer: self.acks != NO_ANSWER, topics, outcomes, _charge: charge })
    }
}

impl RequestReader<'_, '_> {
    /// The request's next bytes. If they are beyond the window, the window's batches are submitted first.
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

    /// Null counts as a length of zero.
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
        if let Some(outage) = &self.outage {
            return Err(outage.clone());
        }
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

    /// What the client is told. An outage is remembered for the further batches.
    fn fail(&mut self, error: Error) -> KafkaError {
        let is_outage = matches!(error.reason(), Reason::NoLeader | Reason::Overloaded);
        let error = self.call.kafka_error(Context::Produce, error);
        if is_outage {
            self.outage = Some(error.clone());
        }
        error
    }

    /// A small request with no compression is checked on this thread, and any other on a blocking thread.
    async fn submit_waiting(&mut self) {
        let needs_a_codec = |batch: &Batch<Incoming>| {
            batch.content.as_ref().is_ok_and(|(incoming, _, rules)| incoming.needs_a_codec(rules))
        };
        let is_quick =
            self.frame.length() <= WINDOW_BYTES && !self.waiting.iter().any(needs_a_codec);
        let broker = &self.call.broker;
        while !self.waiting.is_empty() {
            let _turn = if is_quick { None } else { Some(self.pipeline.turn_to_convert().await) };
            let waiting = std::mem::take(&mut self.waiting);
            let unpacking = broker.budgets().unpacking.clone();
            let check = move || check_some(waiting, &unpacking);
            let (checked, rest) =
                if is_quick { check() } else { broker.budgets().work.spawn_cpu(check).await };
            self.waiting = rest;
            broker.appender.in_one_burst(self.submit_all(checked)).await;
        }
    }

    async fn submit_all(&mut self, batches: Vec<Batch<KafkaPayload>>) {
        let bytes_of = |batch: &Batch<KafkaPayload>| {
            batch.content.as_ref().map_or(0, |(payload, ..)| payload.bytes.len())
        };
        let mut charge = self.call.meter.charge(batches.iter().map(bytes_of).sum());
        for batch in batches {
            let bytes = bytes_of(&batch);
            let outcome = self.submit(batch).await;
            self.outcomes.push(outcome);
            charge.shrink(bytes);
        }
    }

    async fn submit(&mut self, batch: Batch<KafkaPayload>) -> Result<Accepted, KafkaError> {
        let Batch { named, producer, content } = batch;
        let (payload, partition, rules) = match self.outage.clone().map_or(content, Err) {
            Ok(content) => content,
            Err(error) => {
                if error.code.has_batch_sent_again() {
                    self.pipeline.note_refusal(&named, producer).await;
                }
                return Err(error);
            }
        };
        let caller = &self.call.caller;
        let answer = self.pipeline.submit(caller, &named, &partition, producer, payload).await;
        Ok(Accepted {
            answer: answer.map_err(|error| self.fail(error))?,
            partition_start: partition.first,
            uses_append_time: rules.uses_append_time,
            min_replicas: rules.min_replicas,
        })
    }
}

/// Checks batches from the front until [`MAX_WORK_BYTES`] is reached. Returns those, and the batches left.
fn check_some(
    mut batches: VecDeque<Batch<Incoming>>,
    unpacking: &UnpackBudget,
) -> (Vec<Batch<KafkaPayload>>, VecDeque<Batch<Incoming>>) {
    let mut checked = Vec::new();
    let mut work_bytes = 0;
    while work_bytes < MAX_WORK_BYTES
        && let Some(Batch { named, producer, content }) = batches.pop_front()
    {
        let content = content.and_then(|(incoming, partition, rules)| {
            Ok((incoming.check(&rules, unpacking, &mut work_bytes)?, partition, rules))
        });
        checked.push(Batch { named, producer, content });
    }
    (checked, batches)
}
