//! A locked data directory, and the small files in it that are replaced whole.
//!
//! A small file is never changed in place. Its new content is written to a draft, synced, and renamed
//! over the old file, so a crash leaves the old content or the new.

use std::any::Any;
use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::disk::{Disk, Mapping, MemoryDisk, OsDisk, Stat, WritePath};
use crate::envelope::ENVELOPE_BYTES;
use crate::error::{During, if_present};
use crate::{Error, Format, Result};

/// Ends the name of a file that is being written and has not yet replaced its namesake.
pub(crate) const DRAFT_SUFFIX: &str = ".draft";

/// A data directory, or a directory inside it. The lock is held until the last clone is dropped.
///
/// Every method but [`DataDir::path`] blocks.
#[derive(Clone)]
pub struct DataDir {
    disk: Arc<dyn Disk>,
    path: PathBuf,
    lock: Arc<Lock>,
    /// How each file began when it was first loaded or last stored. An envelope has the checksum of
    /// the whole file, so it tells whether someone else has replaced the file. `None` during a store.
    envelopes: Arc<Mutex<HashMap<PathBuf, Option<Envelope>>>>,
}

type Envelope = [u8; ENVELOPE_BYTES];

struct Lock {
    path: PathBuf,
    /// The file that is locked. `None` on a disk that needs no file for it.
    file: Option<Stat>,
    _held: Arc<dyn Any + Send + Sync>,
}

impl DataDir {
    /// Creates the directory if need be, and locks it against other processes.
    pub fn open(path: &Path) -> Result<Self> {
        Self::on(Arc::<OsDisk>::default(), path)
    }

    /// An empty directory that lives in memory and dies with the process.
    pub fn in_memory() -> Self {
        let lock = Arc::new(Lock { path: "memory/lock".into(), file: None, _held: Arc::new(()) });
        Self {
            disk: Arc::<MemoryDisk>::default(),
            path: "memory".into(),
            lock,
            envelopes: Arc::default(),
        }
    }

    pub(crate) fn on(disk: Arc<dyn Disk>, path: &Path) -> Result<Self> {
        disk.create_dir(path).during("create the folder", path)?;
        let lock_path = path.join("lock");
        let held = disk.try_lock(&lock_path).during("lock", &lock_path)?;
        let _held = held.ok_or_else(|| Error::Locked { path: path.to_owned() })?;
        let file = if_present(disk.stat(&lock_path)).during("look up", &lock_path)?;
        let lock = Arc::new(Lock { path: lock_path, file, _held });
        Ok(Self { disk, path: path.to_owned(), lock, envelopes: Arc::default() })
    }

    /// A directory inside this one, created if need be.
    pub fn child(&self, name: &str) -> Result<Self> {
        let child = self.existing_child(name);
        child.create()?;
        Ok(child)
    }

    pub(crate) fn create(&self) -> Result<()> {
        self.disk.create_dir(&self.path).during("create the folder", &self.path)
    }

    /// A directory inside this one, which is not created if it is missing.
    pub fn existing_child(&self, name: &str) -> Self {
        Self { path: self.path.join(name), ..self.clone() }
    }

    /// Where a file of this name is, for messages.
    pub fn path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// The names in this directory, sorted. Names that are not UTF-8 are not ours, and are left out.
    pub fn list(&self) -> Result<Vec<String>> {
        let names = if_present(self.disk.list(&self.path)).during("list", &self.path)?;
        let mut names = names.unwrap_or_default();
        names.sort_unstable();
        Ok(names)
    }

    /// Fails if a file that was loaded or stored has since been deleted, or replaced by another.
    pub fn require(&self, name: &str) -> Result<()> {
        let path = self.path(name);
        let expected = || self.envelopes.lock().get(&path).copied().flatten();
        let before = expected();
        let file = if_present(self.disk.open(&path)).reading(&path, 0)?;
        let file = file.ok_or_else(|| Error::vanished(&path))?;
        let mut found = Envelope::default();
        file.read_at(0, &mut found).reading(&path, 0)?;
        // If a store has come in between, the next call will tell.
        if before.is_some_and(|before| before != found) && expected() == before {
            return Err(Error::vanished(&path));
        }
        Ok(())
    }

    /// Reads and checks a file that [`DataDir::store`] wrote. `None` if there is no such file.
    pub fn load(&self, name: &str, format: Format) -> Result<Option<Bytes>> {
        let Some(mapping) = self.map(name)? else { return Ok(None) };
        let path = self.path(name);
        let bytes = mapping.clone().slice(0..mapping.len()).reading(&path, 0)?;
        let payload = Bytes::copy_from_slice(format.unwrap(&bytes, &path)?);
        self.envelopes.lock().entry(path).or_insert(bytes.first_chunk().copied());
        Ok(Some(payload))
    }

    /// Replaces a file durably. A crash at any point leaves the old content or the new.
    pub fn store(&self, name: &str, format: Format, payload: &[u8]) -> Result<()> {
        let content = format.wrap(payload);
        self.envelopes.lock().insert(self.path(name), None);
        self.replace(name, &content)?;
        self.envelopes.lock().insert(self.path(name), content.first_chunk().copied());
        Ok(())
    }

