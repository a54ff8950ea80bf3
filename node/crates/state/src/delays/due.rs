//! What names a pending batch, and orders it among the others.

use raftlog_core::LogIndex;

use crate::entry::Place;
use crate::entry::append::AppendCommand;

const SLOT_SHIFT: u32 = 48;
const HELD_FROM_MS: i64 = 1 << 62;

/// The `deliver_at_ms` of a held batch, whose producers are to be asked about it from `unix_ms` on.
pub fn held_until_asked(unix_ms: i64) -> i64 {
    HELD_FROM_MS.saturating_add(unix_ms.max(0))
}

pub fn is_held(deliver_at_ms: i64) -> bool {
    deliver_at_ms >= HELD_FROM_MS
}

/// Names a pending batch. Batches are delivered in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Due {
    pub at_ms: i64,
    /// Where the batch was first stored: the entry, and in the top bits the slot.
    pub id: u64,
}

impl Due {
    /// All held batches come after this, and no other does.
    pub(super) const BEFORE_HELD: Self = Self { at_ms: HELD_FROM_MS - 1, id: u64::MAX };

    pub(crate) fn of_new_batch(at_ms: i64, Place { entry, slot }: Place) -> Self {
        Self { at_ms, id: entry.0 | u64::from(slot) << SLOT_SHIFT }
    }

    /// A delivery or a relocation has the batch's id in place of a fingerprint.
    pub(super) fn of_batch_appended_again(batch: &AppendCommand<'_>) -> Self {
        Self { at_ms: batch.request.deliver_at_ms.unwrap_or_default(), id: batch.fingerprint }
    }

    /// For a held batch, the time from which its producers are asked.
    pub fn asked_from_ms(self) -> i64 {
        self.at_ms - HELD_FROM_MS
    }

    pub fn first_place(self) -> Place {
        let entry = LogIndex(self.id & ((1 << SLOT_SHIFT) - 1));
        Place { entry, slot: (self.id >> SLOT_SHIFT) as u32 }
    }
}
