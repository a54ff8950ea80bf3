//! What a request may hold. Past a limit, a request is refused before anything is written.
//!
//! The server and the client crate run the same checks, so both word a refusal alike.

use crate::{Failure, Outcome, Reason};

/// A gRPC message, in either direction. Set your client's receive limit to this.
pub const MESSAGE_BYTES: usize = 16 << 20;
/// An encoded `AppendRequest`.
pub const BATCH_BYTES: usize = 8 << 20;
/// Records in one batch.
pub const BATCH_RECORDS: usize = 10_000;
/// A record's value.
pub const VALUE_BYTES: usize = 4 << 20;
/// A record's key.
pub const KEY_BYTES: usize = 1 << 10;
/// A record's tag.
pub const TAG_BYTES: usize = 255;
/// The names and values of one record's headers, together. An empty header counts as one byte.
pub const HEADERS_BYTES: usize = 64 << 10;
/// A topic, group or producer name.
pub const NAME_BYTES: usize = 255;
/// Batches that one producer may leave unanswered, and that the cluster remembers of it.
pub const PRODUCER_BATCHES: usize = 64;

/// Partitions of one topic.
pub const PARTITIONS: usize = 1000;
/// Delayed batches that one call may cancel.
pub const CANCELLED_BATCHES: usize = 1000;

/// Records that one `Receive` returns. A request for more gets this many.
pub const RECEIVED_RECORDS: usize = 1000;
/// Settlements in one call, and acknowledgements or positions in one transaction.
pub const SETTLEMENTS: usize = 10_000;
/// An encoded `SettleRequest`.
pub const SETTLE_BYTES: usize = 1 << 20;
/// What is kept of a settlement's reason. The rest is cut off.
pub const REASON_BYTES: usize = 1 << 10;

/// How far ahead `deliver_at_ms` may be: 30 days.
pub const DELAY_MS: usize = 30 * 24 * 3600 * 1000;
/// The longest time that a topic's setting has. As a local age, it keeps records on the disks while those have room.
pub const FOR_EVER_MS: u64 = i64::MAX as u64;

/// Refuses a `size` above `limit` as `TOO_LARGE`. `unit` is for the message: "bytes", "records".
#[inline]
pub fn check_size(field: &str, size: usize, limit: usize, unit: &str) -> Result<(), Failure> {
    if size <= limit { Ok(()) } else { Err(too_large(field, size, limit, unit)) }
}

#[cold]
fn too_large(field: &str, size: usize, limit: usize, unit: &str) -> Failure {
    let message = format!("{field} is too large: {size} {unit}, and the limit is {limit}");
    Failure::new(Reason::TooLarge, message)
        .with_outcome(Outcome::NotWritten)
        .with("field", field)
        .with("limit", limit)
}

/// Checks a topic or producer name: 1 to 255 bytes, with no control characters.
pub fn check_name(field: &str, name: &str) -> Result<(), Failure> {
    check_size(field, name.len(), NAME_BYTES, "bytes")?;
    if name.is_empty() {
        return Err(Failure::invalid(field, "is empty: give a name of 1 to 255 bytes"));
    }
    if name.chars().any(char::is_control) {
        return Err(Failure::invalid(field, format!("{name:?} has a control character")));
    }
    Ok(())
}

/// Checks a record by the sizes of its parts. `headers` is a sum of [`header_bytes`].
#[inline]
pub fn check_record(value: usize, key: usize, tag: usize, headers: usize) -> Result<(), Failure> {
    check_size("value", value, VALUE_BYTES, "bytes")?;
    check_size("key", key, KEY_BYTES, "bytes")?;
    check_size("tag", tag, TAG_BYTES, "bytes")?;
    check_size("headers", headers, HEADERS_BYTES, "bytes")
}

/// What one header counts toward [`HEADERS_BYTES`].
pub fn header_bytes(name: usize, value: usize) -> usize {
    (name + value).max(1)
}

/// Checks how many records a batch has.
pub fn check_record_count(count: usize) -> Result<(), Failure> {
    if count == 0 {
        return Err(Failure::invalid("records", "is empty: a batch needs at least one record"));
    }
    check_size("records", count, BATCH_RECORDS, "records")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_look_like_a_path() {
        assert_eq!(check_name("topic", "../a b/é"), Ok(()));
    }

    #[test]
    fn names_are_measured_in_bytes() {
        assert_eq!(check_name("topic", &"x".repeat(255)), Ok(()));
        let long = check_name("topic", &"é".repeat(128)).unwrap_err();
        assert_eq!((long.reason(), long.get("limit")), (Reason::TooLarge, Some("255")));
    }

    #[test]
    fn empty_names_and_control_characters_are_refused() {
        for name in ["", "a\nb", "\0", "a\u{7f}", "a\u{85}"] {
            assert_eq!(check_name("topic", name).unwrap_err().reason(), Reason::InvalidRequest);
        }
    }
}
