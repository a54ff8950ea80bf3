//! SASL/PLAIN. The password is a token, and the user name is ignored.

use raftlog_broker::Broker;
use raftlog_runtime::auth::Caller;

use crate::kafka::codes::{Code, KafkaError};
use crate::kafka::wire::Writer;

const MECHANISM: &str = "PLAIN";

/// How far a connection has got with logging in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Login {
    NotBegun,
    /// After version 0 of the handshake, the credentials come with a length and no header.
    AwaitsBareCredentials,
    AwaitsCredentials,
    Done,
}

impl Login {
    pub fn handshake(&mut self, mechanism: &str, out: &mut Writer) {
        let code = if *self != Self::NotBegun {
            Code::IllegalSaslState
        } else if mechanism != MECHANISM {
            Code::UnsupportedSaslMechanism
        } else {
            *self = if out.version == 0 {
                Self::AwaitsBareCredentials
            } else {
                Self::AwaitsCredentials
            };
            Code::None
        };
        out.code(code);
        out.array([MECHANISM], Writer::string);
    }

    /// `credentials` are an identity, a user name and a password, with zero bytes between.
    pub fn finish(&mut self, broker: &Broker, credentials: &[u8]) -> Result<Caller, KafkaError> {
        if matches!(self, Self::NotBegun | Self::Done) {
            return Err(KafkaError::new(
                Code::IllegalSaslState,
                "credentials must follow a handshake",
            ));
        }
        let password = credentials.splitn(3, |&byte| byte == 0).nth(2).unwrap_or_default();
        let caller = Caller::from_token(password);
        if let Err(error) = broker.authenticate(&caller) {
            broker.node().metrics().counters.refused(error.reason());
            return Err(KafkaError::wrong_password());
        }
        *self = Self::Done;
        Ok(caller)
    }
}

pub fn answer_authenticate(outcome: &Result<Caller, KafkaError>, out: &mut Writer) {
    let challenge = b"";
    let unlimited_lifetime = 0;
    out.code_and_message_since(0, outcome);
    out.bytes(challenge);
    out.since(1, |out| out.i64(unlimited_lifetime));
}
