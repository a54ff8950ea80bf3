//! Why the state gives an entry no effect.

use std::sync::Arc;

use raftlog_core::{Batch, Offset, PartitionId};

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

/// What applying an entry came to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Applied {
    New(PartitionId, Batch),
    /// It had been appended before, at this offset.
    Duplicate(Offset),
    /// It is pending, or was when it first came.
    Delayed {
        is_duplicate: bool,
    },
    Refused(Refusal),
    /// It was a move, and its batches are now to be read from it.
    Moved,
    /// It was a transaction, and this is what each of its batches came to.
    Parts(Arc<[Applied]>),
    /// It was a transaction with no effect, because of this one of its batches and positions.
    PartRefused(usize, Refusal),
    LeaseBatch(Arc<LeaseBatchOutcome>),
    /// It had no records to give offsets to.
    Done,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct LeaseBatchOutcome {
    /// For each settlement, whether it counted.
    pub settled: Vec<bool>,
    /// For each grant, the number of the record's lease, or 0 if it was not leased. `None` if the choice was outdated.
    pub attempts: Option<Vec<u32>>,
}
