//! The seam's implementation on Linux.

use std::any::Any;
use std::fs::{self, DirBuilder, OpenOptions, TryLockError};
use std::io::{self, IoSlice};
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Advice, FallocateFlags, SeekFrom};
use rustix::io::Errno;

use super::mapped_files::MappedFiles;
use super::mapping::WriteMapping;
use super::{Disk, File, Mapping, Stat, WritePath};
use crate::error::if_present;

/// The kernel drops only whole folios from its cache, and none is larger than this.
const LARGEST_FOLIO_BYTES: u64 = 2 << 20;

#[derive(Default)]
pub(crate) struct OsDisk {
    mapped: Arc<MappedFiles>,
}

fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    options
}

impl Disk for OsDisk {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        let path = std::path::absolute(path)?;
        let missing = path.ancestors().take_while(|dir| !dir.is_dir()).count();
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        path.ancestors().skip(1).take(missing).try_for_each(|parent| self.sync_dir(parent))
    }

    fn try_lock(&self, path: &Path) -> io::Result<Option<Arc<dyn Any + Send + Sync>>> {
        let file = private_file().create(true).open(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Arc::new(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(dir)? {
            names.extend(entry?.file_name().into_string());
        }
        Ok(names)
    }

    fn create(&self, path: &Path, length: u64, write_path: WritePath) -> io::Result<Arc<dyn File>> {
        if_present(self.remove(path))?;
        let file = private_file().create_new(true).open(path)?;
        if let Err(error) = allocate(&file, length) {
            // A failed allocation keeps the blocks that it did get.
            fs::remove_file(path)?;
            return Err(error);
        }
        let mapping = match write_path {
            WritePath::Pwrite => None,
            WritePath::Mmap => Some(WriteMapping::new(&file)?),
        };
        Ok(Arc::new(OsFile { file, mapping, path: path.to_owned(), mapped: self.mapped.clone() }))
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(OsFile {
            file: private_file().open(path)?,
            mapping: None,
            path: path.to_owned(),
            mapped: self.mapped.clone(),
        }))
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        fs::metadata(path).map(stat_of)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.mapped.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.mapped.remove(path)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        fs::File::open(dir)?.sync_all()
    }

    fn free_bytes(&self, dir: &Path) -> io::Result<Option<u64>> {
        let space = rustix::fs::statvfs(dir)?;
        Ok(Some(space.f_bavail.saturating_mul(space.f_frsize)))
    }
}

fn stat_of(metadata: fs::Metadata) -> Stat {
    Stat { id: (metadata.dev(), metadata.ino()), length: metadata.len() }
}

/// Reserves real blocks, so that a full disk is an error now and never a SIGBUS later.
fn allocate(mut file: &fs::File, length: u64) -> io::Result<()> {
    let reserve = || rustix::fs::fallocate(file, FallocateFlags::empty(), 0, length);
    match rustix::io::retry_on_intr(reserve) {
        Err(Errno::OPNOTSUPP) => {
            io::copy(&mut io::Read::take(io::repeat(0), length), &mut file).map(drop)
        }
        other => Ok(other?),
    }
}

struct OsFile {
    file: fs::File,
    mapping: Option<WriteMapping>,
    /// The name that the file had when it was opened.
    path: PathBuf,
    mapped: Arc<MappedFiles>,
}

impl File for OsFile {
    fn write_at(&self, mut position: u64, mut parts: &mut [IoSlice<'_>]) -> io::Result<()> {
        if let Some(mapping) = &self.mapping {
            // A store into a page that is half written reads that page first if it was evicted, and
            // a bad sector would then raise SIGBUS. Read here, it is an error.
            self.read_at(position.saturating_sub(1), &mut [0])?;
            return mapping.write_at(position as usize, parts);
        }
        // This drops empty parts at the front, for which a write of nothing would be an error.
        IoSlice::advance_slices(&mut parts, 0);
        while !parts.is_empty() {
            let write = || rustix::io::pwritev(&self.file, parts, position);
            let written = rustix::io::retry_on_intr(write)?;
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            position += written as u64;
            IoSlice::advance_slices(&mut parts, written);
        }
        Ok(())
    }

    fn read_at(&self, position: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(bytes, position)
    }

    fn sync(&self, range: Range<u64>) -> io::Result<()> {
        match &self.mapping {
            Some(mapping) => mapping.sync(range.start as usize..range.end as usize),
            None => self.file.sync_data(),
        }
    }

    fn stat(&self) -> io::Result<Stat> {
        self.file.metadata().map(stat_of)
    }

    fn map(&self) -> io::Result<Arc<dyn Mapping>> {
        self.mapped.map(&self.file, &self.path)
    }

    fn shrink(&self, length: u64) -> io::Result<()> {
        self.file.set_len(length)
    }

    fn data_end(&self) -> io::Result<u64> {
        let mut end = 0;
        loop {
            match rustix::fs::seek(&self.file, SeekFrom::Data(end)) {
                Ok(data) => end = rustix::fs::seek(&self.file, SeekFrom::Hole(data))?,
                Err(Errno::NXIO) => return Ok(end),
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn drop_cache(&self, range: Range<u64>) -> io::Result<()> {
        let start = range.start - range.start % LARGEST_FOLIO_BYTES;
        let length = NonZeroU64::new(range.end.next_multiple_of(LARGEST_FOLIO_BYTES) - start);
        Ok(rustix::fs::fadvise(&self.file, start, length, Advice::DontNeed)?)
    }
}
