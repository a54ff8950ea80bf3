//! Reads from many partitions at once, and waits until they have enough.
//!
//! A client may ask for a minimum of bytes, and wait minutes for them. If each waiting poll held
//! its pages, idle clients would use up the node's memory. So a poll builds no page while it waits.
//! It adds up the sizes that the index has for the new batches, and builds its answer once, at the end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use raftlog_core::Offset;
use raftlog_proto::Reason;
use raftlog_runtime::auth::Caller;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_runtime::net::Meter;
use raftlog_shard::Shard;
use raftlog_state::{Partition, Topic};
use raftlog_store::Store;
use raftlog_store::read::page::{Limits, Query, Scan};
use raftlog_store::read::seek;

use crate::consume::Reader;
use crate::consume::fetch::{LargeRecord, MAX_PAGE_TIME, PageFormat};
use crate::consume::poll_set::{PollSet, Wanted};
use crate::metadata::{MetadataView, TopicPartition};

/// How long a poll waits that has met unreadable records, and found no others.
const UNREADABLE_PAUSE: Duration = Duration::from_millis(500);

/// Kafka closes a connection that has been silent for so long. The poll of a client that has
/// vanished lasts no longer.
const MAX_WAIT: Duration = Duration::from_secs(600);
const MAX_BYTES: usize = 16 << 20;

pub struct Poll {
    pub query: Query,
    pub min_bytes: usize,
    /// The first record or batch is returned even if it is larger than this or than its partition's limit.
    pub max_bytes: usize,
    pub max_wait: Duration,
    /// Whether a gap at a partition's end gets a page with no record. Otherwise the poll waits
    /// there.
    pub reports_gaps: bool,
    /// Whether an offset past a partition's end is waited for. Otherwise it is an error.
    pub waits_past_the_end: bool,
    /// Picks the topics whose pages are in the second of the poll's two formats.
    pub has_other_format: fn(&Topic) -> bool,
    /// Counts the memory of the finished pages while the others are being built.
    pub meter: Arc<Meter>,
}

/// What one partition has.
pub struct Polled<E> {
    pub first: Offset,
    pub end: Offset,
    pub page: Option<E>,
    /// The offset after the last one that was read.
    pub next: Offset,
}

/// The partitions that have a page or an error, or whose first or end offset the reader does not know yet.
pub type PollResult<E> = BTreeMap<TopicPartition, Result<Polled<E>, Error>>;

/// The batches that a waiting poll has counted.
#[derive(Default)]
struct Tally {
    bytes: u64,
    /// For each partition: what has been counted, and the offset after that.
    counted: BTreeMap<TopicPartition, (u64, Offset)>,
    /// The partitions that may have more.
    uncounted: BTreeSet<TopicPartition>,
}

/// How large one partition's page may be.
#[derive(Clone, Copy)]
struct Room {
    bytes: usize,
    /// The poll has no page yet, so one record is taken however large it is.
    may_exceed: bool,
}

/// The partition, and the offset to read it from.
fn look_up<'a>(
    metadata: &'a MetadataView,
    poll: &Poll,
    named: &TopicPartition,
    wanted: Wanted,
) -> Result<(&'a Partition, Offset), Error> {
    let partition = metadata.readable(named)?;
    let from = if wanted.clamps_to_start { wanted.from.max(partition.first) } else { wanted.from };
    if wanted.pinned.is_some_and(|id| id != partition.id) {
        Err(Error::TopicDeleted(partition.name.to_string()))
    } else if from < partition.first || (from > partition.end && !poll.waits_past_the_end) {
        Err(Error::out_of_range(partition, from))
    } else {
        Ok((partition, from))
    }
}

