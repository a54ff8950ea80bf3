//! The seam between the log and the file system. All file access goes through it.
//!
//! The log's promises rest on what a disk does after a crash, a failed sync or a bad sector, and a
//! real disk cannot be made to show that on request. So the log sees only the traits [`Disk`], [`File`]
//! and [`Mapping`]. There are three implementations: Linux, plain memory, and a simulated disk for
//! the tests, which can fail any call and lose power at any moment.

mod mapped_files;
mod mapping;
mod memory;
mod os;
mod salvage;
#[cfg(any(test, feature = "unstable-simulation"))]
pub(crate) mod simulated;
mod unmapped;

use std::any::Any;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
pub(crate) use memory::MemoryDisk;
pub(crate) use os::OsDisk;
pub(crate) use salvage::{Salvaged, salvage};
pub(crate) use unmapped::Unmapped;

/// How bytes get into a segment. Reads always use the mapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WritePath {
    /// `pwritev`, then `fdatasync`.
    #[default]
    Pwrite,
    /// A copy into a mapping, then `msync` of the range.
    Mmap,
}

/// Which file a name or a descriptor leads to, and how long that file is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stat {
    /// Device and inode. No other file can have it while a descriptor of this one is open.
    pub(crate) id: (u64, u64),
    pub(crate) length: u64,
}

pub(crate) trait Disk: Send + Sync {
    /// Durably creates a directory and its parents, unless they exist.
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    /// Takes a lock that lasts while the result lives. `None` if someone else has it.
    fn try_lock(&self, path: &Path) -> io::Result<Option<Arc<dyn Any + Send + Sync>>>;
    fn list(&self, dir: &Path) -> io::Result<Vec<String>>;
    /// Creates a file of zeros with all its blocks allocated. An existing one is unlinked first,
    /// never overwritten, since someone may have it mapped.
    fn create(&self, path: &Path, length: u64, write_path: WritePath) -> io::Result<Arc<dyn File>>;
    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>>;
    fn stat(&self, path: &Path) -> io::Result<Stat>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    /// `None` if the disk has no size.
    fn free_bytes(&self, _dir: &Path) -> io::Result<Option<u64>> {
        Ok(None)
    }
}

pub(crate) trait File: Send + Sync {
    /// Writes all of `parts`, back to back. They must lie above every slice handed out so far.
    fn write_at(&self, position: u64, parts: &mut [IoSlice<'_>]) -> io::Result<()>;
    /// Fills all of `bytes`.
    fn read_at(&self, position: u64, bytes: &mut [u8]) -> io::Result<()>;
    /// Makes at least `range` durable.
    fn sync(&self, range: Range<u64>) -> io::Result<()>;
    fn stat(&self) -> io::Result<Stat>;
    fn map(&self) -> io::Result<Arc<dyn Mapping>>;
    /// Gives back the blocks above `length`, which must lie above every slice handed out so far.
    fn shrink(&self, length: u64) -> io::Result<()>;
    /// A position above which nothing was ever written.
    fn data_end(&self) -> io::Result<u64>;
    /// Forgets the cached pages of `range`, so that the next read sees the disk. It has no effect
    /// on pages that are dirty or mapped.
    fn drop_cache(&self, range: Range<u64>) -> io::Result<()>;
}

/// A view of a file that outlives its descriptor and its name.
pub(crate) trait Mapping: Send + Sync {
    fn len(&self) -> usize;
    /// Bytes that will never be written again. It fails with `EIO` if the device cannot read them,
    /// and panics if `range` is not inside the file.
    fn slice(self: Arc<Self>, range: Range<usize>) -> io::Result<Bytes>;
}

/// Content that is still on the heap, read in the same way as its file will be.
impl Mapping for Bytes {
    fn len(&self) -> usize {
        Bytes::len(self)
    }

    fn slice(self: Arc<Self>, range: Range<usize>) -> io::Result<Bytes> {
        Ok(Bytes::slice(&self, range))
    }
}
