//! Kafka's error codes, and the only mapping from the broker's errors to them.
//!
//! A client decides by the code alone whether to retry, and where. So the right code is the one that makes
//! clients do the right thing, and that depends on the request. With no leader, a producer must refresh its
//! metadata, and gets `NotLeader`. A group's member must look for its coordinator, and gets `NotCoordinator`.
//! Each handler therefore names its [`Context`].
//!
//! A handler picks a code by itself only for a rule of Kafka's own, such as the form of a topic's name.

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
    InvalidFetchSessionEpoch = 71,
    UnsupportedCompressionType = 76,
    MemberIdRequired = 79,
    GroupMaxSizeReached = 81,
    FencedInstanceId = 82,
    InvalidRecord = 87,
}

/// An error as a client is told it. Only some answers have room for the message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KafkaError {
    pub code: Code,
    pub message: String,
}

impl KafkaError {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    /// An error of the broker's, for the client with this id.
    pub fn of(context: Context, client_id: &str, error: &Error) -> Self {
        let code = match error.reason() {
            // kafka-python stops for good on the usual code, and reports the batch as failed on this code.
            Reason::SequenceTooOld if client_id.starts_with("kafka-python") => {
                Code::OutOfOrderSequenceNumber
            }
            _ => Code::of(context, error),
        };
        Self::new(code, error.to_string())
    }

    /// For any failure to authenticate. The broker's message is about a header, which Kafka does not have.
    pub fn wrong_password() -> Self {
        let message = "the password is not a token that this node knows";
        Self::new(Code::SaslAuthenticationFailed, message)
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

/// For a produced batch that breaks one of the API's limits while it is converted.
impl From<Failure> for KafkaError {
    fn from(failure: Failure) -> Self {
        let error = failure.into();
        Self::new(Code::of(Context::Produce, &error), error.to_string())
    }
}

/// What kind of request has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Context {
    Produce,
    /// A fetch, a look-up of offsets, or a truncation: what clients send to a partition's leader.
    Read,
    Metadata,
    /// Creating a missing topic that a Metadata request names.
    AutoCreate,
    Group,
    ListGroups,
    /// One partition of a request to a group.
    Position,
    Admin,
}

impl Code {
    /// Whether a producer reacts to the code by sending the batch again, whole or in parts.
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

