//! Each validator fails on a bad history.

use raftlog_client::{Action, Reason};

use super::super::history::queue::{Lease, Queue, Said};
use super::super::history::table::{Page, Row, Table};
use super::super::history::{Delivery, Read};
use super::*;

fn value(serial: u64) -> Value {
    Value { serial, checksum: 0 }
}

/// Checks that after `spoil`, a good history breaks `expected` and no other guarantee.
#[track_caller]
fn breaks(expected: &[&str], spoil: impl FnOnce(&mut History)) {
    let during = |start| Duration::from_secs(start)..Duration::from_secs(start + 1);
    let append = |start, serials: &[u64], fate| Append {
        during: during(start),
        values: serials.iter().copied().map(value).collect(),
        fate,
    };
    let log: Vec<_> = (0..).zip([10, 11, 12, 15].map(value)).collect();
    let mut history = History {
        appends: vec![
            append(0, &[10, 11], Fate::Acknowledged(0)),
            append(2, &[12], Fate::Unknown),
            append(2, &[13], Fate::NotWritten),
            append(2, &[14, 16], Fate::Unknown),
            append(6, &[15], Fate::Acknowledged(3)),
        ],
        reads: vec![Read { during: during(4), from: 1, records: log[1..3].to_vec(), end: Some(3) }],
        replicas: vec![log; 2],
        firsts: vec![0; 2],
        finds: vec![Find { key: 11, known_length: 2, records: vec![(1, value(11))] }],
        wins: vec![(0, 0), (1, 1)],
        fenced_end: 2,
        commits: vec![3],
        fetches: vec![(0, Some(3))],
        due_ms: vec![50],
        deliveries: vec![Delivery { serial: 0, timestamp_ms: 50, seen_ms: 51 }],
        delayed_end: 1,
        queue: good_queue(),
        table: good_table(),
        ..History::default()
    };
    spoil(&mut history);
    let found = violations(&history);
    assert!(found.iter().map(|(name, _)| name).eq(expected), "{found:#?}");
}

/// Jobs 0 and 8 share a key. The first is retried and then done, and job 1 is a dead letter.
fn good_queue() -> Queue {
    let during = |ms| Duration::from_millis(ms)..Duration::from_millis(ms + 5);
    let lease = |job, number, ms, action| {
        let said = vec![Said { action, during: during(ms + 10), has_counted: true }];
        Lease { job, number, during: during(ms), said }
    };
    let leases = vec![
        lease(0, 1, 0, Some(Action::Retry)),
        lease(0, 2, 20, None),
        lease(8, 1, 40, Some(Action::Ack)),
        lease(1, 1, 0, Some(Action::Reject)),
    ];
    Queue {
        is_set_up: true,
        jobs: vec![0, 1, 8],
        leases,
        done: vec![0],
        dead: vec![1],
        redriven: vec![1],
    }
}

/// The first of three records is superseded, and a fourth was never acknowledged.
fn good_table() -> Table {
    let row = |serial, key, offset| Row { partition: 0, key, value: value(serial), offset };
    let rows = vec![row(0, 7, Some(0)), row(1, 8, Some(1)), row(2, 7, Some(2)), row(3, 9, None)];
    let page = Page { partition: 0, offsets: 0..3, records: vec![(1, value(1)), (2, value(2))] };
    Table { rows, pages: vec![page], ..Table::default() }
}

fn everywhere(history: &mut History, change: impl Fn(&mut Vec<(u64, Value)>)) {
    history.replicas.iter_mut().for_each(change);
}

#[test]
fn a_good_history_breaks_nothing() {
    breaks(&[], |_| {});
}

#[test]
fn retention_excuses_only_what_lies_below_one_agreed_first_offset() {
    let trim = |history: &mut History, firsts: [u64; 2]| {
        everywhere(history, |log| _ = log.remove(0));
        history.firsts = firsts.into();
    };
    breaks(&[], |history| trim(history, [1, 1]));
    breaks(&[VALIDATORS[0].0, VALIDATORS[2].0], |history| trim(history, [0, 0]));
    breaks(&[VALIDATORS[6].0], |history| trim(history, [1, 2]));
}

#[test]
fn a_lost_or_moved_record_is_caught() {
    breaks(&[VALIDATORS[0].0], |history| everywhere(history, |log| log.truncate(3)));
    breaks(&[VALIDATORS[0].0], |history| history.appends[4].fate = Fate::Acknowledged(4));
}

#[test]
fn a_doubled_or_changed_record_is_caught() {
    breaks(&[VALIDATORS[1].0], |history| everywhere(history, |log| log.push((4, value(15)))));
    breaks(&[VALIDATORS[1].0], |history| {
        everywhere(history, |log| log.push((4, Value { serial: 14, checksum: 1 })))
    });
}

