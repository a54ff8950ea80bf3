//! gRPC calls from clients, whatever their service.
//!
//! Every call is first counted against its client's quota, and its memory on its connection's meter.

pub mod framing;
pub mod headers;
pub mod incoming;

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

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
use raftlog_runtime::net::{Meter, Origin};
use tonic::Status;
use tonic::body::Body;

/// What an open call takes, before any message.
const CALL_BYTES: usize = 12 << 10;

pub type Request = http::Request<Body>;
pub type Response = http::Response<Body>;

/// One call from a client.
pub struct Call {
    pub broker: Arc<Broker>,
    pub caller: Caller,
    pub quota: ClientQuota,
    pub meter: Arc<Meter>,
    encoding: Encoding,
}

impl Call {
    /// An unknown caller's message is read and thrown away, so it takes no memory.
    pub async fn authenticate(&self, incoming: &mut Incoming) -> Result<(), Status> {
        let Err(refusal) = self.broker.authenticate(&self.caller) else { return Ok(()) };
        Err(incoming.refuse_next(refusal).await)
    }

    pub fn incoming(&self, body: Body) -> Incoming {
        Incoming::new(body, self.encoding, self.broker.clone(), self.meter.clone())
    }
}

/// The services of one port.
pub trait Protocol {
    fn caller(&self, headers: &HeaderMap) -> Caller;

    fn route(&self, call: Call, request: Request) -> BoxFuture<'static, Result<Response, Status>>;
}

#[derive(Clone)]
pub struct Service<P> {
    broker: Arc<Broker>,
    protocol: P,
}

impl<P> Service<P> {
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
            Err(refusal) => return future::ok(*refusal).boxed(),
        };
        let request = request.map(|body| {
            Body::new(body.map_frame(move |frame| {
                window.taken(frame.data_ref().map_or(0, |data| data.len()));
                frame
            }))
        });
        let broker = self.broker.clone();
        let caller = self.protocol.caller(request.headers());
        let (turn, answer) = match quota.begin_call() {
            Ok(turn) => {
                let call =
                    Call { broker: broker.clone(), caller, quota, meter: meter.clone(), encoding };
                (Some(turn), self.protocol.route(call, request))
            }
            Err(refusal) => (None, future::err(refusal.into()).boxed()),
        };
        let held = (turn, meter.charge(CALL_BYTES));
        Box::pin(async move {
            Ok(finish(broker, meter, answer.await.unwrap_or_else(Status::into_http), held))
        })
    }
}

/// Names the cluster, counts a refusal and the answer's memory, and keeps what the call has `held`
/// until its end.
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
