//! The protocols that a node speaks, one to a port.
//!
//! A front end decodes a request, says who the caller is, calls the broker, and encodes the answer.
//! It has no rules of its own, and imports no other front end. `calls` is what the two share that serve gRPC to clients.
#![expect(missing_docs, reason = "an inner layer of the node, with no stable API")]

pub mod calls;
pub mod grpc;
pub mod http;
pub mod kafka;
pub mod rocketmq;
mod system_headers;
#[cfg(test)]
mod test_errors;
