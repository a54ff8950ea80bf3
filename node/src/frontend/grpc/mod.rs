//! The gRPC API, on the client port.
//!
//! Every call is first counted against its client's quota, and its memory on its connection's meter.
//! Those that move records are served by
//! hand in `records.rs` and `work.rs`, so that no record is ever decoded. All the others go to tonic's generated
//! servers in `services.rs`, where a new call does not compile until it has a handler.

pub mod codec;
mod framing;
mod headers;
mod health;
mod incoming;
mod records;
mod services;
mod subscriptions;
mod topics;
mod work;

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, future};
use headers::Encoding;
use http::HeaderMap;
use http_body_util::BodyExt;
use incoming::Incoming;
use raftlog_proto::{CLUSTER_ID_KEY, CLUSTER_TIME_KEY, Failure};
use tonic::Status;
use tonic::body::Body;
use tonic::codec::CompressionEncoding;
use tonic::service::Routes;
use tower::ServiceExt;

use crate::auth::Caller;
use crate::broker::{Broker, ClientQuota};
use crate::transport::{Meter, Origin};

const REFLECTION_REQUEST_BYTES: usize = 4 << 10;
/// What an open call takes, before any message.
const CALL_BYTES: usize = 12 << 10;

type Request = http::Request<Body>;
type Response = http::Response<Body>;

/// One call from a client.
struct Call {
    broker: Arc<Broker>,
    caller: Caller,
    quota: ClientQuota,
    meter: Arc<Meter>,
    encoding: Encoding,
}

impl Call {
    /// An unknown caller's message is read and thrown away, so it takes no memory.
    async fn authenticate(&self, incoming: &mut Incoming) -> Result<(), Status> {
        let Err(refusal) = self.broker.authenticate(&self.caller) else { return Ok(()) };
        Err(incoming.refuse_next(refusal).await)
    }

    fn incoming(&self, body: Body) -> Incoming {
        Incoming::new(body, self.encoding, self.broker.clone(), self.meter.clone())
    }
}

#[derive(Clone)]
pub struct ClientService {
    broker: Arc<Broker>,
    generated: Routes,
}

impl ClientService {
    pub fn new(broker: Arc<Broker>) -> anyhow::Result<Self> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(raftlog_proto::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let generated = services::routes(&broker)
            .add_service(health::server(broker.clone()))
            .add_service(
                reflection()
                    .build_v1()?
                    .accept_compressed(CompressionEncoding::Gzip)
                    .max_decoding_message_size(REFLECTION_REQUEST_BYTES),
            )
            .add_service(
                reflection()
                    .build_v1alpha()?
                    .accept_compressed(CompressionEncoding::Gzip)
                    .max_decoding_message_size(REFLECTION_REQUEST_BYTES),
            )
            .prepare();
        Ok(Self { broker, generated })
    }

    /// Each route has a future of its own size, so an append does not allocate that of a backup.
    fn route(&self, call: Call, request: Request) -> BoxFuture<'static, Result<Response, Status>> {
        let (head, body) = request.into_parts();
        match head.uri.path() {
            "/raftlog.v1.LogService/Append" => records::append(call, body).boxed(),
            "/raftlog.v1.LogService/AppendStream" => {
                records::append_stream(call, body, head.headers.contains_key(CLUSTER_TIME_KEY))
                    .boxed()
            }
            "/raftlog.v1.LogService/Read" => records::read(call, body).boxed(),
            "/raftlog.v1.LogService/Follow" => records::follow(call, body, head.headers).boxed(),
            "/raftlog.v1.LogService/FindByKey" => records::find(call, body).boxed(),
            "/raftlog.v1.SubscriptionService/Receive" => work::receive(call, body).boxed(),
            "/raftlog.v1.SubscriptionService/Settle" => work::settle(call, body).boxed(),
            "/raftlog.v1.SubscriptionService/Transact" => work::transact(call, body).boxed(),
            _ => call_generated(self.generated.clone(), call, Request::from_parts(head, body))
                .boxed(),
        }
    }
}

/// Only health and reflection are open to all. A request is read before tonic sees it, so that its
/// size and its time are bounded as those of the hand-written calls are.
async fn call_generated(
    generated: Routes,
    call: Call,
    request: Request,
) -> Result<Response, Status> {
    let (mut head, mut body) = request.into_parts();
    let path = head.uri.path();
    if !path.starts_with("/grpc.reflection.") {
        let mut incoming = call.incoming(body);
        if !["/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"].contains(&path) {
            call.authenticate(&mut incoming).await?;
            // Whatever its body: a client learns from this that the node is too old for the call.
            if !services::CALLS.contains(&path) {
                return Err(Status::unimplemented(format!("this server does not offer {path}")));
            }
        }
        body = incoming.only_message().await?.into_request_body();
        head.headers.remove(headers::ENCODING);
    }
    head.extensions.insert(call.caller);
    let Ok(response) = generated.oneshot(Request::from_parts(head, body)).await;
    Ok(response)
}

impl tower::Service<Request> for ClientService {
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
        let authorization = request.headers().get(http::header::AUTHORIZATION);
        let caller = Caller::from_authorization(authorization.map(http::HeaderValue::as_bytes));
        let (turn, answer) = match quota.begin_call() {
            Ok(turn) => {
                let call =
                    Call { broker: broker.clone(), caller, quota, meter: meter.clone(), encoding };
                (Some(turn), self.route(call, request))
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
