//! Reads one batch out of the log or the archive, and opens it.
//!
//! A batch with a header is read by itself, however wide its entry is. Much can be done with it unopened: a Kafka
//! consumer gets it as it is, the cleaner copies it, and its header says whether an erasure may touch it. *Opening*
//! gives its records in the API's form, which may mean unpacking and converting them.

use std::borrow::Cow;

use bytes::Bytes;
use raftlog_core::{Error, LogIndex, LogView, Offset, Placement};
use raftlog_runtime::budgets::Reservation;
use raftlog_state::Partition;
use raftlog_state::entry::append::AppendCommand;
use raftlog_state::entry::batch::{BatchView, Extent, Payload};
use raftlog_state::entry::batches::PREFIX_BYTES;
use raftlog_state::entry::moves::MovedBatch;
use raftlog_state::entry::records::Records;
use raftlog_state::entry::request::AppendView;
use raftlog_state::entry::transaction::Transaction;
use raftlog_state::erasures::Erased;
use raftlog_state::stored::PayloadSummary;

use crate::Store;
use crate::files::read::Window;
use crate::read::locate::{BATCHES_PER_LOOKUP, malformed_record};
use crate::unreadable::Unreadable;
use raftlog_state::ShardState;
use raftlog_state::stored::FileId;
use std::num::NonZeroU64;
use std::ops::Range;

/// What an entry takes in its segment before its first batch, and what a batch's checksum takes.
const FRAME_BYTES: u64 = 48 + PREFIX_BYTES as u64;
const CHECKSUM_BYTES: u64 = 4;

/// A batch as it lies in the log.
pub(crate) struct StoredBatch {
    entry: LogIndex,
    /// `None` unless the payload is just as it lies at this position of the entry.
    position: Option<u32>,
    /// The position is in this file of the archive instead.
    file: Option<NonZeroU64>,
    first: Offset,
    /// `None` for a batch with no header.
    pub summary: Option<PayloadSummary>,
    /// Without a header, the fields that hold the records.
    pub payload: Bytes,
    /// Since when the batch's tombstones have had nothing left to delete.
    pub settled_ms: Option<u64>,
}

/// A batch's records. Keep it no longer than it takes to go through them, and open no other batch meanwhile.
pub(crate) struct OpenBatch<'a> {
    first: Offset,
    fields: Bytes,
    _memory: Option<Reservation<'a>>,
}

/// Keeps the last whole entry that it read, since a move or a transaction holds many batches with no header.
#[derive(Default)]
pub(crate) struct BatchReader {
    last_entry: Option<(LogIndex, Bytes)>,
    window: Window,
    /// How much it has read.
    pub read_bytes: usize,
}

impl BatchReader {
    /// `None` if the batch's entry has been purged, or its file replaced. Blocks.
    pub fn read(
        &mut self,
        store: &Store,
        partition: &Partition,
        placement: &Placement,
    ) -> Result<Option<StoredBatch>, Unreadable> {
        let Placement { batch, position, bytes, checksum, file, .. } = *placement;
        if let Some(random) = file {
            let id = FileId { built_at: batch.entry.0, random: random.get() };
            let Some(encoded) = store.read_in_file(id, placement, &mut self.window)? else {
                return Ok(None);
            };
            self.read_bytes += encoded.len();
            let stored = StoredBatch::with_header(&encoded, batch.entry, position, batch.first)?;
            return Ok(Some(StoredBatch { file, ..stored }));
        }
        match checksum {
            Some(checksum) => self.read_extent(
                store,
                batch.entry,
                Extent { position, bytes, checksum },
                batch.first,
            ),
            None => self
                .read_entry(store, batch.entry)?
                .map(|body| StoredBatch::in_entry(body, partition, placement))
                .transpose(),
        }
    }

