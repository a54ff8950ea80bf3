//! Reads a file that is being written, and ends when the log goes on in another file.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use tokio_util::sync::CancellationToken;

use crate::append::follow::rotation::{Identity, Log, LogFile};

pub const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A program may go on writing to the old file for a moment after it has begun the new file.
const QUIET_TIME: Duration = Duration::from_secs(1);
/// A program that goes on for longer must not hold the new file up.
const LONGEST_OVERLAP: Duration = Duration::from_secs(5);
/// A folder that changed so lately may change again with no new time to show for it.
const CLOCK_TICK: Duration = Duration::from_secs(2);
/// How many of the last bytes are compared to see whether the file has been emptied.
const REMEMBERED_BYTES: usize = 1024;

/// What ends a tail, other than its file's being emptied or deleted.
pub enum Until {
    /// The file's end, since newer files are waiting.
    End,
    /// A sign that the log has been rotated.
    Rotation(RotationWatch),
    /// Only the file's being emptied or deleted.
    Deletion,
}

/// How the live file ended when a survey took a rotated file for a copy of it, and left that out. Once the live
/// file has been emptied, only the copy has those lines.
#[derive(Clone)]
pub struct LiveEnd {
    file: Arc<File>,
    position: u64,
    bytes: Vec<u8>,
}

impl LiveEnd {
    /// Blocks.
    pub fn of(file: &Arc<File>) -> io::Result<Self> {
        let position = file.metadata()?.len().saturating_sub(REMEMBERED_BYTES as u64);
        let mut bytes = vec![0; REMEMBERED_BYTES];
        let length = file.read_at(&mut bytes, position)?;
        bytes.truncate(length);
        Ok(Self { file: file.clone(), position, bytes })
    }

    fn is_gone(&self) -> io::Result<bool> {
        lacks(&self.file, &self.bytes, self.position)
    }
}

fn lacks(file: &File, bytes: &[u8], position: u64) -> io::Result<bool> {
    let mut now = vec![0; bytes.len()];
    match file.read_exact_at(&mut now, position) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(true),
        read => read.map(|()| now != bytes),
    }
}

/// Notices files of the log that a survey has not seen.
pub struct RotationWatch {
    log: Log,
    known: BTreeSet<Identity>,
    /// The folders' time at the latest listing, if a later change would show in it.
    listed_for: Option<SystemTime>,
    live_end: Option<LiveEnd>,
}

enum Rotation {
    None,
    /// The log may have been copied, emptied and filled with the same beginning between two reads.
    Copied,
    Renamed,
}

impl RotationWatch {
    pub fn new(log: Log, known: BTreeSet<Identity>) -> Self {
        Self { log, known, listed_for: None, live_end: None }
    }

    pub fn with_live_end(self, live_end: Option<LiveEnd>) -> Self {
        Self { live_end, ..self }
    }

    /// Waits until a file has the log's name, or a new rotated file has appeared. Blocks.
    pub fn wait_for_a_file(mut self, stopping: &CancellationToken) -> io::Result<()> {
        loop {
            std::thread::sleep(POLL_INTERVAL);
            if stopping.is_cancelled() || self.has_new_file(None)? || self.log.live()?.is_some() {
                return Ok(());
            }
        }
    }

    /// An empty live file is no rotation yet, since the writer may not have been told to reopen the log.
    fn check(&mut self, own: Identity) -> io::Result<Rotation> {
        let needs_the_copy = self.live_end.as_ref().map_or(Ok(false), LiveEnd::is_gone)?;
        let has_new_file = self.has_new_file(Some(own))? || needs_the_copy;
        Ok(match self.log.live()? {
            Some(live) if live.identity == own && has_new_file => Rotation::Copied,
            Some(live) if live.identity != own && live.length > 0 => Rotation::Renamed,
            _ if has_new_file => Rotation::Renamed,
            _ => Rotation::None,
        })
    }

    fn has_new_file(&mut self, own: Option<Identity>) -> io::Result<bool> {
        let modified = self.log.folders_modified()?;
        if modified.is_some() && modified == self.listed_for {
            return Ok(false);
        }
        let rotated = self.log.rotated(own, &[]).map_err(io::Error::other)?;
        let is_new = |identity| !self.known.contains(identity);
        let mut new =
            rotated.iter().filter(|file| file.relation.is_rotated() && is_new(&file.identity));
        let is_settled = |time: &SystemTime| time.elapsed().is_ok_and(|age| age > CLOCK_TICK);
        let has_none = new.clone().next().is_none();
        self.listed_for = modified.filter(|time| has_none && is_settled(time));
        Ok(new.any(|file| file.length > 0))
    }
}

/// How far a tail has got. The tail is read on another thread than the shipment that needs to know.
#[derive(Clone)]
pub struct TailState {
    /// False once the file has been read to its final end.
    pub is_growing: Arc<AtomicBool>,
    pub was_emptied: Arc<AtomicBool>,
    pub position: Arc<AtomicU64>,
}

