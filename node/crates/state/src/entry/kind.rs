//! The first byte of an entry's body.

/// What a new leader appends to begin its term, and any leader in place of a retry.
pub const BLANK: u8 = 0;
/// Followed by a `stored.Membership`.
pub const MEMBERSHIP: u8 = 1;
/// Followed by a timestamp, a fingerprint, and the client's `AppendRequest`.
pub(crate) const APPEND: u8 = 2;
/// Followed by a `stored.Control`. It is synced in every flush mode.
pub const CONTROL: u8 = 3;

/// As an append, with a delayed batch's id in place of the fingerprint. It gets its offsets now.
pub(crate) const DELIVER: u8 = 4;
/// The same, but the batch stays pending, and its earlier entry may be deleted. Always synced.
pub const RELOCATE: u8 = 5;
/// What lives in the oldest entries, appended again: see `moves.rs`. Always synced.
pub const MOVE: u8 = 6;
/// Followed by a `stored.Boundary`. Always synced.
pub const BOUNDARY: u8 = 7;
/// As an append, but its request has extensions: see `batch.rs`.
pub(crate) const EXTENDED_APPEND: u8 = 8;
/// See `transaction.rs`.
pub(crate) const TRANSACTION: u8 = 9;
/// Followed by a `stored.LeaseBatch`.
pub(crate) const LEASE_BATCH: u8 = 10;

#[derive(Debug, thiserror::Error)]
#[error("entry is not one that this build understands (kind {kind:?}): run a newer raftlog")]
pub struct UnknownEntryKind {
    pub kind: Option<u8>,
}

/// Whether the entry must be the first of a segment.
pub fn is_boundary(body: &[u8]) -> bool {
    body.first() == Some(&BOUNDARY)
}
