//! The limits on a record's key.

use raftlog_proto::{Failure, limits};

/// Checks a key that a caller wants to find, count or erase.
pub(crate) fn check_key(key: &[u8], limit: usize) -> Result<(), Failure> {
    if key.is_empty() {
        return Err(Failure::invalid("key", "is empty, and records without a key are not indexed"));
    }
    limits::check_size("key", key.len(), limit, "bytes")
}
