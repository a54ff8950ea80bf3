//! What the log keeps, and for how long.
//!
//! Records go in two steps. First an entry *hides* them: a trim, a truncation, a deletion or an erasure. That
//! happens at the same entry on every replica, and no reader sees them afterwards. Later the cleaner passes
//! the entries that hold them (`cleaning.rs`), and each node deletes its own files. `deadlines.rs` says by when.
//!
//! The leader decides what has expired, by ages from the retention clock (`clock.rs`) and by sizes from its
//! index. It writes the result into a *trim*, as each partition's new first offset, so the replicas need
//! not agree on a time or a size.

mod cleaning;
pub(crate) mod clock;
pub(crate) mod deadlines;

use raftlog_core::{LogIndex, Offset, PartitionId};

use crate::{ShardState, stored};

impl ShardState {
    /// Notes an entry that a client caused, and that is no plain append. Retention must come to pass it too.
    pub(crate) fn note_client_entry(&mut self, entry: LogIndex, bytes: usize) {
        self.retention.add(entry);
        self.count_entry_bytes(entry, bytes);
    }

    pub(crate) fn trim(&mut self, entry: LogIndex, trim: &stored::Trim) {
        self.retention.trim(entry, trim.through, self.version);
        self.retained_bytes.trim(LogIndex(trim.through));
        for (&id, &first) in trim.partitions.iter().zip(&trim.first_offsets) {
            let Some(partition) = self.topics.get_mut(PartitionId(id)) else { continue };
            partition.begin_at(Offset(first));
            if partition.topic.settings.has_own_retention {
                self.note_hidden(entry);
            }
            self.trim_archive(entry, PartitionId(id));
        }
        if let Some(origin) = trim.last_origin {
            self.start_deadline(LogIndex(origin));
        }
    }
}