#[test]
fn a_gap_a_skipping_reader_or_half_a_batch_is_caught() {
    breaks(&[VALIDATORS[2].0], |history| {
        everywhere(history, |log| log.extend([(5, value(14)), (6, value(16))]))
    });
    breaks(&[VALIDATORS[2].0], |history| history.reads[0].from = 0);
    breaks(&[VALIDATORS[2].0], |history| everywhere(history, |log| log.push((4, value(14)))));
}

#[test]
fn a_refused_record_that_appears_is_caught() {
    breaks(&[VALIDATORS[3].0], |history| everywhere(history, |log| log.push((4, value(13)))));
}

#[test]
fn a_record_that_was_read_and_is_gone_is_caught() {
    breaks(&[VALIDATORS[4].0], |history| history.reads[0].records[1].1 = value(14));
}

#[test]
fn a_stale_read_or_an_append_into_the_past_is_caught() {
    breaks(&[VALIDATORS[5].0], |history| history.reads[0].end = Some(1));
    breaks(&[VALIDATORS[5].0], |history| history.reads[0].end = Some(4));
}

#[test]
fn a_replica_with_a_record_of_its_own_is_caught() {
    breaks(&[VALIDATORS[6].0], |history| {
        history.replicas[1].extend([(4, value(14)), (5, value(16))])
    });
}

#[test]
fn a_cluster_that_stays_down_is_caught() {
    breaks(&[VALIDATORS[7].0], |history| history.unrecovered.push("n2 does not vote".into()));
}

#[test]
fn two_winners_a_misplaced_one_or_a_loser_that_got_in_is_caught() {
    breaks(&[VALIDATORS[8].0], |history| history.wins[1] = (0, 1));
    breaks(&[VALIDATORS[8].0], |history| history.wins[1] = (0, 0));
    breaks(&[VALIDATORS[8].0], |history| history.fenced_end = 3);
}

#[test]
fn a_lost_or_wrong_position_is_caught() {
    breaks(&[VALIDATORS[9].0], |history| history.fetches.push((0, None)));
    breaks(&[VALIDATORS[9].0], |history| history.fetches.push((0, Some(2))));
}

#[test]
fn an_early_doubled_or_dropped_delivery_is_caught() {
    breaks(&[VALIDATORS[10].0], |history| history.deliveries[0].seen_ms = 49);
    breaks(&[VALIDATORS[10].0], |history| history.deliveries.push(history.deliveries[0]));
    breaks(&[VALIDATORS[10].0], |history| history.delayed_end = 0);
}

#[test]
fn a_needless_election_is_caught() {
    breaks(&[VALIDATORS[11].0], |history| {
        history.disruptions.push("n2 unseated the leader".into())
    });
}

#[test]
fn a_clock_that_is_ahead_excuses_no_more_than_its_lead() {
    let seen_early = |history: &mut History, lead_ms| {
        history.deliveries[0].seen_ms = 40;
        history.max_clock_lead_ms = lead_ms;
    };
    breaks(&[], |history| seen_early(history, 10));
    breaks(&[VALIDATORS[10].0], |history| seen_early(history, 9));
}

#[test]
fn a_refused_delay_may_come_or_not() {
    let refuse_one = |history: &mut History, end| {
        history.due_ms = vec![50, 60];
        history.refused_delays = 1;
        history.delayed_end = end;
    };
    breaks(&[], |history| refuse_one(history, 1));
    breaks(&[], |history| refuse_one(history, 2));
    breaks(&[VALIDATORS[10].0], |history| refuse_one(history, 3));
}

#[test]
fn replicas_must_be_equal_even_where_records_may_be_lost() {
    breaks(&[VALIDATORS[6].0], |history| {
        history.may_lose_records = true;
        history.replicas[0].truncate(3);
    });
}

#[test]
fn a_look_up_that_misses_doubles_or_confuses_records_is_caught() {
    breaks(&[VALIDATORS[12].0], |history| history.finds[0].records.clear());
    breaks(&[VALIDATORS[12].0], |history| history.finds[0].records.push((1, value(11))));
    breaks(&[VALIDATORS[12].0], |history| history.finds[0].records.push((0, value(10))));
    breaks(&[VALIDATORS[12].0], |history| history.finds[0].records.insert(0, (3, value(27))));
}

#[test]
fn each_broken_promise_of_a_subscription_is_caught() {
    let seconds = |start| Duration::from_secs(start)..Duration::from_secs(start + 1);
    breaks(&[VALIDATORS[14].0], |history| history.queue.jobs.push(3));
    breaks(&[VALIDATORS[14].0], |history| history.queue.redriven.clear());
    breaks(&[VALIDATORS[15].0], |history| history.queue.leases[0].said.clear());
    breaks(&[VALIDATORS[16].0], |history| history.queue.leases[1].said[0].during = seconds(1));
    breaks(&[VALIDATORS[17].0], |history| {
        history.queue.leases.push(Lease {
            job: 8,
            number: 2,
            during: seconds(1),
            said: Vec::new(),
        });
    });
    breaks(&[VALIDATORS[18].0], |history| history.queue.done.push(0));
    breaks(&[VALIDATORS[18].0], |history| history.queue.done.clear());
    breaks(&[VALIDATORS[18].0], |history| history.queue.done.push(8));
}

