//! The parts of a request for which some protocol has an error code of its own.

use raftlog_proto::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Topic,
    Partitions,
    Group,
    /// The metadata of a group's position.
    Metadata,
    /// A subscription's name, or the name of its dead-letter topic.
    Subscription,
    Tags,
    /// A batch as a whole, or a record's value.
    Payload,
    Headers,
    DeliveryTime,
    /// The length of a lease, or of the pause before a retry.
    Duration,
    ClientId,
    /// What names a pending message.
    Handle,
    Other,
}

impl Field {
    /// The checks that the server shares with the clients name a field as the public API does. This is the
    /// only place that reads those names.
    pub(super) fn of(failure: &Failure) -> Self {
        match failure.get("field").unwrap_or_default() {
            "topic" => Self::Topic,
            "partitions" => Self::Partitions,
            "group" => Self::Group,
            "metadata" => Self::Metadata,
            "subscription" | "name" | "dead_letter_topic" => Self::Subscription,
            "tags" => Self::Tags,
            "batch" | "value" => Self::Payload,
            "headers" => Self::Headers,
            "deliver_at_ms" => Self::DeliveryTime,
            "lease_ms" | "duration_ms" => Self::Duration,
            "client id" => Self::ClientId,
            "handle" => Self::Handle,
            _ => Self::Other,
        }
    }
}
