//! The bytes of log entries.

pub mod append;
pub mod batch;
pub mod batch_writer;
pub mod command;
pub mod kind;
pub mod moves;
pub mod transaction;

use raftlog_core::LogIndex;

/// Where a batch is in the log. Only a transaction has more than one slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub entry: LogIndex,
    pub slot: u32,
}
