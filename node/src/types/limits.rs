//! The limits of the replicated state.
//!
//! They decide what applying an entry comes to, so every replica must have the same ones. Changing
//! one takes a new cluster version.

use super::size::Size;

pub const MAX_TOPICS: usize = 100_000;
pub const MAX_COMMITTED_OFFSETS: Size = Size::new("positions", 100_000, 40);
/// The metadata of all positions together.
pub const MAX_METADATA_BYTES: usize = 16 << 20;
/// Delayed batches that are not due yet.
pub const MAX_PENDING: Size = Size::new("pending delays", 1_000_000, 10);
/// Erasures whose records the cleaner has yet to pass.
pub const MAX_ERASURES: Size = Size::new("erasures", 100_000, 6);
/// Topics ever created. The index keeps the highest bit of a topic's number for itself.
pub const MAX_TOPIC_IDS: usize = 1 << 31;
/// Deleted topics whose names are remembered.
pub const MAX_DELETED_NAMES: usize = 10_000;
/// The lowest limit on the size of the log or of a partition.
pub const MIN_RETAINED_BYTES: u64 = 64 << 10;
