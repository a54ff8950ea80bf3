use proptest::prelude::*;

use super::*;

const KEEP_NOTHING: u64 = 0;

/// Adds one batch per entry, cutting a run wherever asked. Returns each partition's batches. Those of three
/// records have a checksum, so the runs are of both layouts.
fn fill(
    index: &PartitionIndex,
    steps: &[(u32, u32, bool)],
) -> BTreeMap<PartitionId, Vec<Placement>> {
    let mut model = BTreeMap::<PartitionId, Vec<Placement>>::new();
    for (entry, &(partition, records, cut)) in (0..).map(LogIndex).zip(steps) {
        let batches = model.entry(PartitionId(partition)).or_default();
        let first = batches.last().map_or(Offset(0), |last| last.batch.end());
        let batch = Batch { first, records, timestamp_ms: entry.0 as i64 - 5, entry };
        let batch = if records == 3 { with_checksum(batch) } else { batch.into() };
        batches.push(batch);
        index.add(PartitionId(partition), batch);
        if cut {
            index.save(&index.cut(entry), KEEP_NOTHING).unwrap();
        }
    }
    model
}

fn with_checksum(batch: Batch) -> Placement {
    let checksum = Some(batch.entry.0 as u32 % 2);
    Placement { position: 9, bytes: 200, checksum, counted_bytes: 150, ..batch.into() }
}

proptest! {
    #[test]
    fn every_offset_leads_to_its_batch(
        steps in prop::collection::vec((0..6_u32, 1..4_u32, prop::bool::weighted(0.3)), 0..80),
    ) {
        let index = PartitionIndex::open(&DataDir::in_memory(), LogIndex(0)).unwrap();
        for (partition, batches) in fill(&index, &steps) {
            for (slot, Placement { batch, .. }) in batches.iter().enumerate() {
                for offset in batch.first.0..batch.end().0 {
                    let found = index.find(partition, Offset(offset), 3).unwrap();
                    prop_assert!((1..=3).contains(&found.len()));
                    prop_assert_eq!(&found[..], &batches[slot..slot + found.len()]);
                }
            }
            prop_assert_eq!(index.find(partition, batches.last().unwrap().batch.end(), 3).unwrap(), []);
        }
    }
}

#[test]
fn a_run_that_could_not_be_saved_is_saved_with_the_next() {
    let root = tempfile::tempdir().unwrap();
    let dir = DataDir::open(root.path()).unwrap();
    let index = PartitionIndex::open(&dir, LogIndex(0)).unwrap();
    let obstacle = root.path().join("index/00000000000000000000-00000000000000000000.idx.draft");
    std::fs::create_dir_all(&obstacle).unwrap();
    assert!(index.save(&index.cut(LogIndex(0)), KEEP_NOTHING).is_err());
    std::fs::remove_dir(obstacle).unwrap();
    index.save(&index.cut(LogIndex(1)), KEEP_NOTHING).unwrap();
    let reopened = PartitionIndex::open(&dir, LogIndex(0)).unwrap();
    assert_eq!(reopened.run_ends(), [LogIndex(0), LogIndex(1)]);
}

fn three_runs_on_disk() -> (tempfile::TempDir, DataDir, Vec<std::path::PathBuf>) {
    let root = tempfile::tempdir().unwrap();
    let dir = DataDir::open(root.path()).unwrap();
    fill(&PartitionIndex::open(&dir, LogIndex(0)).unwrap(), &[(0, 2, true); 3]);
    let inside = dir.child("index").unwrap();
    let files = inside.list().unwrap().iter().map(|name| inside.path(name)).collect();
    (root, dir, files)
}

#[test]
fn runs_after_a_missing_or_cut_one_are_not_used() {
    for spoil in [|path: &_| std::fs::remove_file(path), |path: &_| std::fs::write(path, "RLOG")] {
        let (_root, dir, files) = three_runs_on_disk();
        assert_eq!(PartitionIndex::open(&dir, LogIndex(0)).unwrap().run_ends().len(), 3);
        let path: &std::path::PathBuf = &files[1];
        spoil(path).unwrap();
        let index = PartitionIndex::open(&dir, LogIndex(0)).unwrap();
        assert_eq!(index.run_ends(), [LogIndex(0)]);
        index.keep(LogIndex(0)..LogIndex(1)).unwrap();
        assert_eq!(
            files.iter().map(|file| file.exists()).collect::<Vec<_>>(),
            [true, false, false]
        );
    }
}

#[test]
fn a_damaged_item_is_an_error_that_names_its_run() {
    let (_root, dir, files) = three_runs_on_disk();
    let mut bytes = std::fs::read(&files[1]).unwrap();
    bytes[50] ^= 1;
    std::fs::write(&files[1], bytes).unwrap();
    let index = PartitionIndex::open(&dir, LogIndex(0)).unwrap();
    let error = index.find(PartitionId(0), Offset(2), 1).unwrap_err();
    assert!(matches!(error, Error::Damaged { path, .. } if path == files[1]));
}

