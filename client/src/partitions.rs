//! Writing to a topic's partitions by key, and reading them all.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep_until};

use crate::layout::partition_for_key;
use crate::{
    Client, Consumer, Error, Producer, ProducerOptions, Receipt, Record, Start, StoredRecord,
    partition_name,
};

/// How often a consumer looks for partitions that have been added.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(2);

impl Client {
    /// As [`Client::producer`], but records with no key go to all the partitions in turn. It fails once
    /// its topic has been deleted, since a new topic of the same name may have another count of
    /// partitions.
    ///
    /// ```
    /// # use raftlog_client::{Client, Record, Start, TopicSettings};
    /// # cluster_tests::run_example(async |endpoints| {
    /// # let client = Client::new(endpoints)?;
    /// let settings = TopicSettings { partitions: Some(8), ..TopicSettings::default() };
    /// client.create_topic("orders", settings).await?;
    ///
    /// let producer = client.partitioned_producer("orders").await?;
    /// let (partition, receipt) = producer.send(Record { key: "ann".into(), ..Record::default() }).await?;
    /// receipt.await?;
    ///
    /// let mut consumer = client.partitioned_consumer("orders", Start::Oldest);
    /// assert_eq!(consumer.next_page().await?.0, partition);
    /// # Ok(()) });
    /// ```
    pub async fn partitioned_producer(&self, topic: &str) -> Result<PartitionedProducer, Error> {
        let destination = self.destination(topic).await?;
        let topic_id = destination.layout.topic_id;
        let options =
            ProducerOptions { topic_id, learns_topic_id: true, ..ProducerOptions::default() };
        let producer = self.producer_with(topic, options)?;
        // A topic that is missing now may have been created by the time of the first record.
        if topic_id.is_some() {
            producer.use_destination(destination);
        }
        Ok(PartitionedProducer { producer, keyless: AtomicU32::new(rand::random()) })
    }

    /// A consumer of all of a topic's partitions. Each begins at `start`, and a partition that is
    /// added later at its oldest record.
    pub fn partitioned_consumer(&self, topic: &str, start: Start) -> PartitionedConsumer {
        PartitionedConsumer {
            client: self.clone(),
            topic: topic.to_owned(),
            start,
            partitions: 0,
            discovered_at: None,
            pages: FuturesUnordered::new(),
        }
    }
}

/// Appends each record to the partition of its key, exactly once. Records with no key go to each
/// partition in turn.
pub struct PartitionedProducer {
    producer: Producer,
    /// Counts the records with no key, from a random start.
    keyless: AtomicU32,
}

impl PartitionedProducer {
    /// As [`Producer::send`], and also returns the partition.
    pub async fn send(&self, record: Record) -> Result<(u32, Receipt), Error> {
        let count = self.producer.partition_count().await?;
        let partition = match &record.key[..] {
            [] => self.keyless.fetch_add(1, Ordering::Relaxed) % count,
            key => partition_for_key(key, count),
        };
        Ok((partition, self.producer.send_to(partition, record).await?))
    }

    /// Waits until everything sent so far has been acknowledged.
    pub async fn flush(&self) -> Result<(), Error> {
        self.producer.flush().await
    }
}

type NextPage = BoxFuture<'static, (u32, Consumer, Result<Vec<StoredRecord>, Error>)>;

/// Yields the records of all of a topic's partitions, those of each in order.
pub struct PartitionedConsumer {
    client: Client,
    topic: String,
    start: Start,
    partitions: u32,
    discovered_at: Option<Instant>,
    pages: FuturesUnordered<NextPage>,
}

impl PartitionedConsumer {
    /// Waits for records, and returns them with their partition. It is cancel-safe.
    pub async fn next_page(&mut self) -> Result<(u32, Vec<StoredRecord>), Error> {
        loop {
            if self.discovered_at.is_none_or(|at| at.elapsed() >= DISCOVERY_INTERVAL) {
                self.discover().await?;
            }
            let discover_at = self.discovered_at.unwrap_or_else(Instant::now) + DISCOVERY_INTERVAL;
            tokio::select! {
                biased;
                Some((partition, consumer, page)) = self.pages.next() => {
                    self.wait_for(partition, consumer);
                    return Ok((partition, page?));
                }
                () = sleep_until(discover_at) => {}
            }
        }
    }

    /// Starts a consumer for each partition that has none yet.
    async fn discover(&mut self) -> Result<(), Error> {
        let count = self.client.partition_count(&self.topic).await?;
        let start = if self.discovered_at.is_some() { Start::Oldest } else { self.start };
        for partition in self.partitions..count {
            let consumer = self.client.consumer(&partition_name(&self.topic, partition), start);
            self.wait_for(partition, consumer);
        }
        self.partitions = self.partitions.max(count);
        self.discovered_at = Some(Instant::now());
        Ok(())
    }

    fn wait_for(&self, partition: u32, mut consumer: Consumer) {
        let next = async move {
            let page = consumer.next_page().await;
            (partition, consumer, page)
        };
        self.pages.push(next.boxed());
    }
}
