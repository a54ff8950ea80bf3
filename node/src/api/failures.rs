//! What clients are told when something inside goes wrong: the reason, the outcome and the words.

use std::time::Duration;

use raftlog_core::{Error, Offset};
use raftlog_proto::Outcome::{NotWritten, Unknown};
use raftlog_proto::v1::Timings;
use raftlog_proto::{Failure, Outcome, Reason};

use crate::state::delays::MAX_PENDING;
use crate::state::{MAX_COMMITTED_OFFSETS, MAX_TOPICS, Refusal, Topic};
use crate::types::trace::Stage;
use crate::types::version::Version;

pub fn unsupported(field: &str) -> Failure {
    Failure::invalid(field, "has a value that this server does not support")
}

pub fn no_leader() -> Failure {
    let message = "no leader is in touch with a majority of the nodes: see `raftlog status`";
    Failure::new(Reason::NoLeader, message).with_outcome(NotWritten)
}

pub fn stopping() -> Failure {
    Failure::new(Reason::NoLeader, "this node is stopping: use another").with_outcome(NotWritten)
}

pub fn leader_changed() -> Failure {
    Failure::new(Reason::LeaderChanged, "the leader was lost while it held the batch")
        .with_outcome(Unknown)
}

pub fn upgrade_required(version: Version) -> Failure {
    let message = format!(
        "this needs cluster version {version}: once every node runs a raftlog that supports it, run \
         `raftlog upgrade finish`"
    );
    Failure::new(Reason::UpgradeRequired, message).with_outcome(NotWritten).with("version", version)
}

pub fn overloaded(what: &str) -> Failure {
    Failure::new(Reason::Overloaded, format!("{what}: slow down")).with_outcome(NotWritten)
}

pub fn disk_full(whose: &str) -> Failure {
    let message = format!("{whose} full, or below storage.min_free: free some space");
    Failure::new(Reason::DiskFull, message).with_outcome(NotWritten)
}

pub fn topic_not_found(topic: &str) -> Failure {
    Failure::new(
        Reason::TopicNotFound,
        format!("there is no topic {topic:?}: see `raftlog topics`"),
    )
}

pub fn out_of_range(offset: Offset, topic: &Topic) -> Failure {
    outside(offset, &topic.name, topic.first, topic.end)
}

fn outside(offset: Offset, name: &str, first: Offset, end: Offset) -> Failure {
    let message = match offset < first {
        true => format!(
            "retention has deleted offset {offset} of topic {name:?}, which now begins at {first}"
        ),
        false => {
            format!("topic {name:?} runs from offset {first} to its end at {end}, not to {offset}")
        }
    };
    Failure::new(Reason::OffsetOutOfRange, message)
        .with("first_offset", first)
        .with("end_offset", end)
}

pub fn storage(error: &Error) -> Failure {
    match error {
        Error::Damaged { path, .. } | Error::Missing { path, .. } => {
            let segment = path.file_name().unwrap_or_default().to_string_lossy();
            Failure::new(Reason::DataDamaged, error.to_string()).with("segment", segment)
        }
        _ => Failure::new(Reason::StorageFailed, error.to_string()),
    }
}

fn limit_reached(field: &str, limit: usize, what: &str) -> Failure {
    let failure = Failure::new(
        Reason::LimitReached,
        format!("the cluster has {limit} {what}, which is the limit"),
    );
    failure.with_outcome(NotWritten).with("field", field).with("limit", limit)
}

pub fn refused(refusal: Refusal, topic: &str) -> Failure {
    match refusal {
        Refusal::SequenceMismatch { sequence, next_sequence } => {
            let problem =
                if sequence > next_sequence { "skips ahead" } else { "had other records" };
            let message = format!("sequence {sequence} {problem}: the next one is {next_sequence}");
            let failure = Failure::new(Reason::SequenceMismatch, message);
            failure.with_outcome(NotWritten).with("next_sequence", next_sequence)
        }
        Refusal::SequenceTooOld { sequence, next_sequence } => {
            let message =
                format!("sequence {sequence} is not remembered: the next one is {next_sequence}");
            let failure = Failure::new(Reason::SequenceTooOld, message);
            failure.with_outcome(Unknown).with("next_sequence", next_sequence)
        }
        Refusal::OffsetMismatch { expected, end } => {
            let message =
                format!("the next offset of topic {topic:?} is {end}, and not {expected}");
            Failure::new(Reason::OffsetMismatch, message)
                .with_outcome(NotWritten)
                .with("end_offset", end)
        }
        Refusal::TooManyTopics => limit_reached("topic", MAX_TOPICS, "topics"),
        Refusal::TooManyPending => {
            limit_reached("deliver_at_ms", MAX_PENDING, "delayed batches pending")
        }
        Refusal::TooManyPositions => {
            limit_reached("group", MAX_COMMITTED_OFFSETS, "group positions")
        }
        Refusal::NoSuchTopic => topic_not_found(topic).with_outcome(NotWritten),
        Refusal::PastTheEnd { offset, first, end } => {
            outside(offset, topic, first, end).with_outcome(NotWritten)
        }
    }
}

/// A stage that is not getting done. `lagging` matters only to the quorum.
pub fn stalled(
    stage: Stage,
    timeout: Duration,
    outcome: Outcome,
    timings: &Timings,
    lagging: &[String],
) -> Failure {
    let (reason, what) = match stage {
        Stage::Queue | Stage::PageCache => (Reason::PageCacheTimeout, "write to its page cache"),
        Stage::Flush => (Reason::FlushTimeout, "flush"),
        Stage::Quorum => (Reason::QuorumTimeout, "get a quorum"),
        Stage::Apply => (Reason::ApplyTimeout, "apply the batch"),
    };
    let message = match outcome {
        Unknown => format!("the leader did not {what} within {timeout:?}"),
        NotWritten => format!("the leader cannot {what} at present"),
    };
    let failure = match stage {
        Stage::Quorum => {
            Failure::new(reason, format!("{message}; waiting for {}", lagging.join(", ")))
                .with("lagging", lagging.join(","))
        }
        _ => Failure::new(reason, message),
    };
    Stage::ALL.iter().fold(failure.with_outcome(outcome), |failure, stage| {
        failure.with(&format!("{}_us", stage.name()), stage.micros(timings))
    })
}
