//! The bytes of log entries: how each kind is built and read. What an entry does is not decided here.
//!
//! A body begins with one byte for its [`kind`], and [`command::Command`] is a parsed body. The kinds without
//! records hold a protobuf message of [`crate::stored`]. The kinds with records come in two generations:
//!
//! - From cluster version 3 on, an entry holds any number of batches ([`batches`]). Each [`batch`] has a header
//!   that says all that applying needs, and a payload that is stored as its producer packed it.
//! - Before that, a batch was a client's [`request`], byte for byte ([`append`], [`transaction`], [`moves`]).
//!
//! Stored entries are read for ever, so no layout here may change. `docs/format.md` describes them all.

pub mod append;
pub mod batch;
pub mod batches;
pub mod command;
pub mod kind;
pub mod moves;
mod record_writer;
pub mod records;
pub mod request;
pub mod request_writer;
pub mod system_headers;
pub mod transaction;

use raftlog_core::LogIndex;

/// About what an entry takes in the log, beyond the batch in it.
pub(crate) const ENTRY_OVERHEAD_BYTES: u64 = 72;

/// Where a batch is in the log. Its *slot* is its place among the batches of its entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub entry: LogIndex,
    pub slot: u32,
}
