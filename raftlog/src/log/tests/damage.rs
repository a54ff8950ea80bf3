//! Files that changed behind the log's back.

use std::fs;

use proptest::prelude::*;

use super::*;

/// A stopped log of 20 entries in three segments, on real files.
fn stopped(clean: bool) -> (tempfile::TempDir, DataDir) {
    let root = tempfile::tempdir().unwrap();
    let dir = DataDir::open(root.path()).unwrap();
    let log = CommitLog::open(&dir, options()).unwrap();
    append(&log, &entries(1, 0..20));
    wait_for_marker(&log);
    if clean {
        log.close().unwrap();
    }
    (root, dir)
}

fn flip(path: &Path, position: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[position] ^= 0x10;
    fs::write(path, bytes).unwrap();
}

fn refusal(dir: &DataDir) -> Error {
    let contents = || files(dir, ".seg").iter().map(|path| fs::read(path).unwrap()).collect();
    let before: Vec<Vec<u8>> = contents();
    let error = CommitLog::open(dir, options()).err().expect("the log opened");
    assert!(before == contents(), "a refused log was changed");
    error
}

#[test]
fn a_damaged_last_entry_is_not_taken_for_a_torn_tail_and_keeps_its_id() {
    for into_frame in [10, 100] {
        let (_root, dir) = stopped(false);
        let (last, entry) = (files(&dir, ".seg").pop().unwrap(), entries(1, 19..20).remove(0));
        let body =
            fs::read(&last).unwrap().windows(entry.body.len()).rposition(|it| it == entry.body);
        let frame = body.unwrap() - frame::HEADER_BYTES;
        flip(&last, frame + into_frame);
        let log = CommitLog::open(&dir, options()).unwrap();
        assert_eq!((log.last(), log.suspects()), (Some(entry.id), &[LogIndex(14)][..]));
        let error = log.read(EVERYTHING, usize::MAX).unwrap_err();
        assert!(
            matches!(error, Error::Damaged { path, position, .. } if (&path, position) == (&last, frame as u64))
        );
        repair(&log, 19);
        assert_eq!(all(&log), entries(1, 0..20));
    }
}

#[test]
fn damage_is_never_served_spoils_no_other_entry_and_can_be_repaired_for_good() {
    type Spoil = fn(&Path);
    let cases: [(Spoil, Range<u64>, u64); 5] = [
        (|path| flip(path, 3), 7..7, 7),
        (|path| flip(path, 40), 7..8, 8),
        (|path| flip(path, 200), 7..8, 7),
        (
            |path| fs::File::options().write(true).open(path).unwrap().set_len(2000).unwrap(),
            10..14,
            13,
        ),
        (|path| fs::remove_file(path).unwrap(), 7..14, 13),
    ];
    for (spoil, expected, anchor) in cases {
        let (_root, dir) = stopped(true);
        spoil(&files(&dir, ".seg")[1]);
        let log = CommitLog::open(&dir, options()).unwrap();
        assert_eq!(unreadable(&log), Vec::from_iter(expected.clone()));
        let reader = log.examine(LogIndex(7)).unwrap().unwrap();
        assert!(reader.check_file().and_then(|()| reader.read(LogIndex(expected.start))).is_err());
        assert_eq!(reader.anchor(LogIndex(expected.start)), entry(1, anchor, 0).id);

        repair(&log, 7);
        assert_eq!(all(&log), entries(1, 0..20));
        drop(log);
        let log = CommitLog::open(&dir, options()).unwrap();
        assert_eq!((all(&log), log.suspects()), (entries(1, 0..20), &[][..]));
    }
}

#[test]
fn a_segment_that_ended_in_a_marker_is_whole_after_its_repair() {
    let root = tempfile::tempdir().unwrap();
    let dir = DataDir::open(root.path()).unwrap();
    let log = CommitLog::open(&dir, options()).unwrap();
    append(&log, &entries(1, 0..7));
    wait_for_marker(&log);
    append(&log, &entries(1, 7..10));
    repair(&log, 0);
    log.close().unwrap();
    let segments = Inspection::of(&dir).unwrap().segments;
    assert_eq!(segments.len(), 2);
    segments[0].check_file().unwrap();
}

#[test]
fn a_rewrite_with_other_entries_is_refused() {
    let (_root, dir) = stopped(true);
    let log = CommitLog::open(&dir, options()).unwrap();
    let mut rewrite = log.rewrite(&log.examine(LogIndex(0)).unwrap().unwrap()).unwrap();
    assert!(rewrite.add(&entry(1, 1, 10)).is_err());
    entries(2, 0..7).iter().for_each(|other| rewrite.add(other).unwrap());
    assert!(rewrite.finish().is_err());
    assert_eq!(all(&log), entries(1, 0..20));
}

#[test]
fn an_open_segment_whose_end_cannot_be_told_is_refused() {
    let spoilers: [fn(&Path); 3] = [
        |path| fs::File::options().write(true).open(path).unwrap().set_len(2000).unwrap(),
        |path| fs::write(path, [0; SEGMENT_BYTES as usize]).unwrap(),
        |path| fs::remove_file(path).unwrap(),
    ];
    for spoil in spoilers {
        let (_root, dir) = stopped(false);
        spoil(&files(&dir, ".seg")[2]);
        assert!(refusal(&dir).is_damage());
        assert!(Inspection::of(&dir).unwrap().ending.is_err());
    }
}

