//! Appends exactly once.
//!
//! Every batch carries the producer's id and the number of records sent before it. The cluster
//! takes only the batch that comes next, and answers a repeat with the offsets of the original.
//! So after any failure it is safe to send everything unanswered again, to any node.
//!
//! Say that batches with the sequences 0, 10 and 15 are on their way when the leader dies, and that the
//! first two were committed. The producer sends all three to the new leader, which answers 0 and 10 with the
//! offsets that they have, and appends only 15.
//!
//! Each partition has an `outbox`, where callers' records gather in batches, and a `sender`, the task that
//! delivers them. A producer begins with the partition that it names, and asks for the topic's other
//! partitions when it meets a key.

mod append_stream;
mod cluster_clock;
mod outbox;
mod progress;
mod sender;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use cluster_clock::ClusterClock;
use futures_util::FutureExt;
use outbox::{Outbox, SharedAnswer};
use prost::Message;
use raftlog_proto::limits;
use raftlog_proto::v1::{AppendRequest, TransactRequest};
use sender::Sender;
use tokio::runtime::Handle;
use tokio::sync::{OnceCell, SetOnce, oneshot};
use tokio::time::Instant;

use crate::atomic_write::Call;
use crate::layout::{Destination, has_keys, partition_for_key, split_by_partition};
use crate::{Ack, Appended, Client, Error, Failure, Record, partition_name};

/// The most that `#999` adds to a request.
const PARTITION_SUFFIX_BYTES: usize = 5;

/// Appends records to one topic, each exactly once, and in each partition in the order they are sent.
///
/// A record goes to its key's partition, among those that the topic has when the first key is sent. A
/// record with no key goes to partition 0. To choose one partition for all records, name it, as in
/// `orders#3` or `orders#0`, or set [`ProducerOptions::partition`].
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
    client: Client,
    topic: String,
    options: ProducerOptions,
    runtime: Handle,
    /// For the partition that `topic` names.
    first: Arc<Outbox>,
    /// For the partitions from 1 on.
    others: OnceCell<Vec<Arc<Outbox>>>,
    /// Shared with the outboxes, so the first failure ends them all.
    failure: Arc<SetOnce<Error>>,
    acknowledged_in_transactions: AtomicU64,
    /// The encoded size of a request with no records, at most.
    envelope_bytes: usize,
}

/// What sets a producer apart. Start from the default and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ProducerOptions {
    /// All its records go to this partition, whatever their keys.
    pub partition: Option<u32>,
    /// An id that outlives the process, in place of a random one. A producer with a name or an
    /// expected offset writes to one partition, and refuses a key that belongs to another.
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

impl Client {
    /// A new producer for a topic, or for one partition. It must be called on a tokio runtime.
    pub fn producer(&self, topic: &str) -> Result<Producer, Error> {
        self.producer_with(topic, ProducerOptions::default())
    }

    /// As [`Client::producer`], with a name, a condition or a delay.
    pub fn producer_with(&self, topic: &str, options: ProducerOptions) -> Result<Producer, Error> {
        Producer::start(self.clone(), topic, options)
    }
}

impl Producer {
    fn start(client: Client, topic: &str, options: ProducerOptions) -> Result<Self, Error> {
        limits::check_name("topic", topic)?;
        if options.name.is_some() && client.ack == Ack::PageCache {
            let problem = "cannot have a name if its batches may be lost";
            return Err(Failure::invalid("producer", problem).into());
        }
        let topic = partition_name(topic, options.partition.unwrap_or(0));
        let runtime = Handle::current();
        let failure = Arc::new(SetOnce::new());
        let first = Arc::new(Outbox::new(failure.clone()));
        let sender = Sender::new(client.clone(), &topic, options.clone(), first.clone());
        let envelope_bytes = sender.envelope_bytes();
        runtime.spawn(sender.run());
        Ok(Self {
            others: OnceCell::new_with(options.partition.map(|_| Vec::new())),
            client,
            topic,
            options,
            runtime,
            first,
            failure,
            acknowledged_in_transactions: AtomicU64::new(0),
            envelope_bytes,
        })
    }

    /// Queues a record, waiting while 16 MiB are unanswered in its partition. Await the receipt for
    /// its offset.
    ///
    /// A record past the limits is refused here, and the producer goes on.
    pub async fn send(&self, record: Record) -> Result<Receipt, Error> {
        let partition = match &record.key[..] {
            [] => 0,
            key => match self.partition_count().await? {
                1 => 0,
                count => partition_for_key(key, count),
            },
        };
        self.send_to(partition, record).await
    }

    /// `partition` is below [`Self::partition_count`].
    pub(crate) async fn send_to(&self, partition: u32, record: Record) -> Result<Receipt, Error> {
        let bytes = checked_size(&record)?;
        self.outbox(partition)?.push([record].into_iter(), bytes).await
    }

    /// Queues records that are appended all or none, with consecutive offsets in each partition. The
    /// receipt is the first record's. Records with no key stay with the first that has one.
    ///
    /// If their keys span partitions, it waits for all earlier records, and then for its own.
    pub async fn send_batch(&self, records: Vec<Record>) -> Result<Receipt, Error> {
        limits::check_record_count(records.len())?;
        let bytes = records.iter().map(checked_size).sum::<Result<usize, _>>()?;
        let count = if has_keys(&records) { self.partition_count().await? } else { 1 };
        let mut parts = split_by_partition(records, count);
        let suffix_bytes = if count > 1 { PARTITION_SUFFIX_BYTES } else { 0 };
        let envelope_bytes = parts.len() * (self.envelope_bytes + suffix_bytes);
        limits::check_size("batch", envelope_bytes + bytes, limits::BATCH_BYTES, "bytes")?;
        if parts.len() > 1 {
            return self.send_in_transaction(parts).await;
        }
        let (partition, records) = parts.remove(0);
        self.outbox(partition)?.push(records.into_iter(), bytes).await
    }

