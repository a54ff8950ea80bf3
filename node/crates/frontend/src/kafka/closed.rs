//! Why the node ends a connection.
//!
//! Kafka's protocol has no answer for a request that cannot be read, so the node closes the connection and
//! logs the cause. Each message here completes that log line, in which "it" is the client.

use std::io;

use raftlog_runtime::error::Error;

use crate::kafka::wire::Malformed;

#[derive(Debug, thiserror::Error)]
pub enum Closed {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it has been idle")]
    Idle,
    #[error("it took too long to send a request or to take an answer")]
    Slow,
    #[error(
        "its request has {0} bytes, and the limit is {1}: it may be set up for TLS or another protocol"
    )]
    TooLarge(usize, usize),
    #[error(transparent)]
    Undecodable(#[from] Undecodable),
    #[error("it needs to log in with SASL/PLAIN, and a token as its password")]
    NotLoggedIn,
    #[error("a batch with acks=0 was refused: {0}")]
    Unacknowledged(String),
    #[error("{0}")]
    Failed(Error),
}

impl From<Malformed> for Closed {
    fn from(malformed: Malformed) -> Self {
        Self::Undecodable(malformed.into())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Undecodable {
    #[error("it sent version {version} of API {key}, which is not served")]
    NotServed { key: i16, version: i16 },
    #[error("its request is malformed: {0}")]
    Malformed(#[from] Malformed),
}
