//! What the log keeps, and for how long.

mod cleaning;
pub(crate) mod clock;

use raftlog_core::{LogIndex, PartitionId};

use crate::{ShardState, stored};

impl ShardState {
    /// A client caused it, so retention must come to pass it.
    pub(crate) fn note_client_entry(&mut self, entry: LogIndex, bytes: usize) {
        self.retention.add(entry);
        self.count_entry_bytes(entry, bytes);
    }

    pub(crate) fn trim(&mut self, entry: LogIndex, trim: &stored::Trim) {
        self.retention.trim(entry, trim.through, self.version);
        self.retained_bytes.trim(LogIndex(trim.through));
        for (&id, &first) in trim.partitions.iter().zip(&trim.first_offsets) {
            let Some(topic) = self.topics.get_mut(PartitionId(id)) else { continue };
            topic.begin_at(first);
            if topic.topic.settings.has_own_retention {
                self.note_hidden(entry);
            }
        }
    }
}
