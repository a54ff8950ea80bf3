//! Kafka's error codes. A client decides by the code alone whether to retry, and where.

use raftlog_broker::types::{GroupRefusal, Refusal};
use raftlog_proto::{Failure, Outcome, Reason};
use raftlog_runtime::error::{Error, Field};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i16)]
pub enum Code {
    UnknownServerError = -1,
    None = 0,
    OffsetOutOfRange = 1,
    CorruptMessage = 2,
    UnknownTopicOrPartition = 3,
    LeaderNotAvailable = 5,
    NotLeader = 6,
    RequestTimedOut = 7,
    MessageTooLarge = 10,
    OffsetMetadataTooLarge = 12,
    CoordinatorLoadInProgress = 14,
    CoordinatorNotAvailable = 15,
    NotCoordinator = 16,
    InvalidTopic = 17,
    NotEnoughReplicas = 19,
    NotEnoughReplicasAfterAppend = 20,
    InvalidRequiredAcks = 21,
    IllegalGeneration = 22,
    InconsistentGroupProtocol = 23,
    InvalidGroupId = 24,
    UnknownMemberId = 25,
    InvalidSessionTimeout = 26,
    RebalanceInProgress = 27,
    TopicAuthorizationFailed = 29,
    GroupAuthorizationFailed = 30,
    InvalidTimestamp = 32,
    UnsupportedSaslMechanism = 33,
    IllegalSaslState = 34,
    UnsupportedVersion = 35,
    TopicAlreadyExists = 36,
    InvalidPartitions = 37,
    InvalidReplicationFactor = 38,
    InvalidReplicaAssignment = 39,
    InvalidConfig = 40,
    NotController = 41,
    InvalidRequest = 42,
    UnsupportedForMessageFormat = 43,
    PolicyViolation = 44,
    OutOfOrderSequenceNumber = 45,
    InvalidProducerEpoch = 47,
    TransactionalIdAuthorizationFailed = 53,
    StorageError = 56,
    SaslAuthenticationFailed = 58,
    NonEmptyGroup = 68,
    GroupIdNotFound = 69,
    FetchSessionIdNotFound = 70,
    UnsupportedCompressionType = 76,
    MemberIdRequired = 79,
    GroupMaxSizeReached = 81,
    FencedInstanceId = 82,
    InvalidRecord = 87,
}

/// An error as a client is told it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KafkaError {
    pub code: Code,
    pub message: String,
}

impl KafkaError {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn named_twice() -> Self {
        Self::new(Code::InvalidRequest, "the request names it twice")
    }

    pub fn no_transactions() -> Self {
        // Clients retry for ever on the more fitting codes.
        Self::new(
            Code::TransactionalIdAuthorizationFailed,
            "raftlog does not support Kafka's transactions",
        )
    }
}

/// What kind of request has failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Context {
    Produce,
    /// A fetch, or a look-up of offsets.
    Read,
    Metadata,
    Group,
    /// One partition of a request to a group.
    Position,
    Admin,
}

impl Code {
    /// Whether a producer answers it by sending the batch again, whole or in parts.
    pub fn has_batch_sent_again(self) -> bool {
        matches!(
            self,
            Self::CorruptMessage
                | Self::MessageTooLarge
                | Self::NotEnoughReplicas
                | Self::NotLeader
                | Self::RequestTimedOut
                | Self::StorageError
                | Self::UnknownTopicOrPartition
        )
    }

    /// The one mapping from the broker's errors.
    pub fn of(context: Context, error: &Error) -> Self {
        if let Some(field) = error.unfit_field() {
            return Self::of_unfit(context, field, error.reason());
        } else if let Error::Refused { refusal: Refusal::Fenced { .. }, .. } = error {
            return Self::InvalidProducerEpoch;
        }
        use Context::{Admin, Group, Metadata, Position, Produce, Read};
        let failure = Failure::from(error.clone());
        match (failure.reason(), context) {
            (Reason::TopicNotFound, _) => Self::UnknownTopicOrPartition,
            (Reason::TopicExists, _) => Self::TopicAlreadyExists,
            (Reason::GroupNotFound, _) => Self::GroupIdNotFound,
            (Reason::OffsetOutOfRange, _) => Self::OffsetOutOfRange,
            (Reason::SequenceMismatch, _) => Self::OutOfOrderSequenceNumber,
            // The batch may be in the log. On any code about sequences or producer ids, clients would
            // begin a new epoch and store it again. On this one they all report it as failed.
            (Reason::SequenceTooOld, _) => Self::UnknownServerError,
            (Reason::PermissionDenied | Reason::Unauthenticated, Group) => {
                Self::GroupAuthorizationFailed
            }
            (Reason::PermissionDenied | Reason::Unauthenticated, _) => {
                Self::TopicAuthorizationFailed
            }
            // The table of positions makes room as time passes. Clients retry, and keep their coordinator.
            (Reason::LimitReached, Group | Position) => Self::CoordinatorLoadInProgress,
            (Reason::LimitReached, _) => Self::PolicyViolation,

            // All the others pass, and get a code on which clients retry.
            (Reason::NoLeader | Reason::LeaderChanged, Group | Position) => Self::NotCoordinator,
            (_, Group | Position) => Self::CoordinatorNotAvailable,
            (_, Metadata) => Self::LeaderNotAvailable,
            (Reason::NoLeader, Admin) => Self::NotController,
            (_, Admin) => Self::RequestTimedOut,
            (_, Produce)
                if failure.outcome() == Outcome::Unknown
                    && failure.reason() != Reason::NoLeader =>
            {
                Self::RequestTimedOut
            }
            (Reason::Overloaded, Produce) => Self::NotEnoughReplicas,
            (Reason::DiskFull | Reason::StorageFailed | Reason::DataDamaged, _) => {
                Self::StorageError
            }
            (_, Produce | Read) => Self::NotLeader,
        }
    }

    fn of_unfit(context: Context, field: Field, reason: Reason) -> Self {
        match (field, context) {
            (Field::Topic, _) => Self::InvalidTopic,
            (Field::Group, _) => Self::InvalidGroupId,
            (Field::Partitions, _) => Self::InvalidPartitions,
            (Field::Metadata, _) => Self::OffsetMetadataTooLarge,
            (Field::Payload, Context::Produce) if reason == Reason::TooLarge => {
                Self::MessageTooLarge
            }
            // On the code above, the Java client would split the batch and try again.
            (_, Context::Produce) => Self::InvalidRecord,
            _ => Self::InvalidRequest,
        }
    }
}

impl From<GroupRefusal> for Code {
    fn from(refusal: GroupRefusal) -> Self {
        match refusal {
            GroupRefusal::None => Self::None,
            GroupRefusal::UnknownMember => Self::UnknownMemberId,
            GroupRefusal::WrongGeneration => Self::IllegalGeneration,
            GroupRefusal::Rebalancing => Self::RebalanceInProgress,
            GroupRefusal::NoCommonProtocol => Self::InconsistentGroupProtocol,
            GroupRefusal::BadSessionTimeout => Self::InvalidSessionTimeout,
            GroupRefusal::RetryWithId => Self::MemberIdRequired,
            GroupRefusal::Fenced => Self::FencedInstanceId,
            GroupRefusal::Full => Self::GroupMaxSizeReached,
            GroupRefusal::NotEmpty => Self::NonEmptyGroup,
            GroupRefusal::NotFound => Self::GroupIdNotFound,
        }
    }
}
