//! A machine's disk: how long each call takes, and which fail. What it holds, and what of that
//! survives a power cut, is up to the commit log's [`SimulatedDisk`].

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use raftlog_core::simulation::{Call, Scheduler, SimulatedDisk};
use raftlog_core::{Inspection, LogIndex, Shelf};

use super::random;
use super::threads::{self, ByTurns};
use super::timeline;

pub const DATA_DIR: &str = "/data";
const ARCHIVE_DIR: &str = "archive";

pub fn is_in_the_archive(path: &Path) -> bool {
    path.parent().is_some_and(|folder| folder.ends_with(ARCHIVE_DIR))
}

#[derive(Default)]
pub struct Condition {
    /// Added to every sync.
    pub slowness: Duration,
    pub is_frozen: bool,
    /// The next call of this kind fails.
    pub fails: Option<Call>,
    /// The last that did, since the node was started.
    pub has_failed: Option<Call>,
    /// After so many more calls, the machine crashes in the middle of one.
    pub calls_until_crash: Option<u32>,
    /// That call is under way.
    pub is_crashing: bool,
}

pub struct Drive {
    pub disk: SimulatedDisk,
    sync_time: Duration,
    condition: Arc<Mutex<Condition>>,
}

impl Drive {
    pub fn new(sync_time: Duration) -> Self {
        let mut drive = Self { disk: Default::default(), sync_time, condition: Arc::default() };
        drive.replace(SimulatedDisk::default());
        drive
    }

    pub fn condition(&self) -> MutexGuard<'_, Condition> {
        self.condition.lock()
    }

    pub fn replace(&mut self, disk: SimulatedDisk) {
        let condition = self.condition.clone();
        let sync_time = self.sync_time;
        disk.intercept(move |call, _| before(call, &condition, sync_time));
        let condition = self.condition.clone();
        disk.intercept_reads(move || before_reading(&condition));
        self.disk = disk;
    }

    /// Of the writes that were not synced, any sectors survive, in any order.
    pub fn cut_power(&mut self) {
        self.replace(self.disk.after_power_cut(&mut random::fork()));
    }

    /// The files that have anything in them, with their written lengths.
    pub fn files(&self) -> Vec<(PathBuf, usize)> {
        self.disk.files().into_iter().filter(|(_, length)| *length > 0).collect()
    }

    /// Shows each file as it would be if the power failed now.
    pub fn read_files(&self, mut visit: impl FnMut(&[u8])) {
        let copy = self.disk.after_power_cut(&mut random::fork());
        copy.files().iter().for_each(|(path, _)| copy.damage(path, |content| visit(content)));
    }

    /// The files of the archive by their names, as they would be if the power failed now. `None` stands for one
    /// that cannot be read.
    pub fn archive(&self) -> BTreeMap<String, Option<Vec<u8>>> {
        let copy = self.disk.after_power_cut(&mut random::fork());
        let shelf = Shelf::new(&copy.open_data_dir(Path::new(DATA_DIR)).unwrap(), ARCHIVE_DIR);
        let read = |name: &str| {
            let file = shelf.open(name).ok()??;
            file.read(0, file.bytes().ok()? as u32).ok()
        };
        let files = copy.files().into_iter().filter(|(path, _)| is_in_the_archive(path));
        let names = files.map(|(path, _)| path.file_name().unwrap().to_str().unwrap().to_owned());
        names.map(|name| (name.clone(), read(&name))).collect()
    }

    /// The log as it would be if the power failed now.
    pub fn log(&self) -> raftlog_core::Result<Inspection> {
        let copy = self.disk.after_power_cut(&mut random::fork());
        Inspection::of(&copy.open_data_dir(Path::new(DATA_DIR))?)
    }

    /// What `raftlog inspect` would find wrong with the log if the power failed now.
    pub fn inspect(&self) -> raftlog_core::Result<()> {
        let log = self.log()?;
        log.vote.and(log.ending)?;
        log.segments.iter().try_for_each(|segment| {
            let (LogIndex(first), LogIndex(last)) = segment.entries().into_inner();
            segment.check_file()?;
            (first..=last).try_for_each(|index| segment.read(LogIndex(index)).map(drop))
        })
    }
}

fn before(call: Call, condition: &Mutex<Condition>, sync_time: Duration) -> io::Result<()> {
    if threads::is_in_main() {
        return Ok(());
    }
    threads::sleep(match call {
        Call::Sync | Call::SyncDir => {
            sync_time.mul_f32(random::within(0.3..2.0)) + condition.lock().slowness
        }
        _ => random::micros(5..200),
    });
    wait_while_frozen(condition);

    let mut now = condition.lock();
    if now.calls_until_crash == Some(0) {
        now.is_crashing = true;
        drop(now);
        ByTurns.wait(&mut || false, None);
        unreachable!("the machine has crashed");
    }
    now.calls_until_crash = now.calls_until_crash.map(|calls| calls - 1);
    if now.fails.take_if(|kind| *kind == call).is_some() {
        now.has_failed = Some(call);
        timeline::note(format!("({call:?} fails)"));
        return Err(rustix::io::Errno::IO.into());
    }
    Ok(())
}

fn before_reading(condition: &Mutex<Condition>) {
    let misses_the_cache = threads::may_block() && random::chance(0.05);
    if misses_the_cache {
        threads::sleep(random::micros(50..2000));
        wait_while_frozen(condition);
    }
}

fn wait_while_frozen(condition: &Mutex<Condition>) {
    ByTurns.wait(&mut || !condition.lock().is_frozen, None);
}