proptest! {
    #[test]
    fn any_bytes_over_a_run_give_an_error_nothing_or_the_true_batch(
        start: prop::sample::Index,
        noise in prop::collection::vec(any::<u8>(), 1..100),
        length: Option<prop::sample::Index>,
        records in 2..=3_u32,
    ) {
        let dir = DataDir::in_memory();
        let steps = [(0, 2, false), (1, 1, false), (0, records, true)];
        let model = fill(&PartitionIndex::open(&dir, LogIndex(0)).unwrap(), &steps);
        let inside = dir.child("index").unwrap();
        let name = inside.list().unwrap().remove(0);
        let file = inside.map(&name).unwrap().unwrap();
        let mut bytes = file.clone().slice(0..file.len()).unwrap().to_vec();
        let start = start.index(bytes.len());
        bytes[start..].iter_mut().zip(&noise).for_each(|(byte, noise)| *byte = *noise);
        bytes.truncate(length.map_or(usize::MAX, |length| length.index(bytes.len())));
        inside.replace(&name, &bytes).unwrap();

        let found = PartitionIndex::open(&dir, LogIndex(0)).unwrap().find(PartitionId(0), Offset(3), 1);
        prop_assert!(found.unwrap_or_default().iter().all(|batch| *batch == model[&PartitionId(0)][1]));
    }
}

#[test]
fn keys_are_found_newest_first_on_the_heap_in_an_unsaved_run_and_in_a_file() {
    let dir = DataDir::in_memory();
    let index = PartitionIndex::open(&dir, LogIndex(0)).unwrap();
    for part in 0..3 {
        for partition in [PartitionId(1), PartitionId(0)] {
            let offsets = (part * 100..part * 100 + 100).map(Offset);
            let key = |offset: Offset| {
                if offset.0 % 40 == partition.0.into() { &b"k"[..] } else { b"other" }
            };
            index.add_keys(partition, offsets.map(|offset| (offset, KeyHash::of(key(offset)))));
        }
        match part {
            0 => index.save(&index.cut(LogIndex(0)), KEEP_NOTHING).unwrap(),
            1 => drop(index.cut(LogIndex(1))),
            _ => {}
        }
    }
    let find = |before, limit| index.find_key(PartitionId(0), b"k", Offset(before), limit).unwrap();
    assert_eq!(find(300, 99), [280, 240, 200, 160, 120, 80, 40, 0].map(Offset));
    assert_eq!(find(160, 3), [120, 80, 40].map(Offset));
    assert_eq!(index.find_key(PartitionId(2), b"k", Offset(300), 9).unwrap(), []);
}

#[test]
fn a_run_that_turns_unreadable_is_reported_as_damage() {
    let (_root, dir, files) = three_runs_on_disk();
    let index = PartitionIndex::open(&dir, LogIndex(0)).unwrap();
    // Its mapped page would now raise SIGBUS, as that of a bad sector does.
    std::fs::write(&files[1], "").unwrap();
    let error = index.find(PartitionId(0), Offset(2), 1).unwrap_err();
    assert!(matches!(&error, Error::Damaged { path, .. } if *path == files[1]), "{error}");
}

proptest! {
    /// With few hashes a long run is bisected, and otherwise it is read in order.
    #[test]
    fn the_records_of_some_hashes_are_found_in_either_layout_moved_or_not(
        has_checksum: bool,
        count in prop_oneof![0..70_u64, 5000..5100_u64],
        hashes in prop::collection::btree_set((0..50_u32).prop_map(KeyHash), 0..5),
    ) {
        let index = PartitionIndex::open(&DataDir::in_memory(), LogIndex(0)).unwrap();
        let keys = |offsets: Range<u64>| offsets.map(|offset| (Offset(offset), KeyHash(offset as u32 % 50)));
        let batch = Batch { first: Offset(0), records: 1, timestamp_ms: 0, entry: LogIndex(1) };
        let placement = if has_checksum { with_checksum(batch) } else { batch.into() };
        index.add_moved(PartitionId(1), Placement { origin: LogIndex(0), ..placement }, keys(0..count));
        for partition in [0, 1, 2].map(PartitionId) {
            index.add_keys(partition, keys(count..2 * count));
        }
        index.save(&index.cut(LogIndex(1)), KEEP_NOTHING).unwrap();
        index.add_keys(PartitionId(1), keys(2 * count..3 * count));

        let mut found = Vec::new();
        index.visit_keys(PartitionId(1), &hashes, |offset| found.push(offset)).unwrap();
        found.sort();
        let expected = keys(0..3 * count).filter(|(_, hash)| hashes.contains(hash));
        prop_assert_eq!(found, Vec::from_iter(expected.map(|(offset, _)| offset)));
        prop_assert_eq!(index.verify(LogIndex(1)).unwrap() as u64, 1 + 4 * count);
    }
}
