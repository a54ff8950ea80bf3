//! What retention needs of the log.

use super::*;

fn filled(count: u64) -> (SimulatedDisk, CommitLog) {
    let disk = SimulatedDisk::default();
    let log = open_on(&disk).unwrap();
    append(&log, &entries(1, 0..count));
    (disk, log)
}

#[test]
fn a_roll_begins_a_new_segment_only_if_the_open_one_reaches_back_that_far() {
    let (disk, log) = filled(2);
    for (past, index, start) in [(0, 2, 2), (1, 3, 2), (2, 4, 4)] {
        log.roll_past(LogIndex(past));
        append(&log, &entries(1, index..index + 1));
        assert_eq!(log.segment_start(LogIndex(index)), Some(LogIndex(start)));
    }
    drop(log);
    assert_eq!(all(&open_on(&disk).unwrap()), entries(1, 0..5));
}

#[test]
fn a_view_outlives_a_purge() {
    let (_disk, log) = filled(30);
    let view = log.view();
    log.purge(entries(1, 29..30)[0].id).unwrap();
    let read = (0..31).map_while(|index| view.read(LogIndex(index)).unwrap());
    assert_eq!(read.collect::<Vec<_>>(), entries(1, 0..30));
}

#[test]
fn a_rewrite_needs_no_copy_of_purged_entries() {
    let (disk, log) = filled(20);
    log.purge(entries(1, 2..3)[0].id).unwrap();
    let segment = log.examine(LogIndex(0)).unwrap().unwrap();
    assert_eq!(*segment.entries().start(), LogIndex(3));
    let mut rewrite = log.rewrite(&segment).unwrap();
    while let Some(index) = rewrite.wanted() {
        rewrite.add(&segment.read(index).unwrap()).unwrap();
    }
    rewrite.finish().unwrap();
    drop((segment, log));
    assert_eq!(all(&open_on(&disk).unwrap()), entries(1, 3..20));
}
