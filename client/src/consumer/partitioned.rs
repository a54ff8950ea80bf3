//! Reads all of a topic's partitions, over two streams.
//!
//! Partition 0 has a `Follow` of its own, since only that call can wait for a topic that does not exist yet. All
//! other partitions share one `FollowPartitions`. Between two of its responses, that stream takes in the partitions
//! that have been added, and is opened again.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use raftlog_proto::v1::PartitionPage;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use crate::consumer::streams::{Cursor, Cursors, Follow, FollowPartitions, Source, Stream};
use crate::consumer::v2;
use crate::{Client, Error, Start, StoredRecord, partition_name};

/// How often a consumer looks for partitions that have been added.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(2);

/// Yields the records of all of a topic's partitions, those of each in order.
///
/// It uses two streams at most, however many partitions there are. Its methods are cancel-safe, and may be called
/// again after an error.
pub struct PartitionedConsumer {
    source: Source,
    start: Start,
    /// The partitions that do not begin at `start`.
    own_starts: BTreeMap<u32, Start>,
    /// Just after the pages that have been yielded.
    cursors: Cursors,
    /// The partitions that are in no stream yet.
    unfollowed: Cursors,
    has_shared_stream: bool,
    discovered_at: Option<Instant>,
    arrived: VecDeque<PartitionPage>,
    /// Each stream waits in a task, so that its time-outs mean the same while the caller is busy with a page.
    waiting: JoinSet<(Stream, Result<Vec<PartitionPage>, Error>)>,
}

impl Client {
    /// A consumer of all of a topic's partitions. Each begins at `start`, and a partition that is
    /// added later at its oldest record.
    pub fn partitioned_consumer(&self, topic: &str, start: Start) -> PartitionedConsumer {
        PartitionedConsumer {
            source: Source { client: self.clone(), topic: topic.to_owned(), tags: Vec::new() },
            start,
            own_starts: BTreeMap::new(),
            cursors: Cursors::new(),
            unfollowed: Cursors::new(),
            has_shared_stream: false,
            discovered_at: None,
            arrived: VecDeque::new(),
            waiting: JoinSet::new(),
        }
    }
}

impl PartitionedConsumer {
    /// Yields only the records that have one of these tags.
    pub fn with_tags(mut self, tags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.source.tags = tags.into_iter().map(Into::into).collect();
        self.arrived.clear();
        self.waiting = JoinSet::new();
        self.has_shared_stream = false;
        self.unfollowed = self.cursors.clone();
        self
    }

    /// Begins each of these partitions at a place of its own, such as a group's position. It does not move a
    /// partition that is being read already.
    pub fn with_starts(mut self, starts: impl IntoIterator<Item = (u32, Start)>) -> Self {
        self.own_starts.extend(starts);
        self
    }

    /// How many partitions it has found so far.
    pub fn partition_count(&self) -> u32 {
        self.cursors.len() as u32
    }

    /// As [`Consumer::position`](crate::Consumer::position), in one partition.
    pub fn position(&self, partition: u32) -> Option<u64> {
        self.cursors.get(&partition)?.offset()
    }

    /// As [`Consumer::commit`](crate::Consumer::commit), in one partition.
    pub fn commit(
        &self,
        group: &str,
        partition: u32,
        offset: u64,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let client = self.source.client.clone();
        let name = partition_name(&self.source.topic, partition);
        let id = self.cursors.get(&partition).and_then(|cursor| cursor.topic_id);
        let group = group.to_owned();
        async move { client.commit_in(&group, &name, id, offset).await }
    }

    /// Waits for records, and returns them with their partition.
    pub async fn next_page(&mut self) -> Result<(u32, Vec<StoredRecord>), Error> {
        loop {
            let (partition, records) = self.poll().await?;
            if !records.is_empty() {
                return Ok((partition, records));
            }
        }
    }

    /// As [`PartitionedConsumer::next_page`], but it also returns with no record: when a partition's position has
    /// become known, when the filter has skipped some, and every few seconds while the topic is idle.
    pub async fn poll(&mut self) -> Result<(u32, Vec<StoredRecord>), Error> {
        loop {
            if let Some(page) = self.arrived.pop_front() {
                self.cursors.insert(page.partition, Cursor::after(&page));
                return Ok((page.partition, page.page.unwrap_or_default().records));
            }
            if self.discovered_at.is_none_or(|at| at.elapsed() >= DISCOVERY_INTERVAL) {
                self.discover().await?;
            }
            self.open_streams();
            let discover_at = self.discovered_at.unwrap_or_else(Instant::now) + DISCOVERY_INTERVAL;
            let Ok(Some(finished)) = timeout_at(discover_at, self.waiting.join_next()).await else {
                continue;
            };
            match finished.map_err(|_| Error::Stopped)? {
                (Stream::Many(refused), Err(Error::NodeTooOld { .. })) => {
                    self.has_shared_stream = false;
                    v2::one_stream_each(refused).for_each(|stream| self.wait_for(stream));
                }
                (mut stream, pages) => {
                    if let Stream::Many(follow) = &mut stream {
                        follow.add(std::mem::take(&mut self.unfollowed));
                    }
                    self.wait_for(stream);
                    self.arrived = pages?.into();
                }
            }
        }
    }

    async fn discover(&mut self) -> Result<(), Error> {
        let count = self.source.client.partition_count(&self.source.topic).await?;
        // All the records of a partition that is added later are new.
        let start = if self.discovered_at.is_some() { Start::Oldest } else { self.start };
        for partition in self.partition_count()..count {
            let start = self.own_starts.remove(&partition).unwrap_or(start);
            self.cursors.insert(partition, Cursor::at(start));
            self.unfollowed.insert(partition, Cursor::at(start));
        }
        self.discovered_at = Some(Instant::now());
        Ok(())
    }

    fn open_streams(&mut self) {
        if let Some((partition, cursor)) = self.unfollowed.remove_entry(&0) {
            self.wait_for(Stream::One(Follow::new(self.source.clone(), partition, cursor)));
        }
        if !self.has_shared_stream && !self.unfollowed.is_empty() {
            let cursors = std::mem::take(&mut self.unfollowed);
            self.wait_for(Stream::Many(FollowPartitions::new(self.source.clone(), cursors)));
            self.has_shared_stream = true;
        }
    }

    fn wait_for(&mut self, mut stream: Stream) {
        self.waiting.spawn(async move {
            let pages = stream.next_pages().await;
            (stream, pages)
        });
    }
}
