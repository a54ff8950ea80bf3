//! The gRPC API, on the client port.
//!
//! Every call is first counted against its client's quota. The five that move records are served by
//! hand in `records.rs`, so that no record is ever decoded. All the others go to tonic's generated
//! servers in `services.rs`, where a new call does not compile until it has a handler.

pub mod codec;
mod framing;
mod health;
mod records;
mod services;

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use framing::Incoming;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, future};
use http::HeaderMap;
use http_body_util::BodyExt;
use raftlog_proto::{CLUSTER_ID_KEY, Failure};
use tokio::sync::OwnedSemaphorePermit;
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tower::ServiceExt;

use crate::auth::Caller;
use crate::broker::{Broker, ClientQuota};

const REFLECTION_REQUEST_BYTES: usize = 4 << 10;

type Request = http::Request<Body>;
type Response = http::Response<Body>;

/// One call from a client.
struct Call {
    broker: Arc<Broker>,
    caller: Caller,
    quota: ClientQuota,
}

impl Call {
    /// An unknown caller's message is read and thrown away, so it takes no memory.
    async fn authenticate(&self, incoming: &mut Incoming) -> Result<(), Status> {
        let Err(refusal) = self.broker.authenticate(&self.caller) else { return Ok(()) };
        let length = incoming.next_length().await.ok().flatten().unwrap_or(0);
        Err(incoming.refuse(length, refusal).await)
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
                reflection().build_v1()?.max_decoding_message_size(REFLECTION_REQUEST_BYTES),
            )
            .add_service(
                reflection().build_v1alpha()?.max_decoding_message_size(REFLECTION_REQUEST_BYTES),
            )
            .prepare();
        Ok(Self { broker, generated })
    }

    /// Each route has a future of its own size, so an append does not allocate that of a backup.
    fn route(&self, call: Call, request: Request) -> BoxFuture<'static, Result<Response, Status>> {
        let incoming = |request: Request| Incoming::new(request.into_body());
        match request.uri().path() {
            "/raftlog.v1.LogService/Append" => records::append(call, incoming(request)).boxed(),
            "/raftlog.v1.LogService/AppendStream" => {
                future::ready(records::append_stream(call, incoming(request))).boxed()
            }
            "/raftlog.v1.LogService/Read" => records::read(call, incoming(request)).boxed(),
            "/raftlog.v1.LogService/Follow" => records::follow(call, incoming(request)).boxed(),
            "/raftlog.v1.LogService/FindByKey" => records::find(call, incoming(request)).boxed(),
            _ => call_generated(self.generated.clone(), call, request).boxed(),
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
        let mut incoming = Incoming::new(body);
        if !["/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"].contains(&path) {
            call.authenticate(&mut incoming).await?;
            // Whatever its body: a client learns from this that the node is too old for the call.
            if !services::CALLS.contains(&path) {
                return Err(Status::unimplemented(format!("this server does not offer {path}")));
            }
        }
        body = incoming.only_message().await?.into_request_body();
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

    fn call(&mut self, request: Request) -> Self::Future {
        let broker = self.broker.clone();
        let quota = request.extensions().get::<ClientQuota>().cloned().unwrap_or_default();
        let authorization = request.headers().get(http::header::AUTHORIZATION);
        let caller = Caller::from_authorization(authorization.map(http::HeaderValue::as_bytes));
        let (turn, answer) = match quota.begin_call() {
            Ok(turn) => {
                (Some(turn), self.route(Call { broker: broker.clone(), caller, quota }, request))
            }
            Err(refusal) => (None, future::err(refusal.into()).boxed()),
        };
        Box::pin(
            async move { Ok(finish(broker, answer.await.unwrap_or_else(Status::into_http), turn)) },
        )
    }
}

/// Names the cluster, counts a refusal, and keeps the call's `turn` until its last byte has gone.
fn finish(
    broker: Arc<Broker>,
    mut response: Response,
    turn: Option<OwnedSemaphorePermit>,
) -> Response {
    if let Some(cluster) = broker.node().cluster() {
        response.headers_mut().insert(CLUSTER_ID_KEY, cluster.id.to_header());
    }
    count_refusal(&broker, response.headers());
    response.map(|body| {
        Body::new(body.map_frame(move |frame| {
            let _kept_with_the_body = &turn;
            if let Some(trailers) = frame.trailers_ref() {
                count_refusal(&broker, trailers);
            }
            frame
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
