//! The first byte of an entry's body, which says what follows.

/// What a new leader appends to begin its term, and any leader in place of a retry.
pub const BLANK: u8 = 0;
/// Followed by a `stored.Membership`.
pub const MEMBERSHIP: u8 = 1;
/// One batch, as the client sent it: see `append.rs`.
pub(crate) const APPEND: u8 = 2;
/// Followed by a `stored.Control`. Synced in every flush mode.
pub const CONTROL: u8 = 3;

/// As an append, with a delayed batch's id in place of the fingerprint. The batch gets its offsets now.
pub(crate) const DELIVER: u8 = 4;
/// As a delivery, but the batch stays pending, and its earlier entry may be deleted. Always synced.
pub const RELOCATE: u8 = 5;
/// What lives in the oldest entries, appended again: see `moves.rs`. Always synced.
pub const MOVE: u8 = 6;
/// Followed by a `stored.Boundary`. Always synced.
pub const BOUNDARY: u8 = 7;
/// As an append, but its request has extensions: see `request.rs`.
pub(crate) const EXTENDED_APPEND: u8 = 8;
/// See `transaction.rs`.
pub(crate) const TRANSACTION: u8 = 9;
/// Followed by a `stored.LeaseBatch`.
pub(crate) const LEASE_BATCH: u8 = 10;

/// Batches with headers, each applied by itself: see `batches.rs`, also for the next four kinds.
pub(crate) const APPENDS: u8 = 11;
/// Delayed batches that get their offsets now.
pub(crate) const DELIVERIES: u8 = 12;
/// Delayed batches that stay pending. Always synced.
pub const RELOCATIONS: u8 = 13;
/// Batches that are applied all or none, with `stored.Effects`.
pub(crate) const ATOMIC_APPENDS: u8 = 14;
/// A move of batches with headers. Always synced.
pub const MOVED_BATCHES: u8 = 15;

#[derive(Debug, thiserror::Error)]
#[error("entry is not one that this build understands (kind {kind:?}): run a newer raftlog")]
pub struct UnknownEntryKind {
    pub kind: Option<u8>,
}

/// Whether the entry must be the first of a segment.
pub fn is_boundary(body: &[u8]) -> bool {
    body.first() == Some(&BOUNDARY)
}
