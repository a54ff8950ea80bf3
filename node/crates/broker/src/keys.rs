//! The limits on a record's key.

use raftlog_proto::{Failure, limits};

/// In a batch of another protocol, whose clients know of no limit. A request to erase it must still fit.
pub(crate) const MAX_KEY_BYTES: usize = 32 << 10;

pub(crate) fn check_key(key: &[u8], limit: usize) -> Result<(), Failure> {
    if key.is_empty() {
        return Err(Failure::invalid("key", "is empty, and records without a key are not indexed"));
    }
    limits::check_size("key", key.len(), limit, "bytes")
}
