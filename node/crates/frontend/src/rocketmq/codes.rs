//! The only mapping from the broker's errors to RocketMQ's status codes.
//!
//! The codes read like HTTP's with two more digits. Those from 40000 blame the request, and most name the
//! field at fault. Those from 50000 blame the cluster, and say which stage of an append is stalled.
//!
//! A handler picks a code by itself only for a rule of RocketMQ's own, such as the form of a filter.

use raftlog_broker::Broker;
use raftlog_proto::{Failure, Reason};
use raftlog_runtime::error::{Error, Field};

use crate::rocketmq::pb::{Code, Status};

/// An error as a client is told it.
#[derive(Clone, Debug)]
pub struct RocketMqError {
    code: Code,
    /// The label under which the metrics count the error.
    reason: Reason,
    message: String,
}

pub fn ok() -> Option<Status> {
    Some(Status { code: Code::Ok.into(), message: "OK".into() })
}

impl RocketMqError {
    /// For a request that breaks a rule of RocketMQ's.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, reason: Reason::InvalidRequest, message: message.into() }
    }

    /// Keeps the failure's reason and message.
    pub fn with_code(code: Code, failure: Failure) -> Self {
        Self { code, reason: failure.reason(), message: failure.to_string() }
    }

    /// For EndTransaction, whose handle is a transaction id. RecallMessage has no code for a bad handle.
    pub fn of_transaction_end(error: Error) -> Self {
        match error.unfit_field() {
            Some(Field::Handle) => Self::with_code(Code::InvalidTransactionId, error.into()),
            _ => error.into(),
        }
    }

    /// For a request that could not be read. If the node has refused the request, the call gets an answer.
    /// Any other status, such as that of a broken stream, comes back as the error and ends the call.
    pub fn of_unread_request(status: tonic::Status) -> Result<Self, tonic::Status> {
        Failure::from_status(&status).map(Self::from).ok_or(status)
    }

    pub fn status(&self) -> Option<Status> {
        Some(Status { code: self.code.into(), message: self.message.clone() })
    }

    /// Counts the error in the metrics, and returns its status.
    pub fn report(&self, broker: &Broker) -> Option<Status> {
        broker.node().metrics().counters.refused(self.reason);
        self.status()
    }
}

impl From<Error> for RocketMqError {
    fn from(error: Error) -> Self {
        let unfit_field = error.unfit_field();
        let failure = Failure::from(error);
        let code = match failure.reason() {
            Reason::InvalidRequest | Reason::TooLarge => match unfit_field {
                Some(Field::Topic) => Code::IllegalTopic,
                Some(Field::Subscription) => Code::IllegalConsumerGroup,
                Some(Field::Tags) => Code::IllegalFilterExpression,
                Some(Field::DeliveryTime) => Code::IllegalDeliveryTime,
                Some(Field::Duration) => Code::IllegalInvisibleTime,
                Some(Field::Payload) => Code::MessageBodyTooLarge,
                Some(Field::Headers) => Code::MessagePropertiesTooLarge,
                Some(Field::ClientId) => Code::ClientIdRequired,
                _ => Code::BadRequest,
            },
            Reason::Unauthenticated => {
                let message =
                    "the access key must be a token's name, and the secret key its secret".into();
                return Self { code: Code::Unauthorized, reason: failure.reason(), message };
            }
            Reason::PermissionDenied => Code::Forbidden,
            Reason::TopicNotFound => Code::TopicNotFound,
            Reason::SubscriptionNotFound => Code::ConsumerGroupNotFound,
            Reason::Overloaded | Reason::LimitReached => Code::TooManyRequests,
            Reason::UpgradeRequired => Code::PreconditionFailed,
            Reason::NoLeader | Reason::LeaderChanged => Code::HaNotAvailable,
            Reason::PageCacheTimeout => Code::ProxyTimeout,
            Reason::FlushTimeout => Code::MasterPersistenceTimeout,
            Reason::QuorumTimeout => Code::SlavePersistenceTimeout,
            _ => Code::InternalServerError,
        };
        Self::with_code(code, failure)
    }
}

impl From<Failure> for RocketMqError {
    fn from(failure: Failure) -> Self {
        Error::from(failure).into()
    }
}

