//! What the records of a key take, so that no size limit counts them once the key is erased.

use std::collections::BTreeMap;

use super::View;
use super::tally::record_sizes;
use crate::state::Topic;
use crate::state::erasures::KeyHash;
use crate::store::Store;
use crate::store::locate::{Unreadable, is_erased};
use crate::store::seek::bytes_of;
use crate::types::pb::stored::ErasedBytes;

/// An erasure must not wait long. So no more than this is read, and taken as a sample of the rest.
const MAX_READ_BYTES: u64 = 256 << 20;

/// For each of the partitions that has such records. Blocks.
pub fn measure_erasure(
    store: &Store,
    partitions: &[Topic],
    key: KeyHash,
) -> Result<Vec<ErasedBytes>, Unreadable> {
    let state = store.state().clone();
    let log = store.log().excerpt();
    let view = View { store, state: &state, log: &log, erased_bytes: BTreeMap::new() };
    let mut measured = Vec::new();
    for topic in partitions.iter().filter(|topic| topic.first < topic.end) {
        let bytes = bytes_of_key(&view, topic, key, MAX_READ_BYTES / partitions.len() as u64)?;
        if bytes > 0 {
            measured.push(ErasedBytes { topic: topic.id.0, bytes, end_offset: topic.end.0 });
        }
    }
    Ok(measured)
}

fn bytes_of_key(
    view: &View<'_>,
    topic: &Topic,
    key: KeyHash,
    max_read_bytes: u64,
) -> Result<u64, Unreadable> {
    let before = view.state.erased_in(topic);
    let after = before.with_key(key);
    let mut bytes = 0;
    let mut read_bytes = 0;
    let mut read_end = topic.first;
    view.store.walk(topic.id, topic.first, |placement| {
        let is_newly_hidden = |record: &[u8]| {
            Ok(is_erased(&after, placement, record)? && !is_erased(&before, placement, record)?)
        };
        let sizes = record_sizes(view, topic, placement, is_newly_hidden)?;
        bytes += sizes.iter().map(|(_, bytes)| bytes).sum::<u64>();
        read_bytes += bytes_of(view.store, view.log, topic, placement)?;
        read_end = placement.batch.end();
        Ok(read_end < topic.end && read_bytes < max_read_bytes)
    })?;
    if read_bytes < max_read_bytes {
        return Ok(bytes);
    }
    let read_share = (read_end.0 - topic.first.0) as f64 / (topic.end.0 - topic.first.0) as f64;
    Ok((bytes as f64 / read_share) as u64)
}