    async fn send_in_transaction(&self, parts: Vec<(u32, Vec<Record>)>) -> Result<Receipt, Error> {
        parts.iter().try_for_each(|(partition, _)| self.outbox(*partition).map(drop))?;
        let sent_at = Instant::now();
        self.flush().await?;
        // A transaction cannot name a topic's id.
        if let Some(id) = self.options.topic_id
            && self.client.destination(&self.topic).await?.layout.topic_id != Some(id)
        {
            return Err(Error::topic_deleted(&self.topic));
        }
        let deliver_at_ms = match self.options.delay {
            Some(delay) => Some(ClusterClock::ask(&self.client).await?.ms_after(sent_at, delay)),
            None => None,
        };
        let count = parts.iter().map(|(_, records)| records.len() as u64).sum();
        let appends = parts.into_iter().map(|(partition, records)| AppendRequest {
            topic: partition_name(&self.topic, partition),
            records,
            deliver_at_ms,
            ..AppendRequest::default()
        });
        let request = TransactRequest { appends: appends.collect(), ..TransactRequest::default() };
        let no_conditions = [];
        let written = self.client.write_as_named(request, Call::Transact, &no_conditions).await;
        match &written {
            Ok(_) => _ = self.acknowledged_in_transactions.fetch_add(count, Ordering::Relaxed),
            Err(error) => _ = self.failure.set(error.clone()),
        }
        let (reply, answer) = oneshot::channel();
        reply.send(written.map(|mut appended| appended.swap_remove(0))).ok();
        Ok(Receipt { answer: answer.shared(), position: 0 })
    }

    /// Waits until everything sent so far has been acknowledged.
    pub async fn flush(&self) -> Result<(), Error> {
        for receipt in Vec::from_iter(self.outboxes().filter_map(|outbox| outbox.latest())) {
            receipt.await?;
        }
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// How many records have been acknowledged. In each partition, they are the first that were sent.
    pub fn acknowledged(&self) -> u64 {
        let in_outboxes: u64 = self.outboxes().map(|outbox| outbox.acknowledged()).sum();
        in_outboxes + self.acknowledged_in_transactions.load(Ordering::Relaxed)
    }

    /// Waits until the producer has failed, which may be never, and returns the cause.
    pub async fn failed(&self) -> Error {
        self.failure.wait().await.clone()
    }

    /// Among how many partitions the producer divides keys. The first call may ask the cluster.
    pub(crate) async fn partition_count(&self) -> Result<u32, Error> {
        let ask = async || Ok(self.start_others(self.client.destination(&self.topic).await?));
        let others = match self.others.get() {
            Some(others) => others,
            // Boxed, so that the look-up does not make the future of every `send` larger.
            None => Box::pin(self.others.get_or_try_init::<Error, _, _>(ask)).await?,
        };
        Ok(1 + others.len() as u32)
    }

    /// Saves a new producer its look-up.
    pub(crate) fn use_destination(&self, destination: Destination) {
        self.others.set(self.start_others(destination)).ok();
    }

    fn start_others(&self, Destination { layout, .. }: Destination) -> Vec<Arc<Outbox>> {
        // Another topic of this name may have another count of partitions.
        let topic_id = self.options.topic_id.or(layout.topic_id);
        let start = |partition| {
            let outbox = Arc::new(Outbox::new(self.failure.clone()));
            let client = self.client.clone();
            let name = partition_name(&self.topic, partition);
            let options = ProducerOptions { topic_id, ..self.options.clone() };
            self.runtime.spawn(Sender::new(client, &name, options, outbox.clone()).run());
            outbox
        };
        (1..layout.partitions).map(start).collect()
    }

    fn outbox(&self, partition: u32) -> Result<&Outbox, Error> {
        let others = self.others.get().map_or(&[][..], Vec::as_slice);
        let Some(other) = partition.checked_sub(1) else { return Ok(&self.first) };
        if self.options.name.is_some() || self.options.expected_offset.is_some() {
            let problem = format!(
                "belongs to partition {partition}, and a producer with a name or an expected \
                 offset writes to one partition: make a producer for each"
            );
            return Err(Failure::invalid("key", problem).into());
        }
        Ok(&others[other as usize])
    }

    fn outboxes(&self) -> impl Iterator<Item = &Arc<Outbox>> {
        [&self.first].into_iter().chain(self.others.get().into_iter().flatten())
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.outboxes().for_each(|outbox| outbox.close());
    }
}

/// Checks a record against the limits, and returns what it adds to an encoded request.
fn checked_size(record: &Record) -> Result<usize, Error> {
    let headers = record.headers.iter();
    let headers = headers.map(|header| limits::header_bytes(header.name.len(), header.value.len()));
    limits::check_record(record.value.len(), record.key.len(), record.tag.len(), headers.sum())?;
    let bytes = record.encoded_len();
    let field_tag_bytes = 1;
    Ok(field_tag_bytes + prost::length_delimiter_len(bytes) + bytes)
}

/// Resolves when its record is acknowledged. Dropping it does not cancel the append.
pub struct Receipt {
    answer: SharedAnswer,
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
