use raftlog_core::{LogIndex, PartitionId};

use crate::outcome::{Applied, Refusal};
use crate::stored::control::Kind;
use crate::stored::{self, CommittedOffset, Generation, GroupExpiry, GroupMember};
use crate::test_log::TestLog;

const FULL: Applied = Applied::Refused(Refusal::TooManyPositions { limit: 20 });

impl TestLog {
    /// Room for 20 positions, and a topic of four partitions.
    fn for_groups() -> Self {
        let mut log = Self::with_limits(|limits| limits.positions = 20);
        log.create("t", 4);
        log
    }

    fn kafka_commit(&mut self, group: &str, partitions: u32) -> Applied {
        let position = |partition_id| stored::Position {
            partition_id,
            offset: Some(0),
            metadata: String::new(),
        };
        let positions = (0..partitions).map(position).collect();
        self.control(Kind::CommitMany(stored::Positions { group: group.into(), positions }))
    }

    fn commit(&mut self, group: &str, partition: &str) -> Applied {
        let commit = CommittedOffset {
            group: group.into(),
            partition: partition.into(),
            ..Default::default()
        };
        self.control(Kind::Commit(commit))
    }

    fn abandoned(&self) -> Vec<&str> {
        let abandoned = self.state.abandoned_groups(LogIndex(self.entries));
        abandoned.into_iter().map(|(name, _)| &**name).collect()
    }
}

#[test]
fn a_full_table_refuses_only_new_kafka_groups() {
    let mut log = TestLog::for_groups();
    log.kafka_commit("old", 2);
    for group in 0..5 {
        assert_eq!(log.kafka_commit(&group.to_string(), 4), Applied::Done);
    }
    assert_eq!(log.kafka_commit("new", 1), FULL);
    assert_eq!(log.kafka_commit("0", 4), Applied::Done);
    assert_eq!(log.kafka_commit("old", 3), Applied::Done);
    assert_eq!(log.commit("billing", "t"), Applied::Done);
}

#[test]
fn only_as_many_idle_kafka_groups_go_as_make_room() {
    let mut log = TestLog::for_groups();
    log.commit("billing", "t");
    for group in ["with a member", "committed again", "a", "b"] {
        log.kafka_commit(group, 4);
    }
    assert_eq!(log.abandoned(), [""; 0]);
    let members = vec![GroupMember::default()];
    log.control(Kind::Generation(Generation {
        group: "with a member".into(),
        members,
        ..Default::default()
    }));
    log.kafka_commit("committed again", 1);
    log.kafka_commit("c", 4);
    assert_eq!(log.abandoned(), ["a"]);
}

/// Tries to expire three groups of two Kafka positions each, and returns how many positions one has left.
/// `mixed` also has a position from another client, and `used` commits again after the leader has looked.
fn positions_left_after_expiry(group: &str) -> usize {
    let mut log = TestLog::for_groups();
    for group in ["idle", "mixed", "used"] {
        log.kafka_commit(group, 2);
    }
    log.commit("mixed", "t#3");
    let idle_since = log.entries;
    log.kafka_commit("used", 1);
    let groups = ["idle", "mixed", "used"].map(String::from).into();
    log.control(Kind::ExpireGroups(GroupExpiry { groups, idle_since }));
    log.state.positions.of_group(group).count()
}

#[test]
fn an_expiry_drops_the_positions_of_an_idle_kafka_group() {
    assert_eq!(positions_left_after_expiry("idle"), 0);
}

#[test]
fn an_expiry_spares_a_position_that_no_kafka_client_committed() {
    assert_eq!(positions_left_after_expiry("mixed"), 1);
}

#[test]
fn an_expiry_spares_a_group_that_was_used_meanwhile() {
    assert_eq!(positions_left_after_expiry("used"), 2);
}

/// Each partition's lag, where the group `a` has committed in `t#1` alone, and `b` in `other`.
fn lags_after(last: Option<(String, PartitionId)>) -> Vec<(String, u64)> {
    let mut log = TestLog::for_groups();
    for partition in ["t", "t#1", "t#1", "t#3", "other"] {
        log.append(partition, None);
    }
    log.commit("a", "t#1");
    log.commit("b", "other");
    log.state
        .positions_after(None, last)
        .map(|position| (position.partition, position.lag))
        .collect()
}

fn all_lags() -> [(String, u64); 4] {
    [("t", 1), ("t#1", 2), ("t#3", 1), ("other", 1)]
        .map(|(partition, lag)| (partition.to_owned(), lag))
}

#[test]
fn a_groups_lag_counts_the_partitions_in_which_it_has_not_committed() {
    assert_eq!(lags_after(None), all_lags());
}

#[test]
fn a_listing_of_positions_goes_on_after_the_last_that_was_shown() {
    assert_eq!(lags_after(Some(("a".into(), PartitionId(1)))), all_lags()[2..]);
}
