use raftlog_proto::made_up_producer_id;

use super::*;
use crate::stored::{Truncation, topic_change};
use crate::test_log::{NOW_MS, TestLog};

fn room_for(producers: u64) -> TestLog {
    TestLog::with_limits(|limits| limits.producers = producers)
}

fn made_up(seconds_ago: i64) -> String {
    made_up_producer_id(NOW_MS - 1000 * seconds_ago, 7)
}

fn kafka(seconds_ago: i64) -> String {
    kafka_producer_name(kafka_producer_id(NOW_MS - 1000 * seconds_ago, 7))
}

/// What became of a batch.
#[derive(Debug, PartialEq)]
enum Answer {
    New,
    Duplicate,
    Forgotten,
    Refused(Refusal),
}

impl TestLog {
    fn send(&mut self, partition: &str, id: &str, sequence: u64) -> Answer {
        self.send_at(partition, ProducerView { id, sequence, epoch: None })
    }

    fn send_at(&mut self, partition: &str, sender: ProducerView<'_>) -> Answer {
        match self.append(partition, Some(sender)) {
            Applied::New(..) => Answer::New,
            Applied::Duplicate(_) => Answer::Duplicate,
            Applied::Refused(Refusal::ProducerForgotten { .. }) => Answer::Forgotten,
            Applied::Refused(refusal) => Answer::Refused(refusal),
            other => panic!("{other:?}"),
        }
    }
}

/// A table for two producers, to which the ids of 30, 20 and 10 seconds ago have come.
fn after_forgetting_a_made_up_id() -> TestLog {
    let mut log = room_for(2);
    for age in [30, 20, 10] {
        assert_eq!(log.send("t", &made_up(age), 0), Answer::New);
    }
    log
}

#[test]
fn only_the_forgotten_made_up_id_is_refused() {
    let mut log = after_forgetting_a_made_up_id();
    assert_eq!(log.send("t", &made_up(30), 0), Answer::Forgotten);
    assert_eq!(log.send("t", &made_up(20), 0), Answer::Duplicate);
}

#[test]
fn an_id_that_was_issued_after_the_forgotten_one_is_admitted() {
    assert_eq!(after_forgetting_a_made_up_id().send("t", &made_up(29), 0), Answer::New);
}

/// A table for three producers, to which the name `import` has come, and then many made-up ids.
fn with_a_name_among_made_up_ids() -> TestLog {
    let mut log = room_for(3);
    log.send("t", "import", 0);
    for age in (1..20).rev() {
        assert_eq!(log.send("t", &made_up(age), 0), Answer::New);
    }
    log
}

#[test]
fn a_chosen_name_outlasts_made_up_ids() {
    assert_eq!(with_a_name_among_made_up_ids().send("t", "import", 0), Answer::Duplicate);
}

#[test]
fn a_forgotten_name_is_refused() {
    let mut log = with_a_name_among_made_up_ids();
    for name in ["a", "b", "c"] {
        assert_eq!(log.send("t", name, 0), Answer::New);
    }
    assert_eq!(log.send("t", "import", 0), Answer::Forgotten);
}

#[test]
fn a_busy_topic_costs_a_quiet_one_no_producer() {
    let mut log = room_for(10);
    log.send("quiet", &made_up(100), 0);
    for age in (1..50).rev() {
        log.send("busy", &made_up(age), 0);
    }
    assert_eq!(log.send("quiet", &made_up(100), 0), Answer::Duplicate);
    assert_eq!(log.send("quiet", &made_up(99), 0), Answer::New);
}

#[test]
fn a_known_producer_may_go_on_to_another_partition_though_its_id_is_old() {
    let mut log = room_for(3);
    log.create("t", 2);
    for (sequence, age) in (0..).zip((1..10).rev()) {
        assert_eq!(log.send("t", &made_up(100), sequence), Answer::New);
        log.send("t", &made_up(age), 0);
    }
    assert_eq!(log.send("t#1", &made_up(100), 0), Answer::New);
}

#[test]
fn an_id_from_a_clock_that_is_ahead_keeps_no_other_out() {
    let mut log = room_for(1);
    log.send("t", &made_up(-3600), 0);
    log.send("t", &made_up(5), 0);
    assert_eq!(log.send("t", &made_up(-3600), 0), Answer::Forgotten);
    assert_eq!(log.send("t", &made_up(0), 0), Answer::New);
}

