//! Files that changed behind the log's back.

use std::fs;

use proptest::prelude::*;

use super::*;

/// A stopped log of 20 entries in three segments, on real files.
fn stopped(clean: bool) -> (tempfile::TempDir, Folder) {
    let root = tempfile::tempdir().unwrap();
    let folder = Folder::open(root.path()).unwrap();
    let log = CommitLog::open(&folder, options()).unwrap();
    append(&log, &entries(1, 0..20));
    wait_for_marker(&log);
    if clean {
        log.close().unwrap();
    }
    (root, folder)
}

fn flip(path: &Path, position: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[position] ^= 0x10;
    fs::write(path, bytes).unwrap();
}

fn refusal(folder: &Folder) -> Error {
    let contents = || files(folder, ".seg").iter().map(|path| fs::read(path).unwrap()).collect();
    let before: Vec<Vec<u8>> = contents();
    let error = CommitLog::open(folder, options()).err().expect("the log opened");
    assert!(before == contents(), "a refused log was changed");
    error
}

#[test]
fn damage_to_the_last_flushed_entry_is_not_taken_for_a_torn_tail() {
    let (_root, folder) = stopped(false);
    let last = files(&folder, ".seg").pop().unwrap();
    let body = entries(1, 19..20).remove(0).body;
    let bytes = fs::read(&last).unwrap();
    let start = bytes.windows(body.len()).rposition(|window| window == body).unwrap();
    flip(&last, start + 100);
    let Error::Damaged { path, position, .. } = refusal(&folder) else { panic!("not damage") };
    assert_eq!((path, position as usize), (last, start - frame::HEADER_BYTES));
}

#[test]
fn a_damaged_frame_in_a_sealed_segment_is_never_served_and_spoils_no_other() {
    for position in [40, 200] {
        let (_root, folder) = stopped(true);
        let first = files(&folder, ".seg").remove(0);
        flip(&first, position);
        let log = CommitLog::open(&folder, options()).unwrap();
        let error = log.read(EVERYTHING, usize::MAX).unwrap_err();
        assert!(matches!(error, Error::Damaged { path, position: 32, .. } if path == first));
        assert_eq!(log.read(LogIndex(1)..LogIndex(20), usize::MAX).unwrap(), entries(1, 1..20));
    }
}

#[test]
fn a_lost_or_damaged_table_of_positions_is_rebuilt() {
    let (_root, folder) = stopped(true);
    let tables = files(&folder, ".pos");
    assert_eq!(tables.len(), 3);
    fs::remove_file(&tables[0]).unwrap();
    flip(&tables[1], 37);
    flip(&tables[2], 3);
    assert_eq!(all(&CommitLog::open(&folder, options()).unwrap()), entries(1, 0..20));
}

#[test]
fn a_missing_segment_is_named_with_its_entries() {
    let (_root, folder) = stopped(true);
    let middle = files(&folder, ".seg").remove(1);
    fs::remove_file(&middle).unwrap();
    let expected = format!("{} is missing: it holds entries 7 to 13", middle.display());
    assert_eq!(refusal(&folder).to_string(), expected);
}

#[test]
fn a_lost_or_damaged_manifest_or_vote_is_refused() {
    for name in ["manifest", "vote"] {
        let (_root, folder) = stopped(false);
        let file = files(&folder, name).remove(0);
        flip(&file, 13);
        assert!(matches!(refusal(&folder), Error::Damaged { path, .. } if path == file));
        fs::remove_file(&file).unwrap();
        assert!(matches!(refusal(&folder), Error::Missing { path, .. } if path == file));
    }
}

#[test]
fn a_manifest_from_an_old_copy_deletes_no_segment() {
    let (_root, folder) = stopped(true);
    let manifest = files(&folder, "manifest").remove(0);
    let old = fs::read(&manifest).unwrap();
    append(&CommitLog::open(&folder, options()).unwrap(), &entries(1, 20..23));
    fs::write(&manifest, old).unwrap();
    assert!(matches!(refusal(&folder), Error::Damaged { path, .. } if path == manifest));
}

#[test]
fn files_that_are_not_ours_are_left_alone() {
    let (_root, folder) = stopped(false);
    let names = ["notes.txt", "7.seg", "00000000000000000099.seg.bak", "notes.draft"];
    let strangers = names.map(|name| folder.path("commitlog").join(name));
    strangers.iter().for_each(|path| fs::write(path, "mine").unwrap());
    CommitLog::open(&folder, options()).unwrap().close().unwrap();
    assert!(strangers.iter().all(|path| fs::read(path).unwrap() == b"mine"));
}

#[test]
fn a_torn_tail_is_cut_for_good_even_if_a_later_frame_is_whole() {
    let disk = SimulatedDisk::default();
    let log = open_on(&disk).unwrap();
    append(&log, &entries(1, 0..1));
    wait_for_marker(&log);
    let never = LazyFlush { interval: PATIENCE * 2, min_bytes: 0, max_delay: PATIENCE * 2 };
    queue(&log, &entries(1, 1..4), Flush::Lazily(never));
    wait_until("they are written", || log.progress().written == Some(LogIndex(3)));
    drop(log);
    // Entry 1 lost a sector. Entries 2 and 3 reached the disk.
    disk.damage(&files(&folder_on(&disk), ".seg")[0], |bytes| bytes[700..1024].fill(0));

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
            prop_assert_eq!(42 + manifest.segments.len() * 48, bytes.len());
        }
    }
}
