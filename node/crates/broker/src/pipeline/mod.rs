//! One connection's appends, for a protocol in which a batch that fails does not end the others.
//!
//! Batches reach the log in the order in which they are submitted. The state keeps a producer's batches
//! in sequence, but a producer that is new to a partition may begin at any sequence, as in Kafka.
//! So a second batch could overtake a first one that has failed. Until the state knows a producer,
//! the pipeline therefore lets one of its batches out at a time, and after a failure that can pass, only that batch again.

mod replicas;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use raftlog_core::PartitionId;
use raftlog_proto::{Reason, limits};
use raftlog_runtime::auth::{Caller, Right};
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_runtime::net::Charge;
use raftlog_shard::raft::tracker::Permit;
use raftlog_state::entry::batch::ProducerView;
use raftlog_state::entry::batch_writer::BatchWriter;
use raftlog_state::{Partition, Refusal, kafka_producer_id, kafka_producer_name};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::task::unconstrained;

use crate::admission::Intake;
use crate::produce::{self, MAX_UNANSWERED, Submitter};
use crate::{AdmittedRequest, Appended, Broker, ClientQuota, TopicPartition, WhenFull};

/// What it takes to remember one first batch, with its answer.
const FIRST_BATCH_BYTES: usize = 1 << 10;
/// With more first batches, those that have succeeded are forgotten.
const FEW_FIRST_BATCHES: usize = 16;
/// So many batches of forgotten producers are remembered at most.
const MAX_DOUBTFUL_BATCHES: usize = 256;

pub type Answer = BoxFuture<'static, Result<Appended, Error>>;

/// A producer whose sequence wraps, and begins again with each epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EpochProducer {
    pub id: u64,
    pub epoch: u32,
    pub sequence: u32,
}

impl EpochProducer {
    /// Its name in the state.
    fn name(&self) -> String {
        kafka_producer_name(self.id)
    }
}

struct FirstBatch {
    producer: EpochProducer,
    may_be_followed: Shared<oneshot::Receiver<bool>>,
}

/// A batch that the leader has been given.
struct InFlight {
    answer: produce::Answer<Error>,
    topic: PartitionId,
    producer: Option<EpochProducer>,
    to_client: oneshot::Sender<Result<Appended, Error>>,
    /// For a first batch.
    to_successors: Option<oneshot::Sender<bool>>,
    _slot: OwnedSemaphorePermit,
}

/// The batches that were refused because the state cannot tell whether it has them.
///
/// Clients report such a batch as failed, and most then begin a new epoch. franz-go keeps its epoch, and
/// gives the same sequence to its next batch. Only a sequence error makes it begin a new epoch.
#[derive(Default)]
struct DoubtfulBatches(HashSet<(PartitionId, EpochProducer)>);

impl DoubtfulBatches {
    /// The error to give for a batch that the state has refused as too old.
    fn answer(&mut self, topic: PartitionId, producer: EpochProducer, too_old: Error) -> Error {
        if self.0.contains(&(topic, producer)) {
            self.0.clear();
            let refusal =
                Refusal::SequenceMismatch { sequence: producer.sequence.into(), next_sequence: 0 };
            return Error::Refused { refusal, topic: String::new() };
        } else if self.0.len() < MAX_DOUBTFUL_BATCHES {
            self.0.insert((topic, producer));
        }
        too_old
    }
}

pub struct Pipeline {
    broker: Arc<Broker>,
    quota: ClientQuota,
    submitter: Submitter,
    in_flight: mpsc::Sender<InFlight>,
    first_batches: HashMap<(TopicPartition, u64), FirstBatch>,
    /// How many were left when they were last gone through.
    first_batches_kept: usize,
    charge: Charge,
}

impl Broker {
    /// What it remembers counts toward `charge`.
    pub fn pipeline(self: &Arc<Self>, quota: ClientQuota, charge: Charge) -> Pipeline {
        let (in_flight, mut queue) = mpsc::channel::<InFlight>(MAX_UNANSWERED);
        // A task of its own, so that a client that takes no answers holds no share of the budget.
        self.env.spawn(async move {
            let mut doubtful = DoubtfulBatches::default();
            while let Some(InFlight { answer, topic, producer, to_client, to_successors, _slot }) =
                queue.recv().await
            {
                let mut answer = answer.await;
                // A successor may be in the log too, so it needs the state's own answer.
                let is_too_old =
                    answer.as_ref().is_err_and(|error| error.reason() == Reason::SequenceTooOld);
                if let Some(successors) = to_successors {
                    successors.send(answer.is_ok() || is_too_old).ok();
                }
                if is_too_old && let Some(producer) = producer {
                    answer = answer.map_err(|error| doubtful.answer(topic, producer, error));
                }
                to_client.send(answer).ok();
            }
        });
        Pipeline {
            broker: self.clone(),
            quota,
            submitter: Submitter::new(self.clone()),
            in_flight,
            first_batches: HashMap::new(),
            first_batches_kept: 0,
            charge,
        }
    }

    /// It carries its time of issue, which is later than that of any id that has been forgotten.
    pub fn new_producer_id(&self, caller: &Caller) -> Result<u64, Error> {
        self.authenticate(caller)?;
        let forgotten_until_ms =
            self.node.shard().and_then(|shard| shard.state().producers_forgotten_until_ms());
        // An id tells its time only to the second.
        let issued_ms = self.env.unix_ms().max(forgotten_until_ms.map_or(0, |ms| ms + 1000));
        Ok(kafka_producer_id(issued_ms, self.producer_serial.fetch_add(1, Ordering::Relaxed)))
    }

