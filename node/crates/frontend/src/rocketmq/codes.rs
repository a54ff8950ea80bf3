//! The broker's errors as RocketMQ's status codes.

use raftlog_broker::Broker;
use raftlog_proto::{Failure, Reason};
use raftlog_runtime::error::Error;

use crate::rocketmq::pb::{Code, Status};

#[derive(Clone, Debug)]
pub struct Refusal {
    pub code: Code,
    reason: Reason,
    message: String,
}

pub fn ok() -> Option<Status> {
    Some(Status { code: Code::Ok.into(), message: "OK".into() })
}

impl Refusal {
    /// Of a request that is wrong.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, reason: Reason::InvalidRequest, message: message.into() }
    }

    pub fn as_code(code: Code, failure: Failure) -> Self {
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

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        let code = match (failure.reason(), failure.get("field").unwrap_or_default()) {
            (Reason::InvalidRequest | Reason::TooLarge, field) => match field {
                "topic" => Code::IllegalTopic,
                "subscription" | "name" | "dead_letter_topic" => Code::IllegalConsumerGroup,
                "tags" => Code::IllegalFilterExpression,
                "deliver_at_ms" => Code::IllegalDeliveryTime,
                "lease_ms" | "duration_ms" => Code::IllegalInvisibleTime,
                "value" | "batch" => Code::MessageBodyTooLarge,
                "headers" => Code::MessagePropertiesTooLarge,
                "client id" => Code::ClientIdRequired,
                _ => Code::BadRequest,
            },
            (Reason::Unauthenticated, _) => {
                let message =
                    "the access key must be a token's name, and the secret key its secret".into();
                return Self { code: Code::Unauthorized, reason: failure.reason(), message };
            }
            (Reason::PermissionDenied, _) => Code::Forbidden,
            (Reason::TopicNotFound, _) => Code::TopicNotFound,
            (Reason::SubscriptionNotFound, _) => Code::ConsumerGroupNotFound,
            (Reason::Overloaded | Reason::LimitReached, _) => Code::TooManyRequests,
            (Reason::UpgradeRequired, _) => Code::PreconditionFailed,
            (Reason::NoLeader | Reason::LeaderChanged, _) => Code::HaNotAvailable,
            (Reason::PageCacheTimeout, _) => Code::ProxyTimeout,
            (Reason::FlushTimeout, _) => Code::MasterPersistenceTimeout,
            (Reason::QuorumTimeout, _) => Code::SlavePersistenceTimeout,
            _ => Code::InternalServerError,
        };
        Self::as_code(code, failure)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Failure::from(error).into()
    }
}
