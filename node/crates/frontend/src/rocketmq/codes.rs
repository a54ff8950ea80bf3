//! The broker's errors as RocketMQ's status codes.

use raftlog_broker::Broker;
use raftlog_proto::{Failure, Reason};
use raftlog_runtime::error::{Error, Field};

use crate::rocketmq::pb::{Code, Status};

#[derive(Clone, Debug)]
pub struct RocketMqError {
    pub code: Code,
    reason: Reason,
    message: String,
}

pub fn ok() -> Option<Status> {
    Some(Status { code: Code::Ok.into(), message: "OK".into() })
}

impl RocketMqError {
    /// Of a request that is wrong.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, reason: Reason::InvalidRequest, message: message.into() }
    }

    pub fn with_code(code: Code, failure: Failure) -> Self {
        Self { code, reason: failure.reason(), message: failure.to_string() }
    }

    pub fn status(&self) -> Option<Status> {
        Some(Status { code: self.code.into(), message: self.message.clone() })
    }

    /// The status, once it has been counted.
    pub fn report(&self, broker: &Broker) -> Option<Status> {
        broker.node().metrics().counters.refused(self.reason);
        self.status()
    }
}

/// The one mapping from the broker's errors.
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
