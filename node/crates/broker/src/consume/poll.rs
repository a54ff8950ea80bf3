//! Reads from many partitions at once, and waits until they have enough.
//!
//! A client may ask for a minimum of bytes, and wait minutes for them. If each waiting poll held
//! its pages, idle clients would use up the node's memory. So a poll holds no page while it waits.
//! It keeps a [`Tally`] of the bytes that have arrived, and builds its answer at the end.
//!
//! Say that a poll wants 100 bytes, and finds 30. It counts those, drops their page, and waits.
//! When 80 more arrive, it reads just the new records, and knows that there is enough. Then it
//! reads all 110 from the offset that the client asked for.

use std::sync::Arc;
use std::time::Duration;

use raftlog_core::{Offset, PartitionId};
use raftlog_runtime::auth::Caller;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_runtime::net::{Charge, Meter};
use raftlog_shard::Shard;
use raftlog_state::{Partition, Topic};
use raftlog_store::Subject;
use raftlog_store::read::page::{Limits, Query, Scan};

use crate::consume::Reader;
use crate::consume::fetch::{LargeRecord, MAX_PAGE_TIME, PageFormat};
use crate::metadata::{MetadataView, TopicPartition};

/// Kafka closes a connection that has been silent for so long. The poll of a client that has
/// vanished lasts no longer.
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
    /// Which of the partitions is read first. A caller that polls in a loop counts up, so that none
    /// starves.
    pub turn: usize,
    pub min_bytes: usize,
    /// The first record is returned even if it is larger than this or than its partition's limit.
    pub max_bytes: usize,
    pub max_wait: Duration,
    /// Whether a gap at a partition's end gets a page with no record. Otherwise the poll waits
    /// there.
    pub reports_gaps: bool,
    /// Picks the topics whose pages are in the second of the poll's two formats.
    pub has_other_format: fn(&Topic) -> bool,
    /// Counts the memory of the finished pages while the others are being built.
    pub meter: Arc<Meter>,
}

impl Poll {
    /// The ids of those of the partitions that exist.
    fn ids(&self, metadata: &MetadataView) -> Vec<PartitionId> {
        let found = self
            .partitions
            .iter()
            .filter_map(|request| metadata.partition(&request.partition).ok());
        found.map(|partition| partition.id).collect()
    }
}

/// What one partition has.
pub struct Polled<E> {
    pub first: Offset,
    pub end: Offset,
    pub page: Option<E>,
    /// The offset after the last one that was read.
    next: Offset,
}

/// What all the partitions have, in the order in which they were asked for.
struct PollResult<E> {
    partitions: Vec<Result<Polled<E>, Error>>,
    /// For the bytes of all their pages.
    charge: Charge,
}

impl<E> PollResult<E> {
    /// Whether the wait is over. A partition's error ends it too.
    fn is_enough(&self, min_bytes: usize) -> bool {
        self.charge.bytes() >= min_bytes || self.partitions.iter().any(Result::is_err)
    }

    /// Whether some records were read, and others were left for lack of room.
    fn is_cut_short(&self) -> bool {
        let has_more = |polled: &Polled<E>| polled.next < polled.end;
        self.charge.bytes() > 0 && self.partitions.iter().flatten().any(has_more)
    }
}

/// The records that a waiting poll has seen, and let go of.
struct Tally {
    bytes: usize,
    /// The poll's partitions, each from the first offset that is not counted yet.
    uncounted: Vec<FetchPartition>,
}

impl Tally {
    /// Counts the pages of a read of `self.uncounted`, and drops them.
    fn add<E>(&mut self, PollResult { partitions, charge }: PollResult<E>) -> Result<(), Error> {
        self.bytes += charge.bytes();
        drop(charge);
        for (uncounted, polled) in self.uncounted.iter_mut().zip(partitions) {
            uncounted.from = polled?.next;
        }
        Ok(())
    }
}

/// How large one partition's page may be.
#[derive(Clone, Copy)]
struct Room {
    bytes: usize,
    /// The poll has no page yet, so one record is taken however large it is.
    may_exceed: bool,
}

