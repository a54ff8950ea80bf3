//! The leader's work on the archive.
//!
//! Several jobs want files. Each works out its [`Task`](raftlog_store::archive::Task)s alone, and hands them to the
//! [`Archiver`], which carries them out in short *rounds*, one round at a time. So a long piece of work holds no other
//! job up for more than a round.
//!
//! | Job | Wants a file when |
//! | --- | --- |
//! | The cleaner, in `leader/cleaner/` | It is to pass a part of the log in which something lives |
//! | [`Uploader`] | Records are older than their local age, a disk is short, or a file is a former cluster's |
//! | [`Compactor`] | A compacted partition has gathered enough garbage, or its deadline nears |
//! | [`Rewriter`] | A file has held erased or expired records for half of `cleaner.erase_within` |
//!
//! The [`Sweeper`] deletes the bucket's garbage. Each node deletes that of its own disk.

mod compactor;
mod rewriter;
mod round;
mod storing;
mod sweeper;
mod uploader;

pub(super) use compactor::{Compactor, compact_within_ms};
pub(super) use rewriter::Rewriter;
pub(super) use round::{Archiver, Setback};
pub(super) use sweeper::Sweeper;
pub(super) use uploader::{Uploader, upload_cutoff_ms};
