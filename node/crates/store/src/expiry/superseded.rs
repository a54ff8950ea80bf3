//! What a compacted partition's superseded records take. They wait for the cleaner, and meanwhile
//! no size limit may count them, or a key that is often written would push the others out.

use std::collections::HashMap;

use raftlog_core::Offset;
use raftlog_state::Partition;
use raftlog_state::size::Size;
use twox_hash::XxHash3_64;

use crate::expiry::View;
use crate::expiry::ranges::BytesByRange;
use crate::expiry::tally::{Tally, record_sizes};
use crate::read::locate::{is_erased, parse_record};
use crate::unreadable::Unreadable;

const RANGES: usize = 256;
/// With more keys a count starts afresh, and misses only the records whose successors come much later.
const MAX_KEYS: usize = 1 << 20;
/// A count reads the whole partition. So a partition that is larger than this is counted again only
/// once it has grown by one part in so many, or after a while.
const SMALL_BYTES: Size = Size::new("small compacted partition", 16 << 20, 2000);
const GROWTH_SHARE: u64 = 8;
const RECOUNT_AFTER_MS: u64 = 60_000;

#[derive(Default)]
pub(super) struct SupersededBytes {
    ranges: BytesByRange,
    counted_at: Option<CountedAt>,
}

/// How things stood at the last count.
#[derive(Clone, Copy)]
struct CountedAt {
    /// The partition's end.
    end: Offset,
    /// See [`View::last_rewrite_of`].
    last_rewrite: u64,
    clock_ms: u64,
}

impl SupersededBytes {
    /// The answer may be too high: what has been appended since the count may have superseded as
    /// much again.
    pub fn bytes(&self, partition: &Partition, tally: &Tally) -> u64 {
        if !partition.topic.is_compacted() {
            return 0;
        }
        let retained = self.ranges.iter().filter(|(end, _)| *end > partition.first);
        retained.map(|(_, bytes)| bytes).sum::<u64>() + self.uncounted_bytes(tally)
    }

    fn uncounted_bytes(&self, tally: &Tally) -> u64 {
        tally.bytes_from(self.counted_at.map_or(Offset(0), |counted| counted.end))
    }

    pub fn count_if_due(
        &mut self,
        view: &View<'_>,
        partition: &Partition,
        tally: &Tally,
    ) -> Result<(), Unreadable> {
        let last_rewrite = view.last_rewrite_of(partition);
        let clock_ms = view.store.clock_ms();
        let is_due = self.counted_at.is_none_or(|counted| {
            let is_worth_it = tally.bytes() <= SMALL_BYTES.get() as u64
                || self.uncounted_bytes(tally) >= tally.bytes() / GROWTH_SHARE
                || clock_ms >= counted.clock_ms + RECOUNT_AFTER_MS;
            let has_changed = counted.end != partition.end || counted.last_rewrite != last_rewrite;
            has_changed && is_worth_it
        });
        if is_due && partition.topic.is_compacted() {
            self.ranges = count(view, partition)?;
            self.counted_at = Some(CountedAt { end: partition.end, last_rewrite, clock_ms });
        }
        Ok(())
    }
}

fn count(view: &View<'_>, partition: &Partition) -> Result<BytesByRange, Unreadable> {
    let erased = view.state.erased_in(&partition.topic);
    let mut superseded = BytesByRange::of(partition, RANGES);
    // The offset and the size of each key's latest record, by the key's hash.
    let mut latest = HashMap::new();
    view.store.walk(partition.id, partition.first, |placement| {
        let mut hashes = Vec::new();
        let has_key = |record: &[u8]| {
            let key = parse_record(placement.batch.entry, record, |_, _| {})?.key;
            let has_key = !key.is_empty() && !is_erased(&erased, placement, record)?;
            hashes.extend(has_key.then(|| XxHash3_64::oneshot(key)));
            Ok(has_key)
        };
        let sizes = record_sizes(view, partition, placement, has_key)?;
        if latest.len() >= MAX_KEYS {
            latest.clear();
        }
        for (hash, record) in hashes.into_iter().zip(sizes) {
            if let Some((offset, bytes)) = latest.insert(hash, record) {
                superseded.add(offset, bytes);
            }
        }
        Ok(placement.batch.end() < partition.end)
    })?;
    Ok(superseded)
}