    /// Unlike `Call::code`, this does not count the error in the metrics.
    pub fn of(context: Context, error: &Error) -> Self {
        use Context::{Admin, AutoCreate, Group, ListGroups, Metadata, Position, Produce, Read};
        match (error, context) {
            (_, ListGroups) => return Self::CoordinatorNotAvailable,
            (Error::Refused { refusal: Refusal::Fenced { .. }, .. }, _) => {
                return Self::InvalidProducerEpoch;
            }
            // A consumer then waits for a producer to create the topic.
            (Error::PermissionDenied { .. }, AutoCreate) => return Self::UnknownTopicOrPartition,
            _ => {}
        }
        if let Some(field) = error.unfit_field() {
            return Self::of_unfit(context, field, error.reason());
        }
        let failure = Failure::from(error.clone());
        match (failure.reason(), context) {
            (Reason::TopicNotFound, _) => Self::UnknownTopicOrPartition,
            (Reason::TopicExists, _) => Self::TopicAlreadyExists,
            (Reason::GroupNotFound, _) => Self::GroupIdNotFound,
            (Reason::OffsetOutOfRange, _) => Self::OffsetOutOfRange,
            (Reason::SequenceMismatch, _) => Self::OutOfOrderSequenceNumber,
            // The batch may be in the log. On any code about sequences or producer ids, clients would
            // begin a new epoch and store it again. On this code they all report it as failed.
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

            // All other errors are temporary, and get a code on which clients retry.
            (Reason::NoLeader | Reason::LeaderChanged, Group | Position) => Self::NotCoordinator,
            (_, Group | Position | ListGroups) => Self::CoordinatorNotAvailable,
            (_, Metadata | AutoCreate) => Self::LeaderNotAvailable,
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

    /// For a request in which `field` is invalid or too large.
    fn of_unfit(context: Context, field: Field, reason: Reason) -> Self {
        match (field, context) {
            (Field::Topic, _) => Self::InvalidTopic,
            (Field::Group, _) => Self::InvalidGroupId,
            (Field::Partitions, _) => Self::InvalidPartitions,
            (Field::Metadata, _) => Self::OffsetMetadataTooLarge,
            (Field::Payload, Context::Produce) if reason == Reason::TooLarge => {
                Self::MessageTooLarge
            }
            // On `MessageTooLarge`, the Java client would split the batch and try again.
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

#[cfg(test)]
mod tests {
    use raftlog_core::Offset;
    use raftlog_runtime::stage::Stage;

    use super::Context::*;
    use super::*;
    use crate::test_errors::*;

    #[track_caller]
    fn assert_codes(table: &[(Context, Error, Code)]) {
        for (context, error, code) in table {
            assert_eq!(Code::of(*context, error), *code, "{error:?} in {context:?}");
        }
    }

    #[test]
    fn a_fenced_producer_is_told_apart_from_one_that_is_out_of_sequence() {
        let skips_ahead = Refusal::SequenceMismatch { sequence: 9, next_sequence: 1 };
        assert_codes(&[
            (Produce, refused(Refusal::Fenced { epoch: 4 }), Code::InvalidProducerEpoch),
            (Produce, refused(skips_ahead), Code::OutOfOrderSequenceNumber),
        ]);
    }

    #[test]
    fn a_batch_that_may_be_in_the_log_gets_a_code_on_which_its_client_gives_it_up() {
        let too_old = Refusal::SequenceTooOld { sequence: 1, next_sequence: 99 };
        for error in [too_old, Refusal::ProducerForgotten { until_ms: 5 }].map(refused) {
            let code_for = |client_id| KafkaError::of(Produce, client_id, &error).code;
            assert_eq!(code_for("rdkafka"), Code::UnknownServerError);
            assert_eq!(code_for("kafka-python-producer-1"), Code::OutOfOrderSequenceNumber);
        }
    }

    #[test]
    fn a_producer_is_asked_to_split_a_batch_only_for_the_size_of_its_payload() {
        assert_codes(&[
            (Produce, too_large("value"), Code::MessageTooLarge),
            (Produce, too_large("batch"), Code::MessageTooLarge),
            (Produce, too_large("key"), Code::InvalidRecord),
            (Produce, too_large("headers"), Code::InvalidRecord),
            (Produce, invalid("batch"), Code::InvalidRecord),
        ]);
    }

    #[test]
    fn an_unfit_field_gets_its_own_code_if_kafka_has_one() {
        assert_codes(&[
            (Produce, invalid("topic"), Code::InvalidTopic),
            (Group, invalid("group"), Code::InvalidGroupId),
            (Position, too_large("metadata"), Code::OffsetMetadataTooLarge),
            (Admin, invalid("partitions"), Code::InvalidPartitions),
            (Admin, refused(Refusal::OrderedSubscription), Code::InvalidPartitions),
            (Admin, refused(Refusal::CompactsDeadLetters), Code::InvalidRequest),
        ]);
    }

    #[test]
    fn a_produce_whose_outcome_is_unknown_has_timed_out() {
        assert_codes(&[
            (Produce, Error::LeaderChanged, Code::RequestTimedOut),
            (Produce, stalled(Stage::Quorum, Outcome::Unknown), Code::RequestTimedOut),
            (Produce, write_failed(), Code::RequestTimedOut),
        ]);
    }

    #[test]
    fn a_produce_that_was_not_written_for_a_temporary_cause_is_sent_again() {
        let table = [
            (Produce, Error::NoLeader, Code::NotLeader),
            (Produce, stalled(Stage::Flush, Outcome::NotWritten), Code::NotLeader),
            (Produce, overloaded(), Code::NotEnoughReplicas),
            (Produce, Error::LeaderDiskFull, Code::StorageError),
        ];
        assert_codes(&table);
        assert!(table.iter().all(|(_, _, code)| code.has_batch_sent_again()));
    }

    #[test]
    fn with_no_leader_a_client_is_told_to_look_for_the_node_that_its_request_needs() {
        assert_codes(&[
            (Read, Error::NoLeader, Code::NotLeader),
            (Metadata, Error::NoLeader, Code::LeaderNotAvailable),
            (AutoCreate, Error::NoLeader, Code::LeaderNotAvailable),
            (Group, Error::NoLeader, Code::NotCoordinator),
            (Position, Error::LeaderChanged, Code::NotCoordinator),
            (Admin, Error::NoLeader, Code::NotController),
        ]);
    }

    #[test]
    fn any_other_temporary_error_gets_a_code_on_which_clients_retry() {
        assert_codes(&[
            (Read, overloaded(), Code::NotLeader),
            (Metadata, overloaded(), Code::LeaderNotAvailable),
            (Group, overloaded(), Code::CoordinatorNotAvailable),
            (Admin, Error::LeaderChanged, Code::RequestTimedOut),
        ]);
    }

    #[test]
    fn a_listing_of_groups_has_one_code_for_every_error() {
        assert_codes(&[
            (ListGroups, Error::NoLeader, Code::CoordinatorNotAvailable),
            (ListGroups, denied(), Code::CoordinatorNotAvailable),
        ]);
    }

    #[test]
    fn a_missing_right_is_blamed_on_the_group_or_on_the_topic() {
        assert_codes(&[
            (Group, denied(), Code::GroupAuthorizationFailed),
            (Group, Error::Unauthenticated { has_token: true }, Code::GroupAuthorizationFailed),
            (Position, denied(), Code::TopicAuthorizationFailed),
            (Produce, denied(), Code::TopicAuthorizationFailed),
            (Metadata, denied(), Code::TopicAuthorizationFailed),
        ]);
    }

    #[test]
    fn a_client_that_may_not_create_a_topic_is_told_that_it_is_unknown() {
        assert_codes(&[(AutoCreate, denied(), Code::UnknownTopicOrPartition)]);
    }

    #[test]
    fn only_the_limit_on_positions_is_worth_a_retry() {
        let no_room = Refusal::TooManyPositions { limit: 10 };
        assert_codes(&[
            (Position, refused(no_room), Code::CoordinatorLoadInProgress),
            (Admin, refused(Refusal::TooManyTopics), Code::PolicyViolation),
        ]);
    }

    #[test]
    fn what_is_missing_or_exists_already_is_named() {
        let past_the_end =
            Refusal::PastTheEnd { offset: Offset(9), first: Offset(0), end: Offset(3) };
        assert_codes(&[
            (Read, Error::TopicNotFound("orders".into()), Code::UnknownTopicOrPartition),
            (Produce, refused(Refusal::NoSuchPartition), Code::UnknownTopicOrPartition),
            (Read, refused(past_the_end), Code::OffsetOutOfRange),
            (Group, refused(Refusal::NoSuchGroup), Code::GroupIdNotFound),
            (Admin, refused(Refusal::TopicExists { partition: 0 }), Code::TopicAlreadyExists),
        ]);
    }
}