    /// The same, if the entry is in the log's cache of its tail.
    pub fn read_cached(
        &mut self,
        store: &Store,
        partition: &Partition,
        placement: &Placement,
    ) -> Option<StoredBatch> {
        let body = store.storage.cached_entry(placement.batch.entry)?.body;
        self.read_bytes +=
            if placement.checksum.is_some() { placement.bytes as usize } else { body.len() };
        StoredBatch::in_entry(body, partition, placement).ok()
    }

    /// As [`Self::read`], for a batch with a header, whose records are to begin at `first`.
    pub fn read_extent(
        &mut self,
        store: &Store,
        entry: LogIndex,
        Extent { position, bytes, checksum }: Extent,
        first: Offset,
    ) -> Result<Option<StoredBatch>, Unreadable> {
        let part = position as usize..(position + bytes) as usize;
        let read = store.log().read_part(entry, part.clone(), checksum);
        let encoded = match read.map_err(|error| Unreadable::Entry(entry, error))? {
            Some(encoded) => encoded,
            // Only the whole entry tells whether it is gone, is damaged, or was looked for in the wrong place.
            None => {
                let Some(body) = self.read_entry(store, entry)? else { return Ok(None) };
                let is_intact = |encoded: &&[u8]| raftlog_core::crc32c_of(encoded) == checksum;
                let encoded = body.get(part).filter(is_intact);
                body.slice_ref(
                    encoded
                        .ok_or_else(|| malformed_record(entry, &"a batch fails its checksum"))?,
                )
            }
        };
        self.read_bytes += encoded.len();
        StoredBatch::with_header(&encoded, entry, position, first).map(Some)
    }

    /// An entry's body. `None` as for [`Self::read`]. Blocks.
    pub fn read_entry(
        &mut self,
        store: &Store,
        entry: LogIndex,
    ) -> Result<Option<Bytes>, Unreadable> {
        if self.last_entry.as_ref().is_none_or(|(held, _)| *held != entry) {
            let read =
                store.storage.entry(entry).map_err(|error| Unreadable::Entry(entry, error))?;
            if read.is_none() && store.state().live_start() <= entry {
                return Err(Unreadable::NotHere);
            }
            self.read_bytes += read.as_ref().map_or(0, |read| read.body.len());
            self.last_entry = read.map(|read| (entry, read.body));
        }
        Ok(self.last_entry.as_ref().map(|(_, body)| body.clone()))
    }
}

