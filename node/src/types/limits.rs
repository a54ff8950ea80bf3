//! The limits of the replicated state.
//!
//! They decide what applying an entry comes to, so every replica must have the same ones. Changing
//! one takes a new cluster version.

use super::size::Size;

pub const MAX_TOPICS: usize = 100_000;
pub const MAX_COMMITTED_OFFSETS: Size = Size::new("positions", 100_000, 40);
/// Delayed batches that are not due yet.
pub const MAX_PENDING: Size = Size::new("pending delays", 1_000_000, 10);