impl Reader {
    /// A partition's error ends the wait, and costs the other partitions nothing. The poll sees all that
    /// `metadata` has seen.
    pub async fn poll<F, Other>(
        &self,
        caller: &Caller,
        mut metadata: MetadataView,
        set: &mut PollSet,
        poll: &Poll,
    ) -> Result<PollResult<F::Encoded>, Error>
    where
        F: PageFormat<Encoded: AsRef<[u8]>>,
        Other: PageFormat<Encoded = F::Encoded>,
    {
        let deadline = Instant::now() + poll.max_wait.min(MAX_WAIT);
        // No answer could hold more.
        let min_bytes = poll.min_bytes.min(poll.max_bytes.clamp(1, MAX_BYTES)) as u64;
        let shard = metadata.shard.clone();
        let mut result = PollResult::new();
        let mut tally = Tally::default();
        if min_bytes > 1 {
            tally.uncounted.extend(set.ready().cloned());
        }
        let mut is_due = min_bytes == 0 || poll.max_wait.is_zero();
        loop {
            let changed = set.watch_in(&shard).take_changed();
            set.note_changes(changed);
            metadata.refresh(self.node.authenticate(caller)?);
            for named in set.take_unseen() {
                let seen = look_up(&metadata, poll, &named, set.wanted(&named)).map(
                    |(partition, from)| {
                        set.see(&named, partition);
                        Polled {
                            first: partition.first,
                            end: partition.end,
                            page: None,
                            next: from,
                        }
                    },
                );
                if seen.is_err() {
                    set.note_failure(&named);
                    is_due = true;
                } else if min_bytes > 1 {
                    tally.uncounted.insert(named.clone());
                }
                result.insert(named, seen);
            }
            let has_enough = match min_bytes {
                _ if is_due => true,
                1 => set.ready().next().is_some(),
                _ => tally.reaches(min_bytes, &metadata, set).await?,
            };
            if has_enough {
                let has_read = self.read_ready::<F, Other>(&metadata, set, poll, &mut result).await;
                let is_unreadable =
                    |polled: &Result<_, _>| matches!(polled, Err(Error::ReadFailed(_)));
                let has_page =
                    |polled: &Result<_, _>| matches!(polled, Ok(Polled { page: Some(_), .. }));
                if result.values().any(is_unreadable) && !result.values().any(has_page) {
                    // A bucket may be down for hours, and some clients ask again at once.
                    tokio::time::sleep_until(deadline.min(Instant::now() + UNREADABLE_PAUSE)).await;
                }
                if has_read || is_due {
                    break;
                }
                // What was counted has been erased.
                tally.bytes = 0;
            }
            if Instant::now() >= deadline {
                is_due = true;
            } else if !set.has_unseen() {
                match self.wait_for_change(&shard, set.watch_in(&shard), deadline).await? {
                    Some(changed) => set.note_changes(changed),
                    None => is_due = true,
                }
            }
        }
        result.retain(|named, polled| match polled {
            Ok(Polled { first, end, page, .. }) => set.tell(named, *first, *end) || page.is_some(),
            Err(_) => true,
        });
        Ok(result)
    }

    /// Reads the partitions that have records, in their turns, within the poll's limit on bytes. Returns whether
    /// that has given a page or an error.
    async fn read_ready<F, Other>(
        &self,
        metadata: &MetadataView,
        set: &mut PollSet,
        poll: &Poll,
        result: &mut PollResult<F::Encoded>,
    ) -> bool
    where
        F: PageFormat<Encoded: AsRef<[u8]>>,
        Other: PageFormat<Encoded = F::Encoded>,
    {
        let mut charge = poll.meter.charge(0);
        let mut served = Vec::new();
        let mut has_failed = false;
        let mut last_turn = 0;
        let began = Instant::now();
        while let Some((turn, named)) = set.ready_after(last_turn)
            && ((served.is_empty() && !has_failed) || began.elapsed() < MAX_PAGE_TIME)
        {
            last_turn = turn;
            let wanted = set.wanted(&named);
            let bytes_left = poll.max_bytes.min(MAX_BYTES).saturating_sub(charge.bytes());
            let room =
                Room { bytes: bytes_left.min(wanted.max_bytes), may_exceed: served.is_empty() };
            let shard = &metadata.shard;
            let polled = match look_up(metadata, poll, &named, wanted) {
                Ok((partition, from)) if (poll.has_other_format)(&partition.topic) => {
                    self.read_partition::<Other>(shard, poll, partition, from, room).await
                }
                Ok((partition, from)) => {
                    self.read_partition::<F>(shard, poll, partition, from, room).await
                }
                Err(error) => Err(error),
            };
            match &polled {
                Ok(Polled { page: Some(page), .. }) => {
                    charge.grow(page.as_ref().len());
                    served.push(named.clone());
                }
                Ok(polled) if polled.next >= polled.end => set.note_passed(&named, polled.next),
                // This partition's next record did not fit. Finding that out for all the other
                // partitions would cost as much as sending their records.
                Ok(_) => break,
                Err(error) => {
                    // Failing may have taken long, so the others go first next time.
                    set.note_served(&named);
                    set.note_failure(&named);
                    if wanted.clamps_to_start && error.reason() == Reason::OffsetOutOfRange {
                        continue;
                    }
                    has_failed = true;
                }
            }
            result.insert(named, polled);
        }
        served.iter().for_each(|named| set.note_served(named));
        has_failed || !served.is_empty()
    }

