//! Reads from many partitions at once, and waits until they have enough.
//!
//! A poll holds no page while it waits. It counts the bytes that arrive, and builds its answer at the end.

use std::sync::Arc;
use std::time::Duration;

use raftlog_core::Offset;
use raftlog_runtime::auth::Caller;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_runtime::net::{Charge, Meter};
use raftlog_state::{Partition, Topic};
use raftlog_store::Subject;
use raftlog_store::read::page::{Limits, Query, Scan};

use crate::consume::Reader;
use crate::consume::fetch::{LargeRecord, MAX_PAGE_TIME, PageFormat};
use crate::metadata::{MetadataView, TopicPartition};

/// Kafka closes a connection that has been silent for so long. A client that has vanished holds nothing longer.
const MAX_WAIT: Duration = Duration::from_secs(600);
const MAX_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub struct FetchPartition {
    pub partition: TopicPartition,
    pub from: Offset,
    pub max_bytes: usize,
}

pub struct Poll {
    pub partitions: Vec<FetchPartition>,
    /// Which of those goes first. A caller that polls in a loop counts up, so that none starves.
    pub turn: usize,
    pub min_bytes: usize,
    /// The first record is returned even if it is larger than this or than its partition's limit.
    pub max_bytes: usize,
    pub max_wait: Duration,
    /// Whether a gap at a partition's end gets a page with no record. Otherwise the poll waits there.
    pub reports_gaps: bool,
    /// Picks the topics whose pages are in the second of the poll's two formats.
    pub has_other_format: fn(&Topic) -> bool,
    /// Pages are on it while the others are being built.
    pub meter: Arc<Meter>,
}

/// What one partition has.
pub struct Polled<E> {
    pub first: Offset,
    pub end: Offset,
    pub page: Option<E>,
    next: Offset,
}

/// One look at all the partitions, in the order in which they were asked for.
struct PollResult<E> {
    partitions: Vec<Result<Polled<E>, Error>>,
    /// For the bytes of all their pages.
    charge: Charge,
}

impl<E> PollResult<E> {
    fn is_enough(&self, min_bytes: usize) -> bool {
        self.charge.bytes() >= min_bytes || self.partitions.iter().any(Result::is_err)
    }

    /// Whether it has read some records, and left others for lack of room.
    fn is_cut_short(&self) -> bool {
        let has_more = |polled: &Polled<E>| polled.next < polled.end;
        self.charge.bytes() > 0 && self.partitions.iter().flatten().any(has_more)
    }
}

impl Reader {
    /// A partition's error ends the wait, and costs the others nothing.
    pub async fn poll<
        F: PageFormat<Encoded: AsRef<[u8]>>,
        Other: PageFormat<Encoded = F::Encoded>,
    >(
        &self,
        caller: &Caller,
        poll: Poll,
    ) -> Result<Vec<Result<Polled<F::Encoded>, Error>>, Error> {
        let deadline = Instant::now() + poll.max_wait.min(MAX_WAIT);
        // No answer could hold more.
        let min_bytes = poll.min_bytes.min(poll.max_bytes.clamp(1, MAX_BYTES));
        let mut metadata = MetadataView::latest(&self.router, caller).await?;
        let mut result = self.read_partitions::<F, Other>(&metadata, &poll, &poll.partitions).await;
        if result.is_enough(min_bytes) || poll.max_wait.is_zero() {
            return Ok(result.partitions);
        }

        let shard = metadata.shard.clone();
        let topics = poll.partitions.iter().filter_map(|it| metadata.partition(&it.partition).ok());
        let mut watch = shard.watch(topics.map(|partition| Subject::Partition(partition.id)));
        let (mut ahead, mut counted_bytes) = (poll.partitions.clone(), 0);
        // The first time round, it looks for what came before the watches began.
        let mut may_wait = false;
        while !result.is_enough(min_bytes - counted_bytes) {
            may_wait &= !result.is_cut_short() || Instant::now() >= deadline;
            counted_bytes += result.charge.bytes();
            result.charge.resize(0);
            for (wanted, polled) in ahead.iter_mut().zip(result.partitions.drain(..)) {
                wanted.from = polled?.next;
            }
            if std::mem::replace(&mut may_wait, true)
                && !self.wait_for_change(&shard, &mut watch, deadline).await?
            {
                break;
            }
            metadata.refresh(self.node.authenticate(caller)?);
            result = self.read_partitions::<F, Other>(&metadata, &poll, &ahead).await;
        }
        if counted_bytes > 0 || result.partitions.is_empty() {
            drop(result);
            metadata.refresh(self.node.authenticate(caller)?);
            result = self.read_partitions::<F, Other>(&metadata, &poll, &poll.partitions).await;
        }
        Ok(result.partitions)
    }

