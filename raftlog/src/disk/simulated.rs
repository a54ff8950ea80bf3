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

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use rand::{Rng, RngExt};

use super::memory::{Content, MemoryDisk, MemoryFile};
use super::{Disk, File, Mapping, Stat, WritePath};

const SECTOR_BYTES: usize = 512;

/// A call that changes something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// A file is created, with all its blocks.
    Create,
    /// Bytes go into a file's cache.
    Write,
    /// A range of a file is made durable.
    Sync,
    /// A directory's names are made durable.
    SyncDir,
    /// A file gets another name.
    Rename,
    /// A file is deleted.
    Remove,
    /// A file gives back its last blocks.
    Shrink,
}

type Hook = Arc<dyn Fn(Call, &Path) -> io::Result<()> + Send + Sync>;

/// Clones are the same disk.
#[derive(Clone, Default)]
pub struct SimulatedDisk(Arc<Device>);

#[derive(Default)]
struct Device {
    cache: MemoryDisk,
    durable_names: Mutex<BTreeMap<PathBuf, MemoryFile>>,
    /// By the address of the cached content. An inode keeps that content, so its address is not reused.
    inodes: Mutex<BTreeMap<usize, Inode>>,
    hook: Mutex<Option<Hook>>,
    read_hook: Mutex<Option<Arc<dyn Fn() + Send + Sync>>>,
    /// `None` if it has no size.
    capacity_bytes: Mutex<Option<u64>>,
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
    pub fn intercept(&self, hook: impl Fn(Call, &Path) -> io::Result<()> + Send + Sync + 'static) {
        *self.0.hook.lock() = Some(Arc::new(hook));
    }

    /// Runs `hook` before every look-up and read. It may block.
    pub fn intercept_reads(&self, hook: impl Fn() + Send + Sync + 'static) {
        *self.0.read_hook.lock() = Some(Arc::new(hook));
    }

    /// Every file, and its length without the zeros at its end.
    pub fn files(&self) -> Vec<(PathBuf, usize)> {
        let files = self.0.cache.files.lock();
        let length =
            |data: &[u8]| data.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        files.iter().map(|(path, file)| (path.clone(), length(&file.0.read().data))).collect()
    }

    /// Sets its size so that this much is free now. With `None` it has no size.
    pub fn leave_free(&self, bytes: Option<u64>) {
        *self.0.capacity_bytes.lock() = bytes.map(|bytes| bytes + self.used_bytes());
    }

    /// Deletes a file behind the log's back.
    pub fn delete(&self, path: &Path) {
        self.0.cache.files.lock().remove(path);
        self.0.durable_names.lock().remove(path);
    }

