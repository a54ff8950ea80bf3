//! Reads records by their offsets, and says what each is to a subscription.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use raftlog_core::{LogIndex, Offset, PartitionId, Placement};
use raftlog_proto::{ORDER_KEY_HEADER, dead_letter};
use raftlog_state::size::Size;
use raftlog_state::subscriptions::{OrderKey, RecordId, Subscription};
use raftlog_state::{Partition, ShardState};
use twox_hash::XxHash3_64;

use crate::Store;
use crate::read::batch::BatchReader;
use crate::read::locate::{is_erased, parse_record};
use crate::read::page::StoredRecord;
use crate::unreadable::Unreadable;

/// Each part of a choice stops once it has read so much.
pub(super) const SCAN_BYTES: Size = Size::new("scan of a choice", 8 << 20, 600);
/// What finding a batch counts toward that.
const LOOKUP_BYTES: usize = 256;
const BATCHES_PER_LOOKUP: usize = 32;

/// The records that exist from `start` up to `end`.
pub(super) struct RecordRange {
    pub start: Offset,
    pub end: Offset,
    pub entry: LogIndex,
    pub records: Vec<StoredRecord>,
}

impl RecordRange {
    pub fn records_from(&self, offset: Offset) -> &[StoredRecord] {
        &self.records[self.records.partition_point(|record| record.offset < offset)..]
    }
}

/// Keeps the batches that it has read. So it must not outlive one piece of work, since it would not
/// hear of a later erasure.
pub(super) struct RecordReader<'a> {
    store: &'a Store,
    state: &'a ShardState,
    /// By where they end.
    ranges: BTreeMap<(PartitionId, Offset), Arc<RecordRange>>,
    kept_bytes: usize,
    /// What the last look-up has found after the batch that it was for.
    following: (PartitionId, VecDeque<Placement>),
    batches: BatchReader,
    pub read_bytes: usize,
}

impl<'a> RecordReader<'a> {
    pub fn new(store: &'a Store, state: &'a ShardState) -> Self {
        Self {
            store,
            state,
            ranges: BTreeMap::new(),
            kept_bytes: 0,
            following: (PartitionId(0), VecDeque::new()),
            batches: BatchReader::default(),
            read_bytes: 0,
        }
    }

    pub fn keep(&mut self, partition: PartitionId, range: RecordRange) -> Arc<RecordRange> {
        let range = Arc::new(range);
        self.ranges.insert((partition, range.end), range.clone());
        range
    }

    /// The range that covers an offset below the partition's end. `None` if the offset has been
    /// trimmed.
    pub fn range(
        &mut self,
        partition: &Partition,
        offset: Offset,
    ) -> Result<Option<Arc<RecordRange>>, Unreadable> {
        let mut later = self.ranges.range((partition.id, offset.plus(1))..);
        if let Some(((id, _), range)) = later.next()
            && *id == partition.id
            && range.start <= offset
        {
            return Ok(Some(range.clone()));
        }
        if self.kept_bytes > SCAN_BYTES.get() {
            self.ranges.clear();
            self.kept_bytes = 0;
        }
        Ok(self.read_range(partition, offset)?.map(|range| self.keep(partition.id, range)))
    }

    fn read_range(
        &mut self,
        partition: &Partition,
        offset: Offset,
    ) -> Result<Option<RecordRange>, Unreadable> {
        loop {
            let (id, following) = &self.following;
            let is_next = following.front().is_some_and(|next| next.batch.first == offset);
            if *id != partition.id || !is_next {
                let found = self.store.locate(partition.id, offset, BATCHES_PER_LOOKUP)?;
                let Some(found) = found else { return Ok(None) };
                self.following = (partition.id, found.into());
            }
            let Some(placement @ Placement { batch, .. }) = self.following.1.pop_front() else {
                // No record follows.
                return Ok(Some(RecordRange {
                    start: offset,
                    end: partition.end,
                    entry: LogIndex(0),
                    records: Vec::new(),
                }));
            };
            let read_before = self.batches.read_bytes;
            let Some(stored) = self.batches.read(self.store, partition, &placement)? else {
                continue;
            };
            let bytes =
                LOOKUP_BYTES + self.batches.read_bytes - read_before + stored.bytes_to_open();
            self.read_bytes += bytes;
            self.kept_bytes += bytes;

            let erased = self.state.erased_in(&partition.topic);
            let system_headers_from = self.state.system_headers_from();
            let mut records = Vec::with_capacity(placement.records_left as usize);
            let may_be_erased = stored.may_have_erased(&erased);
            let open = stored.open(self.store)?;
            for (offset, record) in open.records() {
                if !(may_be_erased && is_erased(&erased, &placement, record)?) {
                    let encoded = open.slice(record);
                    records.push(StoredRecord::new(
                        offset,
                        encoded,
                        &placement,
                        system_headers_from,
                    ));
                }
            }
            self.kept_bytes += records.len() * size_of::<StoredRecord>();
            let start = offset.min(batch.first);
            return Ok(Some(RecordRange { start, end: batch.end(), entry: batch.entry, records }));
        }
    }

    /// `None` if the record has been removed.
    pub fn record(&mut self, id: RecordId) -> Result<Option<Found<'a>>, Unreadable> {
        let Some(partition) = self.state.topics.get(id.partition) else { return Ok(None) };
        let Some(range) = self.range(partition, id.offset)? else { return Ok(None) };
        let record =
            range.records_from(id.offset).first().filter(|record| record.offset == id.offset);
        Ok(record.map(|record| Found { partition, entry: range.entry, record: record.clone() }))
    }
}

/// Whether the subscription reads this partition for its own dead letters.
pub(super) fn is_redrive(subscription: &Subscription, partition: PartitionId) -> bool {
    subscription.cursor_in(partition).redrive_end.is_some()
}

/// A record, and where it is.
pub(super) struct Found<'a> {
    pub partition: &'a Partition,
    pub entry: LogIndex,
    pub record: StoredRecord,
}

/// What a record is to a subscription.
pub(super) enum Interest<'a> {
    None,
    Unordered,
    OrderedBy(&'a [u8]),
}

impl<'a> Interest<'a> {
    pub fn of(
        subscription: &Subscription,
        is_redrive: bool,
        entry: LogIndex,
        record: &'a StoredRecord,
    ) -> Result<Self, Unreadable> {
        let mut order_key: &[u8] = &[];
        let mut source_topic: &[u8] = &[];
        let mut source_subscription: &[u8] = &[];
        let view = parse_record(entry, &record.encoded, |name, value| match name {
            ORDER_KEY_HEADER if record.has_system_headers => order_key = value,
            dead_letter::TOPIC => source_topic = value,
            dead_letter::SUBSCRIPTION => source_subscription = value,
            _ => {}
        })?;
        let settings = &subscription.settings;
        let is_wanted = if is_redrive {
            source_topic == subscription.topic.as_bytes()
                && source_subscription == subscription.name.as_bytes()
        } else {
            // The tags are sorted.
            settings.tags.is_empty()
                || settings.tags.binary_search_by(|tag| tag.as_str().cmp(view.tag)).is_ok()
        };
        Ok(if !is_wanted {
            Self::None
        } else if !order_key.is_empty() {
            Self::OrderedBy(order_key)
        } else if settings.ordered_by_key && !view.key.is_empty() {
            Self::OrderedBy(view.key)
        } else {
            Self::Unordered
        })
    }

    pub fn key(&self) -> Option<OrderKey> {
        if let Self::OrderedBy(key) = self { Some(XxHash3_64::oneshot(key)) } else { None }
    }
}
