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
pub(super) struct Span {
    pub start: Offset,
    pub end: Offset,
    pub entry: LogIndex,
    pub records: Vec<StoredRecord>,
}

impl Span {
    pub fn records_from(&self, offset: Offset) -> &[StoredRecord] {
        &self.records[self.records.partition_point(|it| it.offset < offset)..]
    }
}

/// It must not outlive one piece of work, since it would not hear of a later erasure.
pub(super) struct RecordReader<'a> {
    store: &'a Store,
    state: &'a ShardState,
    /// By where they end.
    spans: BTreeMap<(PartitionId, Offset), Arc<Span>>,
    held_bytes: usize,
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
            spans: BTreeMap::new(),
            held_bytes: 0,
            following: (PartitionId(0), VecDeque::new()),
            entries: EntryReader::default(),
            read_bytes: 0,
        }
    }

    pub fn hold(&mut self, topic: PartitionId, span: Span) -> Arc<Span> {
        let span = Arc::new(span);
        self.spans.insert((topic, span.end), span.clone());
        span
    }

    /// The span that covers an offset below the topic's end. `None` if the offset has been trimmed.
    pub fn span(
        &mut self,
        topic: &Partition,
        offset: Offset,
    ) -> Result<Option<Arc<Span>>, Unreadable> {
        let mut later = self.spans.range((topic.id, offset.plus(1))..);
        if let Some(((id, _), span)) = later.next()
            && *id == topic.id
            && span.start <= offset
        {
            return Ok(Some(span.clone()));
        }
        if self.held_bytes > SCAN_BYTES.get() {
            (self.spans, self.held_bytes) = Default::default();
        }
        Ok(self.read_span(topic, offset)?.map(|span| self.hold(topic.id, span)))
    }

    fn read_span(&mut self, topic: &Partition, offset: Offset) -> Result<Option<Span>, Unreadable> {
        loop {
            let (id, following) = &self.following;
            if *id != topic.id || following.front().is_none_or(|it| it.batch.first != offset) {
                let found = self.store.locate(topic.id, offset, BATCHES_PER_LOOKUP)?;
                let Some(found) = found else { return Ok(None) };
                self.following = (topic.id, found.into());
            }
            let Some(placement @ Placement { batch, .. }) = self.following.1.pop_front() else {
                let (entry, records) = (LogIndex(0), Vec::new());
                return Ok(Some(Span { start: offset, end: topic.end, entry, records }));
            };
            let is_new_entry = !self.entries.holds(batch.entry);
            let Some(body) = self.entries.read(self.store, batch.entry)? else { continue };
            let bytes = LOOKUP_BYTES + if is_new_entry { body.len() } else { 0 };
            self.read_bytes += bytes;
            self.held_bytes += bytes;

            let erased = self.state.erased_in(&topic.topic);
            let has_system_headers = self.state.has_system_headers(placement.origin);
            let mut records = Vec::with_capacity(placement.records_left as usize);
            for (offset, record) in records_in(&body, topic, &placement)? {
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
            self.held_bytes += records.len() * size_of::<StoredRecord>();
            let start = offset.min(batch.first);
            return Ok(Some(Span { start, end: batch.end(), entry: batch.entry, records }));
        }
    }

    /// With its partition and its entry. `None` if it has been removed.
    pub fn record(&mut self, id: RecordId) -> Result<Option<Found<'a>>, Unreadable> {
        let Some(topic) = self.state.topics.get(id.partition) else { return Ok(None) };
        let Some(span) = self.span(topic, id.offset)? else { return Ok(None) };
        let record = span.records_from(id.offset).first().filter(|it| it.offset == id.offset);
        Ok(record.map(|record| Found {
            partition: topic,
            entry: span.entry,
            record: record.clone(),
        }))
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
