//! Why records could not be read. The shard knows a cure for most of these.

use raftlog_core::{Error, LogIndex};
use raftlog_state::stored::FileId;

#[derive(Debug)]
pub enum Unreadable {
    Index(Error),
    Entry(LogIndex, Error),
    /// This node's copy of a file of the archive is missing or damaged.
    File(FileId, Error),
    /// The bucket has failed, or its copy of a file is missing or damaged.
    Object(FileId, Error),
    /// They must be fetched from the bucket, which only a [patient](crate::Store::patient) reader waits for.
    InBucket,
    /// This node has yet to be sent them.
    NotHere,
}

impl Unreadable {
    /// Whether the trouble is one partition's, and others can still be read.
    pub fn is_in_the_archive(&self) -> bool {
        matches!(self, Self::File(..) | Self::Object(..) | Self::InBucket)
    }
}

impl From<Unreadable> for raftlog_runtime::error::Error {
    fn from(unreadable: Unreadable) -> Self {
        match unreadable {
            Unreadable::Index(error)
            | Unreadable::Entry(_, error)
            | Unreadable::File(_, error)
            | Unreadable::Object(_, error) => Self::ReadFailed(error.into()),
            Unreadable::InBucket | Unreadable::NotHere => Self::CatchingUp,
        }
    }
}
