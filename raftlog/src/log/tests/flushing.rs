//! Group commit, lazy flushes, and what a failing or full disk does to them.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

#[derive(Default)]
struct Recorder {
    groups: Mutex<Vec<u64>>,
    failures: Mutex<Vec<Error>>,
}

impl Monitor for Recorder {
    fn flushed(&self, report: &FlushReport) {
        self.groups.lock().extend((report.entries > 0).then_some(report.entries));
    }

    fn failed(&self, error: &Error) {
        self.failures.lock().push(error.clone());
    }
}

/// A log that has flushed entry 0, has its next segment ready, and is at rest.
fn started() -> (SimulatedDisk, CommitLog, Arc<Recorder>) {
    let disk = SimulatedDisk::default();
    let recorder = Arc::<Recorder>::default();
    let options = Options { monitor: recorder.clone(), ..options() };
    let log = CommitLog::open(&dir_on(&disk), options).unwrap();
    append(&log, &entries(1, 0..1));
    wait_for_marker(&log);
    wait_until("a spare is ready", || log.shared.state.lock().spare.is_some());
    (disk, log, recorder)
}

/// Holds up every `call` on a segment until the result is dropped.
fn hold(disk: &SimulatedDisk, held: Call) -> mpsc::Sender<()> {
    let (release, released) = mpsc::channel();
    let released = Mutex::new(released);
    disk.intercept(move |call, path| {
        if call == held && on_segment(path) {
            released.lock().recv().unwrap_err();
        }
        Ok(())
    });
    release
}

fn fail_once(disk: &SimulatedDisk, failing: Call) {
    let armed = AtomicBool::new(true);
    disk.intercept(move |call, path| {
        let fire = call == failing && on_segment(path) && armed.swap(false, Ordering::Relaxed);
        if fire { Err(io::Error::other("injected")) } else { Ok(()) }
    });
}

#[test]
fn appends_that_arrive_during_a_sync_share_the_next_one() {
    let (disk, log, recorder) = started();
    let release = hold(&disk, Call::Sync);
    let first = queue(&log, &entries(1, 1..2), Flush::Now);
    wait_until("the sync has begun", || log.progress().syncing_since.is_some());
    let rest: Vec<_> =
        entries(1, 2..6).chunks(1).map(|single| queue(&log, single, Flush::Now)).collect();
    wait_until("all are written", || log.progress().written == Some(LogIndex(5)));
    assert!(first.try_recv().is_err(), "reported flushed before the sync returned");
    assert_eq!(log.progress().flushed, Some(LogIndex(0)));

    drop(release);
    rest.iter().for_each(|flushed| flushed.recv().unwrap().unwrap());
    assert_eq!(*recorder.groups.lock(), [1, 1, 4]);
}

/// A log whose writer is stuck behind 16 entries of 8 MiB, until the sender is dropped.
fn with_a_full_queue() -> (CommitLog, mpsc::Sender<()>) {
    let disk = SimulatedDisk::default();
    let options = Options { segment_bytes: 16 << 20, ..options() };
    let log = CommitLog::open(&dir_on(&disk), options).unwrap();
    let release = hold(&disk, Call::Write);
    let body = entry(1, 0, 8 << 20).body;
    let large = |index| vec![Entry { body: body.clone(), ..entry(1, index, 0) }];
    for index in 0..16 {
        queue(&log, &large(index), Flush::Now);
    }
    (log, release)
}

#[test]
fn entries_are_readable_while_the_writer_is_stuck() {
    let (log, _release) = with_a_full_queue();
    assert_eq!(log.read_cached(EVERYTHING, usize::MAX).unwrap().len(), 16);
    log.shared.fail(&Error::Closed);
}

#[test]
fn a_full_queue_refuses_appends() {
    let (log, _release) = with_a_full_queue();
    let refused = log.append(entries(1, 16..17), Flush::Now, Box::new(mpsc::channel().0));
    assert!(matches!(refused, Err(Error::QueueFull)));
    log.shared.fail(&Error::Closed);
}

#[test]
fn a_failed_sync_or_write_never_advances_the_watermark() {
    for failing in [Call::Sync, Call::Write] {
        let (disk, log, recorder) = started();
        fail_once(&disk, failing);
        let flushed = queue(&log, &entries(1, 1..2), Flush::Now);
        assert!(matches!(flushed.recv().unwrap(), Err(Error::Io { .. })));
        // The disk works again, and the log must not believe it.
        assert!(log.sync().is_err());
        assert!(log.append(entries(1, 2..3), Flush::Now, Box::new(mpsc::channel().0)).is_err());
        assert!(log.close().is_err());
        assert_eq!(log.progress().flushed, Some(LogIndex(0)));
        assert_eq!(recorder.failures.lock().len(), 1);
    }
}