    /// Deletes a file, if it is there.
    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.path(name);
        self.envelopes.lock().remove(&path);
        if_present(self.disk.remove(&path)).during("delete", &path).map(drop)
    }

    /// Makes the creations, renames and deletions so far durable.
    pub fn sync(&self) -> Result<()> {
        self.disk.sync_dir(&self.path).during("sync the folder", &self.path)
    }

    /// The space left on its file system. `None` in memory.
    pub fn free_bytes(&self) -> Result<Option<u64>> {
        let free_bytes = if_present(self.disk.free_bytes(&self.path));
        let free_bytes = free_bytes.during("find the free space in", &self.path)?;
        free_bytes.ok_or_else(|| Error::vanished(&self.path))
    }

    /// Fails as a full disk does, if taking `bytes` would leave less than `kept_bytes` free.
    pub fn check_room(&self, bytes: u64, kept_bytes: u64) -> Result<()> {
        let needed_bytes = kept_bytes.saturating_add(bytes);
        if kept_bytes > 0 && self.free_bytes()?.is_some_and(|free| free < needed_bytes) {
            let cause =
                io::Error::new(io::ErrorKind::StorageFull, "the rest of the disk is reserved");
            return Err(cause).during("allocate a file in", &self.path);
        }
        Ok(())
    }

    /// Fails if the lock no longer keeps other processes out: its file has been deleted, or the
    /// whole directory has been moved, replaced or mounted over.
    pub(crate) fn check_lock(&self) -> Result<()> {
        let Lock { path, file, .. } = &*self.lock;
        let found = if_present(self.disk.stat(path)).during("look up", path)?;
        if found.map(|stat| stat.id) == file.map(|stat| stat.id) {
            Ok(())
        } else {
            // Not damage, since the next start makes a new one.
            Err(io::Error::other("it was deleted or replaced while in use")).during("keep", path)
        }
    }

    /// `None` if there is no such file.
    pub(crate) fn stat(&self, name: &str) -> Result<Option<Stat>> {
        let path = self.path(name);
        if_present(self.disk.stat(&path)).during("look up", &path)
    }

    pub(crate) fn replace(&self, name: &str, content: &[u8]) -> Result<()> {
        let draft = format!("{name}{DRAFT_SUFFIX}");
        let path = self.path(&draft);
        let length = content.len() as u64;
        let file = self.disk.create(&path, length, WritePath::Pwrite).during("create", &path)?;
        file.write_at(0, &mut [IoSlice::new(content)]).during("write", &path)?;
        file.sync(0..length).during("sync", &path)?;
        self.rename(&draft, name)?;
        self.sync()
    }

    /// Puts one file in the place of another, durably. That takes no space. Blocks.
    pub fn move_over(&self, from: &str, to: &str) -> Result<()> {
        self.envelopes.lock().insert(self.path(to), None);
        self.rename(from, to)?;
        let envelope = self.envelopes.lock().remove(&self.path(from)).flatten();
        self.envelopes.lock().insert(self.path(to), envelope);
        self.sync()
    }

    pub(crate) fn rename(&self, from: &str, to: &str) -> Result<()> {
        let from = self.path(from);
        self.disk.rename(&from, &self.path(to)).during("rename", &from)
    }

    /// Maps the whole of a file that will not change. Its pages are read when they are sliced.
    pub(crate) fn map(&self, name: &str) -> Result<Option<Arc<dyn Mapping>>> {
        let path = self.path(name);
        let file = if_present(self.disk.open(&path)).reading(&path, 0)?;
        file.map(|file| file.map().during("map", &path)).transpose()
    }

    pub(crate) fn disk(&self) -> &dyn Disk {
        &*self.disk
    }
}

#[cfg(any(test, feature = "unstable-simulation"))]
impl crate::disk::simulated::SimulatedDisk {
    /// A data directory on this disk.
    pub fn open_data_dir(&self, path: &Path) -> Result<DataDir> {
        DataDir::on(Arc::new(self.clone()), path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT: Format = Format { magic: *b"TESTFILE", version: 1 };

    #[test]
    fn a_dir_opens_only_once_at_a_time() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("not/yet/there");
        let child = DataDir::open(&path).unwrap().child("inside").unwrap();
        assert!(matches!(DataDir::open(&path), Err(Error::Locked { .. })));
        drop(child);
        DataDir::open(&path).unwrap();
    }

    #[test]
    fn a_load_returns_what_was_stored_last() {
        let root = tempfile::tempdir().unwrap();
        let dir = DataDir::open(root.path()).unwrap();
        assert_eq!(dir.load("file", FORMAT).unwrap(), None);
        dir.store("file", FORMAT, b"one").unwrap();
        dir.store("file", FORMAT, b"two").unwrap();
        assert_eq!(dir.load("file", FORMAT).unwrap().unwrap(), &b"two"[..]);
    }

    #[test]
    fn an_emptied_file_is_damaged_and_not_absent() {
        let root = tempfile::tempdir().unwrap();
        let dir = DataDir::open(root.path()).unwrap();
        dir.store("file", FORMAT, b"one").unwrap();
        std::fs::write(dir.path("file"), b"").unwrap();
        assert!(matches!(dir.load("file", FORMAT), Err(Error::Damaged { .. })));
    }
}