impl Store {
    /// Reads each batch that has any of the offsets, in order, until `visit` returns false. It goes on after
    /// whatever is trimmed meanwhile. Blocks.
    pub(crate) fn read_each(
        &self,
        partition: &Partition,
        mut offsets: Range<Offset>,
        mut visit: impl FnMut(&Placement, StoredBatch) -> Result<bool, Unreadable>,
    ) -> Result<(), Unreadable> {
        let mut reader = BatchReader::default();
        while !offsets.is_empty() {
            self.log().check().map_err(|_| Unreadable::NotHere)?;
            let Some(first) = self.state().topics.get(partition.id).map(|now| now.first) else {
                break;
            };
            offsets.start = offsets.start.max(first);
            let Some(found) = self.locate(partition.id, offsets.start, BATCHES_PER_LOOKUP.get())?
            else {
                continue;
            };
            if found.is_empty() {
                break;
            }
            for placement in &found {
                if placement.batch.first >= offsets.end || offsets.is_empty() {
                    return Ok(());
                }
                let Some(stored) = reader.read(self, partition, placement)? else { break };
                offsets.start = placement.batch.end();
                if !visit(placement, stored)? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

impl StoredBatch {
    fn with_header(
        encoded: &Bytes,
        entry: LogIndex,
        position: u32,
        first: Offset,
    ) -> Result<Self, Unreadable> {
        let view = BatchView::parse(encoded).ok_or_else(|| not_the_batch(entry))?;
        Ok(Self {
            entry,
            position: Some(position),
            file: None,
            first,
            payload: encoded.slice_ref(view.payload_bytes()),
            settled_ms: view.header.origin.and_then(|origin| origin.settled_ms),
            summary: view.header.payload,
        })
    }

    /// A batch with no header, whose records are among these fields.
    pub fn bare(entry: LogIndex, first: Offset, fields: Bytes) -> Self {
        Self {
            entry,
            position: None,
            file: None,
            first,
            summary: None,
            payload: fields,
            settled_ms: None,
        }
    }

    /// What is left of a batch in `entry`.
    pub fn rebuilt(
        entry: LogIndex,
        first: Offset,
        Payload { summary, bytes }: Payload<'_>,
    ) -> Self {
        Self { summary: Some(summary), ..Self::bare(entry, first, bytes.into_owned().into()) }
    }

    fn in_entry(
        body: Bytes,
        partition: &Partition,
        placement: &Placement,
    ) -> Result<Self, Unreadable> {
        let Placement { batch, position, .. } = *placement;
        let bare = |fields| Self::bare(batch.entry, batch.first, fields);
        let found = if placement.checksum.is_some() {
            let encoded = body.slice(body.len().min(position as usize)..);
            return Self::with_header(&encoded, batch.entry, position, batch.first);
        } else if placement.is_moved() {
            let moved =
                MovedBatch::at(&body, position as usize).filter(|moved| moved.first == batch.first);
            moved.map(|moved| Self {
                settled_ms: moved.settled_ms(),
                ..bare(body.slice_ref(moved.fields))
            })
        } else if let Some(commands) = Transaction::batches_in(&body) {
            let mut requests = Vec::from_iter(commands.into_iter().map(|command| command.request));
            requests.retain(|request| is_appended_to(partition, request));
            let count: usize = requests.iter().map(|request| request.record_count).sum();
            let encoded = Vec::from_iter(requests.iter().map(AppendView::encoded));
            (count == batch.records as usize).then(|| bare(encoded.concat().into()))
        } else {
            let request = AppendCommand::parse(&body).ok().map(|command| command.request);
            let request = request.filter(|request| request.record_count == batch.records as usize);
            request.map(|request| bare(body.slice_ref(request.encoded())))
        };
        found.ok_or_else(|| not_the_batch(batch.entry))
    }

    /// `None` for a batch with no header.
    pub fn to_payload(&self) -> Option<Payload<'_>> {
        Some(Payload { summary: self.summary.clone()?, bytes: Cow::Borrowed(&self.payload) })
    }

    /// The payload with only these of its records. A batch that had no header gets one.
    pub fn retaining(
        &self,
        state: &ShardState,
        placement: &Placement,
        kept: &[(Offset, &[u8])],
    ) -> Result<Payload<'_>, Unreadable> {
        let has_system_headers = state.has_system_headers(placement.origin);
        let payload = match self.to_payload() {
            Some(payload) if kept.len() == placement.records_left as usize => Ok(payload),
            Some(payload) => payload.retaining(self.first, kept, has_system_headers),
            None => Payload::of_records(self.first, kept, has_system_headers),
        };
        payload.map_err(|problem| malformed_record(self.entry, &problem))
    }

    /// The memory and the work that opening takes. Zero if the records lie in the log as they are read.
    pub fn bytes_to_open(&self) -> usize {
        self.summary.as_ref().map_or(0, PayloadSummary::bytes_to_open)
    }

    /// Whether any of the records may have been erased.
    pub fn may_have_erased(&self, erased: &Erased) -> bool {
        match &self.summary {
            Some(summary) => {
                erased.may_hide_any(summary.keys(self.first).map(|(_, hash)| hash), self.entry)
            }
            None => !erased.is_empty(),
        }
    }

    /// Blocks, unless [`Self::bytes_to_open`] is small.
    pub fn open<'a>(&self, store: &'a Store) -> Result<OpenBatch<'a>, Unreadable> {
        let first = self.first;
        let Some(payload) = self.to_payload().filter(|_| self.bytes_to_open() > 0) else {
            return Ok(OpenBatch { first, fields: self.payload.clone(), _memory: None });
        };
        let _memory = Some(store.unpacking.reserve(self.bytes_to_open()));
        let key = self.position.map(|position| (self.entry, self.file, position));
        if let Some(fields) = key.and_then(|key| store.opened.get(key)) {
            return Ok(OpenBatch { first, fields, _memory });
        }
        let opened = payload.open().map_err(|problem| malformed_record(self.entry, &problem))?;
        let fields = Bytes::from(opened.into_owned());
        if let Some(key) = key {
            store.opened.insert(key, fields.clone());
        }
        Ok(OpenBatch { first, fields, _memory })
    }
}

