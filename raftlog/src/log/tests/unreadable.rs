//! Sectors that the device cannot read.

use super::*;

/// The 20 entries take three pages of this one segment.
const ONE_SEGMENT: u32 = 64 << 10;

fn open_in_one_segment(disk: &SimulatedDisk) -> Result<CommitLog> {
    CommitLog::open(&dir_on(disk), Options { segment_bytes: ONE_SEGMENT, ..options() })
}

/// A log of 20 entries whose process has crashed, and its only segment.
fn crashed() -> (SimulatedDisk, PathBuf) {
    let disk = SimulatedDisk::default();
    let log = open_in_one_segment(&disk).unwrap();
    append(&log, &entries(1, 0..20));
    wait_for_marker(&log);
    drop(log);
    let segment = files(&dir_on(&disk), ".seg").remove(0);
    (disk, segment)
}

#[test]
fn a_bad_sector_in_a_running_log_is_damage_that_a_rewrite_cures() {
    let disk = SimulatedDisk::default();
    let log = open_on(&disk).unwrap();
    append(&log, &entries(1, 0..20));
    disk.spoil_sector(&files(&dir_on(&disk), ".seg")[0], 0);
    assert_eq!(unreadable(&log), [0]);
    let examined = log.examine(LogIndex(0)).unwrap().unwrap();
    assert!(examined.check_file().unwrap_err().to_string().contains("cannot be read"));

    repair(&log, 0);
    assert_eq!(all(&log), entries(1, 0..20));
}

#[test]
fn the_open_segment_can_be_sealed_and_rewritten_while_appends_go_on() {
    let disk = SimulatedDisk::default();
    let log = open_in_one_segment(&disk).unwrap();
    append(&log, &entries(1, 0..20));
    disk.spoil_sector(&files(&dir_on(&disk), ".seg")[0], 5000);
    let damaged = unreadable(&log)[0];
    std::thread::scope(|scope| {
        scope.spawn(|| append(&log, &entries(1, 20..60)));
        log.seal().unwrap();
        repair(&log, damaged);
    });
    assert_eq!(all(&log), entries(1, 0..60));
    drop(log);
    let after_power_cut = disk.after_power_cut(&mut rand::rng());
    assert_eq!(all(&open_in_one_segment(&after_power_cut).unwrap()), entries(1, 0..60));
}

#[test]
fn after_a_crash_a_bad_sector_below_the_end_keeps_every_entry_for_repair() {
    let (disk, segment) = crashed();
    disk.spoil_sector(&segment, 5000);
    let log = open_in_one_segment(&disk).unwrap();
    assert_eq!(log.last().unwrap().index, LogIndex(19));
    assert_eq!(log.suspects(), [LogIndex(0)]);
    repair(&log, 0);
    assert_eq!(all(&log), entries(1, 0..20));
}

#[test]
fn after_a_crash_a_bad_sector_on_the_last_entries_is_never_taken_for_a_torn_tail() {
    let (disk, segment) = crashed();
    disk.spoil_sector(&segment, 11_000);
    let error = open_in_one_segment(&disk).err().expect("the log opened");
    assert!(matches!(&error, Error::Damaged { path, .. } if *path == segment), "{error}");
}

#[test]
fn after_a_crash_a_bad_sector_in_unused_space_does_not_matter() {
    let (disk, segment) = crashed();
    disk.spoil_sector(&segment, 40_000);
    assert_eq!(all(&open_in_one_segment(&disk).unwrap()), entries(1, 0..20));
}

#[test]
fn an_unreadable_table_of_positions_is_rebuilt() {
    let disk = SimulatedDisk::default();
    let log = open_on(&disk).unwrap();
    append(&log, &entries(1, 0..20));
    log.close().unwrap();
    let reopened = open_on(&disk).unwrap();
    files(&dir_on(&disk), ".pos").iter().for_each(|table| disk.spoil_sector(table, 0));
    // The first has mapped its tables already, and the second has yet to.
    for log in [log, reopened] {
        assert_eq!(all(&log), entries(1, 0..20));
    }
}

#[test]
fn an_unreadable_vote_or_manifest_is_refused_by_name() {
    for name in ["vote", "manifest"] {
        let (disk, segment) = crashed();
        let file = segment.with_file_name(name);
        disk.spoil_sector(&file, 0);
        let error = open_in_one_segment(&disk).err().expect("the log opened");
        assert!(matches!(&error, Error::Damaged { path, .. } if *path == file), "{error}");
    }
}

/// The kernel treats a mapped page past the end of its file as it does a bad sector.
#[test]
fn a_mapped_page_that_would_raise_sigbus_is_an_error() {
    let root = tempfile::tempdir().unwrap();
    let dir = DataDir::open(root.path()).unwrap();
    let log = CommitLog::open(&dir, options()).unwrap();
    append(&log, &entries(1, 0..20));
    let first = log.examine(LogIndex(0)).unwrap().unwrap();
    std::fs::File::options().write(true).open(first.path()).unwrap().set_len(0).unwrap();
    assert_eq!(unreadable(&log), Vec::from_iter(0..=first.entries().end().0));
}
