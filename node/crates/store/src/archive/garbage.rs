//! The records that a compaction is to remove or to settle, by their offsets.

use std::collections::BTreeMap;
use std::ops::Range;

use raftlog_core::{Batch, Offset};
use raftlog_state::stored::TopicSettings;

/// A set of offsets, with one bit for each.
#[derive(Default)]
pub(super) struct Offsets(BTreeMap<u64, u64>);

impl Offsets {
    pub fn insert(&mut self, offset: Offset) {
        *self.0.entry(offset.0 / 64).or_default() |= 1 << (offset.0 % 64);
    }

    fn has_any(&self, offsets: &Range<Offset>) -> bool {
        let words = self.0.range(offsets.start.0 / 64..offsets.end.0.div_ceil(64));
        words.into_iter().any(|(word, bits)| {
            let below = |offset: Offset| (1_u128 << offset.0.saturating_sub(word * 64).min(64)) - 1;
            u128::from(*bits) & below(offsets.end) & !below(offsets.start) != 0
        })
    }

    pub fn last(&self) -> Option<Offset> {
        self.0.last_key_value().map(|(word, bits)| Offset(word * 64 + u64::from(bits.ilog2())))
    }
}

/// What a compaction changes.
#[derive(Default)]
pub struct Garbage {
    pub(super) removed: Offsets,
    /// The tombstones that are to be settled.
    pub(super) unsettled: Offsets,
    /// When the cleaner is to go past the log's copies of what is removed.
    pub(super) due_ms: u64,
    /// The topic's settings, by which it was found.
    pub settings: TopicSettings,
}

impl Garbage {
    pub(super) fn contains(&self, offset: Offset) -> bool {
        self.removed.has_any(&(offset..offset.plus(1)))
    }

    pub(super) fn touches(&self, batch: &Batch) -> bool {
        self.is_among(&(batch.first..batch.end()))
    }

    pub(super) fn is_among(&self, offsets: &Range<Offset>) -> bool {
        self.removed.has_any(offsets) || self.unsettled.has_any(offsets)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_of_offsets_answers_for_exactly_the_range() {
        let mut set = Offsets::default();
        [63, 200].into_iter().for_each(|offset| set.insert(Offset(offset)));
        let has_any = |start, end| set.has_any(&(Offset(start)..Offset(end)));
        assert!(has_any(63, 64) && has_any(0, 1000) && has_any(64, 201));
        assert!(!has_any(0, 63) && !has_any(64, 200) && !has_any(201, 1000));
        assert_eq!(set.last(), Some(Offset(200)));
    }
}
