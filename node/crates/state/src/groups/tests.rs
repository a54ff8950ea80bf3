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
        let position = |topic_id| stored::Position {
            partition_id: topic_id,
            offset: Some(0),
            metadata: String::new(),
        };
        let positions = (0..partitions).map(position).collect();
        self.control(Kind::CommitMany(stored::Positions { group: group.into(), positions }))
    }

    fn commit(&mut self, group: &str, topic: &str) -> Applied {
        let commit =
            CommittedOffset { group: group.into(), partition: topic.into(), ..Default::default() };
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

#[test]
fn an_expiry_spares_what_was_used_meanwhile_and_what_no_kafka_client_committed() {
    let mut log = TestLog::for_groups();
    for group in ["idle", "mixed", "used"] {
        log.kafka_commit(group, 2);
    }
    log.commit("mixed", "t#3");
    let idle_since = log.entries;
    log.kafka_commit("used", 1);
    let groups = ["idle", "mixed", "used"].map(String::from).into();
    log.control(Kind::ExpireGroups(GroupExpiry { groups, idle_since }));
    let left = ["idle", "mixed", "used"].map(|group| log.state.positions.of_group(group).count());
    assert_eq!(left, [0, 1, 2]);
}

#[test]
fn a_groups_lag_counts_the_partitions_in_which_it_has_not_committed() {
    let mut log = TestLog::for_groups();
    for partition in ["t", "t#1", "t#1", "t#3", "other"] {
        log.append(partition, None);
    }
    log.commit("a", "t#1");
    log.commit("b", "other");
    let lags =
        |last| Vec::from_iter(log.state.positions_after(last).map(|it| (it.partition, it.lag)));
    let all =
        [("t", 1), ("t#1", 2), ("t#3", 1), ("other", 1)].map(|(it, lag)| (it.to_owned(), lag));
    assert_eq!(lags(None), all);
    assert_eq!(lags(Some(("a".into(), PartitionId(1)))), all[2..]);
}
