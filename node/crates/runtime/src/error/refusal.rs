//! The state machine's refusals, and their words.

use raftlog_proto::Outcome::{NotWritten, Unknown};
use raftlog_proto::{Failure, Reason, partition_name};
use raftlog_state::Refusal;
use raftlog_state::limits::{
    MAX_ERASURES, MAX_HELD, MAX_PARTITIONS, MAX_PENDING, MAX_SUBSCRIPTIONS,
};
use raftlog_state::stored::Ending;

use crate::error::{not_written, out_of_range, topic_not_found};

fn limit_reached(field: &str, limit: usize, what: &str) -> Failure {
    let message = format!("the cluster has {limit} {what}, which is the limit");
    not_written(Reason::LimitReached, message).with("field", field).with("limit", limit)
}

pub(super) fn refused(refusal: Refusal, topic: &str) -> Failure {
    match refusal {
        Refusal::SequenceMismatch { sequence, next_sequence } => {
            let problem =
                if sequence > next_sequence { "skips ahead" } else { "had other records" };
            let message = format!("sequence {sequence} {problem}: the next one is {next_sequence}");
            not_written(Reason::SequenceMismatch, message).with("next_sequence", next_sequence)
        }
        Refusal::SequenceTooOld { sequence, next_sequence } => {
            let message =
                format!("sequence {sequence} is not remembered: the next one is {next_sequence}");
            let failure = Failure::new(Reason::SequenceTooOld, message);
            failure.with_outcome(Unknown).with("next_sequence", next_sequence)
        }
        Refusal::ProducerForgotten { until_ms } => {
            let message = format!(
                "the cluster may have forgotten this producer of {topic:?}, so it cannot tell \
                 whether the batch is there already: read the topic, and take a new producer id"
            );
            let failure = Failure::new(Reason::SequenceTooOld, message).with_outcome(Unknown);
            failure.with("next_sequence", 0).with("forgotten_until_ms", until_ms)
        }
        Refusal::TooManyProducers { limit } => {
            let message = format!(
                "the cluster has {limit} names of forgotten producers, and no room for a new producer \
                 of {topic:?}: reuse an id, or delete or truncate the topics that have the most"
            );
            not_written(Reason::Overloaded, message).with("limit", limit)
        }
        Refusal::Fenced { epoch } => {
            let message = format!("the producer has gone on to epoch {epoch}");
            not_written(Reason::SequenceMismatch, message).with("epoch", epoch)
        }
        Refusal::OffsetMismatch { expected, end } => {
            let message =
                format!("the next offset of topic {topic:?} is {end}, and not {expected}");
            not_written(Reason::OffsetMismatch, message).with("end_offset", end)
        }
        Refusal::TooManyTopics => limit_reached("topic", MAX_PARTITIONS, "topics"),
        Refusal::TooManyPending => {
            limit_reached("deliver_at_ms", MAX_PENDING.get(), "delayed batches pending")
        }
        Refusal::TooManyPositions { limit } => limit_reached("group", limit, "group positions"),
        Refusal::TooMuchMetadata { limit } => {
            limit_reached("metadata", limit, "bytes of positions' metadata")
        }
        Refusal::NoSuchPartition => not_written(
            Reason::TopicNotFound,
            format!(
                "there is no partition {topic:?}: its topic has fewer, or has been deleted. For a \
                 topic of that name, run `raftlog topic create`"
            ),
        ),
        Refusal::CompactsDeadLetters => Failure::invalid(
            "compact",
            format!(
                "is not for {topic:?}, a dead-letter topic, which would keep only each key's last \
                 dead letter"
            ),
        ),
        Refusal::NoSuchTopic => topic_not_found(topic).with_outcome(NotWritten),
        Refusal::NoAutoCreate => {
            let message = format!(
                "there is no topic {topic:?}, and topics.auto_create is off: run `raftlog topic create`"
            );
            not_written(Reason::TopicNotFound, message)
        }
        Refusal::TooManyErasures => {
            limit_reached("key", MAX_ERASURES.get(), "erasures that wait for `raftlog clean`")
        }
        Refusal::NoSuchGroup => not_written(
            Reason::GroupNotFound,
            format!("there is no group {topic:?}: see `raftlog groups`"),
        ),
        Refusal::TopicExists { partition: 0 } => {
            not_written(Reason::TopicExists, format!("topic {topic:?} exists already"))
        }
        Refusal::TopicExists { partition } => {
            let name = partition_name(topic, partition);
            let message =
                format!("partition {partition} needs the name {name:?}, which a topic has");
            not_written(Reason::TopicExists, message)
        }
        Refusal::TopicChanged => {
            not_written(Reason::TopicChanged, format!("topic {topic:?} has changed meanwhile"))
        }
        Refusal::NotPending => {
            not_written(Reason::TopicChanged, "a batch has been delivered or cancelled meanwhile")
        }
        Refusal::PastTheEnd { offset, first, end } => {
            out_of_range(topic, offset, first, end).with_outcome(NotWritten)
        }
        Refusal::ArchiveChanged => {
            not_written(Reason::ChangeRefused, "the archive has changed meanwhile: try again")
        }
        Refusal::NoSuchFile => not_written(Reason::ChangeRefused, "the archive has no such file"),
        Refusal::TooManyHeld => limit_reached("transaction", MAX_HELD.get(), "open transactions"),
        Refusal::Ended(ending) => Failure::invalid(
            "handle",
            match ending {
                Some(Ending::Committed) => "is of a message that has been committed",
                Some(Ending::Cancelled) => {
                    "is of a message that has been rolled back, cancelled or erased"
                }
                Some(Ending::Abandoned) => {
                    "is of a message that stayed open for too long, and is now in TOPIC%UNRESOLVED"
                }
                None => "is of no message that is pending: it may have been delivered or erased",
            },
        ),
        Refusal::TooManySubscriptions => {
            limit_reached("name", MAX_SUBSCRIPTIONS.get(), "subscriptions")
        }
        Refusal::NoSuchSubscription => {
            not_written(Reason::SubscriptionNotFound, "the subscription has been deleted")
        }
        Refusal::OrderChanged => Failure::invalid(
            "ordered_by_key",
            "cannot be changed: delete the subscription, or make another",
        ),
        Refusal::OrderedSubscription => Failure::invalid(
            "partitions",
            format!(
                "cannot grow, since that moves keys and {topic:?} has a subscription ordered by key"
            ),
        ),
        Refusal::LeaseLost { ack } => not_written(
            Reason::LeaseLost,
            format!("the lease in acks[{ack}] is lost, or its record is settled already"),
        )
        .with("field", format!("acks[{ack}]")),
        Refusal::PartlyRepeated { next_sequence } => not_written(
            Reason::SequenceMismatch,
            "one of the batches has been appended before, but not all of them",
        )
        .with("next_sequence", next_sequence),
    }
}
