//! The seam's implementation in memory. A sync does nothing, and nothing outlives the process.

use std::any::Any;
use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};

use super::{Disk, File, Mapping, Stat, WritePath};

#[derive(Default)]
pub(crate) struct MemoryDisk {
    pub(super) files: Mutex<BTreeMap<PathBuf, MemoryFile>>,
}

/// Clones share one content, as descriptors of one file do.
#[derive(Clone, Default)]
pub(super) struct MemoryFile(pub(super) Arc<RwLock<Content>>);

#[derive(Clone, Default)]
pub(super) struct Content {
    /// Up to the highest byte written. The rest, up to `length`, reads as zeros.
    pub(super) data: Vec<u8>,
    pub(super) length: usize,
    /// Reads of these ranges fail, as those of a bad sector do.
    #[cfg(any(test, feature = "unstable-simulation"))]
    pub(super) unreadable: Vec<Range<usize>>,
}

impl MemoryDisk {
    pub(super) fn file(&self, path: &Path) -> io::Result<MemoryFile> {
        self.files.lock().get(path).cloned().ok_or_else(|| io::ErrorKind::NotFound.into())
    }
}

impl Disk for MemoryDisk {
    fn create_dir(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn try_lock(&self, _: &Path) -> io::Result<Option<Arc<dyn Any + Send + Sync>>> {
        Ok(Some(Arc::new(())))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let files = self.files.lock();
        let inside = files.keys().filter(|path| path.parent() == Some(dir));
        Ok(inside.filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())).collect())
    }

    fn create(&self, path: &Path, length: u64, _: WritePath) -> io::Result<Arc<dyn File>> {
        let file = MemoryFile::default();
        file.0.write().length = length as usize;
        self.files.lock().insert(path.to_owned(), file.clone());
        Ok(Arc::new(file))
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(self.file(path)?))
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        self.file(path)?.stat()
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut files = self.files.lock();
        let file = files.remove(from).ok_or(io::ErrorKind::NotFound)?;
        files.insert(to.to_owned(), file);
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.files.lock().remove(path).map(drop).ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn sync_dir(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }
}

impl File for MemoryFile {
    fn write_at(&self, position: u64, parts: &mut [IoSlice<'_>]) -> io::Result<()> {
        let mut content = self.0.write();
        let mut start = position as usize;
        for part in parts {
            let end = start + part.len();
            if end > content.length {
                return Err(io::Error::other("write past the end of the file"));
            }
            if end > content.data.len() {
                content.data.resize(end, 0);
            }
            content.data[start..end].copy_from_slice(part);
            start = end;
        }
        Ok(())
    }

    fn read_at(&self, position: u64, bytes: &mut [u8]) -> io::Result<()> {
        let range = position as usize..position as usize + bytes.len();
        if range.end > self.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        bytes.copy_from_slice(&Arc::new(self.clone()).slice(range)?);
        Ok(())
    }

    fn sync(&self, _: Range<u64>) -> io::Result<()> {
        Ok(())
    }

    fn stat(&self) -> io::Result<Stat> {
        Ok(Stat { id: (0, Arc::as_ptr(&self.0).addr() as u64), length: self.len() as u64 })
    }

    fn map(&self) -> io::Result<Arc<dyn Mapping>> {
        Ok(Arc::new(self.clone()))
    }

    fn shrink(&self, length: u64) -> io::Result<()> {
        let mut content = self.0.write();
        content.length = length as usize;
        content.data.truncate(length as usize);
        Ok(())
    }

    fn data_end(&self) -> io::Result<u64> {
        Ok(self.0.read().data.len() as u64)
    }

    fn drop_cache(&self, _: Range<u64>) -> io::Result<()> {
        Ok(())
    }
}

impl Mapping for MemoryFile {
    fn len(&self) -> usize {
        self.0.read().length
    }

    fn slice(self: Arc<Self>, range: Range<usize>) -> io::Result<Bytes> {
        let content = self.0.read();
        assert!(range.end <= content.length, "slice outside the mapping");
        #[cfg(any(test, feature = "unstable-simulation"))]
        if content.unreadable.iter().any(|bad| bad.start < range.end && range.start < bad.end) {
            return Err(rustix::io::Errno::IO.into());
        }
        let written = content.data.len();
        let mut bytes = content.data[range.start.min(written)..range.end.min(written)].to_vec();
        bytes.resize(range.len(), 0);
        Ok(bytes.into())
    }
}