impl OpenBatch<'_> {
    pub fn records(&self) -> Records<'_> {
        Records::of(self.first, &self.fields)
    }

    pub fn bytes(&self) -> usize {
        self.fields.len()
    }

    /// One of the records, without a copy. It keeps all the others in memory too.
    pub fn slice(&self, record: &[u8]) -> Bytes {
        self.fields.slice_ref(record)
    }

    /// Shares out the `bytes` that the batch takes. The result gives each record's part: its own size and an
    /// equal part of the rest or, if the batch is packed, a part in proportion to its size.
    pub fn shares_of(&self, bytes: u64) -> impl Fn(&[u8]) -> u64 + use<> {
        let (count, record_bytes) = self
            .records()
            .fold((0, 0), |(count, sum), (_, record)| (count + 1, sum + record.len() as u64));
        move |record| match bytes.checked_sub(record_bytes) {
            Some(rest) => record.len() as u64 + rest.div_ceil(count),
            None => (record.len() as u64 * bytes).div_ceil(record_bytes),
        }
    }
}

fn not_the_batch(entry: LogIndex) -> Unreadable {
    let problem = format!("entry {entry} is not the batch that it names");
    Unreadable::Index(Error::damaged("index".as_ref(), 0, problem))
}

/// Whether one of a transaction's requests got offsets in this partition. A delayed one gets them
/// later.
fn is_appended_to(partition: &Partition, request: &AppendView<'_>) -> bool {
    request.partition == &*partition.name && request.deliver_at_ms.is_none()
}

/// About what a batch takes in the log. Blocks.
pub(crate) fn bytes_of(
    store: &Store,
    log: &LogView,
    partition: &Partition,
    placement: &Placement,
) -> Result<u64, Unreadable> {
    let entry = placement.batch.entry;
    if placement.checksum.is_some() {
        let is_first_of_entry = placement.position as usize == PREFIX_BYTES;
        let frame_bytes = if is_first_of_entry { FRAME_BYTES } else { 0 };
        return Ok(frame_bytes + u64::from(placement.bytes) + CHECKSUM_BYTES);
    } else if placement.is_moved() {
        return Ok(placement.bytes.into());
    }
    let bytes = log.frame_bytes(entry).map_err(|error| Unreadable::Entry(entry, error))?;
    if bytes == 0 || !partition.shares_entries {
        return Ok(bytes);
    }
    let body = BatchReader::default().read_entry(store, entry)?.unwrap_or_default();
    let commands = Transaction::batches_in(&body).unwrap_or_default();
    let requests = commands.into_iter().map(|command| command.request);
    let others = requests.filter(|request| !is_appended_to(partition, request));
    Ok(bytes.saturating_sub(others.map(|request| request.encoded().len() as u64).sum()))
}

/// What a batch counts toward its partition's own size limit. For a Kafka batch, that is what Kafka counts: the
/// bytes that its producer sent. Blocks.
pub(crate) fn counted_bytes_of(
    store: &Store,
    log: &LogView,
    partition: &Partition,
    placement: &Placement,
) -> Result<u64, Unreadable> {
    match placement.checksum {
        Some(_) => Ok(placement.counted_bytes.into()),
        None => bytes_of(store, log, partition, placement),
    }
}
