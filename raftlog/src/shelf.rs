//! A folder of large files that never change.
//!
//! They are read with plain reads and not through mappings, because there may be more of them than a process can
//! map, and a deleted one must give its space back at once.

use std::io::IoSlice;
use std::path::PathBuf;
use std::sync::Arc;

use crate::data_dir::DRAFT_SUFFIX;
use crate::disk::{File, WritePath};
use crate::error::{During, if_present};
use crate::{DataDir, Result};

/// A file is synced in parts of this size, so that a flush of the log never waits behind much more.
const SYNC_BYTES: usize = 4 << 20;

/// The folder. Every method but [`Shelf::path`] blocks.
pub struct Shelf(DataDir);

/// An open file of a [`Shelf`]. Every method blocks.
pub struct ShelvedFile {
    file: Arc<dyn File>,
    path: PathBuf,
}

impl Shelf {
    /// The folder of that name in `root`. It is made when the first file is stored.
    pub fn new(root: &DataDir, name: &str) -> Self {
        Self(root.existing_child(name))
    }

    /// Where a file of this name is, for messages.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path(name)
    }

    /// The names of the files that are whole, sorted.
    pub fn list(&self) -> Result<Vec<String>> {
        let mut names = self.0.list()?;
        names.retain(|name| !name.ends_with(DRAFT_SUFFIX));
        Ok(names)
    }

    /// Deletes what a crash has left half written, and makes the rest durable. No file may be being stored.
    pub fn recover(&self) -> Result<()> {
        let names = self.0.list()?;
        let mut drafts = names.iter().filter(|name| name.ends_with(DRAFT_SUFFIX));
        drafts.try_for_each(|name| self.0.remove(name))?;
        if names.is_empty() { Ok(()) } else { self.0.sync() }
    }

    /// Stores a file durably, in the place of any of that name. It fails as on a full disk if it would leave less
    /// than `kept_bytes` free.
    pub fn store(&self, name: &str, content: &[u8], kept_bytes: u64) -> Result<()> {
        self.0.create()?;
        self.0.check_room(content.len() as u64, kept_bytes)?;
        let draft = format!("{name}{DRAFT_SUFFIX}");
        match self.write(&draft, content).and_then(|()| self.0.rename(&draft, name)) {
            Err(error) if error.is_disk_full() => self.0.remove(&draft).and(Err(error)),
            written => written.and_then(|()| self.0.sync()),
        }
    }

    fn write(&self, name: &str, content: &[u8]) -> Result<()> {
        let path = self.path(name);
        let file = self.0.disk().create(&path, content.len() as u64, WritePath::Pwrite);
        let file = file.during("create", &path)?;
        for (position, part) in (0..).step_by(SYNC_BYTES).zip(content.chunks(SYNC_BYTES)) {
            file.write_at(position, &mut [IoSlice::new(part)]).during("write", &path)?;
            file.sync(position..position + part.len() as u64).during("sync", &path)?;
        }
        Ok(())
    }

    /// `None` if there is no such file.
    pub fn open(&self, name: &str) -> Result<Option<ShelvedFile>> {
        let path = self.path(name);
        let file = if_present(self.0.disk().open(&path)).reading(&path, 0)?;
        Ok(file.map(|file| ShelvedFile { file, path }))
    }

    /// Deletes these files durably, as far as they are there.
    pub fn remove(&self, names: impl IntoIterator<Item = String>) -> Result<()> {
        let mut names = names.into_iter().peekable();
        if names.peek().is_none() {
            return Ok(());
        }
        names.try_for_each(|name| self.0.remove(&name))?;
        self.0.create()?;
        self.0.sync()
    }
}

impl ShelvedFile {
    /// The file's size.
    pub fn bytes(&self) -> Result<u64> {
        Ok(self.file.stat().reading(&self.path, 0)?.length)
    }

    /// So many bytes. A file that ends before them is damaged.
    pub fn read(&self, position: u32, length: u32) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.file.read_at(position.into(), &mut bytes).reading(&self.path, position as usize)?;
        Ok(bytes)
    }

    /// Gives the file's cached pages back, so that the next read sees the disk.
    pub fn drop_cache(&self) -> Result<()> {
        self.file.drop_cache(0..self.bytes()?).during("drop the cache of", &self.path)
    }
}
