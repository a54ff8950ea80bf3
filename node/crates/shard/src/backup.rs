//! Reads a backup out of a running shard: the archive's files, the snapshot, and the log from there to a committed
//! entry.
//!
//! The files must be those that the state lists after that entry. A bucket may take days to read, and no node can keep
//! its log for that long, or keep the leader from deleting an object. So most files are sent first, with nothing held.
//! Only then is the log pinned, and the few files that are new by then are sent. If one of those has gone, the log is
//! pinned again. A file that was sent and is no longer listed is garbage to the restored node.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use raftlog_core::{Entry, LogIndex};
use raftlog_runtime::error::Error;
use raftlog_state::archive::Archive;
use raftlog_state::stored::{ArchiveFile, FileId};
use raftlog_store::backup::Writer;
use raftlog_store::snapshot::Pinned;
use raftlog_store::unreadable::Unreadable;

use crate::Shard;

const CHUNK_BYTES: usize = 1 << 20;
/// The log is pinned once the files that are left take no more than so many segments, or after so many attempts.
const PINNED_SEGMENTS: u64 = 4;
const MAX_UNPINNED_ROUNDS: usize = 3;

/// A backup that is being read out. The segments that it covers stay on the disk until it is dropped.
pub struct Backup {
    shard: Arc<Shard>,
    /// `None` once the file is complete.
    writer: Option<Writer>,
    /// The files that have yet to be sent, and what is left of the one that is being sent.
    files: Vec<Arc<ArchiveFile>>,
    current: (FileId, Bytes),
    sent: BTreeSet<FileId>,
    unpinned_rounds: usize,
    log: Option<Rest>,
    pub estimated_bytes: u64,
}

/// What has yet to be written of the snapshot and the log.
struct Rest {
    pinned: Pinned,
    next: LogIndex,
}

impl Shard {
    /// Covers at least what has been applied here by now.
    pub async fn begin_backup(self: &Arc<Self>) -> Result<Backup, Error> {
        let pinned = self.pin().await?;
        let sizes = pinned.archive.sizes();
        let log_bytes = pinned.snapshot.len() as u64 + pinned.log.bytes_from(pinned.start);
        // Read last, so that nothing in the backup is of a later version.
        let version = self.state().version();
        let mut backup = Backup {
            shard: self.clone(),
            writer: Some(Writer::new(self.peers.cluster_id.as_str(), version)),
            files: Vec::new(),
            current: Default::default(),
            sent: BTreeSet::new(),
            unpinned_rounds: 0,
            log: None,
            estimated_bytes: log_bytes + sizes.local_bytes + sizes.bucket_bytes,
        };
        backup.go_on_from(pinned);
        Ok(backup)
    }

    async fn pin(&self) -> Result<Pinned, Error> {
        let store = self.store.clone();
        let pinned = self.env().blocking(move || store.pin_snapshot()).await;
        pinned.map_err(|error| Error::BackupFailed(format!("{error:#}")))
    }

    async fn repaired_entry(&self, index: LogIndex) -> Option<Entry> {
        self.repairer.repair(index).await.ok()?;
        self.storage.blocking(move |storage| storage.entry(index)).await.ok()?
    }

    /// A whole file, checked. `None` if it has been replaced, and is gone.
    async fn whole_file(self: &Arc<Self>, file: ArchiveFile) -> Result<Option<Bytes>, Error> {
        let id = file.id();
        loop {
            let store = self.store.clone();
            let read = if file.is_in_bucket() && !store.files.has(id) {
                self.read_whole_object(file).await.map_err(|error| Unreadable::Object(id, error))
            } else {
                let read = self.env().blocking(move || store.files.read_checked(&file)).await;
                read.map_err(|error| Unreadable::File(id, error))
            };
            match read {
                Ok(content) => return Ok(Some(content)),
                Err(_) if self.state().archive.get(id).is_none() => return Ok(None),
                Err(unreadable) => {
                    self.store.note_trouble(&unreadable);
                    self.repair(unreadable).await?;
                }
            }
        }
    }
}

impl Backup {
    /// The next piece of the file, or `None` after its end.
    pub async fn next_chunk(&mut self) -> Result<Option<Bytes>, Error> {
        let Some(mut writer) = self.writer.take() else { return Ok(None) };
        let mut rest = loop {
            let (id, content) = &mut self.current;
            if !content.is_empty() {
                writer.file(*id, content.split_to(CHUNK_BYTES.min(content.len())));
                return Ok(Some(self.writer.insert(writer).take()));
            } else if let Some(file) = self.files.pop() {
                self.begin_file(*file).await?;
            } else if let Some(rest) = self.log.take() {
                break rest;
            } else {
                let pinned = self.shard.pin().await?;
                self.go_on_from(pinned);
            }
        };
        let fill = move || (rest.fill(&mut writer), rest, writer);
        let (filled, mut rest, mut writer) = self.shard.env().blocking(fill).await;
        let is_complete = match filled {
            Ok(is_complete) => is_complete,
            Err(error) => {
                let repaired = self.shard.repaired_entry(rest.next).await;
                rest.add(&mut writer, repaired.ok_or(Error::ReadFailed(error.into()))?);
                false
            }
        };
        let chunk = writer.take();
        if !is_complete {
            self.writer = Some(writer);
            self.log = Some(rest);
        }
        Ok(Some(chunk))
    }

    /// Plans the files that have not been sent, and keeps the pin if those are few.
    fn go_on_from(&mut self, pinned: Pinned) {
        self.files = self.unsent_in(&pinned.archive);
        let bytes: u64 = self.files.iter().map(|file| u64::from(file.bytes)).sum();
        let are_few = bytes <= PINNED_SEGMENTS * self.shard.storage.log.segment_bytes();
        if are_few || self.unpinned_rounds >= MAX_UNPINNED_ROUNDS {
            self.log = Some(Rest { next: pinned.start, pinned });
        } else {
            self.unpinned_rounds += 1;
        }
    }

    /// The next to send comes last. Small objects are the first to be replaced, and local files are held.
    fn unsent_in(&self, archive: &Archive) -> Vec<Arc<ArchiveFile>> {
        let files = archive.files().filter(|file| !self.sent.contains(&file.id()));
        let mut files = Vec::from_iter(files.cloned());
        files.sort_by_key(|file| (file.is_in_bucket(), u32::MAX - file.bytes));
        files
    }

    async fn begin_file(&mut self, file: ArchiveFile) -> Result<(), Error> {
        match self.shard.whole_file(file).await? {
            Some(content) => {
                self.sent.insert(file.id());
                self.current = (file.id(), content);
            }
            None => self.log = None,
        }
        Ok(())
    }
}

impl Rest {
    /// Writes about one chunk, and returns whether that completed the file. Blocks.
    fn fill(&mut self, writer: &mut Writer) -> raftlog_core::Result<bool> {
        while writer.len() < CHUNK_BYTES {
            let snapshot = &mut self.pinned.snapshot;
            if !snapshot.is_empty() {
                writer.snapshot(snapshot.split_to(CHUNK_BYTES.min(snapshot.len())));
            } else if Some(self.next) <= self.pinned.last {
                // The entry is absent only if the log was cut meanwhile, as the async mode can do.
                let entry = self.pinned.log.read(self.next)?.ok_or(raftlog_core::Error::Closed)?;
                self.add(writer, entry);
            } else {
                writer.end();
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn add(&mut self, writer: &mut Writer, entry: Entry) {
        writer.entry(entry);
        self.next = self.next.next();
    }
}
