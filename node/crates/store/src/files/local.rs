//! The archive's files on this node's disk.
//!
//! The folder may hold more than the state lists: a file that a leader is about to list, and garbage. It may also
//! hold less, since a file is listed once a majority has it. The shard fetches what is lacking.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;
use raftlog_core::{DataDir, Error, Result, Shelf, ShelvedFile};
use raftlog_state::archive::{Archive, Files};
use raftlog_state::stored::{ArchiveFile, FileId};

use crate::files::check_file;

pub const DIR: &str = "archive";

/// A method that touches the folder blocks.
pub struct LocalFiles {
    shelf: Shelf,
    /// The files that are here, and not known to be damaged.
    sound: Mutex<BTreeSet<FileId>>,
    holds: Mutex<Vec<Weak<Files>>>,
}

/// What [`LocalFiles::tidy`] has found.
pub struct Tidied {
    /// The files that every node should have, and that this one lacks.
    pub lacking: Vec<Arc<ArchiveFile>>,
    /// Some garbage is still held for a backup.
    pub has_garbage: bool,
}

impl LocalFiles {
    /// Changes nothing in the folder.
    pub fn inspect(root: &DataDir) -> Result<Self> {
        let files =
            Self { shelf: Shelf::new(root, DIR), sound: Mutex::default(), holds: Mutex::default() };
        *files.sound.lock() = files.list()?;
        Ok(files)
    }

    /// Deletes what a crash has left half written.
    pub fn open(root: &DataDir) -> Result<Self> {
        Shelf::new(root, DIR).recover()?;
        Self::inspect(root)
    }

    fn list(&self) -> Result<BTreeSet<FileId>> {
        Ok(self.shelf.list()?.iter().filter_map(|name| FileId::parse(name)).collect())
    }

    pub fn has(&self, id: FileId) -> bool {
        self.sound.lock().contains(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.sound.lock().is_empty()
    }

    /// Has the file fetched again. What is left of it is read until then.
    pub fn note_damage(&self, id: FileId) -> bool {
        self.sound.lock().remove(&id)
    }

    /// Stores a file durably. It fails as on a full disk if it would leave less than `kept_bytes` free.
    pub fn store(&self, id: FileId, content: &[u8], kept_bytes: u64) -> Result<()> {
        self.shelf.store(&id.to_string(), content, kept_bytes)?;
        self.sound.lock().insert(id);
        Ok(())
    }

    pub fn open_file(&self, id: FileId) -> Result<ShelvedFile> {
        let name = id.to_string();
        let needed_for = "the archive lists it".to_owned();
        self.shelf
            .open(&name)?
            .ok_or_else(|| Error::Missing { path: self.shelf.path(&name), needed_for })
    }

    /// The whole file, as the disk has it and not the page cache, and checked.
    pub fn read_checked(&self, file: &ArchiveFile) -> Result<Bytes> {
        let open = self.open_file(file.id())?;
        open.drop_cache()?;
        let content = open.read(0, file.bytes)?;
        open.drop_cache()?;
        check_file(file, &content).map(|()| content.into())
    }

    /// Whether the file is whole after all, as it is once an operator has put a good copy back.
    pub fn is_back(&self, file: &ArchiveFile) -> Result<bool> {
        match self.read_checked(file) {
            Err(error) if error.is_damage() => return Ok(false),
            read => read?,
        };
        self.sound.lock().insert(file.id());
        Ok(true)
    }

    /// None of these files is deleted while the result lives.
    pub fn hold(&self, files: Files) -> Arc<Files> {
        let held = Arc::new(files);
        self.holds.lock().push(Arc::downgrade(&held));
        held
    }

    /// Deletes the garbage, and notices files that someone else has deleted. The log must be flushed up to the
    /// archive's last change, so that this node can never go back to a state which lists the garbage.
    pub fn tidy(&self, archive: &Archive) -> Result<Tidied> {
        let expected = self.sound.lock().clone();
        let present = self.list()?;
        let holds = {
            let mut holds = self.holds.lock();
            holds.retain(|hold| hold.strong_count() > 0);
            Vec::from_iter(holds.iter().filter_map(Weak::upgrade))
        };
        let garbage = present.iter().filter(|&&id| archive.is_garbage(id));
        let (held, unheld): (Vec<FileId>, Vec<FileId>) =
            garbage.partition(|&id| holds.iter().any(|files| files.contains_key(id)));
        for id in expected.difference(&present).chain(&unheld) {
            self.sound.lock().remove(id);
        }
        self.shelf.remove(unheld.iter().map(FileId::to_string))?;
        let lacking = archive.on_disks().values().filter(|file| !self.has(file.id()));
        Ok(Tidied { lacking: lacking.cloned().collect(), has_garbage: !held.is_empty() })
    }
}
