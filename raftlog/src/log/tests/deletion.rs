//! Files that lose their names while the log is open.

use std::fs;

use super::*;

/// With sealed segments, and an open one.
fn running() -> (tempfile::TempDir, DataDir, CommitLog) {
    let root = tempfile::tempdir().unwrap();
    let dir = DataDir::open(root.path()).unwrap();
    let log = CommitLog::open(&dir, options()).unwrap();
    append(&log, &entries(1, 0..20));
    assert_eq!(log.check_files().unwrap(), []);
    (root, dir, log)
}

#[test]
fn a_sealed_segment_that_is_deleted_is_reported_until_it_is_rewritten() {
    let (_root, dir, log) = running();
    fs::remove_file(&files(&dir, ".seg")[0]).unwrap();
    let [LogIndex(entry)] = log.check_files().unwrap()[..] else { panic!("one is missing") };
    repair(&log, entry);
    assert_eq!(log.check_files().unwrap(), []);
    assert_eq!(all(&log), entries(1, 0..20));
}

#[test]
fn without_its_open_segment_the_log_flushes_nothing_more() {
    let (_root, dir, log) = running();
    fs::remove_file(files(&dir, ".seg").pop().unwrap()).unwrap();
    assert!(log.check_files().unwrap_err().to_string().contains("deleted, moved or replaced"));
    let (observer, _) = mpsc::channel();
    log.append(entries(1, 20..21), Flush::Now, Box::new(observer)).unwrap_err();
}

#[test]
fn rolling_and_purging_are_never_taken_for_deletion() {
    let (_root, _, log) = running();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for index in (20..400).step_by(10) {
                append(&log, &entries(1, index..index + 10));
                log.purge(entry(1, index - 10, 0).id).unwrap();
            }
        });
        while !writer.is_finished() {
            assert_eq!(log.check_files().unwrap(), []);
        }
    });
}
