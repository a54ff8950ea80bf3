//! The bytes of log entries.

pub mod batch;
pub mod batch_writer;
pub mod command;
pub mod moves;
pub mod transaction;
