//! Appends exactly once.
//!
//! Every batch carries the producer's id and the number of records sent before it. The cluster
//! takes only the batch that comes next, and answers a repeat with the offsets of the original.
//! So after any failure it is safe to send everything unanswered again, to any node.

mod append_stream;
mod cluster_clock;
mod lookout;
mod outbox;
mod sender;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::FutureExt;
use outbox::{Answer, Outbox};
use prost::Message;
use raftlog_proto::v1::{self, AppendResponse};
use raftlog_proto::{limits, made_up_producer_id};

use crate::{Ack, Client, Error, Failure, Record, Timings};

/// Appends records to one topic, in the order they are sent, each exactly once.
///
/// Records that are sent while earlier ones are on their way travel together, so there is no
/// linger time to tune. An error from a [`Receipt`] is final: that record and the later ones may
/// or may not have been appended, in order and with no hole, and the producer takes no more.
///
/// A dropped producer still delivers what it was given, while the runtime lives.
///
/// ```
/// # use raftlog_client::{Client, Record};
/// # cluster_tests::run_example(async |endpoints| {
/// # let client = Client::new(endpoints)?;
/// let producer = client.producer("readings")?;
/// for reading in 0..10_000 {
///     // Waits only while the buffer is full.
///     producer.send(Record { value: reading.to_string().into(), ..Record::default() }).await?;
/// }
/// producer.flush().await?;
/// assert_eq!(client.describe_topic("readings").await?.end_offset, 10_000);
/// # Ok(()) });
/// ```
pub struct Producer {
    outbox: Arc<Outbox>,
    /// The encoded size of a request with no records, at most.
    envelope_bytes: usize,
}

/// What sets a producer apart. Start from the default and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ProducerOptions {
    /// An id that outlives the process, in place of a random one.
    pub name: Option<String>,
    /// With a name: how many records it has appended before, as [`Client::describe_producer`]
    /// says. If that is no longer so, it fails with a reason that names the sequence.
    pub sequence: u64,
    /// Its first record must get this offset, and each later one the next.
    pub expected_offset: Option<u64>,
    /// Its records get their offsets this long after they are sent, by the cluster's clock.
    pub delay: Option<Duration>,
    /// The id that [`Client::topic_details`] has given. With it, the producer fails with
    /// [`Reason::TopicNotFound`](crate::Reason::TopicNotFound) once the topic has been deleted.
    pub topic_id: Option<u32>,
    /// Without a `topic_id`, it takes that of the topic which its first batch goes to. A producer with
    /// [`Ack::PageCache`] does not, since it must work with no quorum.
    pub learns_topic_id: bool,
}

pub(crate) fn new_producer() -> v1::Producer {
    producer_issued_at(epoch_ms(SystemTime::now()))
}

/// In place of one that the cluster has refused as too old. This host's clock may be behind.
pub(crate) fn new_producer_after(refusal: &Error) -> v1::Producer {
    let forgotten_until_ms = match refusal {
        Error::Refused(failure) => failure.get("forgotten_until_ms").and_then(|ms| ms.parse().ok()),
        _ => None,
    };
    let earliest_ms = forgotten_until_ms.map_or(0, |ms: i64| ms.saturating_add(1));
    producer_issued_at(epoch_ms(SystemTime::now()).max(earliest_ms))
}

fn producer_issued_at(time_ms: i64) -> v1::Producer {
    v1::Producer { id: made_up_producer_id(time_ms, rand::random()), sequence: 0 }
}

/// Rounded up, so that nothing is delivered early.
pub(crate) fn epoch_ms(time: SystemTime) -> i64 {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i64::MAX)
}

impl Producer {
    pub(crate) fn start(
        client: Client,
        topic: &str,
        options: ProducerOptions,
    ) -> Result<Self, Error> {
        limits::check_name("topic", topic)?;
        if options.name.is_some() && client.ack == Ack::PageCache {
            return Err(Failure::invalid(
                "producer",
                "cannot have a name if its batches may be lost",
            )
            .into());
        }
        let outbox = Arc::new(Outbox::new());
        let sender = sender::Sender::new(client, topic, options, outbox.clone());
        let envelope_bytes = sender.envelope_bytes();
        tokio::spawn(sender.run());
        Ok(Self { outbox, envelope_bytes })
    }

    /// Queues a record, waiting while 16 MiB are unanswered. Await the receipt for its offset.
    ///
    /// A record past the limits is refused here, and the producer goes on.
    pub async fn send(&self, record: Record) -> Result<Receipt, Error> {
        let bytes = checked_size(&record)?;
        self.outbox.push([record].into_iter(), bytes).await
    }

    /// Queues records that get consecutive offsets, all or none. The receipt has the first.
    pub async fn send_batch(&self, records: Vec<Record>) -> Result<Receipt, Error> {
        limits::check_record_count(records.len())?;
        let bytes = records.iter().map(checked_size).sum::<Result<usize, _>>()?;
        limits::check_size("batch", self.envelope_bytes + bytes, limits::BATCH_BYTES, "bytes")?;
        self.outbox.push(records.into_iter(), bytes).await
    }

    /// Waits until everything sent so far has been acknowledged.
    pub async fn flush(&self) -> Result<(), Error> {
        match self.outbox.latest() {
            Some(receipt) => receipt.await.map(drop),
            None => Ok(()),
        }
    }

    /// How many records have been acknowledged. They are always the first that were sent.
    pub fn acknowledged(&self) -> u64 {
        self.outbox.acknowledged()
    }

    /// Waits until the producer has failed, which may be never, and returns the cause.
    pub async fn failed(&self) -> Error {
        self.outbox.failed().await
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.outbox.close();
    }
}

/// Checks a record against the limits, and returns what it adds to an encoded request.
fn checked_size(record: &Record) -> Result<usize, Error> {
    let headers = record.headers.iter();
    let headers = headers.map(|header| limits::header_bytes(header.name.len(), header.value.len()));
    limits::check_record(record.value.len(), record.key.len(), record.tag.len(), headers.sum())?;
    let bytes = record.encoded_len();
    Ok(1 + prost::length_delimiter_len(bytes) + bytes)
}

/// The cluster's acknowledgement of a record.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Appended {
    /// The record's offset. It has none yet with [`Ack::PageCache`], or with a delay.
    pub offset: Option<u64>,
    /// Where the batch that carried it spent its time on the leader.
    pub timings: Timings,
    /// Whether the answer waited for the leader and a majority to flush.
    pub flushed: bool,
}

impl Appended {
    pub(crate) fn of(answer: &AppendResponse) -> Self {
        Self {
            offset: answer.first_offset,
            timings: answer.timings.unwrap_or_default(),
            flushed: answer.flushed,
        }
    }
}

/// Resolves when its record is acknowledged. Dropping it does not cancel the append.
pub struct Receipt {
    answer: Answer,
    /// The record's place in its batch.
    position: u64,
}

impl Future for Receipt {
    type Output = Result<Appended, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.answer.poll_unpin(context).map(|answer| {
            let batch = answer.map_err(|_| Error::Stopped)??;
            Ok(Appended { offset: batch.offset.map(|first| first + self.position), ..batch })
        })
    }
}
