//! Kafka's protocol, on a port of its own. `docs/kafka.md` says what its clients get.
//!
//! Kafka's clients expect a cluster in which each partition has a leader, each group has a coordinator, and
//! one broker is the controller. This port tells them that the Raft leader is all of those. That is only
//! advice, to save a hop: any node serves any request, because the broker forwards what needs the leader.
//!
//! The port keeps no data of its own. A produced batch is checked and stored as it is, and a fetch passes it on.
//! Other producers' records are made into batches when they are fetched (`records/`). A committed offset is a
//! group's position.
//!
//! A connection answers in the order of its requests (`connection.rs`). Most requests are a type that
//! implements [`Request`] and has a row in `apis.rs`: it is decoded whole, and answered before the next is
//! read. Produce is the exception, because its throughput depends on having many batches in flight. It is
//! submitted while it is read (`produce/`), and `ordering/` keeps those batches from overtaking each other.
//!
//! The protocol is whatever its clients accept, and they differ. Where the code looks at a client's id or picks
//! a surprising error code (`codes.rs`), its comment names the client that needs this.

mod apis;
mod closed;
mod codes;
mod configs;
mod connection;
mod fetch;
mod fetch_session;
mod frame;
mod groups;
mod list_offsets;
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
use fetch_session::FetchSession;
use raftlog_broker::{Broker, MetadataView};
use raftlog_runtime::auth::Caller;
use raftlog_runtime::budgets::ClientQuota;
use raftlog_runtime::error::Error;
use raftlog_runtime::net::{Connections, Meter};
use tokio::sync::Mutex;
use wire::{Malformed, Reader, Writer};

/// Serves each connection on a task of its own, until the port closes.
pub async fn serve(broker: Arc<Broker>, mut connections: Connections<ClientQuota>) {
    let producer_serial = Arc::new(AtomicU32::new(broker.env().random() as u32));
    while let Some(socket) = connections.recv().await {
        broker.env().spawn(connection::serve(broker.clone(), producer_serial.clone(), socket));
    }
}

/// What a handler knows of a request, beside its body.
#[derive(Clone)]
struct Call {
    broker: Arc<Broker>,
    /// Counts the producer ids given out. It begins at random, so that no other node or process gives the same ids.
    producer_serial: Arc<AtomicU32>,
    caller: Caller,
    meter: Arc<Meter>,
    client_id: String,
    /// Never waited for, since a connection serves one Fetch at a time.
    fetch_session: Arc<Mutex<FetchSession>>,
}

/// A request that is served alone, once all earlier requests of its connection have been answered.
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

    /// By the tokens that are in force now, so a connection loses its login when its token is revoked.
    fn is_authenticated(&self) -> bool {
        self.broker.authenticate(&self.caller).is_ok()
    }

    async fn metadata(&self) -> Result<MetadataView, Error> {
        self.broker.topics.metadata(&self.caller).await
    }
}
