//! RocketMQ 5's gRPC protocol, on a port of its own. `docs/rocketmq.md` says what its clients get.
//!
//! A message is an ordinary record (`message.rs`), a consumer group is a subscription, and a receipt handle is
//! a lease (`consume.rs`). Clients never see partitions: they are told that a topic has one queue, which every
//! node serves (`routes.rs`).
//!
//! Any node takes any call, and no call depends on a stream or on an earlier call to the same node. A receipt
//! handle or a transaction id holds all that is needed to act on it, so a client can receive from one node and
//! acknowledge at another. A node keeps only two things in memory, and can lose both without losing a message:
//! the leases that it renews for push consumers (`lease_renewer.rs`), and the producers that it can ask about
//! open transactions (`telemetry.rs`, `checks.rs`).
//!
//! RocketMQ's clients give up after a few quick attempts, which an election would outlast. So the port repeats
//! a call itself until the client's deadline (`retry.rs`). That is safe even for a send, because the state
//! recognises a message by a hash of its id and content (`batching.rs`).
//!
//! A call that is refused still ends with gRPC's OK. Its result is the status in its answer (`codes.rs`).

mod batching;
mod checks;
mod codes;
mod consume;
mod headers;
mod lease_renewer;
mod message;
mod produce;
mod retry;
mod routes;
mod telemetry;

mod pb {
    #![allow(dead_code, reason = "`Sending` is read one message at a time, and never built")]
    #![expect(clippy::large_enum_variant, reason = "generated code")]
    tonic::include_proto!("apache.rocketmq.v2");
}

use std::sync::Arc;
use std::time::Duration;

use codes::RocketMqError;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::HeaderMap;
use lease_renewer::LeaseRenewer;
use pb::Code;
use raftlog_broker::Broker;
use raftlog_proto::limits;
use raftlog_runtime::auth::Caller;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_runtime::net::Charge;
use tonic::Status;
use tonic::body::Body;

use crate::calls::framing::{Framed, unary_response};
use crate::calls::{Call, Protocol, Request, Response};
use crate::rocketmq::lease_renewer::ConsumerId;

const SERVICE: &str = "/apache.rocketmq.v2.MessagingService/";

/// RocketMQ's `MessagingService`, to be served by a [`Service`](crate::calls::Service).
#[derive(Clone)]
pub struct Messaging {
    broker: Arc<Broker>,
    streams: Arc<telemetry::Streams>,
    renewer: Arc<LeaseRenewer>,
}

/// One call, with what its headers say.
struct Context {
    call: Call,
    streams: Arc<telemetry::Streams>,
    renewer: Arc<LeaseRenewer>,
    /// Each producer and consumer has its own id. Empty if the client gave none.
    client_id: String,
    library: headers::Library,
    /// By when to answer, if the client has a deadline.
    deadline: Option<Instant>,
}

impl Messaging {
    /// Starts the tasks that renew leases and ask about open transactions.
    pub fn start(broker: Arc<Broker>) -> Self {
        let streams = Arc::<telemetry::Streams>::default();
        broker.env().spawn(checks::ask_about_open_transactions(broker.clone(), streams.clone()));
        Self { renewer: LeaseRenewer::start(broker.clone()), broker, streams }
    }
}

impl Protocol for Messaging {
    fn caller(&self, headers: &HeaderMap) -> Caller {
        headers::caller(self.broker.node().security(), headers)
    }

