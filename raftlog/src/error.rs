//! What can go wrong with stored data. Every error names the file.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;

use crate::LogIndex;

/// The result of a storage operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A storage failure. It can be cloned, because one failed sync fails many waiters.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs)] // The messages describe the fields.
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: Arc<io::Error> },

    #[error("{} is in use by another process: stop it, or choose another folder", path.display())]
    Locked { path: PathBuf },

    #[error("{} is damaged at byte {position}: {problem}", path.display())]
    Damaged { path: PathBuf, position: u64, problem: String },

    #[error("{} is missing: {needed_for}", path.display())]
    Missing { path: PathBuf, needed_for: String },

    #[error(
        "{} has format version {found}, and this build knows {known}: run a newer raftlog",
        path.display()
    )]
    UnknownVersion { path: PathBuf, found: u32, known: u32 },

    #[error("entry {found} cannot be appended: the log continues at {expected}")]
    OutOfOrder { expected: LogIndex, found: LogIndex },

    #[error("entry {index} has {bytes} bytes, and a segment has room for {limit}")]
    EntryTooLarge { index: LogIndex, bytes: usize, limit: usize },

    #[error("an append needs at least one entry")]
    EmptyAppend,

    #[error("the write queue is full")]
    QueueFull,

    #[error("the log is closed")]
    Closed,
}

impl Error {
    /// Reports damage at a byte of a file.
    pub fn damaged(path: &Path, position: u64, problem: impl ToString) -> Self {
        Self::Damaged { path: path.to_owned(), position, problem: problem.to_string() }
    }

    /// Reports that a file or directory which was in use is no longer under its name.
    pub(crate) fn vanished(path: &Path) -> Self {
        let needed_for = "it was deleted, moved or replaced while in use".to_owned();
        Self::Missing { path: path.to_owned(), needed_for }
    }

    /// Whether stored data is bad or gone, so that a good copy would cure it.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged { .. } | Self::Missing { .. })
    }

    /// Whether freeing disk space would cure it.
    pub fn is_disk_full(&self) -> bool {
        matches!(self.io_kind(), Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
    }

    fn io_kind(&self) -> Option<io::ErrorKind> {
        match self {
            Self::Io { cause, .. } => Some(cause.kind()),
            _ => None,
        }
    }
}

/// Gives an IO error the action and the path that it lacks.
pub(crate) trait During<T> {
    fn during(self, action: &'static str, path: &Path) -> Result<T>;
    /// For a read. What the device or the file system cannot deliver is damage.
    fn reading(self, path: &Path, position: usize) -> Result<T>;
}

impl<T> During<T> for io::Result<T> {
    fn during(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io { action, path: path.to_owned(), cause: Arc::new(cause) })
    }

    fn reading(self, path: &Path, position: usize) -> Result<T> {
        match self {
            Err(cause) if is_unreadable(&cause) => {
                Err(Error::damaged(path, position as u64, format!("it cannot be read: {cause}")))
            }
            other => other.during("read", path),
        }
    }
}

fn is_unreadable(error: &io::Error) -> bool {
    // ext4 and XFS report a failed checksum as EBADMSG, and broken structures as EUCLEAN.
    matches!(Errno::from_io_error(error), Some(Errno::IO | Errno::BADMSG | Errno::UCLEAN))
        || error.kind() == io::ErrorKind::UnexpectedEof
}

/// Turns "no such file" into `None`, and keeps every other error.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
