//! Writing to a topic's partitions by key.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::layout::partition_for_key;
use crate::{Client, Error, Producer, ProducerOptions, Receipt, Record};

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
