//! Kafka's protocol, on a port of its own. `docs/kafka.md` says what its clients get.
//!
//! `connection.rs` takes requests off a socket with `frame.rs`, and answers them in order. `apis.rs` lists
//! them, and each has a type that decodes it with `wire.rs` and answers it through the broker. `records.rs`
//! turns Kafka's record batches into ours and back.

mod apis;
mod closed;
mod codes;
mod compression;
mod configs;
mod connection;
mod fetch;
mod frame;
mod groups;
mod metadata;
mod offsets;
mod ordering;
mod produce;
mod producer_ids;
mod records;
mod sasl;
#[cfg(test)]
mod tests;
mod topics;
mod wire;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use codes::{Code, Context, KafkaError};
use raftlog_broker::{Broker, MetadataView};
use raftlog_runtime::auth::Caller;
use raftlog_runtime::budgets::ClientQuota;
use raftlog_runtime::error::Error;
use raftlog_runtime::net::{Connections, Meter};
use wire::{Malformed, Reader, Writer};

pub async fn serve(broker: Arc<Broker>, mut connections: Connections<ClientQuota>) {
    let producer_serial = Arc::new(AtomicU32::new(broker.env().random() as u32));
    while let Some(socket) = connections.recv().await {
        broker.env().spawn(connection::serve(broker.clone(), producer_serial.clone(), socket));
    }
}

/// One request from a client.
#[derive(Clone)]
struct Call {
    broker: Arc<Broker>,
    /// For producers' ids. It begins at random, so that no other node or process gives the same ids.
    producer_serial: Arc<AtomicU32>,
    caller: Caller,
    meter: Arc<Meter>,
    client_id: String,
    /// Its place among those of its connection.
    number: usize,
}

/// A request that is served on its own, once all before it have been answered.
trait Request: Sized + Send + 'static {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed>;

    /// An error closes the connection, and the client then tries another node.
    fn answer(
        self,
        call: &Call,
        out: &mut Writer,
    ) -> impl Future<Output = Result<(), Error>> + Send;
}

impl Call {
    /// Counts the error in the metrics, and returns what the client is told.
    fn kafka_error(&self, context: Context, error: Error) -> KafkaError {
        self.broker.node().metrics().counters.refused(error.reason());
        KafkaError::of(context, &self.client_id, &error)
    }

    /// The same, for an answer that has no message.
    fn code(&self, context: Context, error: Error) -> Code {
        self.kafka_error(context, error).code
    }

    async fn metadata(&self) -> Result<MetadataView, Error> {
        self.broker.topics.metadata(&self.caller).await
    }
}
