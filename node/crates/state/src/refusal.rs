//! Why the state gives an entry no effect.

use raftlog_core::Offset;

use crate::stored::Ending;

/// Why the state machine gave an entry no effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Refusal {
    SequenceMismatch {
        sequence: u64,
        next_sequence: u64,
    },
    SequenceTooOld {
        sequence: u64,
        next_sequence: u64,
    },
    /// The state may have known the producer, so the batch may be a retry.
    ProducerForgotten {
        /// An id that carries a later time of issue is not refused.
        until_ms: i64,
    },
    TooManyProducers {
        limit: usize,
    },
    /// The producer has appended with this later epoch.
    Fenced {
        epoch: u32,
    },
    OffsetMismatch {
        expected: Offset,
        end: Offset,
    },
    TooManyTopics,
    TooManyPending,
    TooManyPositions {
        limit: usize,
    },
    TooMuchMetadata {
        limit: usize,
    },
    TooManyErasures,
    NoSuchTopic,
    NoAutoCreate,
    /// An append would create a topic under a name that is meant for a partition of another.
    NoSuchPartition,
    CompactsDeadLetters,
    NoSuchGroup,
    TopicExists {
        partition: u32,
    },
    TopicChanged,
    /// One of the batches to cancel has been delivered or cancelled.
    NotPending,
    PastTheEnd {
        offset: Offset,
        first: Offset,
        end: Offset,
    },
    TooManyHeld,
    /// The batch is not pending, and has ended otherwise than was asked, or in a way that is not known.
    Ended(Option<Ending>),
    TooManySubscriptions,
    NoSuchSubscription,
    /// A subscription's `ordered_by_key` would change.
    OrderChanged,
    /// More partitions would move the keys that a subscription is ordered by.
    OrderedSubscription,
    /// That of the transaction's acknowledgement at this place.
    LeaseLost {
        ack: usize,
    },
    /// Some of a transaction's batches had been appended before, and others had not.
    PartlyRepeated {
        next_sequence: u64,
    },
}
