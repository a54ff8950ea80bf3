//! What the records of a key take, so that no size limit counts them once the key is erased.

use std::collections::BTreeMap;

use raftlog_core::{KeyHash, Offset};
use raftlog_state::Partition;
use raftlog_state::stored::{ArchiveFile, ErasedBytes};

use crate::Store;
use crate::expiry::ranges::BytesByRange;
use crate::expiry::tally::record_sizes;
use crate::expiry::{View, has_records};
use crate::read::batch::bytes_of;
use crate::read::candidates::Candidates;
use crate::read::locate::is_erased;
use crate::unreadable::Unreadable;

/// An erasure must not wait long. So no more than this is read, and taken as a sample of the rest.
const MAX_READ_BYTES: u64 = 256 << 20;
/// For the same reason, only so many of a partition's newest objects are looked into.
const MAX_OBJECTS_ASKED: usize = 32;
/// The state keeps an item for each range that has records of the key.
const RANGES: usize = 32;

/// What the key's records take, for each range of the partitions' offsets that has any. Blocks.
pub fn measure_erasure(
    store: &Store,
    partitions: &[Partition],
    key: &[u8],
) -> Result<Vec<ErasedBytes>, Unreadable> {
    let state = store.state().clone();
    let log = store.log().view();
    let view = View { store, state: &state, log: &log, erased_bytes: BTreeMap::new() };
    let mut measured = Vec::new();
    for partition in partitions.iter().filter(|partition| has_records(partition)) {
        let max_read_bytes = MAX_READ_BYTES / partitions.len() as u64;
        let ranges = match bytes_of_key(&view, partition, key, max_read_bytes) {
            // The key must be hidden even while a file cannot be read.
            Err(Unreadable::File(..) | Unreadable::Object(..)) => continue,
            ranges => ranges?,
        };
        for (end, bytes) in ranges.iter().filter(|(_, bytes)| *bytes > 0) {
            let end_offset = end.min(partition.end).0;
            measured.push(ErasedBytes { partition: partition.id.0, bytes, end_offset });
        }
    }
    Ok(measured)
}

fn bytes_of_key(
    view: &View<'_>,
    partition: &Partition,
    key: &[u8],
    max_read_bytes: u64,
) -> Result<BytesByRange, Unreadable> {
    let before = view.state.erased_in(&partition.topic);
    let after = before.with_key(key);
    let mut ranges = BytesByRange::of(partition, RANGES);
    let mut read_bytes = 0;
    let mut read_end = partition.first;
    let objects =
        view.state.archive.files_of(partition.id).rev().filter(|file| file.is_in_bucket());
    let asked_from =
        objects.map(|file| file.offsets().end).nth(MAX_OBJECTS_ASKED).unwrap_or_default();
    let is_asked = |file: &ArchiveFile| file.offsets().end > asked_from;
    let candidates =
        Candidates::of(view.store, partition.id, &[KeyHash::of(key)].into(), is_asked)?;
    while read_bytes < max_read_bytes
        && let Some(from) = candidates.next_from(read_end).filter(|&from| from < partition.end)
        && let Some(placement) = &view.store.locate_one(partition.id, from)?.flatten()
    {
        let is_newly_hidden = |record: &[u8]| {
            Ok(is_erased(&after, placement, record)? && !is_erased(&before, placement, record)?)
        };
        for (offset, bytes) in record_sizes(view, partition, placement, is_newly_hidden)? {
            ranges.add(offset, bytes);
        }
        read_bytes += bytes_of(view.store, view.log, partition, placement)?;
        read_end = placement.batch.end();
    }
    if read_bytes >= max_read_bytes && read_end < partition.end {
        let found_bytes: u64 = ranges.iter().map(|(_, bytes)| bytes).sum();
        let bytes_per_offset = found_bytes as f64 / (read_end.0 - partition.first.0) as f64;
        let step = (partition.end.0 - read_end.0).div_ceil(RANGES as u64);
        for offset in (read_end.0..partition.end.0).step_by(step as usize) {
            ranges.add(Offset(offset), (bytes_per_offset * step as f64) as u64);
        }
    }
    Ok(ranges)
}
