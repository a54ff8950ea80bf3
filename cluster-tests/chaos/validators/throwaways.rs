//! What must hold while the tables of producers and positions are full.

use std::collections::BTreeMap;
use std::time::Duration;

use raftlog_client::Reason;

use super::{doubles, none};
use crate::chaos::history::{FEW_POSITIONS, History, KafkaGroups, Throwaways};

pub fn no_retry_is_taken_for_new(history: &History) -> Result<(), String> {
    let Throwaways { answers, contents } = &history.throwaways;
    let mut offsets = BTreeMap::new();
    let wrong = answers.iter().filter(|(serial, answer)| match answer {
        Ok(offset) => offsets.entry(*serial).or_insert(*offset) != offset,
        Err(reason) => *reason != Reason::SequenceTooOld,
    });
    none(wrong.map(|(serial, answer)| format!("a retry of batch {serial} got {answer:?}")))?;
    for content in contents {
        none(doubles(content).map(|serial| format!("batch {serial} is stored twice")))?;
    }
    Ok(())
}

pub fn only_a_full_table_forgets(history: &History) -> Result<(), String> {
    match history.forgotten_producers {
        count if count == 0 || history.may_forget_producers => Ok(()),
        count => Err(format!("{count} producers were refused as forgotten")),
    }
}

pub fn only_abandoned_groups_are_dropped(history: &History) -> Result<(), String> {
    let KafkaGroups { expire_after, dropped_after, .. } = &history.kafka_groups;
    // A node's monotonic clock may run fast.
    let least = expire_after.map_or(Duration::MAX, |time| time.mul_f32(0.9));
    let early = dropped_after.iter().filter(|idle| **idle < least);
    none(early.map(|idle| format!("a group lost its position within {idle:?} of a commit")))
}

pub fn new_groups_get_room(history: &History) -> Result<(), String> {
    let last_wait = history.kafka_groups.last_wait;
    if last_wait >= history.kafka_groups.room_timeout() && history.commits.len() <= FEW_POSITIONS {
        return Err(format!("a new group was refused for {last_wait:?}"));
    }
    Ok(())
}
