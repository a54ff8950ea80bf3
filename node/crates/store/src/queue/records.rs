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
use crate::read::locate::{EntryReader, Unreadable, is_erased, parse_record, records_in};
use crate::read::page::StoredRecord;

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
        &self.records[self.records.partition_point(|it| it.offset < offset)..]
    }
}

/// It must not outlive one piece of work, since it would not hear of a later erasure.
pub(super) struct RecordReader<'a> {
    store: &'a Store,
    state: &'a ShardState,
    /// By where they end.
    ranges: BTreeMap<(PartitionId, Offset), Arc<RecordRange>>,
    kept_bytes: usize,
    /// What the last look-up has found after the batch that it was for.
    following: (PartitionId, VecDeque<Placement>),
    entries: EntryReader,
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
            entries: EntryReader::default(),
            read_bytes: 0,
        }
    }

    pub fn keep(&mut self, partition: PartitionId, range: RecordRange) -> Arc<RecordRange> {
        let range = Arc::new(range);
        self.ranges.insert((partition, range.end), range.clone());
        range
    }

    /// The span that covers an offset below the topic's end. `None` if the offset has been trimmed.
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
            (self.ranges, self.kept_bytes) = Default::default();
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
            if *id != partition.id || following.front().is_none_or(|it| it.batch.first != offset) {
                let found = self.store.locate(partition.id, offset, BATCHES_PER_LOOKUP)?;
                let Some(found) = found else { return Ok(None) };
                self.following = (partition.id, found.into());
            }
            let Some(placement @ Placement { batch, .. }) = self.following.1.pop_front() else {
                let (entry, records) = (LogIndex(0), Vec::new());
                return Ok(Some(RecordRange { start: offset, end: partition.end, entry, records }));
            };
            let is_new_entry = !self.entries.holds(batch.entry);
            let Some(body) = self.entries.read(self.store, batch.entry)? else { continue };
            let bytes = LOOKUP_BYTES + if is_new_entry { body.len() } else { 0 };
            self.read_bytes += bytes;
            self.kept_bytes += bytes;

            let erased = self.state.erased_in(&partition.topic);
            let has_system_headers = self.state.has_system_headers(placement.origin);
            let mut records = Vec::with_capacity(placement.records_left as usize);
            for (offset, record) in records_in(&body, partition, &placement)? {
                if !is_erased(&erased, &placement, record)? {
                    let (timestamp_ms, encoded) = (batch.timestamp_ms, body.slice_ref(record));
                    records.push(StoredRecord {
                        offset,
                        timestamp_ms,
                        encoded,
                        has_system_headers,
                    });
                }
            }
            self.kept_bytes += records.len() * size_of::<StoredRecord>();
            let start = offset.min(batch.first);
            return Ok(Some(RecordRange { start, end: batch.end(), entry: batch.entry, records }));
        }
    }

    /// With its partition and its entry. `None` if it has been removed.
    pub fn record(&mut self, id: RecordId) -> Result<Option<Found<'a>>, Unreadable> {
        let Some(partition) = self.state.topics.get(id.partition) else { return Ok(None) };
        let Some(range) = self.range(partition, id.offset)? else { return Ok(None) };
        let record = range.records_from(id.offset).first().filter(|it| it.offset == id.offset);
        Ok(record.map(|record| Found { partition, entry: range.entry, record: record.clone() }))
    }
}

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
        let (mut order_key, mut origin) = (&[][..], (&[][..], &[][..]));
        let view = parse_record(entry, &record.encoded, |name, value| match name {
            ORDER_KEY_HEADER if record.has_system_headers => order_key = value,
            dead_letter::TOPIC => origin.0 = value,
            dead_letter::SUBSCRIPTION => origin.1 = value,
            _ => {}
        })?;
        let settings = &subscription.settings;
        let is_wanted = if is_redrive {
            origin == (subscription.topic.as_bytes(), subscription.name.as_bytes())
        } else {
            // They are sorted.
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