    async fn read_partitions<
        F: PageFormat<Encoded: AsRef<[u8]>>,
        Other: PageFormat<Encoded = F::Encoded>,
    >(
        &self,
        metadata: &MetadataView,
        poll: &Poll,
        wanted: &[FetchPartition],
    ) -> PollResult<F::Encoded> {
        let (last, first) = wanted.split_at(poll.turn % wanted.len().max(1));
        let mut result = PollResult {
            partitions: Vec::with_capacity(wanted.len()),
            charge: poll.meter.charge(0),
        };
        let (mut room, began) = (poll.max_bytes.min(MAX_BYTES), Instant::now());
        for wanted in first.iter().chain(last) {
            if began.elapsed() >= MAX_PAGE_TIME {
                room = 0;
            }
            let is_first_page = result.charge.bytes() == 0;
            let own_room = room.min(wanted.max_bytes);
            let polled = match metadata.readable(&wanted.partition) {
                Ok(topic) if (poll.has_other_format)(&topic.topic) => {
                    self.read_partition::<Other>(
                        metadata,
                        poll,
                        topic,
                        wanted.from,
                        own_room,
                        is_first_page,
                    )
                    .await
                }
                Ok(topic) => {
                    self.read_partition::<F>(
                        metadata,
                        poll,
                        topic,
                        wanted.from,
                        own_room,
                        is_first_page,
                    )
                    .await
                }
                Err(error) => Err(error),
            };
            match &polled {
                Ok(Polled { page: Some(page), .. }) => {
                    result.charge.grow(page.as_ref().len());
                    room = room.saturating_sub(page.as_ref().len());
                }
                // Its next record did not fit. Finding that out for all the others would cost as much as sending it.
                Ok(polled) if polled.next < polled.end => room = 0,
                Ok(_) | Err(_) => {}
            }
            result.partitions.push(polled);
        }
        result.partitions.rotate_right(last.len());
        result
    }

    async fn read_partition<F: PageFormat<Encoded: AsRef<[u8]>>>(
        &self,
        metadata: &MetadataView,
        poll: &Poll,
        topic: &Partition,
        from: Offset,
        room: usize,
        may_exceed: bool,
    ) -> Result<Polled<F::Encoded>, Error> {
        if !(topic.first..=topic.end).contains(&from) {
            return Err(Error::out_of_range(&topic, from));
        }
        let mut polled = Polled { first: topic.first, end: topic.end, page: None, next: from };
        if from < topic.end && (may_exceed || room > F::PAGE_OVERHEAD_BYTES) {
            let bytes = room.saturating_sub(F::PAGE_OVERHEAD_BYTES).max(1);
            let scan = Scan {
                partition: topic.clone(),
                from,
                query: Query::Tagged(Arc::default()),
                limits: Limits::new(u32::MAX, bytes as u32),
                size_of: F::size_of,
            };
            let large_record = if may_exceed { LargeRecord::Wait } else { LargeRecord::Refuse };
            match self.fetch_page::<F>(&metadata.shard, scan, large_record).await {
                Ok(fetched) if fetched.is_empty && !poll.reports_gaps => polled.next = fetched.next,
                Ok(fetched) if may_exceed || fetched.encoded.as_ref().len() <= room => {
                    (polled.page, polled.next) = (Some(fetched.encoded), fetched.next);
                }
                Err(Error::Overloaded(_)) if !may_exceed => {}
                fetched => drop(fetched?),
            }
        }
        Ok(polled)
    }
}
