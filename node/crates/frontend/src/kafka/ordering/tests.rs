//! The rule of first batches, on a node in memory.

use bytes::Bytes;
use raftlog_broker::test_support::TOPIC;
use raftlog_broker::types::kafka_producer_id;
use raftlog_core::Offset;
use raftlog_runtime::net::MemoryPool;

use super::*;
use crate::kafka::tests::{batch_of, checked};

const EPOCH: u32 = 0;

struct Connection {
    broker: Arc<Broker>,
    pipeline: Pipeline,
    producer_id: u64,
}

fn named() -> TopicPartition {
    TopicPartition { topic: TOPIC.into(), number: 0 }
}

impl Connection {
    async fn open() -> Self {
        let partitions = 1;
        let broker = Broker::for_test(partitions).await;
        let charge = MemoryPool::unlimited().meter([127, 0, 0, 1].into()).charge(0);
        let pipeline = Pipeline::start(broker.clone(), ClientQuota::default(), charge);
        let serial = 0;
        let producer_id = kafka_producer_id(broker.env().unix_ms(), serial);
        Self { broker, pipeline, producer_id }
    }

    fn producer(&self, epoch: u32, sequence: u32) -> Option<EpochProducer> {
        Some(EpochProducer { id: self.producer_id, epoch, sequence })
    }

    /// A batch of one record.
    async fn submit(&mut self, epoch: u32, sequence: u32) -> Result<Answer, Error> {
        let caller = Caller::Anonymous;
        let partition = self.broker.appender.appendable(&caller, &named()).await?;
        let payload = checked(batch_of([Bytes::new()])).unwrap();
        let producer = self.producer(epoch, sequence);
        self.pipeline.submit(&caller, &named(), &partition, producer, payload).await
    }

    async fn append(&mut self, epoch: u32, sequence: u32) -> Result<Option<Offset>, Error> {
        Ok(self.submit(epoch, sequence).await?.await?.first_offset)
    }

    /// The refused batch has sequence 5.
    async fn with_a_refused_first_batch() -> Self {
        let mut connection = Self::open().await;
        connection.pipeline.note_refusal(&named(), connection.producer(EPOCH, 5)).await;
        connection
    }
}

#[tokio::test]
async fn a_new_producers_batches_follow_its_first_in_order() {
    let mut connection = Connection::open().await;
    let mut answers = Vec::new();
    for sequence in 5..8 {
        answers.push(connection.submit(EPOCH, sequence).await.unwrap());
    }
    for (offset, answer) in (0..).zip(answers) {
        assert_eq!(answer.await.unwrap().first_offset, Some(Offset(offset)));
    }
}

#[tokio::test]
async fn no_batch_overtakes_a_first_one_that_was_refused() {
    let mut connection = Connection::with_a_refused_first_batch().await;
    let refusal = Refusal::SequenceMismatch { sequence: 6, next_sequence: 5 };
    assert_eq!(
        connection.append(EPOCH, 6).await,
        Err(Error::Refused { refusal, topic: TOPIC.into() })
    );
}

#[tokio::test]
async fn a_first_batch_that_was_refused_may_come_again() {
    let mut connection = Connection::with_a_refused_first_batch().await;
    assert_eq!(connection.append(EPOCH, 5).await, Ok(Some(Offset(0))));
    assert_eq!(connection.append(EPOCH, 6).await, Ok(Some(Offset(1))));
}

#[tokio::test]
async fn a_new_epoch_is_not_held_back_by_the_last_ones_refusal() {
    let mut connection = Connection::with_a_refused_first_batch().await;
    assert_eq!(connection.append(EPOCH + 1, 6).await, Ok(Some(Offset(0))));
}

#[tokio::test]
async fn a_batch_that_fails_does_not_end_the_others() {
    let mut connection = Connection::open().await;
    connection.append(EPOCH, 0).await.unwrap();
    let skips_ahead = connection.submit(EPOCH, 9).await.unwrap();
    assert_eq!(connection.append(EPOCH, 1).await, Ok(Some(Offset(1))));
    assert_eq!(skips_ahead.await.err().map(|error| error.reason()), Some(Reason::SequenceMismatch));
}
