//! Files that changed behind the log's back.

use std::fs;

use proptest::prelude::*;

use super::*;

#[derive(PartialEq)]
enum Stop {
    Clean,
    Crash,
}

/// A stopped log of 20 entries in three segments, on real files.
fn stopped(stop: Stop) -> (tempfile::TempDir, DataDir) {
    let root = tempfile::tempdir().unwrap();
    let dir = DataDir::open(root.path()).unwrap();
    let log = CommitLog::open(&dir, options()).unwrap();
    append(&log, &entries(1, 0..20));
    wait_for_marker(&log);
    if stop == Stop::Clean {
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

/// A log that was opened after a crash, with a bit flipped in the frame of its last entry.
struct DamagedEnd {
    log: CommitLog,
    segment: PathBuf,
    frame: u64,
    _root: tempfile::TempDir,
}

/// With the damage in the header, and with the damage in the body.
fn damaged_ends() -> [DamagedEnd; 2] {
    [10, 100].map(|into_frame| {
        let (_root, dir) = stopped(Stop::Crash);
        let segment = files(&dir, ".seg").pop().unwrap();
        let body = entries(1, 19..20).remove(0).body;
        let content = fs::read(&segment).unwrap();
        let body_start = content.windows(body.len()).rposition(|window| window == body).unwrap();
        let frame = body_start - frame::HEADER_BYTES;
        flip(&segment, frame + into_frame);
        let log = CommitLog::open(&dir, options()).unwrap();
        DamagedEnd { log, segment, frame: frame as u64, _root }
    })
}

#[test]
fn a_damaged_last_entry_is_not_taken_for_a_torn_tail() {
    for DamagedEnd { log, .. } in &damaged_ends() {
        assert_eq!(log.last(), Some(entry(1, 19, 0).id));
        assert_eq!(log.suspects(), [LogIndex(14)]);
    }
}

#[test]
fn reading_a_damaged_last_entry_names_its_frame() {
    for DamagedEnd { log, segment, frame, .. } in &damaged_ends() {
        let error = log.read(EVERYTHING, usize::MAX).unwrap_err();
        let Error::Damaged { path, position, .. } = &error else { panic!("{error}") };
        assert_eq!((path, position), (segment, frame));
    }
}

#[test]
fn a_damaged_last_entry_can_be_repaired() {
    for DamagedEnd { log, .. } in &damaged_ends() {
        repair(log, 19);
        assert_eq!(all(log), entries(1, 0..20));
    }
}

/// One way to damage the middle segment, which holds entries 7 to 13.
struct Damage {
    spoil: fn(&Path),
    unreadable: Range<u64>,
    /// The first entry, from the damage on, whose id is still known.
    anchor: u64,
}

const DAMAGES: [Damage; 5] = [
    Damage { spoil: |path| flip(path, 3), unreadable: 7..7, anchor: 7 },
    Damage { spoil: |path| flip(path, 40), unreadable: 7..8, anchor: 8 },
    Damage { spoil: |path| flip(path, 200), unreadable: 7..8, anchor: 7 },
    Damage { spoil: cut_short, unreadable: 10..14, anchor: 13 },
    Damage { spoil: |path| fs::remove_file(path).unwrap(), unreadable: 7..14, anchor: 13 },
];

fn cut_short(path: &Path) {
    fs::File::options().write(true).open(path).unwrap().set_len(2000).unwrap();
}

fn opened_with(damage: &Damage) -> (tempfile::TempDir, DataDir, CommitLog) {
    let (root, dir) = stopped(Stop::Clean);
    (damage.spoil)(&files(&dir, ".seg")[1]);
    let log = CommitLog::open(&dir, options()).unwrap();
    (root, dir, log)
}

#[test]
fn a_part_of_an_entry_is_read_unless_that_part_is_damaged() {
    let in_entry_7 = Damage { spoil: |path| flip(path, 200), unreadable: 7..8, anchor: 7 };
    let (_folder, _, log) = opened_with(&in_entry_7);
    let body = entries(1, 7..8).remove(0).body;
    let read = |part: Range<usize>| {
        log.read_part(LogIndex(7), part.clone(), crate::crc32c_of(&body[part])).unwrap()
    };
    assert_eq!(read(300..400), Some(body.slice(300..400)));
    assert_eq!(read(100..200), None);
    assert_eq!(log.read_part(LogIndex(7), 300..5000, 0).unwrap(), None);
}

#[test]
fn exactly_the_damaged_entries_are_refused() {
    for damage in DAMAGES {
        let (_root, _dir, log) = opened_with(&damage);
        assert_eq!(unreadable(&log), Vec::from_iter(damage.unreadable));
    }
}

#[test]
fn examining_a_segment_finds_its_damage() {
    for damage in DAMAGES {
        let (_root, _dir, log) = opened_with(&damage);
        let reader = log.examine(LogIndex(7)).unwrap().unwrap();
        let first_damaged = LogIndex(damage.unreadable.start);
        assert!(reader.check_file().and_then(|()| reader.read(first_damaged)).is_err());
    }
}

#[test]
fn the_anchor_is_the_first_id_that_the_damage_has_left() {
    for damage in DAMAGES {
        let (_root, _dir, log) = opened_with(&damage);
        let reader = log.examine(LogIndex(7)).unwrap().unwrap();
        let anchor = reader.anchor(LogIndex(damage.unreadable.start));
        assert_eq!(anchor, entry(1, damage.anchor, 0).id);
    }
}

#[test]
fn a_repair_cures_damage_for_good() {
    for damage in DAMAGES {
        let (_root, dir, log) = opened_with(&damage);
        // A repair follows a failed read, which may have rebuilt the table of positions.
        unreadable(&log);
        repair(&log, 7);
        assert_eq!(all(&log), entries(1, 0..20));
        drop(log);
        let log = CommitLog::open(&dir, options()).unwrap();
        assert_eq!(all(&log), entries(1, 0..20));
        assert_eq!(log.suspects(), []);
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
    let (_root, dir) = stopped(Stop::Clean);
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
        cut_short,
        |path| fs::write(path, [0; SEGMENT_BYTES as usize]).unwrap(),
        |path| fs::remove_file(path).unwrap(),
    ];
    for spoil in spoilers {
        let (_root, dir) = stopped(Stop::Crash);
        spoil(&files(&dir, ".seg")[2]);
        assert!(refusal(&dir).is_damage());
        assert!(Inspection::of(&dir).unwrap().ending.is_err());
    }
}

#[test]
fn a_lost_or_damaged_table_of_positions_is_rebuilt() {
    let (_root, dir) = stopped(Stop::Clean);
    let tables = files(&dir, ".pos");
    assert_eq!(tables.len(), 3);
    fs::remove_file(&tables[0]).unwrap();
    flip(&tables[1], 37);
    flip(&tables[2], 3);
    assert_eq!(all(&CommitLog::open(&dir, options()).unwrap()), entries(1, 0..20));
}

#[test]
fn a_missing_segment_is_named_with_its_entries() {
    let (_root, dir) = stopped(Stop::Clean);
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
        let (_root, dir) = stopped(Stop::Crash);
        let file = files(&dir, name).remove(0);
        flip(&file, 13);
        assert!(matches!(refusal(&dir), Error::Damaged { path, .. } if path == file));
        fs::remove_file(&file).unwrap();
        assert!(matches!(refusal(&dir), Error::Missing { path, .. } if path == file));
    }
}

#[test]
fn a_manifest_from_an_old_copy_deletes_no_segment() {
    let (_root, dir) = stopped(Stop::Clean);
    let manifest = files(&dir, "manifest").remove(0);
    let old = fs::read(&manifest).unwrap();
    append(&CommitLog::open(&dir, options()).unwrap(), &entries(1, 20..23));
    fs::write(&manifest, old).unwrap();
    assert!(matches!(refusal(&dir), Error::Damaged { path, .. } if path == manifest));
}

#[test]
fn files_that_are_not_ours_are_left_alone() {
    let (_root, dir) = stopped(Stop::Crash);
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
        let mut files = files(&dir_on(&disk), "");
        files.retain(|path| !path.ends_with("reserve"));
        disk.damage(file.get::<PathBuf>(&files), |bytes| {
            let start = start.index(bytes.len());
            bytes[start..].iter_mut().zip(&noise).for_each(|(byte, noise)| *byte = *noise);
        });
        if let Ok(log) = open_on(&disk) {
            prop_assert_eq!(log.last(), Some(entry(1, 19, 0).id));
            for expected in entries(1, 0..20) {
                let found = log.read(expected.id.index..expected.id.index.next(), usize::MAX);
                prop_assert!(found.map_or_else(|error| error.is_damage(), |found| found == [expected]));
            }
        }
    }
}
