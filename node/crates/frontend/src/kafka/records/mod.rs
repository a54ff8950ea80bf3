//! Kafka's record batches, on their way into the log and out of it.
//!
//! A producer's batch is checked, and then stored and fetched as it is. Batches are built only for the records of
//! other protocols, and for those of a stored batch that cannot be passed on whole. A record's tag reaches Kafka's
//! readers as the header `raftlog:tag`.

mod incoming;
mod outgoing;

pub use incoming::Incoming;
pub use outgoing::{AppendTimeBatches, Batches};
