//! Whom a repair may trust, and what it does when nobody has a copy.

use bytes::Bytes;
use raftlog_core::{DataDir, EntryId, Flush};
use raftlog_state::version::Version;

use super::fetch::{Answers, MissingEntry, RepairPlan, decide};
use super::*;

const COMMITTED: MissingEntry = MissingEntry {
    index: LogIndex(5),
    anchor: LogIndex(5),
    committed: Some(LogIndex(9)),
    has_been_async: false,
    since_opening: Duration::ZERO,
    raft_runs: false,
};
const UNCOMMITTED: MissingEntry = MissingEntry { committed: Some(LogIndex(4)), ..COMMITTED };

fn nobody_has_it() -> Answers {
    Answers { asked: 2, ..Answers::default() }
}

fn superseded() -> Answers {
    Answers { is_superseded: true, ..nobody_has_it() }
}

#[test]
fn a_repair_gives_up_only_when_every_node_has_answered() {
    assert_eq!(decide(COMMITTED, nobody_has_it()), RepairPlan::NoCopy);
    let one_is_silent = Answers { silent: vec!["n2".into()], ..nobody_has_it() };
    assert_eq!(decide(COMMITTED, one_is_silent), RepairPlan::WaitFor("n2".into()));
}

#[test]
fn an_entry_is_cut_only_once_the_cluster_has_ruled_it_out() {
    assert!(matches!(decide(UNCOMMITTED, nobody_has_it()), RepairPlan::WaitFor(_)));
    assert_eq!(decide(UNCOMMITTED, superseded()), RepairPlan::Truncate);
}

#[test]
fn a_committed_entry_is_never_cut() {
    assert!(matches!(decide(COMMITTED, superseded()), RepairPlan::WaitFor(_)));
}

#[test]
fn what_the_async_mode_lost_is_cut_only_once_every_node_has_answered() {
    let missing = MissingEntry { has_been_async: true, ..COMMITTED };
    assert_eq!(decide(missing, superseded()), RepairPlan::Truncate);
    let one_is_silent = Answers { silent: vec!["n2".into()], ..superseded() };
    assert_eq!(decide(missing, one_is_silent), RepairPlan::WaitFor("n2".into()));
}

/// The async flush mode may have lost it on a majority.
const MAYBE_LOST: MissingEntry = MissingEntry { has_been_async: true, ..COMMITTED };

#[test]
fn only_a_starting_node_waits_for_a_lost_entry_to_be_replaced() {
    assert!(matches!(decide(MAYBE_LOST, nobody_has_it()), RepairPlan::WaitFor(_)));
    let running = MissingEntry { raft_runs: true, ..MAYBE_LOST };
    assert_eq!(decide(running, nobody_has_it()), RepairPlan::NoCopy);
}

#[test]
fn the_wait_for_a_lost_entry_to_be_replaced_has_an_end() {
    let late = MissingEntry { since_opening: Duration::from_secs(30), ..MAYBE_LOST };
    assert_eq!(decide(late, nobody_has_it()), RepairPlan::NoCopy);
}

#[test]
fn the_log_is_never_cut_under_a_running_raft() {
    let missing = MissingEntry { raft_runs: true, ..UNCOMMITTED };
    assert!(matches!(decide(missing, superseded()), RepairPlan::WaitFor(_)));
}

#[test]
fn an_expired_entry_is_replaced_by_a_snapshot() {
    let snapshot = Bytes::from_static(b"snapshot");
    let answers = Answers { snapshot: Some((snapshot.clone(), Version::FIRST)), ..superseded() };
    assert_eq!(decide(COMMITTED, answers), RepairPlan::InstallSnapshot(snapshot, Version::FIRST));
}

fn id(term: u64, index: u64) -> EntryId {
    EntryId { term, leader: 1, index: LogIndex(index) }
}

/// A node whose entries 0 to 3 are of term 2.
async fn node_that_has_committed(committed: u64) -> Arc<Repairer> {
    let storage = Storage::for_test(&DataDir::in_memory()).await;
    let entries = (0..4).map(|index| Entry { id: id(2, index), body: "body".into() });
    storage.log.append(entries.collect(), Flush::Now, Box::new(())).unwrap();
    storage.log.set_committed(LogIndex(committed));
    Repairer::new(storage, Peers::for_test())
}

#[tokio::test]
async fn entries_are_served_only_up_to_an_anchor_that_both_logs_have() {
    let node = node_that_has_committed(0).await;
    let served = node.serve_entries(LogIndex(1), id(2, 2)).await.unwrap();
    let indexes = Vec::from_iter(served.entries.iter().map(|entry| entry.id.unwrap().index));
    assert_eq!(indexes, [1, 2]);
    assert_eq!(node.serve_entries(LogIndex(1), id(3, 2)).await.unwrap().entries, []);
}

#[tokio::test]
async fn another_entry_at_the_anchor_supersedes_it_only_once_it_is_committed() {
    for (committed, is_superseded) in [(1, false), (2, true)] {
        let node = node_that_has_committed(committed).await;
        let served = node.serve_entries(LogIndex(2), id(3, 2)).await.unwrap();
        assert_eq!(served.is_superseded, is_superseded);
    }
}
