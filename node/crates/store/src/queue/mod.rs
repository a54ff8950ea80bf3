//! What a subscription needs from the log, since the state holds no records. All of it blocks.
//!
//! - `choose.rs` picks the records that go out next, and `lookahead.rs` finds those of blocked keys
//! - `dead_letters.rs` copies the records that have been given up
//! - `report.rs` says how a subscription is doing
//! - `records.rs` reads for all of them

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
