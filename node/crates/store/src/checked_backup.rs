//! Reads a backup, and checks that it has each file of the archive that its last state lists.
//!
//! The files come before the snapshot and the log, so that is known only at the end. The backup may
//! also have files that were replaced while it ran. Those do no harm.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use prost::Message;
use raftlog_state::stored::{Checkpoint, FileId};

use crate::backup::{Part, Reader};
use crate::replay::describe_file;
use crate::shortfall::Shortfall;
use crate::snapshot::MAX_SNAPSHOT_BYTES;

pub struct CheckedReader<R> {
    reader: Reader<R>,
    /// The size and the checksum of each file so far.
    files: BTreeMap<FileId, (u64, u32)>,
    snapshot: Vec<u8>,
    /// `None` until the snapshot is whole.
    log: Option<Shortfall>,
}

impl<R: Read> CheckedReader<R> {
    /// The backup must be of a cluster version that this build knows.
    pub fn new(reader: Reader<R>) -> Self {
        Self { reader, files: BTreeMap::new(), snapshot: Vec::new(), log: None }
    }

    /// As [`Reader::next_part`].
    pub fn next_part(&mut self) -> Result<Option<Part>> {
        let part = self.reader.next_part()?;
        match &part {
            Some(Part::File(id, piece)) if self.log.is_none() && self.snapshot.is_empty() => {
                let (bytes, checksum) = self.files.entry(*id).or_default();
                *bytes += piece.len() as u64;
                *checksum = crc32c::crc32c_append(*checksum, piece);
            }
            Some(Part::Snapshot(piece)) if self.log.is_none() => {
                self.snapshot.extend_from_slice(piece);
                ensure!(
                    self.snapshot.len() <= MAX_SNAPSHOT_BYTES,
                    "the backup's snapshot is too large"
                );
            }
            Some(Part::Entry(entry)) => {
                let log = self.take_log()?;
                self.log.insert(log).add(entry)?;
            }
            Some(_) => bail!("the backup's parts are out of order"),
            None => {}
        }
        Ok(part)
    }

    /// Call this after the last part. The result has the state after the backup's last entry.
    pub fn finish(mut self) -> Result<Shortfall> {
        let log = self.take_log()?;
        for file in log.state().archive.files() {
            let problem = match self.files.get(&file.id()) {
                Some(&found) if found == (file.bytes.into(), file.checksum) => continue,
                Some(_) => "has a damaged copy of",
                None => "lacks",
            };
            bail!("the backup {problem} {}", describe_file(log.state(), file));
        }
        Ok(log)
    }

    fn take_log(&mut self) -> Result<Shortfall> {
        if let Some(log) = self.log.take() {
            return Ok(log);
        }
        let snapshot = Bytes::from(std::mem::take(&mut self.snapshot));
        Ok(Shortfall::after(Checkpoint::decode(snapshot)?))
    }
}
