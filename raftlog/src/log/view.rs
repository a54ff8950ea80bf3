//! The log as it was at one moment, for a slow reader that purges must not overtake.

use super::state::Slot;
use crate::{Entry, LogIndex, Result};

/// A view keeps its segments mapped, so their disk space is not freed while it lives.
pub struct LogView {
    pub(super) slots: Vec<Slot>,
}

impl LogView {
    /// Reads and checks an entry. `None` if it was not written, or its segment was gone. Blocks.
    pub fn read(&self, index: LogIndex) -> Result<Option<Entry>> {
        let mut later = self.slots_from(index).iter();
        let slot = later.next().filter(|slot| slot.extent.first <= index);
        slot.map(|slot| slot.segment.read(&slot.extent, index)).transpose()
    }

    /// The size of the segments that hold `index` or a later entry, without their unused space.
    pub fn bytes_from(&self, index: LogIndex) -> u64 {
        self.slots_from(index).iter().map(|slot| u64::from(slot.extent.end)).sum()
    }

    /// The size of the frames from `index` on. Where a header is damaged, it may say more. Blocks.
    pub fn frame_bytes_from(&self, index: LogIndex) -> Result<u64> {
        let holder = self.slots_from(index).first().filter(|slot| slot.extent.first < index);
        let before = holder.map(|slot| slot.segment.identify(&slot.extent, LogIndex(index.0 - 1)));
        let skipped = match before.transpose() {
            Err(error) if error.is_damage() => 0,
            found => found?.map_or(0, |(_, end)| end.into()),
        };
        Ok(self.bytes_from(index) - skipped)
    }

    /// About how much one entry takes, or zero if it is not held. It seldom reads a segment. Blocks.
    pub fn frame_bytes(&self, index: LogIndex) -> Result<u64> {
        let holder = self.slots_from(index).first().filter(|slot| slot.extent.first <= index);
        holder.map_or(Ok(0), |slot| slot.segment.frame_bytes(&slot.extent, index))
    }

    fn slots_from(&self, index: LogIndex) -> &[Slot] {
        &self.slots[self.slots.partition_point(|slot| slot.extent.last.index < index)..]
    }
}