#[test]
fn an_earlier_copy_of_a_refused_acknowledgement_may_count() {
    breaks(&[], |history| history.queue.leases[1].said[0].has_counted = false);
}

#[test]
fn a_message_that_is_lost_doubled_or_rolled_back_is_caught() {
    for (seen, expected) in [(vec![1], 0), (vec![], 1), (vec![1, 1], 1), (vec![1, 2], 1)] {
        breaks(&[VALIDATORS[19].0][..expected], |history| {
            history.messages.wanted = [1].into();
            history.messages.seen = seen;
        });
    }
}

#[test]
fn a_retry_that_is_taken_for_a_new_batch_is_caught() {
    let retried = |answer| {
        move |history: &mut History| history.throwaways.answers = vec![(7, Ok(0)), (7, answer)]
    };
    breaks(&[], retried(Ok(0)));
    breaks(&[], retried(Err(Reason::SequenceTooOld)));
    breaks(&[VALIDATORS[20].0], retried(Ok(1)));
    breaks(&[VALIDATORS[20].0], retried(Err(Reason::SequenceMismatch)));
    breaks(&[VALIDATORS[20].0], |history| history.throwaways.contents = vec![vec![7, 8, 7]]);
}

#[test]
fn a_producer_that_is_forgotten_without_need_is_caught() {
    breaks(&[VALIDATORS[21].0], |history| history.forgotten_producers = 1);
    breaks(&[], |history| {
        history.forgotten_producers = 1;
        history.may_forget_producers = true;
    });
}

#[test]
fn a_forgotten_writer_excuses_only_the_offset_that_it_expected() {
    let unclaimed = |possible| {
        move |history: &mut History| {
            history.wins.remove(0);
            history.possible_wins = [possible].into();
        }
    };
    breaks(&[], unclaimed(0));
    breaks(&[VALIDATORS[8].0], unclaimed(1));
}

#[test]
fn a_group_that_is_dropped_early_or_gets_no_room_is_caught() {
    let dropped = |expire_after: Option<u64>, idle| {
        move |history: &mut History| {
            history.kafka_groups.expire_after = expire_after.map(Duration::from_secs);
            history.kafka_groups.dropped_after = vec![Duration::from_secs(idle)];
        }
    };
    breaks(&[], dropped(Some(2), 2));
    breaks(&[VALIDATORS[22].0], dropped(Some(2), 1));
    breaks(&[VALIDATORS[22].0], dropped(None, 100));
    breaks(&[VALIDATORS[23].0], |history| history.kafka_groups.last_wait = Duration::MAX);
}

#[test]
fn a_deletion_that_no_majority_allows_is_caught() {
    breaks(&[], |history| history.keeps_all_records = true);
    breaks(&[VALIDATORS[24].0], |history| {
        history.keeps_all_records = true;
        history.firsts = vec![1; 2];
    });
}

#[test]
fn a_timestamp_that_no_clock_of_a_majority_explains_is_caught() {
    breaks(&[VALIDATORS[25].0], |history| history.max_stamp_lead_ms = 60_000);
    breaks(&[VALIDATORS[25].0], |history| history.max_stamp_lag_ms = 60_000);
    breaks(&[], |history| {
        history.max_stamp_lag_ms = 60_000;
        history.max_clock_lag_ms = 60_000;
    });
}

#[test]
fn a_fetched_record_that_is_made_up_doubled_or_moved_is_caught() {
    let fetch = |fetched: &'static [(u64, u64)]| {
        move |history: &mut History| {
            let records = fetched.iter().map(|&(offset, serial)| (offset, value(serial)));
            history.table.pages[0].records.extend(records);
        }
    };
    breaks(&[], fetch(&[(3, 3)]));
    breaks(&[VALIDATORS[26].0], fetch(&[(3, 4)]));
    breaks(&[VALIDATORS[26].0], fetch(&[(3, 3), (4, 3)]));
    breaks(&[VALIDATORS[26].0], fetch(&[(3, 0)]));
    breaks(&[VALIDATORS[26].0], |history| history.table.pages[0].partition = 1);
}

#[test]
fn a_fetch_that_skips_a_keys_latest_record_or_is_out_of_order_is_caught() {
    breaks(&[VALIDATORS[27].0], |history| _ = history.table.pages[0].records.pop());
    breaks(&[VALIDATORS[27].0], |history| history.table.pages[0].records.reverse());
}
