//! The log's ordinary life, on real files with both write paths and in memory.

use super::*;
use crate::WritePath;

fn on_every_storage(test: impl Fn(&DataDir, Options)) {
    for write_path in [WritePath::Pwrite, WritePath::Mmap] {
        let root = tempfile::tempdir().unwrap();
        test(&DataDir::open(root.path()).unwrap(), Options { write_path, ..options() });
    }
    test(&DataDir::in_memory(), options());
}

fn with_20_cached_entries(dir: &DataDir, options: Options) -> CommitLog {
    let log = CommitLog::open(dir, Options { cache_bytes: 1 << 20, ..options }).unwrap();
    append(&log, &entries(1, 0..20));
    wait_for_marker(&log);
    log
}

#[test]
fn flushed_entries_survive_clean_and_unclean_stops_and_a_new_segment_size() {
    on_every_storage(|dir, mut options| {
        for start in 0..4 {
            let log = CommitLog::open(dir, options.clone()).unwrap();
            assert_eq!(all(&log), entries(1, 0..start * 20));
            append(&log, &entries(1, start * 20..start * 20 + 20));
            assert_eq!(all(&log), entries(1, 0..start * 20 + 20));
            if start % 2 == 0 {
                log.close().unwrap();
            }
            options.segment_bytes += 1000;
        }
    });
}

#[test]
fn a_clean_stop_drains_the_queue() {
    on_every_storage(|dir, options| {
        let log = CommitLog::open(dir, options.clone()).unwrap();
        let flushed = queue(&log, &entries(1, 0..50), Flush::Now);
        log.close().unwrap();
        flushed.try_recv().unwrap().unwrap();
        assert_eq!(files(dir, ".spare"), [] as [PathBuf; 0]);
        assert_eq!(all(&CommitLog::open(dir, options).unwrap()), entries(1, 0..50));
    });
}

#[test]
fn one_append_may_have_more_entries_than_one_system_call_takes() {
    on_every_storage(|dir, options| {
        let log = CommitLog::open(dir, Options { segment_bytes: 1 << 20, ..options }).unwrap();
        let many: Vec<Entry> =
            (0..3000).map(|index| entry(1, index, index as usize % 11)).collect();
        queue(&log, &many, Flush::Now).recv().unwrap().unwrap();
        assert_eq!(all(&log), many);
    });
}

#[test]
fn truncation_leaves_the_bytes_that_a_reader_holds_alone() {
    on_every_storage(|dir, options| {
        let log = CommitLog::open(dir, options.clone()).unwrap();
        append(&log, &entries(1, 0..20));
        let held = all(&log);
        log.truncate(LogIndex(9)).unwrap();
        assert_eq!(log.last(), Some(held[8].id));
        append(&log, &entries(2, 9..30));
        assert_eq!(held, entries(1, 0..20));
        drop(log);
        let expected = [entries(1, 0..9), entries(2, 9..30)].concat();
        assert_eq!(all(&CommitLog::open(dir, options).unwrap()), expected);
    });
}

#[test]
fn purging_deletes_whole_segments() {
    on_every_storage(|dir, options| {
        let log = CommitLog::open(dir, options).unwrap();
        append(&log, &entries(1, 0..30));
        let before = files(dir, ".seg");
        log.purge(entry(1, 15, 0).id).unwrap();
        assert_eq!(all(&log), entries(1, 16..30));
        wait_until("two segments are deleted", || files(dir, ".seg") == before[2..]);
    });
}

#[test]
fn a_purge_past_the_end_makes_the_log_continue_there() {
    on_every_storage(|dir, options| {
        let log = CommitLog::open(dir, options.clone()).unwrap();
        append(&log, &entries(1, 0..30));
        log.purge(entry(1, 15, 0).id).unwrap();
        log.purge(entry(3, 99, 0).id).unwrap();
        append(&log, &entries(3, 100..102));
        drop(log);
        let log = CommitLog::open(dir, options).unwrap();
        assert_eq!(log.purged(), Some(entry(3, 99, 0).id));
        assert_eq!(all(&log), entries(3, 100..102));
    });
}

#[test]
fn the_vote_survives_a_crash() {
    on_every_storage(|dir, options| {
        let log = CommitLog::open(dir, options.clone()).unwrap();
        let vote = Vote { term: 4, candidate: 9, won: true };
        log.save_vote(vote).unwrap();
        drop(log);
        assert_eq!(CommitLog::open(dir, options).unwrap().vote(), Some(vote));
    });
}

#[test]
fn the_commit_survives_a_crash_once_a_marker_has_it() {
    on_every_storage(|dir, options| {
        let log = CommitLog::open(dir, options.clone()).unwrap();
        append(&log, &entries(1, 0..3));
        log.set_committed(LogIndex(1));
        wait_for_marker(&log);
        drop(log);
        let log = CommitLog::open(dir, options).unwrap();
        assert_eq!(log.committed(), Some(LogIndex(1)));
    });
}

#[test]
fn a_read_stops_at_its_byte_limit_but_returns_at_least_one_entry() {
    let log = CommitLog::open(&DataDir::in_memory(), options()).unwrap();
    append(&log, &entries(1, 0..5));
    assert_eq!(log.read(EVERYTHING, 1).unwrap(), entries(1, 0..1));
    assert_eq!(log.read(EVERYTHING, 1200).unwrap(), entries(1, 0..2));
}

#[test]
fn the_cache_keeps_only_the_newest_entries() {
    let options = Options { cache_bytes: 1500, ..options() };
    let log = CommitLog::open(&DataDir::in_memory(), options).unwrap();
    append(&log, &entries(1, 0..5));
    assert_eq!(log.read_cached(LogIndex(3)..LogIndex(9), usize::MAX), Some(entries(1, 3..5)));
    assert_eq!(log.read_cached(LogIndex(2)..LogIndex(9), usize::MAX), None);
}

#[test]
fn a_gap_an_oversized_entry_or_an_empty_append_is_refused_without_harm() {
    let log = CommitLog::open(&DataDir::in_memory(), options()).unwrap();
    let largest = writer::body_limit(SEGMENT_BYTES);
    append(&log, &[entry(1, 0, largest)]);
    let refusal = |entries| log.append(entries, Flush::Now, Box::new(mpsc::channel().0));
    assert!(matches!(refusal(entries(1, 2..3)), Err(Error::OutOfOrder { .. })));
    assert!(matches!(refusal(vec![entry(1, 1, largest + 1)]), Err(Error::EntryTooLarge { .. })));
    assert!(matches!(refusal(vec![]), Err(Error::EmptyAppend)));
    append(&log, &entries(1, 1..2));
    assert_eq!(all(&log).len(), 2);
}

#[test]
fn a_shrunk_cache_keeps_the_newest_entries() {
    on_every_storage(|dir, options| {
        let log = with_20_cached_entries(dir, options);
        let cached_from = |index| log.read_cached(LogIndex(index)..LogIndex(20), usize::MAX);
        assert_eq!(cached_from(0), Some(entries(1, 0..20)));
        log.shrink_cache(1500);
        assert_eq!([17, 18].map(cached_from), [None, Some(entries(1, 18..20))]);
    });
}

#[test]
fn the_files_have_what_an_emptied_cache_has_dropped() {
    on_every_storage(|dir, options| {
        let log = with_20_cached_entries(dir, options);
        log.shrink_cache(0);
        append(&log, &entries(1, 20..22));
        assert_eq!(all(&log), entries(1, 0..22));
    });
}