#[test]
fn a_lost_or_damaged_table_of_positions_is_rebuilt() {
    let (_root, dir) = stopped(true);
    let tables = files(&dir, ".pos");
    assert_eq!(tables.len(), 3);
    fs::remove_file(&tables[0]).unwrap();
    flip(&tables[1], 37);
    flip(&tables[2], 3);
    assert_eq!(all(&CommitLog::open(&dir, options()).unwrap()), entries(1, 0..20));
}

#[test]
fn a_missing_segment_is_named_with_its_entries() {
    let (_root, dir) = stopped(true);
    let middle = files(&dir, ".seg").remove(1);
    fs::remove_file(&middle).unwrap();
    let expected = format!("{} is missing: it holds entries 7 to 13", middle.display());
    let log = CommitLog::open(&dir, options()).unwrap();
    assert_eq!(log.read(EVERYTHING, usize::MAX).unwrap_err().to_string(), expected);
    assert_eq!(log.suspects(), [LogIndex(7)]);
}

#[test]
fn a_lost_or_damaged_manifest_or_vote_is_refused() {
    for name in ["manifest", "vote"] {
        let (_root, dir) = stopped(false);
        let file = files(&dir, name).remove(0);
        flip(&file, 13);
        assert!(matches!(refusal(&dir), Error::Damaged { path, .. } if path == file));
        fs::remove_file(&file).unwrap();
        assert!(matches!(refusal(&dir), Error::Missing { path, .. } if path == file));
    }
}

#[test]
fn a_manifest_from_an_old_copy_deletes_no_segment() {
    let (_root, dir) = stopped(true);
    let manifest = files(&dir, "manifest").remove(0);
    let old = fs::read(&manifest).unwrap();
    append(&CommitLog::open(&dir, options()).unwrap(), &entries(1, 20..23));
    fs::write(&manifest, old).unwrap();
    assert!(matches!(refusal(&dir), Error::Damaged { path, .. } if path == manifest));
}

#[test]
fn files_that_are_not_ours_are_left_alone() {
    let (_root, dir) = stopped(false);
    let names = ["notes.txt", "7.seg", "00000000000000000099.seg.bak", "notes.draft"];
    let foreign_files = names.map(|name| dir.path("commitlog").join(name));
    foreign_files.iter().for_each(|path| fs::write(path, "mine").unwrap());
    CommitLog::open(&dir, options()).unwrap().close().unwrap();
    assert!(foreign_files.iter().all(|path| fs::read(path).unwrap() == b"mine"));
}

#[test]
fn a_torn_tail_is_cut_for_good_even_if_a_later_frame_is_whole() {
    let disk = SimulatedDisk::default();
    let log = open_on(&disk).unwrap();
    append(&log, &entries(1, 0..1));
    wait_for_marker(&log);
    let never = LazyFlush { interval: TIMEOUT * 2, min_bytes: 0, max_delay: TIMEOUT * 2 };
    queue(&log, &entries(1, 1..4), Flush::Lazily(never));
    wait_until("they are written", || log.progress().written == Some(LogIndex(3)));
    drop(log);
    // Entry 1 lost a sector. Entries 2 and 3 reached the disk.
    disk.damage(&files(&dir_on(&disk), ".seg")[0], |bytes| bytes[700..1024].fill(0));

    let log = open_on(&disk).unwrap();
    assert_eq!(all(&log), entries(1, 0..1));
    append(&log, &entries(2, 1..2));
    drop(log);
    assert_eq!(all(&open_on(&disk).unwrap()), [entries(1, 0..1), entries(2, 1..2)].concat());
}

proptest! {
    #[test]
    fn a_manifest_of_any_bytes_holds_no_more_than_they_do(bytes in any::<Vec<u8>>()) {
        if let Ok(manifest) = manifest::Manifest::decode(&bytes) {
            prop_assert_eq!(45 + manifest.segments.len() * 48, bytes.len());
        }
    }

    /// With a right checksum, so that the fields are reached.
    #[test]
    fn every_byte_of_a_header_is_read_and_written_back_alike(mut bytes: [u8; 48], kind in 1..3_u8) {
        bytes[4] = kind;
        let checksum = crc32c::crc32c_append(7 ^ 32, &bytes[4..]);
        bytes[..4].copy_from_slice(&checksum.to_le_bytes());
        let header = frame::Header::decode(&bytes, frame::Salt(7), frame::Position(32)).unwrap();
        prop_assert_eq!(header.encode(frame::Salt(7), frame::Position(32)), bytes);
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    #[test]
    fn any_bytes_over_any_file_give_an_error_or_the_true_entries(
        file: prop::sample::Index,
        start: prop::sample::Index,
        noise in prop::collection::vec(any::<u8>(), 1..700),
    ) {
        let disk = SimulatedDisk::default();
        let log = open_on(&disk).unwrap();
        append(&log, &entries(1, 0..20));
        log.close().unwrap();
        let files: Vec<_> = files(&dir_on(&disk), "").into_iter().filter(|it| !it.ends_with("reserve")).collect();
        disk.damage(file.get::<PathBuf>(&files), |bytes| {
            let start = start.index(bytes.len());
            bytes[start..].iter_mut().zip(&noise).for_each(|(byte, noise)| *byte = *noise);
        });
        if let Ok(log) = open_on(&disk) {
            prop_assert_eq!(log.last(), Some(entry(1, 19, 0).id));
            for expected in entries(1, 0..20) {
                let found = log.read(expected.id.index..expected.id.index.next(), 0);
                prop_assert!(found.map_or_else(|error| error.is_damage(), |found| found == [expected]));
            }
        }
    }
}
