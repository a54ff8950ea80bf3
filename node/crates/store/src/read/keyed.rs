//! A record's key, and whether the record deletes that key.

use raftlog_core::Placement;
use raftlog_proto::TOMBSTONE_HEADER;
use raftlog_state::ShardState;

use crate::read::locate::parse_record;
use crate::unreadable::Unreadable;

/// What compaction needs to know of a record.
pub struct Keyed<'a> {
    pub key: &'a [u8],
    pub is_tombstone: bool,
}

impl<'a> Keyed<'a> {
    pub fn of(
        state: &ShardState,
        placement: &Placement,
        record: &'a [u8],
    ) -> Result<Self, Unreadable> {
        let mut has_header = false;
        let on_header = |name: &str, _: &[u8]| has_header |= name == TOMBSTONE_HEADER;
        let key = parse_record(placement.batch.entry, record, on_header)?.key;
        let is_tombstone =
            has_header && !key.is_empty() && state.has_system_headers(placement.origin);
        Ok(Self { key, is_tombstone })
    }
}
