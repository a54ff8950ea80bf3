//! Makes the archive's new [files](crate::files), and finds the ranges that need one.
//!
//! A [`FileBuilder`] copies a range of a partition into a new file, and leaves out what is hidden. It reads as any
//! reader does, so the same code takes records out of the log, uploads, merges, erases and compacts. [`compaction`]
//! and [`erasure`] find the ranges that have something to lose.

mod build;
pub mod compaction;
pub mod erasure;
mod garbage;
mod task;

pub use build::{Built, FileBuilder, SMALL_FILE_BYTES, max_file_bytes};
pub use task::{Task, Work};
