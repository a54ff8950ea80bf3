use raftlog_core::{LogIndex, Offset, PartitionId};

use crate::entry::command::boundary_body;
use crate::entry::moves::MoveWriter;
use crate::stored::control::Kind;
use crate::stored::{
    ArchiveChange, ArchiveFile, Boundary, Cleared, FileId, Replacement, Trim, Truncation,
    topic_change,
};
use crate::test_log::TestLog;
use crate::{Applied, Refusal};

const T: PartitionId = PartitionId(0);
const REFUSED: Applied = Applied::Refused(Refusal::ArchiveChanged);

/// The topic `t` has ten records.
fn log() -> TestLog {
    let mut log = TestLog::with_limits(|_| ());
    (0..10).for_each(|_| _ = log.append("t", None));
    log
}

fn change(built_at: u64, ranges: &[(u64, u64)]) -> Kind {
    let replacement = |&(start_offset, end_offset): &(u64, u64)| {
        let id = Some(FileId { built_at, random: 1 + start_offset });
        let file = ArchiveFile {
            id,
            first_offset: start_offset,
            end_offset,
            bytes: 100,
            ..ArchiveFile::default()
        };
        Replacement { start_offset, end_offset, file: Some(file), ..Replacement::default() }
    };
    let replacements = ranges.iter().map(replacement).collect();
    Kind::ChangeArchive(ArchiveChange {
        built_at,
        cluster_id: "c".into(),
        replacements,
        ..ArchiveChange::default()
    })
}

impl TestLog {
    fn archive(&mut self, ranges: &[(u64, u64)]) -> Applied {
        self.control(change(self.entries, ranges))
    }

    fn ranges(&self) -> Vec<(u64, u64)> {
        self.state.archive.files_of(T).map(|file| (file.first_offset, file.end_offset)).collect()
    }

    fn erase(&mut self) {
        assert_eq!(
            self.change_topic("t", topic_change::Kind::Erase(vec![7; 32].into())),
            Applied::Done
        );
    }

    fn pass_before(&mut self, end: u64) {
        let moved = MoveWriter::default().finish(self.state.live_start()..LogIndex(end));
        assert_eq!(self.apply(&moved), Applied::Moved);
    }

    fn set_boundary(&mut self) -> u64 {
        self.apply(&boundary_body(Boundary::default()));
        self.entries
    }
}

#[test]
fn a_file_must_adjoin_the_last_and_replace_only_whole_files() {
    let mut log = log();
    assert_eq!(log.archive(&[(0, 3), (3, 6)]), Applied::Done);
    for unfit in [(7, 9), (1, 6), (0, 4), (6, 11)] {
        assert_eq!(log.archive(&[(0, 3), unfit]), REFUSED, "{unfit:?}");
    }
    assert_eq!(log.ranges(), [(0, 3), (3, 6)]);
    assert_eq!(log.archive(&[(3, 8)]), Applied::Done);
    assert_eq!((log.ranges(), log.state.archive.end_of(T)), (vec![(0, 3), (3, 8)], Offset(8)));
    assert_eq!(log.state.archive.sizes().local_bytes, 200);
}

#[test]
fn a_file_is_garbage_exactly_when_it_can_no_longer_be_listed() {
    let mut log = log();
    let built_at = log.entries;
    let id = FileId { built_at, random: 1 };
    assert!(!log.state.archive.is_garbage(id));
    log.archive(&[]);
    assert!(log.state.archive.is_garbage(id));
    assert_eq!(log.control(change(built_at, &[(0, 3)])), REFUSED);
}

#[test]
fn a_truncation_drops_whole_files_and_notes_the_one_that_it_cuts() {
    let mut log = log();
    log.archive(&[(0, 3), (3, 6)]);
    log.control(Kind::Tick(500));
    log.change_topic("t", topic_change::Kind::Truncate(Truncation { partition: 0, before: 4 }));
    log.control(Kind::Tick(900));
    log.change_topic("t", topic_change::Kind::Truncate(Truncation { partition: 0, before: 5 }));
    assert_eq!(log.ranges(), [(3, 6)]);
    assert_eq!(log.state.archive.partition(T).cut_since_ms, Some(500));
    log.change_topic("t", topic_change::Kind::Delete(true));
    assert_eq!((log.ranges(), log.state.archive.cut_partitions().count()), (Vec::new(), 0));
}

#[test]
fn an_erasure_is_forgotten_only_once_both_the_log_and_the_files_are_clear() {
    let mut log = log();
    log.archive(&[(0, 10)]);
    log.erase();
    log.pass_before(log.entries + 1);
    assert_eq!(log.state.erasures.len(), 1);
    let Kind::ChangeArchive(empty) = change(log.entries, &[]) else { unreachable!() };
    let cleared = Some(Cleared { through: log.entries, clock_ms: 0 });
    log.control(Kind::ChangeArchive(ArchiveChange { cleared, ..empty }));
    assert!(log.state.erasures.is_empty());
}

#[test]
fn a_file_from_before_a_forgotten_erasure_is_refused() {
    let mut log = log();
    log.archive(&[]);
    let built_at = log.entries;
    log.erase();
    log.pass_before(log.entries + 1);
    assert!(log.state.erasures.is_empty());
    assert_eq!(log.control(change(built_at, &[(0, 3)])), REFUSED);
}

#[test]
fn a_trim_gives_a_deadline_only_to_the_stretch_that_holds_its_records() {
    let mut log = log();
    let first_boundary = log.set_boundary();
    log.append("t", None);
    log.set_boundary();
    log.control(Kind::Tick(500));
    log.control(Kind::Trim(Trim {
        through: 0,
        partitions: vec![0],
        first_offsets: vec![2],
        last_origin: Some(3),
    }));
    let since =
        Vec::from_iter(log.state.deadlines.closed().iter().map(|stretch| stretch.hidden_since_ms));
    assert_eq!(since, [Some(500), None]);
    log.pass_before(first_boundary);
    log.control(Kind::Trim(Trim {
        through: 0,
        partitions: vec![0],
        first_offsets: vec![3],
        last_origin: Some(4),
    }));
    assert!(!log.state.deadlines.are_pending());
}