impl Reader {
    /// A partition's error ends the wait, and costs the other partitions nothing.
    pub async fn poll<F, Other>(
        &self,
        caller: &Caller,
        poll: Poll,
    ) -> Result<Vec<Result<Polled<F::Encoded>, Error>>, Error>
    where
        F: PageFormat<Encoded: AsRef<[u8]>>,
        Other: PageFormat<Encoded = F::Encoded>,
    {
        let deadline = Instant::now() + poll.max_wait.min(MAX_WAIT);
        // No answer could hold more.
        let min_bytes = poll.min_bytes.min(poll.max_bytes.clamp(1, MAX_BYTES));
        let mut metadata = MetadataView::latest(&self.router, caller).await?;
        let mut result = self.read_partitions::<F, Other>(&metadata, &poll, &poll.partitions).await;
        if result.is_enough(min_bytes) || poll.max_wait.is_zero() {
            return Ok(result.partitions);
        }

        let watched = poll.ids(&metadata);
        let mut watch = metadata.shard.watch(watched.iter().copied().map(Subject::Partition));
        let mut tally = Tally { bytes: 0, uncounted: poll.partitions.clone() };
        // Records may have come before the watch began.
        let mut may_have_more = true;
        loop {
            tally.add(result)?;
            if !may_have_more
                && !self.wait_for_change(&metadata.shard, &mut watch, deadline).await?
            {
                break;
            }
            metadata.refresh(self.node.authenticate(caller)?);
            // If a topic has been deleted and made again, the tally and the watch are of the old one.
            if poll.ids(&metadata) != watched {
                break;
            }
            result = self.read_partitions::<F, Other>(&metadata, &poll, &tally.uncounted).await;
            if result.is_enough(min_bytes - tally.bytes) {
                // If no page has been dropped, these pages are the whole answer.
                if tally.bytes == 0 {
                    return Ok(result.partitions);
                }
                drop(result);
                break;
            }
            may_have_more = result.is_cut_short() && Instant::now() < deadline;
        }

        metadata.refresh(self.node.authenticate(caller)?);
        Ok(self.read_partitions::<F, Other>(&metadata, &poll, &poll.partitions).await.partitions)
    }

    /// Reads each of `requests` once, within the poll's limit on bytes.
    async fn read_partitions<F, Other>(
        &self,
        metadata: &MetadataView,
        poll: &Poll,
        requests: &[FetchPartition],
    ) -> PollResult<F::Encoded>
    where
        F: PageFormat<Encoded: AsRef<[u8]>>,
        Other: PageFormat<Encoded = F::Encoded>,
    {
        let (read_last, read_first) = requests.split_at(poll.turn % requests.len().max(1));
        let mut partitions = Vec::with_capacity(requests.len());
        let mut charge = poll.meter.charge(0);
        let mut bytes_left = poll.max_bytes.min(MAX_BYTES);
        let began = Instant::now();
        for request in read_first.iter().chain(read_last) {
            if began.elapsed() >= MAX_PAGE_TIME {
                bytes_left = 0;
            }
            let from = request.from;
            let room =
                Room { bytes: bytes_left.min(request.max_bytes), may_exceed: charge.bytes() == 0 };
            let polled = match metadata.readable(&request.partition) {
                Ok(partition) if (poll.has_other_format)(&partition.topic) => {
                    self.read_partition::<Other>(&metadata.shard, poll, partition, from, room).await
                }
                Ok(partition) => {
                    self.read_partition::<F>(&metadata.shard, poll, partition, from, room).await
                }
                Err(error) => Err(error),
            };
            match &polled {
                Ok(Polled { page: Some(page), .. }) => {
                    charge.grow(page.as_ref().len());
                    bytes_left = bytes_left.saturating_sub(page.as_ref().len());
                }
                // This partition's next record did not fit. Finding that out for all the other
                // partitions would cost as much as sending their records.
                Ok(polled) if polled.next < polled.end => bytes_left = 0,
                Ok(_) | Err(_) => {}
            }
            partitions.push(polled);
        }
        partitions.rotate_right(read_last.len());
        PollResult { partitions, charge }
    }

    async fn read_partition<F: PageFormat<Encoded: AsRef<[u8]>>>(
        &self,
        shard: &Shard,
        poll: &Poll,
        partition: &Partition,
        from: Offset,
        room: Room,
    ) -> Result<Polled<F::Encoded>, Error> {
        let Partition { first, end, .. } = *partition;
        if !(first..=end).contains(&from) {
            return Err(Error::out_of_range(partition, from));
        }
        let no_page = Polled { first, end, page: None, next: from };
        let has_room = room.may_exceed || room.bytes > F::PAGE_OVERHEAD_BYTES;
        if from == end || !has_room {
            return Ok(no_page);
        }

        let record_bytes = room.bytes.saturating_sub(F::PAGE_OVERHEAD_BYTES).max(1);
        let scan = Scan {
            partition: partition.clone(),
            from,
            query: Query::Tagged(Arc::default()),
            limits: Limits::new(u32::MAX, record_bytes as u32),
            size_of: F::size_of,
        };
        let large_record = if room.may_exceed { LargeRecord::Wait } else { LargeRecord::Refuse };
        let fetched = match self.fetch_page::<F>(shard, scan, large_record).await {
            Err(Error::Overloaded(_)) if !room.may_exceed => return Ok(no_page),
            fetched => fetched?,
        };
        if fetched.is_empty && !poll.reports_gaps {
            Ok(Polled { next: fetched.next, ..no_page })
        } else if room.may_exceed || fetched.encoded.as_ref().len() <= room.bytes {
            Ok(Polled { first, end, page: Some(fetched.encoded), next: fetched.next })
        } else {
            Ok(no_page)
        }
    }
}
