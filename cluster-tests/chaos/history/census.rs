//! Counts the forms in which batches were found in the nodes' logs and in the archive.
//!
//! A client cannot tell whether its batch was packed or shared an entry. So a run could pass
//! without ever taking those paths, and only the log shows that it took them.

use std::collections::BTreeSet;

use raftlog_core::{Inspection, LogIndex};
use raftlog_state::entry::batch::BatchView;
use raftlog_state::entry::batches::{Batches, Purpose};
use raftlog_state::entry::moves::Move;
use raftlog_state::stored::Codec;

/// The kinds of entry in which version 2 logs an append.
const APPENDS_WITHOUT_HEADERS: [u8; 2] = [2, 8];
/// A file of the archive begins with a header of this size, which has the magic and the file's id.
const FILE_HEADER_BYTES: usize = 32;
const FILE_MAGIC: &[u8] = b"RLOGARCH";
/// After each of its batches.
const CHECKSUM_BYTES: usize = 4;

#[derive(Clone, Debug, Default)]
pub struct Census {
    /// The entries before this one have been counted, or were deleted before they could be.
    next: u64,
    /// The headers of the files that have been counted.
    files: BTreeSet<Vec<u8>>,
    archived: usize,
    without_headers: usize,
    shared_entries: usize,
    plain: usize,
    packed_kafka: usize,
    packed_api: usize,
    packed_in_transactions: usize,
    packed_delayed: usize,
    repacked_kafka: usize,
    repacked_api: usize,
}

/// Calls `visit` with each entry's index and body. Damage is for `raftlog inspect` to report.
fn for_each_entry(log: &Inspection, from: u64, mut visit: impl FnMut(u64, &[u8])) {
    for segment in &log.segments {
        let (LogIndex(first), LogIndex(last)) = segment.entries().into_inner();
        for index in first.max(from)..=last {
            if let Ok(entry) = segment.read(LogIndex(index)) {
                visit(index, &entry.body);
            }
        }
    }
}

fn moved_batches(body: &[u8]) -> Vec<BatchView<'_>> {
    let is_move = body.first() == Some(&raftlog_state::entry::kind::MOVED_BATCHES);
    if is_move { Move::parse(body).unwrap().batches } else { Vec::new() }
}

/// There are none unless it is a file of the archive. They end where its keys begin.
fn archived_batches(file: &[u8]) -> impl Iterator<Item = BatchView<'_>> {
    let mut rest = file.get(FILE_HEADER_BYTES..).filter(|_| file.starts_with(FILE_MAGIC));
    std::iter::from_fn(move || {
        let batch = BatchView::parse(rest?).filter(|batch| batch.header.origin.is_some())?;
        rest = rest?.get(batch.extent.bytes as usize + CHECKSUM_BYTES..);
        Some(batch)
    })
}

fn is_packed(batch: &BatchView<'_>) -> bool {
    batch.summary().codec() != Codec::None
}

/// Calls `visit` with the records of each packed batch, which a search of the files would miss.
pub(super) fn unpack_all(log: &Inspection, mut visit: impl FnMut(&[u8])) {
    let from_the_start = 0;
    for_each_entry(log, from_the_start, |_, body| {
        let batches = Batches::parse(body).map_or_else(|| moved_batches(body), |all| all.batches);
        for batch in batches.iter().filter(|batch| is_packed(batch)) {
            visit(&batch.payload().open().expect("a stored batch unpacks"));
        }
    });
}

/// The same for a file of the archive, which may be half written.
pub(super) fn unpack_file(file: &[u8], mut visit: impl FnMut(&[u8])) {
    for batch in archived_batches(file).filter(is_packed) {
        batch.payload().open().iter().for_each(|records| visit(records));
    }
}

impl Census {
    /// Counts the entries that are new since the last call.
    pub fn take(&mut self, log: &Inspection) {
        for_each_entry(log, self.next, |index, body| {
            self.next = index + 1;
            let is_old = body.first().is_some_and(|kind| APPENDS_WITHOUT_HEADERS.contains(kind));
            self.without_headers += usize::from(is_old);
            Batches::parse(body).iter().for_each(|entry| self.count_entry(entry));
            moved_batches(body).iter().for_each(|batch| self.count_moved(batch));
        });
    }

    /// Counts a file, if it is of the archive and has not been counted.
    pub fn take_file(&mut self, file: &[u8]) {
        let header = file.get(..FILE_HEADER_BYTES).filter(|header| header.starts_with(FILE_MAGIC));
        if header.is_some_and(|header| self.files.insert(header.to_vec())) {
            for batch in archived_batches(file) {
                self.archived += 1;
                self.count_moved(&batch);
            }
        }
    }

    fn count_entry(&mut self, Batches { purpose, batches, .. }: &Batches<'_>) {
        self.shared_entries += usize::from(*purpose == Purpose::Append && batches.len() > 1);
        for batch in batches {
            *match purpose {
                _ if !is_packed(batch) => &mut self.plain,
                Purpose::Append if batch.summary().is_kafka => &mut self.packed_kafka,
                Purpose::Append => &mut self.packed_api,
                Purpose::Transact(_) => &mut self.packed_in_transactions,
                Purpose::Deliver | Purpose::Relocate => &mut self.packed_delayed,
            } += 1;
        }
    }

    /// A packed batch that has lost records has been packed again.
    fn count_moved(&mut self, batch: &BatchView<'_>) {
        let summary = batch.summary();
        let offset_count = batch.header.origin.as_ref().unwrap().offset_count;
        if is_packed(batch) && summary.record_count < offset_count {
            *if summary.is_kafka { &mut self.repacked_kafka } else { &mut self.repacked_api } += 1;
        }
    }

    pub(super) fn counts(&self) -> [(&'static str, usize); 10] {
        [
            ("logged appends without headers", self.without_headers),
            ("logged entries that appends share", self.shared_entries),
            ("logged plain batches", self.plain),
            ("logged packed Kafka batches", self.packed_kafka),
            ("logged packed API batches", self.packed_api),
            ("logged packed batches in transactions", self.packed_in_transactions),
            ("logged packed delayed batches", self.packed_delayed),
            ("repacked Kafka batches", self.repacked_kafka),
            ("archived batches", self.archived),
            ("repacked API batches", self.repacked_api),
        ]
    }
}