#[test]
fn a_tail_that_only_the_cache_has_is_not_trusted_after_a_failed_sync() {
    let (disk, log, _) = started();
    fail_once(&disk, Call::Sync);
    queue(&log, &entries(1, 1..3), Flush::Now).recv().unwrap().unwrap_err();
    drop(log);
    assert_eq!(all(&open_on(&disk).unwrap()), entries(1, 0..1));
}

#[test]
fn a_vote_is_saved_only_after_the_appends_before_it() {
    let (_disk, log, _) = started();
    let flushed = queue(&log, &entries(1, 1..2), lazily(u64::MAX, TIMEOUT * 2));
    log.save_vote(Vote { term: 2, candidate: 1, won: false }).unwrap();
    assert_eq!(log.progress().flushed, Some(LogIndex(1)));
    flushed.recv().unwrap().unwrap();
}

fn lazily(min_bytes: u64, max_delay: Duration) -> Flush {
    Flush::Lazily(LazyFlush { interval: Duration::from_millis(1), min_bytes, max_delay })
}

#[test]
fn lazy_appends_are_flushed_together_once_they_have_enough_bytes() {
    let (_disk, log, recorder) = started();
    let by_size = lazily(1500, TIMEOUT * 2);
    for single in entries(1, 1..3).chunks(1) {
        queue(&log, single, by_size);
        wait_until("it is written", || log.progress().written == Some(single[0].id.index));
    }
    queue(&log, &entries(1, 3..4), by_size).recv_timeout(TIMEOUT).unwrap().unwrap();
    assert_eq!(*recorder.groups.lock(), [1, 3]);
}

#[test]
fn a_lazy_append_is_flushed_once_it_has_waited_long_enough() {
    let (_disk, log, recorder) = started();
    let by_time = lazily(u64::MAX, Duration::from_millis(5));
    queue(&log, &entries(1, 1..2), by_time).recv_timeout(TIMEOUT).unwrap().unwrap();
    assert_eq!(*recorder.groups.lock(), [1, 1]);
}

#[test]
fn a_lazy_append_is_flushed_with_an_urgent_one_behind_it() {
    let (_disk, log, recorder) = started();
    queue(&log, &entries(1, 1..2), lazily(1500, TIMEOUT * 2));
    append(&log, &entries(1, 2..3));
    assert_eq!(*recorder.groups.lock(), [1, 2]);
}

#[test]
fn a_full_disk_holds_appends_until_there_is_room() {
    let (disk, log, recorder) = started();
    disk.intercept(|call, path| match call {
        Call::Create if on_segment(path) => Err(io::ErrorKind::StorageFull.into()),
        _ => Ok(()),
    });
    let flushed = queue(&log, &entries(1, 1..30), Flush::Now);
    wait_until("the log sees the full disk", || log.progress().disk_full);
    assert_eq!(all(&log), entries(1, 0..30));

    disk.intercept(|_, _| Ok(()));
    flushed.recv_timeout(TIMEOUT).unwrap().unwrap();
    assert!(!log.progress().disk_full && recorder.failures.lock().is_empty());
}

#[test]
fn a_full_disk_gives_up_the_reserve_for_a_vote() {
    let (disk, log, _) = started();
    let dir = dir_on(&disk);
    wait_until("the reserve is there", || files(&dir, "reserve").len() == 1);
    let is_full = AtomicBool::new(true);
    disk.intercept(move |call, path| {
        is_full.fetch_and(!(call == Call::Remove && path.ends_with("reserve")), Ordering::Relaxed);
        let refuse = call == Call::Create && is_full.load(Ordering::Relaxed);
        if refuse { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    });
    log.save_vote(Vote { term: 2, candidate: 1, won: false }).unwrap();
    assert_eq!(files(&dir, "reserve").len(), 0);
}

#[test]
fn small_flushes_get_zeros_ahead_of_them_that_spoil_no_frame() {
    use crate::disk::Disk;

    let (disk, log, _) = started();
    let segment = files(&dir_on(&disk), ".seg").remove(0);
    let written_ends = [1, 2, 3, 4].map(|index| {
        append(&log, &entries(1, index..index + 1));
        disk.open(&segment).unwrap().data_end().unwrap()
    });
    assert_eq!(written_ends, [2048, 2048, 3072, 3072]);
    drop(log);
    assert_eq!(all(&open_on(&disk).unwrap()), entries(1, 0..5));
}
