//! Kafka's error codes. A client decides by the code alone whether to retry, and where.

use raftlog_proto::{Failure, Outcome, Reason};
use raftlog_shard::peer_api::GroupRefusal;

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

    pub fn of(context: Context, failure: &Failure) -> Self {
        use Context::{Admin, Group, Metadata, Position, Produce, Read};
        let is_unfit = matches!(failure.reason(), Reason::InvalidRequest | Reason::TooLarge);
        match (failure.reason(), context, failure.get("field")) {
            (_, _, Some("topic")) if is_unfit => Self::InvalidTopic,
            (_, _, Some("group")) if is_unfit => Self::InvalidGroupId,
            (_, _, Some("partitions")) if is_unfit => Self::InvalidPartitions,
            (_, _, Some("metadata")) if is_unfit => Self::OffsetMetadataTooLarge,
            (Reason::TooLarge, Produce, Some("batch" | "value")) => Self::MessageTooLarge,
            // On the code above, the Java client would split the batch and try again.
            (_, Produce, _) if is_unfit => Self::InvalidRecord,
            _ if is_unfit => Self::InvalidRequest,

            (Reason::TopicNotFound, ..) => Self::UnknownTopicOrPartition,
            (Reason::TopicExists, ..) => Self::TopicAlreadyExists,
            (Reason::GroupNotFound, ..) => Self::GroupIdNotFound,
            (Reason::OffsetOutOfRange, ..) => Self::OffsetOutOfRange,
            (Reason::SequenceMismatch, ..) if failure.get("epoch").is_some() => {
                Self::InvalidProducerEpoch
            }
            (Reason::SequenceMismatch, ..) => Self::OutOfOrderSequenceNumber,
            // The batch may be in the log. On any code about sequences or producer ids, clients would
            // begin a new epoch and store it again. On this one they all report it as failed.
            (Reason::SequenceTooOld, ..) => Self::UnknownServerError,
            (Reason::PermissionDenied | Reason::Unauthenticated, Group, _) => {
                Self::GroupAuthorizationFailed
            }
            (Reason::PermissionDenied | Reason::Unauthenticated, ..) => {
                Self::TopicAuthorizationFailed
            }
            // The table of positions makes room as time passes. Clients retry, and keep their coordinator.
            (Reason::LimitReached, Group | Position, _) => Self::CoordinatorLoadInProgress,
            (Reason::LimitReached, ..) => Self::PolicyViolation,

            // All the others pass, and get a code on which clients retry.
            (Reason::NoLeader | Reason::LeaderChanged, Group | Position, _) => Self::NotCoordinator,
            (_, Group | Position, _) => Self::CoordinatorNotAvailable,
            (_, Metadata, _) => Self::LeaderNotAvailable,
            (Reason::NoLeader, Admin, _) => Self::NotController,
            (_, Admin, _) => Self::RequestTimedOut,
            (_, Produce, _)
                if failure.outcome() == Outcome::Unknown
                    && failure.reason() != Reason::NoLeader =>
            {
                Self::RequestTimedOut
            }
            (Reason::Overloaded, Produce, _) => Self::NotEnoughReplicas,
            (Reason::DiskFull | Reason::StorageFailed | Reason::DataDamaged, ..) => {
                Self::StorageError
            }
            (_, Produce | Read, _) => Self::NotLeader,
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
