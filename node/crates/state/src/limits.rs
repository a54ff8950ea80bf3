//! The limits of the replicated state.
//!
//! They decide what applying an entry comes to, so every replica must have the same ones. The limits on
//! producers and positions are data in the state, which an upgrade sets from `for_upgrade`. Changing
//! any other takes a new cluster version.

use crate::size::Size;
use crate::stored::Limits;

/// The limits that this build gives a cluster which it founds or upgrades.
pub(crate) fn for_upgrade() -> Limits {
    let count = |name, usual, tiny| Size::new(name, usual, tiny).get() as u64;
    Limits {
        producers: count("producers", 1_000_000, 12),
        earlier_batches: count("earlier batches", 500_000, 100),
        forgotten_names: count("forgotten names", 8_000_000, 256),
        positions: count("positions", 1_000_000, 20),
        metadata_bytes: 16 << 20,
    }
}

/// Of all topics together.
pub const MAX_PARTITIONS: usize = 100_000;
/// Delayed batches that are not due yet.
pub const MAX_PENDING: Size = Size::new("pending delays", 1_000_000, 10);
/// Erasures whose records the cleaner has yet to pass.
pub const MAX_ERASURES: Size = Size::new("erasures", 100_000, 6);
/// Partitions ever created. The index keeps the highest bit of a partition's id for itself.
pub(crate) const MAX_PARTITION_IDS: usize = 1 << 31;
/// Deleted partitions whose names are remembered.
pub(crate) const MAX_DELETED_NAMES: usize = 10_000;
/// The lowest limit on the size of the log or of a partition.
pub const MIN_RETAINED_BYTES: u64 = 64 << 10;
pub const MAX_SUBSCRIPTIONS: Size = Size::new("subscriptions", 10_000, 8);
/// Deleted subscriptions whose names are remembered.
pub(crate) const MAX_DELETED_SUBSCRIPTIONS: usize = 100_000;
/// A subscription takes no new record once its unsettled records and blocked keys come to this,
pub(crate) const MAX_UNSETTLED: Size = Size::new("unsettled records", 100_000, 12);
/// or once those of all subscriptions come to this,
pub(crate) const MAX_UNSETTLED_IN_ALL: usize = 500_000;
/// unless it has fewer than this itself.
pub(crate) const MIN_UNSETTLED: usize = 10;
/// The reasons that all unsettled records keep. Beyond this size, each further reason is cut short.
pub(crate) const MAX_REASONS_BYTES: usize = 16 << 20;
pub(crate) const SHORT_REASON_BYTES: usize = 40;
/// The `Receive` calls that one node serves at once, its own and those that are passed on to it.
pub const MAX_WAITING_WORKERS: usize = 10_000;

/// A message is recognised as a retry while it is among so many that had an id.
pub(crate) const REMEMBERED_MESSAGES: usize = 200_000;
/// The state remembers how so many held or cancelled batches ended.
pub(crate) const REMEMBERED_ENDINGS: usize = 100_000;
/// Held batches also count toward [`MAX_PENDING`].
pub const MAX_HELD: Size = Size::new("held batches", 100_000, 6);

/// The limit on a key in a batch of another protocol, whose clients know of no limit. A request to erase such
/// a key must still fit.
pub const MAX_KEY_BYTES: usize = 32 << 10;
