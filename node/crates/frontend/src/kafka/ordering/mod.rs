//! Keeps an idempotent producer's batches in order, on a connection where a failed batch does not end the others.
//!
//! A Kafka producer sends several batches without waiting, and sends again the batches that fail. Usually the
//! state keeps them in order: it knows the producer's next sequence, and refuses any other. But as in Kafka, a
//! producer that is new to a partition may begin at any sequence. That leaves a hole:
//!
//! 1. A new producer sends batches 5 and 6.
//! 2. Batch 5 fails, say because the node is overloaded.
//! 3. The state takes batch 6 for the producer's first, and stores it.
//! 4. The producer sends batch 5 again, which can no longer be stored before batch 6.
//!
//! So until the state knows a producer, the [`Pipeline`] treats its batch as a *first batch*, and makes the next
//! batch wait for the answer. If the first batch has failed and will be sent again, the pipeline refuses the
//! later batches as out of sequence, as the state would. A known producer's batches never wait for each other.

#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use raftlog_broker::types::{Partition, ProducerView, Refusal, kafka_producer_name};
use raftlog_broker::{Answers, Appended, Broker, KafkaPayload, Submitter, TopicPartition};
use raftlog_core::PartitionId;
use raftlog_proto::Reason;
use raftlog_runtime::auth::Caller;
use raftlog_runtime::budgets::{ClientQuota, Intake, Permit};
use raftlog_runtime::error::Error;
use raftlog_runtime::net::Charge;
use tokio::sync::oneshot;
use tokio::task::unconstrained;

/// What it takes to remember one first batch, with its answer.
const FIRST_BATCH_BYTES: usize = 1 << 10;
/// Up to so many first batches are remembered with no search for those that may be forgotten.
const FEW_FIRST_BATCHES: usize = 16;
/// So many batches of forgotten producers are remembered at most.
const MAX_DOUBTFUL_BATCHES: usize = 256;

/// It is ready once the batch is committed, or has failed.
pub type Answer = BoxFuture<'static, Result<Appended, Error>>;

/// A producer whose sequence wraps, and begins again with each epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EpochProducer {
    pub id: u64,
    pub epoch: u32,
    pub sequence: u32,
}

impl EpochProducer {
    /// The producer's name in the state.
    fn name(&self) -> String {
        kafka_producer_name(self.id)
    }
}

/// The latest batch of a producer that the state did not know when the batch was submitted.
struct FirstBatch {
    producer: EpochProducer,
    /// `true` releases the batches behind this batch. `false`, or a dropped sender, has them refused.
    may_be_followed: Shared<oneshot::Receiver<bool>>,
}

/// A batch that the leader has been given.
struct InFlight {
    partition: PartitionId,
    producer: Option<EpochProducer>,
    to_client: oneshot::Sender<Result<Appended, Error>>,
    /// For a first batch, the sender of [`FirstBatch::may_be_followed`].
    to_successors: Option<oneshot::Sender<bool>>,
}

/// The batches that were refused because the state cannot tell whether it has stored them.
///
/// Clients report such a batch as failed, and most then begin a new epoch. franz-go keeps its epoch, and
/// gives the same sequence to its next batch. Only a sequence error makes franz-go begin a new epoch, so that is
/// what a sequence gets when it is refused for the second time.
#[derive(Default)]
struct DoubtfulBatches(HashSet<(PartitionId, EpochProducer)>);

impl DoubtfulBatches {
    /// The error to give for a batch that the state has refused as too old.
    fn answer(&mut self, partition: PartitionId, producer: EpochProducer, too_old: Error) -> Error {
        if self.0.contains(&(partition, producer)) {
            self.0.clear();
            let refusal =
                Refusal::SequenceMismatch { sequence: producer.sequence.into(), next_sequence: 0 };
            return Error::Refused { refusal, topic: String::new() };
        } else if self.0.len() < MAX_DOUBTFUL_BATCHES {
            self.0.insert((partition, producer));
        }
        too_old
    }
}

/// The way to the log for all the batches of one connection. They reach the log in the order of submission.
pub struct Pipeline {
    broker: Arc<Broker>,
    quota: ClientQuota,
    submitter: Submitter<InFlight>,
    /// By partition and producer id.
    first_batches: HashMap<(TopicPartition, u64), FirstBatch>,
    /// How many first batches were left when the released ones were last forgotten.
    first_batches_kept: usize,
    charge: Charge,
}

/// Runs as a task of its own, so that batches give their memory back even while the client takes no answers.
async fn pass_answers_on(mut answers: Answers<InFlight>) {
    let mut doubtful = DoubtfulBatches::default();
    while let Some((mut answer, batch, _slot)) = answers.next().await {
        // If the batch is too old, its successor may be in the log too, and so needs the state's own answer.
        let is_too_old =
            answer.as_ref().is_err_and(|error| error.reason() == Reason::SequenceTooOld);
        if let Some(successors) = batch.to_successors {
            successors.send(answer.is_ok() || is_too_old).ok();
        }
        if is_too_old && let Some(producer) = batch.producer {
            answer = answer.map_err(|error| doubtful.answer(batch.partition, producer, error));
        }
        batch.to_client.send(answer).ok();
    }
}

