//! Reads pending delayed batches, without the records that have been erased, and appends them again.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use raftlog_core::{LogIndex, Offset};
use raftlog_proto::dead_letter;
use raftlog_proto::limits::NAME_BYTES;
use raftlog_proto::v1::{Header, Record};
use raftlog_state::Partition;
use raftlog_state::delays::{Due, EntryRef};
use raftlog_state::entry::append::{AppendCommand, delivery_body, relocation_body};
use raftlog_state::entry::batch::Payload;
use raftlog_state::entry::batches::{BatchesWriter, Purpose, Room};
use raftlog_state::entry::command::control_body;
use raftlog_state::entry::request::AppendView;
use raftlog_state::entry::transaction::Transaction;
use raftlog_state::erasures::Erased;
use raftlog_state::stored::control::Kind;
use raftlog_state::stored::{BatchAppend, Effects};
use raftlog_state::version::Version;

use crate::Store;
use crate::read::batch::{BatchReader, StoredBatch};
use crate::read::locate::malformed_record;
use crate::unreadable::Unreadable;

/// Between two sweeps of the schedule, Raft's thread does its other work.
const SWEEP_PAUSE: Duration = Duration::from_millis(1);
/// A pending batch has no offsets yet.
const FIRST: Offset = Offset(0);

pub enum Delayed {
    /// The batch has been delivered or cancelled.
    Gone,
    /// The batch's topic has been deleted, or all its records erased.
    Void,
    Pending(Box<PendingBatch>),
}

pub struct PendingBatch {
    pub partition: Partition,
    pub record_count: usize,
    entry: LogIndex,
    /// Without a header, its payload is its whole request.
    batch: StoredBatch,
}

/// Reads one batch after another. It parses a transaction of batches with no headers only once.
pub struct DelayedReader<'a> {
    store: &'a Store,
    batches: BatchReader,
    /// The last entry with no headers, and its requests.
    requests: (Option<LogIndex>, Vec<Bytes>),
}

impl<'a> DelayedReader<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store, batches: BatchReader::default(), requests: Default::default() }
    }

    /// Blocks.
    pub fn read(&mut self, due: Due) -> Result<Delayed, Unreadable> {
        let (held, state, batch) = loop {
            let state = self.store.state().clone();
            let Some(held) = state.schedule.get(due) else { return Ok(Delayed::Gone) };
            if let Some(batch) = self.read_stored(due, held)? {
                break (held, state, batch);
            }
        };
        let malformed = |problem| malformed_record(held.entry, &problem);
        let (partition, record_count) = match &batch.summary {
            Some(summary) => {
                (held.partition.and_then(|id| state.topics.get(id)), summary.record_count as usize)
            }
            None => {
                let request = AppendView::parse(&batch.payload).map_err(malformed)?;
                (state.partition_of_delayed(request.partition, due), request.record_count)
            }
        };
        let Some(partition) = partition.cloned() else { return Ok(Delayed::Void) };
        let erased = state.erased_in(&partition.topic);
        let mut pending = PendingBatch { partition, record_count, entry: held.entry, batch };
        if pending.batch.may_have_erased(&erased) {
            pending.drop_erased(self.store, &erased)?;
        }
        Ok(if pending.record_count == 0 { Delayed::Void } else { Delayed::Pending(pending.into()) })
    }

    /// `None` if the batch has been relocated meanwhile.
    fn read_stored(&mut self, due: Due, held: EntryRef) -> Result<Option<StoredBatch>, Unreadable> {
        if held.has_header() {
            return self.batches.read_extent(self.store, held.entry, held.extent, FIRST);
        }
        if self.requests.0 != Some(held.entry) {
            let Some(body) = self.batches.read_entry(self.store, held.entry)? else {
                return Ok(None);
            };
            let only_batch = || Vec::from_iter(AppendCommand::parse(&body));
            let commands = Transaction::batches_in(&body).unwrap_or_else(only_batch);
            let requests = commands.iter().map(|command| body.slice_ref(command.request.encoded()));
            self.requests = (Some(held.entry), requests.collect());
        }
        // A relocation has one batch, whichever slot that had at first.
        let first_place = due.first_place();
        let slot = if first_place.entry == held.entry { first_place.slot } else { 0 };
        let request = self.requests.1.get(slot as usize).cloned();
        let request =
            request.ok_or_else(|| malformed_record(held.entry, &"there is no delayed batch"))?;
        Ok(Some(StoredBatch::bare(held.entry, FIRST, request)))
    }
}

impl PendingBatch {
    /// What the batch takes in the log, about.
    pub fn bytes(&self) -> usize {
        self.batch.payload.len()
    }

    /// Each record, still encoded. Blocks.
    pub fn records(&self, store: &Store) -> Result<Vec<Bytes>, Unreadable> {
        let open = self.batch.open(store)?;
        Ok(open.records().map(|(_, record)| open.slice(record)).collect())
    }