#[cfg(test)]
mod tests {
    use raftlog_broker::types::{Ending, Refusal, Version};
    use raftlog_proto::Outcome::Unknown;
    use raftlog_runtime::stage::Stage;

    use super::*;
    use crate::test_errors::*;

    #[track_caller]
    fn assert_codes(table: &[(Error, Code)]) {
        for (error, code) in table {
            assert_eq!(RocketMqError::from(error.clone()).code, *code, "{error:?}");
        }
    }

    #[test]
    fn an_unfit_field_gets_its_own_code_if_rocketmq_has_one() {
        assert_codes(&[
            (invalid("topic"), Code::IllegalTopic),
            (invalid("subscription"), Code::IllegalConsumerGroup),
            (invalid("dead_letter_topic"), Code::IllegalConsumerGroup),
            (too_large("tags"), Code::IllegalFilterExpression),
            (too_large("deliver_at_ms"), Code::IllegalDeliveryTime),
            (invalid("lease_ms"), Code::IllegalInvisibleTime),
            (too_large("value"), Code::MessageBodyTooLarge),
            (too_large("headers"), Code::MessagePropertiesTooLarge),
            (invalid("client id"), Code::ClientIdRequired),
            (invalid("request"), Code::BadRequest),
            (refused(Refusal::OrderChanged), Code::BadRequest),
        ]);
    }

    #[test]
    fn a_stall_gets_the_code_of_its_stage() {
        assert_codes(&[
            (stalled(Stage::PageCache, Unknown), Code::ProxyTimeout),
            (stalled(Stage::Flush, Unknown), Code::MasterPersistenceTimeout),
            (stalled(Stage::Quorum, Unknown), Code::SlavePersistenceTimeout),
            (stalled(Stage::Apply, Unknown), Code::InternalServerError),
        ]);
    }

    #[test]
    fn a_cluster_that_cannot_serve_says_why() {
        assert_codes(&[
            (Error::NoLeader, Code::HaNotAvailable),
            (Error::LeaderChanged, Code::HaNotAvailable),
            (Error::UpgradeRequired(Version::THIRD), Code::PreconditionFailed),
            (Error::LeaderDiskFull, Code::InternalServerError),
            (write_failed(), Code::InternalServerError),
        ]);
    }

    #[test]
    fn a_limit_of_the_cluster_is_not_blamed_on_the_field_that_it_names() {
        assert_codes(&[
            (overloaded(), Code::TooManyRequests),
            (refused(Refusal::TooManyTopics), Code::TooManyRequests),
            (refused(Refusal::TooManyPending), Code::TooManyRequests),
        ]);
    }

    #[test]
    fn what_is_missing_is_named() {
        assert_codes(&[
            (Error::TopicNotFound("orders".into()), Code::TopicNotFound),
            (refused(Refusal::NoSuchSubscription), Code::ConsumerGroupNotFound),
        ]);
    }

    #[test]
    fn an_unknown_caller_is_told_apart_from_one_that_lacks_a_right() {
        assert_codes(&[
            (Error::Unauthenticated { has_token: true }, Code::Unauthorized),
            (denied(), Code::Forbidden),
        ]);
    }

    #[test]
    fn an_unknown_caller_is_advised_in_rocketmqs_terms() {
        let error = RocketMqError::from(Error::Unauthenticated { has_token: false });
        assert!(error.message.contains("access key"), "{error:?}");
    }

    #[test]
    fn only_the_end_of_a_transaction_blames_a_bad_handle_on_the_transaction_id() {
        let ended = refused(Refusal::Ended(Some(Ending::Committed)));
        let code_of = |error| RocketMqError::of_transaction_end(error).code;
        assert_eq!(code_of(ended.clone()), Code::InvalidTransactionId);
        assert_eq!(code_of(Error::NoLeader), Code::HaNotAvailable);
        assert_codes(&[(ended, Code::BadRequest)]);
    }

    #[test]
    fn an_unread_request_gets_an_answer_only_if_the_node_has_refused_it() {
        let code_of =
            |status| RocketMqError::of_unread_request(status).ok().map(|error| error.code);
        assert_eq!(code_of(too_large("batch").into()), Some(Code::MessageBodyTooLarge));
        assert_eq!(code_of(overloaded().into()), Some(Code::TooManyRequests));
        assert_eq!(code_of(tonic::Status::cancelled("the stream was reset")), None);
    }
}
