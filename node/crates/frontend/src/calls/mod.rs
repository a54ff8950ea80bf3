//! What every gRPC call from a client goes through, on the gRPC port and on the RocketMQ port.
//!
//! tonic reads a whole message into memory before a handler can refuse it, so a few hundred clients could
//! exhaust a node. Here a handler gets the call's body unread. It learns each message's length first, reserves
//! the memory or refuses, and only then reads (`incoming.rs`). Until then the bytes wait in the HTTP/2 window,
//! and the client waits behind them.
//!
//! [`Service`] does what is the same for every call: it checks the headers, counts the call against its client's
//! quota, and keeps the answer on the connection's meter until the socket has taken it. A `Protocol` says who
//! the caller is, and picks the handler.

pub(crate) mod framing;
pub(crate) mod headers;
pub(crate) mod incoming;

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use framing::Framed;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, future};
use headers::Encoding;
use http::HeaderMap;
use http_body_util::BodyExt;
use incoming::Incoming;
use raftlog_broker::Broker;
use raftlog_proto::{CLUSTER_ID_KEY, Failure};
use raftlog_runtime::auth::Caller;
use raftlog_runtime::budgets::ClientQuota;
use raftlog_runtime::net::{Charge, Meter, Origin};
use tonic::Status;
use tonic::body::Body;

/// What an open call takes, before any message.
const CALL_BYTES: usize = 12 << 10;
/// A decoded request of many short parts, such as tags, takes so many times its encoded size.
const DECODING_FACTOR: usize = 32;

pub(crate) type Request = http::Request<Body>;
pub(crate) type Response = http::Response<Body>;

/// One call from a client.
pub(crate) struct Call {
    pub broker: Arc<Broker>,
    pub caller: Caller,
    pub quota: ClientQuota,
    pub meter: Arc<Meter>,
    encoding: Encoding,
}

impl Call {
    /// An unknown caller's message is read and thrown away, so it takes no memory.
    pub async fn authenticate(&self, incoming: &mut Incoming) -> Result<(), Status> {
        let Err(error) = self.broker.authenticate(&self.caller) else { return Ok(()) };
        Err(incoming.refuse_next(error).await)
    }

    pub fn incoming(&self, body: Body) -> Incoming {
        Incoming::new(body, self.encoding, self.broker.clone(), self.meter.clone())
    }

    /// Decodes a small request, and returns it with the charge for its memory.
    pub fn decode<M: prost::Message + Default>(
        &self,
        message: Framed,
    ) -> Result<(M, Charge), Status> {
        let charge = self.meter.charge(DECODING_FACTOR * message.bytes());
        Ok((message.decode()?, charge))
    }
}

/// The services of one port.
pub(crate) trait Protocol {
    fn caller(&self, headers: &HeaderMap) -> Caller;

    fn route(&self, call: Call, request: Request) -> BoxFuture<'static, Result<Response, Status>>;
}

/// Serves the calls of one port. `P` is [`Api`](crate::grpc::Api) or [`Messaging`](crate::rocketmq::Messaging).
#[derive(Clone)]
pub struct Service<P> {
    broker: Arc<Broker>,
    protocol: P,
}

impl<P> Service<P> {
    /// Each request must come with the `Origin` of a metered connection.
    pub fn new(broker: Arc<Broker>, protocol: P) -> Self {
        Self { broker, protocol }
    }
}

impl<P: Protocol> tower::Service<Request> for Service<P> {
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request) -> Self::Future {
        let origin = request.extensions_mut().remove::<Origin<ClientQuota>>();
        let Origin { quota, meter, windows } =
            origin.expect("the client port's connections are metered");
        let window = windows.open();
        let encoding = match headers::check(&request) {
            Ok(encoding) => encoding,
            Err(response) => return future::ok(*response).boxed(),
        };
        let request = request.map(|body| {
            Body::new(body.map_frame(move |frame| {
                window.taken(frame.data_ref().map_or(0, |data| data.len()));
                frame
            }))
        });
        let broker = self.broker.clone();
        let caller = self.protocol.caller(request.headers());
        let (permit, answer) = match quota.begin_call() {
            Ok(permit) => {
                let call =
                    Call { broker: broker.clone(), caller, quota, meter: meter.clone(), encoding };
                (Some(permit), self.protocol.route(call, request))
            }
            Err(error) => (None, future::err(error.into()).boxed()),
        };
        let held = (permit, meter.charge(CALL_BYTES));
        Box::pin(async move {
            let response = answer.await.unwrap_or_else(Status::into_http);
            Ok(finish(broker, meter, response, held))
        })
    }
}

/// Adds the headers that every response has, counts a refusal in the metrics, and puts the response's messages on
/// the meter. `held` is dropped when the response has ended.
fn finish(
    broker: Arc<Broker>,
    meter: Arc<Meter>,
    mut response: Response,
    held: impl Send + 'static,
) -> Response {
    response.headers_mut().insert(headers::ACCEPT_ENCODING, headers::ACCEPTED_ENCODINGS);
    if let Some(cluster) = broker.node().cluster() {
        response.headers_mut().insert(CLUSTER_ID_KEY, cluster.id.to_header());
    }
    count_refusal(&broker, response.headers());
    response.map(|body| {
        Body::new(body.map_frame(move |frame| {
            let _kept_with_the_body = &held;
            if let Some(trailers) = frame.trailers_ref() {
                count_refusal(&broker, trailers);
            }
            frame.map_data(|data| meter.until_sent(data))
        }))
    })
}

/// A call's status is in its headers if it has no messages, and otherwise in its trailers.
fn count_refusal(broker: &Broker, headers: &HeaderMap) {
    if headers.contains_key(Status::GRPC_STATUS_DETAILS)
        && let Some(failure) =
            Status::from_header_map(headers).as_ref().and_then(Failure::from_status)
    {
        broker.node().metrics().counters.refused(failure.reason());
    }
}
