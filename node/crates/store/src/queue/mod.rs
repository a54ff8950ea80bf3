//! What a subscription needs from the log.
//!
//! The state knows a subscription's cursors and its unsettled offsets, but it holds no records. Which
//! record goes out next depends on tags and keys, and only the log has those. So the leader reads the
//! log here, and puts what it has decided into an entry: a choice of leases, the copies that become
//! dead letters, or a list of records that have been removed. Each replica checks that entry against
//! its state, and none has to read a record to apply it.
//!
//! The work is done on a copy of the state, without the lock, so a decision may be out of date by the
//! time that it is applied. The state then ignores the steps that no longer hold.
//!
//! Begin with the example in `choose/mod.rs`. Every function that takes a store blocks, unless it says
//! otherwise.

mod choose;
mod dead_letters;
mod draft;
mod leased;
mod lookahead;
mod records;
mod removed;
mod report;
mod workers;

pub use choose::{AssignmentInput, Chosen, choose, choose_ahead};
pub use dead_letters::dead_letter_entry;
pub use draft::{has_work, may_wait};
pub use leased::leased;
pub use lookahead::Lookahead;
pub use removed::{Removed, removed};
pub use report::{Details, Figures, StuckKey, details, oldest_timestamp_ms};
pub use workers::{Assigned, LeaseLimits};
