//! What applying an entry comes to.
//!
//! Every replica computes the same outcome. The leader answers its client from the outcome, and each replica
//! adds it to the digest by which they check each other.

use std::sync::Arc;

use raftlog_core::{Batch, Offset, PartitionId};

use crate::stored::Ending;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Applied {
    /// The batch has got its offsets.
    New(PartitionId, Batch),
    /// The batch had been appended before, at this offset.
    Duplicate(Offset),
    /// The batch is pending, or was when it first came.
    Delayed {
        is_duplicate: bool,
    },
    Refused(Refusal),
    /// The entry was a move, and its batches are now to be read from there.
    Moved,
    /// The entry had appends of several callers, and this is what each came to.
    Each(Arc<[Applied]>),
    /// The entry was a transaction or had deliveries, and this is what each of its batches came to.
    Parts(Arc<[Applied]>),
    /// The entry was a transaction, and had no effect because this part was refused. The batches are
    /// counted first, and then the positions.
    PartRefused(usize, Refusal),
    LeaseBatch(Arc<LeaseBatchOutcome>),
    /// The entry had no records to give offsets to.
    Done,
}

impl Applied {
    /// What each of the entry's batches came to, however many it has.
    pub fn parts(&self) -> &[Self] {
        match self {
            Self::Each(parts) | Self::Parts(parts) => parts,
            only => std::slice::from_ref(only),
        }
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct LeaseBatchOutcome {
    /// For each settlement, whether it counted.
    pub settled: Vec<bool>,
    /// For each grant, the number of the record's lease, or 0 if the record was not leased. `None` if the
    /// choice was outdated.
    pub attempts: Option<Vec<u32>>,
}

/// Why the state gave an entry no effect. Refusals go between nodes, so their names are part of the wire.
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
    /// The limit counts partitions.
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
    /// The name of the partition with this number is taken.
    TopicExists {
        partition: u32,
    },
    /// The change was checked against another revision of the topic.
    TopicChanged,
    /// One of the batches to cancel has been delivered or cancelled.
    NotPending,
    PastTheEnd {
        offset: Offset,
        first: Offset,
        end: Offset,
    },
    TooManyHeld,
    /// A change to the archive was built before its fence, or does not fit its files.
    ArchiveChanged,
    NoSuchFile,
    /// The batch is not pending, and has ended otherwise than was asked, or in a way that is not known.
    Ended(Option<Ending>),
    TooManySubscriptions,
    NoSuchSubscription,
    /// A subscription's `ordered_by_key` would change.
    OrderChanged,
    /// More partitions would move the keys that a subscription is ordered by.
    OrderedSubscription,
    /// The transaction's acknowledgement at this place is for a lease that no longer counts.
    LeaseLost {
        ack: usize,
    },
    /// Some of a transaction's batches had been appended before, and others had not.
    PartlyRepeated {
        next_sequence: u64,
    },
}
