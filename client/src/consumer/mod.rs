//! Follows a topic.
//!
//! [`Consumer`] reads one partition, and [`PartitionedConsumer`] reads all. Both remember only each partition's
//! next offset and its topic's id. `streams.rs` makes the calls from those, and `resume.rs` carries a call over
//! to the next node after a failure.

mod partitioned;
mod resume;
mod streams;
mod v2;

use std::collections::VecDeque;

pub use partitioned::PartitionedConsumer;
use resume::Resumable;
use streams::{Cursor, Follow, Source};

use crate::{Client, Error, Start, StoredRecord};

/// Yields a topic's committed records in order, each once, for as long as you ask.
///
/// Its methods are cancel-safe, and may be called again after an error. Once the topic is deleted they
/// fail with [`Reason::TopicNotFound`](crate::Reason::TopicNotFound), even if it is made again.
///
/// ```
/// # use raftlog_client::{Client, Record, Start};
/// # cluster_tests::run_example(async |endpoints| {
/// # let client = Client::new(endpoints)?;
/// # client.producer("orders")?.send_batch(vec![Record::default(); 5]).await?.await?;
/// let mut consumer = client.consumer("orders", Start::Offset(3));
/// assert_eq!(consumer.next().await?.offset, 3);
/// assert_eq!(consumer.next().await?.offset, 4);
/// # Ok(()) });
/// ```
pub struct Consumer {
    /// Its cursor is just after the buffered records.
    follow: Follow,
    buffered: VecDeque<StoredRecord>,
}

impl Client {
    /// A consumer that follows a topic, and waits for it if it does not exist yet.
    pub fn consumer(&self, topic: &str, start: Start) -> Consumer {
        let source = Source { client: self.clone(), topic: topic.to_owned(), tags: Vec::new() };
        // Partition 0 has the very name that it is given, which may be that of a further partition.
        let partition = 0;
        Consumer {
            follow: Follow::new(source, partition, Cursor::at(start)),
            buffered: VecDeque::new(),
        }
    }
}

impl Consumer {
    /// Yields only the records that have one of these tags.
    pub fn with_tags(mut self, tags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.follow.source.tags = tags.into_iter().map(Into::into).collect();
        self.follow.close();
        self
    }

    /// The offset before which every record has been yielded, or skipped by the filter. It is what
    /// to [commit](Client::commit_offset) once those are dealt with. `None` until it is known.
    pub fn position(&self) -> Option<u64> {
        self.buffered.front().map(|next| next.offset).or(self.follow.cursor.offset())
    }

    /// As [`Client::commit_offset`], but it fails if the topic has been deleted and made again.
    pub fn commit(
        &self,
        group: &str,
        offset: u64,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let Source { client, topic, .. } = self.follow.source.clone();
        let id = self.follow.cursor.topic_id;
        let group = group.to_owned();
        async move { client.commit_in(&group, &topic, id, offset).await }
    }

    /// As [`Consumer::next_page`], but it also returns with no record: when the filter has skipped
    /// some, and every few seconds while the topic is idle.
    pub async fn poll(&mut self) -> Result<Vec<StoredRecord>, Error> {
        if self.buffered.is_empty() {
            self.fill().await?;
        }
        Ok(std::mem::take(&mut self.buffered).into())
    }

    /// Waits for the next record. It fails if no node can serve for the client's whole timeout.
    pub async fn next(&mut self) -> Result<StoredRecord, Error> {
        loop {
            match self.buffered.pop_front() {
                Some(record) => return Ok(record),
                None => self.fill().await?,
            }
        }
    }

    /// Waits for the next record, and returns it with all that arrived together with it.
    pub async fn next_page(&mut self) -> Result<Vec<StoredRecord>, Error> {
        while self.buffered.is_empty() {
            self.fill().await?;
        }
        Ok(std::mem::take(&mut self.buffered).into())
    }

    async fn fill(&mut self) -> Result<(), Error> {
        self.buffered = self.follow.next_page().await?.records.into();
        Ok(())
    }
}
