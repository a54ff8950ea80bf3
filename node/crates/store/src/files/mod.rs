//! The archive's files: their bytes, this node's copies, and reading them. The crate `raftlog-state` explains the
//! archive and lists its files, and [`crate::archive`] makes new ones.
//!
//! A file holds batches exactly as a move does, so every reader treats both alike. `format.rs` has the layout.
//! `read.rs` finds a batch or a key in a file, whether that is on this disk ([`local`]) or in the bucket
//! ([`downloads`]). Nothing here talks to another node or to the bucket. The shard does that.

pub mod downloads;
pub(crate) mod format;
mod keys;
pub mod local;
mod lru;
pub(crate) mod read;

pub(crate) use format::summary_of;
pub use format::{check_file, check_index, index_range};
