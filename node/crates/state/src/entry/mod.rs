//! The bytes of log entries: how each kind is built and read. What an entry does is not decided here.
//!
//! A body begins with one byte for its [`kind`], and [`command::Command`] is a parsed body. The kinds without
//! records hold a protobuf message of [`crate::stored`]. The kinds with records have a small header of fixed
//! fields, followed by the records exactly as their producer encoded them. So a record goes from the
//! producer to the log, and from the log to a reader, without ever being encoded again.
//!
//! Stored entries are read for ever, so no layout here may change. `docs/format.md` describes them all.

pub mod append;
pub mod batch;
pub mod batch_writer;
pub mod command;
pub mod kind;
pub mod moves;
pub mod transaction;

use raftlog_core::LogIndex;

/// About what an entry takes in the log, beyond the request in it.
pub(crate) const ENTRY_OVERHEAD_BYTES: u64 = 72;

/// Where a batch is in the log. Only a transaction has more than one slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub entry: LogIndex,
    pub slot: u32,
}