    async fn read_partition<F: PageFormat>(
        &self,
        shard: &Arc<Shard>,
        poll: &Poll,
        partition: &Partition,
        from: Offset,
        room: Room,
    ) -> Result<Polled<F::Encoded>, Error> {
        let Partition { first, end, .. } = *partition;
        let no_page = Polled { first, end, page: None, next: from };
        let has_room = room.may_exceed || room.bytes > F::PAGE_OVERHEAD_BYTES;
        if from >= end || !has_room {
            return Ok(no_page);
        }

        let record_bytes = room.bytes.saturating_sub(F::PAGE_OVERHEAD_BYTES).max(1);
        let scan = Scan {
            partition: partition.clone(),
            from,
            query: poll.query.clone(),
            limits: Limits::new(u32::MAX, record_bytes as u32),
            size_of: F::size_of,
        };
        let large_record = if room.may_exceed { LargeRecord::Wait } else { LargeRecord::Refuse };
        let fetched = match self.fetch_page::<F>(shard, scan, large_record).await {
            Err(Error::Overloaded(_)) if !room.may_exceed => return Ok(no_page),
            fetched => fetched?,
        };
        let page = (poll.reports_gaps || !fetched.is_empty).then_some(fetched.encoded);
        Ok(Polled { page, next: fetched.next, ..no_page })
    }
}

impl Tally {
    /// Counts on, until there are `min_bytes`. As in Kafka, a partition counts for no more than its own limit.
    async fn reaches(
        &mut self,
        min_bytes: u64,
        metadata: &MetadataView,
        set: &PollSet,
    ) -> Result<bool, Error> {
        let mut asked = Vec::new();
        for named in std::mem::take(&mut self.uncounted) {
            let wanted = set.wanted(&named);
            let (bytes, from) = self.counted.get(&named).copied().unwrap_or((0, wanted.from));
            let room = (wanted.max_bytes.max(1) as u64).saturating_sub(bytes);
            if let Ok(partition) = metadata.readable(&named)
                && from < partition.end
                && room > 0
            {
                asked.push((named, partition.clone(), from, room));
            }
        }
        if asked.is_empty() {
            return Ok(false);
        }
        let missing = min_bytes - self.bytes;
        let count = move |store: &Arc<Store>| {
            let mut missing = missing;
            let mut found = Vec::new();
            for (named, partition, from, room) in &asked {
                if missing > 0 {
                    let (bytes, next) =
                        seek::bytes_from(store, partition, *from, missing.min(*room))?;
                    missing = missing.saturating_sub(bytes.min(*room));
                    found.push((named.clone(), bytes.min(*room), next));
                }
            }
            Ok(found)
        };
        for (named, bytes, next) in metadata.shard.search(count).await? {
            let counted = self.counted.entry(named).or_default();
            *counted = (counted.0 + bytes, next);
            self.bytes += bytes;
        }
        Ok(self.bytes >= min_bytes)
    }
}
