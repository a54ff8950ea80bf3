//! Reading records, in four layers.
//!
//! [`locate`] turns an offset into the batches that hold it, wherever the cleaner has put them.
//! `batch.rs` reads and opens such a batch. [`page`] gathers those batches' records for a reader, within its limits. [`seek`] answers
//! questions about a partition, such as which offset a time has.
//!
//! A read does not hold the state's lock while it waits for the disk, so retention and the cleaner
//! may overtake it. A batch that has been moved is then looked up again, and a read of trimmed
//! offsets ends early. A record that exists is never taken for a gap.

pub(crate) mod batch;
pub(crate) mod candidates;
pub(crate) mod keyed;
pub mod locate;
pub(crate) mod opened;
pub mod page;
pub mod seek;
