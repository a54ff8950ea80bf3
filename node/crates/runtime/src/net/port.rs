//! The ports that a node listens on, and what is spoken on each.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    Clients,
    Peers,
    Http,
    Kafka,
    RocketMq,
}

impl Port {
    pub(super) fn speaks_http2(self) -> bool {
        self == Self::Peers || self.serves_clients_calls()
    }

    /// Whether the port serves gRPC to callers that are not nodes.
    pub(super) fn serves_clients_calls(self) -> bool {
        matches!(self, Self::Clients | Self::RocketMq)
    }
}