    /// What a new process could find after the power failed now.
    pub fn after_power_cut(&self, rng: &mut impl Rng) -> Self {
        let cached = self.0.cache.files.lock();
        let durable = self.0.durable_names.lock();
        let mut names = durable.clone();
        let same = |file: &MemoryFile, other: &MemoryFile| Arc::ptr_eq(&file.0, &other.0);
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
        *survivor.0.capacity_bytes.lock() = *self.0.capacity_bytes.lock();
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
    pub fn damage(&self, path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
        let file = self.0.cache.file(path).unwrap();
        change(&mut file.0.write().data);
        self.with_inode(&file, |inode| inode.durable = file.0.read().data.clone());
    }

    /// Flips bits of one byte on the device and, unless `is_hidden_by_cache`, in the cache.
    pub fn flip(&self, path: &Path, position: usize, bits: u8, is_hidden_by_cache: bool) {
        let file = self.0.cache.file(path).unwrap();
        self.with_inode(&file, |inode| inode.durable.get_mut(position).map(|byte| *byte ^= bits));
        if !is_hidden_by_cache {
            file.0.write().data[position] ^= bits;
        }
    }

    /// Makes every read of the sector that holds `position` fail, for as long as the file exists.
    pub fn spoil_sector(&self, path: &Path, position: usize) {
        let start = position - position % SECTOR_BYTES;
        self.0.cache.file(path).unwrap().0.write().unreadable.push(start..start + SECTOR_BYTES);
    }

    fn before(&self, call: Call, path: &Path) -> io::Result<()> {
        let hook = self.0.hook.lock().clone();
        hook.map_or(Ok(()), |hook| hook(call, path))
    }

    fn before_reading(&self) {
        let hook = self.0.read_hook.lock().clone();
        hook.inspect(|hook| hook());
    }

    fn used_bytes(&self) -> u64 {
        self.0.cache.files.lock().values().map(|file| file.len() as u64).sum()
    }

    fn with_inode<T>(&self, file: &MemoryFile, action: impl FnOnce(&mut Inode) -> T) -> T {
        let new = || Inode { cached: file.clone(), durable: vec![], dirty: BTreeSet::new() };
        action(self.0.inodes.lock().entry(Arc::as_ptr(&file.0).addr()).or_insert_with(new))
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
        self.before_reading();
        // A directory is there once it has a file.
        let name_in_dir =
            |path: &PathBuf| Some(path.strip_prefix(dir).ok()?.iter().next()?.to_str()?.to_owned());
        let mut names = Vec::from_iter(self.0.cache.files.lock().keys().filter_map(name_in_dir));
        names.dedup();
        Ok(names)
    }

    fn create(&self, path: &Path, length: u64, write_path: WritePath) -> io::Result<Arc<dyn File>> {
        self.before(Call::Create, path)?;
        if self.free_bytes(path)?.is_some_and(|free_bytes| free_bytes < length) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.0.cache.create(path, length, write_path)?;
        SimulatedFile::open(self, path)
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        self.before_reading();
        SimulatedFile::open(self, path)
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        self.before_reading();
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
        let cached = self.0.cache.files.lock();
        let mut durable = self.0.durable_names.lock();
        durable.retain(|path, _| path.parent() != Some(dir));
        let inside = cached.iter().filter(|(path, _)| path.parent() == Some(dir));
        durable.extend(inside.map(|(path, file)| (path.clone(), file.clone())));
        self.0.inodes.lock().retain(|_, inode| Arc::strong_count(&inode.cached.0) > 1);
        Ok(())
    }

    fn free_bytes(&self, _: &Path) -> io::Result<Option<u64>> {
        Ok(self.0.capacity_bytes.lock().map(|bytes| bytes.saturating_sub(self.used_bytes())))
    }
}

#[derive(Clone)]
struct SimulatedFile {
    disk: SimulatedDisk,
    path: PathBuf,
    cached: MemoryFile,
}

impl SimulatedFile {
    fn open(disk: &SimulatedDisk, path: &Path) -> io::Result<Arc<dyn File>> {
        let cached = disk.0.cache.file(path)?;
        Ok(Arc::new(Self { disk: disk.clone(), path: path.to_owned(), cached }))
    }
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
        self.disk.before_reading();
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
        Ok(Arc::new(self.clone()))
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
            let start = range.start as usize;
            let end = cached.len().min(range.end as usize);
            inode.durable.resize(inode.durable.len().max(end), 0);
            let is_clean = |sector: &usize| !inode.dirty.contains(sector);
            for sector in sectors(range.start..end as u64).filter(is_clean) {
                let part = start.max(sector * SECTOR_BYTES)..end.min((sector + 1) * SECTOR_BYTES);
                if !part.is_empty() {
                    cached[part.clone()].copy_from_slice(&inode.durable[part]);
                }
            }
        });
        Ok(())
    }
}

impl Mapping for SimulatedFile {
    fn len(&self) -> usize {
        self.cached.len()
    }

    fn slice(self: Arc<Self>, range: Range<usize>) -> io::Result<Bytes> {
        self.disk.before_reading();
        Arc::new(self.cached.clone()).slice(range)
    }
}