#[test]
fn a_forgotten_kafka_producer_is_refused_until_it_takes_a_later_epoch() {
    let mut log = room_for(2);
    log.create("t", 2);
    let id = kafka(100);
    let at = |epoch, sequence| ProducerView { id: &id, sequence, epoch: Some(epoch) };
    let mut age = 50;
    for epoch in 0..3 {
        assert_eq!(log.send_at("t", at(epoch, 0)), Answer::New);
        if let Some(earlier) = epoch.checked_sub(1) {
            assert_eq!(log.send_at("t#1", at(earlier, 4)), Answer::Forgotten);
        }
        for _ in 0..2 {
            age -= 1;
            log.send("t", &made_up(age), 0);
        }
        for sequence in [0, 1] {
            assert_eq!(log.send_at("t", at(epoch, sequence)), Answer::Forgotten);
        }
    }
}

#[test]
fn windows_shrink_before_any_producer_goes() {
    let mut log = TestLog::with_limits(|limits| limits.earlier_batches = 2);
    log.send("t", "quiet", 0);
    for sequence in 0..10 {
        log.send("t", "busy", sequence);
    }
    assert_eq!(log.send("t", "quiet", 0), Answer::Duplicate);
    let too_old = Refusal::SequenceTooOld { sequence: 6, next_sequence: 10 };
    assert_eq!(log.send("t", "busy", 6), Answer::Refused(too_old));
    assert_eq!(log.send("t", "busy", 7), Answer::Duplicate);
}

/// A table whose 8 windows and 4 hashes are all taken by names in the topic `t`.
fn full_of_names() -> TestLog {
    let mut log = TestLog::with_limits(|limits| {
        limits.producers = 8;
        limits.forgotten_names = 4;
    });
    for name in 0..12 {
        assert_eq!(log.send("t", &name.to_string(), 0), Answer::New);
    }
    assert_eq!(log.send("t", "new", 0), Answer::Refused(Refusal::TooManyProducers { limit: 4 }));
    log
}

#[test]
fn when_nothing_can_go_only_the_largest_topics_new_producers_are_refused() {
    let mut log = full_of_names();
    assert_eq!(log.send("t", "11", 1), Answer::New);
    for age in (1..10).rev() {
        assert_eq!(log.send("other", &made_up(age), 0), Answer::New);
    }
}

#[test]
fn removing_a_topics_records_makes_room_for_new_names() {
    let truncation = topic_change::Kind::Truncate(Truncation { partition: 0, before: 12 });
    for removal in [truncation, topic_change::Kind::Delete(true)] {
        let mut log = full_of_names();
        log.change_topic("t", removal);
        assert_eq!(log.send("t", "new", 0), Answer::New);
    }
}

#[test]
fn a_deleted_topic_leaves_nothing() {
    let mut log = full_of_names();
    log.change_topic("t", topic_change::Kind::Delete(true));
    assert_eq!(log.state.to_stored().topic_producers, []);
}

#[test]
fn an_upgrade_keeps_every_producers_batches() {
    let mut log = TestLog::at_version_2();
    log.create("t", 2);
    let senders = |sequence| {
        let named = ProducerView { id: "kafka-1", sequence, epoch: None };
        [named, ProducerView { id: "kafka-5", sequence, epoch: Some(3) }]
    };
    let mut batches = Vec::new();
    for sequence in 0..3 {
        for partition in ["t", "t#1"] {
            batches.extend(senders(sequence).map(|sender| (partition, sender)));
        }
    }
    for (partition, sender) in &batches {
        assert_eq!(log.send_at(partition, *sender), Answer::New);
    }
    log.upgrade(|_| {});
    for (partition, sender) in &batches {
        assert_eq!(log.send_at(partition, *sender), Answer::Duplicate);
    }
}

#[test]
fn a_name_from_version_2_that_looks_like_kafkas_is_refused_once_forgotten() {
    let mut log = TestLog::at_version_2();
    log.create("t", 1);
    assert_eq!(log.send("t", "kafka-1", 0), Answer::New);
    log.upgrade(|limits| limits.producers = 2);
    for other in 0..10 {
        assert_eq!(log.send("t", &format!("other-{other}"), 0), Answer::New);
    }
    assert_eq!(log.send("t", "kafka-1", 0), Answer::Forgotten);
}

#[test]
fn chosen_ids_are_listed_by_topic_until_they_are_forgotten() {
    let mut log = room_for(4);
    for (topic, id) in [("t", "b"), ("u", "c"), ("t", "a"), ("t", &made_up(1))] {
        assert_eq!(log.send(topic, id, 0), Answer::New);
    }
    let ids = |log: &TestLog, first: &str| {
        let reloaded = ShardState::from_stored(log.state.to_stored());
        let ids = reloaded.producer_ids_from(reloaded.topic("t").unwrap(), first);
        Vec::from_iter(ids).join(" ")
    };
    assert_eq!([ids(&log, ""), ids(&log, "aa")], ["a b", "b"]);
    for id in ["d", "e"] {
        assert_eq!(log.send("t", id, 0), Answer::New);
    }
    assert_eq!(ids(&log, ""), "a d e");
}
