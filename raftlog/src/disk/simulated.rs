//! A disk for tests: memory that knows what was synced, can fail any call, and can lose power.
//!
//! It is as unkind as Linux may be. A power cut keeps any subset of the unsynced sectors and
//! names. A failed sync loses its sectors for good but leaves them readable in the cache.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IoSlice};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use rand::{Rng, RngExt};

use super::memory::{Content, MemoryDisk, MemoryFile};
use super::{Disk, File, Mapping, Stat, WritePath};

const SECTOR_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Call {
    Create,
    Write,
    Sync,
    SyncDir,
    Rename,
    Remove,
    Shrink,
}

type Hook = Arc<dyn Fn(Call, &Path) -> io::Result<()> + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct SimulatedDisk(Arc<Device>);

#[derive(Default)]
struct Device {
    cache: MemoryDisk,
    durable_names: Mutex<BTreeMap<PathBuf, MemoryFile>>,
    inodes: Mutex<Vec<Inode>>,
    hook: Mutex<Option<Hook>>,
}

struct Inode {
    cached: MemoryFile,
    durable: Vec<u8>,
    dirty: BTreeSet<usize>,
}

fn copy_sector(from: &[u8], to: &mut Vec<u8>, sector: usize) {
    let range = sector * SECTOR_BYTES..((sector + 1) * SECTOR_BYTES).min(from.len());
    if !range.is_empty() {
        to.resize(to.len().max(range.end), 0);
        to[range.clone()].copy_from_slice(&from[range]);
    }
}

impl SimulatedDisk {
    /// Runs `hook` before every call that changes something. It may block, or fail the call.
    pub(crate) fn intercept(
        &self,
        hook: impl Fn(Call, &Path) -> io::Result<()> + Send + Sync + 'static,
    ) {
        *self.0.hook.lock() = Some(Arc::new(hook));
    }

    /// What a new process could find after the power failed now.
    pub(crate) fn after_power_cut(&self, rng: &mut impl Rng) -> Self {
        let (cached, durable) = (self.0.cache.files.lock(), self.0.durable_names.lock());
        let mut names = durable.clone();
        let same = |a: &MemoryFile, b: &MemoryFile| Arc::ptr_eq(&a.0, &b.0);
        for (path, file) in cached.iter().filter(|_| rng.random()) {
            // A rename is atomic: the file gains its new name and loses the old, or neither.
            names.retain(|_, other| !same(file, other));
            names.insert(path.clone(), file.clone());
        }
        let deleted = |path: &PathBuf, file: &MemoryFile| {
            !cached.contains_key(path) && !cached.values().any(|other| same(file, other))
        };
        names.retain(|path, file| !deleted(path, file) || rng.random());

        let survivor = Self::default();
        for (path, file) in names {
            let Content { data: cached, length, unreadable } = file.0.read().clone();
            let mut data = self.with_inode(&file, |inode| {
                let mut data = inode.durable.clone();
                for &sector in inode.dirty.iter().filter(|_| rng.random()) {
                    copy_sector(&cached, &mut data, sector);
                }
                data
            });
            data.truncate(length);
            let content = Content { data: data.clone(), length, unreadable };
            let file = MemoryFile(Arc::new(RwLock::new(content)));
            survivor.0.cache.files.lock().insert(path.clone(), file.clone());
            survivor.0.durable_names.lock().insert(path, file.clone());
            survivor.with_inode(&file, |inode| inode.durable = data);
        }
        survivor
    }

    /// Changes a file behind the log's back, in the cache and on the device.
    pub(crate) fn damage(&self, path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
        let file = self.0.cache.file(path).unwrap();
        change(&mut file.0.write().data);
        self.with_inode(&file, |inode| inode.durable = file.0.read().data.clone());
    }

    /// Makes every read of the sector that holds `position` fail, for as long as the file exists.
    pub(crate) fn spoil_sector(&self, path: &Path, position: usize) {
        let start = position - position % SECTOR_BYTES;
        self.0.cache.file(path).unwrap().0.write().unreadable.push(start..start + SECTOR_BYTES);
    }

