//! RocketMQ 5's gRPC protocol. `docs/rocketmq.md` says what its clients get.
//!
//! Every node serves the whole of a topic, and a consumer group is a subscription. Any node takes
//! any call, and no call depends on a stream or on an earlier call to the same node.
//!
//! A call that is refused still ends with gRPC's OK. Its result is the status in its answer.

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
    // `Sending` is read one message at a time.
    #![allow(dead_code, clippy::large_enum_variant)]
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
/// A decoded request of many short parts takes so many times its encoded size.
const DECODING_FACTOR: usize = 32;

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
    /// Each producer and consumer has its own. Empty if it was not given.
    client_id: String,
    library: headers::Library,
    /// By when to answer, if the client has a deadline.
    deadline: Option<Instant>,
}

impl Messaging {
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
        let (client_id, deadline) =
            (headers::client_id(&head.headers), headers::deadline(&head.headers));
        let library = headers::library(&head.headers);
        let context = Context {
            call,
            streams: self.streams.clone(),
            renewer: self.renewer.clone(),
            client_id,
            library,
            deadline,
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
    Ok(unary_response(
        answer.unwrap_or_else(|error| Framed::new(&pb::Reply { status: error.report(&broker) })),
    ))
}

impl Context {
    fn broker(&self) -> &Broker {
        &self.call.broker
    }

    /// Reads a call's one small request, with the charge for its memory.
    async fn read<Q: prost::Message + Default>(
        &self,
        body: Body,
    ) -> Result<Result<(Q, Charge), RocketMqError>, Status> {
        let read = self.call.incoming(body).only_message().await.and_then(|message| {
            let charge = self.call.meter.charge(DECODING_FACTOR * message.bytes());
            Ok((message.decode()?, charge))
        });
        match read {
            Ok(request) => Ok(Ok(request)),
            Err(status) => RocketMqError::of_unread_request(status).map(Err),
        }
    }

    fn deadline(&self) -> Instant {
        const WITHOUT_ONE: Duration = Duration::from_secs(10);
        self.deadline.unwrap_or_else(|| Instant::now() + WITHOUT_ONE)
    }

    fn consumer(&self) -> ConsumerId {
        ConsumerId { caller: self.call.caller, name: self.client_id.clone() }
    }
}

/// A topic's or a group's name here. A namespace goes in front, as in RocketMQ's own store.
fn name_of(
    resource: Option<&pb::Resource>,
    field: &str,
    code: Code,
) -> Result<String, RocketMqError> {
    let (namespace, name) = resource.map_or(("", ""), |it| (&it.resource_namespace, &it.name));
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
