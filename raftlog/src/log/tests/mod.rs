//! Tests of the log as a whole, and what they share.

mod basics;
mod crashes;
mod damage;
mod deletion;
mod flushing;
mod purging;
mod unreadable;

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::*;
use crate::disk::simulated::{Call, SimulatedDisk};

const SEGMENT_BYTES: u32 = 4096;
const EVERYTHING: Range<LogIndex> = LogIndex(0)..LogIndex(u64::MAX);
const TIMEOUT: Duration = Duration::from_secs(30);

/// Small segments and no cache, so that a few entries roll the log and every read is from a file.
fn options() -> Options {
    Options { segment_bytes: SEGMENT_BYTES, cache_bytes: 0, ..Options::default() }
}

fn dir_on(disk: &SimulatedDisk) -> DataDir {
    disk.open_data_dir(Path::new("data")).unwrap()
}

fn open_on(disk: &SimulatedDisk) -> Result<CommitLog> {
    CommitLog::open(&dir_on(disk), options())
}

fn entry(term: u64, index: u64, bytes: usize) -> Entry {
    let body: Vec<u8> =
        (0..bytes as u64).map(|at| (1 + (term * 31 + index * 7 + at) % 255) as u8).collect();
    Entry { id: EntryId { term, leader: 77, index: LogIndex(index) }, body: body.into() }
}

fn entries(term: u64, indexes: Range<u64>) -> Vec<Entry> {
    indexes.map(|index| entry(term, index, 500 + index as usize % 9)).collect()
}

impl Observer for mpsc::Sender<Result<()>> {
    fn flushed(self: Box<Self>, result: Result<Instant, &Error>) {
        // The test may have stopped listening.
        self.send(result.map(drop).map_err(Error::clone)).ok();
    }
}

fn queue(log: &CommitLog, entries: &[Entry], flush: Flush) -> mpsc::Receiver<Result<()>> {
    let (sender, receiver) = mpsc::channel();
    log.append(entries.to_vec(), flush, Box::new(sender)).unwrap();
    receiver
}

/// Appends one entry at a time, and waits for each flush.
fn append(log: &CommitLog, entries: &[Entry]) {
    for entry in entries.chunks(1) {
        queue(log, entry, Flush::Now).recv_timeout(TIMEOUT).unwrap().unwrap();
    }
}

fn all(log: &CommitLog) -> Vec<Entry> {
    log.read(EVERYTHING, usize::MAX).unwrap()
}

fn files(dir: &DataDir, suffix: &str) -> Vec<PathBuf> {
    let dir = dir.child("commitlog").unwrap();
    let names = dir.list().unwrap();
    names.iter().filter(|name| name.ends_with(suffix)).map(|name| dir.path(name)).collect()
}

/// Rewrites the segment that holds `index` from the original entries.
fn repair(log: &CommitLog, index: u64) {
    let mut rewrite = log.rewrite(&log.examine(LogIndex(index)).unwrap().unwrap()).unwrap();
    while let Some(LogIndex(wanted)) = rewrite.wanted() {
        rewrite.add(&entries(1, wanted..wanted + 1)[0]).unwrap();
    }
    rewrite.finish().unwrap();
}

/// Those of the first 20 entries whose reads report damage.
fn unreadable(log: &CommitLog) -> Vec<u64> {
    let fails = |&index: &u64| {
        let read = log.read(LogIndex(index)..LogIndex(index + 1), usize::MAX);
        read.is_err_and(|error| error.is_damage())
    };
    (0..20).filter(fails).collect()
}

fn wait_until(what: &str, done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < TIMEOUT, "still waiting until {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Waits until the last flush is on record in a synced marker.
fn wait_for_marker(log: &CommitLog) {
    wait_until("the marker is synced", || {
        let state = log.shared.state.lock();
        !state.marker_due && state.writing_since.is_none() && state.is_clean()
    });
}

/// Whether a call is on a segment, under either of its names.
fn on_segment(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "seg" || extension == "spare")
}