pub struct Tail {
    file: Arc<File>,
    identity: Identity,
    until: Until,
    stopping: CancellationToken,
    /// The bytes just before the position. A file may be emptied and grow past it between two reads.
    last_bytes: Vec<u8>,
    /// Since when nothing has been written, as far as is known.
    quiet_since: Instant,
    /// When the file was first found at its end after it had been superseded or deleted.
    superseded_at: Option<Instant>,
    has_ended: bool,
    pub state: TailState,
}

impl Tail {
    /// Blocks.
    pub fn new(file: &LogFile, until: Until, stopping: CancellationToken) -> io::Result<Self> {
        Ok(Self {
            file: file.file.clone(),
            identity: file.listed.identity,
            until,
            stopping,
            last_bytes: Vec::new(),
            quiet_since: Instant::now(),
            superseded_at: None,
            has_ended: false,
            state: TailState {
                is_growing: Arc::new(true.into()),
                was_emptied: Arc::default(),
                position: Arc::new(file.start()?.into()),
            },
        })
    }

    fn was_emptied(&self, position: u64) -> io::Result<bool> {
        lacks(&self.file, &self.last_bytes, position - self.last_bytes.len() as u64)
    }

    fn rotation(&mut self) -> io::Result<Rotation> {
        match &mut self.until {
            Until::End => Ok(Rotation::Renamed),
            Until::Rotation(watch) => watch.check(self.identity),
            Until::Deletion => Ok(Rotation::None),
        }
    }

    fn advance(&mut self, read: &[u8]) {
        self.state.position.fetch_add(read.len() as u64, Ordering::Relaxed);
        self.last_bytes.extend(&read[read.len().saturating_sub(REMEMBERED_BYTES)..]);
        self.last_bytes.drain(..self.last_bytes.len().saturating_sub(REMEMBERED_BYTES));
        self.quiet_since = Instant::now();
    }

    /// For a file that has been read to its end: whether that end is final.
    fn is_finished(&mut self, is_superseded: bool) -> io::Result<bool> {
        let metadata = self.file.metadata()?;
        if metadata.len() > self.state.position.load(Ordering::Relaxed) {
            return Ok(false);
        }
        if is_superseded || metadata.nlink() == 0 {
            self.superseded_at.get_or_insert_with(Instant::now);
        }
        let is_old = metadata.modified()?.elapsed().is_ok_and(|age| age >= QUIET_TIME);
        let is_quiet = |since: Instant| since.max(self.quiet_since).elapsed() >= QUIET_TIME;
        Ok((matches!(self.until, Until::End) && is_old) || self.superseded_at.is_some_and(is_quiet))
    }
}

impl Read for Tail {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        while !self.has_ended && !self.stopping.is_cancelled() {
            let position = self.state.position.load(Ordering::Relaxed);
            let length = self.file.read_at(output, position)?;
            // These checks come after the read, so that no byte written after an emptying gets through.
            let rotation = self.rotation()?;
            let is_superseded = matches!(rotation, Rotation::Renamed);
            let is_overlap_too_long = is_superseded
                && self.superseded_at.is_some_and(|at| at.elapsed() >= LONGEST_OVERLAP);
            let was_emptied = self.was_emptied(position)?;
            self.state.was_emptied.store(was_emptied, Ordering::Relaxed);
            if was_emptied || is_overlap_too_long || matches!(rotation, Rotation::Copied) {
                self.has_ended = true;
            } else if length > 0 {
                self.advance(&output[..length]);
                return Ok(length);
            } else if self.is_finished(is_superseded)? {
                self.has_ended = true;
                self.state.is_growing.store(false, Ordering::Relaxed);
            } else {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
        Ok(0)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::append::follow::survey::{History, survey};
    use crate::append::records::RecordSpec;

    #[test]
    fn a_tail_ends_if_its_file_was_emptied_after_the_survey_left_a_copy_out() {
        let folder = tempfile::tempdir().unwrap();
        let log = Log { path: folder.path().join("app.log"), others: [].into() };
        fs::write(&log.path, "banner\nline\n").unwrap();
        // The copy must be born later, by a coarse clock.
        std::thread::sleep(Duration::from_millis(50));
        fs::copy(&log.path, folder.path().join("app.log.1")).unwrap();
        let accepts_doubts = true;
        let plan =
            survey(&log, &RecordSpec::default(), &History::default(), accepts_doubts).unwrap();
        assert!(plan.rotated.is_empty());
        let first_read = || {
            let watch = RotationWatch::new(log.clone(), plan.known.clone());
            let until = Until::Rotation(watch.with_live_end(plan.live_end.clone()));
            let live = &plan.live.as_ref().unwrap().file;
            Tail::new(live, until, CancellationToken::new()).unwrap().read(&mut [0; 100]).unwrap()
        };
        assert_eq!(first_read(), "banner\nline\n".len());

        fs::write(&log.path, "banner\n").unwrap();
        assert_eq!(first_read(), 0);
    }
}