impl Pipeline {
    /// The first batches that the pipeline remembers count toward `charge`.
    pub fn start(broker: Arc<Broker>, quota: ClientQuota, charge: Charge) -> Self {
        let (submitter, answers) = broker.appender.pipeline();
        broker.env().spawn(pass_answers_on(answers));
        Self {
            broker,
            quota,
            submitter,
            first_batches: HashMap::new(),
            first_batches_kept: 0,
            charge,
        }
    }

    /// Hold the permit while a window of a request is read and submitted.
    pub fn turn_to_receive(&self, is_long: bool) -> impl Future<Output = Permit> + Send {
        let intake = if is_long { Intake::LongRequest } else { Intake::ShortRequest };
        self.broker.budgets().admission.acquire_slot(&self.quota, intake)
    }

    /// Hold the permit from before batches are unpacked until they have been submitted.
    pub fn turn_to_convert(&self) -> impl Future<Output = Permit> + Send {
        self.broker.budgets().admission.acquire_slot(&self.quota, Intake::Conversion)
    }

    /// Returns once the batch has its place in the order, or has failed. `named` is how the client has named
    /// the partition.
    pub async fn submit(
        &mut self,
        caller: &Caller,
        named: &TopicPartition,
        partition: &Partition,
        producer: Option<EpochProducer>,
        payload: KafkaPayload,
    ) -> Result<Answer, Error> {
        let mut to_successors = self.follow_first_batch(named, producer).await?;
        let (to_client, answered) = oneshot::channel();
        let name = producer.map(|producer| producer.name());
        let view = producer.zip(name.as_deref()).map(|(producer, id)| ProducerView {
            id,
            sequence: producer.sequence.into(),
            epoch: Some(producer.epoch),
        });
        let submitted = async {
            let appender = &self.broker.appender;
            let batch =
                appender.validate_kafka(caller, &self.quota, partition, view, payload).await?;
            let in_flight = || InFlight {
                partition: partition.id,
                producer,
                to_client,
                to_successors: to_successors.take(),
            };
            self.submitter.submit(batch, in_flight).await
        };
        if let Err(error) = submitted.await {
            // The client gives such a batch up, so the batches behind it overtake nothing.
            let is_for_good = matches!(error, Error::Invalid(..) | Error::PermissionDenied { .. });
            if let Some(successors) = to_successors {
                successors.send(is_for_good).ok();
            }
            return Err(error);
        }
        Ok(answered.map(|answer| answer.unwrap_or(Err(Error::LeaderChanged))).boxed())
    }

    /// Notes a batch that was refused before it could be submitted, and that its producer will send again. If it
    /// is a first batch, no later batch may overtake it.
    pub async fn note_refusal(
        &mut self,
        partition: &TopicPartition,
        producer: Option<EpochProducer>,
    ) {
        // Dropping the sender marks a first batch as failed.
        self.follow_first_batch(partition, producer).await.ok();
    }

    /// Waits for the answer to the producer's first batch, and fails if this batch would overtake it.
    ///
    /// If the state does not know the producer, this batch becomes the first batch, and gets a sender. Send `true`
    /// once the batch is committed, to release the batches behind it.
    async fn follow_first_batch(
        &mut self,
        partition: &TopicPartition,
        producer: Option<EpochProducer>,
    ) -> Result<Option<oneshot::Sender<bool>>, Error> {
        let Some(producer) = producer else { return Ok(None) };
        let key = (partition.clone(), producer.id);
        if self.broker.appender.knows_producer(partition, &producer.name()) {
            return Ok(None);
        }
        if let Some(FirstBatch { producer: first, may_be_followed }) = self.first_batches.get(&key)
            && may_be_followed.clone().await != Ok(true)
            && producer.epoch == first.epoch
            && producer.sequence > first.sequence
        {
            let refusal = Refusal::SequenceMismatch {
                sequence: producer.sequence.into(),
                next_sequence: first.sequence.into(),
            };
            return Err(Error::Refused { refusal, topic: partition.topic.to_string() });
        }
        if self.first_batches.len() >= FEW_FIRST_BATCHES.max(2 * self.first_batches_kept) {
            self.forget_released_batches();
        }
        let (to_successors, may_be_followed) = oneshot::channel();
        let first = FirstBatch { producer, may_be_followed: may_be_followed.shared() };
        self.first_batches.insert(key, first);
        self.charge.resize(self.first_batches.len() * FIRST_BATCH_BYTES);
        Ok(Some(to_successors))
    }

    /// Forgets the first batches that hold nothing back any more.
    fn forget_released_batches(&mut self) {
        // Without `unconstrained`, the task's budget would soon make every further answer look unfinished.
        let answer =
            |first: &FirstBatch| unconstrained(first.may_be_followed.clone()).now_or_never();
        self.first_batches.retain(|_, first| answer(first) != Some(Ok(true)));
        self.first_batches.shrink_to_fit();
        self.first_batches_kept = self.first_batches.len();
    }
}
