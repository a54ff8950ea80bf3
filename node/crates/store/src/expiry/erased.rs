//! What the records of a key take, so that no size limit counts them once the key is erased.

use std::collections::BTreeMap;

use raftlog_core::Offset;
use raftlog_state::Partition;
use raftlog_state::erasures::KeyHash;
use raftlog_state::stored::ErasedBytes;

use crate::Store;
use crate::expiry::View;
use crate::expiry::stretches::Stretches;
use crate::expiry::tally::record_sizes;
use crate::read::locate::{Unreadable, is_erased};
use crate::read::seek::bytes_of;

/// An erasure must not wait long. So no more than this is read, and taken as a sample of the rest.
const MAX_READ_BYTES: u64 = 256 << 20;
/// The state keeps an item for each stretch that has records of the key.
const STRETCHES: usize = 32;

/// For each stretch of the partitions that has such records. Blocks.
pub fn measure_erasure(
    store: &Store,
    partitions: &[Partition],
    key: KeyHash,
) -> Result<Vec<ErasedBytes>, Unreadable> {
    let state = store.state().clone();
    let log = store.log().view();
    let view = View { store, state: &state, log: &log, erased_bytes: BTreeMap::new() };
    let mut measured = Vec::new();
    for topic in partitions.iter().filter(|topic| topic.first < topic.end) {
        let stretches =
            stretches_of_key(&view, topic, key, MAX_READ_BYTES / partitions.len() as u64)?;
        measured.extend(stretches.iter().filter(|(_, bytes)| *bytes > 0).map(|(end, bytes)| {
            ErasedBytes { topic: topic.id.0, bytes, end_offset: end.min(topic.end).0 }
        }));
    }
    Ok(measured)
}

fn stretches_of_key(
    view: &View<'_>,
    topic: &Partition,
    key: KeyHash,
    max_read_bytes: u64,
) -> Result<Stretches, Unreadable> {
    let before = view.state.erased_in(&topic.topic);
    let after = before.with_key(key);
    let mut stretches = Stretches::of(topic, STRETCHES);
    let mut read_bytes = 0;
    let mut read_end = topic.first;
    view.store.walk(topic.id, topic.first, |placement| {
        let is_newly_hidden = |record: &[u8]| {
            Ok(is_erased(&after, placement, record)? && !is_erased(&before, placement, record)?)
        };
        for (offset, bytes) in record_sizes(view, topic, placement, is_newly_hidden)? {
            stretches.add(offset, bytes);
        }
        read_bytes += bytes_of(view.store, view.log, topic, placement)?;
        read_end = placement.batch.end();
        Ok(read_end < topic.end && read_bytes < max_read_bytes)
    })?;
    if read_bytes >= max_read_bytes && read_end < topic.end {
        let found_bytes: u64 = stretches.iter().map(|(_, bytes)| bytes).sum();
        let bytes_per_offset = found_bytes as f64 / (read_end.0 - topic.first.0) as f64;
        let step = (topic.end.0 - read_end.0).div_ceil(STRETCHES as u64);
        for offset in (read_end.0..topic.end.0).step_by(step as usize) {
            stretches.add(Offset(offset), (bytes_per_offset * step as f64) as u64);
        }
    }
    Ok(stretches)
}
