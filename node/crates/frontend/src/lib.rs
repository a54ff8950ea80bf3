//! The ports on which a node serves clients: [`grpc`], [`kafka`], [`rocketmq`] and [`http`].
//!
//! A port translates. It decodes a request, says who the caller is, calls the broker, and encodes the answer.
//! Rights, limits and what a read may see are the broker's rules, so they are the same in every protocol. That
//! is what makes the protocols one log: a record that a Kafka producer sends can be leased by a RocketMQ
//! consumer, and shown in the console. To keep it so, this crate cannot name the layers below the broker that
//! hold the data, and no port imports another. A port adds only what its own clients need, such as Kafka's rule
//! for a producer's first batch.
//!
//! The broker fails with one type, `Error`, and each port maps that type to its own codes in one place:
//! `kafka/codes.rs`, `rocketmq/codes.rs` and the console's `status_of`. gRPC sends the error's `Failure` as it is.
//! No port decides anything by the text of a message.
//!
//! A port is also the first to see a client's bytes, so it trusts no length or count in them. The memory that a
//! request or an answer holds is *charged* to its connection's `Meter`, so that the node can find the
//! client that holds the most when memory runs short, and close a connection of that client's. Work that could
//! keep a thread for long, such as unpacking a batch, goes to a blocking thread.
//!
//! The gRPC and RocketMQ ports both speak gRPC, and share [`calls`].

pub mod calls;
pub mod grpc;
pub mod http;
pub mod kafka;
pub mod rocketmq;
#[cfg(test)]
mod test_errors;
