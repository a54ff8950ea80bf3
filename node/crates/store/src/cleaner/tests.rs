//! The example in this module's opening comment.

use bytes::Bytes;
use raftlog_core::Offset;
use raftlog_state::entry::command::control_body;
use raftlog_state::entry::moves::{Move, MoveWriter};
use raftlog_state::stored::control::Kind;
use raftlog_state::stored::{TopicSettings, Trim};

use super::*;
use crate::test_store::{TestStore, append, create_topic, upgrade};

const USERS: PartitionId = PartitionId(0);
const CLICKS: PartitionId = PartitionId(1);
const NO_LIMIT: LogIndex = LogIndex(u64::MAX);

/// With its header, the entry takes 200 bytes.
fn record(topic: &str, key: &'static str) -> Bytes {
    const BODY_BYTES: usize = 152;
    let mut bodies = (0..BODY_BYTES).map(|value_bytes| append(topic, key, value_bytes));
    bodies.find(|body| body.len() == BODY_BYTES).unwrap()
}

async fn example() -> TestStore {
    let compacted = TopicSettings {
        has_own_retention: true,
        keep_tombstones_ms: Some(1000),
        ..TopicSettings::default()
    };
    let trim =
        Trim { through: 0, partitions: vec![CLICKS.0], first_offsets: vec![2], last_origin: None };
    let mut log = TestStore::beginning_at(LogIndex(6)).await;
    log.log([
        upgrade(),
        create_topic("users", compacted),
        create_topic("clicks", TopicSettings::default()),
        // After this move, what lives begins at entry 10.
        MoveWriter::default().finish(LogIndex(0)..LogIndex(9)),
        record("users", "a"),
        record("clicks", ""),
        record("users", "b"),
        record("clicks", ""),
        record("users", "a"),
        record("users", "c"),
        record("users", "c"),
        record("clicks", ""),
        control_body(Kind::Trim(trim)),
    ]);
    for last in [9, 12, 15, 18].map(LogIndex) {
        log.apply_before(last.next());
        log.store.index.cut(last);
    }
    log
}

fn survey(log: &TestStore) -> Survey {
    Survey::take(&log.store).ok().unwrap()
}

/// Commits the moves that clean up to entry 16, and returns them.
fn clean(log: &mut TestStore) -> Vec<Bytes> {
    let mut pass = Pass::new(survey(log), LogIndex(16));
    let mut moves = Vec::new();
    while pass.next < pass.end {
        let body = pass.step(&log.store).ok().unwrap().body;
        log.commit([body.clone()]);
        moves.push(body);
    }
    moves
}

#[tokio::test]
async fn a_survey_counts_neither_trimmed_nor_superseded_records_as_live() {
    let survey = survey(&example().await);
    assert_eq!(survey.live_bytes(), 800);
    for (dead_bytes, end) in [(400, 13), (800, 16), (864, 19)] {
        assert_eq!(survey.end_that_frees(dead_bytes), Some(LogIndex(end)));
        assert_ne!(survey.end_that_frees(dead_bytes + 1), Some(LogIndex(end)));
    }
}

#[tokio::test]
async fn the_best_end_is_the_one_with_the_greatest_gain() {
    let min_bytes = 1;
    assert_eq!(survey(&example().await).best_end(NO_LIMIT, min_bytes), Some(LogIndex(16)));
}

#[tokio::test]
async fn each_move_carries_what_lives_in_its_section() {
    let describe = |body: &Bytes| {
        let moved = Move::parse(body).unwrap();
        let origins = moved.batches.iter().flat_map(|batch| &batch.header.origin);
        let batches = Vec::from_iter(
            origins.map(|origin| (PartitionId(origin.partition), origin.first_offset)),
        );
        (moved.entries.start.0..moved.entries.end.0, batches)
    };
    let moves = Vec::from_iter(clean(&mut example().await).iter().map(describe));
    assert_eq!(moves, [(10..13, vec![(USERS, 1)]), (13..16, vec![(USERS, 2)])]);
}

#[tokio::test]
async fn the_moves_free_the_entries_that_they_have_passed() {
    let mut log = example().await;
    clean(&mut log);
    assert_eq!(log.store.state().live_start(), LogIndex(16));
}

#[tokio::test]
async fn moved_records_are_found_at_their_old_offsets() {
    let mut log = example().await;
    clean(&mut log);
    let mut entries_by_offset = Vec::new();
    let walked = log.store.walk(USERS, Offset(0), |Placement { batch, .. }| {
        entries_by_offset.push((batch.first.0, batch.entry.0));
        Ok(true)
    });
    assert_eq!(walked.ok(), Some(true));
    // Offset 3 is superseded, and no move has kept it.
    assert_eq!(entries_by_offset, [(1, 19), (2, 20), (4, 16)]);
}