    /// Unlike an append by name, this one never creates a topic.
    pub async fn appendable(
        &self,
        caller: &Caller,
        partition: &TopicPartition,
    ) -> Result<Partition, Error> {
        limits::check_name("topic", &partition.topic)?;
        self.require(caller, Right::Append(&partition.topic))?;
        let known = self.node.shard().and_then(|shard| {
            let state = shard.state();
            state.topics.partition(&partition.topic, partition.number).cloned()
        });
        match known {
            Some(topic) => Ok(topic),
            None => self.catalog(caller).await?.partition(partition).cloned(),
        }
    }
}

impl Pipeline {
    /// Hold it while a part of a request is read and submitted.
    pub fn turn_to_receive(&self, is_long: bool) -> impl Future<Output = Permit> + Send {
        let intake = if is_long { Intake::LongRequest } else { Intake::ShortRequest };
        self.broker.admission.turn(&self.quota, intake)
    }

    /// Hold it from before batches are unpacked until they have been submitted.
    pub fn turn_to_convert(&self) -> impl Future<Output = Permit> + Send {
        self.broker.admission.turn(&self.quota, Intake::Conversion)
    }

    /// Returns once the batch has its place in the order, or has failed.
    pub async fn submit(
        &mut self,
        caller: &Caller,
        partition: &TopicPartition,
        topic: &Partition,
        producer: Option<EpochProducer>,
        records: BatchWriter,
    ) -> Result<Answer, Error> {
        let mut to_successors = None;
        let submitted = async {
            to_successors = self.take_turn(partition, producer).await?;
            let name = producer.map(|producer| producer.name());
            let producer = producer.zip(name.as_deref()).map(|(producer, id)| ProducerView {
                id,
                sequence: producer.sequence.into(),
                epoch: Some(producer.epoch),
            });
            let buffer = records.finish(&topic.name, topic.id, producer);
            let (length, began) = (buffer.request().len(), Instant::now());
            let permit = self.broker.admission.reserve(Some(&self.quota), length, WhenFull::Wait);
            let request =
                AdmittedRequest { buffer, permit: Some(permit.await?), waited: began.elapsed() };
            let is_from_a_node = true;
            let batch = self.broker.validate_from(caller, request, is_from_a_node)?;
            let slot =
                self.submitter.slots.clone().acquire_owned().await.map_err(|_| Error::Stopping)?;
            Ok((self.submitter.submit(batch).await?, slot))
        };
        let (answer, _slot) = match submitted.await {
            Ok(submitted) => submitted,
            Err(error) => {
                let is_for_good =
                    matches!(error, Error::Invalid(..) | Error::PermissionDenied { .. });
                if let Some(successors) = to_successors {
                    successors.send(is_for_good).ok();
                }
                return Err(error);
            }
        };
        let (to_client, answered) = oneshot::channel();
        // The queue closes only when the node stops, and the dropped sender then says so.
        let batch = InFlight { answer, topic: topic.id, producer, to_client, to_successors, _slot };
        self.in_flight.send(batch).await.ok();
        Ok(answered.map(|answer| answer.unwrap_or(Err(Error::LeaderChanged))).boxed())
    }

    /// For a batch that the front end has refused itself, so that none overtakes it.
    pub async fn note_refusal(
        &mut self,
        partition: &TopicPartition,
        producer: Option<EpochProducer>,
    ) {
        self.take_turn(partition, producer).await.ok();
    }

    /// For a first batch, it returns where to report that others may follow it. Dropping that holds them back.
    async fn take_turn(
        &mut self,
        partition: &TopicPartition,
        producer: Option<EpochProducer>,
    ) -> Result<Option<oneshot::Sender<bool>>, Error> {
        let Some(producer) = producer else { return Ok(None) };
        let key = (partition.clone(), producer.id);
        if self.is_known(partition, producer) {
            return Ok(None);
        }
        if let Some(FirstBatch { producer: first, may_be_followed }) = self.first_batches.get(&key)
            && may_be_followed.clone().await != Ok(true)
            && producer.epoch == first.epoch
            && producer.sequence > first.sequence
        {
            let (sequence, next_sequence) = (producer.sequence.into(), first.sequence.into());
            let refusal = Refusal::SequenceMismatch { sequence, next_sequence };
            return Err(Error::Refused { refusal, topic: partition.topic.to_string() });
        }
        if self.first_batches.len() >= FEW_FIRST_BATCHES.max(2 * self.first_batches_kept) {
            // Otherwise the task's budget would soon make every further answer look unfinished.
            let answer =
                |first: &FirstBatch| unconstrained(first.may_be_followed.clone()).now_or_never();
            self.first_batches.retain(|_, first| answer(first) != Some(Ok(true)));
            self.first_batches.shrink_to_fit();
            self.first_batches_kept = self.first_batches.len();
        }
        let (report, may_be_followed) = oneshot::channel();
        self.first_batches
            .insert(key, FirstBatch { producer, may_be_followed: may_be_followed.shared() });
        self.charge.resize(self.first_batches.len() * FIRST_BATCH_BYTES);
        Ok(Some(report))
    }

    fn is_known(&self, partition: &TopicPartition, producer: EpochProducer) -> bool {
        let (Some(shard), name) = (self.broker.node.shard(), producer.name()) else { return false };
        let state = shard.state();
        let topic = state.topics.partition(&partition.topic, partition.number);
        topic.is_some_and(|topic| state.producer(&topic.name, &name).is_some())
    }
}