    fn before(&self, call: Call, path: &Path) -> io::Result<()> {
        let hook = self.0.hook.lock().clone();
        hook.map_or(Ok(()), |hook| hook(call, path))
    }

    fn with_inode<T>(&self, file: &MemoryFile, action: impl FnOnce(&mut Inode) -> T) -> T {
        let mut inodes = self.0.inodes.lock();
        let known = inodes.iter().position(|inode| Arc::ptr_eq(&inode.cached.0, &file.0));
        let slot = known.unwrap_or_else(|| {
            inodes.push(Inode { cached: file.clone(), durable: vec![], dirty: BTreeSet::new() });
            inodes.len() - 1
        });
        action(&mut inodes[slot])
    }
}

impl Disk for SimulatedDisk {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.0.cache.create_dir(path)
    }

    fn try_lock(&self, path: &Path) -> io::Result<Option<Arc<dyn Any + Send + Sync>>> {
        self.0.cache.try_lock(path)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        self.0.cache.list(dir)
    }

    fn create(&self, path: &Path, length: u64, write_path: WritePath) -> io::Result<Arc<dyn File>> {
        self.before(Call::Create, path)?;
        self.0.cache.create(path, length, write_path)?;
        self.open(path)
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        let cached = self.0.cache.file(path)?;
        Ok(Arc::new(SimulatedFile { disk: self.clone(), path: path.to_owned(), cached }))
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        self.0.cache.stat(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.before(Call::Rename, from)?;
        self.0.cache.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.before(Call::Remove, path)?;
        self.0.cache.remove(path)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.before(Call::SyncDir, dir)?;
        let (cached, mut durable) = (self.0.cache.files.lock(), self.0.durable_names.lock());
        durable.retain(|path, _| path.parent() != Some(dir));
        durable.extend(cached.clone().into_iter().filter(|(path, _)| path.parent() == Some(dir)));
        Ok(())
    }
}

struct SimulatedFile {
    disk: SimulatedDisk,
    path: PathBuf,
    cached: MemoryFile,
}

fn sectors(range: Range<u64>) -> Range<usize> {
    range.start as usize / SECTOR_BYTES..(range.end as usize).div_ceil(SECTOR_BYTES)
}

impl File for SimulatedFile {
    fn write_at(&self, position: u64, parts: &mut [IoSlice<'_>]) -> io::Result<()> {
        self.disk.before(Call::Write, &self.path)?;
        let end = position + parts.iter().map(|part| part.len() as u64).sum::<u64>();
        self.disk.with_inode(&self.cached, |inode| {
            inode.dirty.extend(sectors(position..end));
            self.cached.write_at(position, parts)
        })
    }

    fn read_at(&self, position: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.cached.read_at(position, bytes)
    }

    /// Syncs `range` and no more, as `msync` does.
    fn sync(&self, range: Range<u64>) -> io::Result<()> {
        let result = self.disk.before(Call::Sync, &self.path);
        self.disk.with_inode(&self.cached, |inode| {
            for sector in sectors(range) {
                if inode.dirty.remove(&sector) && result.is_ok() {
                    copy_sector(&self.cached.0.read().data, &mut inode.durable, sector);
                }
            }
        });
        result
    }

    fn stat(&self) -> io::Result<Stat> {
        self.cached.stat()
    }

    fn map(&self) -> io::Result<Arc<dyn Mapping>> {
        self.cached.map()
    }

    fn shrink(&self, length: u64) -> io::Result<()> {
        self.disk.before(Call::Shrink, &self.path)?;
        self.cached.shrink(length)
    }

    fn data_end(&self) -> io::Result<u64> {
        self.cached.data_end()
    }

    fn drop_cache(&self, range: Range<u64>) -> io::Result<()> {
        self.disk.with_inode(&self.cached, |inode| {
            let cached = &mut self.cached.0.write().data;
            for (at, byte) in
                cached.iter_mut().enumerate().take(range.end as usize).skip(range.start as usize)
            {
                if !inode.dirty.contains(&(at / SECTOR_BYTES)) {
                    *byte = inode.durable.get(at).copied().unwrap_or(0);
                }
            }
        });
        Ok(())
    }
}
