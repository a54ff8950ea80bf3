//! Reads a file that is being written, and ends when the file is rotated.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

pub const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A program may go on writing to the old file for a moment after it has begun the new one.
const QUIET_TIME: Duration = Duration::from_secs(1);
const REMEMBERED_BYTES: usize = 1024;

/// Which file it is, whatever its name.
pub fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

/// `None` if there is no such file.
pub fn if_found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub struct Tail {
    file: Arc<File>,
    /// The name under which the log's newest file is.
    log: PathBuf,
    position: u64,
    /// What comes before the position. A file may be emptied and grow past it between two reads.
    last_bytes: Vec<u8>,
    has_ended: bool,
    stopping: CancellationToken,
    /// False once the file has been read to its final end.
    pub is_growing: Arc<AtomicBool>,
}

impl Tail {
    pub fn new(file: Arc<File>, log: &Path, stopping: CancellationToken) -> Self {
        Self {
            file,
            log: log.to_owned(),
            position: 0,
            last_bytes: Vec::new(),
            has_ended: false,
            stopping,
            is_growing: Arc::new(true.into()),
        }
    }

    fn was_truncated(&self) -> io::Result<bool> {
        let mut now = vec![0; self.last_bytes.len()];
        match self.file.read_exact_at(&mut now, self.position - self.last_bytes.len() as u64) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(true),
            read => read.map(|()| now != self.last_bytes),
        }
    }

    /// An empty successor shows nothing yet: the writer may not have been told of it.
    fn has_successor(&self) -> io::Result<bool> {
        let own = identity(&self.file.metadata()?);
        Ok(if_found(self.log.metadata())?.is_some_and(|it| identity(&it) != own && it.len() > 0))
    }
}

impl Read for Tail {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        let mut superseded_at: Option<Instant> = None;
        while !self.has_ended && !self.stopping.is_cancelled() {
            let is_final = superseded_at.is_some_and(|at| at.elapsed() >= QUIET_TIME);
            let length = self.file.read_at(output, self.position)?;
            // It is checked after the read, so that no byte of the next log gets through.
            if self.was_truncated()? {
                self.has_ended = true;
            } else if length > 0 {
                self.position += length as u64;
                self.last_bytes.extend(&output[length.saturating_sub(REMEMBERED_BYTES)..length]);
                self.last_bytes.drain(..self.last_bytes.len().saturating_sub(REMEMBERED_BYTES));
                return Ok(length);
            } else if is_final {
                self.has_ended = true;
                self.is_growing.store(false, Ordering::Relaxed);
            } else {
                if self.has_successor()? {
                    superseded_at.get_or_insert_with(Instant::now);
                }
                std::thread::sleep(POLL_INTERVAL);
            }
        }
        Ok(0)
    }
}