    fn route(&self, call: Call, request: Request) -> BoxFuture<'static, Result<Response, Status>> {
        let (head, body) = request.into_parts();
        let context = Context {
            call,
            streams: self.streams.clone(),
            renewer: self.renewer.clone(),
            client_id: headers::client_id(&head.headers),
            deadline: headers::deadline(&head.headers),
            library: headers::library(&head.headers),
        };
        macro_rules! calls {
            ($($name:literal => $answer:expr,)*) => {
                match head.uri.path().strip_prefix(SERVICE) {
                    $(Some($name) => {
                        self.broker.node().metrics().counters.rocketmq_request($name);
                        $answer.boxed()
                    })*
                    _ => async move {
                        context.call.incoming(body).refuse_next(Error::unsupported("call")).await;
                        Err(Status::unimplemented(format!("this server does not offer {}", head.uri.path())))
                    }
                    .boxed(),
                }
            };
        }
        calls! {
            "SendMessage" => produce::send(context, body),
            "ReceiveMessage" => consume::receive(context, body),
            "AckMessage" => unary(context, body, consume::acknowledge),
            "ChangeInvisibleDuration" => unary(context, body, consume::postpone),
            "ForwardMessageToDeadLetterQueue" => unary(context, body, consume::reject),
            "EndTransaction" => unary(context, body, produce::end_transaction),
            "RecallMessage" => unary(context, body, produce::recall),
            "QueryRoute" => unary(context, body, routes::route),
            "QueryAssignment" => unary(context, body, routes::assignment),
            "Heartbeat" => unary(context, body, consume::heartbeat),
            "NotifyClientTermination" => unary(context, body, consume::terminate),
            "Telemetry" => telemetry::open(context, body),
        }
    }
}

/// Serves a call that has one small request and one answer.
async fn unary<Q, A, F>(
    context: Context,
    body: Body,
    handler: impl FnOnce(Context, Q) -> F,
) -> Result<Response, Status>
where
    Q: prost::Message + Default,
    A: prost::Message,
    F: Future<Output = Result<A, RocketMqError>>,
{
    let broker = context.call.broker.clone();
    let answer = match context.read(body).await? {
        Ok((request, _charge)) => {
            handler(context, request).await.map(|answer| Framed::new(&answer))
        }
        Err(error) => Err(error),
    };
    let as_reply = |error: RocketMqError| Framed::new(&pb::Reply { status: error.report(&broker) });
    Ok(unary_response(answer.unwrap_or_else(as_reply)))
}

impl Context {
    fn broker(&self) -> &Broker {
        &self.call.broker
    }

    /// Reads a call's one small request, with the charge for its memory. The inner error goes into the call's
    /// answer, and the outer error ends the call with no answer.
    async fn read<Q: prost::Message + Default>(
        &self,
        body: Body,
    ) -> Result<Result<(Q, Charge), RocketMqError>, Status> {
        let message = self.call.incoming(body).only_message().await;
        match message.and_then(|message| self.call.decode(message)) {
            Ok(request) => Ok(Ok(request)),
            Err(status) => RocketMqError::of_unread_request(status).map(Err),
        }
    }

    fn deadline(&self) -> Instant {
        const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
        self.deadline.unwrap_or_else(|| Instant::now() + DEFAULT_TIMEOUT)
    }

    fn consumer(&self) -> ConsumerId {
        ConsumerId { caller: self.call.caller, name: self.client_id.clone() }
    }
}

/// The name that a topic or a group has in the cluster. A namespace goes in front, as in RocketMQ's
/// own store.
fn name_of(
    resource: Option<&pb::Resource>,
    field: &str,
    code: Code,
) -> Result<String, RocketMqError> {
    let namespace = resource.map_or("", |resource| &resource.resource_namespace);
    let name = resource.map_or("", |resource| &resource.name);
    let full = if namespace.is_empty() || name.is_empty() {
        name.to_owned()
    } else {
        format!("{namespace}%{name}")
    };
    limits::check_name(field, &full).map_err(|failure| RocketMqError::with_code(code, failure))?;
    Ok(full)
}

fn topic_name(resource: Option<&pb::Resource>) -> Result<String, RocketMqError> {
    name_of(resource, "topic", Code::IllegalTopic)
}

fn group_name(resource: Option<&pb::Resource>) -> Result<String, RocketMqError> {
    name_of(resource, "group", Code::IllegalConsumerGroup)
}