    fn drop_erased(&mut self, store: &Store, erased: &Erased) -> Result<(), Unreadable> {
        let entry = self.entry;
        let malformed = |problem| malformed_record(entry, &problem);
        let is_kept = |record: &[u8]| !erased.hides(record, entry, entry).is_ok_and(|hides| hides);
        let open = self.batch.open(store)?;
        // The records that are left get offsets with no gaps.
        let records = open.records().map(|(_, record)| record).filter(|record| is_kept(record));
        let kept = Vec::from_iter((0..).map(Offset).zip(records));
        self.record_count = kept.len();
        self.batch = match self.batch.to_payload() {
            Some(payload) => {
                let has_system_headers = true;
                StoredBatch::rebuilt(
                    entry,
                    FIRST,
                    payload.retaining(FIRST, &kept, has_system_headers).map_err(malformed)?,
                )
            }
            None => {
                let request = AppendView::parse(&self.batch.payload).map_err(malformed)?;
                StoredBatch::bare(entry, FIRST, request.retaining(is_kept).into())
            }
        };
        Ok(())
    }

    /// A batch that had no header gets one.
    fn to_payload(&self, store: &Store) -> Result<Payload<'_>, Unreadable> {
        if let Some(payload) = self.batch.to_payload() {
            return Ok(payload);
        }
        let open = self.batch.open(store)?;
        let has_system_headers = true;
        let payload =
            Payload::of_records(FIRST, &Vec::from_iter(open.records()), has_system_headers);
        payload.map_err(|problem| malformed_record(self.entry, &problem))
    }
}

/// Why pending batches are appended again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Again {
    ToDeliver,
    ToRelocate,
}

impl Store {
    /// The entries that deliver or relocate the batches, in order, and that cancel those of which nothing is
    /// left. Blocks.
    pub fn append_again(
        &self,
        dues: &[Due],
        again: Again,
        now_ms: i64,
    ) -> Result<Vec<Bytes>, Unreadable> {
        let has_headers = self.state().version() >= Version::THIRD;
        let (purpose, bare_body) = match again {
            Again::ToDeliver => (Purpose::Deliver, delivery_body as fn(&[u8], _, _) -> _),
            Again::ToRelocate => (Purpose::Relocate, relocation_body as _),
        };
        let mut reader = DelayedReader::new(self);
        let mut bodies = Vec::new();
        let mut writers = Vec::<BatchesWriter>::new();
        let empty_room = Room::new(self.log().segment_bytes());
        let mut room = empty_room;
        for &due in dues {
            match reader.read(due)? {
                Delayed::Gone => {}
                Delayed::Void => {
                    bodies.push(control_body(Kind::Cancel([due].into_iter().collect())))
                }
                Delayed::Pending(pending) if !has_headers => {
                    bodies.push(bare_body(&pending.batch.payload, due.id, now_ms))
                }
                Delayed::Pending(pending) => {
                    let payload = pending.to_payload(self)?;
                    let append = BatchAppend {
                        partition: pending.partition.name.to_string(),
                        deliver_at_ms: Some(due.at_ms),
                        pending_id: Some(due.id),
                        ..BatchAppend::default()
                    };
                    let bytes =
                        payload.bytes.len() + payload.summary.encoded_len() + append.encoded_len();
                    let unpacked_bytes = payload.summary.unpacked_bytes as usize;
                    if writers.is_empty() || !room.take(bytes, unpacked_bytes) {
                        writers.push(BatchesWriter::new(&purpose, now_ms));
                        room = empty_room;
                        room.take(bytes, unpacked_bytes);
                    }
                    writers.last_mut().expect("there is a writer by now").add(append, payload);
                }
            }
        }
        bodies.extend(writers.into_iter().map(BatchesWriter::finish));
        Ok(bodies)
    }

    /// The entry that takes a held batch off the schedule, and keeps a copy of it. Blocks.
    pub fn abandonment(&self, due: Due) -> Result<Option<Bytes>, Unreadable> {
        let entry = due.first_place().entry;
        let mut topic = String::new();
        let mut copies = Vec::new();
        match DelayedReader::new(self).read(due)? {
            Delayed::Gone => return Ok(None),
            Delayed::Void => {}
            Delayed::Pending(pending) => {
                let source = &pending.partition.topic.name;
                topic = unresolved_topic(source);
                // With this header, an erasure in the source topic reaches the copy.
                let origin =
                    Header { name: dead_letter::TOPIC.into(), value: source.to_string().into() };
                for encoded in pending.records(self)? {
                    let mut record = Record::decode(encoded)
                        .map_err(|problem| malformed_record(entry, &problem))?;
                    record.headers.push(origin.clone());
                    copies.push(record);
                }
            }
        }
        let effects = Effects { abandons: Some([due].into_iter().collect()), ..Effects::default() };
        self.copies_entry(topic, copies, effects)
            .map(Some)
            .map_err(|problem| malformed_record(entry, &problem))
    }

    /// Frees the delayed batches of deleted topics, a few at a time. It never returns.
    pub async fn sweep_schedule(self: Arc<Self>) {
        loop {
            while self.state().schedule.sweep() {
                tokio::time::sleep(SWEEP_PAUSE).await;
            }
            self.deleted.notified().await;
        }
    }
}

/// Where the held batches of a topic go that nobody has committed or rolled back.
fn unresolved_topic(topic: &str) -> String {
    const SUFFIX: &str = "%UNRESOLVED";
    format!("{}{SUFFIX}", &topic[..topic.floor_char_boundary(NAME_BYTES - SUFFIX.len())])
}
