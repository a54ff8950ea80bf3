//! The limits of the replicated state.
//!
//! They decide what applying an entry comes to, so every replica must have the same ones. Changing
//! one takes a new cluster version.

pub const MAX_TOPICS: usize = 100_000;
pub const MAX_COMMITTED_OFFSETS: usize = 100_000;
/// Delayed batches that are not due yet.
pub const MAX_PENDING: usize = 1_000_000;
